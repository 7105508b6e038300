"""Trying an edit quickly, by running the graph once in float32.

That takes a hundredth of the time of its ranges, and proves nothing. It only picks the few edits
that are then judged.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from bitparity.conformance.core.codes import codes_at
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.judging.effort import spend
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.judging.solving import numbers_of, sides
from bitparity.conformance.tracing.graph import Trace, step_of
from bitparity.conformance.tracing.nodes import ancestors, dtype_of
from bitparity.conformance.tracing.suspects.edits import (
    HALVES,
    Change,
    Changes,
    further_operands,
    is_tensor,
    operator_of,
    widened,
)
from bitparity.conformance.tracing.suspects.steps import narrows
from bitparity.reference.base.arrays import Array

# A float32 output is given the width of its range, within these shares of its size.
_FLOAT32_NOISE = (2.0**-21, 2.0**-10)
# In steps of the output's format: what a few roundings to 16 bits, kept or dropped, come to.
_ROUNDING_NOISE = 3
# What a step costs, in the units of `effort`.
_FOR_ANY_STEP, _ELEMENTS_IN_A_UNIT = 200, 100


class Sample(NamedTuple):
    """A graph, its inputs, and the verdict on each output."""

    trace: Trace
    inputs: Inputs
    verdicts: Mapping[str, Comparison]


def part_of(each: Comparison, cut: Callable[[Array], Array]) -> Comparison:
    return replace(
        each,
        expected=cut(each.expected),
        actual=cut(each.actual),
        wrong=cut(each.wrong),
        ends=each.ends and (cut(each.ends[0]), cut(each.ends[1])),
    )


def _tensor(values: Array, node: Node) -> torch.Tensor:
    is_whole = values.dtype.kind in "iub"
    wide = torch.from_numpy(np.array(values, np.int64 if is_whole else np.float64))
    result: torch.Tensor = widened(wide.to(dtype_of(node)))
    return result


@dataclass(frozen=True, eq=False)
class Screen:
    """One `output` of a sample. `kept` are the nodes that round to their 16-bit type."""

    sample: Sample
    output: str
    kept: frozenset[Node] = frozenset()
    is_coarse: bool = False

    @property
    def verdict(self) -> Comparison:
        return self.sample.verdicts[self.output]

    @cached_property
    def nodes(self) -> list[Node]:
        """The output's is the last."""
        feeding = ancestors(self.sample.trace.outputs[self.output])
        return [node for node in self.sample.trace.module.graph.nodes if node in feeding]

    @cached_property
    def _operators(self) -> dict[Node, Any]:
        return {node: operator_of(node) for node in self.nodes}

    @cached_property
    def _given(self) -> dict[Node, torch.Tensor]:
        graph, inputs, _ = self.sample
        used = {name: node for name, node in graph.inputs.items() if node in self._operators}
        given = {node: _tensor(inputs[name], node) for name, node in used.items()}
        for node in graph.module.graph.find_nodes(op="get_attr", sort=False):
            held = operator.attrgetter(str(node.target))(graph.module)
            given[node] = widened(held.detach().cpu())
        return given

    @cached_property
    def _own(self) -> dict[Node, torch.Tensor]:
        """The kernel's earlier outputs, from which the judge too goes on."""
        graph, _, verdicts = self.sample
        return {
            node: _tensor(numbers_of(each.format, each.actual), node)
            for name, each in verdicts.items()
            if (node := graph.outputs[name]) in self.nodes[:-1] and dtype_of(node) not in HALVES
        }

    @cached_property
    def _unedited(self) -> dict[Node, Any]:
        values: dict[Node, Any] = {}
        for node in self.nodes:
            values[node] = self._computed(node, values)
            if node in self._own:
                values[node] = self._own[node].reshape(values[node].shape)
        return values

    def _computed(
        self, node: Node, values: Mapping[Node, Any], change: Change | None = None
    ) -> Any:
        given: Any = (
            (self._given[node],) if node in self._given else map_arg(node.args, values.__getitem__)
        )
        run = self._operators[node]
        further = map(values.__getitem__, further_operands(change, self.nodes))
        result = change(run, *given, *further) if change else run(*given)
        tensors = (each for each in given if isinstance(each, torch.Tensor))
        spend(_FOR_ANY_STEP + sum(map(torch.Tensor.numel, tensors)) / _ELEMENTS_IN_A_UNIT)
        is_changed = change is not None and is_tensor(node)
        if is_changed:
            result = result.expand(self._unedited[node].shape)
        if node in self.kept or (is_changed and dtype_of(node) not in HALVES):
            result = widened(result.to(dtype_of(node)))
        return result

    def result(self, changes: Changes) -> Array:
        """The output's values. Only what the changes reach is computed again."""
        values, reached = dict(self._unedited), set[Node]()
        for node in (node for node in self.nodes if node not in self._own):
            change = changes.get(step_of(node))
            if change or not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
                values[node] = self._computed(node, values, change)
        last, format = self.nodes[-1], self.verdict.format
        result: Array = values[last].to(dtype_of(last)).double().numpy()
        spend(_FOR_ANY_STEP + result.size / 8)
        if dtype_of(last) == torch.float32 and format.bits < 32 and format.kind != "exponent":
            # The graph leaves the last rounding to its output's format.
            finite = np.nan_to_num(result) if format.nan_code is None else result
            result = numbers_of(format, codes_at(finite, format))
        return result.reshape(self.verdict.wrong.shape)

    @cached_property
    def _accepted(self) -> tuple[Array, Array]:
        """The results that count as the kernel's."""
        each = self.verdict
        actual = numbers_of(each.format, each.actual)
        share: Array | float = 0.0
        if each.format.bits == 32 and each.format.kind == "float":
            low, high = (numbers_of(each.format, end) for end in each.ends or (each.expected,) * 2)
            share = np.nan_to_num((high - low) / np.abs(low)).clip(*_FLOAT32_NOISE)
        size = np.nan_to_num(np.abs(actual), posinf=0)
        radius = size * share
        if self.is_coarse and each.format.kind == "integer":
            radius = np.ones(())
        elif self.is_coarse:
            step = 2.0 ** -min(each.format.mantissa_bits, 7)
            radius = np.maximum(size, np.median(size) / 4) * min(_ROUNDING_NOISE * step, 1 / 7)
        return actual - radius, actual + radius

    @cached_property
    def _plain_sides(self) -> Array:
        return sides(self.result({}), *self._accepted)

    @cached_property
    def _counted(self) -> Array:
        """Leaves out the near-ties at which the kernel is right, and only differs from this run."""
        return np.asarray(self.verdict.wrong | (self._plain_sides == 0))

    @cached_property
    def mismatches(self) -> int:
        return int(np.count_nonzero(self._plain_sides * self._counted))

    def errors(self, changes: Changes) -> Array:
        """The side to which each output errs. All err if the changes do not fit the graph."""
        try:
            return np.asarray(sides(self.result(changes), *self._accepted) * self._counted)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return np.full(self._counted.shape, 3, np.int8)

    @cached_property
    def _roundings(self) -> list[Node]:
        return [node for node in self.nodes if narrows(node) and dtype_of(node) in HALVES]

    def rounding_as_written(self) -> "Screen":
        return replace(self, kept=frozenset(self._roundings))

    def under_each_choice(self) -> list["Screen"]:
        """With the roundings that fit best, all, and none; then blind to any of them.

        A fault that spoils most outputs hides which ones the kernel keeps.
        """

        @cache
        def keeping(kept: frozenset[Node]) -> Screen:
            return replace(self, kept=kept)

        def distance(kept: frozenset[Node]) -> int:
            return int(np.count_nonzero(keeping(kept)._plain_sides))

        # The output is rounded whatever is chosen.
        roundings = [node for node in self._roundings if node is not self.nodes[-1]]
        extremes = [frozenset(roundings), frozenset[Node]()]
        best = min(extremes, key=distance)
        for node in roundings:
            best = min(best, best ^ {node}, key=distance)
        screens = list(map(keeping, dict.fromkeys([best, *extremes])))
        low, high = self.verdict.ends or (0, 0)
        # Where most ranges are wide, the contract allows roundings that the graph does not have.
        is_loose = self.verdict.format.bits == 16 and np.mean(low != high) > 1 / 4
        if self._roundings[1:] or is_loose:
            screens.append(replace(self, kept=best, is_coarse=True))
        return [each for each in screens if each.mismatches]
