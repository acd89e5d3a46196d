"""The real coordinator under 10,000 simulated ranks, 100 pollers and a million steps, and under a tenth of that."""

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

FIGURES = {
    "ranks": ("ranks", ""),
    "status_p50_ms": ("status latency, median, ms", ""),
    "status_p99_ms": ("status latency, p99, ms", "under 50"),
    "directive_ms": ("lost node to the last directive, worst of 3, ms", "under 1,000"),
    "store_ms": ("storing the steps, ms", ""),
    "memory_mib": ("peak memory, MiB", "under 1,024"),
    "cpu_seconds": ("CPU time, s", ""),
    "false_deaths": ("false deaths", "0"),
}


def measure(share: float, seconds: int) -> Json:
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder, Cluster(Path(folder)) as cluster:
        spec = tiny_job(model={"heads": 8, "kv_heads": 8}, parallel={"tensor": 8}, train={"steps": 10**9})
        sizes = [max(2, round(full * share)) for full in (1250, 1_000_000, 100)]
        command = [BIN.parent / "tests/coordinator_load", write_job(cluster.folder, "load", spec), *sizes, seconds]
        output = subprocess.run(list(map(str, command)), env=cluster.env, stdout=subprocess.PIPE, check=True).stdout
        process = Path(f"/proc/{cluster.pid(COORDINATOR)}")
        peak_kib = re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())[0]
        ticks = sum(map(int, (process / "stat").read_text().rpartition(") ")[2].split()[11:13]))
        figures: Json = json.loads(output)
        return figures | {"memory_mib": int(peak_kib) / 1024, "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the full size")
    parser.add_argument("--seconds", type=int, default=15, help="of polling")
    arguments = parser.parse_args()
    tenth, full = (measure(arguments.share * share, arguments.seconds) for share in (0.1, 1))
    rows = [["", "a tenth", "full size", "growth", "target"]]
    for key, (name, target) in FIGURES.items():
        growth = f"{full[key] / tenth[key]:.1f} x" if tenth[key] else ""
        rows.append([name, *(f"{size[key]:,.1f}".removesuffix(".0") for size in (tenth, full)), growth, target])
    print_table(rows)


if __name__ == "__main__":
    main()
