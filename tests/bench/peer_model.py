"""The reference workload in plain PyTorch, with fused attention and fused AdamW."""

import contextlib

import torch
from torch import Tensor, nn
from torch.nn import functional

from .workload import FFN, GLOBAL_BATCH, HEADS, HIDDEN, LAYERS, MICRO_BATCH, SEQ_LEN, VOCAB

HEAD_DIM = HIDDEN // HEADS
ANGLES = torch.outer(torch.arange(SEQ_LEN), 10000 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
COS, SIN = ANGLES.cos(), ANGLES.sin()


def rotate(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * COS - second * SIN, second * COS + first * SIN], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up, self.down = nn.Linear(HIDDEN, 2 * FFN, bias=False), nn.Linear(FFN, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


def make_model() -> nn.Module:
    torch.manual_seed(0)
    blocks = (Block() for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(VOCAB, HIDDEN), *blocks, nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, VOCAB, bias=False))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, fused=True)


def add_gradients(model: nn.parallel.DistributedDataParallel, ranks: int) -> None:
    """One rank's share of a step, reduced only with the last micro-batch, and clipped."""
    count = GLOBAL_BATCH // ranks // MICRO_BATCH
    for index in range(count):
        tokens = torch.randint(256, (MICRO_BATCH, SEQ_LEN + 1))
        with model.no_sync() if index < count - 1 else contextlib.nullcontext():
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            (loss / count).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
