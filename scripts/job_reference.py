#!/usr/bin/env python3
"""Writes docs/job-reference.md from the comments, defaults and bounds in job.proto."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "proto/muster/v1/job.proto"
TARGET = ROOT / "docs/job-reference.md"

BLOCK = re.compile(r"(message|enum) (\w+) \{")
MEMBER = re.compile(r"(repeated )?(?:([\w.]+|map<string, string>) )?(\w+) = \d+(?: \[(.*)\])?;")
SCALARS = {
    "string": "text",
    "bool": "flag",
    "double": "number",
    "int32": "integer",
    "int64": "integer",
    "uint64": "integer",
    "map<string, string>": "names and texts",
    "google.protobuf.Struct": "names and values",
}
BOUNDS = {"(at_least)": "≥", "(above)": ">", "(at_most)": "≤", "(below)": "<"}

INTRODUCTION = """\
# Job reference

<!-- scripts/job_reference.py writes this page from proto/muster/v1/job.proto. -->

Every key of a job file. [The command line](cli.md#job-files) covers the file's syntax, paths and `--set`.
`muster check JOB.yaml` prints the values that a job ends up with. A key of `model` with no default here takes that of
its family.
"""


@dataclass
class Member:
    """A field of a message, or a value of an enum."""

    name: str
    type: str
    repeated: bool
    options: dict[str, str]
    comment: str


@dataclass
class Block:
    """A message or an enum."""

    is_enum: bool
    comment: str
    members: list[Member] = field(default_factory=list)

    def spelling(self, value: str) -> str:
        """An enum value as a job file has it."""
        return value.removeprefix(self.members[0].name.removesuffix("UNSPECIFIED")).lower()


def parse(text: str) -> dict[str, Block]:
    blocks: dict[str, Block] = {}
    block: Block | None = None
    comment: list[str] = []
    for number, line in enumerate((raw.strip() for raw in text.splitlines()), start=1):
        if line.startswith("//"):
            comment.append(line.removeprefix("//").strip())
            continue
        if block is None:
            if opened := BLOCK.fullmatch(line):
                block = blocks[opened[2]] = Block(opened[1] == "enum", " ".join(comment))
        elif member := MEMBER.fullmatch(line):
            options = dict(re.findall(r'([\w()]+) = ("[^"]*"|[^,]+)', member[4] or ""))
            block.members.append(Member(member[3], member[2] or "", bool(member[1]), options, " ".join(comment)))
        elif line == "}":
            block = None
        elif line and not line.startswith("reserved "):
            sys.exit(f"{SOURCE}:{number}: expected one whole field on the line, not: {line}")
        comment = []
    return blocks


def describe(member: Member, key: str, blocks: dict[str, Block]) -> list[str]:
    """The cells of a key's row."""
    default = member.options.get("default", "").strip('"')
    meaning = member.comment
    block = blocks.get(member.type)
    if block is None:
        kind = "path" if "(is_path)" in member.options else SCALARS[member.type]
        limits = [f"{sign} {member.options[bound]}" for bound, sign in BOUNDS.items() if bound in member.options]
        values = f"{kind} {', '.join(limits)}".strip()
    elif block.is_enum:
        choices = [choice for choice in block.members[1:] if f'"{choice.name}"' != member.options.get("(never)")]
        values = ", ".join(f"`{block.spelling(choice.name)}`" for choice in choices)
        default = block.spelling(default)
        notes = [f"`{block.spelling(choice.name)}`: {choice.comment}" for choice in choices if choice.comment]
        meaning = "<br>".join(part for part in [meaning or block.comment, *notes] if part)
    else:
        values = f"[section](#{key.replace('.', '')})"
    if member.repeated:
        values = f"list of: {values}"
    meaning = meaning.replace("*", r"\*").replace("|", r"\|")
    return [f"`{member.name}`", values, f"`{default}`" if default else "", meaning]


def sections(block: Block, path: str, blocks: dict[str, Block]) -> Iterator[str]:
    """The lines of a section's table, and then of those below it."""
    keys = [(member, f"{path}.{member.name}".lstrip(".")) for member in block.members]
    yield f"## `{path}`\n" if path else "## Top level\n"
    if block.comment:
        yield f"{block.comment}\n"
    yield "| key | values | default | meaning |"
    yield "| --- | --- | --- | --- |"
    for member, key in keys:
        yield f"| {' | '.join(describe(member, key, blocks))} |"
    yield ""
    for member, key in keys:
        inner = blocks.get(member.type)
        if inner is not None and not inner.is_enum:
            yield from sections(inner, key, blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    check = parser.parse_args().check
    blocks = parse(SOURCE.read_text(encoding="utf-8"))
    page = "\n".join([INTRODUCTION, *sections(blocks["JobSpec"], "", blocks)])
    if not check:
        TARGET.write_text(page, encoding="utf-8")
    elif not TARGET.exists() or TARGET.read_text(encoding="utf-8") != page:
        sys.exit("docs/job-reference.md is out of date; run scripts/job_reference.py")


if __name__ == "__main__":
    main()
