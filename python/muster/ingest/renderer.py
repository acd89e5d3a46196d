"""Turns a row into text, cut into stretches that are by turns context and targets. The engine tokenises them."""

import contextlib
import itertools
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from muster.ingest.conversation import (
    REASONING_KEYS,
    Conversation,
    Message,
    PlainPair,
    RowReader,
    as_first_release_read,
    is_given,
    structured,
)
from muster.ingest.refusal import Refusal, quoted
from muster.ingest.template import Span, Template
from muster.ingest.turns import ANSWER, CALL, CALLED, MARKER, QUESTION, TurnFinder

# Columns that are meant for the template even if it also gives them a default, or does not know them.
VARIABLE_COLUMNS = frozenset({"tools", "documents", "reasoning_effort", "enable_thinking"})
RESERVED = frozenset({"messages", "add_generation_prompt"})
PROBE = "Zzprobe"
MAX_KEPT_FORMATS = 256


def no_place_for(what: str) -> Refusal:
    return Refusal(
        f"the chat template has no place for {what}; remove it, or name a template that has one in data.chat.jinja"
    )


def reshaped(message: Message, null_content: bool, arguments_as_text: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if arguments_as_text:
        texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
        calls = [
            {**call, "function": {**call["function"], "arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    return {**message, "content": message["content"] or (None if null_content else ""), "tool_calls": calls}


def with_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


class Format:
    """A template with its variables, and what has been found out about the two."""

    def __init__(self, template: Template, variables: dict[str, Any], added_tokens: set[str]) -> None:
        self.template, self.variables, self.added_tokens = template, variables, added_tokens

    def render(self, messages: list[Message], prompt: bool, extra: dict[str, Any]) -> tuple[str, list[Span]]:
        if any("reasoning_content" in message for message in messages):
            rename = {"reasoning_content": self.reasoning_key}
            messages = [{rename.get(key, key): value for key, value in said.items()} for said in messages]
        return self.render_as_named(messages, prompt, extra)

    def render_as_named(self, messages: list[Message], prompt: bool, extra: dict[str, Any]) -> tuple[str, list[Span]]:
        variables = {**self.variables, **extra, "add_generation_prompt": prompt}
        names = [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]
        if names:
            messages = [reshaped(message, *self.call_form) for message in messages]
        if self.needs_parts:
            messages = list(map(with_parts, messages))
        text, spans = self.template.render({**variables, "messages": messages})
        if not all(name in text for name in names):
            raise no_place_for('these "tool_calls"')
        return text, spans

    def writes(self, word: str, messages: list[Message]) -> bool:
        try:
            return word in self.template.render({**self.variables, "messages": messages})[0]
        except Refusal:
            return False

    @cached_property
    def needs_parts(self) -> bool:
        """Some templates of models that also see pictures take the content only as a list."""
        word = QUESTION["content"]
        return not self.writes(word, [QUESTION]) and self.writes(word, [with_parts(QUESTION)])

    @cached_property
    def call_form(self) -> tuple[bool, bool]:
        """Some templates write a call only if the content is null, and some only if its arguments are a string."""
        for null_content, arguments_as_text in itertools.product((False, True), repeat=2):
            if self.writes(CALLED, [QUESTION, reshaped(CALL, null_content, arguments_as_text)]):
                return null_content, arguments_as_text
        raise no_place_for('"tool_calls"')

    @cached_property
    def reasoning_key(self) -> str:
        for answer, key in itertools.product((ANSWER, CALL), REASONING_KEYS):
            with contextlib.suppress(Refusal):
                if PROBE in self.render_as_named([QUESTION, {**answer, key: PROBE}], False, {})[0]:
                    return key
        raise no_place_for('"reasoning_content"')

    @cached_property
    def turns(self) -> TurnFinder:
        return TurnFinder(lambda messages, prompt: self.render(messages, prompt, {})[0], self.added_tokens)

    def check_nothing_is_dropped(self, messages: list[Message], text: str, extra: dict[str, Any]) -> None:
        # Templates drop the reasoning of earlier turns on purpose.
        reasoning = messages[-1].get("reasoning_content", "").strip()
        if reasoning not in text:
            changed = [*messages[:-1], {**messages[-1], "reasoning_content": PROBE}]
            if PROBE not in self.render(changed, False, extra)[0]:
                raise no_place_for(f'the "reasoning_content" of message {len(messages)}')
        at = 0
        for place, message in enumerate(messages):
            content = message["content"].strip()
            if (found := text.find(content, at)) >= 0 or content in text:
                at = max(at, found)
                continue
            # It may only have been escaped, or have lost its reasoning.
            later = [] if message["role"] == "assistant" else messages[place + 1 :]
            if PROBE not in self.render([*messages[:place], {**message, "content": PROBE}, *later], False, extra)[0]:
                raise no_place_for(f'the "content" of message {place + 1}, whose role is {quoted(message["role"])}')


@dataclass
class Renderer:
    """Its fields are the settings that worker/engine/data/chat_renderer.cc sends."""

    templates: dict[str, str]
    special_tokens: dict[str, str]
    variables: dict[str, Any]
    added_tokens: list[str]
    date: str = ""
    train_on: str = "assistant"
    column: str = "text"
    preferences: bool = False
    first_release: bool = False

    def __post_init__(self) -> None:
        used = self.templates.keys() & {"default", "tool_use"}
        self.compiled = {name: Template(self.templates[name], self.date) for name in used}
        self.known = set(self.added_tokens)
        self.formats: dict[str, Format] = {}

    def unread_variables(self) -> list[str]:
        return sorted(self.variables.keys() - set().union(*(each.variables for each in self.compiled.values())))

    def format_for(self, name: str, own: dict[str, Any]) -> Format:
        key = repr((name, own))
        if key not in self.formats:
            if len(self.formats) == MAX_KEPT_FORMATS:
                self.formats.clear()
            variables = {"tools": None, "documents": None, **self.special_tokens, **self.variables, **own}
            if name == "tool_use" and not variables["tools"]:
                variables["tools"] = []
            self.formats[key] = Format(self.compiled[name], variables, self.known)
        return self.formats[key]

    def take_variables(self, rest: dict[str, Any], sharegpt: bool = False) -> tuple[Format, dict[str, Any]]:
        """The row's format, and its tools and documents, which change no turn's shape."""
        given = dict(structured(rest.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs", dict))
        given.update({key: rest.pop(key) for key in VARIABLE_COLUMNS & rest.keys()})
        given = {key: value for key, value in given.items() if is_given(value)}
        extra = {key: structured(given.pop(key), key, list) for key in ("tools", "documents") if key in given}
        extra = {key: value for key, value in extra.items() if value}
        has_tools = "tools" in extra or self.variables.get("tools")
        name = "tool_use" if has_tools and "tool_use" in self.compiled else "default"
        template = self.compiled[name]
        for key, value in (given | extra).items():
            if key in RESERVED or (key not in template.variables and value != self.variables.get(key)):
                raise no_place_for(quoted(key))
        if "tools" in extra:
            extra["tools"] = [structured(tool, "tools", dict) for tool in extra["tools"]]
        if "tools" in extra and sharegpt:
            extra["tools"] = [{"type": "function", "function": t} if "name" in t else t for t in extra["tools"]]
        for key in (template.inputs | self.variables.keys()) & rest.keys() - RESERVED - {"system"}:
            if is_given(value := rest.pop(key)):
                given[key] = value
        # A cell of CSV is always text.
        flags = {"true": True, "false": False}
        own = {
            key: flags.get(value.lower(), value) if isinstance(value, str) else value for key, value in given.items()
        }
        return self.format_for(name, dict(sorted(own.items()))), extra

    def find_targets(self, conversation: Conversation, form: Format, extra: dict[str, Any]) -> tuple[str, list[Span]]:
        messages = conversation.messages
        text, marked = form.render(messages, False, extra)
        form.check_nothing_is_dropped(messages, text, extra)
        answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        unweighted = [place for place in answers if place in conversation.unweighted]
        if self.train_on == "all" and len(unweighted) < len(conversation.unweighted):
            raise Refusal('under train_on: all, only an answer may have a "weight"; remove it from other messages')
        if self.train_on == "all" and not unweighted:
            return text, [(0, len(text))]
        wanted = [place for place in answers if place >= conversation.prompt_length]
        wanted = [place for place in (wanted[-1:] if self.train_on == "last" else wanted) if place not in unweighted]
        if marked and wanted == answers and not self.preferences:
            return text, marked
        if len(marked) == len(answers) and not self.preferences:
            spans = dict(zip(answers, marked, strict=True))
        else:
            spans = form.turns.find(messages, text, lambda some, prompt: form.render(some, prompt, extra)[0])
        if self.preferences:
            # As in TRL, whatever follows the last turn belongs to the answer.
            return text, [(spans[wanted[0]][0], len(text))]
        if self.train_on != "all":
            return text, [spans[place] for place in wanted]
        edges = [0, *(edge for place in unweighted for edge in spans[place]), len(text)]
        return text, list(zip(edges[::2], edges[1::2], strict=True))

    def reply(self, texts: list[list[str]], source: Any) -> dict[str, Any]:
        """With the markers that the template wrote and the tokenizer lacks. Those in `source` are the user's text."""
        lacking = dict.fromkeys(
            marker for stretches in texts for marker in MARKER.findall("".join(stretches)) if marker not in self.known
        )
        said = json.dumps(source, ensure_ascii=False) if lacking else ""
        written = [m for m in lacking if m not in said or any(m in text for text in self.templates.values())]
        return {"texts": texts, "markers": written}

    def render_row(self, row: dict[str, Any]) -> dict[str, Any]:
        reader = RowReader(as_first_release_read(row, self.column) if self.first_release else row, self.column)
        examples = reader.read_preference() if self.preferences else reader.read_example()
        if pairs := [example for example in examples if isinstance(example, PlainPair)]:
            reader.refuse_unspoken(pairs[0].prompt + pairs[0].completion)
            for key in sorted(reader.rest.keys() & (VARIABLE_COLUMNS | {"chat_template_kwargs"})):
                if is_given(reader.rest[key]):
                    raise Refusal(f"the row has {quoted(key)}, but its prompt is plain text; write it as messages")
            whole = self.train_on == "all"
            return {"plain": [["", p.prompt + p.completion] if whole else [p.prompt, p.completion] for p in pairs]}
        form, extra = self.take_variables(reader.rest, sharegpt="conversations" in row)
        reader.rest.pop("system", None)
        texts = []
        for example in examples:
            assert isinstance(example, Conversation)
            text, spans = self.find_targets(example, form, extra)
            edges = [0, *itertools.chain.from_iterable(spans), len(text)]
            texts.append([text[start:end] for start, end in itertools.pairwise(edges)])
        reader.refuse_unspoken("".join(texts[0]))
        return self.reply(texts, row)

    def render_prompt(self, messages: list[Message]) -> dict[str, Any]:
        form, extra = self.take_variables({})
        return self.reply([[form.render(messages, True, extra)[0]]], messages)

    def list_stops(self) -> dict[str, Any]:
        return {"stops": list(dict.fromkeys(self.take_variables({})[0].turns.call_stops))}
