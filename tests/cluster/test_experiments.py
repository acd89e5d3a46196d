"""Sweeps, comparisons, and what a command job brings and reports."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # type: ignore[import-untyped]

from .cli import BIN, ROOT, Job
from .cluster import COORDINATOR, Cluster
from .processes import DEADLINE_SECONDS
from .scripts import PACKAGE, logged, submit_file, user_environment
from .specs import tiny_job, write_job

TRAINER_SCRIPT = """
import torch, transformers, muster
config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 6))]
arguments = transformers.TrainingArguments(
    "out", max_steps=4, logging_steps=1, eval_strategy="steps", eval_steps=2, save_strategy="no", use_cpu=True)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows, eval_dataset=rows,
                               callbacks=[muster.TrainerCallback()])
trainer.train()
print("history", __import__("json").dumps(trainer.state.log_history))
"""


def source_file(folder: Path, text: str) -> Path:
    (folder / "source").mkdir(exist_ok=True)
    (folder / "source/script.py").write_text(text)
    return folder / "source/script.py"


def test_a_sweep_makes_a_grid_and_compare_ranks_it(cluster: Cluster) -> None:
    spec = tiny_job(data={"eval": ["eval.txt"]}, train={"steps": 8}, output_dir="grid")
    file = write_job(cluster.folder, "tune", spec)
    grid = ("--sweep", "optimizer.lr=3e-4,1e-2", "--sweep", "model.dropout=0,0.5")
    ids = cluster.muster.run("submit", file, *grid).stdout.split()
    jobs = [Job(cluster.muster, one) for one in ids]
    labels = [f"lr={lr},dropout={rate}" for lr in ("3e-4", "1e-2") for rate in ("0", "0.5")]
    assert [(one["name"], one["output_dir"]) for one in map(Job.status, jobs)] == [
        (f"tune-{label}", str(cluster.folder / "grid" / label)) for label in labels
    ]
    assert [one["value"] for one in cluster.muster("compare", *ids)] == [None] * 4

    # All or none, whether this machine or the coordinator finds the fault.
    assert "-1" in cluster.muster.run("submit", file, "--sweep", "optimizer.lr=1,-1", status=2).stderr
    taken = ("--sweep", "optimizer.lr=5e-4,1e-2", "--sweep", "model.dropout=0")
    assert f"job {ids[2]} " in cluster.muster.run("submit", file, *taken, status=1).stderr
    assert len(cluster.muster("jobs")) == 4

    cluster.start_workers("a", slots=2)
    losses = {job.id: job.until_state("COMPLETED")["eval_loss"] for job in jobs}
    ranking = cluster.muster("compare", *ids)
    assert [(one["id"], one["value"]) for one in ranking] == sorted(losses.items(), key=lambda pair: pair[1])
    assert ranking[0]["keys"] == {"model.dropout": 0, "optimizer.lr": 1e-2}
    heading, first, *_ = cluster.muster.run("compare", *ids, "--by", "lr", "--highest").stdout.splitlines()
    assert heading.split()[-3:] == ["lr", "model.dropout", "optimizer.lr"]
    assert first.split()[:3] == ["1", "tune-lr=1e-2,dropout=0", ids[2]]
    assert (
        "none of these jobs has reported luck" in cluster.muster.run("compare", *ids, "--by", "luck", status=2).stderr
    )


def test_the_example_sweeps_a_lora_job_and_exports_the_best(cluster: Cluster) -> None:
    cluster.start_workers("a", slots=2)
    base = cluster.finish(cluster.submit(tiny_job(train={"steps": 3}), "base", paced=False))["output_dir"]
    command = [sys.executable, ROOT / "examples/sweep.py", base, "train.txt", "--to", "best", "--rates", "0", "0.02"]
    said = subprocess.check_output(
        command, env=user_environment(cluster), cwd=cluster.folder, text=True, timeout=DEADLINE_SECONDS
    )
    assert "sweep-lr=0.02 is the best" in said
    text = ("--data", cluster.folder / "eval.txt", "--seq-len", 32)
    exported, best = (
        cluster.muster("eval", place, *text)["loss"] for place in (cluster.folder / "best", "sweep-lr=0.02")
    )
    assert exported == pytest.approx(best, rel=1e-5)


def test_files_are_copied_at_submit_and_outlast_the_coordinator(cluster: Cluster) -> None:
    checkout = cluster.folder / "checkout"
    for name, text in {
        "run.sh": '#!/bin/sh\necho "$ROLE_NAME $TORCH_NCCL_ASYNC_ERROR_HANDLING" $(find . -type f -name "*.py" | sort)',
        "src/a b.py": "",
        "src/deep/b.py": "",
        "src/__pycache__/c.py": "",
        "other.py": "",
    }.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    (checkout / "run.sh").chmod(0o755)
    (checkout / "large").write_bytes(os.urandom(7 << 20))
    spec = {"command": ["./run.sh"], "ranks": 1, "output_dir": "../out", "files": ["run.sh", "src/**/*.py", "large"]}

    def submit(*more: str) -> subprocess.CompletedProcess[str]:
        text = json.dumps(spec | {"files": [*spec["files"], *more]})
        command = [BIN / "muster", "submit", "-"]
        return subprocess.run(command, input=text, cwd=checkout, env=cluster.env, capture_output=True, text=True)

    (checkout / "more").write_bytes(bytes(2 << 20))
    for entry, words in (("more", "8 MiB are copied"), ("absent", "matches no file"), ("../x", "is not below")):
        refused = submit(entry)
        assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
    job = Job(cluster.muster, submit().stdout.strip())
    moved = checkout.rename(cluster.folder / "moved")
    cluster.kill(COORDINATOR)
    cluster.start_coordinator()
    cluster.start_workers("a")
    job.until_state("COMPLETED")
    assert logged(job, r"\] (default.*)", 1) == ["default 1 ./src/a b.py ./src/deep/b.py"]
    assert (cluster.folder / "out/files/large").read_bytes() == (moved / "large").read_bytes()


def test_further_numbers_are_stored_and_exported(cluster: Cluster) -> None:
    script = """if True:
        import muster
        for step in (1, 2, 3):
            muster.report(step, loss=1 / step, accuracy=step / 4)
            print("line", step)
        muster.report(3, eval_loss=0.75, **{"val/f1": float("nan")})
    """
    cluster.start_workers("a")
    job = submit_file(cluster, source_file(cluster.folder, script), ranks=1)
    status = job.until_state("COMPLETED")
    assert (status["eval_loss"], status["eval_step"]) == (0.75, 3)
    rows = job("metrics")
    assert [(row["loss"], row["accuracy"]) for row in rows] == [(1 / step, step / 4) for step in (1, 2, 3)]
    assert (rows[2]["eval_loss"], rows[2]["val/f1"]) == (0.75, None)
    table = list(csv.DictReader(io.StringIO(cluster.muster.run("metrics", job.id, "--csv").stdout)))
    assert [(row["accuracy"], row["val/f1"] != "") for row in table] == [
        ("0.25", False),
        ("0.5", False),
        ("0.75", True),
    ]
    assert "accuracy 0.75" in cluster.muster.run("metrics", job.id).stdout
    assert cluster.muster("compare", job.id, "--by", "accuracy")[0]["value"] == 0.75
    logged(job, "line", 3)
    assert cluster.muster.run("logs", job.id, "--rank", 0, "--tail", 2, "-f").stdout == "line 2\nline 3\n"
    assert cluster.muster.run("logs", job.id, "--tail", 0).stdout == ""


def test_a_scripts_further_numbers_reach_its_folder(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = submit_file(cluster, Path(__file__).with_name("state_script.py"), "alone", ranks=1)
    output_dir = job.until_state("COMPLETED")["output_dir"]
    assert cluster.muster("metrics", output_dir) == job("metrics")
    events = EventAccumulator(f"{output_dir}/tensorboard").Reload()
    assert [one.value for one in events.Scalars("tens")] == [row["tens"] for row in job("metrics")]


def test_the_trainers_callback_reports_steps_and_evaluations(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = submit_file(
        cluster, source_file(cluster.folder, TRAINER_SCRIPT), ranks=1, env=PACKAGE | {"HF_HUB_OFFLINE": "1"}
    )
    status = job.until_state("COMPLETED")
    history = json.loads(logged(job, r"history (.*)", 1)[0])
    assert (status["step"], status["total_steps"]) == (4, 4)
    for theirs, ours in (
        ("loss", "loss"),
        ("eval_loss", "eval_loss"),
        ("learning_rate", "lr"),
        ("grad_norm", "grad_norm"),
    ):
        expected = {entry["step"]: entry[theirs] for entry in history if theirs in entry}
        assert {row["step"]: row[ours] for row in job("metrics") if ours in row} == expected != {}
    assert logged(job, "is ignored") == []
