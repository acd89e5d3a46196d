"""A disk that fills up under an output_dir or a node's cache, and later has room again."""

import random
import re
from pathlib import Path

from . import test_s3
from .cli import restored_step
from .cluster import Cluster
from .disks import small_disk
from .processes import wait_for
from .s3 import Relay, S3Server
from .specs import STEPS, tiny_job
from .test_checkpoints import steps_on_disk
from .test_s3 import fetch, remote_outcome
from .undisturbed import Undisturbed, finish

no_inherited_aws, relay, s3 = test_s3.no_inherited_aws, test_s3.relay, test_s3.s3

FULL = "No space left on device"
MIB = 1 << 20


def test_a_full_output_dir_keeps_its_checkpoint_and_catches_up(cluster: Cluster, undisturbed: Undisturbed) -> None:
    cluster.start_workers("a")
    with small_disk(cluster.folder / "runs", 16 * MIB) as disk:
        job = cluster.submit(tiny_job(checkpoint={"every": 10, "keep": 1}))
        job.until_checkpoint()

        def is_stuck() -> bool:
            # Again each time, since a checkpoint that is pruned leaves room for the next.
            disk.fill()
            return any(FULL in warning and "step" in warning for warning in job.status()["warnings"])

        wait_for("the warning", is_stuck)
        cluster.kill("a")
        disk.fill()
        stuck = job.status()
        saved = stuck["last_checkpoint_step"]

        # A recovery needs no room, and the job then takes all its steps and waits to save the last.
        cluster.start_workers("a")
        incident = job.until_recovered()["incidents"][0]
        assert (incident["restored_from"], restored_step(incident)) == ("checkpoint", saved)
        cluster.faults.release()
        job.until("the last step", lambda status: status["step"] == STEPS and FULL in str(status["warnings"]))
        assert max(steps_on_disk(stuck["output_dir"])) >= saved

        disk.clear()
        outcome = finish(cluster, job)
        outcome.assert_same(undisturbed(tiny_job()))
        assert job.status()["warnings"] == []
        assert steps_on_disk(outcome.output_dir, "*") == [STEPS]
        assert not list(outcome.output_dir.rglob("*.tmp"))


def test_staging_and_a_restore_wait_for_room(
    s3: S3Server, relay: Relay, cluster: Cluster, undisturbed: Undisturbed
) -> None:
    def until_waits(count: int) -> None:
        def complaints() -> list[str]:
            return re.findall(f"waiting for room: .*{FULL}", (cluster.folder / "a.log").read_text())

        wait_for("the worker to lack room", lambda: len(complaints()) >= count)

    spec = tiny_job(output_dir=s3.url("full"), data={"train": [s3.url("text/train.txt")]}, checkpoint={"every": 10})
    with small_disk(cluster.folder / "cache", 16 * MIB) as disk:
        job = cluster.submit(spec)
        disk.fill()
        cluster.start_workers("a")
        until_waits(1)
        disk.clear()
        assert job.until_checkpoint()["incidents"] == []

        cluster.kill("a")
        disk.fill()
        cluster.start_workers("a")
        until_waits(2)
        disk.clear()
        status = cluster.finish(job)
    assert [incident["restored_from"] for incident in status["incidents"]] == ["checkpoint"]
    assert not any("damaged" in event for event in job.events())
    remote_outcome(s3, status).assert_same(undisturbed(tiny_job()))


def test_an_object_too_large_for_the_cache_is_not_begun(s3: S3Server, relay: Relay, tmp_path: Path) -> None:
    url = s3.put("grows.txt", b"small")
    with small_disk(tmp_path / "cache", MIB):
        copy = Path(fetch(tmp_path, url).stdout.strip())
        s3.put("grows.txt", random.Random(1).randbytes(2 * MIB))
        refused = fetch(tmp_path, url)
        assert refused.returncode == 1
        for words in (url, f"{2 * MIB} bytes", str(tmp_path / "cache"), FULL, "MUSTER_CACHE_DIR"):
            assert words in refused.stderr
        assert relay.count("range: bytes=") == 1
        assert copy.read_bytes() == b"small"
