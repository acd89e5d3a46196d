"""The commands that share a cluster and show a job: fork, delete, cordon, watch, profile and the like."""

import csv
import fcntl
import json
import os
import pty
import re
import select
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import termios
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from .cli import BIN, Job, Muster
from .cluster import Cluster
from .processes import DEADLINE_SECONDS, wait_for
from .specs import tiny_job, write_job

LEAVE_SCREEN = "\x1b[?25h\x1b[?1049l"


class Terminal:
    """A pseudo-terminal, and all that was written to it."""

    def __init__(self) -> None:
        self.outer, self.inner = pty.openpty()
        self._written = b""

    def resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self.inner, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def text(self) -> str:
        while select.select([self.outer], [], [], 0)[0]:
            self._written += os.read(self.outer, 1 << 16)
        return self._written.decode(errors="replace")

    def last_frame(self) -> list[str]:
        frames = re.findall(r"\x1b\[H(.*?)\x1b\[J", self.text(), re.DOTALL)
        return re.sub(r"\x1b\[\d*[Km]", "", frames[-1]).split("\r\n") if frames else []

    def until(self, words: str) -> None:
        wait_for(f"{words!r} on the terminal", lambda: words in self.text())


@contextmanager
def watching(job: Job, **variables: str) -> Iterator[tuple[Terminal, subprocess.Popen[bytes]]]:
    terminal = Terminal()
    terminal.resize(100, 30)
    env = job.muster.env | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": ""} | variables
    tty = terminal.inner
    with subprocess.Popen([BIN / "muster", "watch", job.id], stdin=tty, stdout=tty, stderr=tty, env=env) as watch:
        try:
            yield terminal, watch
        finally:
            watch.kill()
            os.close(terminal.outer)
            os.close(terminal.inner)


def sample_numbers(job: Job, step: int) -> list[int]:
    return [sample["sample"] for sample in job.muster("data", "show", job.id, "--step", step)["samples"]]


def test_a_fork_goes_on_past_skipped_samples(cluster: Cluster) -> None:
    cluster.start_workers("a")
    parent = cluster.submit(tiny_job(train={"steps": 12}, checkpoint={"every": 4, "keep": 3}), paced=False)
    digest = cluster.finish(parent)["weights_digest"]
    steps = [checkpoint["step"] for checkpoint in parent("checkpoints")]
    refusal = cluster.muster.run("fork", parent.id, "--from-step", 99, status=2).stderr
    assert f"it has those of steps {', '.join(map(str, steps))}" in refusal
    start = steps[0]
    assert (
        "model.layers was 2"
        in cluster.muster.run("fork", parent.id, "--from-step", start, "--set", "model.layers=1", status=2).stderr
    )

    twin = Job(cluster.muster, parent("fork", "--from-step", start)["id"])
    skipping = Job(cluster.muster, parent("fork", "--from-step", start, "--skip-steps", start + 2)["id"])
    assert cluster.finish(twin)["weights_digest"] == digest
    ended = cluster.finish(skipping)
    assert ended["name"] == f"job-fork-{start}-2"
    assert ended["output_dir"] == f"{parent.status()['output_dir']}-fork-{start}-2"
    before, after = ([row["loss"] for row in job("metrics", "--after", start)] for job in (parent, skipping))
    assert after[0] == before[0]
    assert after[1] != before[1]
    assert sample_numbers(skipping, start + 2) == sample_numbers(parent, start + 3)

    for flags, words in (
        (("--skip-steps", start), f"no checkpoint before step {start}"),
        (("--skip-steps", start, "--from-step", start), "choose a step before"),
        (("--skip-steps", start + 1, "--set", "data.skip[0]=null"), "give either"),
        (("--from-step", start, "--set", "data.skip=[{first: 0, last: 5}]"), f"the samples up to {start * 6 - 1}"),
    ):
        assert words in cluster.muster.run("fork", parent.id, *flags, status=2).stderr


def test_samples_are_counted_through_a_change_of_batch(cluster: Cluster) -> None:
    cluster.start_workers("a")
    parent = cluster.submit(tiny_job(train={"steps": 4}), paced=False)
    cluster.finish(parent)
    halved = Job(cluster.muster, parent("fork", "--set", "train.steps=6", "--set", "train.global_batch=3")["id"])
    assert sample_numbers(halved, 5) == [24, 25, 26]
    cluster.finish(halved)
    assert sample_numbers(halved, 6) == [27, 28, 29]
    skipping = cluster.muster.run("fork", halved.id, "--set", "train.steps=8", "--skip-steps", "7-8")
    assert "without samples 30 to 35" in skipping.stderr


