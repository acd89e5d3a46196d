"""An FSDP2 script with muster.State. It fits a small network to a wave, and prints a hash of its weights.

Kill a rank at any time, and the hash stays the same. It also runs with no Muster, and then saves to ./checkpoints:

torchrun --nproc-per-node 2 fsdp_train.py
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import muster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 63), nn.Tanh(), nn.Dropout(0.02), nn.Linear(63, 63), nn.Tanh(), nn.Linear(63, 1))
    for part in (model[3], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    torch.manual_seed(1 + dist.get_rank())

    state = muster.State(model=model, optimizer=optimizer, schedule=schedule)
    for step in range(state.step + 1, args.steps + 1):
        x = torch.rand(64, 1, device=device) * 6 - 3
        error = model(x) - x.sin()
        loss = error.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        state.commit(step, loss=loss, accuracy=(error.abs() < 0.1).float().mean(), total_steps=args.steps)

    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        assert isinstance(weight, DTensor)
        digest.update(repr(weight.full_tensor().tolist()).encode())
    print(f"weights {digest.hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
