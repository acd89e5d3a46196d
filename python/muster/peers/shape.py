"""The sizes of a model and of its batch."""

from dataclasses import dataclass
from typing import Any

# So low that the routing of experts, and with it the work of a step, stays as it starts.
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Shape:
    family: str = "llama"
    layers: int = 6
    hidden: int = 384
    heads: int = 6
    # 0: as many as `heads`.
    kv_heads: int = 0
    ffn: int = 1024
    vocab: int = 8192
    # For hy_v3, whose first block is dense, and whose others also have one shared expert.
    experts: int = 16
    top_k: int = 4
    expert_ffn: int = 192
    seq_len: int = 256
    global_batch: int = 16
    micro_batch: int = 2
    precision: str = "fp32"
    # 0: all weights train.
    lora_rank: int = 0

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def tokens_a_step(self) -> int:
        return self.global_batch * self.seq_len

    @staticmethod
    def of_job(spec: dict[str, Any]) -> "Shape":
        """From a job as `muster check --json` prints it."""
        model, train = spec["model"], spec["train"]
        sizes = {key: model[key] for key in ("family", "layers", "hidden", "heads", "kv_heads", "ffn", "vocab")}
        if moe := model.get("moe"):
            sizes |= {"experts": moe["experts"], "top_k": moe["top_k"], "expert_ffn": moe["ffn"]}
        if lora := spec.get("lora"):
            sizes["lora_rank"] = lora["rank"]
        batch = {key: train[key] for key in ("global_batch", "micro_batch", "precision")}
        return Shape(seq_len=spec["data"]["seq_len"], **sizes, **batch)
