"""The tiny job that the tests train, and its text."""

import json
import math
import random
from pathlib import Path
from typing import Any

type Json = dict[str, Any]

STEPS = 100
EXPERTS: Json = {"family": "qwen3_moe", "moe": {"experts": 4, "top_k": 2, "ffn": 16, "balance_loss_weight": 0.01}}


def seeded_text(seed: int, words: int = 700) -> str:
    """Made-up words with uneven frequencies, so that there is something to learn."""
    generator = random.Random(seed)
    lexicon = ["".join(random.Random(n).choices("etaoinshrdlu", k=2 + n % 6)) for n in range(60)]
    return " ".join(generator.choices(lexicon, [1 / (n + 1) for n in range(60)], k=words)) + "\n"


def merged(base: Json, changes: Json) -> Json:
    """Lays changes over a spec, key by key within each section."""
    return base | {key: base.get(key, {}) | new if isinstance(new, dict) else new for key, new in changes.items()}


def tiny_job(**changes: Any) -> Json:
    """Has all that a wrong resume would disturb: dropout, active clipping, a decaying rate, and many epochs."""
    job = {
        "seed": 7,
        "model": {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn": 48, "dropout": 0.1},
        "data": {"train": ["train.txt"], "tokenizer": "bytes", "seq_len": 32},
        "train": {"steps": STEPS, "global_batch": 6, "micro_batch": 3},
        "optimizer": {"lr": 2e-3, "min_lr": 2e-4, "warmup_steps": 3, "clip_norm": 0.25},
        "checkpoint": {"every": 0},
        "resources": {"device": "cpu", "threads_per_rank": 1},
        "recovery": {"snapshot_every": 4},
    }
    return merged(job, changes)


def write_job(folder: Path, name: str, spec: Json) -> Path:
    """Writes NAME.json, whose output_dir is FOLDER/runs/NAME, and train.txt and eval.txt unless they are there."""
    for file, text in (("train.txt", seeded_text(1)), ("eval.txt", seeded_text(2, words=130))):
        if not (folder / file).exists():
            (folder / file).write_text(text)
    path = folder / f"{name}.json"
    path.write_text(json.dumps(spec))
    return path


def world_size(spec: Json) -> int:
    layout = spec.get("parallel", {})
    return math.prod(int(layout.get(axis, 1)) for axis in ("data", "context", "tensor", "pipeline"))
