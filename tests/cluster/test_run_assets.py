"""A run's folder holds its tokenizer and its template, so it needs neither where they were nor where it was."""

import json
import shutil
from pathlib import Path

import pytest

from . import test_s3
from .cli import Muster, metrics_file
from .cluster import Cluster, private_environment
from .s3 import Relay, S3Server
from .specs import Json, seeded_text, tiny_job, write_job
from .test_inputs import kill_rank
from .undisturbed import Outcome

no_inherited_aws, relay, s3 = test_s3.no_inherited_aws, test_s3.relay, test_s3.s3

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ' ' + m.content + '</s>' }}{% endfor %}{{ 'a ' * add_generation_prompt }}"
)


def write_inputs(folder: Path) -> Json:
    """Returns a job's `data` section. `words` holds all that the run must copy, and some that it must not."""
    words = test_s3.write_tokenizer(folder / "words")
    (words / "format.j2").write_text(TEMPLATE)
    (words / "config.json").write_text(json.dumps({"password": "hunter2"}))
    (words / "notes.txt").write_text("hunter2")
    (words / "additional_chat_templates").mkdir()
    (words / "additional_chat_templates/rag.jinja").write_text("documents")
    turns = [(seeded_text(n, words=2).strip(), seeded_text(-n, words=1).strip()) for n in range(1, 30)]
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "train": [str(folder / "chats.jsonl")],
        "eval_fraction": 0.2,
        "tokenizer": str(words),
        "added_tokens": ["</s>"],
        "chat": {"jinja": str(words / "format.j2")},
    }


def swap_two_ids(words: Path) -> None:
    file = words / "tokenizer.json"
    file.write_text(file.read_text().replace('"e": 0', '"e": 3').replace('"o": 3', '"o": 0'))


def test_a_moved_run_needs_nothing_else(muster: Muster, tmp_path: Path) -> None:
    spec = tiny_job(data=write_inputs(tmp_path), train={"steps": 3}, optimizer={"decay": "constant"})
    file = write_job(tmp_path, "job", spec)
    whole = muster("run", file, "--set", "train.steps=6", "--set", f"output_dir={tmp_path / 'whole'}")
    first = Path(muster("run", file)["output_dir"])
    assert not any(b"hunter2" in file.read_bytes() for file in first.glob("run-assets/*.*"))
    assert (first / "run-assets/additional_chat_templates/rag.jinja").exists()
    asked = ("--chat", "--prompt", "the sea", "--max-tokens", 5)
    answer = muster("generate", first, *asked)
    original = (tmp_path / "words/tokenizer.json").read_bytes()

    moved = first.rename(tmp_path / "moved")
    swap_two_ids(tmp_path / "words")
    (tmp_path / "words/format.j2").unlink()
    assert muster("generate", moved, *asked) == answer
    assert muster("eval", moved)["loss"] == pytest.approx(metrics_file(moved)[-1]["eval_loss"], rel=1e-5)
    muster("export", moved, "--to", tmp_path / "out")
    exported = json.loads((tmp_path / "out/tokenizer.json").read_text())
    assert exported["model"] == json.loads(original)["model"]
    assert (tmp_path / "out/chat_template.jinja").read_text() == TEMPLATE
    later = muster("eval", moved, "--set", f"model.from={whole['output_dir']}")
    assert later["loss"] == pytest.approx(metrics_file(whole["output_dir"])[-1]["eval_loss"], rel=1e-5)
    assert "--data" in muster.run("eval", tmp_path / "out", status=2).stderr

    chats = (tmp_path / "chats.jsonl").read_text()
    (tmp_path / "chats.jsonl").write_text("".join(reversed(chats.splitlines(keepends=True))))
    assert "held-out rows cannot be told" in muster.run("eval", moved, status=2).stderr
    (tmp_path / "chats.jsonl").write_text(chats)

    longer = ("run", file, "--set", "train.steps=6")
    fork = muster(*longer, "--set", f"fork_from={moved}", "--set", f"output_dir={tmp_path / 'fork'}")
    assert fork["weights_digest"] == whole["weights_digest"]
    other = shutil.copytree(tmp_path / "words", tmp_path / "other")
    refusal = muster.run(*longer, "--set", f"output_dir={moved}", "--set", f"data.tokenizer={other}", status=2)
    assert "differs from what the run" in refusal.stderr
    assert muster(*longer, "--set", f"output_dir={moved}")["weights_digest"] == whole["weights_digest"]
    assert (moved / "run-assets/tokenizer.json").read_bytes() == original


def test_a_recovery_uses_the_copy_of_a_replaced_tokenizer(cluster: Cluster) -> None:
    spec = tiny_job(data=write_inputs(cluster.folder), parallel={"data": 2})
    cluster.start_workers("a", slots=2)
    expected = Outcome.of(cluster.finish(cluster.submit(spec, "undisturbed", paced=False)))
    job = cluster.submit(spec)
    job.until_step(3)
    swap_two_ids(cluster.folder / "words")
    kill_rank(job, 1)
    assert "uses its own copy" in job.until_recovered()["warnings"][0]
    Outcome.of(cluster.finish(job)).assert_same(expected)


def test_a_run_in_a_bucket_needs_nothing_else(s3: S3Server, relay: Relay, tmp_path: Path) -> None:
    muster = Muster(private_environment(tmp_path) | relay.environment())
    data = write_inputs(tmp_path)
    run = s3.url("run")
    file = write_job(tmp_path, "job", tiny_job(data=data, train={"steps": 1}, output_dir=run))
    muster("run", file)
    assert s3.get("run/run-assets/additional_chat_templates/rag.jinja") == b"documents"
    shutil.rmtree(tmp_path / "words")

    muster("run", file, "--set", "train.steps=2")
    muster("export", run, "--to", tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == TEMPLATE
    stage = {"model": {"from": run}, "data": {"train": data["train"]}, "train": {"steps": 1}}
    second = Path(muster("run", write_job(tmp_path, "second", stage))["output_dir"])
    for name in ("tokenizer.json", "job_template.jinja", "additional_chat_templates/rag.jinja"):
        assert (second / "run-assets" / name).read_bytes() == s3.get(f"run/run-assets/{name}")
