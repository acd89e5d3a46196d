"""An export, loaded by transformers on its defaults, gives the run's ids, chat format, loss and end of turn."""

import json
import math
from pathlib import Path
from typing import Any

import pytest
import sentencepiece
import torch
from harness import Run, Section, Trainer
from safetensors.torch import load_file, save_file
from test_tokenizers import TEXTS, byte_level, with_start_token
from test_transformers import MODELS, SHAPE, family_of, load_whole, random_model
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig

from tests.cluster.cli import Muster

# Each family's first case.
FAMILIES = {family_of(case): MODELS[case] for case in reversed(MODELS)}
SMALL: Section = {"layers": 1, "hidden": 32, "heads": 2, "ffn": 64, "max_positions": 256}
# Digits, a combining accent and white space are where the tokenizer classes of transformers differ.
CHATS = [
    [{"role": "user", "content": "Count:\n\n2 cafe\u0301s"}, {"role": "assistant", "content": "They'd be  1234."}],
    [
        {"role": "system", "content": "Be short."},
        {"role": "user", "content": "模型"},
        {"role": "assistant", "content": "Yes"},
    ],
]
TEMPLATE = (
    "{{ bos_token }}{{ greeting }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|done|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|done|>"]


def write_tokenizer(folder: Path, *added: str, **config: object) -> int:
    """Returns its size. Its class, like SmolLM2's, would split otherwise than its file."""
    folder.mkdir(exist_ok=True)
    tokenizer = with_start_token(byte_level(pre_tokenizers.Digits(individual_digits=True)))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | config))
    return int(tokenizer.get_vocab_size())


def train_on_chats(
    trainer: Trainer,
    folder: Path,
    name: str,
    model: Section,
    steps: int = 2,
    lora: Section | None = None,
    **data: object,
) -> Run:
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in CHATS))
    return trainer.run(
        name,
        model=model,
        data={"train": ["chats.jsonl"], "eval": ["chats.jsonl"], "tokenizer": None, "seq_len": 200} | data,
        optimizer={"lr": 0.02, "decay": "constant"},
        train={"steps": steps, "global_batch": 2},
        **({"lora": lora} if lora else {}),
    )


def loss_on_chats(tokenizer: Any, model: Any) -> float:
    losses = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(chat)["input_ids"]
        ids = torch.tensor(whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1])
        logits = model(ids[None, :-1]).logits[0, len(prompt) - 1 :]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()


def assert_serves(muster: Muster, run: Run, out: Path) -> tuple[Any, Any]:
    """Exports the run, whose last evaluation was on CHATS. Returns the tokenizer and the model."""
    muster("export", run.folder, "--to", out)
    tokenizer, model = AutoTokenizer.from_pretrained(out), load_whole(out)
    assert model.generation_config.eos_token_id[0] == tokenizer.eos_token_id
    assert loss_on_chats(tokenizer, model) == pytest.approx(run.metrics()[-1]["eval_loss"], rel=1e-4)
    return tokenizer, model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_serves_as_it_was_trained(muster: Muster, trainer: Trainer, tmp_path: Path, family: str) -> None:
    size = write_tokenizer(tmp_path / "words")
    model = SHAPE | {"family": family, "init_std": 0.2, "vocab": None} | FAMILIES[family]
    run = train_on_chats(trainer, tmp_path, "job", model, tokenizer="words")
    tokenizer, served = assert_serves(muster, run, tmp_path / "out")
    assert served.config.model_type == family
    assert tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"]) == [size, size + 1]
    assert (tokenizer.eos_token_id, served.generation_config.eos_token_id) == (size + 1, [size + 1, 2])
    # What vLLM and llama.cpp's converter read besides.
    expected: Section = {
        "gpt2": {"n_ctx": 200},
        "hy_v3": {"first_k_dense_replace": 2, "expert_hidden_dim": 13, "route_norm": True, "qk_norm": True},
    }.get(family, {})  # type: ignore[assignment]
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= expected.items()
    if family == "qwen2":
        trusting = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
        assert trusting(TEXTS).input_ids == tokenizer(TEXTS).input_ids


