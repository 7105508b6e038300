"""The contract that a traced function makes."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Annotated

import numpy as np
import torch
from torch.fx import Node

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import EVERYTHING, Answered, Contract, Section
from bitparity.conformance.core.options import Options, choice, dtype_name, whole
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import ANY_SHAPE, INT32, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.display import range_line
from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.choices import Choices
from bitparity.conformance.tracing.evaluation import (
    Evaluation,
    Rounding,
    example_of,
    name_of,
    shape_of,
)
from bitparity.conformance.tracing.graph import Trace, source_of
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line

Kept = Mapping[Rounding, bool]

# These are judged as int32.
OTHER_INTEGERS = (torch.bool, torch.int16, torch.int32, torch.int64)
# A range is wide from this share of its tensor's typical size; a tensor, from this share of those.
_WIDE_RANGE, _WIDE_TENSOR = 1 / 4, 1 / 16
_TRIES_FOR_EACH_ROUNDING = 8


class TracedOptions(Options):
    math: Annotated[str, choice(("libm", "approx"))] = "libm"
    roundings: Annotated[str, choice(("any", "all"))] = "any"
    chain: Annotated[int | None, whole(1, 1 << 24)] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Traced(Contract):
    """For inputs of the traced shapes. `kept` holds the roundings that the kernel has shown."""

    options: TracedOptions
    graph: Trace
    kept: Kept = field(default_factory=dict)

    reach = EVERYTHING

    @cached_property
    def signature(self) -> Signature:
        first, *others = (Port(name, shape_of(node)) for name, node in self.graph.inputs.items())
        outputs = (
            Port(name, shape_of(n), _format(name, n)) for name, n in self.graph.outputs.items()
        )
        return Signature(inputs=(replace(first, axes=ANY_SHAPE), *others), outputs=tuple(outputs))

    def from_values(self, x: Array) -> Inputs:
        raise InputError("a function's inputs cannot be made up; give them to assert_matches.")

    def explain(self) -> list[Section]:
        return [("Arithmetic", list(dict.fromkeys(map(source_of, self.graph.module.graph.nodes))))]

    def _evaluation(self, inputs: Inputs, observed: Mapping[str, Array]) -> Evaluation:
        for name, node in self.graph.inputs.items():
            if inputs[name].shape != shape_of(node):
                raise WrongSignature(f"{name} was traced in the shape {list(shape_of(node))}")
        formats = {name: _format(name, node) for name, node in self.graph.outputs.items()}
        own = {
            name: codes if formats[name].kind == "integer" else values_of(formats[name], codes)
            for name, codes in observed.items()
        }
        return Evaluation(
            self.graph, inputs, own, self.options.math == "approx", self.options.chain
        )

    def _allowed(self, evaluation: Evaluation, kept: Kept) -> Iterator[Allowed]:
        for name, x in evaluation.outputs(kept).items():
            format = _format(name, self.graph.outputs[name])
            if format.kind == "integer":
                ends = (x.value, x.low, x.high)
                codes, low, high = (
                    np.asarray(e.clip(*format.code_range), format.code_dtype) for e in ends
                )
                allowed = Allowed(name, format, codes, (low, high))
                if isinstance(x, Choices):
                    is_listed = ~np.isnan(x.each).any(0) & (low != high)
                    allowed = allowed.instead(is_listed, partial(_is_among, x.each))
                yield allowed
            else:
                yield Allowed.within(name, format, x, overflow="nonfinite")

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        for each in self._allowed(self._evaluation(inputs, observed), self.kept):
            yield replace(each, notes=self._notes)

    @property
    def _notes(self) -> tuple[str, ...]:
        dropped = [
            each.node for each, kept in self.kept.items() if not kept and each.operand is None
        ]
        lines = dict.fromkeys(
            f"{name_of(node)} at {source_of(node).partition(': ')[0]}" for node in dropped
        )
        return (
            (f"It comes nearest without the 16-bit rounding of {', '.join(lines)}.",)
            if lines
            else ()
        )

    def settled(self, calls: Sequence[Answered]) -> "Traced":
        """Held to the roundings under which the fewest of its outputs are wrong."""
        ((case, returned),) = calls
        storage = self.signature.storage(case.inputs)
        codes = {name: storage[name].read(name, array)[0] for name, array in returned.items()}
        evaluation = self._evaluation(case.inputs, codes)

        def mismatches(kept: Kept) -> int:
            judged = (each for each in self._allowed(evaluation, kept) if each.output in codes)
            return sum(int(each.rejects(codes[each.output]).sum()) for each in judged)

        demands_all = self.options.roundings == "all"
        fixed = {
            r: True for r in evaluation.optional_roundings if demands_all and r.operand is None
        }
        free = [each for each in evaluation.optional_roundings if each not in fixed]
        kept = fixed | _best_choice(free, lambda chosen: mismatches({**fixed, **chosen}))
        self._require_narrow_ranges(evaluation, kept)
        return replace(self, kept=kept)

    def _require_narrow_ranges(self, evaluation: Evaluation, kept: Kept) -> None:
        for name, x in evaluation.outputs(kept).items():
            if name in evaluation.observed and _is_wide(x):
                feeding = _ancestors(self.graph.outputs[name], lambda node: True)
                steps = (step for step in evaluation.steps(kept) if step[0] in feeding)
                wide = (n for n, y in steps if "empty" not in name_of(n) and _is_wide(y))
                raise AssertionError(
                    f"{name} cannot be judged: its range is too wide. It grew at\n"
                    f"{source_of(next(wide, self.graph.outputs[name]))}\n"
                    f"Avoid a difference of nearly equal values there, or declare the `chain` of "
                    f"a long sum. A NaN that is cast to an integer has that effect too."
                )

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        """The inputs that line up with the element, and each source line's value there."""
        node = self.graph.outputs[output]
        aligned = _ancestors(node, _is_elementwise)
        names = {each: name for name, each in self.graph.inputs.items()}
        lines = {}
        for each, x in self._evaluation(inputs, {}).steps(self.kept):
            if each in aligned and each.op != "get_attr" and isinstance(x, Interval):
                label = names.get(each) or source_of(each).partition(": ")[0]
                spread = x.map(lambda end: np.broadcast_to(end, shape_of(node))[index])
                lines[label] = range_line(label, spread, ())
        return list(lines.values())