def test_waits_end_at_a_step_and_at_a_count_of_nodes(cluster: Cluster) -> None:
    token = cluster.folder / "late.token"
    with cluster.muster.start("nodes", "--wait", 1, "--json", "--token-file", token) as waiting:
        assert waiting.stderr is not None
        assert "cannot read the token" in waiting.stderr.readline()
        token.symlink_to(cluster.env["MUSTER_TOKEN_FILE"])
        cluster.start_workers("a")
        assert [node["name"] for node in json.loads(waiting.communicate(timeout=DEADLINE_SECONDS)[0])] == ["a"]
    assert "2 ready nodes" in cluster.muster.run("nodes", "--wait", 2, "--timeout", 0.1, status=1).stderr

    job = cluster.submit(tiny_job(train={"steps": 20}))
    assert 2 <= job("wait", "--step", 2)["step"] < 20
    cluster.faults.release()
    assert "completed before step 21" in cluster.muster.run("wait", job.id, "--step", 21, status=1).stderr
    assert cluster.muster("export", "job", "--to", cluster.folder / "exported")["step"] == 20
    assert "Rank 9 has written nothing" in cluster.muster.run("logs", job.id, "--rank", 9).stderr


def test_a_cordoned_node_takes_no_job_and_an_ended_job_is_deleted(cluster: Cluster) -> None:
    cluster.start_workers("a")
    assert cluster.muster("cordon", "a")["cordoned"]
    assert "READY, cordoned" in cluster.muster.run("nodes").stdout
    assert "nobody" in cluster.muster.run("cordon", "nobody", status=1).stderr
    job = cluster.submit({"command": ["sh", "-c", "exit 0"], "priority": -7}, paced=False)
    assert job.status()["state"] == "PENDING"
    assert re.search(rf"{job.status()['owner']} +-7 +PENDING", cluster.muster.run("jobs").stdout)
    cluster.muster.run("delete", job.id, status=1)

    assert not cluster.muster("uncordon", "a")["cordoned"]
    assert job("wait")["state"] == "COMPLETED"
    assert job("delete") == {"id": job.id}
    assert cluster.muster("jobs") == []


def test_run_ends_with_the_status_of_the_failed_rank(muster: Muster, tmp_path: Path) -> None:
    program = "import os, sys; sys.exit(int(os.environ['CODE']) if os.environ['RANK'] == '1' else 0)"
    spec = {"command": [sys.executable, "-c", program], "ranks": 2, "recovery": {"max_program_errors": 0}}
    file = write_job(tmp_path, "job", spec)
    assert muster("run", file, "--set", "env.CODE=42", status=42)["exit_status"] == 42
    assert muster("run", file, "--set", "env.CODE=0")["state"] == "COMPLETED"


def test_run_prints_a_link_that_signs_in(muster: Muster, tmp_path: Path) -> None:
    with muster.start("run", write_job(tmp_path, "job", {"command": ["sleep", "3600"]})) as run:
        try:
            assert run.stderr is not None
            link = next(line.split()[1] for line in run.stderr if line.startswith("Dashboard: "))
            page, fragment = link.split("#")
            assert page.startswith("http://127.0.0.1:")
            headers = {"Authorization": f"Bearer {fragment.rpartition('=')[2]}"}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            request = urllib.request.Request(f"{page.rstrip('/')}/api/v1/jobs/job", headers=headers)
            with direct.open(request, timeout=DEADLINE_SECONDS) as answer:
                assert json.load(answer)["name"] == "job"
            run.send_signal(signal.SIGINT)
            run.communicate(timeout=DEADLINE_SECONDS)
            assert run.returncode == 1
        finally:
            run.kill()


def test_watch_fits_the_terminal_and_restores_it(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(train={"steps": 1_000_000}), name="watched")
    job.until_step(2)
    with watching(job) as (terminal, watch):
        terminal.until("loss  step 1")
        assert re.search("[\u2801-\u28ff]", terminal.text())
        terminal.until("RANK  NODE")
        terminal.resize(50, 12)
        wait_for("a smaller picture", lambda: len(terminal.last_frame()) == 12)
        assert max(map(len, terminal.last_frame())) <= 50
        assert not termios.tcgetattr(terminal.inner)[3] & termios.ECHO

        cluster.kill("coordinator")
        terminal.until("does not answer")
        cluster.start_coordinator()
        wait_for("the job again", lambda: terminal.last_frame()[-1].startswith("q or Ctrl-C"))
        os.write(terminal.outer, b"q")
        terminal.until(LEAVE_SCREEN)
        assert watch.wait(DEADLINE_SECONDS) == 0
        assert termios.tcgetattr(terminal.inner)[3] & termios.ECHO
    with watching(job) as (terminal, watch):
        terminal.until("watched")
        watch.send_signal(signal.SIGTERM)
        terminal.until(LEAVE_SCREEN)
    with watching(job, NO_COLOR="1") as (terminal, watch):
        terminal.until("grad norm")
        assert "\x1b" not in terminal.text()


