"""`muster selftest`, on the CPU and on the stand-in for a GPU."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from .cli import BIN, ROOT, Muster
from .processes import is_alive
from .specs import Json
from .stand_in import link_programs, stand_in_variables


def with_variables(muster: Muster, folder: Path, variables: dict[str, str]) -> Muster:
    (folder / "tmp").mkdir()
    return replace(muster, env=muster.env | variables | {"TMPDIR": str(folder / "tmp")}, deadline_seconds=900)


def details(report: Json) -> dict[str, str]:
    return {check["name"]: check["detail"] for check in report["checks"]}


def test_the_quick_checks_pass_on_the_cpu_and_leave_nothing(muster: Muster, tmp_path: Path) -> None:
    report = with_variables(muster, tmp_path, {})("selftest", "--quick", "--timeout", 200)
    assert (report["passed"], report["device"]) == (True, "CPU")
    assert list(details(report)) == muster("selftest", "--quick", "--list")
    assert "2 ranks over Gloo" in details(report)["layout.data"]
    assert not list((tmp_path / "tmp").iterdir())


def test_jobs_recover_with_all_ranks_on_one_gpu(muster: Muster, tmp_path: Path) -> None:
    """The kernels, sparse steps and the other layouts run on the stand-in in the C++ tests."""
    on_gpu = with_variables(muster, tmp_path, stand_in_variables(tmp_path, gpus=1))
    report = on_gpu("selftest", "--check", "layout.expert,recovery", "--timeout", 300)
    assert (report["passed"], report["device"]) == (True, "1 x Stand-in")
    found = details(report)
    assert "2 ranks over NCCL" in found["layout.expert"]
    for name, source in (("killed", "replica"), ("frozen", "replica"), ("worker", "snapshot")):
        assert f"from a {source}" in found[f"recovery.{name}"]
        assert "the digest is the undisturbed run's" in found[f"recovery.{name}"]


def test_speed_is_shown_beside_pytorch(muster: Muster, tmp_path: Path) -> None:
    """The compiler takes minutes, so it is turned off."""
    package = {"MUSTER_PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "python"), "TORCHDYNAMO_DISABLE": "1"}
    report = with_variables(muster, tmp_path, package)(
        "selftest", "--check", "speed.sparse,speed.lora", "--timeout", 600
    )
    assert re.fullmatch("PEFT: .* times its speed", details(report)["speed.lora"].splitlines()[-1])
    lines = details(report)["speed.sparse"].splitlines()
    assert "tokens/s at the median" in lines[0]
    assert lines[1].startswith("snapshots of ")
    assert lines[lines.index("top kernels by time:") + 1].endswith("%  Gemm")
    for line, peer in zip(lines[-3:], ("eager PyTorch", "transformers", "compiled PyTorch"), strict=True):
        assert line.startswith(peer)
        assert line.endswith("times its speed")


def test_it_goes_on_after_a_check_that_hangs_and_one_that_crashes(muster: Muster, tmp_path: Path) -> None:
    engine = tmp_path / "engine"
    engine.write_text(f"""#!/bin/sh
cd {tmp_path}
mkdir hung 2>/dev/null && echo $$ >pid && exec sleep 1000
mkdir crashed 2>/dev/null && echo 'no such kernel' && kill -SEGV $$
exec {BIN}/muster-engine "$@"
""")
    engine.chmod(0o755)
    faulty = with_variables(muster, tmp_path, link_programs(tmp_path / "programs", engine))
    with faulty.start("selftest", "--check", "kernels", "--timeout", 20) as running:
        assert running.stdout is not None
        assert running.stdout.readline() == "Testing Muster on CPU.\n"
        first = running.stdout.readline()
        assert running.poll() is None, "a result is shown as it comes"
        rest, errors = running.communicate(timeout=100)
    assert running.returncode == 1
    assert first.startswith("FAIL  kernels.fp32")
    assert "did not end in time" in first
    assert "signal 11" in rest
    assert "no such kernel" in rest
    assert "ok    kernels.fp16" in rest
    assert f"2 of 3 checks failed; their jobs and logs are in {tmp_path}/tmp/" in errors
    assert not is_alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"MUSTER_STAND_IN_CUDA_VERSION": "12040"}, "driver is for CUDA 12.4"),
        ({"MUSTER_STAND_IN_CAPABILITY": "7"}, "older than Ampere"),
    ],
)
def test_a_gpu_that_cannot_be_used_fails_rather_than_passes_on_the_cpu(
    muster: Muster, tmp_path: Path, variables: dict[str, str], cause: str
) -> None:
    report = with_variables(muster, tmp_path, stand_in_variables(tmp_path, gpus=1) | variables)("selftest", status=1)
    assert not report["passed"]
    assert cause in details(report)["machine"]
