"""Runs scripts that import the package `muster` as jobs."""

import os
import re
import shutil
import sys
from pathlib import Path

from .cli import BIN, ROOT, Job
from .cluster import Cluster
from .processes import wait_for
from .specs import Json, merged

PACKAGE = {"PYTHONPATH": str(ROOT / "python")}


def user_environment(cluster: Cluster) -> dict[str, str]:
    """As if the package were installed."""
    return cluster.env | PACKAGE | {"PATH": f"{BIN}{os.pathsep}{cluster.env['PATH']}"}


def submit_file(cluster: Cluster, script: Path, *arguments: str, name: str = "job", **changes: object) -> Job:
    shutil.copy(script, cluster.folder)
    spec: Json = {
        "command": [sys.executable, script.name, *arguments],
        "files": [script.name],
        "env": PACKAGE,
        "ranks": 1,
    }
    return cluster.submit(merged(spec, changes), name, paced=False)


def logged(job: Job, pattern: str, count: int = 0) -> list[str]:
    """Waits for at least `count` matches, since lines may come after the job's end."""

    def enough() -> list[list[str]]:
        found = re.findall(pattern, job.muster.run("logs", job.id).stdout)
        return [found] if len(found) >= count else []

    return wait_for(f"{count} of {pattern!r} in the log", enough, period=0.1)[0]
