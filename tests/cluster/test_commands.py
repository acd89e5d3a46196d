"""The commands and their JSON, which outside scripts rely on."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

from .cli import Job, Muster, pids
from .cluster import Cluster
from .faults import Faults
from .processes import DEADLINE_SECONDS, children_of, descendants_of, is_alive, wait_for
from .specs import STEPS, Json, tiny_job, write_job
from .undisturbed import Outcome, Undisturbed

NUMBER = (int, float)
JOB_KEYS: Json = {
    **dict.fromkeys(["id", "name", "state", "reason", "weights_digest"], str),
    **dict.fromkeys(["step", "total_steps", "generation", "last_checkpoint_step"], int),
    **dict.fromkeys(["loss", "loss_scale", "grad_norm"], NUMBER),
    **dict.fromkeys(["ranks", "incidents"], list),
}
RANK_KEYS: Json = {"node": str, **dict.fromkeys(["rank", "pid", "stage", "dp", "tp"], int)}
INCIDENT_KEYS: Json = {
    **dict.fromkeys(["cause", "node", "restored_from"], str),
    **{"rank": int, "steps_lost": int, "recovery_ms": NUMBER},
}
ROW_KEYS: Json = {
    **{"step": int, "overflow": bool, "tokens": int},
    **dict.fromkeys(["loss", "loss_scale", "grad_norm", "lr", "step_seconds", "tokens_per_second"], NUMBER),
}


def assert_have(objects: list[Json], keys: Json) -> None:
    assert objects
    for one in objects:
        assert [key for key, kind in keys.items() if not isinstance(one.get(key), kind)] == [], one


def test_a_job_from_submit_to_export(cluster: Cluster) -> None:
    muster = cluster.muster
    file = write_job(cluster.folder, "tour", tiny_job(parallel={"tensor": 2, "pipeline": 2}, train={"steps": 60}))
    assert muster("check", file, "--set", "optimizer.lr=0")["optimizer"]["lr"] == 0
    cluster.faults.pace(cluster.engines)
    job = Job(muster, muster.run("submit", file).stdout.removesuffix("\n"))
    assert job.until_reason("waiting for a worker")["state"] == "PENDING"
    cluster.start_workers("a", slots=2)
    assert job.until_reason("needs 4 CPU slots and can have 2")["ranks"] == []
    assert "gave up after 0.1 s" in muster.run("wait", job.id, "--timeout", 0.1, status=1).stderr
    cluster.start_workers("b", slots=2)

    running = job.until_snapshot()
    assert_have([running, muster("status", "tour")], JOB_KEYS)
    assert_have(running["ranks"], RANK_KEYS)
    assert [(r["rank"], r["stage"], r["dp"], r["tp"]) for r in running["ranks"]] == [
        (rank, rank // 2, 0, rank % 2) for rank in range(4)
    ]
    assert running["ranks"][0]["node"] == running["ranks"][1]["node"] != running["ranks"][2]["node"]
    assert (running["weights_digest"], running["total_steps"]) == ("", 60)
    assert [(n["name"], n["state"], n["free_slots"], n["jobs"]) for n in muster("nodes")] == [
        (name, "READY", 0, [job.id]) for name in "ab"
    ]
    follower = muster.start("logs", job.id, "-f", "--json")
    os.kill(pids(running)[2], signal.SIGKILL)
    assert_have(job.until_recovered()["incidents"], INCIDENT_KEYS)

    cluster.faults.release()
    done = job("wait")
    assert (done["state"], done["step"], done["last_checkpoint_step"]) == ("COMPLETED", 60, 60)
    rows = job("metrics")
    assert_have(rows, ROW_KEYS)
    assert rows == Outcome.of(done).rows
    assert job("metrics", "--after", 58) == rows[58:]
    assert (done["loss"], done["grad_norm"]) == (rows[-1]["loss"], rows[-1]["grad_norm"])
    assert_have(job("events"), {"id": int, "time": NUMBER, "severity": str, "message": str})
    assert [listed["id"] for listed in muster("jobs")] == [job.id]
    (saved,) = job("checkpoints")
    assert Path(saved["path"]).parent == cluster.folder / "runs/tour/checkpoints"

    followed = [json.loads(line) for line in follower.communicate(timeout=DEADLINE_SECONDS)[0].splitlines()]
    assert follower.returncode == 0
    assert {line["rank"] for line in followed if "finished after step 60" in line["text"]} == {0, 1, 2, 3}
    assert job("logs", "--rank", 3) == [line for line in followed if line["rank"] == 3]
    for command in ("status", "wait", "logs", "metrics", "events", "checkpoints"):
        assert muster.run(command, job.id).stdout
    for command in ("cancel", "pause", "resume"):
        assert "complete" in muster.run(command, job.id, status=1).stderr

    cluster.kill("a", "b")
    exported = muster("export", done["output_dir"], "--to", cluster.folder / "exported")
    assert (exported["step"], exported["parameters"]) == (60, muster("check", file)["parameters"])


def test_exit_status_tells_bad_usage_from_a_failed_call(cluster: Cluster) -> None:
    file = write_job(cluster.folder, "job", tiny_job())
    for command in ("check", "submit", "run", "verify"):
        refused = cluster.muster.run(command, file, "--set", "model.dropuot=0", "--json", status=2)
        assert "model.dropout" in refused.stderr
    cluster.muster.run("status", status=2)
    for command in ("status", "wait", "logs", "metrics", "events", "checkpoints", "cancel", "pause", "resume", "drain"):
        assert "nonesuch" in cluster.muster.run(command, "nonesuch", "--json", status=1).stderr
    assert cluster.muster("jobs") == []


@pytest.mark.parametrize("threads", [1, 2])
def test_each_rank_is_pinned_to_its_own_cores(cluster: Cluster, threads: int) -> None:
    cores = os.sched_getaffinity(0)
    cluster.start_workers("a", slots=2)
    job = cluster.submit(tiny_job(parallel={"data": 2}, resources={"threads_per_rank": threads}))
    shares = []
    for engine in pids(job.until_step(2)):
        share = os.sched_getaffinity(engine)
        assert share <= cores
        for thread in Path(f"/proc/{engine}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                assert os.sched_getaffinity(int(thread.name)) == share
        shares.append(share)
    assert shares[0].isdisjoint(shares[1]) or len(cores) == 1


def test_run_uses_the_machines_cores(muster: Muster, tmp_path: Path) -> None:
    def threads_of_run(name: str, *flags: object) -> int:
        muster("run", file, "--set", f"name={name}", *flags)
        (manifest,) = (tmp_path / "runs" / name).glob("checkpoints/*/manifest.json")
        return int(json.loads(manifest.read_text())["spec"]["resources"]["threads_per_rank"])

    file = write_job(tmp_path, "job", tiny_job(train={"steps": 1}) | {"resources": {"device": "cpu"}})
    cpus = Path("/sys/devices/system/cpu")
    cores = len({(cpus / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in os.sched_getaffinity(0)})
    for quota in ("cpu.max", "cpu/cpu.cfs_quota_us"):
        if (path := Path("/sys/fs/cgroup", quota)).exists() and path.read_text().split()[0] not in ("max", "-1"):
            words = [*path.read_text().split(), *(p.read_text() for p in path.parent.glob("cpu.cfs_period_us"))]
            cores = min(cores, max(int(words[0]) // int(words[1]), 1))
    assert threads_of_run("alone") == cores
    assert threads_of_run("told", "--set", "resources.threads_per_rank=1") == 1
    assert muster("check", file)["resources"]["threads_per_rank"] == 1


def test_ctrl_c_saves_and_leaves_nothing_and_the_run_continues(
    muster: Muster, tmp_path: Path, undisturbed: Undisturbed
) -> None:
    spec = tiny_job(parallel={"data": 2})
    file = write_job(tmp_path, "job", spec)
    faults = Faults(tmp_path / "faults")
    run = muster.start("run", file, "--workers", 2, "--json")
    try:
        faults.pace(lambda: [engine for daemon in children_of(run.pid) for engine in children_of(daemon)])
        metrics = tmp_path / "runs/job/metrics.jsonl"
        wait_for("a step", lambda: metrics.exists() and metrics.read_text())
        assert "another `muster run`" in muster.run("run", file, status=1).stderr
        processes = descendants_of(run.pid)
        run.send_signal(signal.SIGINT)
        stopped = json.loads(run.communicate(timeout=DEADLINE_SECONDS)[0])
    finally:
        run.kill()
        faults.release()
    assert (run.returncode, stopped["state"]) == (1, "PAUSED")
    assert 0 < stopped["step"] == stopped["last_checkpoint_step"] < STEPS
    assert len(processes) >= 5
    assert not any(map(is_alive, processes))

    again = muster.run("run", file, "--json")
    assert f"the checkpoint of step {stopped['step']}" in again.stderr
    assert_have([json.loads(again.stdout)], JOB_KEYS)
    Outcome.of(json.loads(again.stdout)).assert_same(undisturbed(spec))
