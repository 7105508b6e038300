"""Judging outputs one after another, each given the kernel's own earlier ones."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from bitparity.conformance.core.codes import codes_at, values_of
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.legacy import exact, within
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.fused.operands import Fused
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval


class Stages:
    """With `actual` of None there is no kernel, and each stage takes the value without error.

    `repeats` [rows, 1] says how often each row occurred in the kernel's input.
    """

    def __init__(
        self, storage: dict[str, Storage], actual: Outputs | None, repeats: Array | int = 1
    ) -> None:
        self._storage, self._answering, self.repeats = storage, actual is None, repeats
        self.codes: dict[str, Array] = dict(actual or {})
        self.comparisons: dict[str, Comparison] = {}

    def judge(
        self,
        name: str,
        allowed: Interval,
        rounding: str = "nearest_even",
        overflow: str | None = None,
    ) -> None:
        format, shape = self._storage[name].format, self._storage[name].shape
        allowed = allowed.map(lambda end: end.reshape(shape))
        if self._answering:
            self.codes[name] = codes_at(allowed.value, format, rounding, overflow)
        elif name in self.codes:
            actual = self.codes[name]
            self.comparisons[name] = within(name, format, allowed, actual, rounding, overflow)

    def settled(self, name: str, allowed: Interval) -> Interval:
        """What later stages start from: the kernel's own values, if it returned them."""
        if name not in self.codes:
            return allowed
        values = values_of(self._storage[name].format, self.codes[name])
        own = Interval.of(values.reshape(allowed.value.shape))
        if self._answering:
            return own
        # A value that was only stored wrongly leaves the later outputs as the right one made them.
        wrong = self.comparisons[name].wrong.reshape(allowed.value.shape)
        return own.where(~wrong, own.hull(allowed)) if wrong.any() else own

    def judge_transposed(
        self, name: str, original: str, allowed: Interval, rounding: str, overflow: str
    ) -> None:
        """The copy must equal the kernel's own original, unless that is wrong and it is right."""
        if self._answering:
            self.codes[name] = self.codes[original].T.copy()
            return
        first = self.comparisons.get(original)
        if first is None or first.mismatches:
            self.judge(name, allowed.map(np.transpose), rounding, overflow)
        if first is None or name not in self.codes:
            return
        copied = exact(name, first.format, first.actual.T, self.codes[name])
        if first.mismatches:
            excused = first.wrong.T & ~self.comparisons[name].wrong
            copied = replace(copied, wrong=copied.wrong & ~excused)
        self.comparisons[name] = copied


@dataclass(frozen=True, kw_only=True)
class Staged(Fused):
    @abstractmethod
    def walk(self, inputs: Inputs, stages: Stages) -> None:
        """Hands each output's interval to `stages`, in order."""

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        stages = Stages(self.storage(inputs), None)
        self.walk(inputs, stages)
        return {each.name: stages.codes[each.name] for each in self.gives}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        return self.compare_repeated(inputs, actual, 1)

    def compare_repeated(
        self, inputs: Inputs, actual: Outputs, repeats: Array | int
    ) -> list[Comparison]:
        stages = Stages(self.storage(inputs), actual, repeats)
        self.walk(inputs, stages)
        return list(stages.comparisons.values())
