"""The wheel's entry points, over this build's programs. scripts/check-install.sh tries the real wheel."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.cluster.cli import BIN, ROOT
from tests.cluster.specs import tiny_job, write_job


class Installation:
    """With a PyTorch that has a version and cannot be imported."""

    def __init__(self, folder: Path, version: str | None, cuda: str | None) -> None:
        self.folder, packages = folder, folder / "site-packages"
        shutil.copytree(ROOT / "python/muster", packages / "muster")
        (packages / "muster/bin").symlink_to(BIN)
        if version is not None:
            (packages / "torch").mkdir()
            (packages / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
            (packages / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
        for name, target in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"].items():
            module, function = target.split(":")
            (folder / name).write_text(f"#!{sys.executable} -S\nfrom {module} import {function}\n{function}()\n")
            (folder / name).chmod(0o755)
        self.env = os.environ | {"PYTHONPATH": str(packages), "HOME": str(folder), "MUSTER_CACHE_DIR": str(folder)}

    def run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [self.folder / program, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=120, check=False)


def test_a_job_trains_through_them_and_none_imports_torch(tmp_path: Path) -> None:
    pin, *_ = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    installed = Installation(tmp_path, pin.removeprefix("torch==") + "+cu130", "13.0")
    done = installed.run("muster", "run", write_job(tmp_path, "job", tiny_job(train={"steps": 2})))
    assert done.returncode == 0, done.stderr


def test_a_jobs_own_program_is_not_given_the_engines_libraries(tmp_path: Path) -> None:
    installed = Installation(tmp_path, "2.11.0+cu130", "13.0")
    job = {"command": ["sh", "-c", "env >variables; grep SigIgn /proc/self/status >ignored"], "ranks": 1}
    assert installed.run("muster", "run", write_job(tmp_path, "job", job)).returncode == 0
    assert "torch/lib" not in (tmp_path / "variables").read_text()
    assert int((tmp_path / "ignored").read_text().split()[1], 16) == 0


@pytest.mark.parametrize(
    ("version", "cuda", "found"),
    [
        ("2.10.0+cu130", "13.0", "has 2.10.0+cu130"),
        ("2.11.0+cu128", "12.8", "for CUDA 12.8"),
        ("2.11.0+cpu", None, "with no CUDA"),
        (None, None, "none is installed"),
    ],
)
def test_another_pytorch_is_refused_in_one_line(
    tmp_path: Path, version: str | None, cuda: str | None, found: str
) -> None:
    installed = Installation(tmp_path, version, cuda)
    job = write_job(tmp_path, "job", tiny_job())
    needing_it = [["muster", "run", job], ["muster", "verify", job], ["muster", "selftest"], ["muster-worker"]]
    for command in [*needing_it, ["muster-engine", "--version"]]:
        done = installed.run(*command)
        (line,) = (done.stdout + done.stderr).splitlines()
        assert done.returncode == 1
        assert "needs PyTorch 2.11.0 for CUDA 13.0" in line
        assert found in line
    for command in (["muster", "--help"], ["muster", "check", job], ["muster-coordinator", "--version"]):
        assert installed.run(*command).returncode == 0
