"""`muster plan --calibrate` against the measured step time of each row of the training benchmark."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.cluster.cli import Muster
from tests.cluster.cluster import private_environment
from tests.cluster.specs import Json, write_job

from .train import SETUPS, Outcome, Setup, take_musters_turn, verdict
from .turns import pinned, positive_number
from .workload import REFERENCE, print_table


def plan_of(setup: Setup, folder: Path) -> Json:
    muster = Muster(private_environment(folder) | dict(setup.env), deadline_seconds=600)
    hardware = ("--nodes", 1, "--slots", setup.ranks, "--memory", "8GiB")
    with pinned(setup.cores):
        plan: Json = muster("plan", write_job(folder, "planned", setup.job(folder)), "--calibrate", *hardware)
    return plan


def step_seconds(setup: Setup, folder: Path, steps: int) -> float:
    outcome = Outcome(setup)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        take_musters_turn(outcome, Path(scratch), steps)
    return setup.workload.tokens_a_step / outcome.muster.rate


def main() -> None:
    keys = [setup.rows[0].key for setup in SETUPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=keys, default=keys, metavar="ROW", help=", ".join(keys))
    parser.add_argument("--steps", type=positive_number, default=4, help="timed in each row (default: %(default)s)")
    arguments = parser.parse_args()
    table = [["layout", "planned", "measured", "error", "target"]]
    # The reference workload's layouts on two ranks, and the one that a plan for them puts first.
    rivals: dict[str, float] = {}
    first: Setup | None = None
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as name:
        folder = Path(name)
        for setup in (setup for setup in SETUPS if setup.rows[0].key in arguments.rows):
            plan, measured = plan_of(setup, folder), step_seconds(setup, folder, arguments.steps)
            planned = plan["given"]["step_seconds"]
            error = planned / measured - 1
            table.append(
                [
                    setup.title,
                    f"{planned:.2f} s",
                    f"{measured:.2f} s",
                    f"{error:+.0%}",
                    verdict("15%", abs(error) <= 0.15),
                ]
            )
            print(*table[-1], sep=", ", file=sys.stderr)
            if setup.ranks == 2 and setup.workload == REFERENCE:
                rivals[setup.title] = measured
                best = plan["layouts"][0]
                workload = replace(REFERENCE, micro_batch=best["micro_batch"])
                first = first or replace(setup, workload=workload, parallel=best["parallel"])
        print_table(table)
        if first is not None:
            chosen, (fastest, title) = (
                step_seconds(first, folder, arguments.steps),
                min(zip(rivals.values(), rivals, strict=True)),
            )
            axes = {key: first.parallel[key] for key in ("data", "context", "tensor", "pipeline", "zero")}
            print(f"The first choice for two ranks is {axes}, with {first.workload.micro_batch} rows at a time.")
            met = verdict("5%", chosen <= 1.05 * fastest)
            print(f"It takes {chosen:.2f} s, and the fastest row, {title}, {fastest:.2f} s: {met}.")


if __name__ == "__main__":
    main()
