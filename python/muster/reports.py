"""Tells the worker of a step, as docs/command-jobs.md describes."""

import json
import os
import stat
from collections.abc import Mapping
from typing import SupportsFloat, SupportsIndex


def as_numbers(values: Mapping[str, SupportsFloat | None]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        try:
            if value is not None:
                numbers[name] = float(getattr(value, "item", value.__float__)())
        except (AttributeError, RuntimeError, TypeError, ValueError):
            raise TypeError(f"{name} is {value!r:.80}, but only single numbers can be reported") from None
    return numbers


def report(step: SupportsIndex, **values: SupportsFloat | None) -> None:
    """Reports a finished step, with its `loss` and any other numbers. Outside Muster it does nothing."""
    line = json.dumps({"step": step.__index__(), **as_numbers(values)}) + "\n"
    if "MUSTER_REPORT_FD" in os.environ:
        os.write(inherited_descriptor("MUSTER_REPORT_FD", stat.S_IFIFO), line.encode())


def inherited_descriptor(variable: str, kind: int) -> int:
    descriptor = int(os.environ[variable])
    try:
        if stat.S_IFMT(os.fstat(descriptor).st_mode) == kind:
            return descriptor
    except OSError:
        pass
    raise RuntimeError(
        f"{variable} names descriptor {descriptor}, which this process has not inherited; "
        "whatever starts it must pass that on, as `subprocess` does with `pass_fds`"
    )
