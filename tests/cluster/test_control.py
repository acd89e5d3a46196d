"""Planned stops and moves, none of which may lose a step or count as an incident."""

import os
import signal

import pytest

from .cli import Job, nodes, pids
from .cluster import Cluster
from .specs import EXPERTS, Json, tiny_job
from .undisturbed import Undisturbed, finish

PIPELINE = tiny_job(parallel={"pipeline": 2})


def restores(job: Job) -> list[str]:
    return [event.removeprefix("Running from ") for event in job.events() if event.startswith("Running from")]


def until_layout(job: Job, **layout: int) -> Json:
    return job.until(
        f"the layout {layout}",
        lambda status: status["state"] == "RUNNING" and layout.items() <= status["parallel"].items(),
    )


def test_sigterm_and_drain_move_ranks_at_a_step_boundary(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a", "b")
    job = cluster.submit(PIPELINE | {"recovery": {"snapshot_every": 0}})
    job.until_step(3)
    cluster.start_workers("c")
    os.kill(cluster.pid("a"), signal.SIGTERM)
    assert cluster.exit_status("a") == 0
    moved = job.until("the move", lambda status: status["state"] == "RUNNING" and set(nodes(status)) == {"b", "c"})

    assert cluster.muster("drain", "b")["state"] == "DRAINED"
    waiting = job.until_reason("node b is drained")
    assert waiting["last_checkpoint_step"] == waiting["step"] >= moved["step"]
    assert cluster.muster("drain", "b", "--undo")["state"] == "READY"

    finish(cluster, job).assert_same(undisturbed(PIPELINE))
    assert job.status()["incidents"] == []
    assert f"step {waiting['step']}" in restores(job)[-1]


def test_a_stopped_job_resumes_on_whatever_nodes_there_are(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a", slots=2)
    job = cluster.submit(PIPELINE)
    job.until_step(3)
    paused = job("pause")
    assert (paused["state"], paused["last_checkpoint_step"]) == ("PAUSED", paused["step"])
    assert (paused["ranks"], cluster.node("a")["free_slots"]) == ([], 2)

    job("resume")
    job.until_step(paused["step"] + 3)
    cancelled = job("cancel")
    assert (cancelled["state"], cancelled["last_checkpoint_step"]) == ("CANCELLED", cancelled["step"])

    cluster.kill("a")
    cluster.start_workers("new", slots=2)
    assert job("resume")["id"] == job.id
    finish(cluster, job).assert_same(undisturbed(PIPELINE))
    assert restores(job) == ["the start", *(f"the checkpoint of step {stop['step']}" for stop in (paused, cancelled))]
    assert job.status()["incidents"] == []


@pytest.mark.parametrize(("zero", "source"), [(0, "replica"), (3, "snapshot")])
def test_an_elastic_job_shrinks_and_grows_back_with_the_same_bits(
    cluster: Cluster, undisturbed: Undisturbed, zero: int, source: str
) -> None:
    spec = tiny_job(parallel={"data": 3, "min_data": 1, "zero": zero}, train={"global_batch": 7, "micro_batch": 1})
    cluster.start_workers("a", "b", "c")
    job = cluster.submit(spec)
    before = job.until_snapshot()
    cluster.kill(nodes(before)[0])

    shrunk = until_layout(job, data=2)
    (incident,) = shrunk["incidents"]
    assert (incident["restored_from"], shrunk["parallel"]["logical_data"]) == (source, 3)
    assert set(pids(shrunk)) == set(pids(before)[1:])
    job.until_step(shrunk["step"] + 3)

    cluster.start_workers(nodes(before)[0])
    grown = until_layout(job, data=3)
    assert set(pids(grown)) > set(pids(shrunk))
    assert "live memory" in restores(job)[-1]
    assert (len(grown["incidents"]), grown["last_checkpoint_step"]) == (1, 0)
    finish(cluster, job).assert_same(undisturbed(spec))


def test_shared_out_experts_wait_for_their_slots(cluster: Cluster) -> None:
    cluster.start_workers("a")
    spec = tiny_job(model=EXPERTS, parallel={"data": 2, "expert": 2, "min_data": 1})
    cluster.submit(spec).until_reason("could not keep its bits on fewer")
    spec["train"]["deterministic"] = False
    until_layout(cluster.submit(spec, "inexact"), data=1, expert=1)


def test_resize_moves_a_job_through_memory(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a", "b", slots=2)
    job = cluster.submit(PIPELINE)
    status = job.until_step(3)
    assert "parallel.tensor" in cluster.muster.run("resize", job.id, "--set", "parallel.tensor=3", status=2).stderr

    for layout in ({"data": 2, "tensor": 2, "pipeline": 1, "zero": 3}, {"data": 1, "tensor": 1, "zero": 0}):
        job("resize", *(f"--set=parallel.{key}={value}" for key, value in layout.items()))
        moved = until_layout(job, **layout)
        assert moved["step"] >= status["step"]
        status = job.until_step(moved["step"] + 3)
    assert (status["incidents"], status["last_checkpoint_step"], len(status["ranks"])) == ([], 0, 1)
    assert all("memory" in source for source in restores(job)[1:])
    finish(cluster, job).assert_close(undisturbed(PIPELINE))
