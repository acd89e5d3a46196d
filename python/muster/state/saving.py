"""Keeps a layout that suits every rank's state, and writes the state in it."""

import pickle
import zlib
from typing import Any

import torch

from .layout import Inventory, Layout, lay_out, saved_value, skeleton_path
from .objects import OWN_NAME, KeyPath, Objects
from .pieces import Parts, Piece, piece_of
from .ranks import Ranks
from .replicas import Replicas

PROBED_VALUES = 256


def room_for(size: int, spare: int) -> int:
    return 2 * size + spare


class Saver:
    """`capture`, then `agree` or `fits`, then `write`."""

    def __init__(self, objects: Objects, ranks: Ranks, replicas: Replicas) -> None:
        self._objects, self._ranks, self._replicas = objects, ranks, replicas
        self._replicated: set[int] | None = None
        self._inventory = Inventory([], {}, {})
        self._skeleton_room = 0
        self.layout: Layout | None = None

    def capture(self, step: int, random_state: dict[str, Any]) -> None:
        if self._replicated is None:
            self._replicated = self._replicas.parameters()
        self._captured = step, random_state
        rank = self._ranks.rank
        self._shared = {p: one for p, one in self._objects.parameters_by_path().items() if id(one) in self._replicated}

        def holder_of(path: KeyPath) -> int:
            return 0 if path in self._shared or path[:3] in self._shared else rank

        self._parts = Parts(self._objects.tree(), holder_of)
        self._skeleton = pickle.dumps((self._parts.skeleton, random_state), pickle.HIGHEST_PROTOCOL)
        # These are only for plain PyTorch, since the skeleton has them too.
        values = self._parts.values | {(OWN_NAME, "step"): step} if rank == 0 else {}
        self._values = {path: saved_value(value) for path, value in values.items()}

    def fits(self) -> bool:
        pieces, twins, rooms = self._inventory
        return (
            len(self._skeleton) <= self._skeleton_room
            and pieces[:-1] == list(self._parts.tensors)
            and twins == self._parts.twins()
            and rooms.keys() == self._values.keys()
            and all(len(self._values[path]) <= room for path, room in rooms.items())
        )

    def _probe(self) -> int:
        """Tells replicas that a script has let drift apart, as by stepping under `no_sync`."""
        trained = [one for one in self._shared.values() if one.requires_grad][-2:]
        samples = [one.detach().flatten()[:PROBED_VALUES].tolist() for one in trained]
        return zlib.crc32(repr(samples).encode())

    def agree(self) -> bool:
        """All ranks call it together. Returns whether there is a new layout."""
        probe = self._probe()
        misfit, highest, lowest = self._ranks.largest(not self.fits(), probe, -probe)
        if highest != -lowest:
            self._replicated = set()
            self.capture(*self._captured)
        elif not misfit:
            return False
        self._skeleton_room = room_for(len(self._skeleton), 1 << 16)
        rooms = {path: room_for(len(value), 256) for path, value in self._values.items()}
        self._inventory = Inventory([*self._parts.tensors, self._skeleton_piece()[0]], self._parts.twins(), rooms)
        self.layout = self._ranks.decide_on_first(self._inventory, lay_out)
        return True

    def _skeleton_piece(self) -> tuple[Piece, torch.Tensor]:
        padded = torch.frombuffer(bytearray(self._skeleton.ljust(self._skeleton_room, b"\0")), dtype=torch.uint8)
        return piece_of(skeleton_path(self._ranks.rank), padded, self._ranks.rank)

    def write(self, buffer: Any) -> None:
        assert self.layout is not None
        self.layout.write(buffer, self._parts.tensors | dict([self._skeleton_piece()]), self._values)

    def release(self) -> None:
        """A state_dict may have made copies."""
        del self._parts
