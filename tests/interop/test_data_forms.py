"""Data as people have it, through the real programs."""

import csv
import gzip
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from transformers import PreTrainedTokenizerFast

from tests.cluster.cli import Muster
from tests.cluster.hub import TOKENIZER_FILES, download

type Row = dict[str, Any]

PAIRS = [("Name a planet with rings.", "", "Saturn, or «Uranus»."), ("Add these.", '19, 23;\n"4"', "46")]
ALPACA = [dict(zip(("instruction", "input", "output"), pair, strict=True)) for pair in PAIRS]
CHATS = [
    [{"role": "user", "content": f"{task}\n{given}".strip()}, {"role": "assistant", "content": answer}]
    for task, given, answer in PAIRS
]
MESSAGES = [{"messages": chat} for chat in CHATS]


def jsonl(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def separated(rows: list[Any], separator: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def table(rows: list[Row], form: str) -> bytes:
    sink, whole = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    if form == "stream":
        with pyarrow.ipc.new_stream(sink, whole.schema) as writer:
            writer.write_table(whole)
    else:
        {"parquet": pyarrow.parquet.write_table, "feather": pyarrow.feather.write_feather}[form](whole, sink)
    return sink.getvalue()


@dataclass
class Folder:
    muster: Muster
    path: Path

    def job(self, files: dict[str, bytes], *, top: Row | None = None, **data: Any) -> Path:
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)
        job = {
            "model": {"layers": 1, "hidden": 8, "heads": 1, "max_positions": 300},
            "data": {"train": list(files), "shuffle": False, **data},
            "train": {"epochs": 1, "global_batch": 64},
            **(top or {}),
        }
        (self.path / "job.json").write_text(json.dumps(job, default=str))
        return self.path / "job.json"

    def samples(self, files: dict[str, bytes], **data: Any) -> list[Row]:
        return list(self.muster("data", "show", self.job(files, **data), "--step", 1)["samples"])

    def refusal(self, files: dict[str, bytes], **data: Any) -> str:
        return self.muster.run("check", self.job(files, **data), status=2).stderr


@pytest.fixture
def folder(muster: Muster, tmp_path: Path) -> Folder:
    return Folder(muster, tmp_path)


def learnt(sample: Row) -> list[int]:
    return [label for label in sample["labels"] if label >= 0]


def test_the_same_rows_give_the_same_tokens_in_every_form(folder: Folder) -> None:
    header = list(ALPACA[0])
    sharegpt = [
        {"conversations": [{"from": "human", "value": a["content"]}, {"from": "gpt", "value": b["content"]}]}
        for a, b in CHATS
    ]
    untidy = [
        ["My data; 2025"],
        [],
        ["ID", " Instruction", "INPUT", "Output"],
        [1, *PAIRS[0]],
        [""] * 4,
        [2, *PAIRS[1]],
    ]
    files = {
        "plain.jsonl": jsonl(MESSAGES),
        "alpaca.json": b"\xef\xbb\xbf\n" + json.dumps(ALPACA, indent=2).encode(),
        "with_text.jsonl": jsonl([{**row, "text": "### Instruction: ...", "id": 1} for row in ALPACA]),
        "sharegpt_with_text.jsonl": jsonl([{**row, "text": "<s>..."} for row in sharegpt]),
        "empty_rows.jsonl": jsonl([ALPACA[0], dict.fromkeys(header, ""), dict.fromkeys(header), {}, ALPACA[1]]),
        "sharegpt.json.gz": gzip.compress(json.dumps(sharegpt).encode()),
        "completion.jsonl.zst": pyarrow.compress(
            jsonl([{"prompt": [a], "completion": [b]} for a, b in CHATS]), "zstd", asbytes=True
        ),
        "alpaca.csv": separated([header, *PAIRS]).encode(),
        "untidy.CSV": separated(untidy, ";").encode("utf-8-sig"),
        "excel.tsv.gz": gzip.compress(separated([header, *PAIRS], "\t").encode("utf-16")),
        "messages.csv": separated([["messages"], *([json.dumps(chat)] for chat in CHATS)]).encode(),
        "plain.parquet": table([MESSAGES[0], {"messages": None}, MESSAGES[1]], "parquet"),
        "alpaca.parquet.gz": gzip.compress(
            table([{key.title(): row[key] for key in row} for row in ALPACA], "parquet")
        ),
        "stream.arrow": table(sharegpt, "stream"),
        "file.arrow": table(MESSAGES, "feather"),
    }
    found: dict[str, list[Any]] = {name: [] for name in files}
    for sample in folder.samples(files):
        found[Path(sample["file"]).name].append((sample["tokens"], sample["labels"]))
    assert found == dict.fromkeys(files, found["plain.jsonl"])
    answers = [bytes(learnt({"labels": labels})).decode() for _, labels in found["plain.jsonl"]]
    assert answers == [f"{answer}<|im_end|>" for _, _, answer in PAIRS]


def test_documents_in_every_form(folder: Folder) -> None:
    rows = [{"text": "abc"}]
    files = {"a.txt.gz": gzip.compress(b"abc"), "a.json": json.dumps(rows).encode(), "a.csv": b"Text\nabc\n"}
    samples = folder.samples({**files, "a.parquet": table(rows, "parquet")}, seq_len=4, bos_id=7)
    assert [(sample["tokens"], sample["labels"]) for sample in samples] == [([7, *b"abc"], [*b"abc", 256])] * 4


def test_a_models_own_template_gives_the_ids_of_transformers(folder: Folder) -> None:
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct", TOKENIZER_FILES)
    reference = PreTrainedTokenizerFast.from_pretrained(model)
    plain = {"prompt": "The sky is", "completion": " blue."}
    *samples, last = folder.samples({"a.jsonl": jsonl([*MESSAGES, plain])}, tokenizer=model)
    for sample, chat in zip(samples, CHATS, strict=True):
        # The last is a newline, from which nothing is learnt.
        expected = reference.apply_chat_template(chat, return_dict=False)[:-2]
        assert sample["tokens"][: len(expected)] == expected
        assert "You are a helpful AI assistant" in sample["text"]
        assert reference.decode(learnt(sample)) == chat[1]["content"] + "<|im_end|>"
    assert last["text"].startswith("The sky is blue.")
    assert reference.decode(learnt(last)) == " blue.<|im_end|>"


def test_markers_become_tokens_only_for_conversations(folder: Folder) -> None:
    gpt2 = download("openai-community/gpt2", TOKENIZER_FILES)
    documents = folder.muster("check", folder.job({"a.parquet": table([{"text": "a"}], "parquet")}, tokenizer=gpt2))
    assert (documents["data"]["added_tokens"], documents["model"]["vocab"]) == ([], 50257)
    job = folder.job({"a.parquet": table(MESSAGES, "parquet")}, tokenizer=gpt2)
    chats = folder.muster("check", job)
    assert (chats["data"]["added_tokens"], chats["model"]["vocab"]) == (["<|im_start|>", "<|im_end|>"], 50259)
    sample = folder.muster("data", "show", job, "--step", 1)["samples"][0]
    assert (sample["tokens"][0], learnt(sample)[-1]) == (50257, 50258)


def test_a_folder_leaves_out_its_readme_and_the_eval_file(folder: Folder) -> None:
    files = {"d/README.md": b"About " * 99, "d/train.jsonl": jsonl(MESSAGES), "d/test.jsonl": jsonl(MESSAGES)}
    data = {"train": ["d"], "eval": ["d/test.jsonl"]}
    assert {Path(sample["file"]).name for sample in folder.samples(files, **data)} == {"train.jsonl"}
    listed = folder.muster.run("check", folder.job(files, **data)).stdout.replace(f"{folder.path}/", "")
    assert (
        "# data.train[0] gives 1 file:\n#   d/train.jsonl\n# data.train[0] leaves out 2 files:\n"
        "#   d/README.md, which describes the data\n#   d/test.jsonl, which is in data.eval\n"
    ) in listed


def test_a_saved_data_set_leaves_out_its_cache(folder: Folder) -> None:
    rows = table(MESSAGES, "stream")
    files = {"d/state.json": b"{}", "d/data-00000-of-00001.arrow": rows, "d/cache-bf829a7c168b3222.arrow": rows}
    assert len(folder.samples(files, train=["d"])) == len(MESSAGES)
    splits = {"s/dataset_dict.json": b"{}", "s/test/data.arrow": rows, "s/train/data.arrow": rows}
    assert "holds several splits" in folder.refusal(splits, train=["s"])


def test_a_long_conversation_is_refused_or_counted(folder: Folder) -> None:
    files = {"a.json": json.dumps([*ALPACA, {"instruction": "a", "output": "b" * 300}]).encode()}
    assert "a.json row 3: the conversation has 362 tokens, and model.max_positions is 300" in folder.refusal(files)
    done = folder.muster.run("run", folder.job(files, seq_len=300, chat={"truncate": True}))
    assert "1 of the 3 records in data.train are conversations that are cut" in done.stderr


def zeros_in_parquet() -> bytes:
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * (100 << 20)]}), sink, compression="zstd")
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("a.csv", b'instruction,output\n"a\nb",c\n\nd,e,f\n', "a.csv line 5: it has 3 cells and the header has 2"),
        ("a.csv", b'instruction,output,label\n"a\nb",c,\nd,e,0\n', 'a.csv line 4: the row has "label"'),
        ("a.csv", b"question,answer\na,b\n", "name the columns instruction and output"),
        ("a.json", json.dumps(ALPACA).encode()[:-9], "a.json row 2: the file ends before its JSON array does"),
        ("a.parquet", table(MESSAGES, "parquet")[:-9], "a.parquet: it cannot be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(jsonl(MESSAGES))[:-9], "a.jsonl.gz: it cannot be unpacked"),
        ("a.jsonl.gz", lambda: gzip.compress(b" " * (1 << 20)) * 10_000, "unpacks to more than 250 times its size"),
        ("a.parquet", zeros_in_parquet, "unpacks to more than 250 times its size"),
    ],
    ids=["cells", "label", "header", "array", "parquet", "gzip", "gzip bomb", "parquet bomb"],
)
def test_a_bad_file_fails_at_submit(folder: Folder, name: str, content: Any, fault: str) -> None:
    assert fault in folder.refusal({name: content() if callable(content) else content})


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 10 s of CPU"),
        ("{{ messages[0].content * 10**9 }}", "more than 1 GiB of memory"),
        ("{{ cycler.__init__.__globals__ }}", "reaches outside its sandbox at its line 1"),
    ],
    ids=["loop", "memory", "sandbox"],
)
def test_a_template_that_runs_wild_is_stopped_at_its_row(folder: Folder, body: str, fault: str) -> None:
    turns = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    (folder.path / "t.jinja").write_text(f"{{% if messages[-1].content == '46' %}}{body}{{% endif %}}{turns}")
    said = folder.refusal({"a.jsonl": jsonl(MESSAGES)}, chat={"jinja": "t.jinja"})
    assert "a.jsonl line 2: the chat template" in said
    assert fault in said
