"""Flipped bits and wrong arithmetic are found and undone."""

import json
import os
import signal
from pathlib import Path

import pytest

from .cli import Job, nodes, pids, restored_step
from .cluster import Cluster
from .processes import send_signal, wait_for
from .specs import Json, tiny_job
from .undisturbed import Undisturbed, finish


def test_a_corrupt_replica_is_not_copied(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(parallel={"data": 2}, recovery={"snapshot_every": 1})
    cluster.start_workers("a", slots=2)
    job = cluster.submit(spec)
    healthy, corrupt = pids(job.until_snapshot(after=2))
    cluster.faults.pace(lambda: [healthy])
    cluster.faults.stop_at(corrupt, "reduction")
    cluster.faults.release()
    # Neither gets through the next step, which would find it.
    cluster.faults.plant(corrupt, "weight", "return")
    cluster.faults.stop_at(corrupt, "step")
    os.kill(healthy, signal.SIGKILL)
    send_signal(corrupt, signal.SIGCONT)

    status = job.until_recovered()
    assert status["incidents"][-1]["restored_from"] == "snapshot"
    assert any("rank 1 held changed in memory" in event for event in job.events())
    finish(cluster, job).assert_same(undisturbed(spec))


def strike(cluster: Cluster, job: Job, rank: int, point: str) -> None:
    engines = pids(job.until("every rank's report", lambda status: status["state"] == "RUNNING" and all(pids(status))))
    cluster.faults.pace(lambda: [engines[rank - 1]] if point == "weight" else cluster.engines())
    cluster.faults.strike(engines[rank], point, "return")


@pytest.mark.parametrize(
    ("point", "changes", "source"),
    [
        ("weight", {"parallel": {"data": 2}}, "replica"),
        ("first_moment", {"parallel": {"data": 2, "zero": 3}}, "snapshot"),
        ("second_moment", {"parallel": {"pipeline": 2}}, "snapshot"),
        ("compute_weight", {"parallel": {"data": 2, "zero": 1}, "train": {"precision": "bf16"}}, "snapshot"),
        ("frozen_weight", {"parallel": {"data": 2}, "lora": {"rank": 2}}, "replica"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flipped_bit_is_undone(
    cluster: Cluster, undisturbed: Undisturbed, point: str, changes: Json, source: str
) -> None:
    spec = tiny_job(**changes)
    cluster.start_workers("a", "b", "spare")
    job = cluster.submit(spec)
    node = nodes(job.until_snapshot())[1]
    cluster.faults.plant(cluster.pid(node), "selftest", "return")
    strike(cluster, job, 1, point)

    status = job.until_recovered()
    (incident,) = status["incidents"]
    assert (incident["cause"], incident["rank"], incident["restored_from"]) == ("corruption", 1, source)
    assert "changed in memory" in incident["detail"]
    assert node not in nodes(status)
    finish(cluster, job).assert_same(undisturbed(spec))
    assert "failed its selftest" in cluster.node(node)["reason"]


def test_a_flipped_bit_reaches_no_checkpoint(cluster: Cluster) -> None:
    """The last good step's checkpoint races with the copy of its snapshot to the buddy, and either may serve."""
    spec = tiny_job(parallel={"data": 2, "zero": 3}, checkpoint={"every": 1, "keep": 200})
    cluster.start_workers("a", "b", "spare")
    job = cluster.submit(spec)
    node = nodes(job.until_checkpoint())[1]
    cluster.faults.plant(cluster.pid(node), "selftest", "return")
    strike(cluster, job, 1, "first_moment")
    assert [incident["cause"] for incident in cluster.finish(job)["incidents"]] == ["corruption"]
    calm = cluster.submit(spec, "calm", paced=False)
    cluster.finish(calm)

    def checksums(run: Job) -> dict[int, list[str]]:
        manifests = [json.loads(Path(one["path"], "manifest.json").read_text()) for one in run("checkpoints")]
        return {
            one["point"]["step"]: [part["checksum"] for shard in one["shards"] for part in shard["slices"]]
            for one in manifests
        }

    found, expected = checksums(job), checksums(calm)
    # A step is left out where storage is behind.
    steps = found.keys() & expected.keys()
    assert steps
    assert [step for step in steps if found[step] != expected[step]] == []


def test_a_node_that_computes_wrongly_tests_itself_and_then_stays_out(
    cluster: Cluster, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(parallel={"data": 3}, recovery={"replay_every": 20}, checkpoint={"every": 5, "keep": 1})
    cluster.start_workers("a", "b", "c")
    job = cluster.submit(spec)
    node = nodes(job.until_checkpoint(after=20))[1]
    strike(cluster, job, 1, "wrong_gradients")

    job.until_reason("must pass `muster selftest --quick`")
    assert cluster.node(node)["state"] == "QUARANTINED"
    wait_for("the node to pass", lambda: cluster.node(node)["state"] == "READY", period=0.2)
    (incident,) = job.until_recovered()["incidents"]
    assert (incident["cause"], incident["node"], incident["restored_from"]) == ("corruption", node, "checkpoint")
    assert restored_step(incident) == incident["step"] // 20 * 20

    strike(cluster, job, nodes(job.status()).index(node), "wrong_gradients")
    job.until_reason("caught corrupting a run twice")
    cluster.start_workers("new")
    finish(cluster, job).assert_same(undisturbed(spec))
    assert cluster.node(node)["state"] == "DRAINED"


def test_a_snapshot_that_is_damaged_on_its_way_is_sent_again(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a", "b")
    job = cluster.submit(tiny_job())
    status = job.until_snapshot()
    (node,) = nodes(status)
    (buddy,) = {"a", "b"} - {node}
    cluster.faults.strike(cluster.pid(buddy), "snapshot_transit", "return")
    job.until_snapshot(after=job.status()["last_snapshot_step"])
    assert "reached the buddy damaged" in (cluster.folder / f"{node}.log").read_text()
    cluster.kill(node)
    cluster.start_workers(node)
    assert job.until_recovered()["incidents"][0]["restored_from"] == "snapshot"
    finish(cluster, job).assert_same(undisturbed(tiny_job()))


def test_a_snapshot_that_was_damaged_at_rest_is_passed_over(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job())
    (engine,) = pids(job.until_snapshot())
    cluster.faults.freeze(engine)
    for descriptor in Path(f"/proc/{cluster.pid('a')}/fd").iterdir():
        if os.path.realpath(descriptor).startswith("/memfd:"):
            with descriptor.open("r+b") as memory:
                memory.write(b"damage")
    os.kill(engine, signal.SIGKILL)

    assert job.until_recovered()["incidents"][0]["restored_from"] == "start"
    assert any("snapshot" in event and "checksum" in event for event in job.events())
    finish(cluster, job).assert_same(undisturbed(tiny_job()))
