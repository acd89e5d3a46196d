"""A job's run in Weights & Biases, which the setting muster_job identifies."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any

import wandb

from ..client.errors import Error
from ..client.results import JobStatus, Json
from .mirror import Mark, Point


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except wandb.Error as error:
        raise Error(f"W&B: {error}") from None


class WandbTracker:
    def __init__(self, project: str | None) -> None:
        self._project = project or os.environ.get("WANDB_PROJECT") or "muster"
        self._run: Any = None

    def _start(self, **settings: object) -> None:
        # This machine and this process are not those that train.
        quiet = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True)
        self._run = wandb.init(project=self._project, reinit="create_new", settings=quiet, **settings)

    def _stored_runs(self) -> list[Any]:
        if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            return []
        try:
            return list(wandb.Api().runs(self._project, {"config.muster_job": self._job_id}))
        except ValueError as error:
            if "Could not find project" not in str(error):
                raise
            return []

    @own_errors()
    def find(self, job_id: str) -> Mark | None:
        self._job_id = job_id
        runs = self._stored_runs()
        if len(runs) != 1:
            return None
        self._start(id=runs[0].id, resume="must")
        return Mark.parse(self._run.summary.get("muster_mark"))

    @own_errors()
    def begin(self, status: JobStatus, settings: Json, mark: Mark) -> None:
        if self._run is not None:
            self._run.finish()
        for old in self._stored_runs():
            old.delete()
        self._start(id=secrets.token_hex(4), name=status["name"], config=settings | {"muster_job": self._job_id})
        self._run.define_metric("muster_mark", hidden=True)
        self._run.summary["muster_mark"] = str(mark)

    @own_errors()
    def send(self, points: list[Point]) -> None:
        for values, mark in points:
            self._run.log(values | {"muster_mark": str(mark)}, step=mark.step, commit=True)

    @own_errors()
    def finish(self, state: str) -> str:
        place = str(self._run.dir if self._run.offline else self._run.url)
        self._run.finish(exit_code=int(state == "FAILED"))
        return place


open_tracker = WandbTracker
