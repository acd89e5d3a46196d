"""Lays state out as the files of torch.distributed.checkpoint, one for each rank.

A tensor there is what `torch.save` writes: its values in a frame that only its type and shape decide. So a layout
serves for as long as those stay, and saving is one copy of each tensor into its place.
"""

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


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def own_path(holder: int, path: KeyPath) -> KeyPath:
    """Where a tensor goes if a lower rank has another at its path."""
    return (OWN_NAME, f"rank-{holder}", *path)


def skeleton_path(rank: int) -> KeyPath:
    return own_path(rank, (OWN_NAME,))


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
    """What a rank has to save."""

    pieces: list[Piece]
    twins: dict[Piece, Piece]
    # The bytes to set aside for each value that is no tensor.
    rooms: dict[KeyPath, int]


@dataclasses.dataclass
class Layout:
    """One rank's file."""

    # Where each piece's values start.
    pieces: dict[Piece, int] = dataclasses.field(default_factory=dict)
    values: dict[KeyPath, int] = dataclasses.field(default_factory=dict)
    data_bytes: int = 0
    # Rank 0 alone has the metadata file.
    metadata: bytes = b""

    @property
    def bytes(self) -> int:
        return self.data_bytes + len(self.metadata)

    def write(self, buffer: Any, tensors: Mapping[Piece, torch.Tensor], values: Mapping[KeyPath, Any]) -> None:
        """Fills all of it, since the buffer may hold an earlier snapshot."""
        memory, end = torch.frombuffer(buffer, dtype=torch.uint8), 0

        def put(start: int, content: Any) -> None:
            nonlocal end
            buffer[end : start + len(content)] = b"\0" * (start - end) + content
            end = start + len(content)

        with torch.no_grad():
            for piece, start in self.pieces.items():
                before, after = frame_of(piece.dtype, piece.sizes)
                put(start - len(before), before)
                if piece.bytes:
                    view_of(memory, start, piece.dtype, piece.sizes).copy_(tensors[piece])
                end += piece.bytes
                put(end, after)
        for path, start in self.values.items():
            put(start, values[path])
        put(self.data_bytes, self.metadata)


class Index(NamedTuple):
    """The metadata file, with the rank and the start of each piece's values, by its key and offsets."""

    tensors: Mapping[str, Any]
    places: Mapping[tuple[str, Shape], tuple[int, int]]
    ranks: int

    @staticmethod
    def parse(content: bytes) -> "Index":
        metadata = pickle.loads(content)
        return Index(metadata.state_dict_metadata, *getattr(metadata, OWN_NAME))


def lay_out(inventories: list[Inventory]) -> list[Layout]:
    """A piece that several ranks hold goes to the one with the least to write."""
    layouts = [Layout() for _ in inventories]
    metadata = dcp.Metadata({}, planner_data={}, storage_data={}, storage_meta=dcp.StorageMeta(), version="1.0.0")
    places: dict[tuple[str, Shape], tuple[int, int]] = {}
    setattr(metadata, OWN_NAME, (places, len(layouts)))

    def take_room(rank: int, size: int) -> _StorageInfo:
        start = layouts[rank].data_bytes
        layouts[rank].data_bytes = aligned(start + size)
        return _StorageInfo(data_file(rank), start, size)

    def name(path: KeyPath, entry: Any) -> str:
        key = key_of(path)
        if metadata.planner_data.setdefault(key, path) != path:
            raise ValueError(f"two parts of the state would both be saved as {key}; rename one")
        metadata.state_dict_metadata.setdefault(key, entry)
        return key

    ranks_with: dict[Piece, list[int]] = {}
    twins: dict[Piece, Piece] = {}
    for rank, inventory in enumerate(inventories):
        twins |= inventory.twins
        for piece in inventory.pieces:
            ranks_with.setdefault(piece, []).append(rank)
    stored: dict[Piece, tuple[int, _StorageInfo]] = {}
    for piece in sorted(ranks_with, key=lambda one: (len(ranks_with[one]), -one.bytes)):
        if piece not in twins:
            rank = min(ranks_with[piece], key=lambda one: layouts[one].data_bytes)
            before, after = frame_of(piece.dtype, piece.sizes)
            stored[piece] = rank, take_room(rank, len(before) + piece.bytes + len(after))
            layouts[rank].pieces[piece] = stored[piece][1].offset + len(before)

    first_holders: dict[KeyPath, int] = {}
    for piece in ranks_with:
        first = first_holders.setdefault(piece.path, piece.holder) == piece.holder
        entry: Any = dcp.TensorStorageMetadata(dcp.TensorProperties(piece.dtype), torch.Size(piece.shape), [])
        key = name(piece.path if first else own_path(piece.holder, piece.path), entry)
        entry = metadata.state_dict_metadata[key]
        entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes)))
        written = twins.get(piece, piece)
        rank, metadata.storage_data[dcp.MetadataIndex(key, piece.offsets)] = stored[written]
        places[key, piece.offsets] = rank, layouts[rank].pieces[written]
    for path, room in inventories[0].rooms.items():
        if path not in first_holders:
            layouts[0].values[path] = layouts[0].data_bytes
            metadata.storage_data[dcp.MetadataIndex(name(path, dcp.BytesStorageMetadata()))] = take_room(0, room)
    content = pickle.dumps(metadata)
    layouts[0].metadata = content.ljust(aligned(len(content)), b"\0")
    return layouts
