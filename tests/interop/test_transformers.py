"""Every family that transformers has computes the same here, whichever side made the weights."""

import json
import math
import re
import struct
from pathlib import Path
from typing import Any

import pytest
import torch
from harness import (
    SEQ_LEN,
    VOCAB,
    Section,
    Tensors,
    Trainer,
    assert_gradients_match,
    assert_logits_match,
    engine_logits,
)
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.cluster.cli import Muster

SIZES: Section = {"vocab_size": VOCAB, "hidden_size": 36, "num_hidden_layers": 3, "num_attention_heads": 6}
GROUPED = SIZES | {"intermediate_size": 22, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
EXPERTS = GROUPED | {"head_dim": 10, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 14}
# At head size 16 and base 500, these leave some wavelengths alone, blend some and stretch the rest.
LLAMA3_FACTORS: Section = {"factor": 5.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE = LLAMA3_FACTORS | {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
NO_DROPOUT: Section = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
# transformers' grouped products refuse odd widths.
PLAIN_EXPERTS: Section = {"experts_implementation": "eager"}

# Made by transformers. The word before any dash is the model_type.
CONFIGS: dict[str, Section] = {
    "llama": GROUPED | {"head_dim": 8, "num_hidden_layers": 2, "rope_parameters": {"rope_theta": 1e6}},
    "llama-scaled": GROUPED | {"head_dim": 16, "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "llama-biases": GROUPED | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "gpt2": SIZES | NO_DROPOUT | {"n_positions": 19, "n_inner": 22},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 10},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "hy_v3": EXPERTS | {"num_shared_experts": 2},
}

# Made by Muster.
SHAPE: Section = {"vocab": VOCAB, "hidden": 36, "layers": 3, "heads": 6, "kv_heads": 2, "ffn": 22, "norm_eps": 1e-3}
MOE: Section = {"experts": 5, "top_k": 2, "ffn": 13}
MODELS: dict[str, Section] = {
    "llama": {"head_dim": 8, "rope_theta": 1e6},
    "llama-scaled": {
        "head_dim": 16,
        "rope_theta": 500,
        "rope_scaling": LLAMA3_FACTORS | {"original_max_positions": 64},
        "tie_embeddings": True,
    },
    "gpt2": {"kv_heads": 6},
    "gpt2-fast": {"kv_heads": 6, "activation": "fast_gelu", "tie_embeddings": False},
    "qwen2": {"head_dim": 4},
    "qwen3": {"head_dim": 10},
    "qwen3_moe": {"moe": MOE},
    "hy_v3": {"moe": MOE | {"dense_layers": 2, "scale": 1.7}},
}

# From the names of transformers' parameters to the engine's, apart from the tables that the product uses.
RENAMINGS = [
    (r"^(model|transformer)\.", ""),
    (r"^h\.", "layers."),
    (r"^(embed_tokens|wte)", "embedding"),
    (r"^wpe", "positions"),
    (r"^(norm|ln_f)", "final_norm"),
    (r"^lm_head", "head"),
    (r"input_layernorm|ln_1", "attention_norm"),
    (r"post_attention_layernorm|ln_2", "mlp_norm"),
    (r"self_attn\.o_proj|attn\.c_proj", "attention.out"),
    (r"\.(self_)?attn\.", ".attention."),
    (r"c_fc", "up"),
    (r"c_proj", "down"),
    (r"mlp\.gate\.", "moe.router."),
    (r"mlp\.shared_experts", "moe.shared"),
    (r"mlp\.experts", "moe.experts"),
    (r"_proj", ""),
]


def family_of(case: str) -> str:
    return case.split("-")[0]


def random_model(case: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family_of(case), bos_token_id=None, eos_token_id=None, **CONFIGS[case])
    model = AutoModelForCausalLM.from_config(config, **PLAIN_EXPERTS)
    for name, tensor in model.state_dict().items():
        is_gain = tensor.dim() == 1 and name.endswith("weight")
        tensor.normal_(1.0 if is_gain else 0.0, 0.2)
    return model


def under_engine_names(tensors: Tensors) -> Tensors:
    renamed: Tensors = {}
    for theirs, tensor in tensors.items():
        name = theirs
        for pattern, replacement in RENAMINGS:
            name = re.sub(pattern, replacement, name)
        if re.search(r"\.c_\w+\.weight", theirs):
            tensor = tensor.T
        stem, _, last = name.rpartition(".")
        if "c_attn" in name:
            renamed |= {name.replace("c_attn", part): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)}
        elif stem.endswith("experts"):
            parts = last.split("_")
            for expert, fused in enumerate(tensor):
                for part, rows in zip(parts, fused.chunk(len(parts)), strict=True):
                    renamed[f"{stem}.{expert}.{part}.weight"] = rows
        else:
            renamed[name] = tensor
    return renamed


def assert_same_function(trainer: Trainer, model: Any, weights: Path, **sections: Section) -> None:
    logits = model(trainer.tokens).logits
    loss = trainer.loss(logits)
    loss.backward()
    assert_logits_match(engine_logits(weights, trainer.tokens[0]), logits[0])
    run = trainer.measure({"from": weights}, **sections)
    assert run.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_match(run, under_engine_names({name: tensor.grad for name, tensor in model.named_parameters()}))


def load_whole(folder: Path, **options: object) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **PLAIN_EXPERTS, **options)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *[pytest.param(case, {}, id=case) for case in CONFIGS],
        pytest.param("gpt2", {"tensor": 2, "pipeline": 2}, id="gpt2-split"),
        pytest.param("hy_v3", {"data": 2, "expert": 2, "zero": 3}, id="hy_v3-split"),
    ],
)
def test_import(trainer: Trainer, tmp_path: Path, case: str, layout: Section) -> None:
    model = random_model(case)
    model.save_pretrained(tmp_path / "saved")
    assert_same_function(trainer, model, tmp_path / "saved", parallel=layout)


