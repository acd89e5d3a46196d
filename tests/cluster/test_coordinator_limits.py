"""Each limit of the coordinator, against a real one whose memory is capped."""

import http.client
import queue
import re
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from .cluster import COORDINATOR
from .guarded import GuardedCluster, bearer, generated, grpc
from .processes import DEADLINE_SECONDS
from .specs import tiny_job, write_job
from .web import Web

MIB = 1 << 20
EXHAUSTED, INVALID = "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"


class CappedCluster(GuardedCluster):
    rate_limit = 1000

    def start_coordinator(self) -> None:
        super().start_coordinator()
        # Threads' stacks count too, and there are more of them on a larger machine.
        (taken_kib,) = re.findall(r"VmData:\s+(\d+)", Path(f"/proc/{self.pid(COORDINATOR)}/status").read_text())
        cap = int(taken_kib) * 1024 + 768 * MIB
        resource.prlimit(self.pid(COORDINATOR), resource.RLIMIT_DATA, (cap, cap))

    def _start(self, name: str, host: str, program: str, *arguments: object) -> None:
        flags = ("--rate-limit", self.rate_limit) if name == COORDINATOR else ()
        super()._start(name, host, program, *arguments, *flags)


class Calls:
    """Call it with an RPC's name and its request. One that is refused raises grpc.RpcError."""

    def __init__(self, cluster: GuardedCluster, channel: Any, token: str = "admin") -> None:
        self._stubs = (
            generated("client_pb2_grpc").ClientServiceStub(channel),
            generated("node_pb2_grpc").NodeServiceStub(channel),
        )
        self._options = {"metadata": bearer(cluster.token(token)), "timeout": DEADLINE_SECONDS}

    def __call__(self, rpc: str, request: Any) -> Any:
        return next(getattr(stub, rpc) for stub in self._stubs if hasattr(stub, rpc))(request, **self._options)


@pytest.fixture
def capped(tmp_path: Path) -> Iterator[CappedCluster]:
    with CappedCluster(tmp_path) as cluster:
        yield cluster
        assert isinstance(cluster.muster("jobs"), list), "it still serves"


@pytest.fixture
def call(capped: CappedCluster) -> Iterator[Calls]:
    with capped.channel() as channel:
        yield Calls(capped, channel)


def assert_refused(code: str, words: str, attempt: Callable[[], object]) -> None:
    with pytest.raises(grpc.RpcError) as refusal:
        attempt()
    assert refusal.value.code().name == code
    assert words in refusal.value.details()
    assert len(refusal.value.details()) < 1000


def test_large_requests_and_long_names(call: Calls) -> None:
    client = generated("client_pb2")
    assert_refused(EXHAUSTED, "larger than max", lambda: call("GetJob", client.JobRequest(job="x" * 17 * MIB)))
    assert_refused("NOT_FOUND", "no job has", lambda: call("GetJob", client.JobRequest(job="x" * 15 * MIB)))
    assert_refused("NOT_FOUND", "no node", lambda: call("DrainNode", client.DrainNodeRequest(node="x" * MIB)))
    assert_refused(INVALID, "request_id", lambda: call("SubmitJob", client.SubmitJobRequest(request_id="x" * 256)))
    request = client.SubmitJobRequest(spec={"name": "big", "output_dir": "/nowhere", "command": ["true"]})
    request.spec.ranks = request.spec.parallel.data = 2**31 - 1
    assert_refused(INVALID, "65536", lambda: call("SubmitJob", request))


def test_nodes(capped: CappedCluster, call: Calls) -> None:
    def join(**info: object) -> Callable[[], object]:
        return lambda: list(call("Connect", iter([generated("node_pb2").NodeReport(info=info)])))

    assert_refused(INVALID, "--slots 0 to 4096", join(name="a", slots=2**31 - 1))
    assert_refused(INVALID, "--name 1 to 255", join(name="a" * 256))
    assert_refused(INVALID, "labels", join(name="a", labels={"rack": "7" * MIB}))
    assert capped.muster("nodes") == []


