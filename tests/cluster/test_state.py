"""muster.State gives a job's own script snapshots, checkpoints and quick restarts."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from .cli import ROOT, Job, nodes, pids
from .cluster import Cluster, private_environment
from .processes import DEADLINE_SECONDS, is_alive, send_signal, wait_for
from .scripts import PACKAGE, logged, submit_file
from .specs import Json

SCRIPT = Path(__file__).with_name("state_script.py")
STEPS = 60
ENDS = r"end of rank \d+: \w+"
# For plain PyTorch, with no `muster` to import. It compares a checkpoint's model with the file that the script saved.
PLAIN_LOAD = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
checkpoint, saved, whole = sys.argv[1:]
expected = torch.load(saved)
state = {"model": {name: torch.empty_like(value) for name, value in expected.items()}}
dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
torch.testing.assert_close(state["model"], dict(expected), rtol=0, atol=0)
dcp_to_torch_save(checkpoint, whole)
whole = torch.load(whole)
assert whole["optimizer"]["state"]["0.weight"]["step"] == whole["muster"]["step"] == 60
assert whole["schedule"]["last_epoch"] == 60
assert whole["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
"""


def hold(cluster: Cluster, *steps: int) -> list[Path]:
    (cluster.folder / "runs/job").mkdir(parents=True, exist_ok=True)
    files = [cluster.folder / f"runs/job/hold-{step}" for step in steps]
    for file in files:
        file.touch()
    return files


def ends(job: Job, ranks: int) -> list[str]:
    job.until_state("COMPLETED")
    return sorted(logged(job, ENDS, ranks))


