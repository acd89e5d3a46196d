"""Adapters compute what PEFT's do, whichever side made them."""

import json
from pathlib import Path
from typing import Any

import pytest
import test_families
import test_transformers
import torch
from harness import Section, Trainer, assert_gradients_match, assert_logits_match, engine_logits
from peft import LoraConfig, PeftModel, get_peft_model
from test_exports import CHATS, assert_serves, loss_on_chats, train_on_chats, write_tokenizer
from test_transformers import load_whole, under_engine_names
from transformers import AutoTokenizer

from tests.cluster.cli import Muster

STIRRING: dict[str, Section] = {"optimizer": {"lr": 0.02, "decay": "constant"}, "train": {"steps": 3}}


def save_base(case: str, folder: Path) -> Path:
    if case in test_transformers.CONFIGS:
        test_transformers.random_model(case).save_pretrained(folder / "base")
    else:
        test_families.random_model(case, test_families.CASES[case].config).save_pretrained(folder / "base")
    return folder / "base"


def save_adapter(base: Path, **config: object) -> Any:
    """Beside the base, with no matrix left at zero."""
    model = get_peft_model(load_whole(base), LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 5} | config))
    for name, tensor in model.state_dict().items():
        if "lora_" in name:
            tensor.normal_(0, 0.2)
    model.save_pretrained(base.with_name("adapter"))
    return model


def adapter_gradients(model: Any) -> dict[str, torch.Tensor]:
    return under_engine_names(
        {
            name.removeprefix("base_model.model.").removesuffix(".default.weight").lower(): tensor.grad
            for name, tensor in model.named_parameters()
            if tensor.requires_grad
        }
    )


@pytest.mark.parametrize(
    ("case", "config", "layout"),
    [
        ("llama-biases", {"target_modules": "all-linear"}, {"tensor": 2, "pipeline": 2}),
        ("qwen3", {"target_modules": ["k_proj", "down_proj"], "use_rslora": True}, {"data": 2, "zero": 3}),
    ],
)
def test_gradients(trainer: Trainer, tmp_path: Path, case: str, config: Section, layout: Section) -> None:
    model = save_adapter(save_base(case, tmp_path), **config)
    loss = trainer.loss(model(trainer.tokens).logits)
    loss.backward()
    run = trainer.measure({"from": tmp_path / "adapter"}, lora={}, parallel=layout)
    assert run.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_match(run, adapter_gradients(model))


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {"q_proj": 5}, "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["v_proj", "o_proj"], "alpha_pattern": {"o_proj": 11}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("phi3", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_pefts_adapter_is_read(trainer: Trainer, tmp_path: Path, case: str, config: Section) -> None:
    model = save_adapter(save_base(case, tmp_path), **config)
    assert_logits_match(engine_logits(tmp_path / "adapter", trainer.tokens[0]), model(trainer.tokens).logits[0])


@pytest.mark.parametrize(
    ("case", "lora"),
    [
        ("gpt2", {"targets": ["q", "v", "c_fc"], "rslora": True}),
        ("phi3", {}),
        ("hy_v3", {}),
        ("mixtral", {"targets": ["experts.up", "o_proj"]}),
        ("deepseek_v3", {}),
    ],
)
def test_a_run_its_adapter_and_its_merge_agree(
    muster: Muster, trainer: Trainer, tmp_path: Path, case: str, lora: Section
) -> None:
    base, adapter, merged = save_base(case, tmp_path), tmp_path / "adapter", tmp_path / "merged"
    run = trainer.run("tuned", model={"from": base}, lora={"rank": 3} | lora, **STIRRING)
    assert all(".lora_" in name for name in run.weights())
    muster("export", run.folder, "--to", adapter, "--adapter")
    muster("export", run.folder, "--to", merged)

    logits = PeftModel.from_pretrained(load_whole(base), adapter)(trainer.tokens).logits
    assert not torch.allclose(logits, load_whole(base)(trainer.tokens).logits, atol=0.05)
    assert_logits_match(load_whole(merged)(trainer.tokens).logits[0], logits[0])
    again = trainer.measure({"from": adapter}, lora={})
    assert again.metrics()[0]["loss"] == pytest.approx(trainer.loss(logits).item(), rel=1e-5)
    trained, read = run.weights(), again.weights()
    torch.testing.assert_close({name: read[name] for name in trained}, trained)


@pytest.mark.parametrize("tied", [False, True])
def test_the_rows_of_new_tokens_train(muster: Muster, trainer: Trainer, tmp_path: Path, tied: bool) -> None:
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    size = write_tokenizer(base)
    test_families.random_model("llama", {"vocab_size": size, "tie_word_embeddings": tied}).save_pretrained(base)
    run = train_on_chats(trainer, tmp_path, "tuned", {"from": base}, lora={"rank": 2})
    rows = [tensor for name, tensor in run.weights().items() if name.endswith(".new_rows")]
    assert [tuple(tensor.shape) for tensor in rows] == [(2, 48)] * (1 if tied else 2)
    assert all(tensor.any(1).all() for tensor in rows)
    assert_serves(muster, run, tmp_path / "merged")

    muster("export", run.folder, "--to", adapter, "--adapter")
    tokenizer, model = AutoTokenizer.from_pretrained(adapter), load_whole(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = pytest.approx(run.metrics()[-1]["eval_loss"], rel=1e-4)
    assert loss_on_chats(tokenizer, PeftModel.from_pretrained(model, adapter)) == expected
    asked = ("--chat", "--prompt", CHATS[0][0]["content"], "--max-tokens", 4)
    answer = muster("generate", tmp_path / "merged", *asked)
    for source in (run.folder, adapter):
        assert muster("eval", source, "--data", tmp_path / "chats.jsonl")["loss"] == expected
        assert muster("generate", source, *asked) == answer


def test_frozen_weights_keep_their_values(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    base = save_base("llama-biases", tmp_path)
    model = load_whole(base)
    trainer.loss(model(trainer.tokens).logits).backward()
    gradients = under_engine_names({name: tensor.grad for name, tensor in model.named_parameters()})
    freeze = {"from": base, "freeze": ["embedding.*", "layers.0.*", "layers.*.mlp.up.*", "*.k.weight"]}
    frozen = [name for name in gradients if any(Path(name).match(glob) for glob in freeze["freeze"])]
    assert_gradients_match(trainer.measure(freeze), {name: gradients[name] for name in gradients.keys() - frozen})

    muster("export", trainer.run("tuned", model=freeze, **STIRRING).folder, "--to", tmp_path / "out")
    before, after = (under_engine_names(load_whole(folder).state_dict()) for folder in (base, tmp_path / "out"))
    assert {name for name in before if before[name].equal(after[name])} == set(frozen)


@pytest.mark.parametrize(
    "keys", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}]
)
def test_an_adapter_that_is_more_than_lora_is_refused(muster: Muster, tmp_path: Path, keys: Section) -> None:
    save_adapter(save_base("llama", tmp_path), target_modules=["q_proj"])
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    assert next(iter(keys)) in muster.run("export", config.parent, "--to", tmp_path / "out", status=2).stderr
