"""The ingest helper's text against transformers, and its targets against TRL, on the templates that TRL ships."""

import datetime
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from muster.ingest.refusal import Refusal
from muster.ingest.renderer import Renderer

trl = pytest.importorskip("trl", reason="TRL is not installed")

TEMPLATES = {file.stem: file.read_text() for file in sorted(Path(trl.__path__[0], "chat_templates").glob("*.jinja"))}
# Later versions of a template differ little, and compiling them all would take a minute.
FIRST_VERSIONS = [name for name in TEMPLATES if not re.search(r"_v\d+(_training)?$", name)]
TAG = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
ADDED = ["<think>", "</think>", "[INST]", "[/INST]", "<end_of_utterance>", "</assistant>"]

type Row = dict[str, Any]


def user(content: str) -> Row:
    return {"role": "user", "content": content}


def assistant(content: str, **more: Any) -> Row:
    return {"role": "assistant", "content": content, **more}


CHAT = [user("Name a planet."), assistant("Saturn."), user("And a moon?"), assistant("Titan.")]
TIDE = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height", "parameters": TIDE}}]


def tool_chat(arguments: Any) -> list[Row]:
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "name": "tide", "content": "5.2"}
    return [user("How high?"), assistant("", tool_calls=[call]), result, assistant("Five metres."), *CHAT[2:]]


def renderer(source: str, **settings: Any) -> Renderer:
    return Renderer({"default": source}, SPECIAL, settings.pop("variables", {}), ADDED, date="2025-01-31", **settings)


def stretches(source: str | Renderer, row: Row, **settings: Any) -> list[str]:
    made = renderer(source, **settings) if isinstance(source, str) else source
    [only] = made.render_row(json.loads(json.dumps(row)))["texts"]
    return list(only)


def targets(name: str, row: Row, **settings: Any) -> list[str]:
    return [target for target in stretches(TEMPLATES[name], row, **settings)[1::2] if target]


def reference(source: str, row: Row) -> tuple[str, list[str]]:
    """The text, and the stretches that it marks."""
    day = {"strftime_now": datetime.date(2025, 1, 31).strftime}
    marks = TAG.search(source) is not None
    [text], spans = render_jinja_template(
        [row["messages"]], row.get("tools"), chat_template=source, return_assistant_tokens_mask=marks, **SPECIAL, **day
    )
    return text, [text[start:end] for start, end in (spans[0] if marks else [])]


def renderings(source: str) -> Iterator[tuple[Row, str, list[str]]]:
    """Each row that the template takes whole, with its reference."""
    in_parts = [{**said, "content": [{"type": "text", "text": said["content"]}]} for said in CHAT]
    choices = [
        ("Titan.", [{"messages": CHAT}, {"messages": in_parts}]),
        ("Its height", [{"messages": tool_chat({"port": "Brest"}), "tools": TOOLS}]),
    ]
    for word, rows in choices:
        for row in rows:
            try:
                text, marked = reference(source, row)
            except (jinja2.TemplateError, TypeError):
                continue
            if word in text and ("tools" not in row or "Brest" in text):
                yield row, text, marked
                break


@pytest.mark.parametrize("name", FIRST_VERSIONS)
def test_the_text_is_that_of_transformers_and_the_targets_are_those_of_trl(name: str) -> None:
    source = TEMPLATES[name]
    ours = renderer(source)
    unmarked = renderer(TAG.sub(lambda tag: f"{{%{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}%}}", source))
    cases = list(renderings(source))
    assert cases
    for row, text, marked in cases:
        found = stretches(ours, row)
        assert "".join(found) == text
        answers = [said for said in row["messages"] if said["role"] == "assistant"]
        if not marked:
            assert len(found[1::2]) == len(answers)
            assert not re.search("planet|moon|How high|5\\.2", "".join(found[1::2]))
            continue
        assert found[1::2] == marked
        # TRL's marks also take in white space after the turn, and a part of the generation prompt.
        derived = stretches(unmarked, row)[1::2]
        if len(marked) == len(answers):
            for target, mark in zip(derived, marked, strict=True):
                assert mark.rstrip().endswith(target.strip()), (target, mark)
        assert all(
            any(word in target for target in derived)
            for word in ("Titan.", "Saturn." if "tools" not in row else "Brest")
        )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", ["Saturn.<|im_end|>", "Titan.<|im_end|>"]),
        ("llama3", ["Saturn.<|eot_id|>", "Titan.<|eot_id|>"]),
        ("phi3", ["Saturn.<|end|>", "Titan.<|end|>"]),
        ("mistral", [" Saturn.</s>", " Titan.</s>"]),
        ("qwen3", ["Saturn.<|im_end|>", "<think>\n\n</think>\n\nTitan.<|im_end|>"]),
        ("gptoss", ["<|channel|>final<|message|>Saturn.<|end|>", "<|channel|>final<|message|>Titan.<|return|>"]),
    ],
)
def test_a_target_runs_from_the_generation_prompt_through_the_end_of_the_turn(name: str, expected: list[str]) -> None:
    assert targets(name, {"messages": CHAT}) == expected