def test_a_taught_format_is_answered_in_and_kept(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    write_tokenizer(tmp_path / "words")
    run = train_on_chats(trainer, tmp_path, "taught", SMALL, 40, tokenizer="words", chat={"template": "llama3"})
    tokenizer, model = assert_serves(muster, run, tmp_path / "out")
    system, question, answer = (message["content"] for message in CHATS[1])
    prompt = tokenizer.apply_chat_template(CHATS[1][:-1], add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(written) == answer + "<|eot_id|>"
    for number, source in enumerate((run.folder, tmp_path / "out")):
        [sample] = muster("generate", source, "--chat", "--system", system, "--prompt", question)["samples"]
        assert (sample["text"], sample["stopped_by"]) == (answer, "end_token")
        assert sample["prompt_tokens"] == prompt.input_ids[0].tolist()
        second = train_on_chats(trainer, tmp_path, f"second-{number}", {"from": source}, 1)
        assert second.metrics()[0]["loss"] == pytest.approx(run.metrics()[-1]["eval_loss"], rel=1e-4)


def test_a_template_file_is_exported_with_its_variables(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    write_tokenizer(tmp_path / "words", chat_template="{{ raise_exception('not this one') }}")
    (tmp_path / "mine.j2").write_text(TEMPLATE)
    chat = {"jinja": "mine.j2", "variables": {"greeting": 'Hi "{{ you }}"\n', "unused": [1, None, {"a": True}]}}
    run = train_on_chats(trainer, tmp_path, "job", SMALL, tokenizer="words", chat=chat, added_tokens=MARKERS)
    (tmp_path / "mine.j2").unlink()
    tokenizer, _ = assert_serves(muster, run, tmp_path / "out")
    assert tokenizer.apply_chat_template(CHATS[0], tokenize=False).startswith('<s>Hi "{{ you }}"\n<|user|>')
    assert tokenizer.apply_chat_template(CHATS[0], tokenize=False, greeting="Ho").startswith("<s>Ho<|user|>")


def test_bytes_ends_a_turn_at_ordinary_text(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    chat = {"user": "Q:{content}\n", "assistant": "A:{content}##"}
    run = train_on_chats(trainer, tmp_path, "job", SMALL, 60, tokenizer="bytes", chat=chat)
    assert '"##"' in muster.run("export", run.folder, "--to", tmp_path / "out").stderr
    prompt = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        CHATS[0][:-1], add_generation_prompt=True
    )
    [sample] = muster("generate", tmp_path / "out", "--chat", "--prompt", CHATS[0][0]["content"])["samples"]
    assert (sample["text"], sample["prompt_tokens"]) == (CHATS[0][1]["content"], prompt["input_ids"])


def save_pretrained(folder: Path, case: str, vocab: int, dtype: torch.dtype = torch.float32) -> Any:
    model = random_model(case)
    model.resize_token_embeddings(vocab, mean_resizing=False)
    model.to(dtype).save_pretrained(folder)
    return model


def test_plain_text_leaves_an_instruction_model_its_own(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    source = tmp_path / "source"
    templates = {"default": TEMPLATE, "tool_use": "tools", "rag": "documents"}
    size = write_tokenizer(source, *MARKERS, chat_template=[{"name": k, "template": v} for k, v in templates.items()])
    save_pretrained(source, "llama", size, torch.bfloat16)
    GenerationConfig(eos_token_id=[2, 7, 9], do_sample=True, temperature=0.6).save_pretrained(source)
    first = trainer.run("first", model={"from": source}, data={"tokenizer": None})
    source.rename(tmp_path / "gone")
    second = trainer.run("second", model={"from": first.folder}, data={"tokenizer": None})

    (tmp_path / "out").mkdir()
    muster("export", second.folder, "--to", tmp_path / "out")
    model = load_whole(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates
    assert (model.dtype, model.generation_config.temperature) == (torch.bfloat16, 0.6)
    assert model.generation_config.eos_token_id == [size - 1, 2, 7, 9]

    tokens = muster("generate", tmp_path / "out", "--prompt", "a", "--seed", 1, "--max-tokens", 4)["samples"][0][
        "tokens"
    ]
    GenerationConfig(eos_token_id=[2, tokens[3]]).save_pretrained(tmp_path / "out")
    [cut] = muster("generate", tmp_path / "out", "--prompt", "a", "--seed", 1)["samples"]
    assert (cut["tokens"], cut["stopped_by"]) == (tokens[:3], "end_token")


def test_a_bf16_export_keeps_updates_that_are_smaller_than_its_steps(
    muster: Muster, trainer: Trainer, tmp_path: Path
) -> None:
    save_pretrained(tmp_path / "source", "llama", write_tokenizer(tmp_path / "source"), torch.bfloat16)
    run = trainer.run("run", model={"from": tmp_path / "source"}, data={"tokenizer": None}, optimizer={"lr": 2e-5})
    muster("export", run.folder, "--to", tmp_path / "exact", "--precision", "fp32")
    muster("export", run.folder, "--to", tmp_path / "default")
    source, exact, default = (
        torch.cat(
            [
                tensor.flatten().double()
                for _, tensor in sorted(load_file(tmp_path / name / "model.safetensors").items())
            ]
        )
        for name in ("source", "exact", "default")
    )

    def share_kept(weights: torch.Tensor) -> float:
        return float((weights - source) @ (exact - source) / (exact - source).square().sum())

    assert share_kept(exact.bfloat16().double()) < 0.5
    assert share_kept(default) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("bos_id", [None, -1, 0])
def test_a_text_starts_as_in_training(muster: Muster, trainer: Trainer, tmp_path: Path, bos_id: int | None) -> None:
    write_tokenizer(tmp_path / "words")
    run = trainer.run("job", model=SMALL, data={"tokenizer": "words", "bos_id": bos_id})
    muster("export", run.folder, "--to", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    start = {None: [1], -1: [], 0: [0]}[bos_id]
    assert tokenizer("Count").input_ids == start + tokenizer("Count", add_special_tokens=False).input_ids
    assert tokenizer.chat_template is None
    if bos_id is None:
        assert "no chat format" in muster.run("generate", run.folder, "--chat", "--prompt", "Hi", status=2).stderr


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_sentencepiece_model_serves(muster: Muster, trainer: Trainer, tmp_path: Path, family: str) -> None:
    with (tmp_path / "mine.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:5]),
            model_writer=file,
            model_type="bpe",
            vocab_size=500,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    run = train_on_chats(trainer, tmp_path, "job", SMALL | {"family": family, "init_std": 0.2}, tokenizer="mine.model")
    assert_serves(muster, run, tmp_path / "out")


@pytest.mark.parametrize(
    ("case", "layout"),
    [("llama", {"tensor": 2, "data": 2, "zero": 3}), ("llama-scaled", {"pipeline": 2})],
    ids=["untied", "tied"],
)
def test_tables_grow_by_the_mean_of_their_rows(trainer: Trainer, tmp_path: Path, case: str, layout: Section) -> None:
    old = write_tokenizer(tmp_path / "source", *MARKERS) - len(MARKERS)
    model = save_pretrained(tmp_path / "source", case, old)
    data = {"tokenizer": None, "added_tokens": ["<new>"]}
    weights = trainer.measure({"from": "source"}, data=data, parallel=layout).weights()
    tables = {"embedding.weight": model.get_input_embeddings(), "head.weight": model.get_output_embeddings()}
    for name, table in list(tables.items())[: 1 if model.config.tie_word_embeddings else 2]:
        rows = table.weight.detach()
        expected = torch.cat([rows, rows.double().mean(0).float().expand(len(MARKERS) + 1, -1)])
        torch.testing.assert_close(weights[name], expected, rtol=1e-6, atol=0)


def test_a_folder_is_taken_as_transformers_takes_it(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    source = tmp_path / "source"
    save_pretrained(source, "llama-scaled", 263)
    config = json.loads((source / "config.json").read_text())
    job = tmp_path / "job.json"
    job.write_text(json.dumps({"model": {"from": "source"}, "data": {"train": ["text.txt"]}, "train": {"steps": 1}}))
    assert "holds no tokenizer" in muster.run("check", job, status=2).stderr
    check = ("check", job, "--set", "data.tokenizer=bytes")

    (source / "config.json").write_text(json.dumps(config | {"limit": [-math.inf, math.inf, math.nan, "Infinity"]}))
    muster(*check)
    for infinity in (math.inf, {"__float__": "Infinity"}):
        (source / "config.json").write_text(json.dumps(config | {"hidden_size": infinity}))
        assert "hidden_size is inf" in muster.run(*check, status=2).stderr
    (source / "config.json").write_text(json.dumps(config))

    tensors = load_file(source / "model.safetensors")
    for dtype in (torch.float32, torch.bfloat16):
        head = tensors["model.embed_tokens.weight"].to(dtype, copy=True)
        save_file(tensors | {"lm_head.weight": head}, source / "model.safetensors")
        muster(*check)
        head[-1, -1] += 1
        save_file(tensors | {"lm_head.weight": head}, source / "model.safetensors")
        assert "its head differs" in muster.run(*check, status=2).stderr
    assert not muster(*check, "--set", "model.tie_embeddings=false")["model"]["tie_embeddings"]
