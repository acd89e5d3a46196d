"""Who may call what. The calls are listed from the contract and the OpenAPI file, so that none can be missed."""

import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import yaml

from .cli import BIN, ROOT, Job, Muster
from .cluster import COORDINATOR, private_environment
from .guarded import GuardedCluster, bearer, generated, grpc
from .processes import DEADLINE_SECONDS
from .specs import tiny_job, write_job

# Each token is named after its role. `link` is the one in an admin's dashboard link.
READERS = {"link", "viewer", "user", "admin"}
KNOWN = READERS | {"worker"}
STRANGERS = {"none", "wrong", "revoked", "revoked link", "peer"}
ALLOWED = {
    name: callers
    for callers, names in (
        (READERS, "GetJob GetJobSpec ListJobs ListMetrics ListEvents ListCheckpoints ReadLogs ListNodes WatchJob"),
        (READERS, "GetDashboardLink"),
        ({"user", "admin"}, "SubmitJob SubmitJobs"),
        ({"user", "admin"}, "CancelJob PauseJob ResumeJob ContinueJob ResizeJob DeleteJob ProfileJob"),
        ({"admin"}, "DrainNode CordonNode Backup CreateToken ListTokens RevokeToken"),
        ({"worker", "admin"}, "Connect SetKey GetKeys FindSources AppendLogs ReadMetrics GetJobFiles"),
    )
    for name in names.split()
}
PUBLIC_ROUTES = {"/", "/assets/{file}", "/openapi.yaml", "/healthz"}


def link_of(cluster: GuardedCluster, token: str) -> str:
    with cluster.channel() as channel:
        stub = generated("client_pb2_grpc").ClientServiceStub(channel)
        request = generated("client_pb2").GetDashboardLinkRequest()
        url = stub.GetDashboardLink(request, metadata=bearer(token), timeout=DEADLINE_SECONDS).url
    page, _, secret = str(url).partition("#token=")
    assert page == cluster.http_url() + "/"
    return secret


def methods_of(file: str, service: str) -> list[Any]:
    return list(generated(file).DESCRIPTOR.services_by_name[service].methods)


def verdict(channel: Any, method: Any, token: str) -> str:
    """Sends an empty request, which changes nothing, and tells whether it got past the guard."""
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    try:
        list(call(iter([b""]), metadata=bearer(token), timeout=DEADLINE_SECONDS))
    except grpc.RpcError as error:
        code = str(error.code().name)
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return code
    return "admitted"


@pytest.fixture(scope="module")
def lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[GuardedCluster]:
    """Over TLS, with a worker, and a job named `waiting` that is too large for it."""
    with GuardedCluster(tmp_path_factory.mktemp("lab"), tls=True) as cluster:
        for role in ("viewer", "user", "worker"):
            cluster.add_token(role, role)
        cluster.start_workers_as("worker", "a")
        cluster.submit(tiny_job(parallel={"data": 2}), "waiting", paced=False)
        yield cluster


@pytest.fixture(scope="module")
def tokens(lab: GuardedCluster) -> dict[str, str]:
    lab.add_token("revoked", "admin")
    found = {name: lab.token(name) for name in ("viewer", "user", "worker", "admin", "revoked", "peer")}
    found |= {"link": link_of(lab, found["admin"]), "revoked link": link_of(lab, found["revoked"])}
    lab.muster("token", "revoke", "revoked")
    return found | {"none": "", "wrong": "0" * 64}


@pytest.fixture
def guarded(tmp_path: Path) -> Iterator[GuardedCluster]:
    with GuardedCluster(tmp_path) as cluster:
        yield cluster


def test_every_rpc_of_the_coordinator_with_every_token(lab: GuardedCluster, tokens: dict[str, str]) -> None:
    methods = methods_of("client_pb2", "ClientService") + methods_of("node_pb2", "NodeService")
    assert sorted(method.name for method in methods) == sorted(ALLOWED)
    assert tokens.keys() == KNOWN | STRANGERS
    with lab.channel() as channel:
        for method in methods:
            expected = dict.fromkeys(STRANGERS, "UNAUTHENTICATED") | dict.fromkeys(KNOWN, "PERMISSION_DENIED")
            expected |= dict.fromkeys(ALLOWED[method.name], "admitted")
            assert {who: verdict(channel, method, token) for who, token in tokens.items()} == expected, method.name


def test_every_rpc_between_workers_takes_the_peer_token_alone(lab: GuardedCluster, tokens: dict[str, str]) -> None:
    expected = dict.fromkeys(tokens, "UNAUTHENTICATED") | {"peer": "admitted"}
    with lab.channel(lab.node("a")["address"]) as channel:
        for method in methods_of("worker_pb2", "PeerService"):
            assert {who: verdict(channel, method, token) for who, token in tokens.items()} == expected, method.name


def test_every_http_route_with_every_token(lab: GuardedCluster, tokens: dict[str, str]) -> None:
    routes = yaml.safe_load((ROOT / "coordinator/http/openapi.yaml").read_text())["paths"]
    assert routes.keys() > PUBLIC_ROUTES
    guarded = dict.fromkeys(STRANGERS, 401) | dict.fromkeys(READERS, 200) | {"worker": 403}
    for route in routes:
        path = route.format(job="waiting", file="index.html")
        expected = dict.fromkeys(tokens, 200) if route in PUBLIC_ROUTES else guarded
        assert {who: lab.get(path, token)[0] for who, token in tokens.items()} == expected, route