def test_watch_csv_and_profile_agree_with_the_job(cluster: Cluster) -> None:
    cluster.start_workers("a")
    job = cluster.submit(tiny_job(train={"steps": 1_000_000}, data={"eval": ["eval.txt"]}, eval={"every": 3}))
    job.until_step(3)
    trace = cluster.muster.run("profile", job.id, "--steps", 2).stdout.strip()
    assert "forward" in Path(trace).read_text()
    job.until("a time split", lambda status: status["time_split"]["forward"] > 0 and status["goodput"] > 0)
    status = cluster.muster.run("status", job.id).stdout
    for words in ("Time split", "Goodput", "FLOP/s over all ranks", "6 x active parameters", trace):
        assert words in status

    with cluster.muster.start("watch", job.id, "--json") as watch:
        try:
            assert watch.stdout is not None
            updates = [json.loads(watch.stdout.readline())]
            job("cancel")
            updates += map(json.loads, watch.stdout)
            assert watch.wait(DEADLINE_SECONDS) == 1
        finally:
            watch.kill()
    rows = job("metrics")
    assert updates[-1]["job"]["state"] == "CANCELLED"
    assert {row["step"]: row["loss"] for update in updates for row in update["metrics"]} == {
        row["step"]: row["loss"] for row in rows
    }
    piped = cluster.muster.run("watch", job.id, status=1).stdout
    assert f"step {rows[-1]['step']}  loss {rows[-1]['loss']:.4f}" in piped
    assert "\x1b" not in piped

    table = list(csv.DictReader(cluster.muster.run("metrics", job.id, "--csv").stdout.splitlines()))
    assert [float(row["loss"]) for row in table] == [row["loss"] for row in rows]
    assert [float(row["eval_loss"] or 0) for row in table] == [row.get("eval_loss", 0) for row in rows]
    cluster.muster.run("profile", job.id, status=1)


def test_submit_plans_for_the_cluster(cluster: Cluster) -> None:
    auto = write_job(cluster.folder, "auto", tiny_job(parallel="auto", train={"steps": 2}))
    assert "no ready node" in cluster.muster.run("submit", auto, status=1).stderr
    cluster.start_workers("a", "b")
    planned = cluster.muster.run("plan", auto).stdout
    assert planned.startswith("For 2 x 1 CPU slots")
    taken = cluster.muster("check", auto, *shlex.split(planned.splitlines()[-1]))
    job = Job(cluster.muster, cluster.muster("submit", auto)["id"])
    layout = cluster.finish(job)["parallel"]
    assert not layout.get("auto")
    assert layout == taken["parallel"]
    assert layout["data"] * layout["pipeline"] == 2
    # Too wide to be placed, so nothing tries to build it.
    huge = tiny_job(model={"layers": 400, "hidden": 65536}, parallel={"data": 3})
    assert "may not fit" in cluster.muster.run("submit", write_job(cluster.folder, "huge", huge)).stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("muster cor", ["cordon"]),
        ("muster data ", ["prepare", "show"]),
        ("muster --json data show --st", ["--step"]),
        ("muster metrics run --cs", ["--csv"]),
    ],
)
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(muster: Muster, shell: str, line: str, expected: list[str]) -> None:
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    words = " ".join(f"'{word}'" for word in line.split(" "))
    ask = {
        "bash": f'COMP_WORDS=({words}); COMP_CWORD={line.count(" ")}; _muster; printf "%s\\n" "${{COMPREPLY[@]}}"',
        # zsh offers words only inside its line editor, so a stand-in prints them.
        "zsh": f"_describe() {{ print -rl -- ${{(M)${{(P)2}}:#$PREFIX*}} }}; words=({words}); "
        "CURRENT=$#words; PREFIX=$words[-1]; _muster",
        "fish": f"complete -C '{line}'",
    }[shell]
    script = ("compdef() {}\n" if shell == "zsh" else "") + muster.run("completion", shell).stdout + ask
    done = subprocess.run([shell, "-c", script], capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=True)
    assert done.stderr == ""
    assert [re.split("[:\t]", offer)[0] for offer in done.stdout.splitlines()] == expected
