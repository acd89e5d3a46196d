"""Training speed in each layout, beside PyTorch's on the same cores. Progress goes to stderr, and tables to stdout."""

import argparse
import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from tests.cluster.cli import ROOT, Job
from tests.cluster.cluster import Cluster
from tests.cluster.specs import Json, write_job

from .turns import MIB, Figures, Peer, pinned, positive_number, until_steps
from .workload import GPT2_SMALL, REFERENCE, SMALL_HY_V3, Workload, print_table, spread

# The first step faults memory in, and the second runs beside the first snapshot, which faults its own in. The second
# snapshot does so too, and counts against Muster.
WARM_UP_STEPS = 2
# Hides AVX-512, and with it the bf16 units, from both sides.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass(frozen=True)
class Row:
    key: str
    peer: str
    target: float | None
    # A function of peer_layouts, and its options.
    layout: str = "one_rank"
    options: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """One job of Muster's, whose turns count for each of the rows."""

    title: str
    rows: Sequence[Row]
    workload: Workload = REFERENCE
    parallel: Json = field(default_factory=dict)
    optimizer: str = "adamw"
    threads: int = 1
    # Of the matrix-product limit.
    wanted_share: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    # Its steps are so long that one makes a turn.
    long_steps: bool = False
    # The peer is so slow that its turn is one micro-batch, beside which its update still takes no time.
    slow_peer: bool = False

    @property
    def ranks(self) -> int:
        return 2 if self.parallel else 1

    @property
    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))[: self.ranks * self.threads]

    def job(self, folder: Path) -> Json:
        keys = {"parallel": self.parallel, "optimizer": {"type": self.optimizer}}
        return self.workload.job(folder, resources={"threads_per_rank": self.threads}, **keys)


COMPILED = {"compiled": True}
BF16 = replace(REFERENCE, precision="bf16")
LONG_ROWS = replace(REFERENCE, seq_len=2048, global_batch=2, micro_batch=1)
SETUPS = (
    Setup(
        "1 rank",
        [
            Row("eager", "eager", 1.2),
            Row("compile", "`torch.compile`", 1.05, options=COMPILED),
            # Where MKL is the slower library, this shows how much of a gain is only the choice of the other.
            Row("onednn", "eager, with oneDNN's products put in by hand", None, options={"onednn": True}),
        ],
        wanted_share=0.85,
    ),
    Setup(
        "data 2",
        [Row("ddp", "DDP, eager", 1.25, "ddp"), Row("ddp-compile", "DDP, compiled", 1.05, "ddp", COMPILED)],
        parallel={"data": 2},
    ),
    Setup("ZeRO 3 on 2", [Row("fsdp", "FSDP2", 1.4, "fsdp")], parallel={"data": 2, "zero": 3}, wanted_share=0.8),
    Setup(
        "ZeRO 3 on 2, weights kept gathered",
        [Row("fsdp-kept", "FSDP2, with no resharding in a step", None, "fsdp", {"keep_gathered": True})],
        parallel={"data": 2, "zero": 3, "keep_gathered": 20_000_000},
    ),
    Setup(
        "pipeline 2, the default schedule",
        [Row("pipeline", "`Schedule1F1B`", 1.25, "pipeline")],
        parallel={"pipeline": 2},
        wanted_share=0.8,
    ),
    Setup(
        "pipeline 2, `1f1b`",
        [Row("1f1b", "`Schedule1F1B`", None, "pipeline")],
        parallel={"pipeline": 2, "schedule": "1f1b"},
    ),
    Setup("tensor 2", [Row("tensor", "DTensor", 1.2, "tensor")], parallel={"tensor": 2}, wanted_share=0.8),
    Setup(
        "context 2, rows of 2,048",
        [Row("context", "gathered keys, by hand", None, "context")],
        LONG_ROWS,
        {"context": 2},
    ),
    Setup("1 rank, Muon", [Row("muon", "`torch.optim.Muon`", None, options={"muon": True})], optimizer="muon"),
    Setup("1 rank, AVX2 only", [Row("avx2", "eager", None)], env=AVX2),
    Setup("1 rank, bf16, AVX2 only", [Row("bf16-avx2", "autocast", 10)], BF16, env=AVX2, slow_peer=True),
    Setup("1 rank, bf16", [Row("bf16", "autocast", None)], BF16),
    Setup("1 rank, a small `hy_v3`", [Row("hy_v3", "transformers", 1.3)], SMALL_HY_V3, wanted_share=0.8),
    Setup("1 rank, 2 threads", [Row("threads", "eager", None)], threads=2, wanted_share=0.8),
    Setup("1 rank, GPT-2 small", [Row("gpt2", "eager", 1.2)], GPT2_SMALL, long_steps=True),
)


