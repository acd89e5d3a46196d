"""Training from and to a real S3 server, and the files that an output_dir holds for other tools."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # type: ignore[import-untyped]

from .cli import BIN, ROOT, Job, Muster, metrics_file, nodes, pids
from .cluster import Cluster, private_environment
from .network import HUB, Network, why_no_namespaces
from .processes import DEADLINE_SECONDS, send_signal, wait_for
from .s3 import LOOPBACK, Relay, S3Server
from .scripts import logged, submit_file
from .specs import STEPS, Json, seeded_text, tiny_job, write_job
from .token_files import write_megatron
from .undisturbed import Outcome, Undisturbed


@pytest.fixture(scope="module")
def s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3Server]:
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    folder = tmp_path_factory.mktemp("s3")
    with S3Server(folder) as server:
        server.put("text/train.txt", seeded_text(1).encode())
        yield server
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def no_inherited_aws(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def relay(s3: S3Server, monkeypatch: pytest.MonkeyPatch) -> Iterator[Relay]:
    """Name it before `cluster`, which then inherits its variables."""
    with Relay(s3, socket.create_server((LOOPBACK, 0))) as relay:
        for name, value in relay.environment().items():
            monkeypatch.setenv(name, value)
        yield relay


def start_apart(cluster: Cluster, *names: str) -> None:
    """Workers that share no cache."""
    for name in names:
        own = {"MUSTER_CACHE_DIR": str(cluster.folder / f"cache-{name}")}
        if "MUSTER_TLS_DIR" in cluster.env:
            own["MUSTER_TLS_DIR"] = str(cluster.folder / "tls" / "hosts" / name)
        before = {variable: cluster.env[variable] for variable in own}
        cluster.env.update(own)
        cluster.start_workers(name)
        cluster.env.update(before)


def remote_outcome(s3: S3Server, status: Json) -> Outcome:
    key = status["output_dir"].removeprefix(s3.url(""))
    rows = [json.loads(line) for line in s3.get(f"{key}/metrics.jsonl").splitlines()]
    return Outcome(status["weights_digest"], rows, Path(key))


def fetch(folder: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    env = private_environment(folder) | variables
    command = [str(BIN / "muster-worker"), "fetch", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False)


def test_fetch_pages_reads_ranges_and_says_what_is_wrong(s3: S3Server, relay: Relay, tmp_path: Path) -> None:
    large = random.Random(1).randbytes(17 << 20)
    url = s3.put("odd name/a+b &输出.txt", large)
    assert Path(fetch(tmp_path, url).stdout.strip()).read_bytes() == large
    assert fetch(tmp_path, url).returncode == 0
    assert relay.count("range: bytes=") == 3

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: s3.put(f"many/{number:04}", b""), range(1001)))
    assert fetch(tmp_path, s3.url("many/*1000")).returncode == 0
    assert relay.count("continuation-token") == 1

    missing = fetch(tmp_path, s3.url("absent"))
    assert (missing.returncode, missing.stderr) == (2, "there is nothing at s3://lab/absent\n")
    refused = fetch(tmp_path, url, AWS_SECRET_ACCESS_KEY="not-the-secret")
    assert refused.returncode == 1
    assert "AWS keys" in refused.stderr
    assert "not-the-secret" not in refused.stderr
    assert "bucket does not exist" in fetch(tmp_path, "s3://absent/a").stderr
    assert "MUSTER_S3_ADDRESSING" in fetch(tmp_path, url, MUSTER_S3_ADDRESSING="dns").stderr


def test_shards_go_up_in_parts_and_each_rank_fetches_its_own(s3: S3Server, relay: Relay, cluster: Cluster) -> None:
    start_apart(cluster, "a", "b")
    assert relay.requests == []
    model = {"hidden": 256, "ffn": 2048}
    spec = tiny_job(output_dir=s3.url("parts"), model=model, train={"steps": 3}, parallel={"pipeline": 2})
    digest = cluster.finish(cluster.submit(spec, paced=False))["weights_digest"]
    assert relay.count(r"^PUT \S*partNumber=2") == 2
    assert s3.unfinished_uploads() == []
    names = [key.rpartition("/")[2] for key in s3.keys("parts/checkpoints/")]
    assert names == ["COMMITTED", "manifest.json", "rank-00000.safetensors", "rank-00001.safetensors"]

    # The same job again reads every byte back, and checks it.
    assert cluster.finish(cluster.submit(spec, paced=False))["weights_digest"] == digest
    for rank in (0, 1):
        assert relay.count(rf"^GET \S*rank-0000{rank}.safetensors.*bytes={8 << 20}-") == 1
    wait_for("the mirrors to go", lambda: not list(cluster.folder.glob("cache-*/data/s3/restore-*")))


def test_a_scripts_state_goes_to_a_bucket_and_comes_back(s3: S3Server, relay: Relay, cluster: Cluster) -> None:
    start_apart(cluster, "a", "b")
    script, settings = ROOT / "examples/fsdp_train.py", {"ranks": 2, "output_dir": s3.url("script")}
    digests = []
    for _ in range(2):
        job = submit_file(cluster, script, "--steps", "5", **settings)
        job.until_state("COMPLETED")
        digests += logged(job, r"weights \w+", 2)
    assert logged(job, r"going on from the checkpoint of step (\d+)") == ["5"]
    assert len(set(digests)) == 1
    names = [key.rpartition("/")[2] for key in s3.keys("script/checkpoints/")]
    assert names == [".metadata", "COMMITTED", "__0_0.distcp", "__1_0.distcp", "manifest.json"]


def test_a_second_coordinator_gets_a_prefix_only_once_its_holder_is_dead(
    s3: S3Server, relay: Relay, cluster: Cluster
) -> None:
    spec = tiny_job(output_dir=s3.url("rivals"), checkpoint={"every": 10}, recovery={"timeout_seconds": 2})
    cluster.start_workers("a")
    first = cluster.submit(spec)
    saved = first.until_checkpoint()["last_checkpoint_step"]
    with Cluster(cluster.folder / "other") as other:
        other.start_workers("b")
        refused = Job(other.muster, other.muster("submit", cluster.folder / "job.json")["id"])
        assert first.id in refused.until_state("FAILED")["reason"]
        cluster.kill("a")
        refused("resume")
        other.finish(refused)
        assert refused("metrics")[0]["step"] >= saved
    assert s3.keys("rivals/claims/") == [f"rivals/claims/{refused.id}.json"]


def test_run_continues_in_s3_and_passes_over_a_damaged_checkpoint(
    s3: S3Server, relay: Relay, muster: Muster, tmp_path: Path
) -> None:
    spec = tiny_job(output_dir=s3.url("damage"), train={"steps": 4}, checkpoint={"every": 2})
    file = write_job(tmp_path, "job", spec)
    digest = muster("run", file)["weights_digest"]
    shard = s3.keys("damage/checkpoints/")[-1]
    s3.put(shard, s3.get(shard)[:-8] + b"damaged!")
    again = muster.run("run", file, "--json")
    assert f"{s3.url(shard)} is damaged" in again.stderr
    assert json.loads(again.stdout)["weights_digest"] == digest


def test_an_outage_delays_checkpoints_and_harms_none(
    s3: S3Server, relay: Relay, cluster: Cluster, undisturbed: Undisturbed
) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(output_dir=s3.url("outage"), checkpoint={"every": 5, "keep": 1}))
    job.until_checkpoint()
    relay.switch("down")
    stuck = job.until("the outage to show", lambda status: "s3://lab/outage" in str(status["warnings"]))
    assert job.until_step(stuck["step"] + 6)["incidents"] == []
    relay.switch("up")
    job.until_checkpoint(after=stuck["step"])

    # With its only node gone, the job needs a checkpoint that it cannot reach yet.
    cluster.kill("a")
    relay.switch("down")
    cluster.start_workers("a")
    job.until_reason("node a cannot use output_dir")
    relay.switch("up")
    status = cluster.finish(job)
    assert [incident["restored_from"] for incident in status["incidents"]] == ["checkpoint"]
    assert not any("damaged" in event for event in job.events())
    remote_outcome(s3, status).assert_same(undisturbed(tiny_job()))
    assert len([key for key in s3.keys("outage/checkpoints/") if key.endswith("COMMITTED")]) == 1


def test_storage_that_never_answers_holds_up_no_heartbeat_or_exit(s3: S3Server, relay: Relay, cluster: Cluster) -> None:
    job = cluster.submit(tiny_job(data={"train": [s3.url("text")]}), paced=False)
    relay.switch("mute")
    asked = len(relay.requests)
    cluster.start_workers("a")
    wait_for("staging to begin", lambda: len(relay.requests) > asked)
    job("cancel")
    send_signal(cluster.pid("a"), signal.SIGTERM)
    assert cluster.exit_status("a") == 0


def write_tokenizer(folder: Path) -> Path:
    folder.mkdir()
    vocabulary = {piece: number for number, piece in enumerate([*"etaoinshrdlu \n", "ta", "</s>"])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": ["t a"]}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder


def test_inputs_exports_and_forks_match_local_ones(s3: S3Server, relay: Relay, cluster: Cluster) -> None:
    folder = cluster.folder
    cluster.start_workers("a")

    def train(name: str, spec: Json, steps: int = 4) -> Json:
        return cluster.finish(cluster.submit(spec | {"train": spec["train"] | {"steps": steps}}, name, paced=False))

    tokenizer = write_tokenizer(folder / "tokenizer")
    base = train("base", tiny_job(data={"tokenizer": str(tokenizer)}))
    cluster.muster("export", base["output_dir"], "--to", folder / "base")
    local = train("local", tiny_job(model={"from": "base"}, data={"tokenizer": str(tokenizer)}))
    remote_spec = tiny_job(
        output_dir=s3.url("tuned"),
        model={"from": s3.put_folder("models/base", folder / "base")},
        data={"train": [s3.url("text/*.txt")], "tokenizer": s3.put_folder("tokenizer", tokenizer)},
    )
    remote = train("remote", remote_spec | {"profile": {"first_step": 2, "steps": 2}})
    assert remote["profile"]["path"] == s3.url("tuned/profiles/steps-2-3.json")
    assert json.loads(s3.get("tuned/profiles/steps-2-3.json"))["traceEvents"]
    remote_outcome(s3, remote).assert_same(Outcome.of(local))

    for name, status in (("from-local", local), ("from-s3", remote)):
        cluster.muster("export", status["output_dir"], "--to", folder / name)
    for file in ("model.safetensors", "tokenizer.json"):
        assert (folder / "from-s3" / file).read_bytes() == (folder / "from-local" / file).read_bytes()

    scores = [
        cluster.muster("eval", status["output_dir"], "--data", data)
        for status, data in ((local, folder / "train.txt"), (remote, s3.url("text")))
    ]
    assert scores[0]["loss"] == scores[1]["loss"]

    parents = [cluster.muster("checkpoints", status["id"])[-1]["path"] for status in (local, remote)]
    forks = [
        train(f"fork-{number}", remote_spec | {"output_dir": s3.url(f"fork-{number}"), "fork_from": parent}, steps=6)
        for number, parent in enumerate(parents)
    ]
    assert forks[0]["weights_digest"] == forks[1]["weights_digest"] != remote["weights_digest"]

    bad = write_job(folder, "bad", tiny_job(data={"train": [s3.url("absent.txt")]}))
    assert "s3://lab/absent.txt" in cluster.muster.run("check", bad, status=2).stderr


def test_a_spare_trains_on_the_objects_that_the_run_began_with(s3: S3Server, relay: Relay, cluster: Cluster) -> None:
    tokens = write_megatron(cluster.folder / "tokens")
    for file in (tokens, tokens.with_suffix(".idx")):
        s3.put(f"growing/{file.name}", file.read_bytes())
    start_apart(cluster, "a")
    expected = cluster.finish(cluster.submit(tiny_job(data={"train": [str(tokens)]}), "local", paced=False))
    job = cluster.submit(tiny_job(output_dir=s3.url("pinned"), data={"train": [s3.url("growing")]}))
    job.until_step(3)
    s3.put("growing/added.txt", seeded_text(3).encode())
    start_apart(cluster, "b")
    cluster.kill("a")
    job.until("the spare", lambda status: "s3://lab/growing/added.txt" in str(status["warnings"]))

    # The copy that the engine reads is replaced by another job's staging, and keeps a name.
    engine = pids(job.until_state("RUNNING"))[0]
    (copy,) = cluster.folder.glob("cache-b/data/s3/*/lab/growing/tokens.bin")
    inode = copy.stat().st_ino
    s3.put("growing/tokens.bin", tokens.read_bytes()[::-1])
    assert fetch(cluster.folder, s3.url("growing"), MUSTER_CACHE_DIR=str(cluster.folder / "cache-b")).returncode == 0
    assert copy.stat().st_ino != inode
    assert [kept.stat().st_ino for kept in cluster.folder.glob("cache-b/data/s3/*/.held/*")] == [inode]
    assert pids(job.status()) == [engine]
    assert cluster.finish(job)["weights_digest"] == expected["weights_digest"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run jobs as other accounts")
def test_an_account_trains_from_and_continues_in_s3(s3: S3Server, relay: Relay, cluster: Cluster) -> None:
    """The cache is in the test's folder, which is closed to that account."""
    token = cluster.folder / "carol.token"
    cluster.muster("token", "create", "carol", "--account", "nobody", "--to", token)
    carol = Muster(cluster.env | {"MUSTER_TOKEN_FILE": str(token)})
    cluster.start_workers("a")
    for steps in (2, 4):
        spec = tiny_job(output_dir=s3.url("carols"), data={"train": [s3.url("text/*.txt")]}, train={"steps": steps})
        job = carol("submit", write_job(cluster.folder, "job", spec))["id"]
        assert carol("wait", job)["last_checkpoint_step"] == steps
    assert "holds step 2, restored from: checkpoint" in carol.run("logs", job).stdout


