"""Data, tokenizers and starting weights that change under a run. It ends with its own bits, or says what changed."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from .cli import Job, Muster, pids
from .cluster import Cluster
from .processes import wait_for
from .specs import STEPS, Json, merged, seeded_text, tiny_job, write_job
from .stand_in import BUILT
from .token_files import write_megatron
from .undisturbed import Outcome, Undisturbed, finish

DATA = tiny_job(parallel={"data": 2})
# Past the first of the stretches that the fingerprint samples, and well before the second.
UNSAMPLED_ID = 8000


def kill_rank(job: Job, rank: int) -> None:
    os.kill(pids(job.status())[rank], signal.SIGKILL)


def overwrite(file: Path, offset: int, content: bytes) -> None:
    """Keeps the file's length and its modification time."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def on_tokens(file: Path) -> Json:
    return merged(DATA, {"data": {"train": [str(file)], "shuffle": False}})


def assert_saved_and_failed(job: Job, *words: object) -> None:
    failed = job.until_state("FAILED")
    assert all(str(word) in failed["reason"] for word in words), failed["reason"]
    assert failed["last_checkpoint_step"] == failed["step"] > 0


def test_a_run_keeps_the_files_that_it_began_with(cluster: Cluster, undisturbed: Undisturbed) -> None:
    folder = cluster.folder / "corpus"
    folder.mkdir()
    (folder / "b.txt").write_text(seeded_text(1))
    spec = merged(DATA, {"data": {"train": ["corpus"]}})
    cluster.start_workers("a", "b")
    job = cluster.submit(spec)
    job.until_step(3)
    (folder / "a.txt").write_text(seeded_text(3))
    kill_rank(job, 0)
    assert f"leaves out: {folder}/a.txt" in job.until_recovered()["warnings"][0]

    # Only output_dir remembers now, and there is no checkpoint yet.
    cluster.kill("a", "b", "coordinator")
    cluster.start_coordinator()
    (folder / "half.bin").write_text("not whole yet")
    cluster.start_workers("c", slots=2)
    job.until("a new start", lambda status: status["state"] == "RUNNING" and status["generation"] > 2)
    job.until_step(5)
    (folder / "half.bin").unlink()
    job("pause")
    job("resume")
    job.until_state("RUNNING")
    job("cancel")

    job = cluster.submit(spec)
    job.until_state("RUNNING")
    assert any("a.txt" in event for event in job.events())
    job("cancel")
    (folder / "b.txt").rename(cluster.folder / "moved.txt")
    job = cluster.submit(merged(spec, {"data": {"train": ["moved.txt"]}}), paced=False)
    Outcome.of(cluster.finish(job)).assert_same(undisturbed(DATA))


def test_a_new_job_in_a_folder_with_no_checkpoint_pins_anew(muster: Muster, tmp_path: Path) -> None:
    file = write_job(tmp_path, "job", tiny_job(train={"steps": 2}))
    first = muster("run", file)
    shutil.rmtree(Path(first["output_dir"]) / "checkpoints")
    (tmp_path / "train.txt").write_text(seeded_text(3))
    assert muster("run", file)["weights_digest"] != first["weights_digest"]


def test_a_recovery_needs_no_pin_from_output_dir(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job())
    pin = Path(job.until_snapshot()["output_dir"]) / "inputs.json"
    pin.unlink()
    # Opening it would never return.
    os.mkfifo(pin)
    kill_rank(job, 0)
    assert job.until_recovered()["incidents"][0]["restored_from"] == "snapshot"


@pytest.mark.parametrize("changed", ["train.txt", "gone"])
def test_survivors_are_saved_without_the_data(cluster: Cluster, undisturbed: Undisturbed, changed: str) -> None:
    text, tokenizer = cluster.folder / "train.txt", cluster.folder / "tokenizer.json"
    vocabulary = {piece: number for number, piece in enumerate("etaoinshrdlu \n#")}
    tokenizer.write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    # Only the data tells how many steps this job has.
    spec = merged(DATA, {"data": {"tokenizer": str(tokenizer), "eod_id": 14}, "train": {"steps": None, "epochs": 5}})
    cluster.start_workers("a", slots=2)
    job = cluster.submit(spec)
    job.until_step(3)
    originals = {file: file.read_bytes() for file in (text, tokenizer)}
    if changed == "gone":
        for file in originals:
            file.unlink()
    else:
        overwrite(text, 2000, b"eeee")
    kill_rank(job, 1)
    assert_saved_and_failed(job, text)

    for file, content in originals.items():
        file.write_bytes(content)
    job("resume")
    finish(cluster, job).assert_same(undisturbed(spec))


