"""All that the command line does to one job."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .connection import POLL_SECONDS, AnyPath, Connection, flags_of, set_flags
from .errors import Error, JobError, UnavailableError, WaitTimeoutError
from .results import Checkpoint, Event, JobStatus, Json, LogLine, Metrics

Keys = Mapping[str, Any]
AT_REST = ("PAUSED", "COMPLETED", "FAILED", "CANCELLED")
# A rank's last lines may reach the coordinator after the job's end does.
LATE_LOG_SECONDS = 1
LAST_ID = 2**63 - 1
LONGEST_POLL_SECONDS = 1


class Job:
    """Get one from a Client."""

    def __init__(self, connection: Connection, status: JobStatus) -> None:
        self._connection = connection
        self.id, self.name, self.output_dir = status["id"], status["name"], status["output_dir"]

    def __repr__(self) -> str:
        return f"<muster.Job {self.name!r} ({self.id})>"

    def _call(self, method: str, **fields: Any) -> Any:
        return self._connection.call(method, job=self.id, **fields)

    def _run(self, command: str, flags: list[str]) -> Any:
        return self._connection.run(command, flags, self.id)

    def _until(
        self, what: str, timeout: float | None, done: Callable[[JobStatus], bool] = lambda _: False
    ) -> JobStatus:
        """Or until the job is at rest."""
        start = time.monotonic()
        deadline = math.inf if timeout is None else start + timeout
        while True:
            outage = ""
            try:
                status: JobStatus = self._call("GetJob", deadline=deadline)
                if status["state"] in AT_REST or done(status):
                    return status
            except UnavailableError as error:
                outage = f": {error}"
            now = time.monotonic()
            if now >= deadline:
                raise WaitTimeoutError(f"gave up after {timeout:g} s of waiting for {what}{outage}")
            time.sleep(min(max(POLL_SECONDS, (now - start) / 100), LONGEST_POLL_SECONDS, deadline - now))

    def status(self) -> JobStatus:
        status: JobStatus = self._call("GetJob")
        return status

    def spec(self) -> Json:
        """The job's keys, with their defaults."""
        spec: Json = self._call("GetJobSpec")
        return spec

    def wait(self, *, step: int | None = None, timeout: float | None = None, check: bool = False) -> JobStatus:
        """Until the job is at rest, or has taken `step`. With `check`, any end but completion raises JobError."""

        def reached(status: JobStatus) -> bool:
            return step is not None and status["step"] >= step

        status = self._until(f"job {self.id}", timeout, reached)
        if check and not reached(status) and (status["state"] != "COMPLETED" or step is not None):
            raise JobError(status)
        return status

    def metrics(self, after: int = 0) -> list[Metrics]:
        """One row for each step after that one, with rolled-back steps replaced."""
        rows: list[Metrics] = []
        last = self.status()["step"]
        while page := self._call("ListMetrics", after_step=rows[-1]["step"] if rows else after)["metrics"]:
            rows += page
            # A job that steps quickly always has another row.
            if rows[-1]["step"] >= last:
                break
        return rows

    def spikes(self) -> list[Metrics]:
        """The rows whose loss stands far above that of the steps before."""
        rows: list[Metrics] = self._run("metrics", ["--spikes"])
        return rows

    def events(self) -> list[Event]:
        events: list[Event] = []
        while page := self._call("ListEvents", after_id=events[-1]["id"] if events else 0)["events"]:
            events += page
        return events

    def logs(self, rank: int | None = None, tail: int | None = None) -> list[LogLine]:
        return list(self._new_lines({"rank": rank, "tail": tail}))

    def _new_lines(self, request: Json) -> Iterator[LogLine]:
        while True:
            page = self._call("ReadLogs", **request)
            request.update(tail=None, cursor=page["cursor"])
            if not page["lines"]:
                return
            yield from page["lines"]

    def checkpoints(self) -> list[Checkpoint]:
        checkpoints: list[Checkpoint] = self._call("ListCheckpoints")["checkpoints"]
        return checkpoints

    def stream_metrics(self, after: int = 0) -> Iterator[Metrics]:
        """Until the job ends. After a rollback the steps start again from an earlier one, and replace those before."""
        for news in self._connection.watch(self.id, after, LAST_ID):
            yield from news["metrics"]

    def stream_events(self) -> Iterator[Event]:
        """From the first, until the job ends."""
        for news in self._connection.watch(self.id, LAST_ID, 0):
            yield from news["events"]

    def stream_logs(self, rank: int | None = None, tail: int | None = None) -> Iterator[LogLine]:
        """Until the job is at rest."""
        request, last_live = {"rank": rank, "tail": tail, "deadline": math.inf}, -math.inf
        while True:
            if self._call("GetJob", deadline=math.inf)["state"] not in AT_REST:
                last_live = time.monotonic()
            over = time.monotonic() - last_live > LATE_LOG_SECONDS
            yield from self._new_lines(request)
            if over:
                return
            time.sleep(2 * POLL_SECONDS)

    def _stop(self, method: str, wait: bool, timeout: float | None) -> JobStatus:
        status: JobStatus = self._call(method)
        return self._until("the job to stop", timeout) if wait else status

    def cancel(self, *, wait: bool = True, timeout: float | None = None) -> JobStatus:
        """Ends it after this step, with a checkpoint."""
        return self._stop("CancelJob", wait, timeout)

    def pause(self, *, wait: bool = True, timeout: float | None = None) -> JobStatus:
        """Saves a checkpoint and frees its slots."""
        return self._stop("PauseJob", wait, timeout)

    def resume(self, set: Keys | None = None) -> JobStatus:
        """`set` changes dotted keys, or makes a completed job longer."""
        status: JobStatus = self._run("resume", set_flags(set)) if set else self._call("ResumeJob")
        return status

    def resize(self, set: Keys) -> JobStatus:
        """As in {"parallel.data": 4}."""
        status: JobStatus = self._run("resize", set_flags(set))
        return status

    def fork(
        self, set: Keys | None = None, *, from_step: int | None = None, skip_steps: tuple[int, int] | None = None
    ) -> "Job":
        """A new job from a checkpoint of this one. `skip_steps` has the first and the last."""
        skipped = skip_steps and "-".join(map(str, skip_steps))
        return Job(
            self._connection, self._run("fork", set_flags(set) + flags_of(from_step=from_step, skip_steps=skipped))
        )

    def delete(self) -> None:
        """Forgets a job that has ended. Its output_dir stays."""
        self._call("DeleteJob")

    def profile(self, steps: int = 3, *, timeout: float | None = None) -> Json:
        """Traces the next steps. The result has the `path` of the trace."""
        asked = self._call("ProfileJob", steps=steps)["id"]
        status = self._until("the trace", timeout, lambda now: now.get("profile", {}).get("id", 0) >= asked)
        profile = status.get("profile", {})
        if profile.get("id", 0) < asked or not profile["path"]:
            raise Error(f"no trace was written: {profile.get('error') or JobError(status)}")
        return profile

    def export(self, to: AnyPath, *, adapter: bool = False, best: bool = False, precision: str | None = None) -> Json:
        """Writes a Hugging Face folder from the newest checkpoint, or the `best`. It runs on this machine."""
        result: Json = self._run("export", flags_of(to=os.fspath(to), adapter=adapter, best=best, precision=precision))
        return result

    def evaluate(self, data: Iterable[AnyPath] = (), *, best: bool = False, set: Keys | None = None) -> Json:
        """The `loss` on those files, or on the job's own evaluation data. It runs on this machine."""
        files = [data] if isinstance(data, (str, os.PathLike)) else data
        flags = [f"--data={os.fspath(file)}" for file in files]
        result: Json = self._run("eval", flags + flags_of(best=best) + set_flags(set))
        return result

    def generate(self, prompt: str, *, chat: bool = False, best: bool = False, **flags: str | float) -> str:
        """It runs on this machine. `flags` are those of `muster generate`, such as max_tokens=50."""
        words = ["--prompt", prompt, *flags_of(chat=chat, best=best, **flags)]
        return str(self._run("generate", words)["samples"][0]["text"])

    def track(self, to: str, *, project: str | None = None, wait: bool = True) -> Json:
        """Mirrors its settings and metrics into "mlflow" or "wandb": until it is at rest, or what there is."""
        from ..track.mirror import mirror, open_tracker

        return mirror(self, open_tracker(to, project), follow=wait)
