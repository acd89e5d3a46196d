"""A short chaos run. `./run chaos` is the long one."""

from pathlib import Path

from .chaos import Chaos


def test_jobs_survive_seeded_faults(tmp_path: Path) -> None:
    chaos = Chaos(tmp_path, seed=4)
    chaos.run(faults=24, layouts=["elastic", "pipeline", "tensor", "zero2", "muon-experts", "context"])
    sources = {result.incident["restored_from"] for result in chaos.results if result.incident}
    assert sources >= {"replica", "snapshot"}
