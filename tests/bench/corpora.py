"""Texts for the tokenizer's benchmark, from what every machine has."""

import json
import random
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

DOCUMENT_CHARACTERS = 4000


def python_library() -> Iterator[str]:
    """Real code and English, in which words repeat as they really do."""
    library = Path(sysconfig.get_path("stdlib"))
    for file in sorted(library.glob("*.py")) + sorted(library.glob("*/*.py")):
        text = file.read_text(encoding="utf-8", errors="replace")
        for start in range(0, len(text), DOCUMENT_CHARACTERS):
            yield text[start : start + DOCUMENT_CHARACTERS]


def unrepeated_words() -> Iterator[str]:
    """Made-up words, numbers and Chinese, so that no cache of words helps."""
    chance = random.Random(1)
    onsets = ["", "ch", "pr", "st", "th", *"bcdfghlmnprstvw"]
    syllables = [onset + vowel + end for onset in onsets for vowel in "aeiou" for end in ["", *"lnrst"]]
    chinese = [chr(code) for code in range(0x4E00, 0x5E00)]

    def word() -> str:
        kind = chance.random()
        if kind < 0.85:
            return "".join(chance.choices(syllables, k=3))
        return str(chance.randrange(10**6)) + "." if kind < 0.9 else "".join(chance.choices(chinese, k=4)) + "，"

    while True:
        yield " ".join(word() for _ in range(DOCUMENT_CHARACTERS // 10))


def first_bytes(documents: Iterable[str], size: int) -> list[str]:
    taken = []
    for document in documents:
        taken.append(document)
        size -= len(document.encode())
        if size <= 0:
            break
    return taken


def write_jsonl(file: Path, rows: Iterable[object]) -> Path:
    with file.open("w", encoding="utf-8") as out:
        out.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return file
