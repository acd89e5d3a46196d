"""Programs other than `muster` use the gRPC contract."""

import json
import subprocess
from collections.abc import Iterator
from typing import Any

import pytest

from .guarded import TOOLS, GuardedCluster, bearer, generated
from .processes import DEADLINE_SECONDS, wait_for
from .specs import Json, tiny_job, write_job


def fill(message: Any, values: Json) -> None:
    """Muster's JSON spells an enum's value without its prefix, which protobuf's own parser would want."""
    for key, value in values.items():
        field = message.DESCRIPTOR.fields_by_name[key]
        if field.message_type and field.message_type.GetOptions().map_entry:
            getattr(message, key).update(value)
        elif field.message_type and isinstance(value, list):
            for item in value:
                fill(getattr(message, key).add(), item)
        elif field.message_type:
            fill(getattr(message, key), value)
        elif isinstance(value, list):
            getattr(message, key).extend(value)
        elif field.enum_type:
            prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
            setattr(message, key, prefix + (value.upper() or "UNSPECIFIED"))
        else:
            setattr(message, key, value)


@pytest.fixture(scope="module")
def lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[GuardedCluster]:
    with GuardedCluster(tmp_path_factory.mktemp("lab"), tls=True) as cluster:
        cluster.add_token("alice", "user")
        cluster.add_token("nodes", "worker")
        cluster.start_workers_as("nodes", "a")
        yield cluster


def test_a_generated_python_client_submits_polls_and_watches_a_job(lab: GuardedCluster) -> None:
    messages = generated("client_pb2")
    spec = generated("job_pb2").JobSpec()
    resolved = lab.muster("check", write_job(lab.folder, "scripted", tiny_job(train={"steps": 5})))
    del resolved["parameters"]
    fill(spec, resolved)
    options = {"metadata": bearer(lab.token("alice")), "timeout": DEADLINE_SECONDS}
    with lab.channel() as channel:
        stub = generated("client_pb2_grpc").ClientServiceStub(channel)
        job = stub.SubmitJob(messages.SubmitJobRequest(spec=spec), **options)
        watch = stub.WatchJob(messages.WatchJobRequest(job=job.id), **options)
        request = messages.JobRequest(job=job.id)
        wait_for("the job to end", lambda: stub.GetJob(request, **options).end_time)
        job = stub.GetJob(request, **options)
        rows = stub.ListMetrics(messages.ListMetricsRequest(job=job.id), **options).metrics
        events = stub.ListEvents(messages.ListEventsRequest(job=job.id), **options).events
        watched = list(watch)
    assert (job.state, job.step, job.owner) == (messages.JOB_STATE_COMPLETED, 5, "alice")
    assert watched[-1].job.weights_digest == job.weights_digest != ""
    assert [row.loss for news in watched for row in news.metrics] == [row.loss for row in rows]
    assert [event for news in watched for event in news.events][: len(events)] == list(events)


def test_grpcurl_finds_and_calls_the_service_by_reflection(lab: GuardedCluster) -> None:
    def grpcurl(*arguments: str) -> str:
        command = [str(TOOLS / "grpcurl"), "-cacert", str(lab.authority), "-expand-headers"]
        command += ["-H", "authorization: Bearer ${TOKEN}", lab.env["MUSTER_ADDR"], *arguments]
        env = {"TOKEN": lab.token("alice")}
        return subprocess.check_output(command, text=True, env=env, timeout=DEADLINE_SECONDS)

    assert "muster.v1.ClientService" in grpcurl("list").split()
    assert "rpc WatchJob" in grpcurl("describe", "muster.v1.ClientService")
    assert [node["name"] for node in json.loads(grpcurl("muster.v1.ClientService/ListNodes"))["nodes"]] == ["a"]
