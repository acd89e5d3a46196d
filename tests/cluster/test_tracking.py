"""`muster track` with MLflow's own server on loopback and W&B's client offline, and the example with Optuna."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from .cli import BIN, ROOT, Job, pids
from .cluster import Cluster
from .processes import DEADLINE_SECONDS, descendants_of, send_signal, wait_for
from .scripts import user_environment
from .specs import Json, tiny_job, write_job

PYTHON = os.environ.get("MUSTER_TRACKERS_PYTHON", "")
needs_trackers = pytest.mark.skipif(
    not PYTHON, reason="MUSTER_TRACKERS_PYTHON does not name a Python that has requirements-trackers.txt"
)
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "no_proxy": "*"}
# Its steps after the third come out otherwise in each attempt.
UNREPEATABLE = """
import json, os, time
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for step in range(4, 7) if attempt else range(1, 10):
    os.write(3, json.dumps({"step": step, "loss": 10 * attempt + step, "a//b": step}).encode() + b"\\n")
time.sleep(0 if attempt else 600)
"""
READ_WANDB = """
import json, sys
from wandb.proto.wandb_internal_pb2 import Record
data = open(sys.argv[1], "rb").read()
assert len(data) < 32768, "it has more than one block"
at = 7
while at < len(data):
    size = int.from_bytes(data[at + 4 : at + 6], "little")
    record, at = Record.FromString(data[at + 7 : at + 7 + size]), at + 7 + size
    for part in (record.history.item, record.run.config.update):
        if part:
            print(json.dumps({item.key or item.nested_key[0]: json.loads(item.value_json) for item in part}))
