"""Takes a tree of state apart into a rank's pieces of tensors, and a skeleton that says where they belong."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .objects import KeyPath

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """A box of a tensor. Ranks whose pieces are equal in all of this hold the same numbers."""

    path: KeyPath
    # The lowest of the ranks that hold the tensor together.
    holder: int
    dtype: torch.dtype
    shape: Shape
    offsets: Shape
    sizes: Shape

    @property
    def bytes(self) -> int:
        return torch.Size(self.sizes).numel() * self.dtype.itemsize


class Gap(NamedTuple):
    """Stands for a tensor in a skeleton."""

    holder: int
    device: str
    # Of a DTensor: the names of its mesh's axes, and its placements.
    spread: tuple[Any, Any] | None


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_spread(tensor: Any) -> bool:
    # Importing it takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@functools.cache
def box_of(shape: Shape, mesh: Any, placements: Any) -> tuple[int, Shape, Shape]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in placements):
        raise ValueError("a DTensor with a Partial placement cannot be kept; redistribute it first")
    sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
    return int(mesh.mesh.min()), tuple(offsets), tuple(sizes)


def piece_of(path: KeyPath, tensor: Any, holder: int) -> tuple[Piece, torch.Tensor]:
    """With its values. A DTensor knows its own holder."""
    shape = tuple(tensor.shape)
    if not is_spread(tensor):
        return Piece(path, holder, tensor.dtype, shape, (0,) * len(shape), shape), tensor
    holder, offsets, sizes = box_of(shape, tensor.device_mesh, tensor.placements)
    return Piece(path, holder, tensor.dtype, shape, offsets, sizes), tensor._local_tensor


def is_dense(value: object) -> bool:
    """Any other kind of tensor is pickled with the skeleton."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        assert isinstance(value, torch.Tensor)
        return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)
    return is_spread(value)


def has_parts(value: object) -> bool:
    """Whether torch.distributed.checkpoint would look inside it."""
    if isinstance(value, list):
        return any(isinstance(item, (torch.Tensor, Gap)) or has_parts(item) for item in value)
    return isinstance(value, dict)


def map_leaves(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if not has_parts(value):
        return change(path, value)
    # A copy keeps the container's type, and the versions that a module's state_dict carries.
    result = copy.copy(value)
    if isinstance(value, dict):
        for key, item in value.items():
            result[key] = map_leaves(item, change, (*path, str(key)))
    else:
        result[:] = [map_leaves(item, change, (*path, i)) for i, item in enumerate(value)]
    return result


class Parts:
    """`holder_of` gives the lowest rank that has the same plain tensor at a path."""

    def __init__(self, tree: dict[str, Any], holder_of: Callable[[KeyPath], int]) -> None:
        self.tensors: dict[Piece, torch.Tensor] = {}
        self.spread: set[Piece] = set()
        self.values: dict[KeyPath, Any] = {}

        def take(path: KeyPath, value: Any) -> Any:
            if not is_dense(value):
                self.values[path] = value
                return value
            piece, local = piece_of(path, value, holder_of(path))
            self.tensors[piece] = local
            if local is value:
                return Gap(piece.holder, local.device.type, None)
            self.spread.add(piece)
            return Gap(piece.holder, local.device.type, (value.device_mesh.mesh_dim_names, value.placements))

        self.skeleton = map_leaves(tree, take)

    def twins(self, pieces: list[Piece]) -> dict[Piece, Piece]:
        """Each that is an earlier one under another name, as tied weights are."""
        first: dict[object, Piece] = {}
        found = {}
        for piece in pieces:
            tensor = self.tensors[piece]
            twin = first.setdefault((tensor.device, tensor.data_ptr(), tensor.stride(), piece[1:]), piece)
            if twin is not piece:
                found[piece] = twin
        return found
