"""Fine-tuning SmolLM2-135M-Instruct beside TRL, on the same rows and cores."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.cli import BIN, ROOT, metrics_file
from tests.cluster.cluster import private_environment
from tests.cluster.hub import download
from tests.cluster.processes import descendants_of
from tests.cluster.specs import Json, write_job

from .corpora import write_jsonl
from .recovery import time_recoveries
from .runs import PeerRun, muster_run, peer_run
from .turns import MIB, PEER_ENVIRONMENT, TURN_DEADLINE_SECONDS, positive_number
from .workload import print_table, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))
LOOK_SECONDS = 1
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


@dataclass(frozen=True)
class Recipe:
    title: str
    target: str
    # The sections that it adds to the job.
    sections: Json
    batch: int
    # Settings of TRL, the fastest first.
    peer_settings: tuple[Json, ...]


def at_once(rows: int, **settings: object) -> Json:
    return {"per_device_train_batch_size": rows, **settings}


SFT_SETTINGS = (at_once(2, padding_free=True), at_once(1), at_once(4, padding_free=True), at_once(2), at_once(8))
DPO_SETTINGS = (at_once(1), at_once(2))
RECIPES = {
    "full": Recipe("All weights", "1.6", {}, 8, SFT_SETTINGS),
    "lora": Recipe("LoRA", "1.8, in 0.6 of the memory", {"lora": {}}, 8, SFT_SETTINGS),
    "dpo": Recipe("DPO with LoRA", "1.8", {"lora": {}, "dpo": {}}, 2, DPO_SETTINGS),
}


@dataclass
class Cost:
    # Of all steps but the first.
    seconds: float
    peak_bytes: int
    first_loss: float


def said(role: str, content: str) -> list[Json]:
    return [{"role": role, "content": content}]


def read_rows(file: Path | None, pairs: bool) -> list[Json]:
    """In TRL's form. With no file, they are pieces of the manual of mixed length."""
    if file is None:
        text, draw = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))), random.Random(0)

        def piece(role: str, longest: int) -> list[Json]:
            start = draw.randrange(len(text) - longest)
            return said(role, text[start : start + draw.randint(20, longest)])

        answers = ("chosen", "rejected") if pairs else ("completion",)
        return [{"prompt": piece("user", 150)} | {key: piece("assistant", 1000) for key in answers} for _ in range(999)]
    rows = json.loads(file.read_text())
    if pairs:
        return [
            {"prompt": [said(ROLES[turn["from"]], turn["value"])[0] for turn in row["conversations"]]}
            | {key: said("assistant", row[key]["value"]) for key in ("chosen", "rejected")}
            for row in rows
        ]
    questions = ["\n".join(filter(None, (row["instruction"], row["input"]))) for row in rows]
    return [
        {"prompt": said("user", question), "completion": said("assistant", row["output"])}
        for question, row in zip(questions, rows, strict=True)
    ]


def held_bytes(pid: int) -> int:
    """Of a process and all below it, with each shared page counted once, and no mapped file."""
    total = 0
    for one in (pid, *descendants_of(pid)):
        try:
            rollup = Path(f"/proc/{one}/smaps_rollup").read_text()
        except OSError:
            continue
        total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", rollup)))
    return total


def run_for_peak(command: list[object], env: dict[str, str], log: Path) -> int:
    peak, deadline = 0, time.monotonic() + TURN_DEADLINE_SECONDS
    with log.open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env, cwd=ROOT)
    while process.poll() is None and time.monotonic() < deadline:
        peak = max(peak, held_bytes(process.pid))
        time.sleep(LOOK_SECONDS)
    process.kill()
    if process.wait() != 0:
        raise ChildProcessError(f"{command} failed:\n{log.read_text()[-6000:]}")
    return peak


def job_of(recipe: Recipe, model: Path, rows: Path, train: Json) -> Json:
    data = {"train": [str(rows)], "shuffle": False}
    return recipe.sections | {
        "model": {"from": str(model)},
        "data": data,
        "train": train,
        "resources": {"device": "cpu"},
    }


def time_muster(recipe: Recipe, model: Path, rows: Path, folder: Path) -> Cost:
    file = write_job(folder, "job", job_of(recipe, model, rows, {"epochs": 1, "global_batch": recipe.batch}))
    peak = run_for_peak([BIN / "muster", "run", file], private_environment(folder), folder / "log")
    first, *steps = metrics_file(folder / "runs/job")
    seconds = sum(step["step_seconds"] for step in steps)
    if "dpo" in recipe.sections:
        logs = "".join(log.read_text() for log in folder.glob("runs/job/.muster/**/*.log"))
        [scoring] = re.findall(r"scored \d+ pairs with the first weights in ([\d.]+) s", logs)
        tokens = sum(step["input_tokens"] for step in steps)
        seconds += float(scoring) * tokens / (tokens + first["input_tokens"])
    return Cost(seconds, peak, first["loss"])


