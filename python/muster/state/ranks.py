"""What the ranks of a script tell each other, apart from its own collectives."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
U = TypeVar("U")


class Ranks:
    def __init__(self) -> None:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RuntimeError("call torch.distributed.init_process_group before muster.State")
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        # On the host, so that a commit never waits for a GPU's queue.
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None

    def largest(self, *numbers: int) -> list[int]:
        """Of each number, over the ranks."""
        if self._group is None:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values.tolist()

    def from_first(self, value: T) -> T:
        box = [value]
        if self._group is not None:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def decide_on_first(self, own: T, decide: Callable[[list[T]], list[U]]) -> U:
        """Rank 0 turns a value from each rank into an answer for each."""
        if self._group is None:
            return decide([own])[0]
        values: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(own, values, 0, self._group)
        box: list[Any] = [None]
        dist.scatter_object_list(box, decide(values) if values else None, 0, self._group)
        answer: U = box[0]
        return answer
