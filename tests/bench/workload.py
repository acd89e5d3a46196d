"""The models and batches that benchmarks train, and the form of their reports."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.peers.shape import LEARNING_RATE, Shape
from tests.cluster.specs import Json, merged, seeded_text


@dataclass(frozen=True)
class Workload(Shape):
    """The defaults are the reference workload: 16.9 M parameters, and 4,096 tokens a step."""

    def block_flops(self, layer: int) -> int:
        """Of a token's matrix products, forward and backward. Attention counts only what is not masked."""
        widths = (2 if self.family == "gpt2" else 3) * self.ffn
        if self.family == "hy_v3" and layer > 0:
            widths = 3 * (self.top_k + 1) * self.expert_ffn + self.experts
        return 6 * self.hidden * (4 * self.hidden + self.seq_len + widths)

    @property
    def token_flops(self) -> int:
        return sum(map(self.block_flops, range(self.layers))) + 6 * self.hidden * self.vocab

    def tiny(self) -> "Workload":
        """Only good for seeing that a benchmark runs."""
        return replace(self, layers=2, hidden=32, heads=2, ffn=64, vocab=512, expert_ffn=16, seq_len=16)

    def job(self, folder: Path, **changes: Any) -> Json:
        """It has more steps than any benchmark waits for."""
        text = folder / "reference.txt"
        if not text.exists():
            text.write_text(training_text())
        model = {key: getattr(self, key) for key in ("family", "layers", "hidden", "heads", "ffn", "vocab")}
        if self.family == "hy_v3":
            model["moe"] = {"experts": self.experts, "top_k": self.top_k, "ffn": self.expert_ffn}
        batch = {"global_batch": self.global_batch, "micro_batch": self.micro_batch}
        job = {
            "model": model,
            "data": {"train": [str(text)], "tokenizer": "bytes", "seq_len": self.seq_len},
            "train": {"steps": 10_000_000, "precision": self.precision, **batch},
            "optimizer": {"lr": LEARNING_RATE, "decay": "constant"},
            "checkpoint": {"every": 0},
            "resources": {"device": "cpu"},
        }
        return merged(job, changes)


REFERENCE = Workload()
SMALL_HY_V3 = Workload(family="hy_v3")
GPT2_SMALL = Workload(
    family="gpt2", layers=12, hidden=768, heads=12, ffn=3072, vocab=50257, seq_len=1024, global_batch=1, micro_batch=1
)

# For the time of a recovery, with steps that are as short as they can be.
FEW_TOKENS: Json = {"seq_len": 16, "global_batch": 2, "micro_batch": 1}
BY_SIZE = {
    "1M": Workload(layers=4, hidden=128, heads=2, ffn=352, vocab=1024, seq_len=128, global_batch=4),
    "17M": REFERENCE,
    "170M": Workload(layers=12, hidden=1024, heads=16, ffn=2816, **FEW_TOKENS),
    "1B": Workload(layers=19, hidden=2048, heads=16, ffn=5632, **FEW_TOKENS),
}

reference_job = REFERENCE.job


def training_text() -> str:
    return seeded_text(1, words=50_000)


def spread(values: Sequence[float], unit: str = "ms", decimals: int = 0) -> str:
    median, least, most = (f"{figure(values):,.{decimals}f}" for figure in (statistics.median, min, max))
    return f"{median} {unit}".strip() + f" ({least} to {most})"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, with the first row as its heading."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
