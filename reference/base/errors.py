"""The errors that bitparity raises, and the argument checks that every layer shares."""

import difflib
from collections.abc import Collection, Iterable
from numbers import Integral


class BitparityError(Exception):
    """The base of bitparity's own exceptions. The message says what to change."""


class InputError(BitparityError, ValueError):
    """Raised for an argument that cannot be used as it is."""


class SetupError(BitparityError, RuntimeError):
    """Raised if the machine lacks something that the call needs."""


_LISTED_AT_MOST = 16


def did_you_mean(value: object, names: list[str]) -> str:
    """A sentence with the nearest names, after a space. Empty if none is near."""
    text = str(value).lower()
    containing = [name for name in names if text and text in name.lower()]
    nearest = difflib.get_close_matches(text, containing, n=3, cutoff=0)
    nearest = nearest or difflib.get_close_matches(text, names, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def unknown_name(argument: str, value: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`."""
    names = list(known)
    message = f"unknown {argument} {value!r}.{did_you_mean(value, names)}"
    if len(names) <= _LISTED_AT_MOST:
        return InputError(f"{message} Choose from: {', '.join(names)}.")
    return InputError(f"{message} `bitparity list` shows every name.")


def one_of(argument: str, value: object, known: Collection[str]) -> str:
    if isinstance(value, str) and value in known:
        return value
    raise unknown_name(argument, value, known)


def whole_number(argument: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise InputError(f"{argument} is {value!r}; give a whole number {wanted}.")


def flag(argument: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise InputError(f"{argument} is {value!r}; give True or False.")


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
