"""Fills a script's objects from a snapshot or a checkpoint, which may have had another number of ranks."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from .layout import Index, note_in, own_path, view_of
from .objects import KeyPath, Objects
from .pieces import Gap, is_spread, key_of, map_leaves, piece_of


class MismatchError(Exception):
    """The saved state is not that of this script."""


class Loader:
    """Making it fetches all that it needs, and changes nothing. `fetch` gives a rank's file."""

    def __init__(self, objects: Objects, index: Index, rank: int, fetch: Callable[[int], torch.Tensor]) -> None:
        self._objects, self._index, self._fetch = objects, index, fetch
        self._files: dict[int, torch.Tensor] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._own_file = self._file(rank % index.ranks)
        skeleton, random_state, self._own = pickle.loads(note_in(self._own_file))
        # Two ranks must not draw the same numbers.
        self._random_state = random_state if rank < index.ranks else None
        if set(skeleton) != objects.names():
            raise MismatchError(f"it has {sorted(skeleton)}, but muster.State is given {sorted(objects.names())}")
        self._live: dict[KeyPath, Any] = {}
        map_leaves(objects.tree(), self._live.__setitem__)
        self._parameters = objects.parameters_by_path()
        self._tree = map_leaves(skeleton, lambda path, leaf: self._plan(path, leaf) if type(leaf) is Gap else leaf)

    def _file(self, rank: int) -> torch.Tensor:
        if rank not in self._files:
            self._files[rank] = self._fetch(rank)
        return self._files[rank]

    def _target(self, path: KeyPath, gap: Gap, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        live, parameter = self._live.get(path), self._parameters.get(path[:3])
        if isinstance(live, torch.Tensor) and live.shape == shape:
            in_place = self._objects.is_module(path[0]) and live.dtype == dtype
            return live if in_place else torch.empty_like(live, dtype=dtype)
        if path in self._parameters and isinstance(live, torch.Tensor):
            raise MismatchError(f"its {key_of(path)} has the shape {list(shape)}, not {list(live.shape)}")
        if parameter is not None and parameter.shape == shape and shape:
            return torch.empty_like(parameter.detach(), dtype=dtype)
        if gap.spread is not None:
            axes, placements = gap.spread
            for other in (parameter, *self._live.values()):
                mesh = other.device_mesh if other is not None and is_spread(other) else None
                if mesh is not None and mesh.mesh_dim_names == axes and mesh.ndim == len(placements):
                    from torch.distributed.tensor import empty

                    return empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
        return torch.empty(shape, dtype=dtype, device=gap.device)

    def _plan(self, path: KeyPath, gap: Gap) -> torch.Tensor:
        if path in self._own:
            stored = view_of(self._own_file, *self._own[path])
            live = self._live.get(path)
            return stored.to(live.device if isinstance(live, torch.Tensor) else gap.device, copy=True)
        key = key_of(own_path(gap.holder, path))
        key = key if key in self._index.entries else key_of(path)
        saved = self._index.entries[key]
        target = self._target(path, gap, saved.size, saved.properties.dtype)
        piece, local = piece_of(path, target, gap.holder)
        wanted = ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
        for read in create_read_items_for_chunk_list(key, saved, [wanted]) if piece.bytes else []:
            assert read.storage_index.index is not None
            chunk = saved.chunks[read.storage_index.index]
            rank, start = self._index.places[key, tuple(chunk.offsets)]
            source, place = view_of(self._file(rank), start, piece.dtype, tuple(chunk.sizes)), local.detach()
            for axis, length in enumerate(read.lengths):
                source = source.narrow(axis, read.storage_offsets[axis], length)
                place = place.narrow(axis, read.dest_offsets[axis], length)
            self._copies.append((place, source))
        return target

    def load(self) -> None:
        with torch.no_grad():
            for place, source in self._copies:
                place.copy_(source)
        self._objects.load(self._tree)
        if self._random_state is not None:
            self._objects.set_random_state(self._random_state)
