"""What is said of bad input."""

import json
from typing import Any


class Refusal(Exception):
    """A row, a file or a template is at fault. The message gives the fix, and the engine adds the place."""


def quoted(value: Any) -> str:
    """The start of a user's value, for a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else text[:200] + "..."
