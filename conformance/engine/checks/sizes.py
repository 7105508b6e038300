"""The checks of shapes: the awkward ones, and those of production, where tuned paths run."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from bitparity.conformance.calling.examination import Ended, Examination
from bitparity.conformance.calling.modes import READ_LATE
from bitparity.conformance.core.declarations import UNLIMITED
from bitparity.conformance.core.plan import Case
from bitparity.conformance.inputs.shapes import OTHER_RANKS, shapes_for
from bitparity.reference.base.arrays import Shape, round_up

_SLOWEST_CALL_SECONDS = 10.0
_TIMINGS = 2
_TURNS = 32


def shapes(examination: Examination) -> None:
    contract, declared = examination.contract, examination.kernel.shapes
    for plan in examination.plans():
        own = shapes_for(contract, plan)
        any_rank = contract.signature.any_rank and plan.shape_multiple == (1, 1)
        for shape in (own.plain(), *own.awkward(), *(OTHER_RANKS if any_rank else ())):
            if (
                len(shape) < len(contract.signature.multiples)
                or _within_limits(examination, shape) == shape
            ):
                examination.run(examination.ordinary(shape, plan.dtype))
        for shape in declared:
            _run_required(examination, own.large_cases(shape))


def sizes(examination: Examination) -> None:
    kernel, contract = examination.kernel, examination.contract
    if kernel.takes_turns and (zlib.crc32(kernel.id.encode()) + examination.settings.seed) % _TURNS:
        raise Ended("skip", "on the host our kernels take turns at it, by the seed")
    if not contract.signature.dims:
        raise Ended("skip", "the example is a tuple, so its shapes are the only ones")
    plans, too_slow = list(examination.plans()), set()
    for number, plan in enumerate(plans):
        own, pace = shapes_for(contract, plan), _Pace(examination)
        batches = own.batches()
        if plan.profile.name == "quick":
            batches = batches[number :: len(plans)]
        # How many of its cases each shape gets: the first holds ordinary values.
        wanted = dict.fromkeys(_allowed(examination, batches), 1) | dict.fromkeys(
            _allowed(examination, own.production())
        )
        for shape in sorted(wanted, key=contract.signature.work_in):
            if why := own.why_not(shape):
                examination.leave_out(f"shape {list(shape)}, which {why}")
            elif pace.is_too_slow_for(shape):
                too_slow.add(shape)
            elif answered := _run_required(
                examination, islice(own.large_cases(shape), wanted[shape])
            ):
                pace.after(answered)
    if too_slow:
        listed = ", ".join(str(list(shape)) for shape in sorted(too_slow))
        examination.leave_out(f"shapes for which it is too slow: {listed}")


def _run_required(examination: Examination, cases: Iterable[Case]) -> Case | None:
    """Returns the last case, if the kernel answered it."""
    answered = ordinary = None
    if examination.can_call:
        examination.caller.reuses_outputs = False
    for case in cases:
        answered = case if examination.run(replace(case, is_required=True)) else None
        ordinary = ordinary or answered
        if case.is_ordinary and not answered:
            break
    reuses_outputs = examination.can_call and examination.caller.reuses_outputs
    if ordinary and reuses_outputs and not examination.skips("memory"):
        examination.run(ordinary, READ_LATE)
    return answered


class _Pace:
    """Tells from the largest call so far whether a kernel, such as an interpreted one, is slow."""

    def __init__(self, examination: Examination) -> None:
        self._examination = examination
        self._case: Case | None = None
        self._seconds = self._overhead = math.inf

    def after(self, case: Case) -> None:
        earlier = self._seconds if case is self._case else math.inf
        self._case, self._seconds = case, min(earlier, self._examination.latest_seconds)
        self._overhead = min(self._overhead, self._seconds)

    def is_too_slow_for(self, shape: Shape) -> bool:
        if self._case is None:
            return False
        signature = self._examination.contract.signature
        growth = signature.work_in(shape) / signature.work_in(signature.shape_of(self._case.inputs))
        # A call may have compiled something, or waited for other work.
        for _ in range(_TIMINGS):
            if (self._seconds - self._overhead) * growth <= _SLOWEST_CALL_SECONDS:
                return False
            self._examination.observe(self._case)
            self.after(self._case)
        return True


def _allowed(examination: Examination, shapes: Iterable[Shape]) -> list[Shape]:
    return [_within_limits(examination, _rounded_up(examination, shape)) for shape in shapes]


def _rounded_up(examination: Examination, shape: Shape) -> Shape:
    units = examination.units()
    return (*shape[: -len(units)], *map(round_up, shape[-len(units) :], units))


def _within_limits(examination: Examination, shape: Shape) -> Shape:
    """A shape past the kernel's `max_shape` is tried at that limit."""
    if not (units := examination.units()):
        return shape
    limits = examination.kernel.max_shape or (UNLIMITED,) * len(units)
    own = zip(shape[-len(units) :], limits, units, strict=True)
    cut = (*shape[: -len(units)], *(min(n, max(most - most % unit, unit)) for n, most, unit in own))
    if cut != shape:
        named = zip(examination.contract.signature.multiples, limits, strict=True)
        past = " or ".join(f"{name} past {most:,}" for name, most in named if most < UNLIMITED)
        examination.leave_out(f"{past}, as the kernel declares")
    return cut
