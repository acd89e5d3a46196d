"""The class that a script uses. docs/state.md is its manual."""

import atexit
import contextlib
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat, SupportsIndex

import torch

from ..reports import as_numbers, report
from . import standby
from .cadence import Cadence, Objections
from .folder_store import FolderStore
from .layout import Index
from .loading import Loader, MismatchError
from .objects import Objects
from .ranks import Ranks
from .replicas import Replicas
from .saving import Saver
from .store import LostError, Source, Store, Terms
from .worker_store import WorkerStore


def say(message: str) -> None:
    print(f"muster.State: {message}", file=sys.stderr)


class State:
    """Keeps objects that have a `state_dict`, and the rank's random generators, and restores whatever there is.

    Every rank makes one, as the last thing before its loop. `folder` and `save_every` count only outside Muster, where
    no job's `output_dir` and `checkpoint.every` take their place.
    """

    _worker_has_one = False

    def __init__(
        self, *, folder: str | os.PathLike[str] = "checkpoints", save_every: int = 100, **objects: Any
    ) -> None:
        self._objects = Objects(objects)
        self._ranks = Ranks()
        self._in_muster = "MUSTER_STATE_FD" in os.environ
        if State._worker_has_one:
            raise RuntimeError("a rank has one muster.State; give it all the objects")
        State._worker_has_one = self._in_muster
        self._store: Store = (
            WorkerStore() if self._in_muster else FolderStore(Path(folder), save_every, self._ranks.rank)
        )
        self._replicas = Replicas(self._ranks.size)
        self._saver = Saver(self._objects, self._ranks, self._replicas)
        terms = self._ranks.from_first(self._store.open())
        source = self._restore(terms)
        self._store.restored(source)
        terms.checkpoint_step = max(
            (one.step for one in terms.sources if one.kind == "checkpoint" and one.step <= source.step), default=0
        )
        self._cadence = Cadence(terms)
        self._pid = os.getpid()
        self._stepped = False
        self._mark(source.step)
        if self._ranks.largest(self._store.status().stop)[0]:
            self._stop()
        atexit.register(self._save_at_exit)
        if source.step > terms.checkpoint_step:
            # The snapshot may be of the last step, and then nothing is committed.
            self._agree_for_exit()

    @property
    def step(self) -> int:
        """The last step that was committed or restored, or 0."""
        return self._step

    def commit(self, step: SupportsIndex, *, checkpoint: bool = False, **values: SupportsFloat | None) -> None:
        """Every rank calls it after each step. It reports `values`, and snapshots or checkpoints when that is due.

        If the job is to stop, it saves and raises SystemExit.
        """
        step, numbers, ranks = step.__index__(), as_numbers(values), self._ranks
        if step <= self._step:
            raise ValueError(f"step {step} does not come after step {self._step}; count from state.step + 1")
        status = self._store.status()
        checkpoint = checkpoint or step == numbers.get("total_steps")
        counts = {name: numbers.pop(name) for name in numbers.keys() & {"total_steps"}}
        rank_with_numbers = ranks.rank if numbers else ranks.size
        own = (step, -step, -rank_with_numbers, status.stop, checkpoint, *self._cadence.objections(status))
        highest, lowest, reporter, stop, asked, *rest = ranks.largest(*own)
        if highest != -lowest:
            raise ValueError(f"ranks commit steps {-lowest} and {highest} together; all must commit the same steps")
        report(step, **counts, **(numbers if ranks.rank == -reporter else {}))
        self._mark(step)
        if not self._stepped:
            self._saver.forget_replicas()
        if stop:
            self._stop()
        self._protect(Objections(*rest), bool(asked))
        if not self._stepped:
            self._after_first_step()

    def _mark(self, step: int) -> None:
        self._step, self._version, self._random_state = step, self._objects.version(), self._objects.random_state()

    def _fail(self, reason: str) -> NoReturn:
        self._store.tell(fatal=reason)
        raise RuntimeError(reason)

    def _restore(self, terms: Terms) -> Source:
        for source in terms.sources:
            try:
                loader = self._fetch(source)
            except MismatchError as error:
                self._fail(
                    f"the {source.kind} of step {source.step} in {self._store.place} is not of this script: {error}; "
                    "choose another folder to start again"
                )
            if not self._ranks.largest(loader is None)[0] and loader is not None:
                loader.load()
                if self._ranks.rank == 0:
                    say(f"going on from the {source.kind} of step {source.step}")
                return source
        if not terms.may_start_fresh:
            self._fail(
                f"no snapshot or whole checkpoint is left in {self._store.place}; "
                "put a checkpoint back, or choose another output_dir to start again"
            )
        return Source("start", 0, 0)

    def _fetch(self, source: Source) -> Loader | None:
        """None if this rank cannot have all that it needs."""
        first: tuple[torch.Tensor, bytes] | None = None
        try:
            try:
                first = self._store.fetch(source, 0) if self._ranks.rank == 0 else None
            finally:
                metadata = self._ranks.from_first(first[1] if first else b"")

            def file_of(rank: int) -> torch.Tensor:
                return (first if first and rank == 0 else self._store.fetch(source, rank))[0]

            return Loader(self._objects, Index.parse(metadata), self._ranks.rank, file_of) if metadata else None
        except LostError as error:
            say(f"the {source.kind} of step {source.step} is lost: {error}")
            return None

    def _protect(self, objections: Objections, asked: bool) -> None:
        cadence = self._cadence
        secured = cadence.newly_secured(objections)
        if secured is not None:
            self._store.tell(secured=secured)
        checkpoint = asked or cadence.wants_checkpoint(self._step, objections)
        if checkpoint or cadence.wants_snapshot(self._step, objections):
            self._save(checkpoint)
        elif secured is not None:
            # By now the snapshot before the last is freed, so the next can have its memory.
            with contextlib.suppress(MemoryError):
                self._store.prepare(self._saver.buffer_bytes)

    def _save(self, checkpoint: bool, alone: bool = False) -> None:
        """`alone`: without a word to the other ranks, which may have gone."""
        saver, start, alone = self._saver, time.thread_time(), alone and self._ranks.size > 1
        capture = saver.capture(self._step, self._random_state)
        if alone and not saver.fits(capture):
            return say(
                f"step {self._step} is not saved, since the model or the optimizer has other tensors than at the last "
                "snapshot; give commit `total_steps`, or `checkpoint=True` at the last step"
            )
        if not alone and saver.agree(capture):
            start = time.thread_time()
        try:
            # A copy from a GPU takes time, and no processor's.
            waited = time.thread_time() - time.monotonic()
            self._store.keep(self._step, *saver.write(capture, self._store.borrow), checkpoint)
            end = time.monotonic() + waited if torch.cuda.is_initialized() else time.thread_time()
            self._cadence.note(self._step, checkpoint, end - start)
        except MemoryError as error:
            if checkpoint:
                raise
            say(f"no snapshot of step {self._step}: {error}")
            self._cadence.note(self._step, checkpoint, None)

    def _agree_for_exit(self) -> None:
        """So that there is a layout when the ranks can no longer talk."""
        self._saver.agree(self._saver.capture(self._step, self._random_state))

    def _after_first_step(self) -> None:
        self._stepped = True
        self._replicas.stop_looking()
        self._agree_for_exit()
        if self._in_muster:
            try:
                self._store.tell(standby={"arguments": sys.orig_argv, "command": standby.command()})
            except standby.UnsuitedError as error:
                say(f"a restart will import PyTorch anew, since {error}")

    def _stop(self) -> NoReturn:
        if self._step > self._cadence.checkpoint_step:
            self._save(checkpoint=True)
        self._store.tell(stopped=True)
        raise SystemExit(0)

    def _save_at_exit(self) -> None:
        if os.getpid() != self._pid or hasattr(sys, "last_value") or self._step == self._cadence.checkpoint_step:
            return
        if self._objects.version() != self._version:
            return say(f"step {self._step} is not saved, since the weights have changed after its commit")
        self._save(checkpoint=True, alone=True)
