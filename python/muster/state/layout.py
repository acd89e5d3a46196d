"""Lays state out as the files of torch.distributed.checkpoint, one for each rank.

A tensor there is what `torch.save` writes: its values in a frame that only its type and shape decide. So a layout
serves for as long as those stay, and saving is one copy of each tensor into its place. A file has three parts:

1. Tensors that the ranks have agreed on: those of modules and optimizers, and all DTensors.
2. The rank's other tensors, and on rank 0 the values that are no tensors. The metadata names only rank 0's.
3. A note for the rank itself, which only this package reads, and then its length.
"""

import copy
import ctypes
import dataclasses
import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from .objects import OWN_NAME, KeyPath
from .pieces import Piece, Shape, key_of

ALIGNMENT = 64
LENGTH_BYTES = 8


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def own_path(holder: int, path: KeyPath) -> KeyPath:
    """Where a tensor goes if a lower rank has another at its path."""
    return (OWN_NAME, f"rank-{holder}", *path)


class FrameWriter(io.BytesIO):
    """Leaves out the stretch that `torch.save` skips."""

    values_start: int | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self.values_start = self.tell()
        return self.values_start


@functools.lru_cache(maxsize=4096)
def frame_of(dtype: torch.dtype, sizes: Shape) -> tuple[bytes, bytes]:
    """What stands before a tensor's values, and after them."""
    file = FrameWriter()
    with torch.serialization.skip_data():
        torch.save(torch.empty(sizes, dtype=dtype, device="cpu"), file)
    return file.getvalue()[: file.values_start or 0], file.getvalue()[file.values_start or 0 :]


def saved_value(value: Any) -> bytes:
    """In the format that ignores whatever follows it, so that a value may change its length."""
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def view_of(memory: torch.Tensor, start: int, dtype: torch.dtype, sizes: Shape) -> torch.Tensor:
    return memory[start : start + torch.Size(sizes).numel() * dtype.itemsize].view(dtype).view(sizes)


class Inventory(NamedTuple):
    """What a rank has for the first part of the files."""

    pieces: list[Piece]
    twins: dict[Piece, Piece]


class Index:
    """The metadata file. It also has the rank and the start of each piece's values, by its key and offsets."""

    def __init__(self, metadata: Any) -> None:
        self.metadata = metadata
        self.entries = metadata.state_dict_metadata
        self.places: dict[tuple[str, Shape], tuple[int, int]] = getattr(metadata, OWN_NAME)["places"]
        self.ranks: int = getattr(metadata, OWN_NAME)["ranks"]

    @staticmethod
    def empty(ranks: int) -> "Index":
        metadata = dcp.Metadata({}, planner_data={}, storage_data={}, storage_meta=dcp.StorageMeta(), version="1.0.0")
        setattr(metadata, OWN_NAME, {"places": {}, "ranks": ranks})
        return Index(metadata)

    @staticmethod
    def parse(content: bytes) -> "Index":
        return Index(pickle.loads(content))

    def format(self) -> bytes:
        content = pickle.dumps(self.metadata)
        return content.ljust(aligned(len(content)), b"\0")

    def _enter(self, path: KeyPath, entry: object) -> str:
        key = key_of(path)
        if self.metadata.planner_data.setdefault(key, path) != path:
            raise ValueError(f"two parts of the state would both be saved as {key}; rename one")
        self.entries.setdefault(key, entry)
        return key

    def add_piece(self, path: KeyPath, piece: Piece, rank: int, start: int) -> None:
        key = self._enter(
            path, dcp.TensorStorageMetadata(dcp.TensorProperties(piece.dtype), torch.Size(piece.shape), [])
        )
        self.entries[key].chunks.append(dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes)))
        before, after = map(len, frame_of(piece.dtype, piece.sizes))
        stored = _StorageInfo(data_file(rank), start - before, before + piece.bytes + after)
        self.metadata.storage_data[dcp.MetadataIndex(key, piece.offsets)] = stored
        self.places[key, piece.offsets] = rank, start

    def add_value(self, path: KeyPath, start: int, room: int) -> None:
        key = self._enter(path, dcp.BytesStorageMetadata())
        self.metadata.storage_data[dcp.MetadataIndex(key)] = _StorageInfo(data_file(0), start, room)


