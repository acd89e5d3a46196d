"""Starting workers on other hosts: `muster launch`, and the Slurm script. Every host is this one, on loopback."""

import contextlib
import getpass
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from .cli import ROOT, Muster
from .cluster import Cluster
from .processes import DEADLINE_SECONDS, is_alive, send_signal, wait_for
from .specs import Json

SSHD = Path("/usr/sbin/sshd")

# Takes ssh's arguments, of which the last two are the host and the command.
STAND_IN_SSH = """#!/bin/sh
echo "$@" >>"$0.log"
shift $(($# - 2))
case $1 in
  down) echo "no route to host" >&2; exit 255 ;;
  silent) exec sleep 600 ;;
esac
echo "Welcome to $1"
exec sh -c "$2"
"""


def write_program(file: Path, text: str) -> Path:
    file.write_text(text)
    file.chmod(0o755)
    return file


@dataclass
class Launch:
    muster: Muster
    folder: Path
    ssh_flags: list[object]
    started: set[int] = field(default_factory=set)

    @property
    def remote_dir(self) -> Path:
        return self.folder / "it's a $HOME `dir`"

    def __call__(self, hosts: str, *flags: object, status: int = 0) -> dict[str, Json]:
        (self.folder / "hosts").write_text(hosts)
        places = ("--hostfile", self.folder / "hosts", "--remote-dir", self.remote_dir)
        common = ("--json", "--timeout", DEADLINE_SECONDS / 2, *self.ssh_flags)
        rows = json.loads(self.muster.run("launch", *places, *common, *flags, status=status).stdout)
        self.started |= {row["pid"] for row in rows if row["state"] in ("started", "joined")}
        return {row["host"]: row for row in rows}


