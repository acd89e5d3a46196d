"""Trains tiny models, reads what they wrote, and says what counts as a match."""

import json
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tests.cluster.cli import ROOT, Muster, metrics_file

# Published models take far longer than the cluster tests' tiny ones.
DEADLINE_SECONDS = 900

# Odd, so that no split of them is even.
SEQ_LEN, ROWS, VOCAB = 17, 5, 263

type Tensors = dict[str, torch.Tensor]
type Section = dict[str, Any]


def engine_logits(weights: Path, tokens: torch.Tensor) -> torch.Tensor:
    command = [str(word) for word in (ROOT / "build/tests/logits_probe", weights, *tokens.tolist())]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=DEADLINE_SECONDS, check=True)
    return torch.tensor(json.loads(done.stdout))


@dataclass
class Run:
    """The output_dir of a finished job."""

    folder: Path

    def metrics(self) -> list[dict[str, Any]]:
        return metrics_file(self.folder)

    def weights(self) -> Tensors:
        return {name: tensor for name, tensor in self._state().items() if not name.startswith("optimizer.")}

    def first_moments(self) -> Tensors:
        prefix = "optimizer.m."
        return {name.removeprefix(prefix): tensor for name, tensor in self._state().items() if name.startswith(prefix)}

    def _state(self) -> Tensors:
        """Joins the newest checkpoint's slices. The safetensors library reads the shards, which tests their format."""
        checkpoint = max(self.folder.glob("checkpoints/*/COMMITTED")).parent
        state: Tensors = {}
        for shard in json.loads((checkpoint / "manifest.json").read_text())["shards"]:
            stored = load_file(checkpoint / shard["file"])
            for part in shard["slices"]:
                whole = state.setdefault(part["name"], torch.full(part["shape"], torch.nan))
                box = tuple(slice(at, at + size) for at, size in zip(part["box_start"], part["box_size"], strict=True))
                flat = whole[box].flatten().clone()
                flat[part["flat_start"] : part["flat_start"] + part["flat_size"]] = stored[part["name"]].flatten()
                whole[box] = flat.view(part["box_size"])
        return state


class Trainer:
    """Runs tiny jobs on seeded random text, in file order."""

    def __init__(self, muster: Muster, folder: Path) -> None:
        self._muster = muster
        self._folder = folder
        text = bytes(random.Random(0).choices(range(ord("!"), ord("~")), k=8 * ROWS * (SEQ_LEN + 1)))
        (folder / "text.txt").write_bytes(text)
        first_batch = torch.tensor(list(text)).view(-1, SEQ_LEN + 1)[:ROWS]
        self.tokens, self.labels = first_batch[:, :-1], first_batch[:, 1:]

    def run(self, name: str, **sections: Section) -> Run:
        """Each section is laid over the defaults here. Running a name again continues it."""
        job: dict[str, Any] = {
            "output_dir": name,
            "data": {"train": ["text.txt"], "tokenizer": "bytes", "seq_len": SEQ_LEN, "shuffle": False},
            "train": {"steps": 1, "global_batch": ROWS, "micro_batch": 2},
            "resources": {"threads_per_rank": 1},
        }
        job |= {key: job.get(key, {}) | section for key, section in sections.items()}
        file = self._folder / f"{name}.json"
        file.write_text(json.dumps(job, default=str))
        assert self._muster("run", file)["state"] == "COMPLETED"
        return Run(self._folder / name)

    def measure(self, model: Section, **sections: Section) -> Run:
        """One step that changes no weight and leaves the gradient as the first moment."""
        return self.run("measured", model=model, optimizer={"lr": 0, "beta1": 0, "clip_norm": 0}, **sections)

    def stir(self, model: Section) -> Run:
        """A new model with weights large enough to make attention uneven, and no two norms or biases alike."""
        optimizer = {"lr": 0.05, "decay": "constant"}
        return self.run("stirred", model={"init_std": 0.2} | model, optimizer=optimizer, train={"steps": 3})

    def loss(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.labels.flatten())


def assert_logits_match(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Each position alone, since the first matches even when the positions are wrong."""
    assert actual.shape == expected.shape
    errors = (actual - expected).abs().amax(-1) / expected.abs().amax(-1)
    assert errors.max() <= 1e-4, errors


def assert_tensors_match(actual: Tensors, expected: Tensors) -> None:
    """To 1e-4 of each tensor's norm. One that is zero but for rounding, as a key's bias is, gets 1e-7 of them all."""
    assert actual.keys() == expected.keys()
    floor = 1e-7 * torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        assert (actual[name] - tensor).norm() <= 1e-4 * tensor.norm() + floor, name


def assert_gradients_match(run: Run, expected: Tensors) -> None:
    gradients = run.first_moments()
    for name in [name for name in gradients if name.endswith("selection_bias")]:
        assert not gradients.pop(name).any(), name
    assert_tensors_match(gradients, expected)
