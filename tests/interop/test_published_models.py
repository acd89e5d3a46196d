"""Published weights score and continue a text as they do in transformers. Skipped where they cannot be downloaded."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from harness import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.cluster.cli import Muster
from tests.cluster.hub import download

TEXT = """The lighthouse keeper counted 1,204 ships that winter, and didn't miss one.
春天来了，河水慢慢变暖，孩子们在岸边放风筝。

def mean(values):
    return sum(values) / len(values)  # 🙂🚀 naïve, but it works
"""


@dataclass
class Published:
    folder: Path
    model: Any
    tokenizer: Any


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def published(request: pytest.FixtureRequest) -> Published:
    folder = download(request.param)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return Published(folder, model, AutoTokenizer.from_pretrained(folder))


def test_perplexity(muster: Muster, published: Published, tmp_path: Path) -> None:
    seq_len = 48
    ids = torch.tensor([*published.tokenizer(TEXT).input_ids, published.tokenizer.eos_token_id])
    rows = [ids[start : start + seq_len + 1] for start in range(0, len(ids) - 1, seq_len)]
    logits = torch.cat([published.model(row[None, :-1]).logits[0] for row in rows])
    expected = math.exp(torch.nn.functional.cross_entropy(logits, ids[1:]))

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    result = muster("eval", published.folder, "--data", tmp_path / "text.txt", "--seq-len", seq_len)
    assert (result["tokens"], result["rows"]) == (len(ids) - 1, len(rows))
    assert result["perplexity"] == pytest.approx(expected, rel=1e-3)


def test_greedy_continuation(muster: Muster, published: Published) -> None:
    prompt, count = "The three largest cities in the world are", 20
    inputs = published.tokenizer(prompt, return_tensors="pt")
    output = published.model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs.input_ids.shape[1] :]
    expected = [token for token in output.tolist() if token != published.tokenizer.eos_token_id]

    result = muster("generate", published.folder, "--prompt", prompt, "--temperature", 0, "--max-tokens", count)
    (sample,) = result["samples"]
    assert sample["prompt_tokens"] == inputs.input_ids[0].tolist()
    assert sample["tokens"] == expected
    assert sample["text"] == published.tokenizer.decode(expected, clean_up_tokenization_spaces=False)


def test_an_export_keeps_the_weights_and_the_tokenizer(muster: Muster, published: Published, tmp_path: Path) -> None:
    muster("export", published.folder, "--to", tmp_path, "--precision", "bf16", "--max-file-size", "100MB")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for name, tensor in published.model.state_dict().items():
        assert torch.equal(exported[name], tensor.bfloat16()), name
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(TEXT).input_ids == published.tokenizer(TEXT).input_ids
    for role in ("bos_token", "eos_token", "pad_token"):
        assert getattr(tokenizer, role) == getattr(published.tokenizer, role)
    assert tokenizer.chat_template == published.tokenizer.chat_template
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == published.model.generation_config.eos_token_id


def test_a_new_model_exports_a_borrowed_tokenizer(
    muster: Muster, trainer: Trainer, published: Published, tmp_path: Path
) -> None:
    run = trainer.run("job", model={"layers": 1, "hidden": 8, "heads": 2}, data={"tokenizer": published.folder})
    muster("export", run.folder, "--to", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer(TEXT).input_ids == published.tokenizer(TEXT).input_ids
    end_tokens = {tokenizer.eos_token_id, GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id}
    assert end_tokens == {published.tokenizer.eos_token_id}
