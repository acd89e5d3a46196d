"""Jobs that run the user's own program."""

import re
import shutil
import signal
import sys
import textwrap
from pathlib import Path

import yaml

from .cli import ROOT, Job, nodes, pids
from .cluster import Cluster
from .processes import is_alive, send_signal, wait_for
from .specs import Json

PRELUDE = """
import json, os, pathlib, sys, time
rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def report(**values):
    os.write(int(os.environ["MUSTER_REPORT_FD"]), json.dumps(values).encode() + b"\\n")
def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def submit_script(cluster: Cluster, script: str, *arguments: str, **spec: object) -> Job:
    (cluster.folder / "script.py").write_text(PRELUDE + textwrap.dedent(script))
    job: Json = {"command": [sys.executable, "script.py", *arguments], "ranks": 1, **spec}
    return cluster.submit(job, paced=False)


def test_a_plain_ddp_script_loses_a_rank_and_goes_on_from_its_checkpoint(cluster: Cluster) -> None:
    cluster.env["PATH"] = f"{Path(sys.executable).parent}:{cluster.env['PATH']}"
    cluster.start_workers("a", "b")
    shutil.copy(ROOT / "examples/ddp_train.py", cluster.folder)
    spec = yaml.safe_load((ROOT / "examples/ddp.yaml").read_text())
    # So that it cannot end before the kill, however slow this test is.
    spec["command"] += ["--steps", "1000000000", "--save-every", "20"]
    job = cluster.submit(spec, paced=False)

    def logged(pattern: str) -> list[int]:
        return [int(step) for step in re.findall(pattern, cluster.muster.run("logs", job.id).stdout)]

    saved = max(wait_for("a checkpoint", lambda: logged(r"step (\d+): loss"), period=0.2))
    before = job.until_state("RUNNING")
    assert sorted(nodes(before)) == ["a", "b"]
    send_signal(pids(before)[1], signal.SIGKILL)

    resumed = wait_for("a restart", lambda: logged(r"resuming after step (\d+)"), period=0.2)[0]
    assert resumed >= saved
    wait_for("more steps", lambda: max(logged(r"step (\d+): loss")) > resumed, period=0.2)
    after = job.until_recovered()
    assert [(incident["rank"], incident["node"]) for incident in after["incidents"]] == [(1, nodes(before)[1])]
    assert not any(map(is_alive, pids(before)))
    job("cancel")
    wait_for("the ranks' end", lambda: not any(map(is_alive, pids(after))))


def test_reports_give_a_status_and_a_hang_is_restarted(cluster: Cluster) -> None:
    cluster.start_workers("a")
    script = """
        if restarts == 0:
            report(step=1, loss=4.0, loss_scale=512, grad_norm=float("inf"), total_steps=3)
            report(step=2, loss=3.0, loss_scale=256, grad_norm=0.5)
            while not os.path.exists("hang"):
                report(step=2)
                time.sleep(0.05)
            time.sleep(600)
        report(step=2, loss=2.5, loss_scale=256, grad_norm=0.25, total_steps=3)
        report(step=3, loss=2.0, loss_scale=256, grad_norm=0.125)
    """
    job = submit_script(cluster, script, recovery={"timeout_seconds": 3})
    running = job.until("the second report", lambda status: status["loss"] == 3.0)
    assert (running["step"], running["total_steps"], running["loss_scale"], running["grad_norm"]) == (2, 3, 256, 0.5)
    (cluster.folder / "hang").touch()

    done = job.until_state("COMPLETED")
    assert [incident["cause"] for incident in done["incidents"]] == ["hang"]
    assert not is_alive(pids(running)[0])
    rows = [(row["step"], row["loss"], row["grad_norm"]) for row in job("metrics")]
    assert rows == [(1, 4.0, None), (2, 2.5, 0.25), (3, 2.0, 0.125)]


def test_the_exit_status_reaches_wait_and_no_process_is_left(cluster: Cluster) -> None:
    cluster.start_workers("a", "b")
    script = """
        if rank == 1:
            wait_for_file("daemon")
            print("giving up on", sys.argv[1:])
            sys.exit(42)
        if os.fork() == 0:
            os.setsid()
            if daemon := os.fork():
                pathlib.Path("draft").write_text(str(daemon))
                os.rename("draft", "daemon")
                os._exit(0)
        time.sleep(600)
    """
    arguments = ["two words", "$HOME; `id` *"]
    job = submit_script(cluster, script, *arguments, ranks=2, recovery={"max_program_errors": 0})
    failed = job("wait", status=42)
    assert (failed["state"], failed["exit_status"]) == ("FAILED", 42)
    wait_for("the last words", lambda: str(arguments) in cluster.muster.run("logs", job.id).stdout)
    daemon = int((cluster.folder / "daemon").read_text())
    wait_for("the daemon's end", lambda: not is_alive(daemon))


def test_a_missing_program_fails_the_job_at_once(cluster: Cluster) -> None:
    cluster.start_workers("a")
    failed = cluster.submit({"command": ["no-such-trainer"], "ranks": 1}, paced=False).until_state("FAILED")
    assert "no-such-trainer" in failed["reason"]
    assert failed["generation"] == 1
