"""Failures that announce themselves to nobody: freezes, hangs, cut links and slowness."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from .cli import nodes, pids
from .cluster import Cluster
from .network import Network, why_no_namespaces
from .processes import is_alive, wait_for
from .specs import tiny_job
from .undisturbed import Undisturbed, finish

LIMIT_SECONDS = 1.5
WATCHED = {"timeout_seconds": LIMIT_SECONDS}
DATA = tiny_job(parallel={"data": 2}, recovery=WATCHED)


def test_a_frozen_worker_is_named_and_commits_nothing_once_thawed(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(parallel={"data": 2}, recovery=WATCHED, checkpoint={"every": 10, "keep": 100})
    cluster.start_workers("a", "b", "c")
    job = cluster.submit(spec)
    before = job.until_checkpoint()
    node, engine = nodes(before)[1], pids(before)[1]
    # With half a shard written, which it finishes when it thaws.
    cluster.faults.strike(cluster.pid(node), "shard_write", "freeze")

    (incident,) = job.until_recovered()["incidents"]
    assert (incident["cause"], incident["rank"], incident["node"]) == ("node_silent", 1, node)
    assert (incident["restored_from"], incident["steps_lost"]) == ("replica", 0)
    assert incident["phases"]["detect_ms"] >= LIMIT_SECONDS * 1000

    def of_old_generation() -> list[int]:
        return [saved["step"] for saved in job("checkpoints") if saved["generation"] == before["generation"]]

    committed = of_old_generation()
    os.kill(cluster.pid(node), signal.SIGCONT)
    wait_for("the thawed worker to end its stale rank", lambda: not is_alive(engine))
    assert cluster.node(node)["state"] == "READY"
    outcome = finish(cluster, job)
    outcome.assert_same(undisturbed(spec))
    assert of_old_generation() == committed
    marked = {str(marker.parent) for marker in outcome.output_dir.glob("checkpoints/*/COMMITTED")}
    assert marked == {saved["path"] for saved in job("checkpoints")}
    assert len(job.status()["incidents"]) == 1


def test_a_frozen_engine_is_named_and_replaced(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a", slots=2)
    job = cluster.submit(DATA)
    before = job.until_step(5)
    cluster.faults.freeze(pids(before)[0])

    after = job.until_recovered()
    (incident,) = after["incidents"]
    assert (incident["cause"], incident["rank"], incident["restored_from"]) == ("hang", 0, "replica")
    assert "does not answer" in incident["detail"]
    assert pids(after)[1] == pids(before)[1]
    wait_for("the frozen engine to be killed", lambda: not is_alive(pids(before)[0]))
    finish(cluster, job).assert_same(undisturbed(DATA))


def test_a_hung_thread_is_blamed_rather_than_those_who_wait(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(parallel={"data": 2, "pipeline": 2}, recovery=WATCHED)
    cluster.start_workers("a", slots=4)
    job = cluster.submit(spec)
    before = job.until_step(5)
    cluster.faults.strike(pids(before)[3], "step", "hang")

    after = job.until_recovered()
    (incident,) = after["incidents"]
    assert (incident["cause"], incident["rank"], incident["restored_from"]) == ("hang", 3, "replica")
    assert any("planted fault at step" in line for line in incident["log_tail"])
    assert pids(after)[:3] == pids(before)[:3]
    finish(cluster, job).assert_same(undisturbed(spec))


def test_a_silent_node_is_replaced_long_before_its_timeout(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(parallel={"data": 2})
    cluster.start_workers("a", "b", "c")
    job = cluster.submit(spec)
    node = nodes(job.until_step(5))[1]
    cluster.faults.freeze(cluster.pid(node), *cluster.engines(node))

    (incident,) = job.until_recovered()["incidents"]
    assert (incident["cause"], incident["node"], incident["steps_lost"]) == ("node_silent", node, 0)
    assert "a spare can take its place" in incident["detail"]
    cluster.faults.thaw()
    finish(cluster, job).assert_same(undisturbed(spec))
    assert cluster.node(node)["state"] == "READY"


def test_a_slow_rank_gets_a_warning_and_nothing_more(cluster: Cluster) -> None:
    cluster.start_workers("a", slots=2)
    job = cluster.submit(tiny_job(parallel={"data": 2}, train={"steps": 10**6}, recovery=WATCHED), paced=False)
    slow = pids(job.until_step(1))[1]
    cluster.faults.pace(lambda: [slow], first=0.1, slowest=0.1)

    status = job.until("a warning", lambda status: any("Rank 1" in warning for warning in status["warnings"]))
    (warning,) = status["warnings"]
    assert warning.startswith("Rank 1 on node a is slow")
    assert (status["incidents"], status["generation"]) == ([], 1)


@pytest.fixture
def wired(tmp_path: Path) -> Iterator[tuple[Cluster, Network]]:
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Network() as network, Cluster(tmp_path, network) as cluster:
        yield cluster, network


def test_a_broken_link_is_named_and_waited_out(wired: tuple[Cluster, Network], undisturbed: Undisturbed) -> None:
    cluster, network = wired
    cluster.start_workers("a", "b")
    job = cluster.submit(DATA)
    before = job.until_step(5)
    network.cut("a", "b")

    waiting = job.until_reason("waiting for slots")
    assert "cannot reach" in waiting["reason"]
    assert any("cannot reach" in warning for warning in waiting["warnings"])
    assert [node["state"] for node in cluster.muster("nodes")] == ["READY", "READY"]
    network.heal()

    after = job.until_recovered()
    (incident,) = after["incidents"]
    assert (incident["cause"], incident["restored_from"], incident["steps_lost"]) == ("broken_link", "replica", 0)
    assert pids(after) == pids(before)
    finish(cluster, job).assert_same(undisturbed(DATA))
