"""Causes that lie in how a kernel behaves, not in its arithmetic, each shown by an experiment."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitparity.conformance.calling import memory
from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.manners import PLAIN, POISONED
from bitparity.conformance.contracts.ports import WrongSignature
from bitparity.conformance.diagnosis.evidence import Masks
from bitparity.conformance.diagnosis.finding import Finding
from bitparity.conformance.examination import Examination, Observation, Raised
from bitparity.reference.arrays import bits_of

_RERUNS = 2
_RERUNS_FOR_A_RATE = 20


@dataclass(frozen=True)
class Explanation:
    """`excused` is None if the finding accounts for every mismatch of the call."""

    finding: Finding
    excused: Masks | None = None


def explain_conduct(examination: Examination, observation: Observation) -> Explanation | None:
    try:
        manner = observation.manner
        if manner.cause:
            plain = examination.observe(observation.case)
            if plain.mismatches:
                return explain_conduct(examination, plain)
            declare = dict([manner.declare]) if manner.declare else {}
            return Explanation(Finding(manner.cause, "fault", manner.blame, declare))
        if examination.caller.framework.sees_memory:
            return _by_poison(examination, observation)
        return _by_repeating(examination, observation, observation)
    except Misbehaviour as error:
        return Explanation(Finding(error.cause, "fault", str(error)))
    except (Raised, WrongSignature):
        return None


def _under(examination: Examination, observation: Observation, byte: int) -> Observation:
    return examination.observe(
        observation.case, replace(POISONED, call=partial(memory.poisoned, byte=byte))
    )


def _same(first: Observation, second: Observation) -> bool:
    """Whether two calls agree wherever either of them is wrong."""
    return all(
        not ((a.wrong | b.wrong) & (a.actual != b.actual)).any()
        for a, b in zip(first.comparisons, second.comparisons, strict=True)
    )


def _by_poison(examination: Examination, observation: Observation) -> Explanation | None:
    poisons = next(memory.POISONS), next(memory.POISONS)
    first, second = (_under(examination, observation, byte) for byte in poisons)
    if _same(first, second):
        return None if _same(first, observation) else _by_repeating(examination, observation, first)
    unwritten = {
        name: mask & other
        for (name, mask), other in zip(
            _holding(examination, first, poisons[0]).items(),
            _holding(examination, second, poisons[1]).values(),
            strict=True,
        )
    }
    names = [
        each.output for each in first.comparisons if (unwritten[each.output] & each.wrong).any()
    ]
    if not names:
        if not _same(first, _under(examination, observation, poisons[0])):
            return _by_repeating(examination, observation, first)
        text = (
            "its result depends on memory outside its inputs, or on memory that it "
            "never initialised"
        )
        return Explanation(Finding("stray-read", "fault", text))
    if all(name.startswith("padding") for name in names):
        text = f"it never writes the {names[0]}, which keeps whatever the memory held"
        return Explanation(
            Finding("unwritten-padding", "fault", text, {"padding": "any"}), unwritten
        )
    text = (
        f"it never writes some of the "
        f"{' and '.join(n for n in names if not n.startswith('padding'))}"
    )
    # Codes are judged under the kernel's own scales, so an unwritten scale takes its codes along.
    return Explanation(
        Finding("unwritten-output", "fault", text), None if "scales" in names else unwritten
    )


def _holding(examination: Examination, observation: Observation, byte: int) -> Masks:
    """Where each output holds what a buffer full of `byte` would."""
    filled = {name: array.copy() for name, array in observation.outputs.items()}
    for array in filled.values():
        bits_of(array)[...] = int.from_bytes([byte] * array.itemsize)
    untouched = examination.contract.judge(observation.case.inputs, filled)
    return {
        a.output: np.asarray(a.actual == b.actual)
        for a, b in zip(observation.comparisons, untouched, strict=True)
    }


def _by_repeating(
    examination: Examination, observation: Observation, other: Observation
) -> Explanation | None:
    if other is observation and all(
        _same(observation, examination.observe(observation.case, PLAIN)) for _ in range(_RERUNS)
    ):
        return None
    text = (
        "the same input gives different results from call to call: a race, or state kept "
        "between calls"
    )
    return Explanation(Finding("nondeterministic", "fault", text))


def catch_rate(examination: Examination, observation: Observation) -> str:
    caught = sum(
        examination.observe(observation.case).mismatches > 0 for _ in range(_RERUNS_FOR_A_RATE)
    )
    return f"The failing input went wrong in {caught} of {_RERUNS_FOR_A_RATE} further calls."
