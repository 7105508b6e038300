"""Causes that lie in how a kernel behaves, not in its arithmetic, each shown by an experiment."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from bitparity.conformance.calling import huge, memory
from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Examination, Observation, Raised
from bitparity.conformance.calling.modes import LARGE, POISONED
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.diagnosis.evidence import Call, Finding, Masks, without
from bitparity.conformance.diagnosis.toolchain import toolchain_fault
from bitparity.conformance.judging.judge import judge
from bitparity.reference.base.arrays import bits_of

_RERUNS = 2
# A race gets through with a chance of at most 1 in 4 each time.
_RERUNS_TO_BLAME_A_MODE = 8
_RERUNS_FOR_A_RATE = 20
# If so many calls in a mode show no such cause, the fault is in the arithmetic.
_CALLS_TO_CLEAR_A_MODE = 3
_UNSTEADY = Finding(
    "nondeterministic",
    "the same input gives different results from call to call: a race, or state kept between calls",
)


def explain_conduct(examination: Examination, calls: Sequence[Call]) -> list[Finding]:
    """Marks in each call the mismatches that the findings explain."""
    findings: dict[str, Finding] = {}
    clean: Counter[str] = Counter()
    for call in calls:
        seen = call.observation
        if clean[seen.mode.name] >= _CALLS_TO_CLEAR_A_MODE and not findings:
            continue
        if finding := _experiment(examination, seen):
            findings.setdefault(finding.id, finding)
            everything = {each.output: np.ones_like(each.wrong) for each in seen.comparisons}
            call.explained = finding.only or everything
        else:
            clean[seen.mode.name] += 1
    if _UNSTEADY.id not in findings:
        return list(findings.values())
    # An unsteady kernel can repeat a wrong answer, so no call says anything about arithmetic.
    for call in calls:
        call.explained = {each.output: each.wrong for each in call.observation.comparisons}
    # Stale memory is unsteady too, and is the more exact account.
    if stale := [finding for name, finding in findings.items() if name.startswith("unwritten")]:
        return stale
    with suppress(Raised):
        reruns = (examination.observe(calls[0].case) for _ in range(_RERUNS_FOR_A_RATE))
        rate = f"{sum(each.mismatches > 0 for each in reruns)} of {_RERUNS_FOR_A_RATE}"
        examination.notes.append(f"The failing input went wrong in {rate} further calls.")
    return [_UNSTEADY]


def _experiment(examination: Examination, seen: Observation) -> Finding | None:
    try:
        if seen.mode.cause:
            finding = _by_mode(examination, seen)
            if finding and finding.id in (seen.mode.cause, _UNSTEADY.id):
                with suppress(Misbehaviour, Raised, WrongSignature):
                    return _unwritten(examination, seen) or finding
            return finding
        if finding := toolchain_fault(examination, seen):
            return finding
        if examination.caller.framework.sees_memory:
            return _by_poison(examination, seen)
        reruns = (examination.observe(seen.case) for _ in range(_RERUNS))
        return None if all(_same(seen, each) for each in reruns) else _UNSTEADY
    except Misbehaviour as error:
        return Finding(error.cause, str(error))
    except (Raised, WrongSignature):
        return None


def _unwritten(examination: Examination, seen: Observation) -> Finding | None:
    """Stale memory may hold the right value, above all a zero, in every call but one mode's."""
    if seen.mode is LARGE or not examination.caller.framework.sees_memory:
        return None
    finding = _by_poison(examination, seen)
    if finding is None or not finding.id.startswith("unwritten"):
        return None
    wrong = {each.output: each.wrong for each in seen.comparisons}
    return None if finding.only and without(wrong, finding.only) else finding


def _by_mode(examination: Examination, seen: Observation) -> Finding | None:
    """A race can strike in any mode, so one takes the blame only if it alone fails, each time."""
    case, mode = seen.case, seen.mode
    with huge.gpu_to_ourselves(examination.caller.device) if mode is LARGE else nullcontext():
        for rerun in range(_RERUNS_TO_BLAME_A_MODE):
            plain = examination.observe(case)
            if plain.mismatches:
                return _UNSTEADY if rerun else _experiment(examination, plain)
            if not examination.observe(case, mode).mismatches:
                return _UNSTEADY
    arrays = [each for each in seen.comparisons if each.wrong.ndim]
    if mode is LARGE and arrays and not any(each.mismatches for each in arrays):
        # Every element was read and written in its place, so no index went astray.
        return None
    return Finding(mode.cause, mode.blame, dict([mode.declare]) if mode.declare else {})


def _by_poison(examination: Examination, seen: Observation) -> Finding | None:
    """Calls the kernel with two different bytes in all the memory that it may come upon."""

    def under(byte: int) -> Observation:
        mode = replace(POISONED, call=partial(memory.poisoned, byte=byte))
        poisoned = examination.observe(seen.case, mode)
        # A store that went astray is missing from where it belongs.
        for each in examination.caller.misbehaviours:
            if each.cause == "out-of-bounds-write":
                raise each
        return poisoned

    poisons = next(memory.POISONS), next(memory.POISONS)
    first, second = map(under, poisons)
    if _same(first, second):
        return None if _same(first, seen) else _UNSTEADY
    in_first, in_second = map(partial(_holding, examination), (first, second), poisons)
    unwritten = {name: mask & in_second[name] for name, mask in in_first.items()}
    names = [c.output for c in first.comparisons if (unwritten[c.output] & c.wrong).any()]
    if not names:
        text = "its result depends on memory outside its inputs, or on memory that it never "
        is_steady = _same(first, under(poisons[0]))
        return Finding("stray-read", f"{text}initialised") if is_steady else _UNSTEADY
    if outputs := [name for name in names if not name.startswith("padding")]:
        text = f"it never writes some of the {' and '.join(outputs)}"
        # Codes are judged under the kernel's own scales, so an unwritten scale spoils its codes.
        return Finding("unwritten-output", text, only=None if "scales" in names else unwritten)
    text = f"it never writes the {names[0]}, which keeps whatever the memory held"
    return Finding("unwritten-padding", text, {"padding": "any"}, only=unwritten)


def _same(first: Observation, second: Observation) -> bool:
    """Whether two calls agree wherever either of them is wrong."""
    pairs = zip(first.comparisons, second.comparisons, strict=True)
    return not any(((a.wrong | b.wrong) & (a.actual != b.actual)).any() for a, b in pairs)


def _holding(examination: Examination, seen: Observation, byte: int) -> Masks:
    """Where each output holds what a buffer full of `byte` would."""
    filled = {name: array.copy() for name, array in seen.outputs.items()}
    for array in filled.values():
        bits_of(array)[...] = int.from_bytes([byte] * array.itemsize)
    untouched = judge(examination.contract, seen.case.inputs, filled)
    pairs = zip(seen.comparisons, untouched, strict=True)
    return {a.output: np.asarray(a.actual == b.actual) for a, b in pairs}
