"""One of two data ranks, which trains until it is killed: `peer_rank torchrun|torchft|state FOLDER [SIZE]`.

It adds a JSON line to FOLDER/events.jsonl when it is ready to step, after each step, and after each save.
"""

import datetime
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch._C._distributed_c10d import GradBucket, PrefixStore
from torch.distributed.rendezvous import rendezvous

import muster
from muster.peers.models import Model, make_optimizer

from .peer_layouts import DDP_OPTIONS, RANKS, ddp, replicated
from .peer_model import batches
from .workload import BY_SIZE, REFERENCE

# About the best intervals for a kill every 15 to 60 s, by Young's formula. The larger models save at every step.
SAVE_EVERY = {"1M": 20}


def note(folder: Path, rank: int, event: str, **facts: float) -> None:
    with (folder / "events.jsonl").open("a") as events:
        events.write(
            json.dumps({"event": event, "rank": rank, "pid": os.getpid(), "time": time.time(), **facts}) + "\n"
        )


def pin(rank: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)


def join_ranks() -> int:
    rank = int(os.environ["RANK"])
    pin(rank)
    # The agent's store outlives a restart, so each attempt needs keys of its own.
    store, _, _ = next(rendezvous("env://"))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    return rank


def train_with_checkpoints(folder: Path, size: str = "17M") -> None:
    rank = join_ranks()
    training = ddp(BY_SIZE[size])
    model, optimizer = training.model, make_optimizer(training.model)
    checkpoint, step = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    note(folder, rank, "ready")
    for batch in batches(BY_SIZE[size]):
        optimizer.zero_grad()
        training.add_gradients(*batch)
        optimizer.step()
        step += 1
        note(folder, rank, "step", step=step)
        if rank == 0 and step % SAVE_EVERY.get(size, 1) == 0:
            start = time.perf_counter()
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, folder / "draft.pt"
            )
            note(folder, rank, "save", seconds=time.perf_counter() - start)
            (folder / "draft.pt").replace(checkpoint)


def train_with_state(folder: Path, size: str) -> None:
    """The same script as a job of Muster's."""
    distributed.init_process_group("gloo")
    rank, training = distributed.get_rank(), ddp(BY_SIZE[size])
    optimizer, source = make_optimizer(training.model), batches(BY_SIZE[size])
    state = muster.State(model=training.model, optimizer=optimizer)
    note(folder, rank, "ready")
    for step, batch in enumerate(source, state.step + 1):
        optimizer.zero_grad()
        training.add_gradients(*batch)
        optimizer.step()
        # So that a commit's time is not that of waiting for the other rank's step.
        distributed.barrier()
        start = time.perf_counter()
        state.commit(step)
        note(folder, rank, "step", step=step, seconds=time.perf_counter() - start)


def reduce_through_manager(manager: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The manager notes a failure, and then refuses to commit the step."""
    manager.allreduce(bucket.buffer()).wait()
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def train_with_torchft(folder: Path) -> None:
    """Each rank is a replica group. Both must be there for a step, so that the global batch stays the same."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.process_group import ProcessGroupDummy

    rank = int(os.environ["REPLICA_GROUP_ID"])
    pin(rank)
    model = Model(REFERENCE)
    inner = make_optimizer(model)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    timeout = datetime.timedelta(seconds=30)
    group = torchft.ProcessGroupGloo(timeout=timeout)
    manager = torchft.Manager(
        pg=group,
        min_replica_size=RANKS,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
        use_async_quorum=False,
        timeout=timeout,
        checkpoint_transport=PGTransport(group, timeout=timeout, device=torch.device("cpu")),
    )
    # As torchft.DistributedDataParallel, whose own hook asserts once a reduction has failed and so ends the survivor.
    parallel = torch.nn.parallel.DistributedDataParallel(
        model, process_group=ProcessGroupDummy(0, 1), find_unused_parameters=True, **DDP_OPTIONS
    )
    parallel.register_comm_hook(manager, reduce_through_manager)
    training, optimizer = (
        replicated(REFERENCE, parallel, lambda rows: rows.chunk(RANKS)[rank]),
        torchft.Optimizer(manager, inner),
    )
    note(folder, rank, "ready")
    for batch in batches(REFERENCE):
        optimizer.zero_grad()
        before = manager.current_step()
        training.add_gradients(*batch)
        optimizer.step()
        if manager.current_step() > before:
            note(folder, rank, "step", step=manager.current_step())


if __name__ == "__main__":
    if sys.argv[1] == "torchft":
        train_with_torchft(Path(sys.argv[2]))
    else:
        (train_with_state if sys.argv[1] == "state" else train_with_checkpoints)(Path(sys.argv[2]), *sys.argv[3:])
