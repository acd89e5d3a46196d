"""The reference workload: 16.9 M parameters, 4,096 tokens a step, one thread a rank."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tests.cluster.specs import Json, merged, seeded_text

LAYERS, HIDDEN, HEADS, FFN, VOCAB = 6, 384, 6, 1024, 8192
SEQ_LEN, GLOBAL_BATCH, MICRO_BATCH = 256, 16, 2


def reference_job(folder: Path, **changes: Any) -> Json:
    """It has more steps than any benchmark waits for."""
    text = folder / "reference.txt"
    if not text.exists():
        text.write_text(seeded_text(1, words=50_000))
    job = {
        "model": {"layers": LAYERS, "hidden": HIDDEN, "heads": HEADS, "ffn": FFN, "vocab": VOCAB},
        "data": {"train": [str(text)], "tokenizer": "bytes", "seq_len": SEQ_LEN},
        "train": {"steps": 100_000, "global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH},
        "optimizer": {"lr": 1e-3, "min_lr": 1e-4, "warmup_steps": 20},
        "checkpoint": {"every": 0},
        "resources": {"device": "cpu"},
    }
    return merged(job, changes)


def spread(values: Sequence[float], unit: str = "ms") -> str:
    return f"{statistics.median(values):,.0f} {unit} ({min(values):,.0f} to {max(values):,.0f})"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, with the first row as its heading."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