def _best_choice(
    roundings: Sequence[Rounding], mismatches: Callable[[Kept], int]
) -> dict[Rounding, bool]:
    """Decides one rounding after another, always going on from the fewest mismatches.

    An undecided rounding allows both results, so deciding it can only add mismatches.
    """
    for is_kept in (True, False):
        if not roundings or not mismatches(dict.fromkeys(roundings, is_kept)):
            return dict.fromkeys(roundings, is_kept)
    # Ties go to the choice that is further on, and then to the earlier one.
    queue: list[tuple[int, int, int, dict[Rounding, bool]]] = [(0, 0, 0, {})]
    order = count(1)
    while len(chosen := heapq.heappop(queue)[-1]) < len(roundings):
        if next(order) > 3 * _TRIES_FOR_EACH_ROUNDING * len(roundings):
            queue.clear()
        for is_kept in (True, False):
            further = chosen | {roundings[len(chosen)]: is_kept}
            heapq.heappush(queue, (mismatches(further), -len(further), next(order), further))
    return chosen


def _is_among(choices: Array, format: Format, codes: Array) -> Array:
    return np.asarray((codes == choices).any(0))


def _format(name: str, node: Node) -> Format:
    dtype = example_of(node).dtype
    if dtype == torch.float64:
        raise InputError(f"the function's {name} is float64; cast it to the dtype of the kernel's.")
    return INT32 if dtype in OTHER_INTEGERS else get_format(dtype_name(dtype))


def _is_elementwise(node: Node) -> bool:
    return name_of(node) in (*rules.ELEMENTWISE, "_to_copy", "where", "copy")


def _ancestors(node: Node, is_followed: Callable[[Node], bool]) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        if is_followed(each := pending.pop()):
            pending += set(each.all_input_nodes) - found
            found |= set(each.all_input_nodes)
    return found


def _is_wide(x: object) -> bool:
    if not isinstance(x, Interval) or not x.value.size:
        return False
    with np.errstate(all="ignore"):
        finite = x.value[np.isfinite(x.value)]
        typical = np.sqrt(np.square(finite).sum() / max(finite.size, 1))
        return bool(np.mean(x.high - x.low > _WIDE_RANGE * typical) > _WIDE_TENSOR)
