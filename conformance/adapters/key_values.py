"""`--set KEY=VALUE`."""

import ast
from collections.abc import Sequence
from typing import Any

from bitparity.conformance.core.settings import RunOptions
from bitparity.reference.base.errors import InputError


def parse_keywords(keywords: Sequence[str]) -> dict[str, Any]:
    """A value is a Python literal, true or false, a list with commas, or text."""
    parsed = {}
    for keyword in keywords:
        key, equals, text = keyword.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set is {keyword!r}; write KEY=VALUE, such as rounding=ties_away.")
        parsed[key.strip()] = _value(text.strip())
    return parsed


def keywords_of(options: RunOptions) -> dict[str, Any]:
    """Those of `--set`, and of the flags that stand for one."""
    flags = {"device": options.device, "example": options.example}
    return parse_keywords(options.keywords) | {key: text for key, text in flags.items() if text}


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        words = [word.strip() for word in text.strip("[]").split(",")]
        is_list = ("," in text or text.startswith("[")) and all(
            word.isidentifier() for word in words
        )
        return words if is_list else text
