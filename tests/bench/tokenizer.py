"""Tokenising against Hugging Face `tokenizers`, or with --growth, the cost of a corpus ten times as large.

Muster's time covers reading and parsing JSONL, tokenising, and writing and syncing the ids. The peer's covers only
encode_batch_fast on strings in memory. Each round starts with empty word caches. Loading is left out.
"""

import argparse
import array
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
from tokenizers import Tokenizer

from tests.cluster.cli import ROOT
from tests.cluster.specs import Json

from .corpora import first_bytes, python_library, unrepeated_words, write_jsonl
from .workload import print_table

PROGRAM = ROOT / "build/tests/data_timing"
MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TEXTS = {"Python's library": python_library, "unrepeated words": unrepeated_words}
END_TOKEN = 0
SEQ_LEN = 1024
MB = 10**6


def tokenizer_file(model: str) -> str:
    return str(huggingface_hub.hf_hub_download(MODELS[model], "tokenizer.json"))


def muster(verb: str, data: Json, folder: Path, cores: set[int]) -> Json:
    """The cost of each phase of data_timing.cc."""
    job = json.dumps({"data": {"eod_id": END_TOKEN, "seq_len": SEQ_LEN, "shuffle": True, **data}}, default=str)
    output = subprocess.check_output(
        [PROGRAM, verb, job, folder], preexec_fn=lambda: os.sched_setaffinity(0, cores), timeout=600
    )
    phases: Json = json.loads(output)
    return phases


def muster_round(tokenizer: str, file: Path, cores: set[int]) -> tuple[Json, list[int]]:
    with tempfile.TemporaryDirectory(dir=file.parent) as store:
        cost = muster("tokenize", {"tokenizer": tokenizer, "train": [file]}, Path(store), cores)["tokenize"]
        return cost, array.array("H", Path(store, "text").read_bytes()).tolist()


def peer_round(tokenizer: str, documents: list[str], cores: set[int]) -> tuple[Json, list[int]]:
    # It is read at each call. Without it, the work is done on the caller's thread.
    os.environ["TOKENIZERS_PARALLELISM"] = str(len(cores) > 1).lower()
    peer = Tokenizer.from_file(tokenizer)
    start, cpu_start = time.perf_counter(), time.process_time()
    encodings = peer.encode_batch_fast(documents, add_special_tokens=False)
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return cost, [token for encoding in encodings for token in (*encoding.ids, END_TOKEN)]


def compare(folder: Path, rounds: int, size: int) -> None:
    def median(costs: list[Json], key: str) -> float:
        return float(statistics.median(cost[key] for cost in costs))

    def speed(megabytes: float, costs: list[Json]) -> str:
        rates = [megabytes / cost["seconds"] for cost in costs]
        return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"

    every_core = os.sched_getaffinity(0)
    rows = [["tokenizer", "text", "threads", "Muster, MB/s", "`tokenizers`, MB/s", "ratio", "ratio by CPU time"]]
    texts = {name: first_bytes(source(), size) for name, source in TEXTS.items()}
    for model, (text, documents) in itertools.product(MODELS, texts.items()):
        tokenizer = tokenizer_file(model)
        file = write_jsonl(folder / "corpus.jsonl", ({"text": document} for document in documents))
        megabytes = sum(len(document.encode()) for document in documents) / MB
        for cores in ({min(every_core)}, every_core):
            ours, theirs = [], []
            for _ in range(rounds):
                our_cost, our_ids = muster_round(tokenizer, file, cores)
                their_cost, their_ids = peer_round(tokenizer, documents, cores)
                if our_ids != their_ids:
                    raise SystemExit(f"the ids of {model} differ on {text}")
                ours.append(our_cost)
                theirs.append(their_cost)
            ratios = [f"{median(theirs, key) / median(ours, key):.1f} ×" for key in ("seconds", "cpu_seconds")]
            rows.append([model, text, str(len(cores)), speed(megabytes, ours), speed(megabytes, theirs), *ratios])
    print(f"Median (range) of {rounds} rounds on {size / MB:g} MB. The ids agreed in every round.\n")
    print_table(rows)


