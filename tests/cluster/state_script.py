"""A training script for test_state.py, with all that a wrong restore would disturb. It takes `ddp` or `alone`.

It prints a hash of all its state. It waits after each step for as long as a file `hold-STEP` is in its output_dir.
"""

import hashlib
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

WAS_IMPORTED = "torch" in sys.modules

import numpy  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

import muster  # noqa: E402

STEPS = 60
FOLDER = Path(os.environ.get("MUSTER_OUTPUT_DIR", "."))


class Tally:
    """Each rank's own, which grows."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {"losses": [], 3: torch.zeros(2), "last": None}

    def state_dict(self) -> dict[Any, Any]:
        return self.values

    def load_state_dict(self, values: dict[Any, Any]) -> None:
        self.values = values


def main() -> None:
    mode = sys.argv[1]
    unseeded = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    start = {"warm": WAS_IMPORTED, "argv": sys.argv, "name": __name__, "path": sys.path[0], "unseeded": unseeded}
    print("start", json.dumps(start | {"restarts": os.environ.get("TORCHELASTIC_RESTART_COUNT")}))
    if mode == "ddp":
        dist.init_process_group("gloo")
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(0)
    width = int(os.environ.get("WIDTH", 301))
    # Large enough for several of DDP's buckets.
    layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.1), *(nn.Linear(width, width) for _ in range(5))]
    model = nn.Sequential(*layers, nn.Linear(width, 1))
    model[4].weight = model[3].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
    trained = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if mode == "ddp" else model
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(1 + rank)
    samples, tally = torch.Generator().manual_seed(rank), Tally()

    state = muster.State(
        model=model, optimizer=optimizer, schedule=schedule, samples=samples, tally=tally, save_every=25
    )
    for step in range(state.step + 1, STEPS + 1):
        x = torch.rand(16, 8, generator=samples) + random.random() + numpy.random.rand()
        loss = (trained(x) - x.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        tally.values["losses"].append(loss.item())
        tally.values[3] += loss.detach()
        tally.values["last"] = torch.full((1 + step // 20,), step)
        state.commit(step, loss=loss, tens=step // 10)
        if os.environ.get("FAIL_AFTER") == str(step):
            raise RuntimeError("as asked")
        if step == STEPS:
            print("committed the last step", flush=True)
        while (FOLDER / f"hold-{step}").exists():
            time.sleep(0.01)
        time.sleep(float(os.environ.get("PAUSE", 0)))

    everything = [[one.tolist() for one in model.state_dict().values()], tally.values, torch.rand(1)]
    print(f"end of rank {rank}: {hashlib.sha256(repr(everything).encode()).hexdigest()}")
    torch.save(model.state_dict(), FOLDER / f"model-{rank}.pt")
    if mode == "ddp":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
