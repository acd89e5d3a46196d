"""Runs whose state leaves something out, a frozen base or DPO's reference, through failures, moves and changes."""

import json
import shutil
from pathlib import Path

import pytest

from .cli import Muster, metrics_file, nodes
from .cluster import Cluster, private_environment
from .specs import EXPERTS, Json, merged, seeded_text, tiny_job, write_job
from .test_inputs import kill_rank, overwrite
from .undisturbed import Outcome, Undisturbed, finish

LORA: Json = {"rank": 2, "dropout": 0.1}


@pytest.fixture(scope="module")
def base(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A published model, with pairs.jsonl beside it."""
    folder = tmp_path_factory.mktemp("published")
    muster = Muster(private_environment(folder))
    spec = tiny_job(model=EXPERTS | {"max_positions": 256}, train={"steps": 2})
    muster("export", muster("run", write_job(folder, "first", spec))["output_dir"], "--to", folder / "base")
    pairs = [
        {"prompt": seeded_text(n, 1 + n % 3), "chosen": seeded_text(-n, 2), "rejected": seeded_text(-n, 2).upper()}
        for n in range(1, 41)
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder / "base"


def tuning(base: Path, **changes: Json) -> Json:
    spec = tiny_job(train={"steps": 40}) | {"model": {"from": str(base)}}
    if "dpo" in changes:
        spec["data"] |= {"train": [str(base.with_name("pairs.jsonl"))], "eval_fraction": 0.1, "seq_len": 99}
    return merged(spec, changes)


@pytest.mark.parametrize(
    ("changes", "source"),
    [
        pytest.param({"lora": LORA, "parallel": {"data": 2}}, "replica", id="lora"),
        pytest.param({"lora": LORA, "parallel": {"data": 2, "expert": 2, "zero": 3}}, "snapshot", id="lora-zero3"),
        pytest.param(
            {"model": {"freeze": ["layers.1.*", "final_norm.*", "head.*"]}, "parallel": {"pipeline": 2}},
            None,
            id="a-stage-with-no-state",
        ),
        pytest.param({"dpo": {}, "parallel": {"data": 2, "zero": 1}}, "snapshot", id="dpo"),
        pytest.param({"dpo": {}, "lora": LORA, "parallel": {"tensor": 2}}, "snapshot", id="dpo-lora"),
    ],
)
def test_a_lost_node_changes_nothing(
    cluster: Cluster, undisturbed: Undisturbed, base: Path, changes: Json, source: str | None
) -> None:
    spec = tuning(base, **changes)
    cluster.start_workers("a", "b", "spare")
    job = cluster.submit(spec)
    cluster.kill(nodes(job.until_snapshot())[1])
    [incident] = job.until_recovered()["incidents"]
    assert incident["restored_from"] in ([source] if source else ["replica", "snapshot"])
    finish(cluster, job).assert_same(undisturbed(spec))


def test_the_reference_survives_another_layout_and_a_longer_run(
    muster: Muster, undisturbed: Undisturbed, base: Path, tmp_path: Path
) -> None:
    spec = tuning(base, dpo={}, optimizer={"lr": 1e-4, "min_lr": 0, "decay": "constant"}, train={"steps": 12})
    file = write_job(tmp_path, "job", spec)
    muster("run", file, "--set", "train.steps=4")
    outcome = Outcome.of(muster("run", file, "--set", "parallel.pipeline=2"))
    outcome.assert_close(undisturbed(spec))
    assert outcome.rows[-1]["reward_accuracy"] == 1
    assert outcome.rows[-1]["eval_loss"] < outcome.rows[3]["eval_loss"] < outcome.rows[0]["loss"]
    assert muster("verify", file, "--set", "parallel.data=2")["matches"]


def test_a_base_may_move_but_not_change(muster: Muster, base: Path, tmp_path: Path) -> None:
    own = shutil.copytree(base, tmp_path / "own")
    spec = tuning(own, lora=LORA, optimizer={"decay": "constant"}, train={"steps": 6})
    whole = muster("run", write_job(tmp_path, "whole", spec))
    file = write_job(tmp_path, "job", spec)
    run = Path(muster("run", file, "--set", "train.steps=3")["output_dir"])
    [checkpoint] = run.glob("checkpoints/*")
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert all(".lora_" in part["name"] for shard in manifest["shards"] for part in shard["slices"])
    score = ("eval", run, "--data", tmp_path / "eval.txt")
    loss = muster(*score)["loss"]

    moved = own.rename(tmp_path / "moved")
    assert "--base" in muster.run(*score, status=2).stderr
    assert muster(*score, "--base", moved)["loss"] == loss
    changed = shutil.copytree(moved, tmp_path / "changed")
    overwrite(changed / "model.safetensors", (changed / "model.safetensors").stat().st_size - 4, b"\1\2")
    refusal = muster.run("export", run, "--to", tmp_path / "out", "--base", changed, status=2)
    assert "does not hold the frozen weights" in refusal.stderr
    refused = muster.start("run", file, "--set", f"model.from={changed}")
    assert "does not hold the" in "".join(refused.communicate(timeout=muster.deadline_seconds))
    assert (refused.returncode != 0, len(metrics_file(run))) == (True, 3)
    assert muster("run", file, "--set", f"model.from={moved}")["weights_digest"] == whole["weights_digest"]


def test_a_base_that_changes_under_a_job_stops_it(
    cluster: Cluster, undisturbed: Undisturbed, base: Path, tmp_path: Path
) -> None:
    own = shutil.copytree(base, tmp_path / "own")
    cluster.start_workers("a", slots=2)
    job = cluster.submit(tuning(own, lora=LORA, parallel={"data": 2}))
    job.until_step(3)
    overwrite(own / "model.safetensors", (own / "model.safetensors").stat().st_size - 4, b"\1\2")
    kill_rank(job, 1)
    assert "model.from" in job.until_state("FAILED")["reason"]
    job("resume", "--set", f"model.from={base}")
    Outcome.of(cluster.finish(job)).assert_same(undisturbed(tuning(base, lora=LORA, parallel={"data": 2})))


def test_frozen_weights_that_came_from_the_seed_are_exported(muster: Muster, tmp_path: Path) -> None:
    spec = tiny_job(model={"freeze": ["embedding.*"]}, data={"eval": ["eval.txt"]}, train={"steps": 2})
    run = muster("run", write_job(tmp_path, "job", spec))["output_dir"]
    muster("export", run, "--to", tmp_path / "out")
    loss = muster("eval", tmp_path / "out", "--data", tmp_path / "eval.txt", "--seq-len", 32)["loss"]
    assert loss == pytest.approx(metrics_file(run)[-1]["eval_loss"], rel=1e-5)
    assert "is no run of LoRA" in muster.run("export", run, "--to", tmp_path / "a", "--adapter", status=2).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lora.targets=[q_proj, qproj]", 'lora.targets[1]: "qproj" is no linear map'),
        ("lora.targets=[lm_head]", '"lm_head" is no linear map'),
        ("model.freeze=[layers.7.*]", 'model.freeze[0]: "layers.7.*" matches no tensor'),
        ('model.freeze=["*"]', "leaves nothing to train"),
        ("model.freeze=[layers.0.moe.experts.1.*]", "in all of them or in none"),
        ("dpo={}", "dpo"),
    ],
)
def test_what_cannot_be_tuned_is_refused(muster: Muster, base: Path, tmp_path: Path, change: str, message: str) -> None:
    assert message in muster.run("check", write_job(tmp_path, "job", tuning(base)), "--set", change, status=2).stderr


def test_default_rates(muster: Muster, base: Path, tmp_path: Path) -> None:
    for changes, rate in (({}, 2e-5), ({"lora": {}}, 2e-4), ({"dpo": {}}, 1e-6)):
        file = write_job(tmp_path, "job", tuning(base, **changes) | {"optimizer": {}})
        assert muster("check", file)["optimizer"]["lr"] == rate
