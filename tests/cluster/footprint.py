"""What a process holds, and whether that grows over a series of samples."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

type Footprint = dict[str, int]


def footprint_of(pid: int) -> Footprint:
    """Its memory is without mapped files, whose pages come and go as the kernel pleases."""
    folder = Path(f"/proc/{pid}")
    status = {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text())}
    return {
        "private KiB": status["RssAnon"] + status["VmSwap"],
        "shared KiB": status["RssShmem"],
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": status["Threads"],
        "mappings": (folder / "maps").read_text().count("\n"),
    }


@dataclass
class Trend:
    """One measure's median in each quarter of a run. The first quarter is the warm-up."""

    measure: str
    quarters: list[int]

    @property
    def rise(self) -> int:
        return self.quarters[3] - self.quarters[1]


def trends_of(samples: Sequence[Footprint]) -> list[Trend]:
    quarters = [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)]
    return [
        Trend(measure, [statistics.median_low(sample[measure] for sample in quarter) for quarter in quarters])
        for measure in samples[0]
    ]
