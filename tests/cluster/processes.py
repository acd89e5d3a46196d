"""Waiting for conditions, and looking at processes through /proc."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

# Generous, since it only ends a test that has already failed.
DEADLINE_SECONDS = float(os.environ.get("MUSTER_TEST_DEADLINE", "120"))


def wait_for[T](what: str, probe: Callable[[], T | None], period: float = 0.02) -> T:
    """Returns the probe's first true value."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {DEADLINE_SECONDS:g} s for {what}")
        time.sleep(period)
    return value


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _state(pid: int) -> str:
    return _read(Path(f"/proc/{pid}/stat")).rpartition(") ")[2][:1]


def is_alive(pid: int) -> bool:
    return _state(pid) not in ("", "Z", "X")


def is_stopped(pid: int) -> bool:
    return _state(pid) == "T"


def children_of(pid: int) -> list[int]:
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return []
    return sorted({int(child) for thread in threads for child in _read(thread / "children").split()})


def descendants_of(pid: int) -> list[int]:
    return [found for child in children_of(pid) for found in (child, *descendants_of(child))]


def send_signal(pid: int, number: int) -> None:
    """For a process that may just have ended."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
