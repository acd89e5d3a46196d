"""DPO gives the loss, the rewards and the gradients of TRL's trainer."""

import json
import math
from pathlib import Path

import datasets
import pytest
import trl
from harness import Section, Trainer, assert_gradients_match
from peft import PeftModel
from test_exports import MARKERS, TEMPLATE, write_tokenizer
from test_families import random_model
from test_lora import adapter_gradients
from test_transformers import load_whole, under_engine_names
from transformers import AutoTokenizer

from tests.cluster.cli import Muster

BETA = 0.3
PAIRS = [
    {
        "prompt": [{"role": "user", "content": question}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for question, chosen, rejected in [
        ("2+2?", "4", "It is five, or so they say."),
        ("Name a sea.", "The one to the north.", "No"),
        ("Say it again, but more slowly.", "It", "It again"),
        ("Name a sea.", "No", "The one to the south."),
        ("模型", "Yes", "Model"),
    ]
]


@pytest.mark.parametrize(
    ("lora", "layout"),
    [
        pytest.param({}, {"tensor": 2, "pipeline": 2}, id="all-weights"),
        pytest.param({"lora": {"rank": 3}}, {"data": 2}, id="lora"),
    ],
)
def test_a_step_after_the_model_has_moved(
    muster: Muster, trainer: Trainer, tmp_path: Path, lora: Section, layout: Section
) -> None:
    base, moved = tmp_path / "base", tmp_path / "moved"
    size = write_tokenizer(base, *MARKERS, chat_template=TEMPLATE, pad_token="</s>", tokenizer_class=None)
    random_model("llama", {"vocab_size": size}).save_pretrained(base)
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    job = lora | {
        "model": {"from": base},
        "dpo": {"beta": BETA},
        "data": {"train": ["pairs.jsonl"], "tokenizer": None, "seq_len": 100},
        "optimizer": {"lr": 1e-3, "decay": "constant", "beta1": 0, "clip_norm": 0},
        "parallel": layout,
    }
    muster("export", trainer.run("tuned", **job).folder, "--to", moved, *["--adapter"] * bool(lora))
    run = trainer.run("tuned", **job, train={"steps": 2})
    first, second = run.metrics()
    assert (first["loss"], first["reward_margin"]) == (pytest.approx(math.log(2), rel=1e-6), 0)

    model = PeftModel.from_pretrained(load_whole(base), moved, is_trainable=True) if lora else load_whole(moved)
    settings = trl.DPOConfig(tmp_path / "trl", beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False)
    pairs, tokenizer = datasets.Dataset.from_list(PAIRS), AutoTokenizer.from_pretrained(base)
    peer = trl.DPOTrainer(model, load_whole(base), settings, train_dataset=pairs, processing_class=tokenizer)
    loss = peer.compute_loss(model.train(), peer.data_collator(list(peer.train_dataset)))
    loss.backward()
    peer.log({})
    rewards = peer.state.log_history[-1]
    assert abs(loss.item() - math.log(2)) > 0.01
    assert second["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert second["reward_margin"] == pytest.approx(rewards["rewards/margins"], rel=1e-4)
    assert second["reward_accuracy"] == pytest.approx(rewards["rewards/accuracies"])
    whole = {name: tensor.grad for name, tensor in model.named_parameters()}
    assert_gradients_match(run, adapter_gradients(model) if lora else under_engine_names(whole))
