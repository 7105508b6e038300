"""The contract that a traced function makes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch.fx import Node

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EVERYTHING, Answered, Contract, Section
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import ANY_SHAPE, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.display import range_line
from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.evaluation import (
    Evaluation,
    Kept,
    name_of,
    shape_of,
)
from bitparity.conformance.tracing.graph import Trace, source_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.outputs import allowed_by, evaluation_of, format_of
from bitparity.conformance.tracing.settling import ancestors, kept_roundings, too_wide
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reports.model.record import Line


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
            Port(name, shape_of(n), format_of(name, n)) for name, n in self.graph.outputs.items()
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
        return evaluation_of(self.graph, inputs, observed, self.options)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        for each in allowed_by(self._evaluation(inputs, observed), self.kept):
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
        kept = kept_roundings([evaluation])
        if message := too_wide(evaluation, kept):
            raise AssertionError(message)
        return replace(self, kept=kept)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        """The inputs that line up with the element, and each source line's value there."""
        node = self.graph.outputs[output]
        aligned = ancestors(node, _is_elementwise)
        names = {each: name for name, each in self.graph.inputs.items()}
        lines = {}
        for each, x in self._evaluation(inputs, {}).steps(self.kept):
            if each in aligned and each.op != "get_attr" and isinstance(x, Interval):
                label = names.get(each) or source_of(each).partition(": ")[0]
                spread = x.map(lambda end: np.broadcast_to(end, shape_of(node))[index])
                lines[label] = range_line(label, spread, ())
        return list(lines.values())


def _is_elementwise(node: Node) -> bool:
    return name_of(node) in (*rules.ELEMENTWISE, "_to_copy", "where", "copy")