def run_outside(folder: Path, status: int = 0, **variables: str) -> subprocess.CompletedProcess[str]:
    env = private_environment(folder) | PACKAGE | {"OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, SCRIPT, "alone"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def alone(tmp_path_factory: pytest.TempPathFactory) -> list[str]:
    """How one undisturbed rank ends."""
    return re.findall(ENDS, run_outside(tmp_path_factory.mktemp("alone")).stdout)


@pytest.fixture(scope="module")
def three(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Job]:
    """An undisturbed job of three ranks, which has completed."""
    with Cluster(tmp_path_factory.mktemp("three")) as cluster:
        cluster.start_workers("a", slots=3)
        job = submit_file(cluster, SCRIPT, "ddp", ranks=3)
        assert job.until_state("COMPLETED")["incidents"] == []
        yield job


def test_plain_pytorch_loads_the_last_steps_checkpoint_which_has_each_weight_once(three: Job, tmp_path: Path) -> None:
    last, saved = three("checkpoints")[-1], Path(three.status()["output_dir"], "model-0.pt")
    assert last["step"] == STEPS
    assert 3 < last["bytes"] / saved.stat().st_size < 3.5
    command = [sys.executable, "-I", "-c", PLAIN_LOAD, last["path"], saved, tmp_path / "whole.pt"]
    subprocess.run(command, timeout=DEADLINE_SECONDS, check=True)


def test_ddp_ends_with_the_same_state_through_kills_and_restarts_are_forks(cluster: Cluster, three: Job) -> None:
    cluster.start_workers("a", "b", "c")
    holds = hold(cluster, 12, 31, 47)
    job = submit_file(cluster, SCRIPT, "ddp", ranks=3, recovery={"snapshot_every": 5})
    for victim, file in enumerate(holds):
        step = int(file.name.removeprefix("hold-"))
        running = job.until(f"step {step}", lambda now, step=step: now["step"] == step and now["state"] == "RUNNING")
        # A restart runs what was submitted.
        (cluster.folder / SCRIPT.name).write_text("raise SystemExit(3)")
        send_signal(pids(running)[victim], signal.SIGKILL)
        wait_for("the ranks' end", lambda running=running: not any(map(is_alive, pids(running))))
        file.unlink()

    assert ends(job, 3) == ends(three, 3)
    incidents = job.status()["incidents"]
    assert [(one["cause"], one["rank"], one["restored_from"]) for one in incidents] == [
        ("engine_killed", rank, "snapshot") for rank in range(3)
    ]
    assert [(row["step"], row["loss"], row["tens"]) for row in job("metrics")] == [
        (row["step"], row["loss"], row["step"] // 10) for row in three("metrics")
    ]
    starts = [json.loads(line) for line in logged(job, r"start (\{.*)", 12)]
    assert sorted((one["restarts"], one["warm"]) for one in starts) == [
        (str(n), n > 0) for n in range(4) for _ in "abc"
    ]
    assert len({json.dumps([one["argv"], one["name"], one["path"]]) for one in starts}) == 1
    assert len({number for one in starts for number in one["unseeded"]}) == 3 * len(starts)
    wait_for("the standbys' end", lambda: not any(map(is_supervisor, cluster.engines())))


def test_a_restart_from_the_last_steps_snapshot_still_leaves_a_checkpoint(cluster: Cluster, three: Job) -> None:
    cluster.start_workers("a", slots=3)
    (file,) = hold(cluster, STEPS)
    job = submit_file(cluster, SCRIPT, "ddp", ranks=3, checkpoint={"every": 0}, recovery={"snapshot_every": STEPS})
    logged(job, "committed the last step", 3)
    running = job.status()
    send_signal(pids(running)[1], signal.SIGKILL)
    wait_for("the ranks' end", lambda: not any(map(is_alive, pids(running))))
    file.unlink()

    assert ends(job, 3) == ends(three, 3)
    assert logged(job, r"going on from the snapshot of step (\d+)") == [str(STEPS)]
    assert [one["step"] for one in job("checkpoints")] == [STEPS]


def is_supervisor(pid: int) -> bool:
    return is_alive(pid) and Path(f"/proc/{pid}/comm").read_text().strip() == "muster-rank"


def test_the_fsdp_example_survives_the_loss_of_a_node(cluster: Cluster) -> None:
    script, length = ROOT / "examples/fsdp_train.py", ("--steps", "80")
    cluster.start_workers("a", "b")
    calm = submit_file(cluster, script, *length, name="calm", ranks=2)
    calm.until_state("COMPLETED")
    job = submit_file(cluster, script, *length, ranks=2, checkpoint={"every": 0}, recovery={"snapshot_every": 5})
    status = job.until_snapshot(after=1)
    cluster.faults.freeze(pids(status)[0])
    cluster.kill(nodes(status)[1])
    cluster.faults.thaw()
    cluster.start_workers("spare")

    (incident,) = job.until_state("COMPLETED")["incidents"]
    assert (incident["cause"], incident["restored_from"]) == ("node_lost", "snapshot")
    assert logged(job, r"weights \w+", 2) == logged(calm, r"weights \w+", 2)
    assert [row["accuracy"] for row in job("metrics")] == [row["accuracy"] for row in calm("metrics")]

    # The shards of two ranks fill three.
    cluster.start_workers("more")
    wider = submit_file(cluster, script, *length, ranks=3)
    wider.until_state("COMPLETED")
    assert set(logged(wider, r"weights \w+", 3)) == set(logged(calm, r"weights \w+"))


def stopped_at(job: Job, state: str) -> int:
    status = job.until(state, lambda now: now["state"] == state and now["last_checkpoint_step"] == now["step"] > 0)
    return int(status["step"])


def test_a_pause_a_drain_and_a_preemption_lose_no_step(cluster: Cluster, alone: list[str]) -> None:
    cluster.start_workers("a")
    (last,) = hold(cluster, STEPS)
    job = submit_file(cluster, SCRIPT, "alone", env={"PAUSE": "0.15"}, checkpoint={"every": 0})
    job.until_step(1)
    job("pause")
    stops = [stopped_at(job, "PAUSED")]
    job("resume")
    job.until_step(stops[-1] + 1)
    cluster.muster("drain", "a")
    stops.append(job.until_reason("waiting for slots")["last_checkpoint_step"])
    cluster.muster("drain", "a", "--undo")
    job.until_step(stops[-1] + 1)
    urgent = cluster.submit({"command": ["true"], "ranks": 1, "priority": 5}, "urgent", paced=False)
    urgent.until_state("COMPLETED")
    stops.append(job.status()["last_checkpoint_step"])
    last.unlink()

    assert ends(job, 1) == alone
    assert job.status()["incidents"] == []
    assert logged(job, r"going on from the \w+ of step (\d+)") == list(map(str, sorted(set(stops))))
    assert len(logged(job, "start ")) == 4


def test_a_damaged_checkpoint_is_passed_over_and_another_model_is_refused(cluster: Cluster, alone: list[str]) -> None:
    cluster.start_workers("a")
    settings: Json = {"checkpoint": {"every": 10, "keep": 2}, "recovery": {"max_program_errors": 0}}
    failed = submit_file(cluster, SCRIPT, "alone", env={"FAIL_AFTER": "35", "PAUSE": "0.02"}, **settings)
    failed.until_state("FAILED")
    older, newest = failed("checkpoints")
    with Path(newest["path"], "__0_0.distcp").open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")

    other = submit_file(cluster, SCRIPT, "alone", env={"WIDTH": "7"}, **settings).until_state("FAILED")
    assert "its model.0.weight has the shape [301, 8], not [7, 8]" in other["reason"]
    job = submit_file(cluster, SCRIPT, "alone", **settings)
    assert ends(job, 1) == alone
    assert logged(job, r"going on from the checkpoint of step (\d+)") == [str(older["step"])]
    assert [row["step"] for row in job("metrics")] == list(range(1, STEPS + 1))


def test_a_variable_that_the_script_sets_keeps_restarts_cold(cluster: Cluster, tmp_path: Path) -> None:
    script = tmp_path / "source/sets.py"
    script.parent.mkdir()
    script.write_text('import os\nos.environ["OMP_NUM_THREADS"] = "2"\n' + SCRIPT.read_text())
    cluster.start_workers("a")
    (file,) = hold(cluster, 3)
    job = submit_file(cluster, script, "alone")
    (program,) = pids(job.until_step(3))
    send_signal(program, signal.SIGKILL)
    file.unlink()
    job.until_state("COMPLETED")
    assert logged(job, r'"warm": (\w+)', 2) == ["false", "false"]
    assert logged(job, r"anew, since the script sets (\w+)")[0] == "OMP_NUM_THREADS"


def test_outside_muster_it_saves_to_a_folder(tmp_path: Path, alone: list[str]) -> None:
    run_outside(tmp_path, status=1, FAIL_AFTER="57")
    folder = tmp_path / "checkpoints"
    assert sorted(one.name for one in folder.iterdir()) == ["step-00000025", "step-00000050"]
    (folder / "step-00000050/__0_0.distcp").unlink()
    (folder / "step-00000050/notes.txt").touch()
    done = run_outside(tmp_path)
    assert "going on from the checkpoint of step 25" in done.stderr
    assert re.findall(ENDS, done.stdout) == alone
    assert sorted(one.name for one in folder.iterdir()) == ["step-00000025", "step-00000050", "step-00000060"]
    assert (folder / "step-00000050/notes.txt").exists()
