"""Trying an edit quickly, by running the graph once in float32.

That takes a hundredth of the time of its ranges, and proves nothing. It only picks the few edits
that are then judged.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.judging.solving import numbers_of, sides
from bitparity.conformance.tracing.graph import Trace, step_of
from bitparity.conformance.tracing.nodes import ancestors, dtype_of, shape_of
from bitparity.conformance.tracing.suspects.edits import (
    HALVES,
    Changes,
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


def _tensor(values: Array, node: Node) -> torch.Tensor:
    is_whole = values.dtype.kind in "iub"
    wide = torch.from_numpy(np.array(values, np.int64 if is_whole else np.float64))
    result: torch.Tensor = widened(wide.reshape(shape_of(node)).to(dtype_of(node)))
    return result


@dataclass(frozen=True, eq=False)
class Screen:
    """One wrong `output` of one call. `kept` are the nodes that round to their 16-bit type."""

    trace: Trace
    inputs: Inputs
    comparisons: Mapping[str, Comparison]
    output: str
    kept: frozenset[Node] = frozenset()
    is_coarse: bool = False

    @cached_property
    def nodes(self) -> list[Node]:
        feeding = ancestors(self.trace.outputs[self.output])
        return [node for node in self.trace.module.graph.nodes if node in feeding]

    @cached_property
    def _operators(self) -> dict[Node, Any]:
        return {node: operator_of(node) for node in self.nodes}

    @cached_property
    def _given(self) -> dict[Node, torch.Tensor]:
        given = {node: _tensor(self.inputs[name], node) for name, node in self.trace.inputs.items()}
        for node in self.trace.module.graph.find_nodes(op="get_attr", sort=False):
            held = operator.attrgetter(str(node.target))(self.trace.module)
            given[node] = widened(held.detach().cpu())
        return given

    @cached_property
    def _own(self) -> dict[Node, torch.Tensor]:
        """The kernel's right outputs, from which the judge too goes on."""
        right = (
            (self.trace.outputs[n], c) for n, c in self.comparisons.items() if not c.mismatches
        )
        return {
            n: _tensor(numbers_of(c.format, c.actual), n)
            for n, c in right
            if dtype_of(n) not in HALVES
        }

    @cached_property
    def unedited(self) -> dict[Node, Any]:
        return self._run({}, {})

    def _run(self, changes: Changes, earlier: Mapping[Node, Any]) -> dict[Node, Any]:
        """Computes again only what the changes reach."""
        values: dict[Node, Any] = dict(earlier)
        reached: set[Node] = set()
        for node in self.nodes:
            change = changes.get(step_of(node))
            if node in self._own:
                values[node] = self._own[node]
            elif change or not earlier or not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
                given: Any = (
                    (self._given[node],)
                    if node in self._given
                    else map_arg(node.args, values.__getitem__)
                )
                run = self._operators[node]
                result = change(run, *given) if change else run(*given)
                if change and is_tensor(node):
                    result = result.expand(shape_of(node))
                if node in self.kept or (
                    change and is_tensor(node) and dtype_of(node) not in HALVES
                ):
                    result = widened(result.to(dtype_of(node)))
                values[node] = result
        return values

    @cached_property
    def _accepted(self) -> tuple[Array, Array]:
        """The results that count as the kernel's."""
        each = self.comparisons[self.output]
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

    def _sides(self, values: Mapping[Node, Any]) -> Array:
        node = self.trace.outputs[self.output]
        result = values[node].to(dtype_of(node)).double().numpy()
        return sides(result.reshape(self._accepted[0].shape), *self._accepted)

    @cached_property
    def mismatches(self) -> int:
        return int(np.count_nonzero(self.errors({})))

    @cached_property
    def _counted(self) -> Array:
        """Leaves out the near-ties at which the kernel is right, and only differs from this run."""
        return np.asarray(self.comparisons[self.output].wrong | (self._sides(self.unedited) == 0))

    def errors(self, changes: Changes) -> Array:
        """The side to which each output errs. All err if the changes do not fit the graph."""
        try:
            return np.asarray(self._sides(self._run(changes, self.unedited)) * self._counted)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return np.full(self._counted.shape, 3, np.int8)

    def under_each_choice(self) -> list["Screen"]:
        """With the roundings that fit best, all, and none; then blind to any of them.

        A fault that spoils most outputs hides which ones the kernel keeps.
        """

        def distance(kept: frozenset[Node]) -> int:
            screen = replace(self, kept=kept)
            return int(np.count_nonzero(screen._sides(screen.unedited)))

        roundings = [node for node in self.nodes if narrows(node) and dtype_of(node) in HALVES]
        extremes = [frozenset(roundings), frozenset[Node]()]
        best = min(extremes, key=distance)
        for node in roundings:
            best = min(best, best ^ {node}, key=distance)
        screens = [replace(self, kept=kept) for kept in dict.fromkeys([best, *extremes])]
        screens += [replace(self, kept=best, is_coarse=True)] if roundings[1:] else []
        return [each for each in screens if each.mismatches]
