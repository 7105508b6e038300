"""Checking a `-k` expression, in which a misspelt word would drop checks without a trace."""

import re
from collections.abc import Collection

from bitparity.reference.base.errors import InputError, unknown_name

_OPERATORS = ("and", "or", "not")


def require_every_word(pattern: str, names: Collection[str]) -> None:
    """Each word has to be part of some name, as pytest matches them."""
    text = "\n".join(names).lower()
    for word in re.findall(r"[^\s()]+", pattern):
        if word not in _OPERATORS and word.lower() not in text:
            known = {part: None for name in names for part in _parts(name)}
            raise InputError(
                f"-k has a word that matches no check: {unknown_name('name', word, known)}"
            )


def _parts(id: str) -> list[str]:
    contract, *rest = re.split("[:+]", id)
    return [contract, *contract.split("/"), *re.split("[/.]", contract), *rest]
