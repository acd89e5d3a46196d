"""Rows that would be misread with no sign, through the ingest helper's own code."""

import json
from pathlib import Path
from typing import Any

import pytest

from muster.ingest.refusal import Refusal
from muster.ingest.renderer import Renderer
from muster.ingest.tables import read_file

TURNS = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PAIR = {"instruction": "Q", "output": "A"}
TABLE = "Cases:\n| Input | Output |\nOf a system, input, output, and more"


def render(row: dict[str, Any], start: str = "", **settings: Any) -> dict[str, Any]:
    return Renderer({"default": start + TURNS}, {}, {}, [], train_on="all", **settings).render_row(row)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": repr([QUESTION]), "completion": repr([ANSWER])}, "must be a JSON list"),
        ({"prompt": json.dumps([QUESTION]), "completion": json.dumps([{**ANSWER, "train": False}])}, '"train"'),
        ({"prompt": "Other", "messages": [QUESTION, ANSWER]}, '"prompt"'),
        ({"messages": [{**QUESTION, "weight": 0}, ANSWER]}, '"weight"'),
        ({**PAIR, "Input": "more"}, '"Input"'),
        ({**PAIR, "Label": False}, '"Label"'),
    ],
)
def test_a_row_is_refused_and_not_misread(row: dict[str, Any], named: str) -> None:
    with pytest.raises(Refusal, match=named):
        render(row)


def test_a_cell_may_hold_one_message_or_other_json() -> None:
    assert render({"prompt": json.dumps([QUESTION]), "completion": json.dumps(ANSWER)})["texts"] == [["", "QA", ""]]
    assert "plain" in render({"prompt": "Q", "completion": '[{"from": "Oslo", "value": "1"}]'})


def test_a_column_sets_a_variable_with_a_default_and_no_function() -> None:
    start = "{% set ns = namespace() %}{% if day is not defined %}{% set day = 'Mon' %}{% endif %}{{ day }}"
    assert render({**PAIR, "day": "Tue", "namespace": "wiki"}, start)["texts"] == [["", "TueQA", ""]]


@pytest.mark.parametrize(
    ("content", "column", "rows"),
    [
        ("instruction,output\nQ,A\n\ufeffinstruction,output\nQ,A\n", "text", [PAIR, PAIR]),
        ('instruction, output\nQ, "A"\n', "text", [PAIR]),
        ('5" disks\n"Instruction";"Output"\nQ;A\n', "text", [PAIR]),
        (f'text\n"{TABLE}"\n', "text", [{"text": TABLE}]),
        ('talk\n"[{""role"": ""user"", ""content"": ""Q""}]"\n', "talk", [{"talk": [QUESTION]}]),
    ],
)
def test_csv_as_people_have_it(tmp_path: Path, content: str, column: str, rows: list[Any]) -> None:
    (tmp_path / "a.csv").write_text(content)
    with (tmp_path / "a.csv").open("rb") as file:
        lines = b"".join(read_file(file, "csv", column)).splitlines()
    assert [json.loads(line) for line in lines if line] == rows
