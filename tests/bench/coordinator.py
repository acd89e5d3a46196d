"""The real coordinator under 10,000 ranks, a million steps and 10,000 jobs, and under a tenth of each."""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.cli import BIN
from tests.cluster.cluster import COORDINATOR, Cluster
from tests.cluster.specs import Json, tiny_job, write_job

from .workload import print_table

MEMORY = {"memory_mib": "peak memory, MiB"}
RESTART = {"start_seconds": "a restart, CPU s", "start_mib": "memory after it, MiB"}
FIGURES = {
    "ranks": {
        "ranks": "ranks",
        "status_p50_ms": "status latency, median, ms",
        "status_p99_ms": "status latency, p99, ms (target: under 50)",
        "directive_ms": "lost node to the last directive, worst of 3, ms (target: under 1,000)",
        "cpu_seconds": "CPU time, s",
        "false_deaths": "false deaths",
    }
    | MEMORY,
    "steps": {"store_seconds": "storing them, CPU s"} | MEMORY | RESTART,
    "jobs": {
        "queue_seconds": "submitting them, CPU s",
        "idle_percent": "while they wait, % of a core",
        "drain_seconds": "starting and ending each, CPU s",
        "database_mib": "the database, MiB",
    }
    | MEMORY
    | RESTART,
}


class Unthrottled(Cluster):
    def _start(self, name: str, host: str, program: str, *arguments: object) -> None:
        super()._start(name, host, program, *arguments, "--rate-limit", 1_000_000)


def usage(pid: int) -> tuple[float, float]:
    """CPU seconds so far, and peak MiB."""
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK"), int(
        re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    ) / 1024


def sizes(kind: str, share: float, seconds: int) -> list[int]:
    workers, steps, pollers, jobs = (max(2, round(full * share)) for full in (1250, 1_000_000, 100, 10_000))
    return {"ranks": [workers, steps, pollers, seconds], "steps": [steps], "jobs": [min(100, jobs // 4), jobs]}[kind]


def measure(kind: str, share: float, seconds: int) -> Json:
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder, Unthrottled(Path(folder)) as cluster:
        spec = tiny_job(model={"heads": 8, "kv_heads": 8}, parallel={"tensor": 8}, train={"steps": 10**9})
        job = write_job(cluster.folder, "load", spec)
        command = [BIN.parent / "tests/coordinator_load", cluster.pid(COORDINATOR), job, kind]
        command += sizes(kind, share, seconds)
        output = subprocess.run(list(map(str, command)), env=cluster.env, stdout=subprocess.PIPE, check=True).stdout
        figures: Json = json.loads(output)
        figures["cpu_seconds"], figures["memory_mib"] = usage(cluster.pid(COORDINATOR))
        cluster.kill(COORDINATOR)
        cluster.start_coordinator()
        figures["start_seconds"], figures["start_mib"] = usage(cluster.pid(COORDINATOR))
        return figures | {"database_mib": (cluster.state_dir / "coordinator.db").stat().st_size / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the full size")
    parser.add_argument("--seconds", type=int, default=15, help="of polling")
    parser.add_argument("--only", choices=FIGURES)
    arguments = parser.parse_args()
    for kind in [arguments.only] if arguments.only else FIGURES:
        tenth, full = (measure(kind, arguments.share * share, arguments.seconds) for share in (0.1, 1))
        rows = [[kind, "a tenth", "full size", "growth"]]
        for key, name in FIGURES[kind].items():
            growth = f"{full[key] / tenth[key]:.1f} x" if tenth[key] else ""
            rows.append([name, *(f"{size[key]:,.2f}".removesuffix(".00") for size in (tenth, full)), growth])
        print_table(rows)


if __name__ == "__main__":
    main()