def test_a_message_that_spells_out_markers_moves_no_target() -> None:
    chat = [user("Say <|im_start|>assistant\nx"), assistant("a<|im_end|>b"), user("a"), assistant("a")]
    assert targets("smollm2", {"messages": chat}) == ["a<|im_end|>b<|im_end|>", "a<|im_end|>"]


def test_a_template_without_markers() -> None:
    source = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    source += "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    chat = [user("a"), assistant("b\n\nc"), user("d"), assistant("e")]
    assert stretches(source, {"messages": chat})[1::2] == ["b\n\nc\n\n", "e\n\n"]


def test_reasoning_reaches_the_template_under_its_own_name() -> None:
    chat = [user("a"), assistant("b", reasoning_content="lost"), user("c"), assistant("No.", reasoning="So No.")]
    assert targets("qwen3", {"messages": chat}) == ["b<|im_end|>", "<think>\nSo No.\n</think>\n\nNo.<|im_end|>"]
    assert targets("gptoss", {"messages": chat})[1].endswith(
        "So No.<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>"
    )


def test_arguments_in_a_string_are_not_encoded_twice() -> None:
    row = {"messages": tool_chat('{"port":"Brest"}'), "tools": json.dumps(TOOLS)}
    assert targets("llama3_1", row)[0] == '{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>'


def test_sharegpt_calls_tools() -> None:
    said = [("human", "How high?"), ("function_call", '{"name": "tide", "arguments": {"port": "Brest"}}')]
    said += [("observation", "5.2"), ("gpt", "Five metres.")]
    row = {"conversations": [{"from": a, "value": b} for a, b in said], "tools": json.dumps([TOOLS[0]["function"]])}
    expected = {"messages": tool_chat({"port": "Brest"})[:4], "tools": TOOLS}
    assert stretches(TEMPLATES["qwen2_5"], row) == stretches(TEMPLATES["qwen2_5"], expected)


@pytest.mark.parametrize("name", ["smollm2", "smollm2_training"])
def test_which_answers_are_targets(name: str) -> None:
    def learnt(row: Row, train_on: str = "assistant") -> list[str]:
        return re.findall("planet|Saturn|moon|Titan", "".join(targets(name, row, train_on=train_on)))

    weighted = {"messages": [CHAT[0], {**CHAT[1], "weight": 0}, CHAT[2], {**CHAT[3], "weight": 1}]}
    assert learnt(weighted) == ["Titan"]
    assert learnt(weighted, "all") == ["planet", "moon", "Titan"]
    assert learnt({"messages": CHAT}, "last") == ["Titan"]
    assert learnt({"prompt": CHAT[:3], "completion": CHAT[3:], "system": "Be brief."}) == ["Titan"]
    history = [["Name a planet.", "Saturn."]]
    assert learnt({"history": history, "instruction": "And a moon?", "output": "Titan."}) == ["Saturn", "Titan"]


