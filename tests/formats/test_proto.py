"""scripts/check-proto.sh, on a copy of the .proto files."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.cli import ROOT

pytestmark = pytest.mark.skipif(shutil.which("buf") is None, reason="buf is not on the PATH")

CLIENT, RECORDS = "proto/muster/v1/client.proto", "coordinator/core/records.proto"


def check_after(folder: Path, file: str, old: str, new: str, python: bool = True) -> subprocess.CompletedProcess[str]:
    shutil.copytree(ROOT / "proto/muster", folder / "proto/muster")
    for name in (RECORDS, "scripts/check-proto.sh"):
        (folder / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, folder / name)
    for name in ("tests/formats", "python/muster/client"):
        (folder / name).mkdir(parents=True)
    script = folder / "scripts/check-proto.sh"
    for flag in ("--renew", "--python"):
        subprocess.run([script, flag], check=True)
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new, 1))
    if python:
        subprocess.run([script, "--python"], check=True)
    return subprocess.run([script], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        (CLIENT, "double loss = 7;", "double mean_loss = 7;", "mean_loss"),
        (CLIENT, "double loss = 7;", "double loss = 700;", '"loss"'),
        (CLIENT, "JOB_STATE_PAUSED = 5;", "JOB_STATE_HELD = 5;", "JOB_STATE_HELD"),
        (CLIENT, "rpc PauseJob(JobRequest) returns (Job);", "", "PauseJob"),
        (RECORDS, "int64 order = 2;", "string order = 2;", '"order"'),
    ],
)
def test_a_break_is_named(tmp_path: Path, file: str, old: str, new: str, named: str) -> None:
    done = check_after(tmp_path, file, old, new)
    assert done.returncode == 1
    assert named in done.stderr


def test_a_new_field_passes(tmp_path: Path) -> None:
    done = check_after(tmp_path, CLIENT, "double loss = 7;", "double loss = 7; double later = 700;")
    assert (done.returncode, done.stderr) == (0, "")


def test_the_python_clients_copy_must_follow(tmp_path: Path) -> None:
    done = check_after(tmp_path, CLIENT, "double loss = 7;", "double loss = 7; double later = 700;", python=False)
    assert done.returncode == 1
    assert "contract.binpb is stale" in done.stderr
