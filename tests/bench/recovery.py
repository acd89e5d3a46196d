"""What a failure, a checkpoint and protection cost on the reference workload, beside torchrun and torchft."""

import argparse
import re
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.cluster.cli import metrics_file
from tests.cluster.processes import send_signal, wait_for

from .link_speed import link_bytes_a_second, memory_bytes_a_second
from .runs import PeerRun, Run, muster_run, peer_run, script_run, until_next_step
from .workload import BY_SIZE, print_table, spread

# For each parameter: its weight and two moments.
STATE_BYTES = 12
SETTLING_SECONDS = 6
# Between the checkpoints of a script whose stalls are measured.
SAVED_STEPS = {"1M": 20, "17M": 1}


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


def ratio_row(what: str, ours: list[float], theirs: list[float], target: str) -> list[str]:
    return [what, spread(ours), spread(theirs), f"{statistics.median(theirs) / statistics.median(ours):.1f} x", target]


def measure_failures(folder: Path, count: int) -> None:
    with peer_run(folder / "torchrun", "torchrun") as peer:
        restarts = time_recoveries(peer, count, lambda _: peer.kill_rank(), peer.running_again)
        saves = [1000 * event["seconds"] for event in peer.events("save")]

    with muster_run(folder / "faults", checkpoint={"every": 2}) as (run, cluster):
        wait_for("some checkpoints", lambda: run.job.status()["last_checkpoint_step"] > 8, period=2)
        log = run.job.muster.run("logs", run.job.id).stdout
        stalls = [float(ms) for ms in re.findall(r"the checkpoint stalled the step loop for ([\d.]+) ms", log)]
        faults = 0

        def back_at(_: int) -> float:
            return run.running_again(faults)

        def strike_node(number: int) -> None:
            nonlocal faults
            faults += 1
            status = run.job.status()
            victim = status["ranks"][1]
            cluster.start_on_core(f"spare{faults}", int(status["ranks"][0]["node"] == "node0"))
            time.sleep(2)  # The spare loads its engine.
            for pid in (cluster.pid(victim["node"]), victim["pid"]):
                send_signal(pid, number)

        node = time_recoveries(run, count, lambda _: strike_node(signal.SIGKILL), back_at)
        silent = time_recoveries(run, count, lambda _: strike_node(signal.SIGSTOP), back_at)

    print_table(
        [
            ["median (range)", "Muster", "torchrun and torch.save", "ratio", "target"],
            ratio_row("killed node with a spare, until running", node, restarts, "20 x"),
            ratio_row("stall for a checkpoint", stalls, saves, "10 x"),
            ["silent node with a spare, until running", spread(silent), "", "", "3 s"],
        ]
    )


def size_row(folder: Path, size: str, zero: int, count: int) -> list[str]:
    """Under ZeRO both ranks go back to their snapshots, and otherwise the new one copies the other."""
    job = BY_SIZE[size].job(folder, parallel={"data": 2, "zero": zero})
    with muster_run(folder / f"size-{size}-{zero}", job) as (run, cluster):

        def kill(_: int) -> None:
            cluster.until_standbys()
            step = run.job.until_snapshot()["step"]
            # The standby makes its memory ready, and a snapshot after the last recovery is held.
            time.sleep(SETTLING_SECONDS)
            run.job.until_step(step + 1)
            run.kill_rank()

        times = time_recoveries(run, count, kill, run.running_again)
        incidents = run.job.status()["incidents"]
        parameters = cluster.muster("check", cluster.folder / "job.json")["parameters"]
    phases = [
        statistics.median(one["phases"][key] for one in incidents) for key in ("place_ms", "connect_ms", "restore_ms")
    ]
    noticing = statistics.median(total - one["recovery_ms"] for total, one in zip(times, incidents, strict=True))
    rate = STATE_BYTES * parameters / (1 + zero) / (phases[-1] / 1000)
    limit = max((memory_bytes_a_second if zero else link_bytes_a_second)() for _ in range(3))
    return [
        f"{size}, {'snapshots' if zero else 'a replica'}",
        spread(times),
        *(f"{ms:.0f}" for ms in (noticing, *phases)),
        f"{rate / 1e9:.1f} of {limit / 1e9:.1f} ({rate / limit:.0%})",
    ]


