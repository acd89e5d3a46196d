"""The disk of the coordinator's state folder fills up, and later has room again."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from .cli import pids
from .cluster import COORDINATOR, Cluster
from .disks import SmallDisk, small_disk
from .processes import wait_for
from .specs import STEPS, tiny_job, write_job
from .undisturbed import Undisturbed, finish
from .web import Web

SPEC = tiny_job(parallel={"data": 2}, checkpoint={"every": 20})
DISK_BYTES = 64 << 20


@pytest.fixture
def disk(tmp_path: Path) -> Iterator[SmallDisk]:
    with small_disk(tmp_path / COORDINATOR, DISK_BYTES) as disk:
        yield disk


@pytest.fixture
def cluster(tmp_path: Path, disk: SmallDisk) -> Iterator[Cluster]:
    with Cluster(tmp_path) as cluster:
        yield cluster


def test_calls_are_refused_training_goes_on_and_nothing_is_lost(
    cluster: Cluster, disk: SmallDisk, undisturbed: Undisturbed
) -> None:
    web = Web(cluster)
    cluster.start_workers("a", "b")
    job = cluster.submit(SPEC)
    before = job.until_checkpoint()

    def is_out_of_room() -> bool:
        # The coordinator frees what it can, so that room is taken too.
        disk.fill()
        return b"KiB free" in web.request("/api/v1/jobs").body

    wait_for("the outage", is_out_of_room)
    refusal = cluster.muster.run("cancel", job.id, "--no-wait", status=1).stderr
    assert f"the disk of {cluster.state_dir}/coordinator.db is full" in refusal
    assert web.request("/healthz").status == 503

    cluster.faults.release()
    last = Path(before["output_dir"]) / f"checkpoints/step-{STEPS:08}-gen-{before['generation']}"
    wait_for("the last shards", lambda: len(list(last.glob("*.safetensors"))) == 2)
    assert not (last / "COMMITTED").exists()

    disk.clear()
    wait_for("the coordinator to serve", lambda: web.request("/healthz").status == 200)
    finish(cluster, job).assert_same(undisturbed(SPEC))
    after = job.status()
    assert (pids(after), after["generation"], after["incidents"]) == (pids(before), before["generation"], [])
    wait_for("the last log line", lambda: f"finished after step {STEPS}" in cluster.muster.run("logs", job.id).stdout)


def test_logs_and_backups_leave_the_last_room_to_decisions(cluster: Cluster, disk: SmallDisk) -> None:
    disk.fill()
    filler = disk.folder / "filler"
    os.truncate(filler, filler.stat().st_size - DISK_BYTES // 10)
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(train={"steps": 3}), paced=False)
    cluster.finish(job)
    assert job("logs") == []
    assert "is full" in cluster.muster.run("backup", "--to", cluster.folder / "copy.db", status=1).stderr

    disk.clear()
    wait_for("the log lines", lambda: "finished after step 3" in cluster.muster.run("logs", job.id).stdout)
    cluster.muster("backup", "--to", cluster.folder / "copy.db")


def test_a_start_on_a_full_disk_fails_clearly_and_harms_nothing(cluster: Cluster, disk: SmallDisk) -> None:
    submitted = cluster.muster("submit", write_job(cluster.folder, "job", SPEC))["id"]
    cluster.kill(COORDINATOR)
    for address in cluster.state_dir.glob("*address"):
        address.unlink()
    disk.fill()
    with pytest.raises(AssertionError, match=r"No space left|is full"):
        cluster.start_coordinator()
    disk.clear()
    cluster.start_coordinator()
    assert [job["id"] for job in cluster.muster("jobs")] == [submitted]
