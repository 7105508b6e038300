"""`--set KEY=VALUE`."""

import ast
from collections.abc import Sequence
from typing import Any

from bitparity.reference.errors import InputError


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    """A value is a Python literal, true or false, a list with commas, or text."""
    parsed = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set is {setting!r}; write KEY=VALUE, such as rounding=ties_away.")
        parsed[key.strip()] = _value(text.strip())
    return parsed


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        words = [word.strip() for word in text.strip("[]").split(",")]
        is_list = ("," in text or text.startswith("[")) and all(
            word.isidentifier() for word in words
        )
        return words if is_list else text
