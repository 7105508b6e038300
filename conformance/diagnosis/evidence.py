"""What a diagnosis works on: calls that were judged, and the mismatches still unaccounted for."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Examination, Observation, Raised
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case, Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array

Masks = dict[str, Array]


@dataclass(eq=False)
class Exhibit:
    """`own` is false for a call made only for the diagnosis. `excused` is already explained."""

    observation: Observation
    own: bool = True
    excused: Masks = field(default_factory=dict)
    # The theory that judged it last, and the verdict, which is often asked for again.
    latest: tuple[object, list[Comparison]] | None = None

    def unexcused(self, comparisons: Iterable[Comparison] | None = None) -> Masks:
        """The wrong elements of each output that has any."""
        masks = {}
        for each in self.observation.comparisons if comparisons is None else comparisons:
            excused = self.excused.get(each.output)
            wrong = (
                each.wrong
                if excused is None or excused.shape != each.wrong.shape
                else each.wrong & ~excused
            )
            if wrong.any():
                masks[each.output] = wrong
        return masks


def total(masks: Masks) -> int:
    return sum(int(np.count_nonzero(mask)) for mask in masks.values())


_BATTERIES: WeakKeyDictionary[Claim, dict[str, list[Observation]]] = WeakKeyDictionary()


def battery(examination: Examination, plan: Plan) -> list[Observation]:
    """Calls on inputs that tell suspects apart, whichever check failed.

    Without them, a check that feeds only zeros would blame zeros for a kernel that is always wrong.
    """
    made = _BATTERIES.get(examination.kernel) or {}
    if plan.dtype.name not in made:
        plan = Plan(PROFILES["quick"], plan.dtype, plan.shape_multiple, plan.experts)
        *experts, rows, columns = plan.plain_shape()
        cases = [
            examination.ordinary((*experts, tiles * rows, columns), plan.dtype) for tiles in (1, 2)
        ]
        for check in EDGE_CHECKS:
            if check in examination.contract.value_checks and not examination.skips(check):
                cases += examination.contract.cases(check, plan)
        made[plan.dtype.name] = observe_all(examination, cases)
        # Only the latest kernel's are kept, since its checks run one after another.
        _BATTERIES.clear()
        _BATTERIES[examination.kernel] = made
    return made[plan.dtype.name]


def observe_all(examination: Examination, cases: Iterable[Case]) -> list[Observation]:
    """Leaves out the cases that the kernel does not answer."""
    observations = []
    for case in cases:
        with suppress(Raised, WrongSignature, Misbehaviour):
            if not examination.contract.refuses(case.inputs):
                observations.append(examination.observe(case))
    return observations
