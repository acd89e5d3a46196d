"""Muster's models in PyTorch, with fused attention, fused projections and fused AdamW."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .shape import LEARNING_RATE, Shape


class FeedForward(nn.Module):
    def __init__(self, hidden: int, ffn: int) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Linear(hidden, 2 * ffn, bias=False), nn.Linear(ffn, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(swiglu(self.gate_up(x)))
        return result


class Experts(nn.Module):
    """Those of hy_v3, as one grouped product."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.gate_up = nn.Parameter(torch.empty(shape.experts, 2 * shape.expert_ffn, shape.hidden))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.expert_ffn))
        self.shared = FeedForward(shape.hidden, shape.expert_ffn)
        self.compute_type = torch.bfloat16 if shape.precision == "bf16" else torch.float32

    def multiply(self, rows: Tensor, ends: Tensor) -> Tensor:
        up = functional.grouped_mm(rows, self.gate_up.to(self.compute_type).mT, offs=ends)
        return functional.grouped_mm(swiglu(up), self.down.to(self.compute_type).mT, offs=ends)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            weights, choices = self.router(tokens.float()).sigmoid().topk(self.top_k)
        experts, order = choices.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.down), device=x.device), right=True, out_int32=True)
        # The compiler takes a grouped product only in bf16.
        multiply: Any = self.multiply if self.compute_type == torch.bfloat16 else torch.compiler.disable(self.multiply)
        outputs = multiply(tokens.to(self.compute_type)[order // self.top_k], ends)[order.argsort()]
        shares = (weights / weights.sum(1, keepdim=True)).to(self.compute_type)
        routed = (outputs.unflatten(0, choices.shape) * shares[..., None]).sum(1)
        result: Tensor = routed.view_as(x) + self.shared(x)
        return result


class LlamaBlock(nn.Module):
    """Also hy_v3's. It counts heads by their width, so that it also works on a tensor rank's share."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, sparse: bool) -> None:
        super().__init__()
        hidden = shape.hidden
        self.head_dim, self.queries_per_key = hidden // shape.heads, shape.heads // shape.key_heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.qkv = nn.Linear(hidden, hidden + 2 * shape.key_heads * self.head_dim, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.head_dim, 1e-5) if shape.family == "hy_v3" else nn.Identity() for _ in range(2)
        )
        self.mlp = Experts(shape) if sparse else FeedForward(hidden, shape.ffn)
        wavenumbers = 10000 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(shape.seq_len), wavenumbers)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        cos, sin = self.cos.to(x.dtype), self.sin.to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (-1, self.head_dim))
        keys = heads.size(2) // (self.queries_per_key + 2)
        q, k, v = heads.split([keys * self.queries_per_key, keys, keys], 2)
        x = x + self.out(attend(self.rotate(self.q_norm(q)), self.rotate(self.k_norm(k)), v))
        result: Tensor = x + self.mlp(self.mlp_norm(x))
        return result


class Gpt2Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        hidden, ffn = shape.hidden, shape.ffn
        self.heads = shape.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, ffn), nn.Linear(ffn, hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).unbind(2)))
        result: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))
        return result


class LearnedPositions(nn.Embedding):
    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From [rows, tokens, heads, width] to [rows, tokens, heads * width]. Neither transposition copies."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.size(1) < q.size(1))
    return mixed.transpose(1, 2).flatten(2)


def make_layers(shape: Shape) -> nn.Sequential:
    """From tokens to logits."""
    torch.manual_seed(0)
    hidden = shape.hidden
    embedding, head = nn.Embedding(shape.vocab, hidden), nn.Linear(hidden, shape.vocab, bias=False)
    if shape.family == "gpt2":
        head.weight = embedding.weight
        blocks = (Gpt2Block(shape) for _ in range(shape.layers))
        layers = nn.Sequential(embedding, LearnedPositions(shape.seq_len, hidden), *blocks, nn.LayerNorm(hidden), head)
    else:
        layers = nn.Sequential(
            embedding,
            *(LlamaBlock(shape, shape.family == "hy_v3" and layer > 0) for layer in range(shape.layers)),
            nn.RMSNorm(hidden, 1e-5),
            head,
        )
    for weight in layers.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.02)
    return layers


class TransformersModel(nn.Module):
    """That of transformers, with PEFT's adapters under LoRA, from tokens to logits."""

    def __init__(self, shape: Shape) -> None:
        import transformers

        super().__init__()
        torch.manual_seed(0)
        experts = {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k}
        sparse = shape.family == "hy_v3"
        config = transformers.AutoConfig.for_model(
            shape.family,
            vocab_size=shape.vocab,
            hidden_size=shape.hidden,
            intermediate_size=shape.ffn,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            head_dim=shape.hidden // shape.heads,
            use_cache=False,
            **(experts | {"moe_intermediate_size": shape.expert_ffn} if sparse else {}),
        )
        # This is faster than `eager` and `batched_mm`, and the others need packages of their own.
        grouped = {"experts_implementation": "grouped_mm"} if sparse else {}
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", **grouped)
        if shape.lora_rank:
            import peft

            adapters = peft.LoraConfig(r=shape.lora_rank, lora_alpha=2 * shape.lora_rank, target_modules="all-linear")
            frozen = self.model.bfloat16() if shape.precision == "bf16" else self.model
            self.model = peft.get_peft_model(frozen, adapters)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens).logits
        return logits


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Model(nn.Module):
    """The loss is inside, so that the compiler fuses it too."""

    def __init__(self, shape: Shape, from_transformers: bool = False) -> None:
        super().__init__()
        self.layers: Any = TransformersModel(shape) if from_transformers else make_layers(shape)
        self.bf16 = shape.precision == "bf16"

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.bf16):
            return mean_loss(self.layers(tokens), labels)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """With Muster's defaults. The groups also part the matrices that tensor ranks split from the norms."""
    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)
