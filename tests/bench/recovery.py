"""What a failure, a checkpoint and protection cost on the reference workload, beside torchrun and torchft."""

import argparse
import re
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.cluster.processes import send_signal

from .runs import Run, muster_run, peer_run, until_next_step
from .workload import print_table, spread


def time_recoveries(
    run: Run, count: int, strike: Callable[[int], None], back_at: Callable[[int], float]
) -> list[float]:
    """In milliseconds. `strike` and `back_at` take the number of the fault, counted from 1."""
    times = []
    for fault in range(1, count + 1):
        until_next_step(run)
        strike(fault)
        struck = time.time()
        times.append(1000 * (back_at(fault) - struck))
    return times


def measure_failures(folder: Path, count: int) -> None:
    with peer_run(folder / "torchrun", "torchrun") as peer:
        restarts = time_recoveries(peer, count, lambda _: peer.kill_rank(), peer.running_again)
        saves = [1000 * event["seconds"] for event in peer.events("save")]

    with muster_run(folder / "faults", checkpoint={"every": 2}) as (run, cluster):
        faults = 0

        def back_at(_: int) -> float:
            return run.running_again(faults)

        def kill_engine(_: int) -> None:
            nonlocal faults
            faults += 1
            cluster.until_standbys()
            run.kill_rank()

        def strike_node(number: int) -> None:
            nonlocal faults
            faults += 1
            status = run.job.status()
            victim = status["ranks"][1]
            cluster.start_on_core(f"spare{faults}", int(status["ranks"][0]["node"] == "node0"))
            time.sleep(2)  # The spare loads its engine.
            for pid in (cluster.pid(victim["node"]), victim["pid"]):
                send_signal(pid, number)

        engine = time_recoveries(run, count, kill_engine, back_at)
        node = time_recoveries(run, count, lambda _: strike_node(signal.SIGKILL), back_at)
        silent = time_recoveries(run, 1, lambda _: strike_node(signal.SIGSTOP), back_at)
        log = run.job.muster.run("logs", run.job.id).stdout
        stalls = [float(ms) for ms in re.findall(r"the checkpoint stalled the step loop for ([\d.]+) ms", log)]

    def row(what: str, ours: list[float], theirs: list[float], target: str) -> list[str]:
        return [
            what,
            spread(ours),
            spread(theirs),
            f"{statistics.median(theirs) / statistics.median(ours):.1f} x",
            target,
        ]

    print_table(
        [
            ["median (range)", "Muster", "torchrun and torch.save", "ratio", "target"],
            row("killed engine, until running", engine, restarts, "6 x"),
            row("killed node with a spare, until running", node, restarts, "6 x"),
            row("stall for a checkpoint", stalls, saves, "10 x"),
            ["silent node at the default timeout of 10 s, until running", f"{silent[0]:,.0f} ms", "", "", ""],
        ]
    )


def measure_protection(folder: Path, seconds: float) -> None:
    """ZeRO 1 has no replica, so the snapshots are all that protects it."""
    with muster_run(folder / "protection", parallel={"data": 2, "zero": 1}) as (run, _):
        time.sleep(seconds)
        status = run.job.status()
    print(
        f"Protection took {status['protection_cost']:.1%} of {status['step']} steps at ZeRO 1 (target: 3% or less).\n"
    )


def steps_a_minute(run: Run, period: float, kills: int) -> float:
    first, start = until_next_step(run), time.monotonic()
    for kill in range(kills):
        time.sleep(max(0, start + (kill + 0.5) * period - time.monotonic()))
        run.kill_rank()
    time.sleep(max(0, start + kills * period - time.monotonic()))
    return 60 * (until_next_step(run) - first) / (time.monotonic() - start)


def goodput_row(name: str, run: Run, seconds: float) -> list[str]:
    """Each share is of the same system's own speed with no failures."""
    first, start = until_next_step(run), time.monotonic()
    for _ in range(3):
        last = until_next_step(run)
    calm = 60 * (last - first) / (time.monotonic() - start)
    rates = [steps_a_minute(run, period, max(1, round(seconds / period))) for period in (60, 15)]
    return [name, f"{calm:.1f}", *(f"{rate:.1f} ({rate / calm:.0%})" for rate in rates)]


def measure_goodput(folder: Path, seconds: float) -> None:
    rows = [["kept steps a minute", "no failures", "a kill each 60 s", "a kill each 15 s"]]
    with muster_run(folder / "goodput") as (run, _):
        rows.append(goodput_row("Muster", run, seconds))
    for name in ("torchrun", "torchft"):
        try:
            with peer_run(folder / f"goodput-{name}", name) as peer:
                row = goodput_row(name, peer, seconds)
                if sum(event["step"] == 1 for event in peer.events("step") if event["rank"] == 0) > 1:
                    row[2:] = ["no figure: a kill made it start again from step 1", ""]
                rows.append(row)
        except (TimeoutError, FileNotFoundError) as error:
            rows.append([name, f"did not run: {error}", "", ""])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5, help="of each kind")
    parser.add_argument("--seconds", type=float, default=120, help="of each run that measures protection or goodput")
    parser.add_argument("--only", choices=["failures", "protection", "goodput"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        if arguments.only in (None, "failures"):
            measure_failures(Path(folder), arguments.kills)
        if arguments.only in (None, "protection"):
            measure_protection(Path(folder), arguments.seconds)
        if arguments.only in (None, "goodput"):
            measure_goodput(Path(folder), arguments.seconds)


if __name__ == "__main__":
    main()
