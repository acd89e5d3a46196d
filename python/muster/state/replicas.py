"""Finds a script's DistributedDataParallel wrappers, whose parameters need saving only once."""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def settle_buckets(wrapper: DistributedDataParallel) -> None:
    """DDP regroups its gradients after its first backward pass, and among three ranks the grouping decides the order
    of a sum. So the first step after a restart would round differently. A pass of zeros has it regroup before any."""
    if wrapper.find_unused_parameters or wrapper.static_graph or dist.get_world_size(wrapper.process_group) < 3:
        return
    parameters = [one for one in wrapper._module_parameters if one.requires_grad]
    sparse = any(getattr(module, "sparse", False) is True for module in wrapper.modules())
    if sparse or wrapper._has_rebuilt_buckets or any(one.grad is not None for one in parameters):
        return
    with torch.enable_grad():
        nothing = torch.stack([one.sum().float() for one in parameters]).sum() * 0
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        nothing.backward()
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
    for one in parameters:
        one.grad = None


class Replicas:
    """Knows the wrappers that exist, and those that are made before `stop_looking`."""

    def __init__(self, ranks: int) -> None:
        everything = gc.get_objects() if ranks > 1 else []
        found = [one for one in everything if issubclass(type(one), DistributedDataParallel)]
        # They take part in collectives, so every rank needs one order.
        found.sort(key=lambda one: [(name, value.shape) for name, value in one.named_parameters()])
        for wrapper in found:
            settle_buckets(wrapper)
        self._wrappers = weakref.WeakSet(found)
        self._ranks = ranks
        self._hook = nn.modules.module.register_module_module_registration_hook(self._notice)

    def _notice(self, parent: nn.Module, *_: object) -> None:
        if not isinstance(parent, DistributedDataParallel) or parent in self._wrappers:
            return

        def before_forward(wrapper: Any, _: object) -> None:
            if torch.is_grad_enabled():
                hook.remove()
                settle_buckets(wrapper)

        self._wrappers.add(parent)
        hook = parent.register_forward_pre_hook(before_forward)

    def stop_looking(self) -> None:
        self._hook.remove()

    def parameters(self) -> set[int]:
        """The ids of those that every rank should have alike. A communication hook may let them differ."""
        return {
            id(parameter)
            for wrapper in self._wrappers
            if not wrapper._comm_hooks and dist.get_world_size(wrapper.process_group) == self._ranks
            for parameter in wrapper._module_parameters
        }
