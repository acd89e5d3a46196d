"""Decides which steps are snapshotted and checkpointed, by the rules that a model job's engines follow."""

import time
from typing import NamedTuple

from .store import Status, Terms

MOST_UNWRITTEN = 2


class Objections(NamedTuple):
    """A rank's own. With the largest of each over the ranks, they all decide alike."""

    not_held: int
    failed: int
    over_budget: int
    writer_busy: int


def passed_multiple(period: int, since: int, step: int) -> bool:
    return period > 0 and step // period > since // period


class Cadence:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self.checkpoint_step = terms.checkpoint_step
        self._unwritten: list[int] = []
        # Of the newest snapshot.
        self._step: int | None = None
        self._held, self._failed, self._secured = True, False, False
        self._taken_at = self._cost_seconds = 0.0

    def objections(self, status: Status) -> Objections:
        if not self._held and status.held_step == self._step:
            self._held = True
            self._cost_seconds += status.held_cost_seconds
        self._unwritten = [step for step in self._unwritten if step > status.written_step]
        allowance = self._terms.snapshot_budget * (time.monotonic() - self._taken_at)
        busy = len(self._unwritten) >= MOST_UNWRITTEN
        return Objections(not (self._held or self._failed), self._failed, self._cost_seconds > allowance, busy)

    def newly_secured(self, objections: Objections) -> int | None:
        """The step of a snapshot that every rank and buddy now holds."""
        if self._step is None or self._secured or objections.not_held or objections.failed:
            return None
        self._secured = True
        return self._step

    def wants_checkpoint(self, step: int, objections: Objections) -> bool:
        return passed_multiple(self._terms.checkpoint_every, self.checkpoint_step, step) and not objections.writer_busy

    def wants_snapshot(self, step: int, objections: Objections) -> bool:
        period = self._terms.snapshot_every
        if objections.not_held or period == 0:
            return False
        if period is None:
            return not objections.over_budget
        return self._step is None or passed_multiple(period, self._step, step)

    def note(self, step: int, checkpoint: bool, cost_seconds: float | None) -> None:
        """With no cost, this rank could not take it, and the next try comes a second later."""
        self._step, self._taken_at = step, time.monotonic()
        self._held, self._failed, self._secured = False, cost_seconds is None, False
        self._cost_seconds = self._terms.snapshot_budget if cost_seconds is None else cost_seconds
        if checkpoint:
            self.checkpoint_step = step
            self._unwritten.append(step)
