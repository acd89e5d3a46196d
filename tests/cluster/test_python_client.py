"""muster.Client, against a real cluster and beside the command line."""

import inspect
import subprocess
import sys
import threading
import typing
from collections.abc import Iterator
from pathlib import Path

import pytest

import muster
from muster.client import contract, results

from .cluster import COORDINATOR, Cluster
from .guarded import GuardedCluster
from .processes import DEADLINE_SECONDS
from .scripts import user_environment
from .specs import tiny_job, write_job


def enter(cluster: Cluster, monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in user_environment(cluster).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(cluster.folder)
    write_job(cluster.folder, "job", tiny_job(data={"eval": ["eval.txt"]}, train={"steps": 6}))


@pytest.fixture
def client(cluster: Cluster, monkeypatch: pytest.MonkeyPatch) -> Iterator[muster.Client]:
    enter(cluster, monkeypatch)
    with muster.Client() as client:
        yield client


@pytest.mark.parametrize(
    ("kind", "message"),
    [("JobStatus", "Job"), *((name, name) for name in ("Incident", "Event", "LogLine", "Checkpoint"))],
)
def test_the_types_have_the_contracts_keys(kind: str, message: str) -> None:
    fields = contract.POOL.FindMessageTypeByName(f"muster.v1.{message}").fields_by_name
    assert set(typing.get_type_hints(getattr(results, kind))) == set(fields)


def test_a_job_is_what_the_command_line_shows(cluster: Cluster, client: muster.Client) -> None:
    cluster.start_workers("a")
    spec = tiny_job(name="naïve \U0001f600", data={"train": [Path("train.txt")], "eval": ["eval.txt"]})
    job = client.submit(spec, set={"train.steps": 8, "optimizer.lr": 1e-3})
    streamed = list(job.stream_metrics())
    status = job.wait(check=True)
    assert (status["name"], status["step"], job.spec()["optimizer"]["lr"]) == (spec["name"], 8, 1e-3)
    assert status == cluster.muster("status", job.id) == client.job(job.name).status()
    assert streamed == job.metrics() == cluster.muster("metrics", job.id)
    assert job.metrics(after=6) == streamed[6:]
    assert list(job.stream_events()) == job.events() == cluster.muster("events", job.id)
    assert job.checkpoints() == cluster.muster("checkpoints", job.id)
    assert list(job.stream_logs()) == job.logs() == cluster.muster("logs", job.id)
    assert job.logs(tail=1) == job.logs()[-1:] == cluster.muster("logs", job.id, "--tail", 1)
    assert client.jobs() == cluster.muster("jobs")
    assert job.spec() | {"parameters": 0} == client.check(spec, {"train.steps": 8, "optimizer.lr": 1e-3}) | {
        "parameters": 0,
        "train": job.spec()["train"],
    }

    assert job.evaluate()["loss"] == pytest.approx(status["eval_loss"], rel=1e-5)
    assert job.generate("--the", max_tokens=3) != ""
    assert Path(job.export("out")["path"], "config.json").exists()
    assert job.fork({"train.steps": 10}).wait()["step"] == 10
    job.resume({"train.steps": 12})
    assert job.wait()["step"] == 12
    job.delete()
    with pytest.raises(muster.NotFoundError):
        job.status()


def test_it_steers_a_job_and_rides_out_a_restart(cluster: Cluster, client: muster.Client) -> None:
    cluster.start_workers("a", slots=2)
    cluster.faults.pace(cluster.engines)
    job = client.submit(tiny_job(train={"steps": 100_000}))
    rows = job.stream_metrics()
    steps = [next(rows)["step"]]
    with pytest.raises(muster.WaitTimeoutError, match="gave up after 0.2 s of waiting for job"):
        job.wait(timeout=0.2)
    assert Path(job.profile(1)["path"]).exists()

    cluster.kill(COORDINATOR)
    restart = threading.Timer(1, cluster.start_coordinator)
    restart.start()
    last = job.status()["step"] + 3
    while steps[-1] < last:
        steps.append(next(rows)["step"])
    restart.join()
    assert steps == list(range(1, last + 1))

    assert job.pause()["state"] == "PAUSED"
    job.resize({"parallel.data": 2})
    job.resume()
    assert len(job.wait(step=job.status()["step"] + 1)["ranks"]) == 2
    job.cancel()
    with pytest.raises(muster.JobError) as raised:
        job.wait(check=True)
    assert f"error: {raised.value}" in cluster.muster.run("wait", job.id, status=1).stderr


def test_errors_have_the_command_lines_messages(cluster: Cluster, client: muster.Client) -> None:
    def said(*arguments: object, status: int = 1) -> str:
        return cluster.muster.run(*arguments, status=status).stderr.replace("error: ", "").strip()

    def raised(kind: type[Exception], call: typing.Callable[[], object]) -> str:
        with pytest.raises(kind) as caught:
            call()
        return str(caught.value)

    bad = {"optimizer.lrr": 1, "model.heads": 5}
    expected = said("submit", "job.json", "--set", "optimizer.lrr=1", "--set", "model.heads=5", status=2)
    assert raised(muster.InvalidError, lambda: client.submit("job.json", bad)) == expected
    assert raised(muster.NotFoundError, lambda: client.job("absent")) == said("status", "absent")
    for name, text in (("stale", "stale"), ("spaced", "two words"), ("absent", None)):
        token = cluster.folder / name
        if text:
            token.write_text(text)
        other = muster.Client(token_file=token, patience=0)
        assert raised(muster.Error, other.jobs) == said("jobs", "--token-file", token)
    cluster.kill(COORDINATOR)
    away = raised(muster.UnavailableError, muster.Client(patience=0).jobs)
    assert away.partition(" (")[0] == said("jobs").partition(" (")[0]


def test_it_speaks_tls_and_imports_no_pytorch(tmp_path: Path) -> None:
    def script() -> None:
        import sys

        import muster

        assert muster.Client().submit({"command": ["true"], "ranks": 1}).status()["state"] == "PENDING"
        assert "torch" not in sys.modules

    with GuardedCluster(tmp_path, tls=True) as cluster:
        command = [sys.executable, "-c", f"if True:\n{inspect.getsource(script)}    script()"]
        subprocess.run(command, env=user_environment(cluster), cwd=tmp_path, timeout=DEADLINE_SECONDS, check=True)
