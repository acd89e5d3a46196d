"""The families with windows, latents, norms after branches or stretched positions compute what transformers does."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import torch
from harness import Section, Tensors, Trainer, assert_gradients_match, assert_logits_match, engine_logits
from test_tokenizers import STYLES, TEXTS
from test_transformers import PLAIN_EXPERTS, load_whole, under_engine_names
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.cluster.cli import Muster

SIZES: Section = {
    "vocab_size": 911,
    "hidden_size": 48,
    "intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
# At these widths and this base, yarn keeps some wavelengths, blends some and stretches the rest.
YARN: Section = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
YARN |= {"beta_fast": 3.0, "beta_slow": 0.7}
ALPHA: Section = {"rope_type": "dynamic", "rope_theta": 20.0, "alpha": 7.0, "factor": 1.0}
LINEAR: Section = {"rope_type": "linear", "factor": 3.0}
LONGROPE: Section = {"rope_type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]}
LATENT: Section = {"kv_lora_rank": 11, "qk_nope_head_dim": 7, "qk_rope_head_dim": 8, "num_key_value_heads": 4}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 14, "first_k_dense_replace": 1}
TENSOR_AND_PIPELINE: Section = {"tensor": 2, "pipeline": 2}
TENSOR_AND_EXPERTS: Section = {"tensor": 2, "data": 2, "expert": 2}
PIPELINE_AND_EXPERTS: Section = {"pipeline": 2, "data": 2, "expert": 2}


@dataclass
class Case:
    config: Section
    # One of the styles of test_tokenizers.py.
    tokenizer: str
    layout: Section = field(default_factory=lambda: TENSOR_AND_PIPELINE)


# The word before any dash is the model_type.
CASES = {
    "hunyuan_v1_dense": Case({"head_dim": 10, "tie_word_embeddings": True, "rope_parameters": ALPHA}, "hunyuan"),
    "mistral": Case({"head_dim": 16, "sliding_window": 5, "rope_parameters": YARN | {"truncate": False}}, "tekken"),
    "mixtral": Case({"num_local_experts": 6, "sliding_window": 7}, "llama2", TENSOR_AND_EXPERTS),
    "gemma3_text": Case(
        {
            "head_dim": 10,
            "query_pre_attn_scalar": 7,
            "sliding_window": 4,
            "sliding_window_pattern": 2,
            "rope_parameters": {
                "full_attention": LINEAR | {"rope_theta": 90.0},
                "sliding_attention": {"rope_theta": 8.0},
            },
        },
        "gemma",
    ),
    # Its rows of training, and its prompt once it is continued, are longer than the original length.
    "phi3": Case(
        {
            "original_max_position_embeddings": 16,
            "sliding_window": 9,
            "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5},
        },
        "phi3",
    ),
    # Both tensor ranks hold the one head of keys.
    "olmo2": Case({"num_key_value_heads": 1, "attention_bias": True}, "olmo2"),
    "smollm3": Case({"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}, "llama3"),
    "deepseek_v3": Case(
        LATENT
        | {"q_lora_rank": 13, "v_head_dim": 9, "n_group": 4, "topk_group": 2, "attention_bias": True}
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
        "deepseek",
        TENSOR_AND_EXPERTS,
    ),
    "deepseek_v3-plain": Case(
        LATENT | {"q_lora_rank": None, "v_head_dim": 18, "n_group": 1, "topk_group": 1, "rope_interleave": False},
        "deepseek",
        PIPELINE_AND_EXPERTS,
    ),
}

# From the names of transformers' parameters to those that test_transformers.py goes on from.
RENAMINGS = [
    (r"query_layernorm", "q_norm"),
    (r"key_layernorm", "k_norm"),
    (r"_a_layernorm", "_a_norm"),
    (r"_with_mqa", ""),
    (r"pre_feedforward_layernorm", "mlp_norm"),
    (r"post_feedforward_layernorm", "mlp_out_norm"),
]


def family_of(case: str) -> str:
    return case.split("-")[0]


def random_model(family: str, config: Section) -> Any:
    torch.manual_seed(0)
    keys = json.loads(json.dumps(SIZES | config))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **keys), **PLAIN_EXPERTS)
    for name, tensor in model.state_dict().items():
        tensor.normal_(tensor.mean().item() if "norm" in name else 0.0, 0.2)
    return model


def gradients_of(model: Any) -> Tensors:
    config = model.config
    named: Tensors = {}
    for name, parameter in model.named_parameters():
        for pattern, replacement in RENAMINGS:
            name = re.sub(pattern, replacement, name)
        if config.model_type in ("gemma3_text", "olmo2"):
            name = name.replace("post_attention_layernorm", "attention_out_norm")
        if "qkv_proj" in name:
            keys = config.hidden_size * config.num_key_value_heads // config.num_attention_heads
            parts = zip("qkv", parameter.grad.split([config.hidden_size, keys, keys]), strict=True)
            named |= {name.replace("qkv", part): rows for part, rows in parts}
        elif "mlp.gate_up_proj" in name:
            parts = zip(("gate_proj", "up_proj"), parameter.grad.chunk(2), strict=True)
            named |= {name.replace("gate_up_proj", part): rows for part, rows in parts}
        else:
            named[name] = parameter.grad
    return under_engine_names(named)


def greedy(model: Any, prompt: list[int], count: int, known_ids: int) -> list[int]:
    """With no cache, so that each token is what the whole text so far gives."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1, :known_ids].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("name", CASES)
