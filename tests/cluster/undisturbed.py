"""What a job gives when nothing goes wrong, and comparisons with that."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from .cli import Job, metrics_file
from .cluster import Cluster
from .specs import Json, world_size

TIMINGS = ("step_seconds", "tokens_per_second")
# These say how a job is protected, and must never change its result.
PROTECTION = ("checkpoint", "recovery")


@dataclass
class Outcome:
    digest: str
    rows: list[Json]
    output_dir: Path

    @staticmethod
    def of(status: Json) -> "Outcome":
        assert status["state"] == "COMPLETED", status
        assert status["weights_digest"], status
        return Outcome(status["weights_digest"], metrics_file(status["output_dir"]), Path(status["output_dir"]))

    def assert_same(self, expected: "Outcome") -> None:
        """Bit for bit, with one row a step."""
        for row, wanted in self._pairs(expected):
            differing = [key for key in row.keys() | wanted.keys() if row.get(key) != wanted.get(key)]
            assert set(differing) <= set(TIMINGS), f"{row} is not {wanted}"
        assert self.digest == expected.digest, f"the digest {self.digest} is not {expected.digest}"

    def assert_close(self, expected: "Outcome") -> None:
        """To the 1e-4 by which two layouts may differ in loss, since they sum in another order."""
        for row, wanted in self._pairs(expected):
            assert math.isclose(row["loss"], wanted["loss"], rel_tol=1e-4), f"{row} is not {wanted}"
            assert (row["lr"], row["tokens"]) == (wanted["lr"], wanted["tokens"]), f"{row} is not {wanted}"

    def _pairs(self, expected: "Outcome") -> list[tuple[Json, Json]]:
        steps = [row["step"] for row in self.rows]
        assert steps == list(range(1, len(expected.rows) + 1)), f"there is not one row a step: {steps}"
        return list(zip(self.rows, expected.rows, strict=True))


def finish(cluster: Cluster, job: Job) -> Outcome:
    """Runs the job to its end, and checks that metrics.jsonl has the coordinator's rows."""
    outcome = Outcome.of(cluster.finish(job))
    assert job("metrics") == outcome.rows, "metrics.jsonl differs from `muster metrics`"
    return outcome


class Undisturbed:
    """Call it with a spec. Each is trained once, on one node and with the default protection."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outcomes: dict[str, Outcome] = {}

    def __call__(self, spec: Json) -> Outcome:
        spec = {key: section for key, section in spec.items() if key not in PROTECTION}
        key = json.dumps(spec, sort_keys=True)
        if key not in self._outcomes:
            with Cluster(self._folder / str(len(list(self._folder.glob("*"))))) as cluster:
                cluster.start_workers("alone", slots=world_size(spec))
                status = cluster.finish(cluster.submit(spec, paced=False))
            assert not status["incidents"], status
            self._outcomes[key] = Outcome.of(status)
        return self._outcomes[key]
