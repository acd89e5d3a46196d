"""Runs whose state leaves something out, a frozen base or DPO's reference, through failures, moves and changes."""

import json
import shutil
from pathlib import Path

import pytest

from . import test_s3
from .cli import Muster, metrics_file, nodes
from .cluster import Cluster, private_environment
from .s3 import Relay, S3Server
from .specs import EXPERTS, Json, merged, seeded_text, tiny_job, write_job
from .test_inputs import kill_rank, overwrite
from .undisturbed import Outcome, Undisturbed, finish

no_inherited_aws, relay, s3 = test_s3.no_inherited_aws, test_s3.relay, test_s3.s3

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


def test_a_base_outlasts_the_retention_of_its_own_run(muster: Muster, tmp_path: Path) -> None:
    first = write_job(tmp_path, "first", tiny_job(train={"steps": 1}, checkpoint={"keep": 1, "every": 1}))
    tuned = tuning(Path(muster("run", first)["output_dir"]), lora=LORA, train={"steps": 1})
    run = muster("run", write_job(tmp_path, "job", tuned))["output_dir"]
    for steps in (3, 5):
        muster("run", first, "--set", f"train.steps={steps}")
    muster("export", run, "--to", tmp_path / "out")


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


def test_a_fork_cannot_turn_to_dpo(muster: Muster, base: Path, tmp_path: Path) -> None:
    run = muster("run", write_job(tmp_path, "first", tuning(base, train={"steps": 1})))["output_dir"]
    pairs = {"train": [str(base.with_name("pairs.jsonl"))], "seq_len": 99}
    fork = write_job(tmp_path, "fork", {"fork_from": run, "dpo": {}, "data": pairs, "train": {"steps": 2}})
    assert "is no run of DPO" in muster.run("check", fork, status=2).stderr


def test_dpo_leaves_out_the_dropout_of_its_source(muster: Muster, base: Path, tmp_path: Path) -> None:
    first = muster("run", write_job(tmp_path, "first", tiny_job(train={"steps": 1})))["output_dir"]
    spec = tuning(base, dpo={}, model={"from": first}, train={"steps": 1})
    run = muster("run", write_job(tmp_path, "job", spec))["output_dir"]
    assert metrics_file(run)[0]["reward_margin"] == pytest.approx(0, abs=1e-5)


def test_a_run_that_moved_with_its_data_evaluates(muster: Muster, tmp_path: Path) -> None:
    (tmp_path / "old").mkdir()
    muster("run", write_job(tmp_path / "old", "job", tiny_job(data={"eval": ["eval.txt"]}, train={"steps": 1})))
    run = (tmp_path / "old").rename(tmp_path / "new") / "runs/job"
    assert muster("eval", run)["loss"] == pytest.approx(metrics_file(run)[-1]["eval_loss"], rel=1e-5)


def test_the_adapter_that_a_run_began_with_may_go_but_not_change(muster: Muster, base: Path, tmp_path: Path) -> None:
    for steps in (1, 2):
        run = muster("run", write_job(tmp_path, f"first-{steps}", tuning(base, lora=LORA, train={"steps": steps})))
        muster("export", run["output_dir"], "--adapter", "--to", tmp_path / f"adapter-{steps}")
    file = write_job(tmp_path, "job", tuning(tmp_path / "adapter-1", lora={}, train={"steps": 1}))
    muster("run", file)
    longer = ("run", file, "--set", "train.steps=2")
    assert "holds others" in muster.run(*longer, "--set", f"model.from={tmp_path / 'adapter-2'}", status=2).stderr
    shutil.rmtree(tmp_path / "adapter-1")
    assert len(metrics_file(muster(*longer)["output_dir"])) == 2


def test_an_adapter_in_a_bucket(s3: S3Server, relay: Relay, base: Path, tmp_path: Path) -> None:
    muster = Muster(private_environment(tmp_path) | relay.environment())
    run = muster("run", write_job(tmp_path, "job", tuning(base, lora=LORA, train={"steps": 2})))["output_dir"]
    muster("export", run, "--adapter", "--to", tmp_path / "adapter")
    scored = ("--data", tmp_path / "eval.txt", "--seq-len", 32)
    loss = muster("eval", s3.put_folder("adapter", tmp_path / "adapter"), *scored)["loss"]
    assert loss == pytest.approx(muster("eval", run, *scored)["loss"], rel=1e-5)