def test_a_published_model_trains_exports_and_generates(
    muster: Muster, trainer: Trainer, tmp_path: Path, name: str
) -> None:
    case, saved, out = CASES[name], tmp_path / "saved", tmp_path / "out"
    model = random_model(family_of(name), case.config)
    model.save_pretrained(saved)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=STYLES[case.tokenizer](), eos_token="</s>")
    tokenizer.save_pretrained(saved)
    logits = model(trainer.tokens).logits
    loss = trainer.loss(logits)
    loss.backward()
    assert_logits_match(engine_logits(saved, trainer.tokens[0]), logits[0])

    run = trainer.measure({"from": saved}, parallel=case.layout)
    assert run.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_match(run, gradients_of(model))

    muster("export", saved, "--to", out)
    exported = load_whole(out)
    assert exported.config.model_type == family_of(name)
    assert_logits_match(exported(trainer.tokens).logits[0], logits[0])
    mixed = " ".join(TEXTS[:4])
    assert AutoTokenizer.from_pretrained(out).encode(mixed) == tokenizer.encode(mixed)

    prompt = "It's a truth they'd've"
    ids = tokenizer.encode(prompt)
    assert len(ids) < 16
    [sample] = muster("generate", out, "--prompt", prompt, "--max-tokens", "20", "--temperature", "0")["samples"]
    assert sample["prompt_tokens"] == ids
    assert sample["tokens"] == greedy(model, ids, 20, len(tokenizer))


SHAPE: Section = {"hidden": 24, "layers": 6, "heads": 2, "ffn": 10, "init_std": 0.2}
FROM_SCRATCH: dict[str, Section] = {
    "hunyuan_v1_dense": {},
    "mistral": {"rope_scaling": {"type": "linear", "factor": 2}},
    "mixtral": {"moe": {"experts": 3, "ffn": 7}},
    "gemma3_text": {"sliding_window": 3, "kv_heads": 1},
    "phi3": {"kv_heads": 1, "rope_dim": 4},
    "olmo2": {"rope_scaling": {"type": "yarn", "original_max_positions": 8}},
    "smollm3": {},
    "deepseek_v3": {"moe": {"experts": 6, "top_k": 2, "groups": 3, "top_groups": 2}},
}


@pytest.mark.parametrize("family", FROM_SCRATCH)
def test_a_new_model_exports_as_its_family(muster: Muster, trainer: Trainer, tmp_path: Path, family: str) -> None:
    run = trainer.measure(SHAPE | {"family": family} | FROM_SCRATCH[family])
    result = muster("export", run.folder, "--to", tmp_path / "out")
    model = load_whole(tmp_path / "out")
    assert (model.config.model_type, model.num_parameters()) == (family, result["parameters"])
    loss = trainer.loss(model(trainer.tokens).logits)
    loss.backward()
    assert run.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_match(run, gradients_of(model))


# As the published files have them, from before transformers 5.
OLDER_SPELLINGS: dict[str, Section] = {
    "hunyuan_v1_dense": {"rope_theta": 20.0, "rope_scaling": {"type": "dynamic", "alpha": 7.0, "factor": 1.0}},
    "gemma3_text": {
        "rope_theta": 90.0,
        "rope_local_base_freq": 8.0,
        "rope_scaling": LINEAR,
        "sliding_window_pattern": 3,
    },
    "phi3": {
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 17,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]},
    },
    "deepseek_v3": {
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64}
        | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
}


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_an_older_config_means_the_same(trainer: Trainer, tmp_path: Path, family: str) -> None:
    saved = tmp_path / "saved"
    random_model(family, CASES[family].config).save_pretrained(saved, save_original_format=False)
    config = json.loads((saved / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("rope_parameters", "layer_types")}
    (saved / "config.json").write_text(json.dumps(config | OLDER_SPELLINGS[family]))
    assert_logits_match(engine_logits(saved, trainer.tokens[0]), load_whole(saved)(trainer.tokens).logits[0])


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("hunyuan_v1_dense", {"use_qk_norm": True, "head_dim": 10}),
        ("deepseek_v3", {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}),
    ],
)
def test_an_export_has_the_keys_that_only_vllm_reads(
    muster: Muster, tmp_path: Path, family: str, keys: Section
) -> None:
    random_model(family, CASES[family].config).save_pretrained(tmp_path / "saved")
    muster("export", tmp_path / "saved", "--to", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config.items() >= keys.items()
    if family == "deepseek_v3":
        assert config["rope_parameters"] == CASES[family].config["rope_parameters"]
