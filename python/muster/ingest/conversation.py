"""Reads a row of any shape as the messages that a chat template takes. No field that matters is passed over."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from muster.ingest.refusal import Refusal, quoted

Message = dict[str, Any]

SHAPE_KEYS = frozenset(
    {"messages", "conversations", "instruction", "input", "output", "response", "system", "history", "tools"}
    | {"prompt", "completion", "chosen", "rejected"}
)
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
LONGEST_CONVERSATION = 16 << 20
# As JSON writes it, or as Python does, which is how pandas and `datasets` put a list into CSV.
WRITTEN_ROLE = re.compile(
    r"""["'](?:role|from)["']\s*:\s*["']\s*(?:system|developer|user|assistant|tool|human|gpt|function_call)\s*["']""",
    re.IGNORECASE,
)

# What a row or a message may not have, and the fix.
JUDGED = "Muster would train on the answer whatever it says; keep the rows to learn from, and remove the key"
MEDIA = "Muster trains on text alone; remove the key, or the row"
MASKED = 'remove it, and give each answer that is not to be learnt "weight": 0'
REFUSED_IN_ROWS = {
    **dict.fromkeys(["label", "labels", "kto_tag", "weight", "sample_weight"], JUDGED),
    **dict.fromkeys(["image", "images", "video", "videos", "audio", "audios"], MEDIA),
    **dict.fromkeys(["chosen", "rejected"], "add a `dpo` section to train on preferences, or remove the key"),
    "functions": 'list them under "tools"',
}
REFUSED_IN_MESSAGES = {
    **dict.fromkeys(["label", "loss", "loss_mask", "mask", "masked", "train", "training", "train_on_turn"], MASKED),
    **dict.fromkeys(["image", "images", "video", "videos", "audio", "audios"], MEDIA),
    "function_call": 'list it under "tool_calls"',
    "functions": 'list them under the row\'s "tools"',
    "refusal": 'move it into "content"',
}
# These are parts of a conversation, so a row's shape must use them, unless they only repeat what it says.
SPOKEN_KEYS = (
    *("instruction", "input", "context", "output", "response", "completion", "history", "system_prompt"),
    *REASONING_KEYS,
)
KNOWN_KEYS = SHAPE_KEYS | {*REFUSED_IN_ROWS, *SPOKEN_KEYS}


@dataclass
class Conversation:
    messages: list[Message]
    # The messages before this one are a prompt, whose answers are not targets.
    prompt_length: int = 0
    # The places of the answers with a weight of 0.
    unweighted: set[int] = field(default_factory=set)


@dataclass
class PlainPair:
    """A prompt and its completion as strings, which no template is applied to."""

    prompt: str
    completion: str


def is_given(value: Any) -> bool:
    """A table has no other way to leave a value out than with a null or an empty cell."""
    return value not in (None, "", "[]", [])