@dataclass
class Outcome:
    setup: Setup
    muster: Figures = field(default_factory=Figures)
    snapshot_bytes: int = 0
    # By the key of the row.
    peers: dict[str, Figures] = field(default_factory=dict)
    # By library, just after the turns.
    product_rates: dict[str, float] = field(default_factory=dict)


@functools.cache
def cpu_facts() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\t*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def has_bf16_units() -> bool:
    return "bf16" in cpu_facts().get("flags", "")


def first_step_time(job: Job) -> float:
    return float(next(line["time"] for line in job("logs") if "step 1 of" in line["text"]))


def take_musters_turn(outcome: Outcome, folder: Path, steps: int) -> None:
    """On a cluster of its own, with a worker for each rank. The coordinator shares the ranks' cores."""
    setup, figures, cores = outcome.setup, outcome.muster, outcome.setup.cores
    cluster = Cluster(folder)
    cluster.env.update(setup.env)
    del cluster.env["MUSTER_FAULT_DIR"]
    with contextlib.ExitStack() as stack:
        with pinned(cores):
            stack.enter_context(cluster)
        for rank in range(setup.ranks):
            with pinned(cores[rank :: setup.ranks]):
                cluster.start_workers(f"node{rank}")
        file = write_job(folder, "job", setup.job(folder))
        figures.parameters = cluster.muster("check", file)["parameters"]
        cluster.until_standbys()

        submitted = time.time()
        job = Job(cluster.muster, cluster.muster("submit", file)["id"])
        engines = cluster.engines() if len(cores) == 1 else []
        # Starting `muster status` again and again would take time from the ranks.
        waiting = stack.enter_context(cluster.muster.start("wait", job.id, "--json"))
        stack.callback(waiting.kill)

        def check() -> None:
            if waiting.poll() is not None:
                raise ChildProcessError(f"the job stopped: {job.status()['reason']}")

        rows, peak = until_steps(folder / "runs/job/metrics.jsonl", WARM_UP_STEPS + steps, check, engines)
        status = job.status()
        for disturbance in ("incidents", "skipped_steps"):
            assert not status[disturbance], f"the job had {disturbance}: {status}"
        figures.add_turn(setup.workload, rows[WARM_UP_STEPS:])
        figures.peak_bytes = max(figures.peak_bytes, peak)
        figures.start_seconds.append(first_step_time(job) - submitted)
        outcome.snapshot_bytes = max(outcome.snapshot_bytes, status["snapshot_bytes"])


def measure(setup: Setup, folder: Path, repeats: int, steps: int, with_peers: bool) -> Outcome:
    outcome, peers = Outcome(setup), []
    steps = 1 if setup.long_steps else steps
    slow_peer = setup.slow_peer or (setup.workload.precision == "bf16" and not has_bf16_units())
    peer_workload = replace(setup.workload, global_batch=setup.workload.micro_batch) if slow_peer else setup.workload
    with contextlib.ExitStack() as stack:
        for row in setup.rows if with_peers else ():
            with pinned(setup.cores):
                peer = Peer(folder / f"{row.key}.log", peer_workload, row.layout, row.options, setup.threads, setup.env)
            stack.callback(peer.close)
            peer.warm_up(1 if slow_peer else WARM_UP_STEPS)
            peers.append(peer)
            outcome.peers[row.key] = peer.figures
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                take_musters_turn(outcome, Path(scratch), steps)
            for peer in peers:
                peer.take_turn(1 if slow_peer else steps, sample_memory=len(setup.cores) == 1)
                outcome.muster.over(peer.figures)  # Fails early if the models differ.
            sides = {"Muster": outcome.muster} | outcome.peers
            rates = ", ".join(f"{name} {figures.rates[-1]:,.0f}" for name, figures in sides.items())
            print(f"{setup.title}: {rates} tokens a second", file=sys.stderr)
    command = [sys.executable, "-m", "tests.bench.product_rate"]
    outcome.product_rates = json.loads(subprocess.check_output(command, env={**os.environ, **setup.env}, cwd=ROOT))
    return outcome


def best_product_rates(outcomes: Sequence[Outcome], env: Mapping[str, str]) -> dict[str, float]:
    """Over the whole run, since a shared core can be slow for many seconds on end."""
    samples = [outcome.product_rates for outcome in outcomes if outcome.setup.env == env]
    return {library: max(sample[library] for sample in samples) for library in samples[0]}


def verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def print_speeds(outcomes: Sequence[Outcome]) -> None:
    table = [["layout", "peer", "Muster", "the peer", "ratio", "target", "share of the limit: Muster", "the peer"]]
    for outcome in outcomes:
        setup, ours = outcome.setup, outcome.muster
        limit = len(setup.cores) * max(best_product_rates(outcomes, setup.env).values()) / setup.workload.token_flops
        rates, share = spread(ours.rates, unit=""), f"{ours.rate / limit:.0%}"
        if setup.wanted_share:
            share += f" ({verdict(f'{setup.wanted_share:.0%}', ours.rate / limit >= setup.wanted_share)})"
        if not outcome.peers:
            table.append([setup.title, "", rates, "", "", "", share, ""])
            continue
        for row in setup.rows:
            theirs = outcome.peers[row.key]
            ratios = ours.over(theirs)
            target = verdict(f"{row.target:.2f} ×", statistics.median(ratios) >= row.target) if row.target else ""
            compared = [spread(theirs.rates, unit=""), spread(ratios, "×", decimals=2), target]
            table.append([setup.title, row.peer, rates, *compared, share, f"{theirs.rate / limit:.0%}"])
    print("Tokens a second, as the median (range) of the turns:\n")
    print_table(table)


def print_memory(outcomes: Sequence[Outcome]) -> None:
    table = [["peak private memory", "the engine", "the eager peer", "ratio", "target", "snapshots, besides"]]
    for outcome in outcomes:
        setup, ours, row = outcome.setup, outcome.muster.peak_bytes, outcome.setup.rows[0]
        if len(setup.cores) > 1 or setup.env or (setup.workload.precision, setup.optimizer) != ("fp32", "adamw"):
            continue
        compared = ["", "", ""]
        if row.key in outcome.peers and not row.options:
            theirs = outcome.peers[row.key].peak_bytes
            target = verdict("0.80 × or less", ours <= 0.8 * theirs) if row.key == "eager" else ""
            compared = [f"{theirs / MIB:,.0f} MiB", f"{ours / theirs:.2f} ×", target]
        table.append([setup.title, f"{ours / MIB:,.0f} MiB", *compared, f"{outcome.snapshot_bytes / MIB:,.0f} MiB"])
    if len(table) > 1:
        print_table(table)


def print_start(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        if "ddp" in outcome.peers:
            ours, theirs = outcome.muster.start_seconds, outcome.peers["ddp"].start_seconds[0]
            print(f"At data 2, the first step ended {spread(ours, 's', decimals=2)} after `muster submit` to idle")
            print(f"workers, and {theirs:.2f} s after starting torchrun with eager DDP, once.\n")


def print_hardware(outcomes: Sequence[Outcome]) -> None:
    cpu = cpu_facts()
    units = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in cpu.get("flags", "").split()]
    print(f"{cpu.get('model name')}, family {cpu.get('cpu family')}, with {', '.join(units)}.")
    print(f"PyTorch {metadata.version('torch')}. The limit is a core's best fp32 product rate, also in bf16 rows:")
    for env in sorted({tuple(outcome.setup.env.items()) for outcome in outcomes}):
        best = best_product_rates(outcomes, dict(env))
        rates = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {library}" for library, rate in best.items())
        print(f"{'With AVX2 only, ' if env else ''}{rates}.")


def main() -> None:
    keys = [row.key for setup in SETUPS for row in setup.rows]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=keys, default=keys, metavar="ROW", help=", ".join(keys))
    parser.add_argument("--repeats", type=positive_number, default=3, help="turns of each side (default: %(default)s)")
    parser.add_argument(
        "--steps", type=positive_number, default=2, help="timed in a turn (default: %(default)s; gpt2 takes 1)"
    )
    parser.add_argument("--alone", action="store_true", help="runs Muster and no peer")
    parser.add_argument("--avx2", action="store_true", help="hides AVX-512 from every row")
    parser.add_argument("--tiny", action="store_true", help="shrinks the models, only to see that the rows run")
    arguments = parser.parse_args()

    outcomes, failed = [], []
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        for whole in SETUPS:
            rows = [row for row in whole.rows if row.key in arguments.rows]
            setup = replace(whole, rows=rows, workload=whole.workload.tiny() if arguments.tiny else whole.workload)
            setup = replace(setup, env=AVX2) if arguments.avx2 else setup
            if not rows:
                continue
            try:
                assert len(setup.cores) == setup.ranks * setup.threads, "this row needs two cores"
                outcomes.append(measure(setup, Path(folder), arguments.repeats, arguments.steps, not arguments.alone))
            except (AssertionError, OSError):
                traceback.print_exc()
                failed.append(setup.title)
    if outcomes:
        for report in (print_speeds, print_memory, print_start, print_hardware):
            report(outcomes)
    if failed:
        sys.exit(f"No figures for: {'; '.join(failed)}. The errors are above.")


if __name__ == "__main__":
    main()
