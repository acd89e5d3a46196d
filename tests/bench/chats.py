"""Preparing conversations against `datasets.map` with `apply_chat_template`, and the cost of ten times as many.

Both sides read JSONL, render SmolLM2's template, tokenise and write the ids to disk, on the same cores. Muster's time
also covers loading the tokenizer and finding the targets. The peer's leaves out its imports and loading the tokenizer.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import psutil
from transformers import PreTrainedTokenizerFast

from tests.cluster.hub import TOKENIZER_FILES, download
from tests.cluster.specs import Json

from .corpora import first_bytes, python_library, write_jsonl
from .tokenizer import MB, MODELS, PROGRAM
from .workload import print_table


def chats(count: int) -> Iterator[Json]:
    """Of one to three exchanges, and about 400 tokens."""
    text = "".join(first_bytes(python_library(), 5 * MB))
    draw = random.Random(0)

    def said(role: str, longest: int) -> Json:
        start = draw.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + draw.randint(20, longest)]}

    for _ in range(count):
        exchanges = ((said("user", 300), said("assistant", 1000)) for _ in range(draw.choice((1, 1, 2, 3))))
        yield {"messages": list(itertools.chain.from_iterable(exchanges))}


def muster(model: Path, file: Path) -> Json:
    """Memory is the peak of the engine's and the helpers' together."""
    chat = {"template": "model", "train_on": "assistant"}
    job = {"data": {"tokenizer": str(model / "tokenizer.json"), "train": [str(file)], "eod_id": 2, "chat": chat}}
    peak = 0
    with (
        tempfile.TemporaryDirectory(dir=file.parent) as store,
        psutil.Popen([PROGRAM, "tokenize", json.dumps(job), store], stdout=subprocess.PIPE) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children())))
            time.sleep(0.05)
        load, work = (phase for _, phase in sorted(json.load(process.stdout).items()))
    cpu_seconds = load["cpu_seconds"] + work["cpu_seconds"] + work["helper_cpu_seconds"]
    return {"seconds": load["seconds"] + work["seconds"], "cpu_seconds": cpu_seconds, "peak": peak}


def peer(model: Path, file: Path, cores: int) -> Json:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)

    def tokenize(row: Json) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(row["messages"], return_dict=False)}

    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    rows = datasets.Dataset.from_json(str(file), cache_dir=str(file.parent / "peer"))
    rows.map(tokenize, num_proc=cores if cores > 1 else None, remove_columns=["messages"])
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": sum(os.times()[:4]) - cpu_start}
    shutil.rmtree(file.parent / "peer")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=50_000)
    count = parser.parse_args().chats
    datasets.disable_progress_bars()
    model, cores = download(MODELS["SmolLM2"], TOKENIZER_FILES), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        file = write_jsonl(Path(folder, "chats.jsonl"), chats(count))
        ours, theirs = muster(model, file), peer(model, file, cores)
        more = muster(model, write_jsonl(file, chats(10 * count)))
    rows = [["", "chats", "time", "CPU time", "peak memory"]]
    for name, size, cost in (("`datasets.map`", count, theirs), ("Muster", count, ours), ("Muster", 10 * count, more)):
        memory = f"{cost['peak'] / 2**20:.0f} MiB" if "peak" in cost else ""
        rows.append([name, f"{size:,}", f"{cost['seconds']:.1f} s", f"{cost['cpu_seconds']:.1f} s", memory])
    by_time, by_cpu = (theirs[key] / ours[key] for key in ("seconds", "cpu_seconds"))
    print(f"On {cores} cores, Muster is {by_time:.1f} times as fast, and {by_cpu:.1f} times by CPU time.\n")
    print_table(rows)


if __name__ == "__main__":
    main()
