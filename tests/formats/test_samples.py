"""Today's programs read each sample whole and continue its run, and refuse what a later release wrote."""

import contextlib
import json
import re
import sqlite3
import subprocess
from pathlib import Path
from typing import Any

import pytest

from tests.cluster.cli import BIN, Job, metrics_file
from tests.cluster.cluster import COORDINATOR, Cluster
from tests.cluster.processes import DEADLINE_SECONDS

from .sample import DATABASES, FORMATS, JOB, show_all, unpack


@pytest.fixture(params=sorted(path.name for path in FORMATS.glob("v[0-9]*")))
def folder(request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.chdir(tmp_path)
    unpack(FORMATS / request.param, tmp_path)
    return tmp_path


def narrowed(today: Any, then: Any) -> Any:
    """Without the keys that later releases have added."""
    if isinstance(then, dict):
        return {key: narrowed(today[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [narrowed(*pair) for pair in zip(today, then, strict=True)]
    return today


def assert_continues(cluster: Cluster, job: Job) -> None:
    before = metrics_file("run")
    cluster.start_workers("a", slots=2)
    cluster.finish(job)
    assert f"Running from the checkpoint of step {len(before)}" in job.events()
    losses = [row["loss"] for row in metrics_file("run")]
    assert losses[: len(before)] == [row["loss"] for row in before]
    # Another processor rounds in other places.
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-4)


def test_the_databases_show_what_they_did_and_their_job_resumes(folder: Path) -> None:
    with Cluster(folder) as cluster:
        shown = json.loads(Path("shown.json").read_text())
        assert narrowed(show_all(cluster), shown) == shown
        assert [(node["name"], node["slots"]) for node in cluster.muster("nodes")] == [("a", 2)]
        assert_continues(cluster, Job(cluster.muster, cluster.muster("resume", JOB)["id"]))


def test_the_checkpoint_continues_without_the_database(folder: Path) -> None:
    for name in DATABASES:
        (folder / COORDINATOR / name).unlink()
    with Cluster(folder) as cluster:
        assert_continues(cluster, Job(cluster.muster, cluster.muster("submit", "job.json")["id"]))


@pytest.mark.parametrize("name", DATABASES)
def test_a_newer_database_is_refused_and_left_as_it_is(folder: Path, name: str) -> None:
    file = folder / COORDINATOR / name
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 1000")
    before = file.read_bytes()
    flags = ["--state-dir", str(file.parent), "--listen", "127.0.0.1:0", "--http", "off"]
    command = [str(BIN / "muster-coordinator"), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False)
    assert done.returncode == 1
    assert re.search(f"{name} has schema version 1000.*newer muster-coordinator", done.stderr)
    assert file.read_bytes() == before


def test_a_newer_checkpoint_is_refused_and_left_as_it_is(folder: Path) -> None:
    (manifest,) = folder.glob("run/checkpoints/*/manifest.json")
    newer = re.sub(r'"format_version":\s*\d+', '"format_version":1000', manifest.read_text())
    manifest.write_text(newer)
    with Cluster(folder) as cluster:
        refusal = "format version 1000.*newer release"
        assert re.search(refusal, cluster.muster.run("submit", "job.json", status=2).stderr)
        cluster.start_workers("a", slots=2)
        job = Job(cluster.muster, cluster.muster("resume", JOB)["id"])
        assert re.search(refusal, job.until_state("FAILED")["reason"])
    assert manifest.read_text() == newer
