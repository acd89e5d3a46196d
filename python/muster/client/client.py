"""Submits and finds jobs. docs/python.md is its manual."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .connection import AnyPath, Connection, as_text, flags_of, set_flags
from .job import Job, Keys
from .results import Compared, JobStatus, Json

# The keys of a job file, whose paths start at the current folder, or such a file.
JobFile = Keys | AnyPath


class Client:
    """Finds the coordinator as the command line does: by its arguments, then MUSTER_ADDR, MUSTER_TOKEN_FILE and
    MUSTER_TLS_DIR, then the defaults.

    Once the coordinator has answered, a call rides out an outage of `patience` seconds, and a wait any outage.
    """

    def __init__(
        self,
        coordinator: str | None = None,
        *,
        token_file: AnyPath | None = None,
        tls_dir: AnyPath | None = None,
        patience: float = 300,
    ) -> None:
        self._connection = Connection(coordinator, token_file, tls_dir, patience)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_on(self, command: str, job: JobFile, flags: list[str], remote: bool = True) -> Any:
        if isinstance(job, Mapping):
            return self._connection.run(command, flags, "-", job_text=as_text(job), remote=remote)
        return self._connection.run(command, flags, os.fspath(job), remote=remote)

    def check(self, job: JobFile, set: Keys | None = None) -> Json:
        """The job with its defaults. InvalidError lists every fault."""
        resolved: Json = self._run_on("check", job, set_flags(set), remote=False)
        return resolved

    def submit(self, job: JobFile, set: Keys | None = None) -> Job:
        """`set` changes dotted keys, as in {"optimizer.lr": 3e-4}."""
        return Job(self._connection, self._run_on("submit", job, set_flags(set)))

    def sweep(self, job: JobFile, grid: Mapping[str, Iterable[object]], set: Keys | None = None) -> list[Job]:
        """Submits a job for each combination of the values, or none. The last key changes fastest."""

        def word(value: object) -> str:
            # With no quotes it can be part of the job's name.
            plain = isinstance(value, str) and re.fullmatch(r"[\w.+-]+", value, re.ASCII) and value.lower() != "null"
            return str(value) if plain else as_text(value)

        if not grid or any(isinstance(values, str) for values in grid.values()):
            raise TypeError('give a list of values for each key, as in {"optimizer.lr": [1e-5, 3e-5]}')
        flags = [f"--sweep={key}={','.join(map(word, values))}" for key, values in grid.items()]
        return [Job(self._connection, one) for one in self._run_on("submit", job, flags + set_flags(set))]

    def job(self, id_or_name: str) -> Job:
        """A name stands for the newest job that has it."""
        return Job(self._connection, self._connection.call("GetJob", job=id_or_name))

    def jobs(self) -> list[JobStatus]:
        """Oldest first, without their ranks and incidents."""
        jobs: list[JobStatus] = self._connection.call("ListJobs")["jobs"]
        return jobs

    def nodes(self) -> list[Json]:
        nodes: list[Json] = self._connection.call("ListNodes")["nodes"]
        return nodes

    def compare(self, jobs: Iterable[Job | str], by: str | None = None, highest: bool = False) -> list[Compared]:
        """The best first, by the newest value of a key of the metrics: by default `eval_loss`, or else `loss`."""
        names = [job if isinstance(job, str) else job.id for job in jobs]
        ranking: list[Compared] = self._connection.run("compare", flags_of(by=by, highest=highest), *names)
        return ranking
