"""Runs data_probe.cc, which prints the tokens and rows that a job would see."""

import json
import subprocess
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).resolve().parents[2] / "build/tests/data_probe"


def probe(data: dict[str, Any], **request: Any) -> Any:
    message = json.dumps({"spec": {"data": data}, **request}, default=str)
    done = subprocess.run([PROGRAM], input=message, capture_output=True, encoding="utf-8", timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def corpus_tokens(data: dict[str, Any], chunk_bytes: int = 1 << 18) -> list[int]:
    """Every token of the documents in data["eval"]."""
    rows = probe(data, chunk_bytes=chunk_bytes)
    return [rows[0]["tokens"][0], *(label for row in rows for label in row["labels"] if label >= 0)]
