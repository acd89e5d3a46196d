"""A run's folder knows who holds it, whose run it is and what to keep, whichever coordinator there is."""

import json
import shutil
import statistics
from pathlib import Path

from .cli import Job, Muster, metrics_file
from .cluster import COORDINATOR, Cluster
from .processes import wait_for
from .specs import STEPS, tiny_job, write_job
from .test_checkpoints import steps_on_disk
from .undisturbed import Outcome, Undisturbed, finish

QUICK = {"timeout_seconds": 2}


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(cluster: Cluster) -> None:
    optimizer = {"lr": 8, "min_lr": 8, "warmup_steps": 600}
    spec = tiny_job(train={"steps": 400}, optimizer=optimizer, checkpoint={"every": 10})
    cluster.start_workers("a")
    job = cluster.submit(spec, paced=False)
    status = cluster.finish(job)

    losses = [row["loss"] for row in metrics_file(status["output_dir"])]
    around = {step: statistics.mean(losses[step - 3 : step + 3]) for step in range(10, 401, 10)}
    (good,) = [saved for saved in job("checkpoints") if saved["last_good"]]
    assert around[good["step"]] < 1.2 * min(around.values()) < around[400] / 2
    assert steps_on_disk(status["output_dir"])[0] == good["step"]
    assert status["last_good_checkpoint"] == good["path"]
    assert good["path"] in cluster.muster.run("status", job.id).stdout

    # The folder remembers, so the next job keeps it too.
    spec["train"]["steps"] = 430
    assert cluster.finish(cluster.submit(spec, paced=False))["last_good_checkpoint"] == good["path"]
    cluster.muster("export", good["path"], "--to", cluster.folder / "good")


def test_no_rival_gets_the_folder_of_a_job_that_runs(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(checkpoint={"every": 10, "keep": 1}, recovery=QUICK)
    cluster.start_workers("a", slots=2)
    job = cluster.submit(spec)
    output_dir = Path(job.until_checkpoint()["output_dir"])
    cluster.faults.pace(cluster.engines, first=0.5, slowest=0.5)
    (cluster.folder / "link").symlink_to(output_dir)

    file = write_job(cluster.folder, "rival", spec | {"output_dir": "link"})
    assert job.id in Job(cluster.muster, cluster.muster("submit", file)["id"]).until_state("FAILED")["reason"]
    file = cluster.folder / "job.json"
    with Cluster(cluster.folder / "other") as other:
        other.start_workers("b")
        assert job.id in Job(other.muster, other.muster("submit", file)["id"]).until_state("FAILED")["reason"]
        assert job.id in other.muster.run("run", file, status=1).stderr

    finish(cluster, job).assert_same(undisturbed(spec))
    assert job.status()["generation"] == 1


def test_a_holder_that_freezes_loses_the_folder_and_spoils_nothing(cluster: Cluster, undisturbed: Undisturbed) -> None:
    spec = tiny_job(checkpoint={"every": 10, "keep": 1}, recovery=QUICK)
    cluster.start_workers("a")
    first = cluster.submit(spec)
    first.until_checkpoint()
    cluster.faults.freeze(cluster.pid(COORDINATOR), cluster.pid("a"), *cluster.engines())

    with Cluster(cluster.folder / "other") as other:
        other.start_workers("b")
        other.faults.pace(other.engines, first=0.2)
        second = Job(other.muster, other.muster("submit", cluster.folder / "job.json")["id"])
        assert first.id in second.until_reason("waiting up to")["reason"]
        second.until_state("RUNNING")
        cluster.faults.thaw()
        cluster.faults.release()
        assert second.id in first.until_state("FAILED")["reason"]
        outcome = Outcome.of(other.finish(second))
    assert outcome.digest == undisturbed(spec).digest
    assert [row["step"] for row in outcome.rows][-50:] == list(range(STEPS - 49, STEPS + 1))


def test_milestones_outlast_their_key_and_a_run_stays_its_owners(cluster: Cluster) -> None:
    def as_user(name: str) -> Muster:
        file = cluster.folder / f"{name}.token"
        cluster.muster("token", "create", name, "--role", "user", "--to", file)
        return Muster(cluster.env | {"MUSTER_TOKEN_FILE": str(file)})

    def submit(user: Muster, steps: int, **checkpoint: int) -> Job:
        spec = tiny_job(train={"steps": steps}, checkpoint={"every": 10, "keep": 1} | checkpoint)
        return Job(cluster.muster, user("submit", write_job(cluster.folder, "job", spec))["id"])

    cluster.start_workers("a")
    alice, bob = as_user("alice"), as_user("bob")
    first = submit(alice, 70, keep_every=20)
    output_dir = cluster.finish(first)["output_dir"]
    milestones = {saved["step"] for saved in first("checkpoints") if saved["milestone"]}
    assert len(milestones) >= 2
    # The folder alone must know.
    first("delete")

    assert "a run of alice" in submit(bob, 100).until_state("FAILED")["reason"]
    cluster.finish(submit(cluster.muster, 100, keep_every=0))
    cluster.finish(submit(alice, 130))
    assert set(steps_on_disk(output_dir)) == milestones | {100, 130}


def test_checkpoints_count_and_are_pruned_while_the_coordinator_is_gone_for_good(
    cluster: Cluster, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(parallel={"data": 2}, checkpoint={"every": 10, "keep": 2}, recovery=QUICK)
    cluster.start_workers("a", "b")
    output_dir = cluster.submit(spec).until_step(2)["output_dir"]
    cluster.kill(COORDINATOR)
    cluster.faults.pace(cluster.engines, first=0.1, slowest=0.1)
    wait_for("pruning", lambda: min(steps_on_disk(output_dir), default=0) >= 20)
    cluster.kill("a", "b")
    saved = max(steps_on_disk(output_dir))

    with Cluster(cluster.folder / "other") as other:
        other.start_workers("c", slots=2)
        second = Job(other.muster, other.muster("submit", cluster.folder / "job.json")["id"])
        Outcome.of(other.finish(second)).assert_same(undisturbed(spec))
        (start,) = [int(event.split()[-1]) for event in second.events() if event.startswith("Running from the checkp")]
    assert start >= saved


def test_workers_that_outlive_their_coordinator_do_not_block_the_folder(cluster: Cluster) -> None:
    spec = tiny_job(recovery=QUICK)
    cluster.start_workers("a")
    output_dir = cluster.submit(spec).until_step(2)["output_dir"]
    cluster.kill(COORDINATOR)
    cluster.faults.release()
    wait_for("the last checkpoint", lambda: steps_on_disk(output_dir) == [STEPS])

    with Cluster(cluster.folder / "other") as other:
        other.start_workers("b")
        second = Job(other.muster, other.muster("submit", cluster.folder / "job.json")["id"])
        other.finish(second)
        assert f"Running from the checkpoint of step {STEPS}" in second.events()


def test_a_folder_that_was_deleted_under_a_job_is_made_again_on_request(
    cluster: Cluster, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(checkpoint={"every": 10}, recovery=QUICK)
    cluster.start_workers("a")
    job = cluster.submit(spec)
    output_dir = Path(job.until_checkpoint()["output_dir"])
    shutil.rmtree(output_dir.rename(cluster.folder / "deleted"))
    job.until("a warning", lambda status: any("cannot use output_dir" in text for text in status["warnings"]))
    assert not output_dir.exists()

    job("resume")
    finish(cluster, job).assert_same(undisturbed(spec))
    assert json.loads((output_dir / f"claims/{job.id}.json").read_text())["lease_seconds"] == 0
