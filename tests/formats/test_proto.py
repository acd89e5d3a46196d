"""scripts/check-proto.sh, on a copy of the .proto files."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.cli import ROOT

pytestmark = pytest.mark.skipif(shutil.which("buf") is None, reason="buf is not on the PATH")

CLIENT, RECORDS = "proto/muster/v1/client.proto", "coordinator/core/records.proto"


def check_after(folder: Path, file: str, old: str, new: str) -> subprocess.CompletedProcess[str]:
    shutil.copytree(ROOT / "proto/muster", folder / "proto/muster")
    for name in (RECORDS, "scripts/check-proto.sh"):
        (folder / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, folder / name)
    (folder / "tests/formats").mkdir(parents=True)
    script = folder / "scripts/check-proto.sh"
    subprocess.run([script, "--renew"], check=True)
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new, 1))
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
