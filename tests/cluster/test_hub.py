"""hf:// models and data sets, from a mock of the Hub."""

import json
import os
import pwd
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers

from .cli import Job, Muster, nodes
from .cluster import Cluster, private_environment
from .hub import download
from .mock_hub import MockHub
from .processes import DEADLINE_SECONDS, wait_for
from .specs import Json, merged, seeded_text, tiny_job, write_job

SHARDS = ["model-1.safetensors", "model-2.safetensors"]
NEEDED = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json", *SHARDS]
TRAIN = ["data/train-0.txt", "data/train-1.txt"]
TEXTS = {name: seeded_text(seed).encode() for seed, name in enumerate([*TRAIN, "data/test-0.txt", "README.md"])}


def tiny_model(seed: int = 0) -> dict[str, bytes]:
    """A Llama in two shards, beside files that Muster has no use for."""
    layer, generator = "model.layers.0", np.random.default_rng(seed)
    shapes = {"model.embed_tokens": (257, 16), "lm_head": (257, 16), "model.norm": (16,)}
    shapes |= {f"{layer}.self_attn.{name}_proj": (16, 16) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (16, 16) for name in ("gate", "up", "down")}
    shapes |= {f"{layer}.{name}_layernorm": (16,) for name in ("input", "post_attention")}
    tensors = {f"{name}.weight": generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    places = {name: SHARDS[index % 2] for index, name in enumerate(tensors)}
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<end>"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return {
        "config.json": json.dumps({"model_type": "llama", "vocab_size": 257} | sizes).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"eos_token": "<end>"}',
        "model.safetensors.index.json": json.dumps({"weight_map": places}).encode(),
        **{file: safetensors.numpy.save({n: t for n, t in tensors.items() if places[n] == file}) for file in SHARDS},
        **dict.fromkeys(("pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "vocab.json"), b"unused"),
    }


def hub_job(**changes: Json) -> Json:
    job = tiny_job(train={"steps": 4})
    job["model"] = {"from": "hf://lab/tiny"}
    job["data"] = {"train": ["hf://datasets/lab/texts/data/train-*.txt"], "seq_len": 32}
    return merged(job, changes)


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    """Ask for it before any fixture that copies the environment."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        monkeypatch.delenv(name)
    with MockHub() as server:
        variables = {"HF_ENDPOINT": server.endpoint, "HF_HOME": tmp_path / "hf", "HF_HUB_DOWNLOAD_TIMEOUT": 300}
        for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        server.push("lab/tiny", tiny_model())
        server.push("datasets/lab/texts", TEXTS)
        yield server


def log_in(folder: Path, token: str) -> None:
    (folder / "hf").mkdir(exist_ok=True)
    (folder / "hf/token").write_text(token)


def test_run_downloads_once_what_it_needs_and_trains_as_from_files(
    hub: MockHub, muster: Muster, tmp_path: Path
) -> None:
    hub.repositories["lab/tiny"].tokens = {"mine"}
    log_in(tmp_path, "mine")
    file = write_job(tmp_path, "job", hub_job())
    checked = muster("check", file)
    model, texts = (hub.repositories[name].branches["main"] for name in ("lab/tiny", "datasets/lab/texts"))
    assert checked["model"]["from"] == f"hf://lab/tiny@{model}"
    assert checked["data"]["tokenizer"] == f"hf://lab/tiny@{model}/tokenizer.json"
    assert checked["data"]["train"] == [f"hf://datasets/lab/texts@{texts}/data/train-*.txt"]
    assert not hub.downloads.keys() & SHARDS

    done = muster.run("run", file, "--json")
    assert f"MB of hf://lab/tiny@{model}" in done.stderr
    assert hub.downloads == dict.fromkeys(NEEDED + TRAIN, 1)
    assert (tmp_path / "hf/hub/models--lab--tiny/snapshots" / model / SHARDS[0]).exists()
    assert f"hf://datasets/lab/texts@{texts}/{TRAIN[1]}" in (tmp_path / "runs/job/inputs.json").read_text()

    for name, content in (tiny_model() | TEXTS).items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    local = hub_job(model={"from": "copy"}, data={"train": ["copy/data/train-*.txt"]})
    digest = muster("run", write_job(tmp_path, "local", local))["weights_digest"]
    assert digest == json.loads(done.stdout)["weights_digest"]

    # The library's cache is enough in offline mode, also where Muster's own is empty.
    offline = Muster(muster.env | {"HF_HUB_OFFLINE": "1", "MUSTER_CACHE_DIR": str(tmp_path / "other-cache")})
    requests = hub.requests
    scored = offline("eval", "hf://lab/tiny", "--data", f"hf://datasets/lab/texts/{TRAIN[0]}")
    assert scored == muster("eval", tmp_path / "copy", "--data", tmp_path / "copy" / TRAIN[0])
    assert offline("export", "hf://lab/tiny", "--to", tmp_path / "export")["parameters"] == checked["parameters"]
    assert not (tmp_path / "export/tokenizer.json").is_symlink()
    # That cache cannot tell whether it has all that a glob matches.
    assert "HF_HUB_OFFLINE is set" in offline.run("check", file, "--set", "name=new", status=2).stderr
    assert hub.requests == requests


def test_a_revision_is_resolved_to_its_commit(hub: MockHub, muster: Muster, tmp_path: Path) -> None:
    commit = hub.push("lab/tiny", {f"small/{name}": file for name, file in tiny_model(1).items()}, "refs/pr/7")
    job = hub_job(model={"from": "hf://lab/tiny@refs/pr/7/small/"}, data={"train": ["train.txt"]})
    assert muster("check", write_job(tmp_path, "job", job))["model"]["from"] == f"hf://lab/tiny@{commit}/small"


def test_each_fault_says_what_to_do(hub: MockHub, muster: Muster, tmp_path: Path) -> None:
    hub.push("lab/gated", tiny_model())
    hub.repositories["lab/gated"].tokens = {"approved"}
    hub.push("lab/pickled", {"config.json": b"{}", "pytorch_model.bin": b""})
    file = write_job(tmp_path, "job", tiny_job() | {"model": {"layers": 1, "hidden": 16, "heads": 2}})
    for change, wanted in {
        "model.from=hf://lab/absent": "hf://lab/absent does not exist or is private",
        "model.from=hf://lab/tiny@v9": "hf://lab/tiny@v9: there is no such revision",
        "model.from=hf://lab/gated": f"hf://lab/gated is gated; ask for access at {hub.endpoint}/lab/gated",
        "model.from=hf://lab/pickled": "has no weights in safetensors",
        "model.from=hf://gpt2": "must be like hf://OWNER/NAME",
        "model.from=lab/tiny": "write hf://lab/tiny",
        "model.from=https://huggingface.co/lab/tiny": "write hf://lab/tiny",
        "data.train=[lab/texts]": "write hf://datasets/lab/texts/FILE",
        "data.train=[hf://datasets/lab/texts]": "it has data/test-0.txt, data/train-0.txt, data/train-1.txt",
        "data.train=[hf://datasets/lab/texts/data/dev-*]": "has nothing that matches data/dev-*",
        "output_dir=hf://lab/tuned": "give a folder or an s3:// URL",
    }.items():
        assert wanted in muster.run("check", file, "--set", change, status=2).stderr
    assert "write hf://lab/tiny" in muster.run("generate", "lab/tiny", "--prompt", "a", status=2).stderr
    assert "hf://" not in muster.run("check", file, "--set", "data.train=[corpus/a.txt]", status=2).stderr
    muster("check", file, "--set", "data.tokenizer=hf://lab/gated", "--set", "env.HF_TOKEN=approved")
    hub.down = True
    refusal = muster.run("check", file, "--set", "model.from=hf://lab/new", status=2).stderr
    assert f"from {hub.endpoint}: it answers 503" in refusal


def test_a_download_is_no_hang_and_can_be_cancelled(hub: MockHub, cluster: Cluster, tmp_path: Path) -> None:
    def unfinished() -> list[Path]:
        return list((tmp_path / "cache").rglob("*.incomplete"))

    cluster.start_workers("a")
    hub.flowing.clear()
    job = cluster.submit(hub_job(recovery={"timeout_seconds": 2}), paced=False)
    assert hub.stalled.wait(DEADLINE_SECONDS)
    wait_for("the unfinished file", unfinished)
    time.sleep(5)
    assert job.status()["incidents"] == []
    job("cancel")
    job.until_state("CANCELLED")
    wait_for("the download to end", lambda: not unfinished())
    hub.flowing.set()
    job("resume")
    job.until_state("COMPLETED")


def test_nodes_fetch_for_themselves_and_recover_without_the_hub(hub: MockHub, cluster: Cluster, tmp_path: Path) -> None:
    def start_worker(name: str) -> None:
        cluster.env["MUSTER_CACHE_DIR"] = str(tmp_path / f"cache-{name}")
        cluster.start_workers(name)
        cluster.env["MUSTER_CACHE_DIR"] = str(tmp_path / "cache")

    start_worker("a")
    start_worker("b")
    spec = hub_job(parallel={"data": 2}, train={"steps": 40})
    job = cluster.submit(spec)
    # What the job has was settled at submit.
    hub.push("lab/tiny", tiny_model(1))
    assert sorted(nodes(job.until_snapshot())) == ["a", "b"]
    assert [hub.downloads[name] for name in SHARDS] == [2, 2]
    hub.down, requests = True, hub.requests
    cluster.kill("b")
    start_worker("b")
    job.until_recovered()
    cluster.finish(job)
    assert hub.requests == requests


def test_an_owner_gets_only_what_its_own_token_gives(hub: MockHub, cluster: Cluster, tmp_path: Path) -> None:
    def submit(name: str, job: str, spec: Json, folder: Path = tmp_path) -> Job:
        user = Muster(cluster.env | {"MUSTER_TOKEN_FILE": str(tmp_path / f"{name}.token")})
        return Job(user, user("submit", write_job(folder, job, spec))["id"])

    hub.repositories["lab/tiny"].tokens = {"of-alice", "of-the-worker", "of-the-login"}
    log_in(tmp_path, "of-the-login")
    for name in ("alice", "bob"):
        account = ("--account", "nobody") if name == "alice" and os.geteuid() == 0 else ("--role", "user")
        cluster.muster("token", "create", name, *account, "--to", tmp_path / f"{name}.token")
    cluster.env["HF_TOKEN"] = "of-the-worker"
    cluster.start_workers("a")
    del cluster.env["HF_TOKEN"]
    with tempfile.TemporaryDirectory() as shared:
        if os.geteuid() == 0:
            shutil.chown(shared, pwd.getpwnam("nobody").pw_uid)
        submit("alice", "hers", hub_job(env={"HF_TOKEN": "of-alice"}), Path(shared)).until_state("COMPLETED")
        assert "hf://datasets/lab/texts@" in Path(shared, "runs/hers/inputs.json").read_text()
    assert "of-the-worker" not in hub.tokens_seen
    cluster.submit(hub_job(), "admins", paced=False).until_state("COMPLETED")

    # The command line's login passes the check.
    assert "is gated" in submit("bob", "his", hub_job()).until_state("FAILED")["reason"]
    (copy,) = tmp_path.glob("cache/data/hf/alice+*/lab/tiny@*")
    # A mirror's path stands for its name on the Hub, and so needs a token of his own.
    assert (
        "is gated" in submit("bob", "path", tiny_job() | {"model": {"from": str(copy)}}).until_state("FAILED")["reason"]
    )
    login = tiny_job() | {"data": {"train": ["hf/token"]}}
    assert "off limits" in submit("bob", "login", login).until_state("FAILED")["reason"]
    if not cluster.node("a")["unconfined_reason"]:
        script = "import huggingface_hub; assert huggingface_hub.get_token() is None"
        submit("bob", "script", {"command": [sys.executable, "-c", script], "ranks": 1}).until_state("COMPLETED")


def test_a_published_model_answers(tmp_path: Path) -> None:
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    muster = Muster(private_environment(tmp_path))
    asked = ("--prompt", "The capital of France is", "--max-tokens", 2)
    (sample,) = muster("generate", "hf://HuggingFaceTB/SmolLM2-135M-Instruct", *asked)["samples"]
    assert "Paris" in sample["text"]
    (weights,) = tmp_path.glob("cache/data/hf/whole/*/*/model.safetensors")
    assert weights.samefile(folder / "model.safetensors")
