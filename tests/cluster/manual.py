"""Finds the examples in the README and in docs/."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from .cli import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
PROGRAMS = ("muster", "muster-coordinator", "muster-worker", "./run")
FENCE = re.compile(r"^ *```(?P<language>\S*)\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"

    @property
    def runs_here(self) -> bool:
        return self.language == "sh" and not self.text.startswith("# Needs ")


def blocks(page: str) -> list[Block]:
    """One with no language counts as shell if it calls a program of ours."""
    text = (ROOT / page).read_text()
    found = []
    for fence in FENCE.finditer(text):
        body = textwrap.dedent(fence["text"])
        calls = any(line.split(" ")[0] in PROGRAMS for line in body.splitlines())
        language = fence["language"] or ("sh" if calls else "")
        found.append(Block(page, text.count("\n", 0, fence.start()) + 1, language, body))
    return found


def code_spans(page: str) -> list[str]:
    """Those of the prose that start with a program of ours."""
    spans = re.findall(r"`([^`]+)`", FENCE.sub("", (ROOT / page).read_text()))
    return [span.replace("\n", " ") for span in spans if span.split(" ")[0] in PROGRAMS]


def calls_in(script: str) -> Iterator[list[str]]:
    """The words of each call of a program of ours, also inside $(...) and after the likes of `kubectl exec`."""
    for line in script.replace("\\\n", " ").splitlines():
        for inner in re.findall(r"\$\(([^()]*)\)", line):
            yield from calls_in(inner)
        lexer = shlex.shlex(re.sub(r"\$\([^()]*\)", "RESULT", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        command: list[str] = []
        for word in (*lexer, ";"):
            if word.strip(lexer.punctuation_chars):
                command.append(word)
                continue
            starts = [at for at, name in enumerate(command) if name in PROGRAMS and (at == 0 or "exec" in command[:at])]
            if starts:
                yield command[starts[-1] :]
            command = []


def jobs_in(block: Block) -> list[dict[str, Any]]:
    """A block that repeats one section, a line each, shows alternatives."""
    lines = block.text.splitlines()
    alternatives = len({line.partition(":")[0] for line in lines}) == 1
    return [yaml.safe_load(text) for text in (lines if alternatives else [block.text])]
