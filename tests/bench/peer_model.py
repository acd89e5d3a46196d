"""A workload's model in PyTorch, with fused attention, fused projections and fused AdamW, and its batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .workload import LEARNING_RATE, Workload, training_text


class LlamaBlock(nn.Module):
    """It counts heads by their width, so that it also works on a tensor rank's share."""

    cos: Tensor
    sin: Tensor

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        hidden, ffn = workload.hidden, workload.ffn
        self.head_dim = hidden // workload.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.gate_up, self.down = nn.Linear(hidden, 2 * ffn, bias=False), nn.Linear(ffn, hidden, bias=False)
        wavenumbers = 10000 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(workload.seq_len), wavenumbers)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        cos, sin = self.cos.to(x.dtype), self.sin.to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, self.head_dim)).unbind(2)
        x = x + self.out(attend(self.rotate(q), self.rotate(k), v))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Gpt2Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        hidden, ffn = workload.hidden, workload.ffn
        self.heads = workload.heads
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


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From [rows, tokens, heads, width] to [rows, tokens, heads * width]. Neither transposition copies."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def make_layers(workload: Workload) -> nn.Sequential:
    """A dense model, from tokens to logits."""
    torch.manual_seed(0)
    hidden = workload.hidden
    embedding, head = nn.Embedding(workload.vocab, hidden), nn.Linear(hidden, workload.vocab, bias=False)
    if workload.family == "gpt2":
        head.weight = embedding.weight
        blocks = (Gpt2Block(workload) for _ in range(workload.layers))
        layers = nn.Sequential(
            embedding, LearnedPositions(workload.seq_len, hidden), *blocks, nn.LayerNorm(hidden), head
        )
    else:
        layers = nn.Sequential(
            embedding, *(LlamaBlock(workload) for _ in range(workload.layers)), nn.RMSNorm(hidden, 1e-5), head
        )
    for weight in layers.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.02)
    return layers


class HyV3(nn.Module):
    """That of transformers, from tokens to logits."""

    def __init__(self, workload: Workload) -> None:
        import transformers

        super().__init__()
        torch.manual_seed(0)
        config = transformers.HYV3Config(
            vocab_size=workload.vocab,
            hidden_size=workload.hidden,
            intermediate_size=workload.ffn,
            num_hidden_layers=workload.layers,
            num_attention_heads=workload.heads,
            num_key_value_heads=workload.heads,
            head_dim=workload.hidden // workload.heads,
            num_experts=workload.experts,
            num_experts_per_tok=workload.top_k,
            moe_intermediate_size=workload.expert_ffn,
            use_cache=False,
        )
        # On a CPU this is faster than `eager` and `batched_mm`, and the others need a GPU.
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", experts_implementation="grouped_mm"
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens).logits
        return logits


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Model(nn.Module):
    """The loss is inside, so that the compiler fuses it too."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.layers: Any = HyV3(workload) if workload.family == "hy_v3" else make_layers(workload)
        self.bf16 = workload.precision == "bf16"

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.bf16):
            return mean_loss(self.layers(tokens), labels)


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def product(x: Tensor, weight: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return result

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return OneDnnLinear.product(x, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), (gradient,) = context.saved_tensors, gradients
        of_weight = OneDnnLinear.product(gradient.flatten(0, 1).T, x.flatten(0, 1).T)
        return OneDnnLinear.product(gradient, weight.T), of_weight


def multiply_in_onednn(model: nn.Module) -> None:
    """For the maps that have no bias. PyTorch has no switch for this in fp32."""
    maps: list[Any] = [module for module in model.modules() if isinstance(module, nn.Linear) and module.bias is None]
    linear: Any = OneDnnLinear.apply
    for module in maps:
        module.forward = lambda x, weight=module.weight: linear(x, weight)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """With Muster's defaults. The groups also part the matrices that tensor ranks split from the norms."""
    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)


def batches(workload: Workload, device: str = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
    """The tokens and labels of each step, cut from the text that Muster reads. Every rank gets the same."""
    text = torch.tensor(list(training_text().encode()), device=device)
    rows = text.unfold(0, workload.seq_len + 1, workload.seq_len)
    generator = torch.Generator(device).manual_seed(0)
    while True:
        chosen = rows[torch.randint(len(rows), (workload.global_batch,), generator=generator, device=device)]
        yield chosen[:, :-1].contiguous(), chosen[:, 1:].contiguous()
