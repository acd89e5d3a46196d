"""A private network of namespaces, whose links can be cut. It has no connection to the machine's own network."""

import functools
import secrets
import shutil
import subprocess
from typing import Self

HUB = "hub"


def _ip(*arguments: str) -> None:
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise OSError(f"ip {' '.join(arguments)}: {done.stderr.strip()}")


@functools.cache
def why_no_namespaces() -> str | None:
    if shutil.which("ip") is None:
        return "network namespaces need the `ip` program"
    try:
        with Network() as network:
            network.address("probe")
    except OSError as error:
        return f"network namespaces need root: {error}"
    return None


class Network:
    """Hosts are made on first use, and hang on a bridge in the host `HUB`."""

    def __init__(self) -> None:
        self._prefix = f"muster-{secrets.token_hex(4)}-"
        self._numbers: dict[str, int] = {}
        self._mends: list[tuple[str, ...]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for host in self._numbers:
            _ip("netns", "delete", self._prefix + host)

    def address(self, host: str) -> str:
        if host not in self._numbers:
            self._add(host)
        return f"10.77.0.{self._numbers[host]}"

    def launcher(self, host: str) -> list[str]:
        """Goes before a command, which then runs on that host under the launcher's own pid."""
        self.address(host)
        return ["ip", "netns", "exec", self._prefix + host]

    def unplug(self, host: str) -> None:
        self._run(HUB, "link", "set", self._port(host), "down")
        self._mends.append((HUB, "link", "set", self._port(host), "up"))

    def cut(self, first: str, second: str) -> None:
        """Drops what these two send each other. Both still reach everyone else."""
        for source, target in ((first, second), (second, first)):
            self._run(source, "route", "add", "blackhole", self.address(target))
            self._mends.append((source, "route", "delete", "blackhole", self.address(target)))

    def heal(self) -> None:
        while self._mends:
            self._run(*self._mends.pop())

    def _run(self, host: str, *arguments: str) -> None:
        _ip("-netns", self._prefix + host, *arguments)

    def _port(self, host: str) -> str:
        return f"port{self._numbers[host]}"

    def _add(self, host: str) -> None:
        if host != HUB:
            self.address(HUB)
        _ip("netns", "add", self._prefix + host)
        self._numbers[host] = len(self._numbers) + 1
        if host == HUB:
            self._run(HUB, "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge")
        else:
            port = self._port(host)
            self._run(HUB, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", self._prefix + host)
            self._run(HUB, "link", "set", port, "master", "eth0", "up")
        self._run(host, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
        self._run(host, "link", "set", "eth0", "up")
        self._run(host, "link", "set", "lo", "up")
