"""The script's objects as one tree of state, named as torch.distributed.checkpoint.state_dict names it."""

import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

KeyPath = tuple[str | int, ...]
# The checkpoint's own entries are below this name.
OWN_NAME = "muster"


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, DistributedDataParallel) else module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def renamed(state: dict[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    """An optimizer's state, with other names for its parameters."""
    groups = [group | {"params": [names[old] for old in group["params"]]} for group in state["param_groups"]]
    return state | {"state": {names[old]: value for old, value in state["state"].items()}, "param_groups": groups}


class Objects:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not objects or OWN_NAME in objects:
            raise TypeError(f"name what to keep, as in State(model=model), by any name but {OWN_NAME!r}")
        for name, one in objects.items():
            if not isinstance(one, torch.Generator) and not hasattr(one, "load_state_dict"):
                raise TypeError(f"{name} is a {type(one).__name__}; give it state_dict and load_state_dict methods")
        self._objects: dict[str, Any] = {
            name: unwrapped(one) if isinstance(one, nn.Module) else one for name, one in objects.items()
        }
        self._modules = {name: one for name, one in self._objects.items() if isinstance(one, nn.Module)}
        # Taken now, since FSDP2 puts others in their place during a step.
        self._parameters: dict[KeyPath, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        for name, module in self._modules.items():
            for key, parameter in module.named_parameters(remove_duplicate=False):
                key = key.replace("_checkpoint_wrapped_module.", "")
                self._parameters[name, key] = parameter
                self._names.setdefault(id(parameter), key if len(self._modules) == 1 else f"{name}.{key}")

    def _optimizers(self) -> Iterator[tuple[str, torch.optim.Optimizer, list[str]]]:
        for name, one in self._objects.items():
            if isinstance(one, torch.optim.Optimizer):
                yield name, one, [self._names.get(id(each), str(i)) for i, each in enumerate(parameters_of(one))]

    def tree(self) -> dict[str, Any]:
        """Its tensors are the objects' own, not copies."""
        tree = {
            name: {"state": one.get_state()} if isinstance(one, torch.Generator) else one.state_dict()
            for name, one in self._objects.items()
        }
        for name, _, names in self._optimizers():
            tree[name] = renamed(tree[name], dict(enumerate(names)))
        return tree

    def load(self, tree: Mapping[str, Any]) -> None:
        optimizers = {name: names for name, _, names in self._optimizers()}
        for name, one in self._objects.items():
            if isinstance(one, torch.Generator):
                one.set_state(tree[name]["state"])
            elif name in optimizers:
                self._load_optimizer(one, tree[name], optimizers[name])
            else:
                one.load_state_dict(tree[name])

    @staticmethod
    def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any], names: list[str]) -> None:
        saved_names = [name for group in saved["param_groups"] for name in group["params"]]
        if differing := sorted(set(saved_names) ^ set(names)):
            raise ValueError(f"the optimizer and its saved state do not both have the parameter {differing[0]}")
        optimizer.load_state_dict(renamed(saved, {name: i for i, name in enumerate(saved_names)}))
        for name, parameter in zip(saved_names, parameters_of(optimizer), strict=True):
            for key, value in saved["state"].get(name, {}).items():
                loaded = optimizer.state[parameter].get(key)
                # PyTorch has cast it to its parameter's type, which rounds fp32 state that is kept for bf16 weights.
                if isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                    optimizer.state[parameter][key] = value.to(loaded.device)

    def names(self) -> set[str]:
        return set(self._objects)

    def is_module(self, name: str | int) -> bool:
        return name in self._modules

    def is_trained(self, name: str | int) -> bool:
        return isinstance(self._objects[str(name)], (nn.Module, torch.optim.Optimizer))

    def parameters_by_path(self) -> dict[KeyPath, torch.Tensor]:
        """Where the tree has a parameter, or an optimizer's state for one."""
        found = dict(self._parameters)
        for name, optimizer, names in self._optimizers():
            found |= {(name, "state", key): one for key, one in zip(names, parameters_of(optimizer), strict=True)}
        return found

    def version(self) -> int:
        """Grows when a parameter is changed."""
        return sum(parameter._version for parameter in self._parameters.values())

    def _gpus(self) -> list[torch.device]:
        if not torch.cuda.is_initialized():
            return []
        used = {one.device.index for one in self._parameters.values() if one.is_cuda} or {torch.cuda.current_device()}
        return [torch.device("cuda", index) for index in sorted(used)]

    def random_state(self) -> dict[str, Any]:
        numpy = sys.modules.get("numpy.random")
        return {
            "python": random.getstate(),
            "numpy": numpy.get_state() if numpy else None,
            "torch": torch.get_rng_state(),
            "cuda": [torch.cuda.get_rng_state(gpu) for gpu in self._gpus()],
        }

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        if state["numpy"] is not None:
            import numpy.random

            numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for gpu, saved in zip(self._gpus() or [torch.device("cuda")], state["cuda"], strict=False):
            torch.cuda.set_rng_state(saved, gpu)