def structured(value: Any, key: str, kind: type) -> Any:
    """A list or an object, which may be written as JSON in a string."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise Refusal(f"{quoted(key)} is {quoted(value)}; it must be a JSON {'list' if kind is list else 'object'}")
    return parsed


def text_of(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise Refusal(f"{quoted(key)} is {quoted(value)}; it must be a string")
    return value


def refuse_keys(fields: dict[str, Any], fixes: dict[str, str], owner: str) -> None:
    for key in sorted(fixes.keys() & fields.keys()):
        if is_given(fields[key]):
            raise Refusal(f"{owner} has {quoted(key)}: {fixes[key]}")


def read_content(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content, "content")
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise Refusal(f'a part of its "content" has no "text": {MEDIA}')
    return "".join(part["text"] for part in content)


def read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f'the tool call {quoted(call)} must look like {{"name": "...", "arguments": {{...}}}}')
    arguments = function.get("arguments")
    arguments = structured(arguments, "arguments", dict) if is_given(arguments) else {}
    identity = {"id": call["id"]} if is_given(call.get("id")) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_message(given: Any) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    calls = message.pop("tool_calls", None)
    if not isinstance(message.get("role"), str) or not ("content" in message or calls):
        raise Refusal('it must look like {"role": "user", "content": "..."}')
    role = message["role"].strip().lower()
    content = read_content(message.get("content", ""))
    if role == "function_call":
        role, content, calls = "assistant", "", content if content.lstrip().startswith("[") else f"[{content}]"
    role = ROLES.get(role, role)
    if role not in ("system", "developer", "user", "assistant", "tool", "ipython"):
        raise Refusal(f"its role is {quoted(message['role'])}; use system, user, assistant or tool")
    message.update(role=role, content=content)
    if calls:
        message["tool_calls"] = [read_call(call) for call in structured(calls, "tool_calls", list)]
    if len(message) > 2:
        refuse_keys(message, REFUSED_IN_MESSAGES, "it")
        for key in REASONING_KEYS:
            if is_given(reasoning := message.pop(key, None)):
                message["reasoning_content"] = text_of(reasoning, key)
        if (weight := message.get("weight", 0)) not in ((0, 1) if role == "assistant" else (0,)):
            raise Refusal(f'its "weight" is {quoted(weight)}; an answer takes 0 or 1, and any other message 0')
    return message


def read_messages(value: Any, key: str) -> list[Message]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = structured(value, key, dict)
    messages: list[Message] = []
    for given in structured([value] if isinstance(value, dict) else value, key, list):
        try:
            messages.append(read_message(given))
        except Refusal as refusal:
            raise Refusal(f"message {len(messages) + 1}: {refusal}") from None
    return messages


def holds_messages(value: Any) -> bool:
    """Tells a list of messages from text, also where a cell of a table holds it as JSON."""
    if not isinstance(value, str):
        return True
    return bool(re.match(r"\s*(\[\s*)?\{", value) and WRITTEN_ROLE.search(value))


def read_answer(value: Any, key: str) -> list[Message]:
    return read_messages(value, key) if holds_messages(value) else [{"role": "assistant", "content": value}]


class RowReader:
    """Takes the keys that it uses out of `rest`."""

    def __init__(self, row: dict[str, Any], column: str) -> None:
        self.keys = list(row)
        self.rest = {key: value for key, value in row.items() if value is not None}
        for key in self.rest.keys() - KNOWN_KEYS - {column}:
            if (known := key.strip().lower()) in KNOWN_KEYS and is_given(row[key]):
                raise Refusal(f"the row has {quoted(key)}; write it as {quoted(known)}, or remove it")
        self.list_key = next(
            (key for key in (column, "messages", "conversations") if self.is_list(key, column)),
            None,
        )

    def is_list(self, key: str, column: str) -> bool:
        value = self.rest.get(key)
        return isinstance(value, list) if key == column != "messages" else value not in (None, "")

    def take(self, *keys: str) -> Any:
        for key in keys:
            if key in self.rest:
                return self.rest.pop(key)
        raise Refusal(
            f"the row has no {quoted(keys[0])}, and its keys are {quoted(self.keys)}. A conversation needs messages, or"
            " instruction and output, or prompt and completion; for documents, set data.column to the key of the text"
        )

    def take_text(self, key: str) -> str:
        return text_of(self.rest.pop(key, ""), key)

    def take_alpaca_prompt(self) -> list[Message]:
        messages = []
        for pair in structured(self.rest.pop("history", None) or [], "history", list):
            if not isinstance(pair, list) or len(pair) != 2:
                raise Refusal(f'"history" has {quoted(pair)}; each entry must be a question and its answer')
            messages.append({"role": "user", "content": text_of(pair[0], "history")})
            messages.append({"role": "assistant", "content": text_of(pair[1], "history")})
        said = [self.take_text("instruction"), self.take_text("input")]
        return [*messages, {"role": "user", "content": "\n".join(filter(None, said))}]

    def finish(self, messages: list[Message], prompt_length: int = 0) -> Conversation:
        if not messages:
            raise Refusal("the conversation has no messages; remove the row")
        if sum(len(message["content"]) for message in messages) > LONGEST_CONVERSATION:
            raise Refusal("the conversation is longer than 16 MiB; shorten it to what the model can read")
        if system := text_of(self.rest.get("system", ""), "system"):
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system}, *messages]
                prompt_length += 1
            elif messages[0]["content"] != system:
                raise Refusal('the row has "system" and also another system message; keep one of them')
        unweighted = {place for place, message in enumerate(messages) if message.get("weight") == 0}
        messages = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
        return Conversation(messages, prompt_length, unweighted)

    def read_example(self) -> list[Conversation | PlainPair]:
        refuse_keys(self.rest, REFUSED_IN_ROWS, "the row")
        if self.list_key is not None:
            messages = read_messages(self.take(self.list_key), self.list_key)
            prompt = self.rest.get("prompt")
            if isinstance(prompt, str) and not any(prompt.strip() in message["content"] for message in messages):
                raise Refusal('the row has a "prompt" that none of its messages has; move it into one, or remove it')
            return [self.finish(messages)]
        if "instruction" in self.rest:
            answer = {"role": "assistant", "content": text_of(self.take("output", "response"), "output")}
            return [self.finish([*self.take_alpaca_prompt(), answer])]
        prompt, completion = self.take("prompt"), self.take("completion")
        if not holds_messages(prompt) and not holds_messages(completion):
            return [PlainPair(prompt, completion)]
        asked = read_messages(prompt, "prompt") if holds_messages(prompt) else [{"role": "user", "content": prompt}]
        return [self.finish(asked + read_answer(completion, "completion"), len(asked))]

    def read_preference(self) -> list[Conversation | PlainPair]:
        """The chosen one, then the rejected one."""
        if "chosen" not in self.rest or "rejected" not in self.rest:
            raise Refusal(
                f'`dpo` needs "chosen" and "rejected" in each row, and its keys are {quoted(self.keys)}; give'
                " preference data, or remove the `dpo` section"
            )
        given = {key: self.take(key) for key in ("chosen", "rejected")}
        refuse_keys(self.rest, REFUSED_IN_ROWS, "the row")
        prompt = self.rest.pop("prompt", "")
        is_chat = self.list_key is not None or "instruction" in self.rest
        if not is_chat and not any(map(holds_messages, (prompt, *given.values()))):
            if prompt:
                return [PlainPair(prompt, answer) for answer in given.values()]
            prompt = os.path.commonprefix(list(given.values())).removesuffix(" ")
            return [PlainPair(prompt, answer[len(prompt) :]) for answer in given.values()]

        chosen, rejected = (read_answer(value, key) for key, value in given.items())
        if holds_messages(prompt):
            asked = read_messages(prompt, "prompt")
        elif chosen and chosen[0]["role"] != "assistant":
            asked = []
        elif self.list_key is not None:
            asked = read_messages(self.take(self.list_key), self.list_key)
        else:
            asked = self.take_alpaca_prompt() if is_chat else [{"role": "user", "content": prompt}]
        # Each side may repeat the prompt, or be the only place that has it.
        if chosen[: len(asked)] == asked == rejected[: len(asked)]:
            asked = []
        shared = 0
        while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        for key, side in zip(given, (chosen, rejected), strict=True):
            if not side or side[shared]["role"] != "assistant" or not (asked or shared):
                raise Refusal(f"{quoted(key)} must be an assistant's answer to the prompt that both sides share")
            if any(message.get("weight") == 0 for message in side[shared:] if message["role"] == "assistant"):
                raise Refusal(f'{quoted(key)} has a "weight" of 0, but `dpo` compares whole answers; remove it')
        return [self.finish(asked + side, len(asked) + shared) for side in (chosen, rejected)]

    def refuse_unspoken(self, text: str) -> None:
        """Once the row's variables have been taken too. `text` is what the row has become."""
        for key in (*SPOKEN_KEYS, "system"):
            value = self.rest.get(key)
            if is_given(value) and not (isinstance(value, str) and value.strip() in text):
                raise Refusal(f"the row has {quoted(key)}, which its shape has no place for; move it into a message")


def as_first_release_read(row: dict[str, Any], column: str) -> dict[str, Any]:
    """Release 0.1 read only the role and the content of each message, and its runs must keep their tokens."""
    messages = row.get(column, row.get("messages"))
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return row
    return {"messages": [{key: said.get(key) for key in ("role", "content", "tool_calls")} for said in messages]}
