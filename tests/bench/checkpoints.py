"""How CPU time and memory grow with a checkpoint's size, and with the steps and checkpoints of a run."""

import argparse
import contextlib
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.cli import BIN
from tests.cluster.cluster import COORDINATOR, Cluster, private_environment
from tests.cluster.specs import Json, merged, tiny_job

from .workload import print_table, reference_job

MIB = 2**20
# The reference model, and one with ten times its parameters.
LAYERS = (6, 92)
STEPS = (1_000, 10_000)
STEPS_A_CHECKPOINT = 20
ONE_SHORT_STEP: Json = {"data": {"seq_len": 8}, "train": {"steps": 1, "global_batch": 1, "micro_batch": 1}}
SAMPLES_A_STATUS = 50


@dataclass
class Cost:
    seconds: float = 0
    peak_bytes: int = 0


def cost_so_far(pid: int) -> Cost:
    """Without its children. Memory counts shared and mapped pages too, so a snapshot's are in it."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    if not peak:
        raise ProcessLookupError(pid)
    return Cost(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), 1024 * int(peak[1]))


def run_job(folder: Path, spec: Json) -> dict[str, Cost]:
    """What each program spends from submit to completion, on a cluster that has never seen the output_dir."""
    with Cluster(folder) as cluster:
        cluster.start_workers("node")
        cluster.until_standbys()
        [engine] = cluster.engines()
        programs = {"coordinator": cluster.pid(COORDINATOR), "worker": cluster.pid("node"), "engine": engine}
        before = {name: cost_so_far(pid) for name, pid in programs.items()}
        after = dict(before)

        def completed(status: Json) -> bool:
            # The engine ends with the job, so its last sample stands for it.
            for _ in range(SAMPLES_A_STATUS):
                for name, pid in programs.items():
                    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                        after[name] = cost_so_far(pid)
                time.sleep(0.01)
            return bool(status["state"] == "COMPLETED")

        job = cluster.submit(spec, paced=False)
        while not completed(status := job.status()):
            assert status["state"] != "FAILED", status["reason"]
    return {name: Cost(after[name].seconds - before[name].seconds, after[name].peak_bytes) for name in programs}


def export(folder: Path, output_dir: Path) -> Cost:
    command = [str(BIN / "muster"), "export", str(output_dir), "--to", str(folder / "exported")]
    with subprocess.Popen(
        command, env=private_environment(folder), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        errors = process.stderr.read()
        _, ending, usage = os.wait4(process.pid, 0)
    assert ending == 0, errors
    return Cost(usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)


def measure(folder: Path, spec: Json) -> dict[str, float]:
    output_dir = folder / "run"
    spec = spec | {"output_dir": str(output_dir)}
    written = run_job(folder / "first", spec)
    figures: dict[str, float] = {
        "Steps": spec["train"]["steps"],
        "Checkpoints": len(list(output_dir.glob("checkpoints/*/COMMITTED"))),
        "MiB in the output_dir": sum(file.stat().st_size for file in output_dir.rglob("*")) / MIB,
    }
    # The job has taken its last step, so this only restores.
    restored = run_job(folder / "again", spec)
    costs = {f"Writing: {name}": cost for name, cost in written.items() if name != "engine"}
    costs |= {f"Restoring: {name}": cost for name, cost in restored.items()}
    costs["Exporting"] = export(folder, output_dir)
    figures |= {f"{name}, CPU ms": 1000 * cost.seconds for name, cost in costs.items()}
    return figures | {f"{name}, peak MiB": cost.peak_bytes / MIB for name, cost in costs.items()}


def large_model(folder: Path, layers: int) -> Json:
    return merged(reference_job(folder, model={"layers": layers}), ONE_SHORT_STEP)


def long_run(steps: int) -> Json:
    changes = {
        "model": {"layers": 1, "hidden": 8, "heads": 1, "kv_heads": 1, "ffn": 8, "dropout": 0},
        "checkpoint": {"every": STEPS_A_CHECKPOINT, "keep": steps},
        "recovery": {"snapshot_every": 0},
    }
    return merged(merged(tiny_job(**changes), ONE_SHORT_STEP), {"train": {"steps": steps}})


def compare(title: str, specs: list[Json]) -> None:
    results = []
    for spec in specs:
        with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
            results.append(measure(Path(folder), spec))
    usual, tenfold = results
    rows = [[title, "usual", "tenfold", "ratio"]]
    for name, figure in usual.items():
        rows.append(
            [name, f"{figure:,.0f}", f"{tenfold[name]:,.0f}", f"{tenfold[name] / figure:.1f}" if figure else ""]
        )
    print_table(rows)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        compare("A larger model", [large_model(Path(folder), layers) for layers in LAYERS])
    compare("A longer run", [long_run(steps) for steps in STEPS])


if __name__ == "__main__":
    main()
