"""A sample is a coordinator's databases and the output folder of its one paused job, with what was shown of them.

`python -m tests.formats.sample NAME` makes tests/formats/NAME with the programs in build/bin.
"""

import argparse
import contextlib
import gzip
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

from tests.cluster.cli import ROOT, Job, pids
from tests.cluster.cluster import COORDINATOR, Cluster
from tests.cluster.specs import Json, seeded_text, tiny_job

FORMATS = Path(__file__).resolve().parent
DATABASES = ("coordinator.db", "logs.db")
# Stored paths are absolute. This one is each process's current folder, so a sample works unchanged wherever it is put.
HERE = "/proc/self/cwd"
ADMIN_TOKEN = "the-token-of-a-sample"
JOB = "sample"


def show_all(cluster: Cluster) -> Json:
    commands = ("status", "events", "metrics", "checkpoints", "logs")
    return {command: cluster.muster(command, JOB) for command in commands} | {"tokens": cluster.muster("token", "list")}


def write_admin_token(folder: Path) -> None:
    (folder / COORDINATOR).mkdir()
    (folder / COORDINATOR / "admin.token").write_text(ADMIN_TOKEN)


def unpack(sample: Path, folder: Path) -> None:
    """Lays it out for a Cluster in that folder, which must be the current one."""
    shutil.copytree(sample, folder, dirs_exist_ok=True)
    write_admin_token(folder)
    for name in DATABASES:
        (folder / COORDINATOR / name).write_bytes(gzip.decompress((sample / f"{name}.gz").read_bytes()))


def train_and_pause(cluster: Cluster) -> Job:
    """Two shards, a recovery and a second token, so that every table has rows."""
    spec = tiny_job(
        name=JOB,
        output_dir=f"{HERE}/run",
        model={"layers": 1, "hidden": 4, "heads": 2, "kv_heads": 1, "ffn": 8, "tie_embeddings": True},
        data={"train": [f"{HERE}/train.txt"]},
        train={"steps": 80},
        optimizer={"lr": 0.02},
        parallel={"data": 2, "zero": 1},
        recovery={"snapshot_every": 1, "timeout_seconds": 3},
    )
    Path("train.txt").write_text(seeded_text(1, words=200))
    Path("job.json").write_text(json.dumps(spec, indent=1) + "\n")
    cluster.muster("token", "create", "screen", "--role", "viewer")
    cluster.start_workers("a", slots=2)
    cluster.faults.pace(cluster.engines, first=0.2)
    job = Job(cluster.muster, cluster.muster("submit", "job.json")["id"])
    os.kill(pids(job.until_snapshot(after=1))[1], signal.SIGKILL)
    job.until_recovered()
    assert job("pause")["state"] == "PAUSED"
    cluster.faults.release()
    return job


def make(sample: Path, folder: Path) -> None:
    write_admin_token(folder)
    with Cluster(folder) as cluster:
        job = train_and_pause(cluster)
        cluster.kill("a")
        shown = show_all(cluster)
        os.kill(cluster.pid(COORDINATOR), signal.SIGTERM)
        cluster.exit_status(COORDINATOR)
        files = {name: (cluster.state_dir / name).read_bytes() for name in DATABASES}
        kept = [Path("job.json"), Path("train.txt"), Path("run/metrics.jsonl"), *Path("run").glob("checkpoints/*/*")]
        files |= {str(path): path.read_bytes() for path in kept}

        cluster.start_coordinator()
        cluster.start_workers("a")
        job("resume")
        cluster.finish(job)
        files["shown.json"] = json.dumps(shown).encode() + b"\n"
        files["losses.json"] = json.dumps([row["loss"] for row in job("metrics")]).encode() + b"\n"

    for name, content in files.items():
        assert not any(os.fsencode(path) in content for path in (folder, ROOT)), f"{name} holds a path of this machine"
    shutil.rmtree(sample, ignore_errors=True)
    for name, content in files.items():
        path = sample / (f"{name}.gz" if name in DATABASES else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content, mtime=0) if name in DATABASES else content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[f"v{number}" for number in range(1, 100)], metavar="NAME", help="such as v1")
    sample = FORMATS / parser.parse_args().name
    with tempfile.TemporaryDirectory(prefix="muster-sample-") as folder, contextlib.chdir(folder):
        make(sample, Path(folder))


if __name__ == "__main__":
    main()
