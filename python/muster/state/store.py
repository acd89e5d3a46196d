"""Where a rank's files are kept. proto/muster/v1/script.proto says what each request means."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import torch


class LostError(Exception):
    """The source is missing or damaged, and another may serve."""


class Source(NamedTuple):
    kind: str
    generation: int
    step: int


@dataclasses.dataclass
class Terms:
    # The best first.
    sources: list[Source]
    may_start_fresh: bool
    checkpoint_step: int
    checkpoint_every: int
    # None: as often as the budget allows.
    snapshot_every: int | None
    snapshot_budget: float


@dataclasses.dataclass
class Status:
    stop: bool = False
    held_step: int = 0
    held_cost_seconds: float = 0
    written_step: int = 0


class Store(Protocol):
    # For messages.
    place: str

    def open(self) -> Terms: ...

    def fetch(self, source: Source, rank: int) -> tuple[torch.Tensor, bytes]:
        """That rank's data file, and from rank 0 the metadata file. Raises LostError."""

    def restored(self, source: Source) -> None: ...

    def status(self) -> Status: ...

    def prepare(self, size: int) -> None:
        """Says that a buffer will be borrowed."""

    def borrow(self, size: int) -> Any:
        """Raises MemoryError."""

    def keep(self, step: int, data_bytes: int, metadata_bytes: int, checkpoint: bool) -> None:
        """Of the buffer that was borrowed last."""

    def tell(self, **request: object) -> None:
        """A request that has no reply."""