class Shapes:
    """Each method writes a corpus that is large in one way, and returns its part of a job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.documents = first_bytes(python_library(), 5 * MB)

    def scraps(self, count: int, length: int) -> Iterator[str]:
        return (document[:length] for document in itertools.islice(itertools.cycle(self.documents), count))

    def text(self, megabytes: int) -> str:
        return "".join(first_bytes(itertools.cycle(self.documents), megabytes * MB))

    def one_text(self, megabytes: int) -> Json:
        (self.folder / "corpus.txt").write_text(self.text(megabytes), encoding="utf-8")
        return {"train": [self.folder]}

    def one_line(self, megabytes: int) -> Json:
        return {"train": [write_jsonl(self.folder / "corpus.jsonl", [{"text": self.text(megabytes)}])]}

    def short_documents(self, count: int) -> Json:
        return {"train": [write_jsonl(self.folder / "corpus.jsonl", ({"text": one} for one in self.scraps(count, 60)))]}

    def conversations(self, count: int) -> Json:
        roles = ("user", "assistant")
        rows = ({"messages": [{"role": role, "content": one} for role in roles]} for one in self.scraps(count, 150))
        return {"train": [write_jsonl(self.folder / "corpus.jsonl", rows)]}

    def files(self, count: int) -> Json:
        for number, scrap in enumerate(self.scraps(count, 1000)):
            (self.folder / f"{number}.txt").write_text(scrap, encoding="utf-8")
        return {"train": [self.folder]}

    def blend(self, count: int) -> Json:
        files = [self.folder / f"{number}.txt" for number in range(count)]
        for file, start in zip(files, itertools.cycle(range(len(self.documents) - 5))):
            file.write_text("".join(self.documents[start : start + 5]), encoding="utf-8")
        return {"train": files, "weights": [1] * count}


def growth(folder: Path) -> None:
    shapes = Shapes(folder / "corpus")
    usual: dict[str, tuple[Callable[[int], Json], int]] = {
        "MB in one text": (shapes.one_text, 10),
        "MB on one line": (shapes.one_line, 3),
        "short documents": (shapes.short_documents, 50_000),
        "conversations": (shapes.conversations, 5000),
        "files": (shapes.files, 3000),
        "corpora in a blend": (shapes.blend, 50),
    }
    tokenizer, cores = tokenizer_file("GPT-2"), os.sched_getaffinity(0)
    rows = [["corpus", "prepare", "its peak", "open again", "its peak", "read a row", "private memory then"]]
    for name, (write, count) in usual.items():
        for size in (count, 10 * count):
            shapes.folder.mkdir()
            data = {"tokenizer": tokenizer, **write(size)}
            first, again = (muster("open", data, shapes.folder / ".cache", cores) for _ in range(2))
            shutil.rmtree(shapes.folder)
            read = again["read"]
            rows.append(
                [
                    f"{size:,} {name}",
                    f"{first['open']['cpu_seconds']:.2f} s",
                    f"{first['open']['peak_bytes'] / 2**20:.0f} MiB",
                    f"{1e3 * again['open']['cpu_seconds']:.1f} ms",
                    f"{again['open']['peak_bytes'] / 2**20:.0f} MiB",
                    f"{1e6 * read['cpu_seconds'] / read['rows']:.1f} µs",
                    f"{read['private_bytes'] / 2**20:.0f} MiB",
                ]
            )
    print(f"CPU time on {len(cores)} threads, with GPT-2's tokenizer. A row has {SEQ_LEN:,} tokens.\n")
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=float, default=2, help="of each text; raise it on more than a few cores")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        if flags.growth:
            growth(Path(folder))
        else:
            compare(Path(folder), flags.rounds, int(flags.megabytes * MB))


if __name__ == "__main__":
    main()