def test_tensorboard_reads_each_step_once_after_a_rollback(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(data={"eval": ["eval.txt"]}, eval={"every": 50}))
    events = Path(job.until_step(5)["output_dir"]) / "tensorboard"
    following = EventAccumulator(str(events))
    wait_for("the first events", lambda: events.exists() and "loss" in following.Reload().Tags()["scalars"])
    cluster.kill("a")
    cluster.start_workers("a")
    status = cluster.finish(job)
    assert status["incidents"][0]["steps_lost"] > 0

    rows = metrics_file(status["output_dir"])
    for reader in (following.Reload(), EventAccumulator(str(events)).Reload()):
        assert [event.step for event in reader.Scalars("loss")] == list(range(1, STEPS + 1))
        for tag in ("loss", "eval_loss", "loss_scale", "grad_norm", "lr", "tokens_per_second"):
            expected = {row["step"]: row[tag] for row in rows if tag in row}
            assert {event.step: event.value for event in reader.Scalars(tag)} == pytest.approx(expected, rel=1e-6)


def listen_on(network: Network, host: str) -> socket.socket:
    """A socket stays in the namespace that it was made in, and only the thread that makes it goes there."""

    def listen() -> socket.socket:
        with (Path("/run/netns") / network.launcher(host)[-1]).open() as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
        return socket.create_server((network.address(host), 0))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(listen).result()


