"""An ordinary DistributedDataParallel script, which knows nothing of Muster. It fits a small network to a wave.

torchrun --nproc-per-node 2 ddp_train.py --checkpoint runs/ddp/state.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    done = 0
    if args.checkpoint.exists():
        state = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        print(f"resuming after step {done}")
    replicated = nn.parallel.DistributedDataParallel(model)

    for step in range(done + 1, args.steps + 1):
        samples = torch.Generator().manual_seed(step * world_size + rank)
        x = (torch.rand(64, 1, generator=samples) * 6 - 3).to(device)
        loss = (replicated(x) - x.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % args.save_every == 0 or step == args.steps):
            args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            draft = args.checkpoint.with_suffix(".tmp")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(args.checkpoint)
            print(f"step {step}: loss {loss.item():.6f}, saved")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
