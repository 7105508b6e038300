"""What the adapters of the large GPU libraries share."""

import importlib
from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import takewhile
from typing import Any

from bitparity.conformance.engine.declaring import implements


class LateModule:
    """A library's module, imported when a kernel first uses it.

    So a module or an operator that the installed version lacks fails only the kernels that call
    it, and a run pays only for the imports that it needs.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


def claimer(library: str, device: str, **usual: Any) -> Callable[..., Callable[..., Any]]:
    """Gives `claim(contract, operator, function, **keywords)`, for a kernel `LIBRARY.OPERATOR`."""

    def claim(
        contract: str, operator: str, function: Callable[..., Any], /, **keywords: Any
    ) -> Callable[..., Any]:
        declare = implements(
            contract, name=f"{library}.{operator}", device=device, **usual | keywords
        )
        # A copy, so that claims do not pile up on one function.
        return declare(partial(function))

    return claim


def refusing_empty(claim: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """`claim`, for operators that launch an empty grid or divide by a size of zero."""

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        if not all(each.numel() for each in arguments):
            raise ValueError("the adapter passes on no empty input")
        return function(*arguments)

    def guarded(contract: str, operator: str, function: Callable[..., Any], **more: Any) -> Any:
        return claim(contract, operator, partial(call, function), **more)

    return guarded


def installed_version(distribution: str) -> tuple[int, ...]:
    """The leading numbers: (0, 4, 6) for 0.4.6.post1."""
    release = metadata.version(distribution).partition("+")[0].replace("rc", ".rc").split(".")
    return tuple(map(int, takewhile(str.isdigit, release)))
