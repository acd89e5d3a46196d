"""Muster's token ids are those of transformers and of SentencePiece."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import sentencepiece
from data_probe import corpus_tokens, probe
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.cluster.hub import TOKENIZER_FILES, download

TEXTS = [
    "It's a truth they'd've DOUBTED, and we'LL not repeat: 1,234,567.89 is 12345678 too many!",
    "模型在两台机器上训练，其中一台坏了。「没关系」、続けましょう。カタカナ 한국어도 됩니다 ２０２６年",
    "def step(x):\n\tif x >= 10:  # why\r\n        return {'a': [1, 2]}\n\n\n    y  =  a_b.c**2 </b>  \n",
    "Emoji 😀👍🏽 👨‍👩‍👧 🇨🇳 ❤️, cafe\u0301 and café, ﬁne Ⅻ ½ \u00a0no\u2003space\u180e\u200b\u0085 Привет مرحبا हिन्दी",
    " leading and trailing q\u0307\u0323 a\u0301\u0316\u0302\u0327 \u1112\u1161\u11ab \u0958 \ufdfa =\u0338 ",
    "a" * 300 + " " * 70 + "=" * 90,
    "\n",
    "",
]
SPECIALS = ["<unk>", "<s>", "</s>"]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
HUNYUAN_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]

CAPITALS, SMALL_LETTERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{CAPITALS}*{SMALL_LETTERS}+|[^\r\n\p{{L}}\p{{N}}]?{CAPITALS}+{SMALL_LETTERS}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def scrambled(count: int, extras: list[str], seed: int = 1) -> list[str]:
    """Random splices of the texts, which put every kind of character beside every other."""
    chance = random.Random(seed)
    source = "".join(TEXTS[:5])

    def scrap() -> str:
        start = chance.randrange(len(source))
        return chance.choice(extras) if chance.random() < 0.2 else source[start : start + chance.randrange(1, 12)]

    return ["".join(scrap() for _ in range(chance.randrange(1, 20))) for _ in range(count)]


def check_against(reference: Any, folder: Path, scratch: Path) -> None:
    texts = TEXTS + scrambled(300, [" ", "  ", "\n", "☃", *reference.get_added_vocab()])
    expected = [reference.encode(text, add_special_tokens=False) for text in texts]
    result = probe({"tokenizer": folder}, texts=texts)
    for text, ours, theirs in zip(texts, result["ids"], expected, strict=True):
        assert ours == theirs, text
    assert result["decoded"] == [reference.decode(ids, clean_up_tokenization_spaces=False) for ids in expected]
    assert result["size"] == len(reference)
    assert result["eod_id"] == reference.eos_token_id
    assert result["prompt_start"] == reference.encode("")

    (scratch / "whole.txt").write_bytes("".join(texts).encode())
    whole = (scratch / "whole.txt").read_text(encoding="utf-8")
    tokens = corpus_tokens({"tokenizer": folder, "eval": [scratch / "whole.txt"]}, chunk_bytes=1)
    assert tokens == [*reference.encode(whole), reference.eos_token_id]


def test_gpt2(tmp_path: Path) -> None:
    folder = download("openai-community/gpt2", TOKENIZER_FILES)
    check_against(AutoTokenizer.from_pretrained(folder), folder, tmp_path)


@pytest.fixture(scope="module")
def smollm2() -> Path:
    return download("HuggingFaceTB/SmolLM2-135M-Instruct", TOKENIZER_FILES)


def test_smollm2(smollm2: Path, tmp_path: Path) -> None:
    # This class follows tokenizer.json. AutoTokenizer of transformers 5 swaps in GPT-2's pre-tokenizer and so loses the
    # Digits step that the model was trained with, which changes how the white space before a number is cut.
    check_against(PreTrainedTokenizerFast.from_pretrained(smollm2), smollm2, tmp_path)
    texts = [text.replace(" ½", "").replace(" Ⅻ", "") for text in TEXTS]
    automatic = AutoTokenizer.from_pretrained(smollm2)
    assert probe({"tokenizer": smollm2}, texts=texts)["ids"] == [automatic.encode(text) for text in texts]


def test_chatml_is_the_template_of_smollm2(smollm2: Path, tmp_path: Path) -> None:
    reference = PreTrainedTokenizerFast.from_pretrained(smollm2)
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, reversed(TEXTS[:5]), strict=True)]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    [row] = probe({"tokenizer": smollm2, "eval": [tmp_path / "chat.jsonl"], "seq_len": 1000}, chunk_bytes=1)
    expected = reference.apply_chat_template(messages, return_dict=False)
    assert row["tokens"] == expected
    supervised = reference.decode([label for label in row["labels"] if label >= 0])
    assert supervised == f"{TEXTS[2]}<|im_end|>{TEXTS[0]}<|im_end|>"


def byte_level(*splits: Any, normalizer: Any = None, prefix: bool = False, **options: Any) -> Any:
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=not splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=SPECIALS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(TEXTS + scrambled(200, [" "], seed=2), trainer)
    return tokenizer


def isolate(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def with_start_token(tokenizer: Any) -> Any:
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def byte_fallback(pre_tokenizer: Any, normalizer: Any = None, merge_across_words: bool = False) -> Any:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(split=not merge_across_words)
    specials = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
    learner.train_from_iterator(TEXTS[:3], trainers.BpeTrainer(vocab_size=500, special_tokens=specials))
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return with_start_token(tokenizer)


def with_fussy_tokens(tokenizer: Any) -> Any:
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<right>most", normalized=False),
            AddedToken("not", single_word=True),
            AddedToken("fine", normalized=True),
        ]
    )
    return tokenizer


def gemma_style() -> Any:
    """No space is put in front, and runs of spaces and of newlines are added tokens."""
    split = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer = byte_fallback(split, normalizers.Replace(" ", "▁"), merge_across_words=True)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "▁▁▁", "</b>")])
    return tokenizer


def phi3_style() -> Any:
    tokenizer = STYLES["llama2_legacy"]()
    tokenizer.add_special_tokens([AddedToken(text, rstrip=True, normalized=False) for text in ("<|user|>", "<|end|>")])
    return tokenizer


def deepseek_style() -> Any:
    tokenizer = byte_level(*map(isolate, HUNYUAN_PATTERNS), normalizer=normalizers.Sequence([]))
    tokenizer.add_tokens(
        [AddedToken(text, normalized=True) for text in ("<\uff5cUser\uff5c>", "<\uff5ctool▁sep\uff5c>")]
    )
    return tokenizer


STYLES: dict[str, Callable[[], Any]] = {
    "llama2": lambda: byte_fallback(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "llama2_legacy": lambda: byte_fallback(
        None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "metaspace_split": lambda: byte_fallback(pre_tokenizers.Metaspace()),
    "merges_across_words": lambda: byte_fallback(pre_tokenizers.Metaspace(split=False), merge_across_words=True),
    "llama3": lambda: with_start_token(byte_level(isolate(LLAMA3_PATTERN), ignore_merges=True)),
    "qwen": lambda: byte_level(isolate(LLAMA3_PATTERN.replace("{1,3}", "")), normalizer=normalizers.NFC()),
    "hunyuan": lambda: byte_level(*map(isolate, HUNYUAN_PATTERNS)),
    "tekken": lambda: with_start_token(byte_level(isolate(TEKKEN_PATTERN), ignore_merges=True)),
    "olmo2": lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "removed", invert=True)),
    "gemma": gemma_style,
    "phi3": phi3_style,
    "deepseek": deepseek_style,
    "prefix_space": lambda: with_fussy_tokens(byte_level(normalizer=normalizers.NFKC(), prefix=True)),
    "split_behaviors": lambda: byte_level(
        pre_tokenizers.Split("\t", "removed"),
        pre_tokenizers.Split(" ", "merged_with_next"),
        pre_tokenizers.Split(".", "merged_with_previous"),
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.Digits(),
        pre_tokenizers.Split(Regex("[^z]+"), "removed", invert=True),
        normalizer=normalizers.NFD(),
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_trained_tokenizer(style: str, tmp_path: Path) -> None:
    PreTrainedTokenizerFast(tokenizer_object=STYLES[style](), eos_token="</s>").save_pretrained(tmp_path)
    check_against(AutoTokenizer.from_pretrained(tmp_path), tmp_path, tmp_path)


def train_sentencepiece(folder: Path, **options: Any) -> Any:
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(scrambled(200, [" "], seed=2)),
            model_writer=model,
            vocab_size=600,
            byte_fallback=True,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece(kind: str, tmp_path: Path) -> None:
    reference = train_sentencepiece(tmp_path, model_type=kind)
    texts = TEXTS + scrambled(300, [" ", "\n", "☃"])
    result = probe({"tokenizer": tmp_path}, texts=[*texts, "one</s> two"])
    assert result["ids"][:-1] == reference.encode(texts)
    assert result["decoded"][:-1] == reference.decode(reference.encode(texts))
    assert result["ids"][-1] == [*reference.encode("one"), reference.eos_id(), *reference.encode("two")]
    assert (result["size"], result["eod_id"], result["prompt_start"]) == (len(reference), reference.eos_id(), [])


def test_sentencepiece_of_llama2(tmp_path: Path) -> None:
    reference = train_sentencepiece(
        tmp_path, model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False
    )
    config = {"add_bos_token": True, "bos_token": "<s>", "added_tokens_decoder": {"600": {"content": "<new>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    result = probe({"tokenizer": tmp_path}, texts=["a</s>b<new> c"])
    assert result["decoded"] == ["a</s>b<new> c"]
    assert {reference.eos_id(), 600} < set(result["ids"][0])
    assert (result["size"], result["prompt_start"]) == (601, [reference.bos_id()])

    (tmp_path / "whole.txt").write_bytes("".join(scrambled(300, [" ", "\n"])).encode())
    whole = (tmp_path / "whole.txt").read_text(encoding="utf-8")
    tokens = corpus_tokens({"tokenizer": tmp_path, "eval": [tmp_path / "whole.txt"]}, chunk_bytes=1)
    assert tokens == [reference.bos_id(), *reference.encode(whole), reference.eos_id()]
