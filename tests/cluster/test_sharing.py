"""Several jobs on one cluster."""

from .cluster import Cluster
from .specs import tiny_job
from .undisturbed import Outcome, Undisturbed, finish


def test_a_preempted_job_finishes_with_its_undisturbed_digest(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(parallel={"pipeline": 2})
    cluster.start_workers("a", "b")
    low = cluster.submit(spec, "low")
    low.until_step(3)

    high = cluster.submit(spec | {"priority": 10}, "high")
    high.until_step(1)
    waiting = low.status()
    assert waiting["state"] == "PENDING"
    assert f"preempted by {high.id}" in waiting["reason"]
    assert waiting["last_checkpoint_step"] == waiting["step"] >= 3

    finish(cluster, low).assert_same(undisturbed(spec))
    Outcome.of(high.status()).assert_same(undisturbed(spec))
    assert low.status()["incidents"] == []
    assert f"Running from the checkpoint of step {waiting['step']}" in low.events()
