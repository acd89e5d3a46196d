"""Strikes real jobs with seeded faults, and checks each incident and each job's result.

    python -m tests.cluster.chaos --faults 500 --seed 1

The seed decides the layouts, the faults and their victims. The moments at which they land are up to the machine.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .chaos_faults import KINDS, Blow, Kind, Scene, newest_whole_step, replica_survives
from .cli import Job, nodes, pids, restored_step
from .cluster import Cluster
from .mounts import FuseMount, fuse_mount, why_no_mounts
from .network import Network, why_no_namespaces
from .specs import EXPERTS, Json, merged, tiny_job, world_size
from .undisturbed import Undisturbed, finish

MUON: Json = {"type": "muon", "decay": "wsd"}
LAYOUTS: dict[str, Json] = {
    "data": {"parallel": {"data": 2}},
    "pipeline": {"parallel": {"pipeline": 2}},
    "tensor": {"parallel": {"tensor": 2, "sequence": True}},
    "zero1": {"parallel": {"data": 2, "zero": 1}, "optimizer": {"type": "lamb"}},
    "zero2": {"parallel": {"data": 2, "zero": 2}, "train": {"precision": "fp16", "loss_scale": {"window": 20}}},
    "zero3": {"parallel": {"data": 2, "zero": 3, "offload": True}, "train": {"precision": "bf16"}},
    "experts": {"parallel": {"data": 2, "expert": 2}, "model": EXPERTS},
    "data-pipeline": {"parallel": {"data": 2, "pipeline": 2, "schedule": "zero_bubble"}},
    "data-tensor": {"parallel": {"data": 2, "tensor": 2}},
    "zero3-groups": {"parallel": {"data": 4, "zero": 3, "zero_group": 2}},
    "context": {"parallel": {"context": 2}, "train": {"z_loss": 1e-3, "batch_ramp": {"from": 2, "steps": 60}}},
    "context-muon": {"parallel": {"data": 2, "min_data": 1, "context": 2, "zero": 2}, "optimizer": MUON},
    "muon-experts": {
        "parallel": {"data": 2, "expert": 2},
        "model": {"family": "hy_v3", "moe": {"experts": 4, "top_k": 2, "ffn": 16, "bias_update_rate": 0.01}},
        "optimizer": MUON,
    },
    "muon-tensor": {"parallel": {"data": 2, "tensor": 2}, "optimizer": MUON},
    "lora": {"parallel": {"data": 2, "zero": 3}, "lora": {"rank": 2, "dropout": 0.1}},
    "elastic": {"parallel": {"data": 3, "min_data": 1, "zero": 1}, "train": {"global_batch": 7, "micro_batch": 1}},
    "elastic-zero3": {"parallel": {"data": 4, "min_data": 1, "zero": 3, "zero_group": 2}},
    "elastic-pipeline": {"parallel": {"data": 2, "min_data": 1, "pipeline": 2}},
    "diverging": {"parallel": {"data": 2}, "optimizer": {"lr": 8, "min_lr": 8, "warmup_steps": 2000}},
}
WORKERS = ("a", "b", "c")
SOURCES = ("replica", "snapshot", "checkpoint")
TROUBLE = re.compile("cannot|hangs")
STEPS_A_FAULT = 16
MOST_FAULTS_A_JOB = 50
# No fault is begun this near the end of a job, which might finish under it.
LAST_STEPS = 120


@dataclass
class Result:
    kind: str
    incident: Json | None


def check_incident(job: Job, before: Json, after: Json, blow: Blow) -> Json:
    incident: Json = after["incidents"][-1]
    if blow.from_checkpoint is not None:
        source = "checkpoint" if blow.from_checkpoint else "start"
        assert (incident["cause"], incident["restored_from"]) == (blow.cause, source), f"{blow} gave {incident}"
        assert restored_step(incident) == blow.from_checkpoint, f"{blow} gave {incident}"
        return incident
    assert (incident["cause"], incident["rank"]) == (blow.cause, blow.culprit), f"{blow} gave {incident}"
    if blow.shrinks:
        assert after["parallel"]["data"] < before["parallel"]["data"], f"{blow} gave {after['parallel']}"
        return incident
    if blow.goes_back:
        assert incident["restored_from"] in {"checkpoint", "start"}, f"{blow} gave {incident}"
        return incident
    lost = blow.lost
    if lost is None:
        lost = [rank for rank, node in enumerate(nodes(before)) if node not in nodes(after)]
    replaced = [rank for rank, pid in enumerate(pids(before)) if pids(after)[rank] != pid]
    assert replaced == lost, f"ranks {replaced} got new engines, but {lost} were lost"
    if replica_survives(before, lost):
        assert (incident["restored_from"], incident["steps_lost"]) == ("replica", 0), f"a replica survived: {incident}"
        return incident

    recovery = next(event for event in reversed(job.events()) if event.startswith("Recovered"))
    found = re.search(r"from the (memory snapshots|checkpoint) of step (\d+)", recovery)
    assert found, f"no replica survived: {recovery}"
    step = int(found[2])
    # A checkpoint may be committed before the snapshot that it was written from has reached its buddy.
    newer_checkpoint = (
        found[1] == "checkpoint" and step > before["last_snapshot_step"] and blow.cause != "engine_killed"
    )
    assert incident["restored_from"] == ("checkpoint" if newer_checkpoint else "snapshot"), incident
    assert step >= before["last_snapshot_step"], f"{recovery}, but step {before['last_snapshot_step']} was secured"
    assert incident["steps_lost"] == incident["step"] - step, f"{recovery}: {incident}"
    return incident


def check_last_good(job: Job) -> None:
    """Some checkpoint that is left is about as good as the best that there ever was, and it loads."""
    losses = [row["loss"] for row in job("metrics")]

    def loss_at(step: int) -> float:
        return statistics.fmean(losses[max(0, step - 5) : step + 5])

    ever = [int(event.split()[-1]) for event in job.events() if event.startswith("Committed the checkpoint")]
    best = min(job("checkpoints"), key=lambda saved: loss_at(saved["step"]))
    assert loss_at(best["step"]) < 1.25 * min(map(loss_at, ever)), f"the best that is left is {best}"
    job.muster("export", best["path"], "--to", Path(best["path"]).with_name("export"))


class Chaos:
    def __init__(self, folder: Path, seed: int, kinds: Sequence[Kind] = KINDS, timeout_seconds: float = 1) -> None:
        self.results: list[Result] = []
        self.jobs = 0
        self._folder = folder
        self._generator = random.Random(seed)
        self._timeout_seconds = timeout_seconds
        self._undisturbed = Undisturbed(folder / "undisturbed")
        self._kinds = list(kinds)
        if reason := why_no_namespaces():
            print(f"No partitions: {reason}")
            self._kinds = [kind for kind in kinds if not kind.needs_network]
        if reason := why_no_mounts():
            print(f"No faults of mounts: {reason}")
            self._kinds = [kind for kind in self._kinds if not kind.needs_mounts]

    def run(self, faults: int, layouts: Sequence[str] = tuple(LAYOUTS)) -> None:
        """Takes the layouts in turn, with a fair share of the faults for each."""
        share = min(math.ceil(faults / len(layouts)), MOST_FAULTS_A_JOB)
        steps = LAST_STEPS + STEPS_A_FAULT * (share + 1)
        for layout in itertools.cycle(self._generator.sample(layouts, len(layouts))):
            if len(self.results) == faults:
                return
            self.jobs += 1
            recovery = {"timeout_seconds": self._timeout_seconds, "max_program_errors": faults, "replay_every": 7}
            spec = tiny_job(train={"steps": steps}, checkpoint={"every": 25}, recovery=recovery)
            spec["data"]["train"] = ["train*.txt"]
            spec["recovery"]["snapshot_every"] = self._generator.choice([1, 3, 5])
            self._run_job(layout, merged(spec, LAYOUTS[layout]), min(share, faults - len(self.results)))

    def _run_job(self, layout: str, spec: Json, faults: int) -> None:
        folder = self._folder / f"job-{self.jobs}-{layout}"
        with contextlib.ExitStack() as stack:
            network = None if why_no_namespaces() else stack.enter_context(Network())
            storage = None if why_no_mounts() else stack.enter_context(fuse_mount(folder / "runs"))
            cluster = stack.enter_context(Cluster(folder, network, own_mounts=storage is not None))
            if storage:
                stack.callback(storage.thaw)
            # Any two of them are enough.
            cluster.start_workers(*WORKERS, slots=math.ceil(world_size(spec) / 2))
            job = cluster.submit(spec)
            try:
                incidents = self._strike_job(layout, spec, cluster, storage, job, faults)
                outcome = finish(cluster, job)
                assert len(job.status()["incidents"]) == incidents, "an incident came with no fault"
                check_last_good(job)
            except BaseException:
                with contextlib.suppress(AssertionError):
                    record = {"status": job.status(), "events": job.events()}
                    (folder / "status.json").write_text(json.dumps(record, indent=1))
                raise
        outcome.assert_same(self._undisturbed(spec))
        print(f"{layout}: ended with its undisturbed digest {outcome.digest}", flush=True)
        shutil.rmtree(folder)

    def _strike_job(
        self, layout: str, spec: Json, cluster: Cluster, storage: FuseMount | None, job: Job, faults: int
    ) -> int:
        """Returns how many incidents the job should have."""
        incidents = 0
        status = self._until_protected(cluster, job)
        for _ in range(faults):
            if status["step"] > status["total_steps"] - LAST_STEPS:
                break
            scene = Scene(cluster, status, random.Random(self._generator.random()), storage)
            kinds = [kind for kind in self._kinds if kind.least_nodes <= len(scene.nodes()) and kind.suits(spec)]
            if not kinds:
                break
            (kind,) = scene.generator.choices(kinds, [kind.weight for kind in kinds])
            print(f"{len(self.results) + 1:4}  {layout}, step {status['step']}: {kind.name}", flush=True)
            whole = newest_whole_step(status)
            blow = kind.strike(scene)
            incident = None
            if blow.cause:
                incidents += blow.incidents
                job.until_recovered(incidents)
                # A coordinator that has just restarted shows a pid of 0 until the rank's worker reports.
                after = job.until("every rank's report", lambda status: all(pids(status)))
                cluster.faults.pace(cluster.engines, first=0.03)
                assert len(after["incidents"]) == incidents, f"one fault gave {after['incidents'][incidents - 1 :]}"
                incident = check_incident(job, status, after, blow)
            blow.repair()
            before, status = status, self._until_protected(cluster, job)
            assert len(status["incidents"]) == incidents, f"no fault explains {status['incidents'][incidents:]}"
            assert blow.goes_back or newest_whole_step(status) >= whole, f"the checkpoint of step {whole} is gone"
            if not blow.cause:
                assert (pids(status), status["generation"]) == (pids(before), before["generation"]), status
            self.results.append(Result(kind.name, incident))
        return incidents

    @staticmethod
    def _until_protected(cluster: Cluster, job: Job) -> Json:
        """Until the next fault would be a single one: nothing is left of the last, and a new snapshot is held."""
        step = job.status()["step"]
        cluster.until_standbys()
        job.until("links and storage to heal", lambda status: not any(map(TROUBLE.search, status["warnings"])))
        return job.until_snapshot(after=step)

    def summary(self) -> str:
        table = [["fault", "count", *SOURCES, "most steps lost", "median detect_ms", "median recovery_ms"]]
        for kind in self._kinds:
            results = [result for result in self.results if result.kind == kind.name]
            incidents = [result.incident for result in results if result.incident]
            sources = [incident["restored_from"] for incident in incidents]
            row = [kind.name, len(results), *map(sources.count, SOURCES), "-", "-", "-"]
            if incidents:
                row[-3] = max(incident["steps_lost"] for incident in incidents)
                row[-2] = round(statistics.median(incident["phases"]["detect_ms"] for incident in incidents))
                row[-1] = round(statistics.median(incident["recovery_ms"] for incident in incidents))
            table.append(list(map(str, row)))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=500, help="how many faults in all (default: 500)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--layout", action="append", choices=LAYOUTS, help="only this layout; may be repeated")
    parser.add_argument("--kind", action="append", choices=[kind.name for kind in KINDS], help="only this fault")
    parser.add_argument("--timeout", type=float, default=1, help="recovery.timeout_seconds (default: 1)")
    flags = parser.parse_args()
    if flags.faults < 1:
        parser.error("--faults must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    folder = Path(tempfile.mkdtemp(prefix="muster-chaos-"))
    kinds = [kind for kind in KINDS if not flags.kind or kind.name in flags.kind]
    chaos = Chaos(folder, flags.seed, kinds, flags.timeout)
    start = time.monotonic()
    try:
        chaos.run(flags.faults, flags.layout or tuple(LAYOUTS))
    except KeyboardInterrupt:
        sys.exit(f"\nInterrupted. The logs are in {folder}")
    except BaseException:
        print(f"\nFAILED with seed {flags.seed}. The logs and status.json are in {folder}", file=sys.stderr)
        raise
    finally:
        print(f"\n{chaos.summary()}")
    print(f"\nPassed: {len(chaos.results)} faults in {chaos.jobs} jobs, in {time.monotonic() - start:.0f} s")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