def measure_sizes(folder: Path, sizes: list[str], count: int) -> None:
    rows = [["killed engine", "Muster", "notice", "place", "connect", "restore", "GB/s", "torchrun", "ratio"]]
    for size in sizes:
        program = ["tests.bench.peer_rank", "torchrun", folder / f"torchrun-{size}", size]
        with peer_run(folder / f"torchrun-{size}", "torchrun", program) as peer:
            wait_for("a checkpoint", (folder / f"torchrun-{size}/checkpoint.pt").exists)
            restarts = time_recoveries(peer, count, lambda _: peer.kill_rank(), peer.running_again)
        for zero in (0, 1):
            row = size_row(folder, size, zero, count)
            ours = float(row[1].split()[0].replace(",", ""))
            rows.append([*row, spread(restarts), f"{statistics.median(restarts) / ours:.1f} x"])
    print_table(rows)


def measure_shrinking(folder: Path, steps: int) -> None:
    """Two slots do their own work, and then that of three. The targets are 85% of the speed for each slot."""
    rows = [["tokens a second on 2 slots", "data 2", "for 3 logical ranks", "share"]]
    for zero in (0, 1, 3):
        rates = []
        for logical in (2, 3):
            changes = {"parallel": {"data": 2, "logical_data": logical, "zero": zero}, "train": {"global_batch": 12}}
            with muster_run(folder / f"shrunk-{zero}-{logical}", None, **changes) as (run, _):
                output_dir = wait_for(
                    "steps", lambda: (now := run.job.status())["step"] > steps + 2 and now["output_dir"], 2
                )
            rates.append(statistics.median(row["tokens_per_second"] for row in metrics_file(output_dir)[2:]))
        rows.append([f"ZeRO {zero}", *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.0%}"])
    print_table(rows)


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
    time.sleep(max(0, start + max(kills, 1) * period - time.monotonic()))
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


def measure_scripts(folder: Path, size: str, count: int, seconds: float) -> None:
    """One DDP script, with muster.State and with torch.save."""

    def measure(run: PeerRun) -> tuple[list[float], float]:
        # A standby loads PyTorch beside the first steps.
        time.sleep(2 * SETTLING_SECONDS)
        calm = steps_a_minute(run, 15, kills=0)
        restarts = time_recoveries(run, count, lambda _: run.kill_rank(), run.running_again)
        return restarts, steps_a_minute(run, 15, max(1, round(seconds / 15))) / calm

    program = ["tests.bench.peer_rank", "torchrun", folder / f"saves-{size}", size]
    with peer_run(folder / f"saves-{size}", "torchrun", program) as peer:
        their_restarts, their_goodput = measure(peer)
        saves = [1000 * event["seconds"] for event in peer.events("save")]
    with script_run(folder / f"state-{size}", size) as run:
        restarts, goodput = measure(run)
    every = SAVED_STEPS[size]
    with script_run(
        folder / f"stalls-{size}", size, checkpoint={"every": every}, recovery={"snapshot_every": 0}
    ) as run:
        wait_for("some checkpoints", lambda: run.step() > 14 * every, period=2)
        stalls = [1000 * one["seconds"] for one in run.events("step") if one["step"] % every == 0][12:]
    print_table(
        [
            [f"a script of {size}", "muster.State", "torchrun and torch.save", "ratio", "target"],
            ratio_row("killed rank, until stepping", restarts, their_restarts, "5 x"),
            ratio_row("stall for a checkpoint", stalls, saves, "10 x"),
            ["goodput at a kill each 15 s", f"{goodput:.0%}", f"{their_goodput:.0%}", "", "95%"],
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5, help="of each kind")
    parser.add_argument("--seconds", type=float, default=120, help="of each run that measures protection or goodput")
    parser.add_argument("--only", choices=["failures", "sizes", "shrinking", "protection", "goodput", "scripts"])
    parser.add_argument("--sizes", nargs="+", choices=BY_SIZE, default=["17M", "170M"], help="1B needs 80 GiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        if arguments.only in (None, "failures"):
            measure_failures(Path(folder), arguments.kills)
        if arguments.only in (None, "sizes"):
            measure_sizes(Path(folder), arguments.sizes, arguments.kills)
        if arguments.only in (None, "shrinking"):
            measure_shrinking(Path(folder), steps=6)
        if arguments.only in (None, "protection"):
            measure_protection(Path(folder), arguments.seconds)
        if arguments.only in (None, "goodput"):
            measure_goodput(Path(folder), arguments.seconds)
        for size in SAVED_STEPS if arguments.only in (None, "scripts") else ():
            measure_scripts(Path(folder), size, arguments.kills, arguments.seconds)


if __name__ == "__main__":
    main()
