"""Peak private memory of a rank, above an idle engine's, against ZeRO's arithmetic and against `muster plan`."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.cluster.cli import pids
from tests.cluster.cluster import Cluster
from tests.cluster.specs import Json, write_job

from .turns import MIB, private_bytes
from .workload import print_table, reference_job

RANKS = 4
# About 100 M parameters, with a batch so small that the state is nearly all of the memory.
MODEL = {"layers": 30, "hidden": 512, "heads": 8, "ffn": 1408, "vocab": 4096}
SMALL_BATCH = {"data": {"seq_len": 16}, "train": {"global_batch": 8, "micro_batch": 1}}
# On the reference workload, where activations matter.
OTHER_LAYOUTS: dict[str, Json] = {
    "one rank": {"train": {"global_batch": 8, "micro_batch": 8}},
    "pipeline 2, gpipe": {"parallel": {"pipeline": 2, "schedule": "gpipe"}, "train": {"global_batch": 8}},
    "tensor 2, sequence": {"parallel": {"tensor": 2, "sequence": True}, "train": {"global_batch": 8, "micro_batch": 8}},
    "data 2, bf16, full recompute": {
        "parallel": {"data": 2},
        "train": {"global_batch": 8, "micro_batch": 4, "precision": "bf16", "recompute": "full"},
    },
}


def measure(cluster: Cluster, name: str, idle: int, **changes: Any) -> tuple[int, Json]:
    """The peak of the rank that needs the most, over two steps, and the plan."""
    spec = reference_job(cluster.folder, recovery={"snapshot_every": 0}, **changes)
    file = write_job(cluster.folder, name, spec)
    plan = cluster.muster("plan", file, "--slots", RANKS, "--memory", "64GiB")
    job = cluster.submit(spec, name, paced=False)
    engines, peak = pids(job.until_state("RUNNING")), 0
    while job.status()["step"] < 2:
        for _ in range(100):
            peak = max(peak, *map(private_bytes, engines))
            time.sleep(0.005)
    cluster.kill("node")
    job("cancel", "--no-wait")
    cluster.start_workers("node")
    job.until_state("CANCELLED")
    return peak - idle, plan


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [["layout", "measured", "ZeRO's arithmetic", "`muster plan`"]]

    def compared(measured: int, predicted: float) -> str:
        return f"{predicted / MIB:,.0f} MiB (measured is {measured / predicted - 1:+.0%})"

    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder, Cluster(Path(folder)) as cluster:
        cluster.start_workers("node", slots=RANKS)
        cluster.until_standbys()
        idle = private_bytes(cluster.engines()[0])
        # Bytes for each parameter in fp32: 4 of weights, 4 of gradients and 8 of moments.
        for zero, each in enumerate([16, 8 + 8 / RANKS, 4 + 12 / RANKS, 16 / RANKS]):
            layout = {"data": RANKS, "zero": zero}
            peak, plan = measure(cluster, f"zero{zero}", idle, model=MODEL, parallel=layout, **SMALL_BATCH)
            predictions = (each * plan["parameters"], plan["given"]["memory_bytes"]["total"])
            name = f"{plan['parameters'] / 1e6:.0f} M, data {RANKS}, ZeRO {zero}"
            rows.append([name, f"{peak / MIB:,.0f} MiB", *(compared(peak, one) for one in predictions)])
        for index, (name, changes) in enumerate(OTHER_LAYOUTS.items()):
            peak, plan = measure(cluster, f"layout{index}", idle, **changes)
            rows.append(
                [f"17 M, {name}", f"{peak / MIB:,.0f} MiB", "", compared(peak, plan["given"]["memory_bytes"]["total"])]
            )
    print_table(rows)


if __name__ == "__main__":
    main()
