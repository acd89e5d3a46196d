"""What transformers lacks matches plain PyTorch in float64, through an export that Muster reads back."""

from pathlib import Path

import pytest
from harness import (
    ROWS,
    SEQ_LEN,
    VOCAB,
    Run,
    Section,
    Trainer,
    assert_gradients_match,
    assert_logits_match,
    engine_logits,
)
from plain_model import PlainModel

from tests.cluster.cli import Muster

SIZES: Section = {"vocab": VOCAB, "hidden": 30, "layers": 3, "heads": 3, "max_positions": SEQ_LEN + 2}
PANGU = SIZES | {"family": "pangu", "positions": "learned", "activation": "gelu"}
PENGCHENG = SIZES | {"family": "pengcheng", "positions": "rope", "activation": "swiglu"}
MOE: Section = {"experts": 4, "top_k": 2, "ffn": 11, "capacity_factor": 0.9, "balance_loss_weight": 0.3}


def plain_copy(run: Run, spec: Section) -> PlainModel:
    return PlainModel(spec, {name: tensor.double().requires_grad_() for name, tensor in run.weights().items()})


def assert_same_gradients(run: Run, plain: PlainModel) -> None:
    gradients = {name: tensor.grad for name, tensor in plain.weights.items() if tensor.grad is not None}
    assert_gradients_match(run, gradients)


@pytest.mark.parametrize(
    "spec",
    [
        *[
            pytest.param(PANGU | {"activation": activation, "final_norm": place}, id=f"pangu-{activation}-{place}")
            for activation in ["gelu", "fast_gelu"]
            for place in ["last", "before_top_query"]
        ],
        pytest.param(PENGCHENG, id="pengcheng-rope"),
        pytest.param(PENGCHENG | {"positions": "learned"}, id="pengcheng-learned"),
    ],
)
def test_family(muster: Muster, trainer: Trainer, tmp_path: Path, spec: Section) -> None:
    stirred = trainer.stir(spec)
    assert not muster("export", stirred.folder, "--to", tmp_path / "out")["loads_in_transformers"]
    plain = plain_copy(stirred, spec)
    logits = plain.logits(trainer.tokens)
    loss = trainer.loss(logits)
    loss.backward()
    assert_logits_match(engine_logits(tmp_path / "out", trainer.tokens[0]), logits[0])
    run = trainer.measure({"from": "out"})
    assert run.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(run, plain)


@pytest.mark.parametrize(
    ("spec", "layout"),
    [
        pytest.param(PANGU | {"moe": MOE | {"router": "softmax", "shared_experts": 0}}, {}, id="softmax"),
        pytest.param(
            PENGCHENG | {"moe": MOE | {"router": "sigmoid", "shared_experts": 2}},
            {"data": 2, "expert": 2},
            id="sigmoid",
        ),
    ],
)
def test_capacity_and_balance_loss(trainer: Trainer, spec: Section, layout: Section) -> None:
    stirred = trainer.stir(spec)
    plain = plain_copy(stirred, spec)
    loss = trainer.loss(plain.logits(trainer.tokens))
    (loss + MOE["balance_loss_weight"] * plain.balance_loss).backward()
    assert plain.expert_tokens.sum() < spec["layers"] * ROWS * SEQ_LEN * MOE["top_k"], "no choice was dropped"

    run = trainer.measure({"from": stirred.folder}, parallel=layout)
    step = run.metrics()[0]
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert step["balance_loss"] == pytest.approx(plain.balance_loss.item(), rel=1e-5)
    assert step["expert_tokens"] == plain.expert_tokens.tolist()
    assert_same_gradients(run, plain)
