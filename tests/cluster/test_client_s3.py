"""s3:// in the commands that need no cluster."""

from pathlib import Path

import pytest

from . import test_s3
from .cli import Muster
from .cluster import private_environment
from .s3 import Relay, S3Server
from .specs import seeded_text, tiny_job, write_job

no_inherited_aws, relay, s3 = test_s3.no_inherited_aws, test_s3.relay, test_s3.s3


@pytest.fixture
def muster(relay: Relay, tmp_path: Path) -> Muster:
    return Muster(private_environment(tmp_path) | relay.environment())


def test_check_keeps_urls_and_names_them_in_faults(s3: S3Server, muster: Muster, tmp_path: Path) -> None:
    hosts = s3.put("launch/hosts", b"a slots=1\nb slots=1\n")
    spec = tiny_job(data={"train": [s3.url("text/*.txt")]}, parallel={"data": 2}, resources={"hostfile": hosts})
    file = write_job(tmp_path, "job", spec)
    resolved = muster("check", file)
    assert resolved["data"]["train"] == [s3.url("text/*.txt")]
    assert [pin["host"] for pin in resolved["resources"]["pins"]] == ["a", "b"]
    for key, url in (("data.eval", s3.url("absent.txt")), ("resources.hostfile", s3.put("launch/bad", b"a slots=x"))):
        [fault] = muster.run("check", file, "--set", f"{key}={url}", status=2).stderr.splitlines()
        assert key in fault
        assert url in fault


def test_a_local_checkpoint_exports_with_its_remote_tokenizer(s3: S3Server, muster: Muster, tmp_path: Path) -> None:
    tokenizer = test_s3.write_tokenizer(tmp_path / "tokenizer")
    spec = tiny_job(train={"steps": 1}, data={"tokenizer": s3.put_folder("tokenizer", tokenizer)})
    trained = muster("run", write_job(tmp_path, "job", spec))
    muster("export", trained["output_dir"], "--to", tmp_path / "exported")
    assert (tmp_path / "exported/tokenizer.json").read_bytes() == (tokenizer / "tokenizer.json").read_bytes()


def test_run_and_the_tools_give_what_they_give_locally(s3: S3Server, muster: Muster, tmp_path: Path) -> None:
    text, output_dir = s3.url("text/train.txt"), s3.url("run")
    local = write_job(tmp_path, "local", tiny_job(train={"steps": 3}))
    remote = write_job(tmp_path, "remote", tiny_job(train={"steps": 3}, data={"train": [text]}, output_dir=output_dir))
    trained = muster("run", local)
    assert muster("run", remote)["weights_digest"] == trained["weights_digest"]
    assert list((tmp_path / "cache/runs").glob("*/coordinator.log"))
    assert "seed was 7" in muster.run("check", remote, "--set", "seed=8", status=2).stderr

    held_out = s3.put("held-out.txt", seeded_text(2, words=130).encode())
    score = muster("eval", trained["output_dir"], "--data", tmp_path / "eval.txt")
    assert muster("eval", output_dir, "--data", held_out) == score
    prompt = ("--prompt", "a", "--max-tokens", 4)
    assert muster("generate", output_dir, *prompt) == muster("generate", trained["output_dir"], *prompt)
    assert muster("data", "prepare", remote)["corpora"][0]["files"] == [text]
    assert muster("data", "show", remote, "--step", 1)["samples"][0]["file"] == text
    assert muster("verify", remote, "--steps", 1)["matches"]
