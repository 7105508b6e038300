"""Causes that lie in how a kernel behaves, not in its arithmetic, each shown by an experiment."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitparity.conformance.calling import huge, memory
from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Examination, Observation, Raised
from bitparity.conformance.calling.modes import LARGE, PLAIN, POISONED
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.diagnosis.evidence import Masks
from bitparity.conformance.diagnosis.finding import Finding
from bitparity.conformance.judging.judge import judge
from bitparity.reference.base.arrays import bits_of

_RERUNS = 2
# A race gets through with a chance of at most 1 in 4 each time.
_RERUNS_TO_BLAME_A_MANNER = 8
_RERUNS_FOR_A_RATE = 20


@dataclass(frozen=True)
class Explanation:
    """`excused` is None if the finding accounts for every mismatch of the call."""

    finding: Finding
    excused: Masks | None = None


_UNSTEADY = Explanation(
    Finding(
        "nondeterministic",
        "fault",
        "the same input gives different results from call to call: a race, or state kept "
        "between calls",
    )
)


def explain_conduct(examination: Examination, observation: Observation) -> Explanation | None:
    try:
        if observation.mode.cause:
            return _by_manner(examination, observation)
        if examination.caller.framework.sees_memory:
            return _by_poison(examination, observation)
        return _by_repeating(examination, observation, observation)
    except Misbehaviour as error:
        return Explanation(Finding(error.cause, "fault", str(error)))
    except (Raised, WrongSignature):
        return None


def _by_manner(examination: Examination, observation: Observation) -> Explanation | None:
    """A race can strike in any mode, so one takes the blame only if it alone fails, each time."""
    case, mode = observation.case, observation.mode
    with huge.gpu_to_ourselves(examination.caller.device) if mode is LARGE else nullcontext():
        for rerun in range(_RERUNS_TO_BLAME_A_MANNER):
            plain = examination.observe(case)
            if plain.mismatches:
                return _UNSTEADY if rerun else explain_conduct(examination, plain)
            if not examination.observe(case, mode).mismatches:
                return _UNSTEADY
    arrays = [each for each in observation.comparisons if each.wrong.ndim]
    if mode is LARGE and arrays and not any(each.mismatches for each in arrays):
        # Every element was read and written in its place, so no index went astray.
        return None
    declare = dict([mode.declare]) if mode.declare else {}
    return Explanation(Finding(mode.cause, "fault", mode.blame, declare))


def _under(examination: Examination, observation: Observation, byte: int) -> Observation:
    poisoned = examination.observe(
        observation.case, replace(POISONED, call=partial(memory.poisoned, byte=byte))
    )
    # A store that went astray is missing from where it belongs.
    for each in examination.caller.misbehaviours:
        if each.cause == "out-of-bounds-write":
            raise each
    return poisoned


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
    untouched = judge(examination.contract, observation.case.inputs, filled)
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
    return _UNSTEADY


def catch_rate(examination: Examination, observation: Observation) -> str:
    caught = sum(
        examination.observe(observation.case).mismatches > 0 for _ in range(_RERUNS_FOR_A_RATE)
    )
    return f"The failing input went wrong in {caught} of {_RERUNS_FOR_A_RATE} further calls."
