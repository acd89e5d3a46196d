"""Storage that a node lacks, that is not shared, that hangs, or that cannot keep a checkpoint whole."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from .cli import nodes, pids
from .cluster import Cluster
from .mounts import FuseMount, fuse_mount, hide, reveal, why_no_mounts
from .specs import STEPS, Json, tiny_job
from .test_checkpoints import steps_on_disk
from .undisturbed import Undisturbed, finish

QUICK = {"timeout_seconds": 2}


@pytest.fixture
def storage(tmp_path: Path) -> Iterator[FuseMount]:
    if reason := why_no_mounts():
        pytest.skip(reason)
    with fuse_mount(tmp_path / "runs") as mount:
        yield mount


@pytest.fixture
def cluster(tmp_path: Path, storage: FuseMount) -> Iterator[Cluster]:
    with Cluster(tmp_path, own_mounts=True) as cluster:
        try:
            yield cluster
        finally:
            storage.thaw()


def warns_of(words: str, status: Json) -> bool:
    return any(words in warning for warning in status["warnings"])


def test_a_spare_without_the_mount_is_named_and_waited_for(
    cluster: Cluster, storage: FuseMount, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(checkpoint={"every": 10}, recovery=QUICK | {"snapshot_every": 0})
    cluster.start_workers("a")
    job = cluster.submit(spec)
    job.until_checkpoint(after=10)
    cluster.start_workers("b")
    hide(storage.folder, cluster.pid("b"))
    cluster.kill("a")

    assert "is missing there" in job.until_reason("node b cannot use output_dir")["reason"]
    assert len(job("checkpoints")) == 2
    # Nor does the job lose them if it is continued while no node sees them.
    job("pause")
    job("resume")
    job.until_reason("Node b cannot use output_dir")
    reveal(storage.folder, cluster.pid("b"))
    finish(cluster, job).assert_same(undisturbed(spec))
    assert not any("damaged" in event or "from the start" in event for event in job.events()[4:])


def test_a_node_that_loses_the_mount_condemns_nothing_and_is_avoided(
    cluster: Cluster, storage: FuseMount, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(parallel={"pipeline": 2}, checkpoint={"every": 10}, recovery=QUICK | {"snapshot_every": 0})
    cluster.start_workers("a", "b", "c")
    job = cluster.submit(spec)
    status = job.until_checkpoint(after=10)
    assert nodes(status) == ["a", "b"]
    job("pause")
    job("resume")
    # Now only the checkpoint has the state of a rank that dies.
    status = job.until_state("RUNNING")
    cluster.faults.pace(cluster.engines, first=1, slowest=1)
    hide(storage.folder, cluster.pid("b"))
    os.kill(pids(status)[1], signal.SIGKILL)

    status = job.until_recovered()
    assert (nodes(status), status["incidents"][0]["restored_from"]) == (["a", "c"], "checkpoint")
    assert warns_of("Node b cannot use output_dir", status)
    finish(cluster, job).assert_same(undisturbed(spec))
    assert not any("damaged" in event or "incomplete" in event for event in job.events())


def test_a_folder_that_each_node_has_for_itself_is_found_before_the_first_step(
    cluster: Cluster, storage: FuseMount
) -> None:
    cluster.start_workers("a", "b")
    for name in ("a", "b"):
        hide(storage.folder, cluster.pid(name))
    job = cluster.submit(tiny_job(parallel={"data": 2}), paced=False)
    status = job.until_reason("node a cannot use output_dir")
    assert "must be shared storage" in status["reason"]
    assert (status["state"], status["step"], status["incidents"]) == ("PENDING", 0, [])
    assert job("cancel")["state"] == "CANCELLED"


def test_a_first_node_without_the_mount_neither_gets_the_run_nor_restarts_it(
    cluster: Cluster, storage: FuseMount
) -> None:
    cluster.start_workers("a", "b", "c")
    hide(storage.folder, cluster.pid("a"))
    first = cluster.finish(cluster.submit(tiny_job(parallel={"data": 2}), paced=False))
    assert (sorted(nodes(first)), steps_on_disk(first["output_dir"])) == (["b", "c"], [STEPS])

    second = cluster.submit(tiny_job(train={"steps": STEPS + 5}, parallel={"data": 1}), paced=False)
    assert nodes(cluster.finish(second)) == ["b"]
    assert f"Running from the checkpoint of step {STEPS}" in second.events()


def test_training_and_recovery_go_on_while_the_storage_hangs(
    cluster: Cluster, storage: FuseMount, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(parallel={"pipeline": 2}, checkpoint={"every": 10}, recovery=QUICK)
    cluster.start_workers("a", "b")
    job = cluster.submit(spec)
    job.until_checkpoint()
    storage.freeze()
    status = job.until("a warning", lambda status: warns_of("does not answer", status))
    os.kill(pids(job.until_snapshot(after=status["step"]))[0], signal.SIGKILL)
    assert job.until_recovered()["incidents"][0]["restored_from"] == "snapshot"

    storage.thaw()
    job.until("no warning", lambda status: not status["warnings"])
    finish(cluster, job).assert_same(undisturbed(spec))


def test_a_cancel_and_a_shutdown_finish_while_the_storage_hangs(cluster: Cluster, storage: FuseMount) -> None:
    spec = tiny_job(train={"steps": 10_000}, checkpoint={"every": 10}, recovery=QUICK)
    cluster.start_workers("a", "b")
    cancelled, moved = cluster.submit(spec, "first"), cluster.submit(spec, "second")
    cancelled.until_checkpoint()
    (leaving,) = nodes(moved.until_checkpoint())
    storage.freeze()
    step = moved.until("a warning", lambda status: warns_of("does not answer", status))["step"]
    os.kill(cluster.pid(leaving), signal.SIGTERM)

    assert "could not be saved" in cancelled("cancel")["reason"]
    assert cluster.exit_status(leaving) == 0
    # Its buddy has kept its state.
    storage.thaw()
    moved.until_step(step + 2)
    assert [event for event in moved.events() if event.startswith("Running from the memory snapshots")]


@pytest.mark.parametrize("flags", [("-o", "subtype=s3fs"), ("--rename-deny",)], ids=["by-name", "by-behaviour"])
def test_a_mounted_bucket_is_refused(tmp_path: Path, flags: tuple[str, ...]) -> None:
    if reason := why_no_mounts():
        pytest.skip(reason)
    with fuse_mount(tmp_path / "runs", *flags), Cluster(tmp_path) as cluster:
        cluster.start_workers("a")
        status = cluster.submit(tiny_job(), paced=False).until_state("FAILED")
    assert "s3://" in status["reason"]
    assert status["step"] == 0
