"""A rank of a PyTorch peer. For each number on its input it takes that many steps, and prints a JSON line for each."""

import argparse
import json
import os
import sys
import time

import torch
from torch import distributed

from . import peer_layouts
from .peer_model import batches
from .workload import Workload

LAYOUTS = ("one_rank", "ddp", "fsdp", "pipeline", "tensor", "context")


def steps_wanted() -> int:
    """Rank 0 reads for all. 0 at the end of the input."""
    if not distributed.is_initialized():
        return int(sys.stdin.readline() or 0)
    count = torch.tensor(int(sys.stdin.readline() or 0) if distributed.get_rank() == 0 else 0)
    distributed.broadcast(count, 0)
    return int(count)


def count_parameters(model: torch.nn.Module, layout: str) -> int:
    count = torch.tensor(sum(weight.numel() for weight in model.parameters()))
    if layout == "pipeline":
        distributed.all_reduce(count)
    return int(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("workload", type=lambda text: Workload(**json.loads(text)))
    parser.add_argument("options", type=json.loads, help="of the layout's function")
    arguments = parser.parse_args()
    rank = int(os.environ.get("RANK", "0"))
    if arguments.layout != "one_rank":
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
        distributed.init_process_group("gloo")
    training = getattr(peer_layouts, arguments.layout)(arguments.workload, **arguments.options)
    optimizers, source = training.optimizers(), batches(arguments.workload)
    parameters = count_parameters(training.model, arguments.layout)

    while count := steps_wanted():
        for _ in range(count):
            start = time.perf_counter()
            training.model.zero_grad()
            norm = training.add_gradients(*next(source))
            for optimizer in optimizers:
                optimizer.step()
            facts = {"grad_norm": float(norm), "step_seconds": time.perf_counter() - start, "time": time.time()}
            assert norm.isfinite(), "a gradient was not finite"
            if rank == 0:
                print(json.dumps(facts | {"parameters": parameters}), flush=True)


if __name__ == "__main__":
    main()