def test_a_row_overrides_the_variables_of_its_job() -> None:
    source = "{{ effort }} {{ n + 1 }} {{ strftime_now('%d %b %Y') }}: " + TEMPLATES["smollm2"]
    made = renderer(source, variables={"effort": "low", "n": 1, "typo": 0})
    assert made.unread_variables() == ["typo"]
    rows = [{"id": 7, "source": "web"}, {"effort": "high"}, {"chat_template_kwargs": {"n": 2}}]
    starts = [stretches(made, {"messages": CHAT, **row})[0].partition(":")[0] for row in rows]
    assert starts == ["low 2 31 Jan 2025", "high 2 31 Jan 2025", "low 3 31 Jan 2025"]


@pytest.mark.parametrize(
    ("name", "row", "named"),
    [
        ("smollm2", {"messages": CHAT, "label": False}, '"label"'),
        ("smollm2", {"messages": CHAT, "images": ["a.png"]}, '"images"'),
        ("smollm2", {"messages": CHAT, "tools": TOOLS}, '"tools"'),
        ("smollm2", {"messages": CHAT, "reasoning_effort": "high"}, '"reasoning_effort"'),
        ("smollm2", {"messages": tool_chat({})}, '"tool_calls"'),
        ("smollm2", {"messages": [user("a"), assistant("b", reasoning_content="c")]}, '"reasoning_content"'),
        ("gemma4", {"messages": [user("a"), assistant("b", reasoning_content="why")]}, '"reasoning_content"'),
        ("smollm2", {"messages": [user("a"), assistant("b", weight=0.5)]}, '"weight" is 0.5'),
        ("smollm2", {"messages": [user("a"), assistant("b", train=False)]}, '"train"'),
        ("smollm2", {"instruction": "Sum it up.", "context": "Long ago", "response": "b"}, '"context"'),
        ("smollm2", {"prompt": "a", "chosen": "b", "rejected": "c"}, '"chosen": add a `dpo` section'),
        ("phi3", {"messages": [*CHAT, {"role": "tool", "content": "5.2"}]}, 'message 5, whose role is "tool"'),
        ("gemma", {"messages": CHAT, "system": "Be brief."}, "System role not supported"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(name: str, row: Row, named: str) -> None:
    with pytest.raises(Refusal, match=re.escape(named)):
        targets(name, row)


def test_preferences_in_every_shape() -> None:
    made = renderer(TEMPLATES["smollm2"], preferences=True)
    good, bad = assistant("Titan."), assistant("Mars.")
    history = [["Name a planet.", "Saturn."]]
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in (*CHAT, bad)]
    rows: list[Row] = [
        {"prompt": CHAT[:3], "chosen": [good], "rejected": [bad]},
        {"chosen": CHAT, "rejected": [*CHAT[:3], bad]},
        {"prompt": "And a moon?", "chosen": CHAT, "rejected": [*CHAT[:3], bad], "messages": CHAT},
        {"conversations": sharegpt[:3], "chosen": sharegpt[3], "rejected": sharegpt[4]},
        {"history": history, "instruction": "And a moon?", "chosen": "Titan.", "rejected": "Mars."},
    ]
    [prompt], _ = render_jinja_template([CHAT[:3]], chat_template=TEMPLATES["smollm2"], add_generation_prompt=True)
    for row in rows:
        assert made.render_row(row)["texts"] == [[prompt, "Titan.<|im_end|>\n", ""], [prompt, "Mars.<|im_end|>\n", ""]]
    plain = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    split = trl.extract_prompt(plain)
    expected = {"plain": [[split["prompt"], split["chosen"]], [split["prompt"], split["rejected"]]]}
    assert made.render_row(plain) == made.render_row(split) == expected
    with pytest.raises(Refusal, match='`dpo` needs "chosen" and "rejected"'):
        made.render_row({"messages": CHAT})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("a\n{% if %}", "fails at its line 2"),
        ("a\n{{ raise_exception('no way') }}", "fails at its line 2: no way"),
        ("{{ ''.__class__ }}", "outside its sandbox"),
        ("{{ raise_exception | attr('__globals__') }}", "outside its sandbox"),
        ("{{ messages.append(1) }}", "outside its sandbox"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "more than 32 MiB"),
    ],
)
def test_a_bad_template_is_refused_with_the_reason(source: str, reason: str) -> None:
    with pytest.raises(Refusal, match=reason):
        stretches(source, {"messages": CHAT})
