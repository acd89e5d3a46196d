"""A run that is continued, made longer or run again stays one run."""

import itertools
import json
import math
import shutil
from pathlib import Path

import pytest

from .cli import Job, Muster, metrics_file, pids
from .cluster import COORDINATOR, Cluster
from .specs import Json, tiny_job, write_job
from .test_checkpoints import steps_on_disk
from .undisturbed import Outcome, finish

RECORDS = 203


def epochs_job(folder: Path, **train: object) -> Json:
    """Each record has one target, so the rows' `tokens` count records."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "a"}]
    (folder / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * RECORDS)
    formats = {"template": "chatml", "user": "{content}", "assistant": "{content}", "separator": ""}
    spec = tiny_job(data={"train": ["chats.jsonl"], "seq_len": 8, "chat": formats})
    return spec | {"train": {"micro_batch": 1} | train}


def records_trained(rows: list[Json]) -> int:
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return sum(row["tokens"] for row in rows)


@pytest.mark.parametrize("batch", [3, 11])
def test_an_epoch_has_every_record_once_across_a_change_of_batch(cluster: Cluster, batch: int) -> None:
    cluster.start_workers("a")
    job = cluster.submit(epochs_job(cluster.folder, epochs=2, global_batch=5))
    job.until_step(4)
    stopped = job("pause")["step"]
    assert stopped * 5 < 2 * RECORDS

    job("resume", "--set", f"train.global_batch={batch}")
    rows = finish(cluster, job).rows
    assert records_trained(rows) == 2 * RECORDS
    assert len(rows) == job.status()["total_steps"] == stopped + math.ceil((2 * RECORDS - stopped * 5) / batch)


def test_a_second_epoch_follows_a_short_last_step_in_one_history(cluster: Cluster) -> None:
    cluster.start_workers("a")
    finish(cluster, cluster.submit(epochs_job(cluster.folder, epochs=1, global_batch=50), paced=False))
    file = cluster.folder / "job.json"
    assert [one["sample"] for one in cluster.muster("data", "show", file, "--step", 4)["samples"]][0] == 150
    assert "optimizer.lr" in cluster.muster.run("submit", file, "--set", "optimizer.lr=1", status=2).stderr

    second = cluster.submit(epochs_job(cluster.folder, epochs=2), paced=False)
    assert records_trained(finish(cluster, second).rows) == 2 * RECORDS
    assert "train.epochs was 2" in cluster.muster.run("submit", file, "--set", "train.epochs=1", status=2).stderr


def test_a_finished_run_is_complete_wherever_it_lies_and_refuses_other_keys(muster: Muster, tmp_path: Path) -> None:
    (tmp_path / "old").mkdir()
    file = write_job(tmp_path / "old", "job", tiny_job(train={"steps": 6}, data={"eval": ["eval.txt"]}))
    first = muster("run", file, "--set", "optimizer.weight_decay=0.3")
    file = Path(shutil.move(file.parent, tmp_path / "new")) / file.name

    refusal = muster.run("run", file, "--set", "optimizer.type=lamb", "--set", "train.steps=5", status=2).stderr
    assert all(words in refusal for words in ("optimizer.type", "train.steps", str(file.parent / "runs/job")))
    again = muster.run("run", file, "--json")
    assert "already complete" in again.stderr
    status = json.loads(again.stdout)
    assert (status["weights_digest"], status["eval_loss"]) == (first["weights_digest"], first["eval_loss"])
    assert "already complete" in status["reason"]


def test_a_longer_run_warms_up_again_whatever_fails(cluster: Cluster) -> None:
    peak = 2e-3
    spec = tiny_job(train={"steps": 20}, optimizer={"lr": peak, "min_lr": 0, "warmup_steps": 0})
    cluster.start_workers("a")
    job = cluster.submit(spec, paced=False)
    output_dir = Path(cluster.finish(job)["output_dir"])
    shutil.copytree(output_dir, output_dir.with_name("twin"))
    assert "has completed" in cluster.muster.run("resume", job.id, "--set", "priority=1", status=1).stderr
    assert "seed was 7" in cluster.muster.run("resume", job.id, "--set", "seed=1", status=2).stderr

    # The coordinator keeps less of a completed job in memory once it has restarted.
    cluster.kill(COORDINATOR)
    cluster.start_coordinator()
    cluster.faults.pace(cluster.engines)
    job("resume", "--set", "train.steps=120", "--set", "optimizer.rewarmup_steps=40", "--set", "checkpoint.every=2")
    assert "pause it first" in cluster.muster.run("resume", job.id, "--set", "priority=1", status=1).stderr
    cluster.faults.strike(pids(job.until_checkpoint(after=20))[0], "step", "kill")
    assert job.until_recovered()["incidents"][0]["step"] < 60
    outcome = finish(cluster, job)

    rates = [row["lr"] for row in outcome.rows]
    assert max(after - before for before, after in itertools.pairwise(rates)) < peak / 30
    assert rates[59:] == pytest.approx([peak * (1 + math.cos(math.pi * step / 120)) / 2 for step in range(59, 120)])
    spec["train"]["steps"] = 120
    spec["optimizer"]["rewarmup_steps"] = 40
    outcome.assert_same(finish(cluster, cluster.submit(spec, "twin", paced=False)))


def test_a_fork_that_is_longer_warms_up_by_default(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(train={"steps": 20}, optimizer={"min_lr": 0}), paced=False)
    last = finish(cluster, job).rows[-1]["lr"]
    fork = Job(cluster.muster, job("fork", "--set", "train.steps=120")["id"])
    rates = [row["lr"] for row in Outcome.of(cluster.finish(fork)).rows]
    assert rates[0] == last
    assert rates.index(max(rates)) == 10
    assert max(after - before for before, after in itertools.pairwise(rates)) < max(rates) / 8


def test_the_best_evaluations_are_kept_and_easy_to_use(cluster: Cluster) -> None:
    # What the model learns of one text soon harms it on the other.
    (cluster.folder / "eval.txt").write_text("eat tea 0123456789 " * 8)
    spec = tiny_job(
        data={"eval": ["eval.txt"]},
        train={"steps": 40},
        optimizer={"lr": 1e-2},
        eval={"every": 1},
        checkpoint={"keep": 1, "keep_best": 2},
    )
    cluster.start_workers("a", slots=2)
    job = cluster.submit(spec | {"parallel": {"data": 2}}, paced=False)
    outcome = finish(cluster, job)
    best = sorted(outcome.rows, key=lambda row: row["eval_loss"])[:2]
    steps = sorted(row["step"] for row in best)
    assert 1 < steps[0] < steps[1] < 40
    assert steps_on_disk(outcome.output_dir) == [*steps, 40]
    assert [one["step"] for one in job("checkpoints") if one["best"]] == steps

    scored = cluster.muster("eval", job.id, "--best", "--data", cluster.folder / "eval.txt")
    assert scored["loss"] == pytest.approx(best[0]["eval_loss"], rel=1e-5)
    exported = cluster.muster("export", outcome.output_dir, "--best", "--to", cluster.folder / "best")
    assert exported["step"] == best[0]["step"]
    for command in (["status", job.id], ["jobs"]):
        assert f"{outcome.rows[-1]['eval_loss']:.4f}" in cluster.muster.run(*command).stdout

    # Other data gives other losses, which are ranked afresh.
    job("resume", "--set", "train.steps=44", "--set", f"data.eval={cluster.folder / 'train.txt'}")
    assert cluster.finish(job)["eval_step"] == 44
    assert all(one["step"] > 40 for one in job("checkpoints"))
    assert len(metrics_file(outcome.output_dir)) == 44


@pytest.mark.parametrize("forks", [False, True])
def test_a_loss_on_other_data_is_no_rival_for_the_best(muster: Muster, tmp_path: Path, forks: bool) -> None:
    (tmp_path / "hard.txt").write_text("QZXJ WVK " * 30)
    spec = tiny_job(
        data={"eval": ["eval.txt"]},
        train={"steps": 6},
        optimizer={"lr": 1e-2, "decay": "constant"},
        eval={"every": 1},
        checkpoint={"keep_best": 1},
    )
    file = write_job(tmp_path, "job", spec)
    first = muster("run", file)["output_dir"]
    fork = ("--set", "name=fork", "--set", f"fork_from={first}") if forks else ()
    run = muster("run", file, "--set", "train.steps=12", "--set", f"data.eval=[{tmp_path / 'hard.txt'}]", *fork)
    rows = [row for row in metrics_file(run["output_dir"]) if row["step"] > 6 or forks]
    best = min(rows, key=lambda row: row["eval_loss"])
    assert muster("eval", run["output_dir"], "--best")["loss"] == pytest.approx(best["eval_loss"], rel=1e-5)
