"""Muon's share of a step, and the steps that it needs to reach AdamW's held-out loss on a text."""

import argparse
import functools
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.cluster.cli import Muster, metrics_file
from tests.cluster.cluster import private_environment
from tests.cluster.specs import Json, write_job

from .turns import positive_number
from .workload import REFERENCE, print_table

# Each optimizer's best lies inside them on the Shakespeare text, or the table shows that it does not.
RATES = (8e-4, 2e-3, 3e-3, 5e-3, 1.2e-2)
MODEL = {"family": "llama", "layers": 2, "hidden": 96, "heads": 3, "ffn": 256}


def train(folder: Path, spec: Json) -> Json:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        muster = Muster(private_environment(folder), deadline_seconds=3600)
        status: Json = muster("run", write_job(Path(scratch), "job", spec))
        return status | {"rows": metrics_file(status["output_dir"])}


def measure_cost(folder: Path) -> None:
    """With one token a row, the two optimizers' steps differ by what they would in any batch, and by far less noise."""

    def seconds(optimizer: str, steps: int, **sizes: int) -> float:
        job = replace(REFERENCE, **sizes).job(  # type: ignore[arg-type]
            folder, optimizer={"type": optimizer}, train={"steps": steps}, resources={"threads_per_rank": 1}
        )
        return float(statistics.median(row["step_seconds"] for row in train(folder, job)["rows"][1:]))

    adamw, muon = (seconds(name, 10, seq_len=1, global_batch=2) for name in ("adamw", "muon"))
    whole = seconds("adamw", 3, global_batch=64)
    print(f"Muon adds {muon - adamw:.2f} s to a reference step of 64 rows, which takes {whole:.1f} s:", end=" ")
    print(f"{(muon - adamw) / whole:.1%} (target: 10% or less).\n")


def measure_steps(folder: Path, text: Path, steps: int) -> None:
    @functools.cache
    def loss(optimizer: str, rate: float, length: int) -> float:
        """Each length is a run of its own, with its own cool-down."""
        schedule = {
            "lr": rate,
            "min_lr": 0,
            "decay": "wsd",
            "warmup_steps": length // 20,
            "cooldown_steps": length // 3,
        }
        spec = {
            "model": MODEL,
            "data": {"train": [str(text)], "tokenizer": "bytes", "seq_len": 64, "eval_fraction": 0.05},
            "train": {"steps": length, "global_batch": 16, "micro_batch": 16},
            "optimizer": {"type": optimizer, **schedule},
            "eval": {"every": 0},
            "checkpoint": {"every": 0},
            "resources": {"device": "cpu"},
        }
        found = float(train(folder, spec)["eval_loss"])
        print(f"{optimizer} at {rate} for {length} steps: {found:.4f}", file=sys.stderr)
        return found

    table = {name: {rate: loss(name, rate, steps) for rate in RATES} for name in ("adamw", "muon")}
    print_table(
        [
            [f"held-out loss after {steps} steps, by rate", *RATES],
            *([name, *(f"{value:.4f}" for value in losses.values())] for name, losses in table.items()),
        ]
    )
    goal, rate = min(table["adamw"].values()), min(RATES, key=table["muon"].__getitem__)
    length = steps
    while length > steps // 10 and loss("muon", rate, length - steps // 10) <= goal:
        length -= steps // 10
    reached = loss("muon", rate, length) <= goal
    print(f"Muon {'reaches' if reached else 'does not reach'} AdamW's best, {goal:.4f}, in {length} steps of {steps}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="to train on, such as Tiny Shakespeare; without it, only the cost")
    parser.add_argument("--steps", type=positive_number, default=500, help="of AdamW's runs (default: %(default)s)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        measure_cost(Path(folder))
        if arguments.text:
            measure_steps(Path(folder), arguments.text.resolve(), max(arguments.steps, 10))


if __name__ == "__main__":
    main()
