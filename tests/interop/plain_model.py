"""PanGu, PengCheng-Mind and a mixture of experts with capacity, written from their formulas for autograd."""

import math
from dataclasses import dataclass, field

import torch
from harness import Section, Tensors


def rotate(x: torch.Tensor) -> torch.Tensor:
    """RoPE on [rows, heads, positions, size], pairing each element of the first half with one of the second."""
    length, size = x.shape[-2:]
    angles = torch.arange(length, dtype=x.dtype)[:, None] * 10000 ** (-torch.arange(0, size, 2, dtype=x.dtype) / size)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


@dataclass
class PlainModel:
    """LayerNorm, biases and a tied head, as both families have. `spec` has the job's keys for the rest."""

    spec: Section
    weights: Tensors
    # Summed over the layers that `logits` has run.
    balance_loss: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    expert_tokens: torch.Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.int64))

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.weights["embedding.weight"][tokens]
        if self.spec["positions"] == "learned":
            x = x + self.weights["positions.weight"][: tokens.shape[1]]
        norm_comes_early = self.spec.get("final_norm") == "before_top_query"
        for layer in range(self.spec["layers"]):
            block = f"layers.{layer}"
            is_top_query = self.spec["family"] == "pangu" and layer == self.spec["layers"] - 1
            if is_top_query and norm_comes_early:
                x = self.norm("final_norm", x)
            normed = self.norm(f"{block}.attention_norm", x)
            asking = self.weights["top_query.weight"][: tokens.shape[1]].expand_as(x) if is_top_query else normed
            x = x + self.attention(f"{block}.attention", asking, normed)
            normed = self.norm(f"{block}.mlp_norm", x)
            x = x + (self.experts(f"{block}.moe", normed) if "moe" in self.spec else self.mlp(f"{block}.mlp", normed))
        return (x if norm_comes_early else self.norm("final_norm", x)) @ self.weights["embedding.weight"].T

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        centred = x - x.mean(-1, keepdim=True)
        scaled = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        product = x @ self.weights[f"{name}.weight"].T
        return product if ".moe." in name else product + self.weights[f"{name}.bias"]

    def attention(self, name: str, asking: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            self.linear(f"{name}.{part}", source).unflatten(-1, (self.spec["heads"], -1)).transpose(1, 2)
            for part, source in [("q", asking), ("k", x), ("v", x)]
        )
        if self.spec["positions"] == "rope":
            q, k = rotate(q), rotate(k)
        scores = q @ k.mT / math.sqrt(q.shape[-1]) - 10000 * torch.ones(x.shape[1], x.shape[1]).triu(1)
        return self.linear(f"{name}.out", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def mlp(self, name: str, x: torch.Tensor) -> torch.Tensor:
        up = self.linear(f"{name}.up", x)
        if self.spec["activation"] == "swiglu":
            gate = self.linear(f"{name}.gate", x)
            inner = gate * gate.sigmoid() * up
        elif self.spec["activation"] == "gelu":
            inner = up / 2 * (1 + (math.sqrt(2 / math.pi) * (up + 0.044715 * up**3)).tanh())
        else:
            inner = up * (1.702 * up).sigmoid()
        return self.linear(f"{name}.down", inner)

    def experts(self, name: str, x: torch.Tensor) -> torch.Tensor:
        moe = self.spec["moe"]
        count, top_k, length = moe["experts"], moe["top_k"], x.shape[1]
        logits = self.linear(f"{name}.router", x)
        scores = logits.sigmoid() if moe["router"] == "sigmoid" else logits.softmax(-1)
        chosen, choices = scores.topk(top_k)
        chosen = chosen / chosen.sum(-1, keepdim=True)

        # [rows, choice rank, positions, experts], so that a running count gives each choice its place in the queue.
        asked = torch.nn.functional.one_hot(choices.mT, count)
        places = asked.flatten(1, 2).cumsum(1).view_as(asked)
        taken = asked * (places <= math.ceil(moe["capacity_factor"] * top_k * length / count))
        self.expert_tokens = self.expert_tokens + taken.sum((0, 1, 2))

        share_of_choices = asked.sum((1, 2)).to(x.dtype) / (top_k * length)
        share_of_scores = (scores / scores.sum(-1, keepdim=True)).mean(1)
        self.balance_loss = self.balance_loss + count * (share_of_choices * share_of_scores).sum(-1).mean()

        gates = (taken * chosen.mT[..., None]).sum(1)
        outputs = torch.stack([self.mlp(f"{name}.experts.{expert}", x) for expert in range(count)], -1)
        routed: torch.Tensor = (outputs * gates[:, :, None]).sum(-1)
        return routed + self.mlp(f"{name}.shared", x) if moe["shared_experts"] else routed