@dataclasses.dataclass
class Layout:
    """One rank's file, up to its note."""

    # Where each piece's values start.
    pieces: dict[Piece, int] = dataclasses.field(default_factory=dict)
    values: dict[KeyPath, int] = dataclasses.field(default_factory=dict)
    end: int = 0
    # Rank 0 alone has the metadata file.
    metadata: bytes = b""

    def add(self, piece: Piece) -> int:
        before, after = map(len, frame_of(piece.dtype, piece.sizes))
        self.pieces[piece] = self.end + before
        self.end = aligned(self.end + before + piece.bytes + after)
        return self.pieces[piece]

    def extended(self, pieces: list[Piece], rooms: Mapping[KeyPath, int]) -> "Layout":
        """With its second part. `rooms` has the bytes to set aside for each value."""
        layout = copy.copy(self)
        layout.pieces, layout.values = dict(self.pieces), {}
        starts = [layout.add(piece) for piece in pieces]
        if not self.metadata:
            return layout
        index = Index.parse(self.metadata)
        taken = set(index.metadata.planner_data.values())
        for piece, start in zip(pieces, starts, strict=True):
            if piece.path not in taken:
                index.add_piece(piece.path, piece, 0, start)
        for path, room in rooms.items():
            layout.values[path], layout.end = layout.end, aligned(layout.end + room)
            if path not in taken:
                index.add_value(path, layout.values[path], room)
        layout.metadata = index.format()
        return layout

    def data_bytes(self, note: bytes) -> int:
        return aligned(self.end + len(note) + LENGTH_BYTES)

    def write(
        self, buffer: Any, tensors: Mapping[Piece, torch.Tensor], values: Mapping[KeyPath, bytes], note: bytes
    ) -> None:
        """The data file, and then any metadata file. It leaves no gap, where an earlier snapshot would show."""
        memory, end = torch.frombuffer(buffer, dtype=torch.uint8), 0

        def put(start: int, content: bytes) -> None:
            nonlocal end
            buffer[end : start + len(content)] = bytes(start - end) + content
            end = start + len(content)

        with torch.no_grad():
            for piece, start in self.pieces.items():
                before, after = frame_of(piece.dtype, piece.sizes)
                put(start - len(before), before)
                if size := piece.bytes:
                    view_of(memory, start, piece.dtype, piece.sizes).copy_(tensors[piece])
                end += size
                put(end, after)
        for path, start in self.values.items():
            put(start, values[path])
        put(self.data_bytes(note) - LENGTH_BYTES - len(note), note + len(note).to_bytes(LENGTH_BYTES, "little"))
        put(end, self.metadata)


def note_in(file: torch.Tensor) -> bytes:
    end = len(file) - LENGTH_BYTES
    size = int.from_bytes(bytes(file[end:].tolist()), "little")
    if not 0 < size <= end:
        raise ValueError("a file of the checkpoint is cut short, or was not written by muster.State")
    return ctypes.string_at(file[end - size :].data_ptr(), size)


def lay_out(inventories: list[Inventory]) -> list[Layout]:
    """The first part of each file. A piece that several ranks hold goes to the one with the least to write."""
    layouts, index = [Layout() for _ in inventories], Index.empty(len(inventories))
    ranks_with: dict[Piece, list[int]] = {}
    twins: dict[Piece, Piece] = {}
    for rank, inventory in enumerate(inventories):
        twins |= inventory.twins
        for piece in inventory.pieces:
            ranks_with.setdefault(piece, []).append(rank)
    places: dict[Piece, tuple[int, int]] = {}
    for piece in sorted(ranks_with, key=lambda one: (len(ranks_with[one]), -one.bytes)):
        if piece not in twins:
            rank = min(ranks_with[piece], key=lambda one: layouts[one].end)
            places[piece] = rank, layouts[rank].add(piece)
    first_holders: dict[KeyPath, int] = {}
    for piece in ranks_with:
        first = first_holders.setdefault(piece.path, piece.holder) == piece.holder
        path = piece.path if first else own_path(piece.holder, piece.path)
        index.add_piece(path, piece, *places[twins.get(piece, piece)])
    layouts[0].metadata = index.format()
    return layouts
