"""A chat template in Jinja2's sandbox, with what transformers gives it."""

import datetime

# The renderer can open no file, so what Jinja imports only on first use is imported here.
import encodings.unicode_escape  # noqa: F401
import json
import pprint  # noqa: F401
import textwrap  # noqa: F401
import unicodedata  # noqa: F401
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.debug
import jinja2.exceptions
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from muster.ingest.conversation import SPOKEN_KEYS
from muster.ingest.refusal import Refusal

LONGEST_TEXT = 32 << 20

Span = tuple[int, int]


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    # Gets the text of each `generation` block.
    on_generation: Callable[[str], None]

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        # Jinja would print nothing in its place, and go on.
        if attribute.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"access to {attribute!r} is unsafe")
        return super().unsafe_undefined(obj, attribute)


class GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_report"), [], [], body).set_lineno(line)

    def _report(self, caller: Callable[[], str]) -> str:
        assert isinstance(self.environment, Sandbox)
        self.environment.on_generation(text := caller())
        return text


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def describe(error: Exception) -> str:
    line = getattr(error, "lineno", None)
    trace = error.__traceback__
    while trace is not None:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename in ("<template>", "<unknown>") else line
        trace = trace.tb_next
    verb = "reaches outside its sandbox" if isinstance(error, jinja2.exceptions.SecurityError) else "fails"
    return f"the chat template {verb}{f' at its line {line}' if line else ''}: {str(error)[:1000]}"


class Template:
    def __init__(self, source: str, date: str) -> None:
        day = datetime.datetime.fromisoformat(date or "1970-01-01")
        self.sandbox = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
        )
        self.sandbox.filters["tojson"] = tojson
        self.sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: day.strftime(form))
        # Every node must get the same tokens.
        del self.sandbox.filters["random"], self.sandbox.globals["lipsum"]
        try:
            tree = self.sandbox.parse(source)
            # Those that it may read.
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            # Without those that it also sets, which a column of the same name is seldom meant for.
            self.inputs = self.variables - {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
            # But with those that it sets only to give them a default.
            asked = (test.node for test in tree.find_all(nodes.Test) if test.name in ("defined", "undefined"))
            self.inputs |= {name.name for name in asked if isinstance(name, nodes.Name)} - set(SPOKEN_KEYS)
            self.inputs -= self.sandbox.globals.keys()
            self.compiled = self.sandbox.from_string(tree)
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
            raise Refusal(describe(error)) from None

    def render(self, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        """The text, and the spans of its `generation` blocks."""
        parts: list[str] = []
        size = 0
        blocks: list[tuple[int, str]] = []
        self.sandbox.on_generation = lambda block: blocks.append((size, block))
        try:
            for part in self.compiled.generate(variables):
                parts.append(part)
                if (size := size + len(part)) > LONGEST_TEXT:
                    raise OverflowError("it writes more than 32 MiB for one conversation")
        except MemoryError:
            raise
        except Exception as error:
            raise Refusal(describe(error)) from None
        text = "".join(parts)
        spans = [(0, 0)]
        for written, block in blocks:
            # A block inside a macro is written only when that returns, and may have been filtered by then.
            start = text.find(block, max(written, spans[-1][1]))
            if start < 0:
                return text, []
            spans.append((start, start + len(block)))
        return text, spans[1:]
