"""A job at data 2, by default the reference workload, under Muster and under its peers, to kill and to watch."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from tests.cluster.cli import ROOT, Job
from tests.cluster.cluster import Cluster
from tests.cluster.processes import descendants_of, send_signal, wait_for
from tests.cluster.specs import Json

from .turns import PEER_ENVIRONMENT, pinned
from .workload import reference_job

# Watching takes CPU from the ranks, so it is slow, and times come from the systems' own clocks.
POLL_SECONDS = 0.25


class Run(Protocol):
    def step(self) -> int:
        """The last step that has finished and is kept."""

    def kill_rank(self) -> None: ...


def until_next_step(run: Run) -> int:
    before = run.step()
    return wait_for("a step", lambda: step if (step := run.step()) > before else None, POLL_SECONDS)


class MusterRun:
    def __init__(self, cluster: Cluster, job: Job) -> None:
        self.cluster = cluster
        self.job = job

    def step(self) -> int:
        return int(self.job.status()["step"])

    def kill_rank(self) -> None:
        send_signal(self.job.status()["ranks"][1]["pid"], signal.SIGKILL)

    def running_again(self, incidents: int) -> float:
        """When the job came back from that incident, in seconds since 1970."""

        def recovered() -> Json | None:
            time.sleep(1)
            found: list[Json] = self.job.status()["incidents"][incidents - 1 :]
            return found[0] if found and found[0]["recovery_ms"] > 0 else None

        incident = wait_for("the recovery", recovered)
        return float(incident["time"] + incident["recovery_ms"] / 1000)


class PinnedCluster(Cluster):
    """Gives each worker a core of its own, as a node would have. A spare takes that of the worker that it replaces."""

    def start_on_core(self, name: str, core: int) -> None:
        allowed = sorted(os.sched_getaffinity(0))
        with pinned([allowed[core % len(allowed)]]):
            self.start_workers(name)


@contextlib.contextmanager
def muster_run(folder: Path, job: Json | None = None, **changes: Any) -> Iterator[tuple[MusterRun, PinnedCluster]]:
    folder.mkdir()
    with PinnedCluster(folder) as cluster:
        cluster.start_on_core("node0", 0)
        cluster.start_on_core("node1", 1)
        spec = job or reference_job(folder, **({"parallel": {"data": 2}} | changes))
        run = MusterRun(cluster, cluster.submit(spec, paced=False))
        until_next_step(run)
        yield run, cluster


class PeerRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def events(self, event: str) -> list[Json]:
        file = self.folder / "events.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        return [found for line in lines if (found := json.loads(line))["event"] == event]

    def step(self) -> int:
        return max((int(event["step"]) for event in self.events("step")), default=0)

    def kill_rank(self) -> None:
        send_signal([event["pid"] for event in self.events("ready") if event["rank"] == 1][-1], signal.SIGKILL)

    def running_again(self, restarts: int) -> float:
        ready = wait_for("the restart", lambda: self.events("ready")[2 * restarts + 1 :], POLL_SECONDS)
        return float(ready[0]["time"])


@contextlib.contextmanager
def script_run(folder: Path, size: str, **keys: Json) -> Iterator[PeerRun]:
    """The peer's own script with muster.State, on two nodes."""
    folder.mkdir()
    with PinnedCluster(folder) as cluster:
        cluster.start_on_core("node0", 0)
        cluster.start_on_core("node1", 1)
        command = [sys.executable, "-m", "tests.bench.peer_rank", "state", str(folder), size]
        env = PEER_ENVIRONMENT | {"PYTHONPATH": str(ROOT / "python")}
        cluster.submit({"command": command, "ranks": 2, "work_dir": str(ROOT), "env": env, **keys}, paced=False)
        run = PeerRun(folder)
        until_next_step(run)
        yield run


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def peer_run(folder: Path, peer: str, program: Sequence[object] = ()) -> Iterator[PeerRun]:
    """`program` is a module and its arguments."""
    folder.mkdir()
    lighthouse = f"127.0.0.1:{free_port()}"
    env = os.environ | PEER_ENVIRONMENT | {"OMP_NUM_THREADS": "1", "TORCHFT_LIGHTHOUSE": f"http://{lighthouse}"}
    started: list[subprocess.Popen[bytes]] = []

    def start(*command: object, **variables: str) -> None:
        with (folder / "log.txt").open("ab") as log:
            started.append(
                subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env={**env, **variables}, cwd=ROOT)
            )

    def torchrun(ranks: int, **variables: str) -> None:
        flags = (
            "--nproc-per-node",
            ranks,
            "--max-restarts",
            1000,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        )
        module = program or ("tests.bench.peer_rank", peer, folder)
        start(sys.executable, "-m", "torch.distributed.run", *flags, "-m", *module, **variables)

    try:
        if peer == "torchft":
            timing = ("--quorum_tick_ms", 100, "--join_timeout_ms", 100, "--heartbeat_timeout_ms", 1000)
            start("torchft_lighthouse", "--bind", lighthouse, "--min_replicas", 2, *timing)
            for replica in "01":
                torchrun(1, REPLICA_GROUP_ID=replica)
        else:
            torchrun(2)
        run = PeerRun(folder)
        until_next_step(run)
        yield run
    finally:
        for process in started:
            for pid in (process.pid, *descendants_of(process.pid)):
                send_signal(pid, signal.SIGKILL)
            process.wait()