@contextlib.contextmanager
def private_sshd(folder: Path) -> Iterator[list[object]]:
    """On a free port of loopback, with keys of its own. Gives the flags that reach it and read no other file."""
    if not SSHD.exists():
        pytest.skip(f"{SSHD} is not installed")
    if os.geteuid() == 0 and not Path("/run/sshd").is_dir():
        pytest.skip("as root, sshd needs the folder /run/sshd")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/host_key", "PidFile none", "StrictModes no"]
    settings += [f"AuthorizedKeysFile {folder}/user_key.pub", "AuthenticationMethods publickey"]
    (folder / "sshd_config").write_text("\n".join(settings) + "\n")
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    options = [f"Port={port}", f"User={getpass.getuser()}", f"IdentityFile={folder}/user_key", "IdentityAgent=none"]
    options += [f"UserKnownHostsFile={folder}/known_hosts", "HostName=127.0.0.1"]
    ssh = write_program(folder / "ssh", '#!/bin/sh\nexec ssh -F none "$@"\n')
    log = folder / "sshd.log"
    log.touch()
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        try:
            wait_for("sshd", lambda: "listening" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield ["--ssh", ssh, *(f"--ssh-option={option}" for option in options)]
        finally:
            server.terminate()


@pytest.fixture
def launch(request: pytest.FixtureRequest, cluster: Cluster, tmp_path: Path) -> Iterator[Launch]:
    with contextlib.ExitStack() as stack:
        if getattr(request, "param", None) == "sshd":
            flags = stack.enter_context(private_sshd(tmp_path))
        else:
            flags = ["--ssh", write_program(tmp_path / "ssh", STAND_IN_SSH)]
        launch = Launch(cluster.muster, tmp_path, flags)
        yield launch
        for pid in filter(is_alive, launch.started):
            send_signal(pid, signal.SIGKILL)


def states(rows: dict[str, Json]) -> list[str]:
    return [row["state"] for row in rows.values()]


def sleeper(folder: Path, ignoring: str = "HUP") -> list[object]:
    """Flags for a program in the worker's place, which makes FOLDER/ready once it ignores that signal."""
    program = f"#!/bin/sh\ntrap '' {ignoring}\n: >'{folder}/ready'\nexec sleep 600\n"
    return ["--no-wait", "--worker", write_program(folder / "sleeper", program)]


@pytest.mark.parametrize("launch", ["stand-in", "sshd"], indirect=True)
def test_workers_start_join_and_stop(launch: Launch, cluster: Cluster, tmp_path: Path) -> None:
    token = tmp_path / "worker.token"
    cluster.muster("token", "create", "nodes", "--role", "worker", "--to", token)
    hosts, note = "a slots=1\nb slots=2\n", 'it\'s$(no)`command`;"*"'
    start: list[object] = ["--worker-token-file", token, "--", "--device", "cpu", "--label", f"note={note}"]
    start += ["--state-dir", tmp_path / "{host}", "--cache-dir", tmp_path / "cache"]
    rows = launch(hosts, *start)
    pids = [row["pid"] for row in rows.values()]
    assert states(rows) == ["joined", "joined"]
    nodes = [(node["name"], node["slots"], node["pid"], node["labels"]) for node in cluster.muster("nodes")]
    assert nodes == [("a", 1, pids[0], {"note": note}), ("b", 2, pids[1], {"note": note})]

    secret = token.read_text().strip()
    shown = [Path(f"/proc/{pids[0]}/cmdline"), Path(f"/proc/{pids[0]}/environ"), *tmp_path.glob("ssh.log")]
    assert not any(secret.encode() in file.read_bytes() for file in shown)
    assert (launch.remote_dir / "a/token").stat().st_mode & 0o777 == 0o600

    assert [row["pid"] for row in launch(hosts, *start).values()] == pids
    assert states(launch(hosts, "--check")) == ["running", "running"]
    assert states(launch(hosts, "--stop")) == ["stopped", "stopped"]
    assert not any(map(is_alive, pids))
    assert not (launch.remote_dir / "a/token").exists()
    assert states(launch(hosts, "--check", status=1)) == ["stopped", "stopped"]


def test_each_failure_is_told_and_stops_no_other_host(launch: Launch, tmp_path: Path) -> None:
    rows = launch("down,a,::1", *sleeper(tmp_path), status=1)
    assert states(rows) == ["unreachable", "started", "started"]
    assert "no route to host" in rows["down"]["detail"]
    assert "no answer within" in launch("silent", "--check", "--timeout", 0.2, status=1)["silent"]["detail"]
    refused = launch("b", "--", "--no-such-flag", status=1)["b"]
    assert refused["state"] == "exited"
    assert "--no-such-flag" in refused["detail"]


def test_only_the_process_that_it_started_is_stopped(launch: Launch, tmp_path: Path) -> None:
    pid = launch("a", *sleeper(tmp_path, ignoring="TERM"))["a"]["pid"]
    wait_for("the program", (tmp_path / "ready").exists)
    pid_file = launch.remote_dir / "a/worker.pid"
    record = pid_file.read_text()
    # As if the number had since gone to a process with another start time.
    pid_file.write_text(f"{pid} 1 {record.split()[2]}\n")
    assert states(launch("a", "--stop", "--force")) == ["stopped"]
    assert is_alive(pid)

    pid_file.write_text(record)
    launch("a", "--stop", "--timeout", 0.5, status=1)
    assert is_alive(pid)
    assert states(launch("a", "--stop", "--force")) == ["stopped"]
    assert not is_alive(pid)


def test_slurm_script_has_the_worker_leave_before_the_limit(muster: Muster, tmp_path: Path) -> None:
    write_program(tmp_path / "srun", '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n')
    write_program(tmp_path / "muster-worker", '#!/bin/sh\nprintf "%s|" "$@"\nexec sleep 600\n')
    now = int(time.time())
    # The script's clock stands still, so that a slow machine cannot use up the allocation.
    write_program(tmp_path / "date", f"#!/bin/sh\necho {now}\n")
    slurm = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_JOB_END_TIME": str(now + 602)}
    env = muster.env | slurm | {"MUSTER_ADDR": "127.0.0.1:1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [str(ROOT / "deploy/slurm/workers.sbatch"), "tls hosts", "token", "--slots", "2"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False)
    assert done.stdout == "--name|n1|--tls-dir|tls hosts/n1|--token-file|token|--label|slurm-job=7|--slots|2|"
    assert done.returncode == 128 + signal.SIGTERM
