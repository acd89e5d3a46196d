"""Keeps a tracker's run equal to a job's kept history.

Trackers only append. So the run carries a mark of what it has been sent, and when that is no longer the start of the
job's history, a new run takes its place.
"""

import hashlib
import importlib
import json
import math
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..client.errors import Error, InvalidError
from ..client.job import AT_REST
from ..client.results import JobStatus, Json, Metrics

if TYPE_CHECKING:
    from ..client.job import Job

TRACKERS = ("mlflow", "wandb")
FOLLOW_SECONDS = 2
# A step that is repeated after a failure differs in nothing else.
TIMINGS = ("step_seconds", "tokens_per_second")


class Mark(NamedTuple):
    step: int
    # Of the settings, and the rows up to that step.
    digest: str
    # When that step ended, if the job had run without a break since it was submitted.
    time: float

    def after(self, row: Metrics) -> "Mark":
        kept = json.dumps({key: value for key, value in row.items() if key not in TIMINGS}, sort_keys=True)
        digest = hashlib.sha256((self.digest + kept).encode()).hexdigest()
        return Mark(row["step"], digest, self.time + (row["step_seconds"] or 0) * (row["step"] - self.step))

    def __str__(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str | None) -> "Mark | None":
        return Mark(*json.loads(text)) if text else None


class Point(NamedTuple):
    values: dict[str, float]
    mark: Mark


class Tracker(Protocol):
    def find(self, job_id: str) -> Mark | None:
        """Takes up the job's run, if it has one."""

    def begin(self, status: JobStatus, settings: Json, mark: Mark) -> None:
        """Starts a run, and deletes any that the job had."""

    def send(self, points: list[Point]) -> None:
        """Wherever it is cut short, the run's mark is that of the last point which has arrived."""

    def finish(self, state: str) -> str:
        """Returns where the run can be seen."""


def open_tracker(name: str, project: str | None) -> Tracker:
    if name not in TRACKERS:
        raise InvalidError(f"there is no tracker {name!r}; choose {' or '.join(TRACKERS)}")
    try:
        module = importlib.import_module(f".{name}_tracker", __package__)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        package = "mlflow-skinny" if name == "mlflow" else name
        raise Error(f"{name} is not installed; run `{sys.executable} -m pip install {package}`") from None
    tracker: Tracker = module.open_tracker(project)
    return tracker


def leaves(section: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + re.sub(r"\W", "_", name, flags=re.ASCII)
        if isinstance(value, dict):
            yield from leaves(value, f"{key}.")
        elif value != []:
            yield key, value


def numbers_in(row: Metrics) -> dict[str, float]:
    values = {key: float(value) for key, value in row.items() if isinstance(value, (int, float)) and key != "step"}
    # Any other that is None may just not have been reported.
    return values | {key: math.nan for key in ("loss", "eval_loss") if row.get(key, 0) is None}


class Mirror:
    def __init__(self, job: "Job", tracker: Tracker) -> None:
        self._job, self._tracker = job, tracker
        self.mark = tracker.find(job.id)
        # That in which the run was last seen to agree with the job.
        self._generation: int | None = None

    def _send(self, rows: list[Metrics], status: JobStatus) -> None:
        assert self.mark is not None
        points, mark = [], self.mark
        # A program may yet add to its newest row.
        for row in rows if status["state"] in AT_REST else rows[:-1]:
            mark = mark.after(row)
            points.append(Point(numbers_in(row), mark))
        self._tracker.send(points)
        self.mark = mark

    def update(self, status: JobStatus, last: bool) -> None:
        if self.mark is not None and status["generation"] == self._generation and not last:
            return self._send(self._job.metrics(self.mark.step), status)
        # Lost steps usually come again with the same values, and then the run can stay.
        if self.mark is not None and status["step"] < self.mark.step and not last:
            return None
        # Variables are where people put their secrets.
        settings = dict(leaves({key: value for key, value in self._job.spec().items() if key != "env"}))
        start = Mark(0, hashlib.sha256(json.dumps(settings).encode()).hexdigest(), status["submit_time"])
        rows, expected = self._job.metrics(), start
        for row in rows:
            if self.mark is not None and row["step"] <= self.mark.step:
                expected = expected.after(row)
        if self.mark is None or self.mark.digest != expected.digest:
            self._tracker.begin(status, settings, start)
            self.mark = start
        self._send([row for row in rows if row["step"] > self.mark.step], status)
        # One that is still starting has yet to go back.
        self._generation = status["generation"] if status["state"] == "RUNNING" else None
        return None


def mirror(job: "Job", tracker: Tracker, follow: bool) -> Json:
    run = Mirror(job, tracker)
    while True:
        status = job.wait(step=0)
        last = status["state"] in AT_REST or not follow
        if last or status["state"] == "RUNNING" or run.mark is None:
            run.update(status, last)
        if last:
            assert run.mark is not None
            return {"url": tracker.finish(status["state"]), "step": run.mark.step, "state": status["state"]}
        time.sleep(FOLLOW_SECONDS)