@pytest.mark.parametrize("fault", ["renamed", "changed", "cut short"])
def test_training_goes_on_without_its_eval_data(cluster: Cluster, undisturbed: Undisturbed, fault: str) -> None:
    file = write_megatron(cluster.folder / "held") if fault == "cut short" else cluster.folder / "eval.txt"
    cluster.start_workers("a", slots=2)
    job = cluster.submit(merged(DATA, {"data": {"eval": [str(file)]}, "eval": {"every": 2, "max_rows": 6}}))
    job.until_step(3)
    if fault == "cut short":
        cluster.faults.freeze(*pids(job.status()))
        os.truncate(file, 4096)
        cluster.faults.thaw()
    else:
        file.rename(cluster.folder / "away")
        if fault == "changed":
            file.write_text(seeded_text(5))
        kill_rank(job, 1)
    job.until("a warning", lambda status: file.name in str(status["warnings"]))
    outcome = finish(cluster, job)
    assert outcome.digest == undisturbed(DATA).digest
    assert [row["step"] for row in outcome.rows if "eval_loss" in row and row["step"] in (2, STEPS)] == [2]


@pytest.mark.parametrize("when", ["running", "paused", "moved"])
def test_rewritten_token_ids_are_never_trained_on(cluster: Cluster, undisturbed: Undisturbed, when: str) -> None:
    file = write_megatron(cluster.folder / "tokens")
    expected = undisturbed(on_tokens(file))
    cluster.start_workers("a", slots=2)
    job = cluster.submit(on_tokens(file))
    job.until_step(3)
    if when != "running":
        job("pause" if when == "paused" else "cancel")
    overwrite(file, UNSAMPLED_ID, b"other ids")
    if when == "paused":
        job("resume")
    elif when == "moved":
        file.with_suffix(".idx").rename(cluster.folder / "moved.idx")
        file = file.rename(cluster.folder / "moved.bin")
        job = cluster.submit(on_tokens(file))
    assert_saved_and_failed(job, f"{file} has changed")

    write_megatron(file)
    job("resume")
    Outcome.of(cluster.finish(job)).assert_same(expected)


def test_a_large_token_file_is_hashed_beside_training(cluster: Cluster) -> None:
    file = write_megatron(cluster.folder / "tokens", ids=80 << 20)
    cluster.start_workers("a", slots=2)
    job = cluster.submit(on_tokens(file))
    pin = Path(job.until_step(1)["output_dir"]) / "inputs.json"
    wait_for("the hashes", lambda: json.loads(pin.read_text())["revision"] > 1)
    wait_for("the last of them", lambda: "are hashed" in cluster.muster.run("logs", job.id).stdout, period=0.2)
    file.chmod(0o600)
    kill_rank(job, 1)
    assert cluster.finish(job)["step"] == STEPS


def test_a_terabyte_starts_unhashed_and_a_write_to_it_is_refused(cluster: Cluster) -> None:
    file = write_megatron(cluster.folder / "tokens", ids=1 << 40)
    cluster.start_workers("a", slots=2)
    job = cluster.submit(on_tokens(file))
    pin = Path(job.until_step(3)["output_dir"]) / "inputs.json"
    overwrite(file, (1 << 39) + UNSAMPLED_ID, b"other ids")
    kill_rank(job, 1)
    assert_saved_and_failed(job, file, "remove inputs.json")
    pin.unlink()
    job("resume")
    assert cluster.finish(job)["step"] == STEPS


def test_starting_weights_that_were_replaced_are_refused(cluster: Cluster) -> None:
    cluster.start_workers("a")
    base = cluster.finish(cluster.submit(tiny_job(train={"steps": 2}), "base", paced=False))
    cluster.muster("export", base["output_dir"], "--to", cluster.folder / "model")
    spec = tiny_job(model={"from": "model"}, recovery={"snapshot_every": 0})
    expected = Outcome.of(cluster.finish(cluster.submit(spec, "undisturbed", paced=False)))
    job = cluster.submit(spec)
    job.until_step(3)
    weights = cluster.folder / "model/model.safetensors"
    original = weights.read_bytes()
    overwrite(weights, len(original) - 4, bytes(4))
    kill_rank(job, 0)
    assert f"model.from: {weights.parent} does not hold the weights" in job.until_state("FAILED")["reason"]

    weights.write_bytes(original)
    job("resume")
    finish(cluster, job).assert_same(expected)


def test_a_cache_entry_in_use_outlasts_a_stale_look_up_and_a_newer_entry(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job())
    engine = pids(job.until_step(1))[0]
    stale = replace(cluster.muster, env=cluster.env | {"LD_PRELOAD": str(BUILT / "libstale_lookups.so")})
    stale("data", "prepare", cluster.folder / "job.json")
    (cluster.folder / "train.txt").write_text(seeded_text(3))
    cluster.muster("data", "prepare", cluster.folder / "job.json")
    mapped = [line for line in Path(f"/proc/{engine}/maps").read_text().splitlines() if "/text" in line]
    assert [line.endswith("/text") for line in mapped] == [True], mapped
