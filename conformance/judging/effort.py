"""The limit on a search's work. It is counted and not timed, so every machine finds the same cause.

A unit is about a tenth of a microsecond on one core.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.judging.judge import Comparison

Item = TypeVar("Item")

_FOR_ANY_CALL, _FOR_A_RANGE, _FOR_A_CODE = 8000, 1.5, 1 / 8
_FOR_AN_INPUT, _FOR_A_PRODUCT = 1 / 16, 1 / 50


@dataclass
class _Allowance:
    left: float


_CURRENT: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def limited_to(units: float) -> Iterator[None]:
    token = _CURRENT.set(_Allowance(units))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def spend(units: float) -> None:
    if allowance := _CURRENT.get():
        allowance.left -= units


def cost_of_judging(contract: Contract, inputs: Inputs, verdict: Iterable[Comparison]) -> float:
    """Of a call that has had this verdict. A range costs far more than an exact code."""
    outputs = sum(
        each.wrong.size * (_FOR_A_RANGE if each.ends else _FOR_A_CODE) for each in verdict
    )
    work = contract.signature.work_in(contract.signature.shape_of(inputs))
    read = sum(each.size for each in inputs.values())
    return _FOR_ANY_CALL + outputs + read * _FOR_AN_INPUT + work * _FOR_A_PRODUCT


def is_spent() -> bool:
    return (allowance := _CURRENT.get()) is not None and allowance.left < 0


def affordable(items: Iterable[Item]) -> Iterator[Item]:
    """The items, for as long as there is work left to spend on them."""
    return takewhile(lambda _: not is_spent(), items)