def test_rendezvous_keys(capped: CappedCluster, call: Calls) -> None:
    node = generated("node_pb2")
    reports: queue.SimpleQueue[object] = queue.SimpleQueue()
    reports.put(node.NodeReport(info={"name": "a", "slots": 1}))
    updates = call("Connect", iter(reports.get, None))
    script = {"command": ["true"], "ranks": 1, "recovery": {"timeout_seconds": 600}}
    capped.submit(script, paced=False)
    generation = next(update.directive.jobs[0].generation for update in updates if update.directive.jobs)

    def put(key: str, size: int) -> Any:
        return call("SetKey", node.SetKeyRequest(generation=generation, key=key, value=bytes(size)))

    def get(keys: list[str]) -> Any:
        return call("GetKeys", node.GetKeysRequest(generation=generation, keys=keys))

    assert_refused(EXHAUSTED, "a rendezvous key", lambda: put("k" * 5000, 1))
    assert_refused(EXHAUSTED, "a rendezvous value", lambda: put("k", MIB + 1))
    put("k", MIB)
    assert_refused(EXHAUSTED, "the values of those keys", lambda: get(["k"] * 10_000))
    assert_refused(EXHAUSTED, "the generation's rendezvous", lambda: [put(str(key), MIB) for key in range(2000)])
    assert get(["k"]).values == [bytes(MIB)]
    reports.put(None)


def test_log_volume(capped: CappedCluster, call: Calls) -> None:
    job = capped.muster("submit", write_job(capped.folder, "job", tiny_job()))["id"]

    def append(sequence: int, texts: list[str], job_id: str = job) -> None:
        lines = [{"text": text} for text in texts]
        call("AppendLogs", generated("node_pb2").AppendLogsRequest(job_id=job_id, sequence=sequence, lines=lines))

    assert_refused(INVALID, "at most 10000", lambda: append(0, [""] * 10_001))
    assert_refused(INVALID, "job_id", lambda: append(0, [""], "j" * MIB))
    for batch in range(25):
        append(batch, [f"{batch:<65536}"] * 64)
    oldest = call("ReadLogs", generated("client_pb2").ReadLogsRequest(job=job)).lines[0]
    assert int(oldest.text) == 9
    assert sum(file.stat().st_size for file in capped.state_dir.glob("logs.db*")) < 96 * MIB


def test_http_requests(capped: CappedCluster) -> None:
    web = Web(capped)
    assert web.request("/api/v1/jobs/" + "x" * 9000).status == 414
    assert web.request("/healthz", {"X-Long": "x" * 9000}).status == 400
    assert web.request("/healthz", {f"X-{number}": "x" for number in range(200)}).status == 400
    # The answer does not wait for the body, and the body is never taken for another request.
    connection = http.client.HTTPConnection(web.url.removeprefix("http://").rstrip("/"), timeout=DEADLINE_SECONDS)
    connection.request("POST", "/api/v1/jobs", headers={"Content-Length": str(1 << 40)})
    answer = connection.getresponse()
    assert (answer.status, answer.will_close) == (405, True)
    connection.close()


def test_no_name_becomes_a_path(capped: CappedCluster, call: Calls) -> None:
    before = set(capped.folder.rglob("*"))
    node, name = generated("node_pb2"), "../outside"
    list(call("Connect", iter([node.NodeReport(info={"name": name})])))
    call("AppendLogs", node.AppendLogsRequest(node=name, job_id=name, lines=[{"text": "a line"}]))
    assert_refused(
        INVALID, "cannot name", lambda: call("CreateToken", generated("client_pb2").CreateTokenRequest(name=name))
    )
    web = Web(capped)
    for target in ("/assets/../admin.token", "/assets/..%2Fadmin.token", "/api/v1/jobs/..%2Fadmin.token/logs"):
        assert web.request(target).status == 404
    assert set(capped.folder.rglob("*")) == before


def test_a_token_that_calls_too_often_holds_up_neither_another_nor_its_own_workers(tmp_path: Path) -> None:
    cluster = CappedCluster(tmp_path)
    cluster.rate_limit = 2
    with cluster, cluster.channel() as channel:
        cluster.add_token("busy", "admin")
        cluster.add_token("calm", "viewer")
        call, request = Calls(cluster, channel, "busy"), generated("client_pb2").ListJobsRequest()
        words = "the token 'busy' makes more than 2 calls a second"
        assert_refused(EXHAUSTED, words, lambda: [call("ListJobs", request) for _ in range(10_000)])
        web, as_busy = Web(cluster), {"Authorization": f"Bearer {cluster.token('busy')}"}
        answers = (web.request("/api/v1/jobs", as_busy) for _ in range(1000))
        refusal = next(answer for answer in answers if answer.status != 200)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert cluster.get("/api/v1/jobs", cluster.token("calm"))[0] == 200

        node = generated("node_pb2")
        reports: queue.SimpleQueue[object] = queue.SimpleQueue()
        for sequence in range(1, 1001):
            reports.put(node.NodeReport(info={"name": "a"}, sequence=sequence, rows=[{"sequence": sequence}]))
        assert any(update.acknowledged_row == 1000 for update in call("Connect", iter(reports.get, None)))
        reports.put(None)
        for sequence in range(50):
            call("AppendLogs", node.AppendLogsRequest(sequence=sequence))
