"""A loss spike is reported, and with `on_spike: rollback` its data is left out."""

import random
import statistics
from pathlib import Path

import pytest

from .cli import Muster
from .cluster import Cluster, private_environment
from .specs import Json, seeded_text, tiny_job
from .undisturbed import Outcome, finish

# A step reads six records of 33 bytes.
STEP_BYTES = 6 * 33
STEPS = 260
POISONED_AFTER = 130


def job_on(folder: Path, name: str, poisoned_steps: int, **changes: Json) -> Json:
    text = seeded_text(1, words=20_000)[: 400 * STEP_BYTES]
    poison = "".join(random.Random(3).choices("QWXZJK0123456789#@", k=poisoned_steps * STEP_BYTES))
    start = POISONED_AFTER * STEP_BYTES
    (folder / f"{name}.txt").write_text(text[:start] + poison + text[start:])
    data = {"train": [f"{name}.txt"], "shuffle": False}
    defaults = {"train": {"steps": STEPS}, "optimizer": {"lr": 5e-3}, "checkpoint": {"every": 10, "keep": 1}}
    return tiny_job(data=data, **(defaults | changes))


def last_loss(outcome: Outcome) -> float:
    return statistics.fmean(row["loss"] for row in outcome.rows[-40:])


def test_a_short_spike_is_shown_and_left_alone(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(job_on(cluster.folder, "short", 2, recovery={"on_spike": "rollback"}), paced=False)
    status = cluster.finish(job)
    (spike,) = status["spikes"]
    assert (spike["first_step"], spike["last_step"], spike["outcome"], status["incidents"]) == (
        131,
        132,
        "recovered",
        [],
    )
    assert any(event.startswith("Loss spike at step 131") for event in job.events())

    alone = Muster(private_environment(cluster.folder))
    rows = alone("metrics", status["output_dir"], "--spikes")
    assert [row["step"] for row in rows] == [131, 132]
    assert rows == job("metrics", "--spikes")
    assert "metrics.jsonl" in alone.run("metrics", cluster.folder / "runs", status=1).stderr


@pytest.mark.parametrize("train", [{"steps": STEPS}, {"steps": None, "epochs": 0.7}], ids=["steps", "epochs"])
def test_poisoned_data_is_skipped_in_a_way_that_can_be_reproduced(cluster: Cluster, train: Json) -> None:
    cluster.start_workers("a", slots=2)
    recovery = {"on_spike": "rollback", "spike_steps": 10}
    spec = job_on(cluster.folder, "poisoned", 30, train=train, recovery=recovery, parallel={"data": 2})
    job = cluster.submit(spec, paced=False)
    healed = finish(cluster, job)
    status = job.status()
    assert [spike["outcome"] for spike in status["spikes"]] == ["skipped", "skipped"]
    assert [incident["cause"] for incident in status["incidents"]] == ["loss_spike"] * 4
    assert job("metrics", "--spikes") == []

    clean = job_on(cluster.folder, "clean", 0, train={"steps": len(healed.rows)})
    assert last_loss(healed) == pytest.approx(
        last_loss(finish(cluster, cluster.submit(clean, "clean", paced=False))), rel=0.02
    )
    recorded = cluster.muster("check", cluster.folder / "job.json")
    assert all(any(f"first: {skip['first']}," in event for event in job.events()) for skip in recorded["data"]["skip"])
    spec |= {"data": spec["data"] | {"skip": recorded["data"]["skip"]}, "optimizer": recorded["optimizer"]}
    again = cluster.submit(spec, "again", paced=False)
    finish(cluster, again).assert_same(healed)
    assert again.status()["incidents"] == []
