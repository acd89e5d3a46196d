"""Finds the assistant's turns in the text of a template that does not mark them.

A turn is what the model would have to write: from after the generation prompt through the token that ends the turn. The
text of a conversation's start need not be the start of its text, since templates rewrite earlier turns. So a few
made-up conversations show how this template opens and ends a turn, and real ones are searched for that.
"""

import contextlib
import os
import re
from collections.abc import Callable, Container

from muster.ingest.conversation import Message
from muster.ingest.refusal import Refusal
from muster.ingest.template import Span

# Takes messages, and whether to add the generation prompt.
Render = Callable[[list[Message], bool], str]

# What looks like a special token, whether or not the tokenizer has it.
MARKER = re.compile(r"<[|｜][^<>\s]{1,64}>|<[^<>\s]{1,64}[|｜]>|<(?:start|end)_of_turn>|</?s>")
PIECE = re.compile(r"<[^<>\s]{1,66}>|\[[^\[\]\s]{1,64}\]|\w+|.", re.DOTALL)

QUESTION: Message = {"role": "user", "content": "Qqq"}
ANSWER: Message = {"role": "assistant", "content": "Aaa"}
CALLED = "fff"
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": {"name": CALLED, "arguments": {"x": 1}}}],
}
RESULT: Message = {"role": "tool", "tool_call_id": "123456789", "name": CALLED, "content": "Rrr"}


class TurnFinder:
    def __init__(self, render: Render, added_tokens: Container[str]) -> None:
        self.added_tokens = added_tokens
        prompt, bare = render([QUESTION], True), render([QUESTION], False)
        whole = render([QUESTION, ANSWER] * 2, False)
        self.opening = prompt[len(bare) :] if prompt.startswith(bare) else ""
        if not self.opening.strip():
            self.opening = prompt.rpartition(QUESTION["content"])[2]
        if self.opening.strip():
            whole = whole.removesuffix(self.opening)
        # The shortest start of the generation prompt that only an assistant's turn has. Empty if there is none.
        starts = (self.opening[: piece.end()] for piece in PIECE.finditer(self.opening))
        self.anchor = next((start for start in starts if start.strip() and whole.count(start) == 2), "")
        # The rest of it, such as a tag that opens the reasoning, which an earlier turn may lack.
        self.optional = PIECE.findall(self.opening[len(self.anchor) :])

        _, after_first, after_last = [*whole.split(ANSWER["content"]), "", ""][:3]
        after_first = after_first.partition(QUESTION["content"])[0]
        shared = self.tokens_in(os.path.commonprefix([after_first, after_last]))[-1:]
        self.stops = shared or self.tokens_in(after_last)[:1] + self.tokens_in(after_first)[:1]
        if not self.stops and after_last:
            self.stops = [after_last.rstrip() or after_last]
        self.call_stops = list(self.stops)
        with contextlib.suppress(Refusal):
            called = render([QUESTION, CALL], False).removesuffix(self.opening)
            if CALLED in called and after_last.strip():
                self.call_stops += self.tokens_in(called.rpartition(CALLED)[2])[-1:]
            elif CALLED in called:
                self.call_stops += self.tokens_in(render([QUESTION, CALL, RESULT], False)[len(called) :])[:1]

    def tokens_in(self, text: str) -> list[str]:
        pieces = PIECE.findall(text)
        return [piece for piece in pieces if piece.strip() and (piece in self.added_tokens or MARKER.fullmatch(piece))]

    def find(self, messages: list[Message], text: str, render: Render) -> dict[int, Span]:
        """The span in `text` of each assistant's message, by its place."""
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        all_anchored = self.anchor != "" and text.count(self.anchor) == len(places)
        spans: dict[int, Span] = {}
        previous, end = -1, 0
        for place in places:
            between = messages[previous + 1 : place]
            if all_anchored or (self.anchor and between and between[-1]["role"] == "user"):
                start = self.after_anchor(text, end, between)
            else:
                start = self.after_prompt(text, end, between, render(messages[:place], True))
            if start < 0:
                raise Refusal(
                    f"message {place + 1}: the chat template does not write this answer after its generation prompt;"
                    " mark the answers in it with {% generation %}, or set data.chat.train_on to all"
                )
            end = self.end_of_turn(text, start, messages[place], place + 1 == len(messages))
            spans[place], previous = (start, end), place
        return spans

    def after_anchor(self, text: str, at: int, between: list[Message]) -> int:
        for _ in range(1 + sum(message["content"].count(self.anchor) for message in between)):
            if (at := text.find(self.anchor, at)) < 0:
                return -1
            at += len(self.anchor)
        for piece in self.optional:
            if not text.startswith(piece, at):
                # A closing tag in its place is the generation prompt of a turn without reasoning.
                closing = f"</{piece[1:]}"
                return at + len(closing) if piece.startswith("<") and text.startswith(closing, at) else at
            at += len(piece)
        return at

    def after_prompt(self, text: str, at: int, between: list[Message], prompt: str) -> int:
        if text.startswith(prompt):
            return max(len(prompt), at)
        if self.anchor and prompt.endswith(self.opening):
            return self.after_anchor(text, at, between)
        # The turn goes on from a tool's result, and something before that was rewritten.
        for length in (256, 128, 64, 32, 16, 8):
            if (found := text.find(prompt[-length:], max(at - length, 0))) >= 0:
                return found + len(prompt[-length:])
        return -1

    def end_of_turn(self, text: str, at: int, message: Message, is_last: bool) -> int:
        calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
        stops = re.compile("|".join(map(re.escape, self.call_stops if calls else self.stops)) or "(?!)")
        # A message may spell a stop out, and one may follow its reasoning, so the search starts after what it says.
        content = message["content"].rpartition("</think>")[2].strip()
        for perhaps_dropped in (message.get("reasoning_content", "").strip(), content if calls else ""):
            stop = stops.search(text, at)
            if (
                found := text.find(perhaps_dropped, at, (stop.end() if stop else len(text)) + len(perhaps_dropped))
            ) >= 0:
                at = found + len(perhaps_dropped)
        for said in calls or [content]:
            if (found := text.find(said, at)) >= 0:
                at = found + len(said)
        stop = stops.search(text, at)
        return stop.end() if stop else len(text) if is_last else at