def peer_program(recipe: Recipe, model: Path, rows: Path, folder: Path, settings: Json) -> list[object]:
    lora = ["--lora"] if "lora" in recipe.sections else []
    return ["tests.bench.peer_trl", folder, model, rows, json.dumps(settings), *lora]


def time_peer(recipe: Recipe, model: Path, rows: Path, folder: Path, settings: Json) -> Cost:
    passes = recipe.batch // settings["per_device_train_batch_size"]
    settings = settings | {"num_train_epochs": 1, "gradient_accumulation_steps": passes}
    env = os.environ | PEER_ENVIRONMENT | {"OMP_NUM_THREADS": str(CORES)}
    command = [sys.executable, "-m", *peer_program(recipe, model, rows, folder, settings)]
    peak = run_for_peak(command, env, folder / "log")
    steps = PeerRun(folder).events("step")
    return Cost(steps[-1]["time"] - steps[0]["time"], peak, steps[0]["loss"])


def compare(recipe: Recipe, model: Path, all_rows: list[Json], folder: Path, steps: int, tune: bool) -> list[str]:
    rows = write_jsonl(folder / "rows.jsonl", all_rows[: (1 + steps) * recipe.batch])
    peers = []
    for settings in recipe.peer_settings[: None if tune else 1]:
        peers.append(time_peer(recipe, model, rows, Path(tempfile.mkdtemp(dir=folder)), settings))
        print(f"{recipe.title}, TRL with {settings}: {peers[-1]}", file=sys.stderr, flush=True)
    theirs = min(peers, key=lambda cost: cost.seconds)
    ours = time_muster(recipe, model, rows, Path(tempfile.mkdtemp(dir=folder)))
    print(f"{recipe.title}, Muster: {ours}", file=sys.stderr, flush=True)
    # TRL also trains on the newline after a turn.
    assert abs(ours.first_loss / theirs.first_loss - 1) < 0.05, "the two sides do not train on the same thing"
    rates = [f"{steps * recipe.batch / cost.seconds:.3f}" for cost in (ours, theirs)]
    memory = f"{ours.peak_bytes / MIB:,.0f} and {theirs.peak_bytes / MIB:,.0f} MiB"
    ratios = f"{theirs.seconds / ours.seconds:.2f}", f"{ours.peak_bytes / theirs.peak_bytes:.2f}"
    return [recipe.title, *rates, ratios[0], memory, ratios[1], recipe.target]


def compare_recoveries(model: Path, all_rows: list[Json], folder: Path, kills: int) -> None:
    recipe, rows = RECIPES["lora"], write_jsonl(folder / "rows.jsonl", all_rows)
    settings = at_once(1, save_strategy="steps", save_steps=1, save_total_limit=2, ddp_find_unused_parameters=False)
    program = peer_program(recipe, model, rows, folder / "torchrun", settings)
    with peer_run(folder / "torchrun", "torchrun", program) as peer:
        theirs = time_recoveries(peer, kills, lambda _: peer.kill_rank(), peer.running_again)
    job = job_of(recipe, model, rows, {"epochs": 3, "global_batch": 2, "micro_batch": 1}) | {"parallel": {"data": 2}}
    with muster_run(folder / "muster", job) as (run, cluster):

        def kill(_: int) -> None:
            cluster.until_standbys()
            run.kill_rank()

        ours = time_recoveries(run, kills, kill, run.running_again)
    share = f"{statistics.median(ours) / statistics.median(theirs):.2f}"
    heading = ["median (range)", "Muster", "TRL under torchrun", "share", "target"]
    print_table([heading, ["A killed rank of two, until both can step", spread(ours), spread(theirs), share, "0.2"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=Path, help="a JSON array of Alpaca rows")
    parser.add_argument("--pairs", type=Path, help="a JSON array of ShareGPT rows with `chosen` and `rejected`")
    parser.add_argument("--rows", nargs="+", choices=[*RECIPES, "recovery"], default=[*RECIPES, "recovery"])
    parser.add_argument("--steps", type=positive_number, default=4, help="to time, after one to warm up")
    parser.add_argument("--kills", type=positive_number, default=3)
    parser.add_argument("--tune", action="store_true", help="tries all of TRL's settings, and takes the fastest")
    arguments = parser.parse_args()
    model, chats, pairs = download(MODEL), read_rows(arguments.chats, False), read_rows(arguments.pairs, True)
    table = [["samples a second", "Muster", "TRL", "ratio", "peak memory", "ratio", "target"]]
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        for recipe in (RECIPES[name] for name in arguments.rows if name in RECIPES):
            rows = pairs if "dpo" in recipe.sections else chats
            table.append(compare(recipe, model, rows, Path(folder), arguments.steps, arguments.tune))
        if len(table) > 1:
            print_table(table)
        if "recovery" in arguments.rows:
            compare_recoveries(model, chats, Path(folder), arguments.kills)


if __name__ == "__main__":
    main()
