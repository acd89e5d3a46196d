"""Keeps a layout that suits every rank's state, and writes the state in it."""

import dataclasses
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .layout import Inventory, Layout, lay_out, saved_value
from .objects import OWN_NAME, KeyPath, Objects
from .pieces import Parts, Piece
from .ranks import Ranks
from .replicas import Replicas

PROBED_VALUES = 256
# Buffers can be used again while their size stays, though the note's does not.
BUFFER_STEP = 1 << 18


@dataclasses.dataclass
class Capture:
    """It refers to the objects' own tensors, so it lasts no longer than a commit."""

    step: int
    random_state: dict[str, Any]
    parts: Parts
    inventory: Inventory
    replicated: list[torch.Tensor]


class Saver:
    """`capture`, then `agree` or `fits`, then `write`."""

    def __init__(self, objects: Objects, ranks: Ranks, replicas: Replicas) -> None:
        self._objects, self._ranks, self._replicas = objects, ranks, replicas
        self._replicated: set[int] | None = None
        self._inventory: Inventory | None = None
        self._agreed = Layout()
        # The agreed layout with the rank's own part, and what that was made for.
        self._layout: Layout | None = None
        self._own_pieces: list[Piece] = []
        self._rooms: dict[KeyPath, int] = {}
        # Each value's pickle, and the form that plain PyTorch reads, which takes far longer to make.
        self._values: dict[KeyPath, tuple[bytes, bytes]] = {}
        self.buffer_bytes = BUFFER_STEP

    def forget_replicas(self) -> None:
        """The next capture asks for them again, since the script may have wrapped its model meanwhile."""
        self._replicated = None

    def capture(self, step: int, random_state: dict[str, Any]) -> Capture:
        if self._replicated is None:
            self._replicated = self._replicas.parameters()
        shared = {path: one for path, one in self._objects.parameters_by_path().items() if id(one) in self._replicated}
        rank = self._ranks.rank
        parts = Parts(self._objects.tree(), lambda path: 0 if path[:3] in shared else rank)
        pieces = [piece for piece in parts.tensors if piece in parts.spread or self._objects.is_trained(piece.path[0])]
        return Capture(step, random_state, parts, Inventory(pieces, parts.twins(pieces)), list(shared.values()))

    def fits(self, capture: Capture) -> bool:
        return capture.inventory == self._inventory

    def agree(self, capture: Capture) -> bool:
        """All ranks call it together. Returns whether there is a new layout."""
        # A script may let its replicas drift apart, as by stepping under `no_sync`.
        trained = [one for one in capture.replicated if one.requires_grad][-2:]
        probe = zlib.crc32(repr([one.detach().flatten()[:PROBED_VALUES].tolist() for one in trained]).encode())
        misfit, highest, lowest = self._ranks.largest(not self.fits(capture), probe, -probe)
        if highest != -lowest:
            self._replicated = set()
            vars(capture).update(vars(self.capture(capture.step, capture.random_state)))
        elif not misfit:
            return False
        self._inventory, self._layout = capture.inventory, None
        self._agreed = self._ranks.decide_on_first(capture.inventory, lay_out)
        return True

    def _saved_values(self, capture: Capture) -> dict[KeyPath, bytes]:
        """These are only for plain PyTorch, since the note has them too."""
        before, self._values = self._values, {}
        for path, value in (capture.parts.values | {(OWN_NAME, "step"): capture.step}).items():
            pickled = pickle.dumps(value)
            known = before.get(path)
            self._values[path] = known if known and known[0] == pickled else (pickled, saved_value(value))
        return {path: saved for path, (_, saved) in self._values.items()}

    def write(self, capture: Capture, borrow: Callable[[int], Any]) -> tuple[int, int]:
        """Returns the sizes of the data file and of the metadata file."""
        agreed = set(capture.inventory.pieces)
        own = [piece for piece in capture.parts.tensors if piece not in agreed]
        values = self._saved_values(capture) if self._ranks.rank == 0 else {}
        fit = values.keys() == self._rooms.keys() and all(
            len(values[path]) <= room for path, room in self._rooms.items()
        )
        if self._layout is None or own != self._own_pieces or not fit:
            self._own_pieces, self._rooms = own, {path: len(value) * 5 // 4 + 64 for path, value in values.items()}
            self._layout = self._agreed.extended(own, self._rooms)
        layout = self._layout
        places = {piece.path: (layout.pieces[piece], piece.dtype, piece.sizes) for piece in own}
        note = pickle.dumps((capture.parts.skeleton, capture.random_state, places), pickle.HIGHEST_PROTOCOL)
        sizes = layout.data_bytes(note), len(layout.metadata)
        self.buffer_bytes = -(-sum(sizes) // BUFFER_STEP) * BUFFER_STEP
        layout.write(borrow(self.buffer_bytes), capture.parts.tensors, values, note)
        return sizes