def test_three_hosts_over_tls_share_only_s3_and_lose_one(
    s3: S3Server, tmp_path: Path, undisturbed: Undisturbed
) -> None:
    if reason := why_no_namespaces():
        pytest.skip(reason)
    hosts = ("a", "b", "c")
    spec = tiny_job(parallel={"pipeline": 2}, checkpoint={"every": 25}, recovery={"timeout_seconds": 5})
    with Network() as network, Relay(s3, listen_on(network, HUB)) as relay:
        cluster = Cluster(tmp_path, network)
        cluster.muster("tls", "init", tmp_path / "tls", *(f"{host},{network.address(host)}" for host in (HUB, *hosts)))
        cluster.env.update(relay.environment(), MUSTER_TLS_DIR=str(tmp_path / "tls" / "hosts" / HUB))
        with cluster:
            start_apart(cluster, *hosts)
            remote = {"output_dir": s3.url("hosts"), "data": spec["data"] | {"train": [s3.url("text/train.txt")]}}
            job = cluster.submit(spec | remote)
            (tmp_path / "train.txt").unlink()
            lost = nodes(job.until_checkpoint())[0]
            network.unplug(lost)
            cluster.kill(lost)
            assert lost not in nodes(job.until_recovered())
            status = cluster.finish(job)
    assert status["incidents"][0]["node"] == lost
    assert not (tmp_path / "runs").exists()
    remote_outcome(s3, status).assert_same(undisturbed(spec))