@pytest.mark.parametrize("case", MODELS)
def test_export(muster: Muster, trainer: Trainer, tmp_path: Path, case: str) -> None:
    run = trainer.stir(SHAPE | {"family": family_of(case)} | MODELS[case])
    result = muster("export", run.folder, "--to", tmp_path / "out", "--max-file-size", "50KB")
    model = load_whole(tmp_path / "out")
    assert model.config.model_type == family_of(case)
    assert (result["loads_in_transformers"], result["parameters"]) == (True, model.num_parameters())
    assert_same_function(trainer, model, run.folder)


@pytest.mark.parametrize(
    ("case", "dtype", "without_head", "options"),
    [
        ("hy_v3", torch.bfloat16, False, {"save_original_format": False}),
        ("qwen3_moe", torch.float16, False, {"save_original_format": False, "max_shard_size": "20KB"}),
        ("gpt2", torch.float16, True, {}),
        ("llama-scaled", torch.bfloat16, True, {"max_shard_size": "20KB"}),
    ],
)
def test_other_ways_of_saving(
    trainer: Trainer, tmp_path: Path, case: str, dtype: torch.dtype, without_head: bool, options: Section
) -> None:
    model = random_model(case).to(dtype)
    (model.base_model if without_head else model).save_pretrained(tmp_path / "saved", **options)
    expected = load_whole(tmp_path / "saved", dtype=torch.float32)(trainer.tokens).logits
    assert_logits_match(engine_logits(tmp_path / "saved", trainer.tokens[0]), expected[0])


@pytest.mark.parametrize("case", ["llama", "llama-scaled"])
def test_rope_as_transformers_4_spelled_it(trainer: Trainer, tmp_path: Path, case: str) -> None:
    model = random_model(case)
    model.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved/config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if "factor" in rope else None}
    (tmp_path / "saved/config.json").write_text(json.dumps(config))
    assert_logits_match(engine_logits(tmp_path / "saved", trainer.tokens[0]), model(trainer.tokens).logits[0])


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_export_rounds_as_pytorch_does(muster: Muster, tmp_path: Path, precision: str, dtype: torch.dtype) -> None:
    random_model("hy_v3").save_pretrained(tmp_path / "saved")
    muster("export", tmp_path / "saved", "--to", tmp_path / "out", "--precision", precision)
    original, exported = load_file(tmp_path / "saved/model.safetensors"), load_file(tmp_path / "out/model.safetensors")
    expected = {name: tensor if "expert_bias" in name else tensor.to(dtype) for name, tensor in original.items()}
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    assert load_whole(tmp_path / "out").dtype == dtype


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_the_bytes_tokenizer_exports(muster: Muster, trainer: Trainer, tmp_path: Path, family: str) -> None:
    run = trainer.run("job", model={"family": family, "layers": 1, "hidden": 8, "heads": 2})
    muster("export", run.folder, "--to", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    text = "".join(map(chr, range(0x100))) + "  don't 你好 🙂 e\u0301 <|endoftext|>\r\n"
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert (tokenizer.eos_token_id, len(tokenizer)) == (256, 257)
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 256


def test_a_split_vocabulary_gains_no_padding(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    # Five ids are too few for any tokenizer, so this is one sequence in Megatron's format.
    ids = bytes(index % 5 for index in range(20 * SEQ_LEN))
    (tmp_path / "ids.bin").write_bytes(ids)
    (tmp_path / "ids.idx").write_bytes(struct.pack("<9sQBQQiqqq", b"MMIDIDX", 1, 1, 1, 2, len(ids), 0, 0, 1))
    run = trainer.measure(
        {"layers": 1, "hidden": 8, "heads": 2, "vocab": 5, "init_std": 0},
        data={"train": ["ids.bin"], "eod_id": 4},
        parallel={"tensor": 2},
    )
    assert run.metrics()[0]["loss"] == pytest.approx(math.log(5), rel=1e-6)
    muster("export", run.folder, "--to", tmp_path / "out")
    assert load_whole(tmp_path / "out").lm_head.weight.shape == (5, 8)


@pytest.mark.parametrize("zero", [1, 3])
def test_the_first_update_keeps_imported_weights(trainer: Trainer, tmp_path: Path, zero: int) -> None:
    model = random_model("llama").to(torch.bfloat16)
    model.save_pretrained(tmp_path / "saved")
    run = trainer.measure({"from": "saved"}, train={"precision": "bf16"}, parallel={"data": 2, "zero": zero})
    torch.testing.assert_close(run.weights(), under_engine_names(model.float().state_dict()), rtol=0, atol=0)
