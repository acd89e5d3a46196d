"""The optimisers and the loss scaler, fed with the engine's own gradients and overflows.

MindSpore has no LAMB kernel for the CPU, so LAMB is compared with the formula that MindSpore documents.
"""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest
import torch
from harness import DEADLINE_SECONDS, Section, Tensors, Trainer, assert_tensors_match

# It has norms and biases, which do not decay, and the biases start at 0, which LAMB treats apart.
MODEL: Section = {"family": "pengcheng", "layers": 1, "hidden": 12, "heads": 2, "ffn": 10, "init_std": 0.2}
# A first rate of 0 makes the first checkpoint show the initial weights.
SETTINGS: Section = {"lr": 0.02, "warmup_steps": 2, "decay": "constant", "beta1": 0.9, "weight_decay": 0.1}


@pytest.fixture
def mindspore(tmp_path: Path) -> Callable[..., Any]:
    python = os.environ.get("MUSTER_MINDSPORE_PYTHON")
    if not python:
        pytest.skip("MUSTER_MINDSPORE_PYTHON does not name a Python that has requirements-mindspore.txt")

    def call(function: str, **arguments: object) -> Any:
        file = tmp_path / "exchange.json"
        file.write_text(json.dumps(arguments, default=torch.Tensor.tolist))
        command = [python, str(Path(__file__).with_name("mindspore_peer.py")), function, str(file)]
        subprocess.run(command, cwd=tmp_path, timeout=DEADLINE_SECONDS, check=True)
        return json.loads(file.read_text())

    return call


@dataclass
class History:
    first: Tensors
    last: Tensors
    gradients: list[Tensors]
    rates: list[float]

    def assert_ends_at(self, expected: Tensors) -> None:
        """Compares the changes, which are small beside the weights."""
        assert_tensors_match(
            {name: self.last[name] - start for name, start in self.first.items()},
            {name: expected[name] - start for name, start in self.first.items()},
        )


def record(trainer: Trainer, optimizer: Section, layout: Section) -> History:
    """Trains a step at a time, and finds each gradient from the first moments on either side of it."""
    weights, moments = [], []
    for steps in range(1, 5):
        run = trainer.run("job", model=MODEL, optimizer=optimizer, parallel=layout, train={"steps": steps})
        weights.append(run.weights())
        moments.append({name: moment.double() for name, moment in run.first_moments().items()})
    beta = optimizer["beta1"]
    zeros = {name: torch.zeros_like(moment) for name, moment in moments[0].items()}
    gradients = [
        {name: (after[name] - beta * before[name]) / (1 - beta) for name in after}
        for before, after in pairwise([zeros, *moments])
    ]
    return History(weights[0], weights[-1], gradients, [step["lr"] for step in run.metrics()])


def test_adamw_without_bias_correction(mindspore: Callable[..., Any], trainer: Trainer) -> None:
    optimizer = SETTINGS | {"bias_correction": False, "beta2": 0.98, "eps": 1e-8}
    history = record(trainer, optimizer, {})
    ours = {"weights": history.first, "gradients": history.gradients, "rates": history.rates}
    theirs = mindspore("adamw", settings=optimizer, **ours)
    history.assert_ends_at({name: torch.tensor(values) for name, values in theirs.items()})


def test_lamb_takes_its_norms_over_whole_tensors(trainer: Trainer) -> None:
    history = record(trainer, SETTINGS | {"type": "lamb"}, {"tensor": 2})
    expected: Tensors = {}
    for name, start in history.first.items():
        w = start.double()
        m = v = torch.zeros_like(w)
        for t, (gradients, rate) in enumerate(zip(history.gradients, history.rates, strict=True), start=1):
            m = 0.9 * m + 0.1 * gradients[name]
            v = 0.999 * v + 0.001 * gradients[name] ** 2
            u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + (0.1 if w.dim() == 2 else 0) * w
            w = w - rate * (w.norm() / u.norm() if w.any() and u.any() else 1) * u
        expected[name] = w
    history.assert_ends_at(expected)


def test_dynamic_loss_scale(mindspore: Callable[..., Any], trainer: Trainer) -> None:
    scaling = {"initial": 2**24, "factor": 2, "window": 3}
    steps = trainer.run("job", model=MODEL, train={"steps": 50, "precision": "fp16", "loss_scale": scaling}).metrics()
    scales = [step["loss_scale"] for step in steps]
    assert {after / before for before, after in pairwise(scales)} == {0.5, 1, 2}
    assert scales == mindspore("loss_scales", overflows=[step["overflow"] for step in steps], **scaling)
