"""A job's run in MLflow, which the tag muster.job identifies."""

import contextlib
import json
import os
import posixpath
from collections.abc import Iterator

import mlflow
from mlflow.entities import Metric, Param, RunTag

from ..client.errors import Error, InvalidError
from ..client.results import JobStatus, Json
from .mirror import Mark, Point

# The server's limits for one request.
MOST_ENTRIES, MOST_PARAMS, LONGEST_PARAM = 1000, 100, 6000
STATUSES = {"COMPLETED": "FINISHED", "FAILED": "FAILED", "CANCELLED": "KILLED", "PAUSED": "SCHEDULED"}


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except mlflow.MlflowException as error:
        raise Error(f"MLflow: {error.message}") from None


def metric_name(name: str) -> str:
    """MLflow refuses one that is not a plain path."""
    return name if posixpath.normpath(name) == name else name.replace("/", "_")


class MlflowTracker:
    @own_errors()
    def __init__(self, project: str | None) -> None:
        if not mlflow.is_tracking_uri_set():
            raise InvalidError("MLFLOW_TRACKING_URI is not set; set it to the server, as in http://localhost:5000")
        self._client = mlflow.MlflowClient()
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "muster"
        if (by_id := os.environ.get("MLFLOW_EXPERIMENT_ID")) and not project:
            self._experiment = by_id
            return
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            except mlflow.MlflowException as error:
                # That of another job of the same sweep was quicker.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        self._experiment = self._client.get_experiment_by_name(name).experiment_id

    @own_errors()
    def find(self, job_id: str) -> Mark | None:
        runs = self._client.search_runs([self._experiment], f"tags.`muster.job` = '{job_id}'")
        self._runs = [run.info.run_id for run in runs]
        if len(runs) != 1:
            return None
        self._client.update_run(self._runs[0], "RUNNING")
        return Mark.parse(runs[0].data.tags.get("muster.mark"))

    @own_errors()
    def begin(self, status: JobStatus, settings: Json, mark: Mark) -> None:
        tags = {"muster.job": status["id"], "mlflow.user": status["owner"]}
        run = self._client.create_run(self._experiment, int(1000 * mark.time), tags, status["name"]).info.run_id
        for old in self._runs:
            self._client.delete_run(old)
        self._runs = [run]
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
        params = [Param(key, text[:LONGEST_PARAM]) for key, text in texts.items()]
        for first in range(0, len(params), MOST_PARAMS):
            self._client.log_batch(run, params=params[first : first + MOST_PARAMS], synchronous=True)
        self._client.set_tag(run, "muster.mark", str(mark), synchronous=True)

    @own_errors()
    def send(self, points: list[Point]) -> None:
        # The server drops a value that it already has with the same step and time.
        count = max(1, (MOST_ENTRIES - 1) // max((len(point.values) for point in points), default=1))
        for first in range(0, len(points), count):
            some = points[first : first + count]
            metrics = [
                Metric(metric_name(name), value, int(1000 * mark.time), mark.step)
                for values, mark in some
                for name, value in values.items()
            ]
            tags = [RunTag("muster.mark", str(some[-1].mark))]
            self._client.log_batch(self._runs[0], metrics, tags=tags, synchronous=True)

    @own_errors()
    def finish(self, state: str) -> str:
        if state in STATUSES:
            self._client.set_terminated(self._runs[0], STATUSES[state])
        scheme, mark, place = mlflow.get_tracking_uri().partition("://")
        # Without any password.
        server = scheme + mark + place.rpartition("@")[2].rstrip("/")
        return f"{server}/#/experiments/{self._experiment}/runs/{self._runs[0]}"


open_tracker = MlflowTracker
