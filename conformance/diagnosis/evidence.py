"""What a diagnosis works on: judged calls, their unexplained mismatches, and the findings."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Examination, Observation, Raised
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array

# By output.
Masks = dict[str, Array]
# A pattern counts only if luck would give it less often than this.
LOG_CHANCE = math.log(1e-6)
_REMEMBERED, _SMALL = 6, 1 << 19


@dataclass(frozen=True)
class Finding:
    """A fault that no suspect reproduces. It explains every mismatch, or `only` these.

    One that `is_whole` says what the wrong outputs are, where the others only say which.
    """

    id: str
    text: str
    declare: Mapping[str, Any] = field(default_factory=dict)
    only: Masks | None = None
    is_whole: bool = False
    kind = "fault"


@dataclass(eq=False)
class Call:
    """`own` is true of the failed check's calls, and false of those made for the diagnosis."""

    observation: Observation
    own: bool = True
    explained: Masks = field(default_factory=dict)
    _verdicts: dict[object, list[Comparison]] = field(default_factory=dict, init=False)

    @property
    def case(self) -> Case:
        return self.observation.case

    def remembered(self, key: object, judge: Callable[[], list[Comparison]]) -> list[Comparison]:
        """The latest verdicts are kept, since the best theory's is asked for again and again."""
        self._verdicts[key] = verdict = self._verdicts.pop(key, None) or judge()
        if len(self._verdicts) > (_REMEMBERED if self.case.main.size <= _SMALL else 1):
            del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def unexplained(self, comparisons: Iterable[Comparison] | None = None) -> Masks:
        judged = self.observation.comparisons if comparisons is None else comparisons
        return without({each.output: each.wrong for each in judged}, self.explained)


def without(masks: Masks, taken: Masks) -> Masks:
    """What is left of `masks`, for the outputs in which anything is."""
    left = {
        name: mask & ~taken[name] if name in taken and taken[name].shape == mask.shape else mask
        for name, mask in masks.items()
    }
    return {name: mask for name, mask in left.items() if mask.any()}


def total(masks: Iterable[Masks]) -> int:
    return sum(int(np.count_nonzero(mask)) for each in masks for mask in each.values())


def observe_all(examination: Examination, cases: Iterable[Case]) -> list[Observation]:
    """Leaves out the cases that the kernel does not answer."""
    observations = []
    for case in cases:
        with suppress(Raised, WrongSignature, Misbehaviour):
            if not examination.contract.refuses(case.inputs):
                observations.append(examination.observe(case))
    return observations