"""


class Mlflow:
    def __init__(self, url: str) -> None:
        self.url = url

    def __call__(self, route: str, **body: object) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            f"{self.url}/api/2.0/mlflow/{route}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=DEADLINE_SECONDS
        ) as reply:
            return json.load(reply)

    def answers(self) -> bool:
        try:
            return bool(self("experiments/search", max_results=1))
        except (urllib.error.URLError, ConnectionError):
            return False

    def runs(self, job: Job) -> list[Json]:
        everywhere = [one["experiment_id"] for one in self("experiments/search", max_results=10)["experiments"]]
        found = self("runs/search", experiment_ids=everywhere, filter=f"tags.`muster.job` = '{job.id}'")
        return list(found.get("runs", []))

    def curve(self, run: Json, name: str = "loss") -> list[tuple[int, float]]:
        points = self(f"metrics/get-history?run_id={run['info']['run_id']}&metric_key={name}").get("metrics", [])
        return sorted((point["step"], point["value"]) for point in points)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Mlflow]:
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [PYTHON, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    env = os.environ | NO_TELEMETRY | {"HOME": str(folder), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [*command, "--backend-store-uri", "sqlite:///mlflow.db"], cwd=folder, env=env, stdout=log, stderr=log
        )
    try:
        client = Mlflow(f"http://127.0.0.1:{port}")
        wait_for("MLflow", lambda: server.poll() is not None or client.answers(), period=0.2)
        assert server.poll() is None, (folder / "log").read_text()
        yield client
    finally:
        for pid in (server.pid, *descendants_of(server.pid)):
            send_signal(pid, signal.SIGKILL)
        server.wait()


def install_trackers(cluster: Cluster, **variables: str) -> None:
    """As a wheel with the extras would. Call it once the workers have started."""
    helper = cluster.folder / "bin/muster-track"
    helper.parent.mkdir()
    helper.write_text(f'#!/bin/sh\nexec "{PYTHON}" -I "{BIN / "muster-track"}" "$@"\n')
    helper.chmod(0o755)
    for name in ("muster-engine", "muster-ingest"):
        helper.with_name(name).symlink_to(BIN / name)
    cluster.env.update(NO_TELEMETRY, MUSTER_ENTRY_POINTS=str(helper.parent), HOME=str(cluster.folder), **variables)


def losses(job: Job) -> list[tuple[int, float]]:
    return [(row["step"], row["loss"]) for row in job("metrics")]


@needs_trackers
def test_mlflow_gets_each_step_once_however_often_tracking_starts(cluster: Cluster, mlflow: Mlflow) -> None:
    cluster.start_workers("a")
    job = cluster.submit(
        tiny_job(name="it's <b>", env={"OMP_SECRET": "hush"}, data={"eval": ["eval.txt"]}), paced=False
    )
    cluster.finish(job)
    job("resume", "--set", "train.steps=400")
    cluster.faults.pace(cluster.engines)
    job.until_step(105)
    install_trackers(cluster, MLFLOW_TRACKING_URI=mlflow.url)
    first = job("track", "--to", "mlflow", "--no-wait")
    assert 100 < first["step"] < 400

    with cluster.muster.start("track", job.id, "--to", "mlflow") as following:
        wait_for("later steps", lambda: mlflow.curve(mlflow.runs(job)[0])[-1][0] > first["step"], period=0.3)
        send_signal(pids(job.status())[0], signal.SIGKILL)
        job.until_recovered()
        status = cluster.finish(job)
        assert following.wait(DEADLINE_SECONDS) == 0
    assert job("track", "--to", "mlflow") == {"url": first["url"], "step": 400, "state": "COMPLETED"}

    (run,) = mlflow.runs(job)
    assert mlflow.curve(run) == losses(job)
    assert mlflow.curve(run, "eval_loss")[-1] == (400, status["eval_loss"])
    assert (run["info"]["run_name"], run["info"]["status"]) == ("it's <b>", "FINISHED")
    assert {"key": "optimizer.lr", "value": "0.002"} in run["data"]["params"]
    assert "hush" not in json.dumps(run)


@needs_trackers
def test_rolled_back_steps_leave_the_curve(cluster: Cluster, mlflow: Mlflow) -> None:
    cluster.start_workers("a")
    job = cluster.submit({"command": [sys.executable, "-c", UNREPEATABLE], "ranks": 1}, paced=False)
    (program,) = pids(job.until("the last row", lambda status: status["loss"] == 9))
    install_trackers(cluster, MLFLOW_TRACKING_URI=mlflow.url)
    with cluster.muster.start("track", job.id, "--to", "mlflow", "--project", "other") as following:
        wait_for(
            "the first steps", lambda: [run for run in mlflow.runs(job) if len(mlflow.curve(run)) == 8], period=0.3
        )
        send_signal(program, signal.SIGKILL)
        assert following.wait(DEADLINE_SECONDS) == 0
    (run,) = mlflow.runs(job)
    assert mlflow.curve(run) == losses(job) == [(1, 1), (2, 2), (3, 3), (4, 14), (5, 15), (6, 16)]
    assert len(mlflow.curve(run, "a__b")) == 6

    del cluster.env["MLFLOW_TRACKING_URI"]
    assert "MLFLOW_TRACKING_URI is not set" in cluster.muster.run("track", job.id, "--to", "mlflow", status=2).stderr


@needs_trackers
def test_wandb_gets_the_settings_and_the_curve(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(train={"steps": 5}), paced=False)
    install_trackers(cluster, WANDB_MODE="offline", WANDB_DIR=str(cluster.folder))
    assert job("track", "--to", "wandb")["step"] == 5
    (file,) = cluster.folder.glob("wandb/offline-run-*/*.wandb")
    lines = subprocess.check_output([PYTHON, "-c", READ_WANDB, file], text=True, timeout=DEADLINE_SECONDS).splitlines()
    settings, *rows = map(json.loads, lines)
    assert (settings["optimizer.lr"], settings["muster_job"]) == (2e-3, job.id)
    assert [(row["_step"], row["loss"]) for row in rows] == losses(job)


def test_a_missing_extra_is_named(cluster: Cluster) -> None:
    job = cluster.submit({"command": ["true"], "ranks": 1}, paced=False)
    assert "-m pip install wandb" in cluster.muster.run("track", job.id, "--to", "wandb", status=1).stderr


@needs_trackers
def test_the_example_searches_with_optuna(cluster: Cluster) -> None:
    cluster.start_workers("a", slots=2)
    spec = tiny_job(data={"eval": ["eval.txt"]}, train={"steps": 6}, eval={"every": 2}, optimizer={"min_lr": 0})
    command: list[str | Path] = [PYTHON, ROOT / "examples/search.py", write_job(cluster.folder, "job", spec)]
    said = subprocess.check_output(
        [*command, "--trials", "3", "--at-once", "2"],
        env=user_environment(cluster),
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert re.findall(r"job-\w+", said) == [min(cluster.muster("jobs"), key=lambda one: one["eval_loss"])["id"]]