def test_no_secret_is_in_a_log_a_status_or_a_backup(lab: GuardedCluster, tokens: dict[str, str]) -> None:
    lab.muster("backup", "--to", lab.folder / "backup.db")
    files = [lab.folder / "backup.db", *lab.folder.glob("*.log"), *lab.state_dir.glob("*.db*")]
    commands = ("token list", "nodes", "jobs", "status waiting", "events waiting")
    seen = b"".join([*map(Path.read_bytes, files), *(str(lab.muster(*words.split())).encode() for words in commands)])
    assert b"revoked the token 'revoked'" in seen
    for who in tokens.keys() - {"none", "wrong"}:
        assert tokens[who].encode() not in seen, who


def test_a_link_is_stable_and_gives_no_more_than_itself(lab: GuardedCluster, tokens: dict[str, str]) -> None:
    assert link_of(lab, tokens["admin"]) == link_of(lab, tokens["link"]) == tokens["link"] != tokens["admin"]


def test_a_tls_mismatch_names_its_fix(lab: GuardedCluster, tmp_path: Path) -> None:
    lab.muster("tls", "init", tmp_path / "other")
    assert lab.muster("nodes", "--tls-dir", lab.folder / "tls/client")
    assert "another authority" in lab.muster.run("nodes", "--tls-dir", tmp_path / "other/client", status=1).stderr
    assert "--tls-dir" in Muster(lab.env | {"MUSTER_TLS_DIR": ""}).run("nodes", status=1).stderr


def test_only_its_owner_or_an_admin_changes_a_job(guarded: GuardedCluster) -> None:
    alice, bob = guarded.add_token("alice", "user"), guarded.add_token("bob", "user")
    job = Job(alice, alice("submit", write_job(guarded.folder, "hers", tiny_job()))["id"])
    assert bob("status", job.id)["owner"] == "alice"
    messages = generated("client_pb2")
    with guarded.channel() as channel:
        stub = generated("client_pb2_grpc").ClientServiceStub(channel)
        for method in methods_of("client_pb2", "ClientService"):
            if ALLOWED[method.name] != {"user", "admin"} or method.name.startswith("SubmitJob"):
                continue
            request = getattr(messages, method.input_type.name)(job=job.id)
            with pytest.raises(grpc.RpcError) as refusal:
                getattr(stub, method.name)(request, metadata=bearer(guarded.token("bob")), timeout=DEADLINE_SECONDS)
            assert refusal.value.code().name == "PERMISSION_DENIED", method.name
    assert job("pause")["state"] == "PAUSED"
    assert guarded.muster("cancel", job.id)["state"] == "CANCELLED"


def test_a_lost_or_revoked_admin_token_comes_back_with_a_new_file(guarded: GuardedCluster) -> None:
    def restart() -> None:
        guarded.kill(COORDINATOR)
        guarded.start_coordinator()

    viewer = guarded.add_token("viewer", "viewer")
    lost = guarded.token("admin")
    guarded.token_file("admin").unlink()
    restart()
    assert guarded.get("/api/v1/jobs", lost)[0] == 401
    guarded.muster("token", "revoke", "admin")
    restart()
    guarded.muster.run("jobs", status=1)
    guarded.token_file("admin").unlink()
    restart()
    listed = [(token["name"], token["revoke_time"] > 0) for token in guarded.muster("token", "list")]
    assert listed == [("admin", True), ("viewer", False), ("admin", True), ("admin", False)]
    assert viewer("jobs") == []


def test_token_create_tells_the_secret_once_and_overwrites_nothing(guarded: GuardedCluster) -> None:
    def create(name: str, *more: object, status: int = 0) -> subprocess.CompletedProcess[str]:
        return guarded.muster.run("token", "create", name, "--role", "viewer", *more, status=status)

    assert guarded.get("/api/v1/jobs", create("printed").stdout.removesuffix("\n"))[0] == 200
    file = guarded.token_file("kept")
    told = create("kept", "--to", file, "--json").stdout
    secret = guarded.token("kept")
    assert secret not in told
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "exists" in create("second", "--to", file, status=2).stderr
    assert guarded.token("kept") == secret
    assert "already" in create("kept", "--to", guarded.token_file("again"), status=1).stderr
    assert not guarded.token_file("again").exists()
    assert "cannot name a token" in create("a'; DROP TABLE tokens", status=2).stderr
    assert [token["name"] for token in guarded.muster("token", "list")] == ["admin", "printed", "kept"]


def test_one_command_makes_the_folders_of_a_list_of_hosts(muster: Muster, tmp_path: Path) -> None:
    (tmp_path / "hostfile").write_text("10.0.0.1 slots=8\ngpu-02 slots=8\n")
    made = muster("tls", "init", tmp_path / "tls", "gpu-02,10.0.0.2", "--hostfile", tmp_path / "hostfile")
    assert [host["names"] for host in made["hosts"]] == [["gpu-02", "10.0.0.2"], ["10.0.0.1"]]
    added = muster("tls", "issue", tmp_path / "tls", "gpu-03,10.0.0.3")
    for host in made["hosts"] + added["hosts"]:
        assert {file.name for file in Path(host["folder"]).iterdir()} == {"ca.crt", "tls.crt", "tls.key"}
    assert [file.name for file in Path(made["client"]).iterdir()] == ["ca.crt"]
    assert "exists already" in muster.run("tls", "init", tmp_path / "tls", status=1).stderr


@pytest.mark.parametrize(("listen", "http"), [("0.0.0.0:0", "off"), ("127.0.0.1:0", "0.0.0.0:0")])
def test_listening_beyond_loopback_needs_tls_or_the_flag(tmp_path: Path, listen: str, http: str) -> None:
    command = [str(BIN / "muster-coordinator"), "--listen", listen, "--http", http]
    env = private_environment(tmp_path)
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=DEADLINE_SECONDS, check=False)
    assert done.returncode == 2
    assert "--insecure" in done.stderr
