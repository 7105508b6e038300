"""The contract that a torch function makes: it is traced in each shape, and run on intervals."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch.fx import Node

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Answered, Outputs, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.judge import correct_outputs, expected_codes
from bitparity.conformance.tracing.chain import chain_to
from bitparity.conformance.tracing.evaluation import Evaluation, Kept
from bitparity.conformance.tracing.examples.arguments import Tensors, called
from bitparity.conformance.tracing.examples.contract import ByExample, ExampleOptions
from bitparity.conformance.tracing.graph import Step, Trace, source_of, step_of, trace
from bitparity.conformance.tracing.nodes import example_of, name_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.outputs import allowed_by, as_traced, evaluation_of
from bitparity.conformance.tracing.settling import kept_roundings, too_wide
from bitparity.reference.base.arrays import Shape
from bitparity.reports.model.record import Line
from bitparity.reports.views.summary import WAY

# Those whose constants are limits come first.
_WITH_LIMITS = (
    *("clamp", "clamp_max", "clamp_min", "minimum", "scalar_tensor", "div", "mul"),
    *("lt", "le", "gt", "ge"),
)
_LEAST_LIMIT, _MOST_LIMIT = 2**-10, 65504


class FunctionOptions(TracedOptions, ExampleOptions):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Traced(ByExample):
    """`kept` holds the roundings that the kernel has shown, by step and operand.

    `traces` is shared by all contracts that are made from this one.
    """

    options: FunctionOptions
    kept: Mapping[tuple[Step, int | None], bool] = field(default_factory=dict)
    traces: dict[object, Trace] = field(default_factory=dict, repr=False)

    def graph_for(self, inputs: Inputs) -> Trace:
        signature = self.signature
        key = signature.shape_of(inputs), *(each.dtype for each in inputs.values())
        graph = self.traces.get(key)
        if graph is None or key + _values_read(graph, inputs) not in self.traces:
            call = partial(called, signature.survey.function, signature.sketch_of(inputs).template)
            graph = self.traces[key] = trace(signature.tensors_of(inputs), call)
            self.traces[key + _values_read(graph, inputs)] = graph
        return self.traces[key + _values_read(graph, inputs)]

    @cached_property
    def _plain_inputs(self) -> Inputs:
        return self.signature.example_inputs(self.signature.survey.plain, None)

    def require_rules(self) -> None:
        """Raises for an operator that has no rule, or for control flow that depends on the data."""
        expected_codes(self, self._plain_inputs)

    @property
    def limits(self) -> Sequence[float]:
        nodes, found = self.graph_for(self._plain_inputs).module.graph.nodes, []
        for name in _WITH_LIMITS:
            for node in (n for n in nodes if name_of(n) == name and _is_of_floats(n)):
                numbers = [abs(x) for x in node.args if isinstance(x, int | float) and x]
                found += [round(1 / x, 3) if x < 1 and name == "mul" else x for x in numbers]
        return [float(x) for x in dict.fromkeys(found) if _LEAST_LIMIT <= x <= _MOST_LIMIT]

    def explain(self) -> list[Section]:
        nodes = self.graph_for(self._plain_inputs).module.graph.nodes
        lines = (source_of(node) for node in nodes if node.op == "call_function")
        return [("Arithmetic", list(dict.fromkeys(lines)))]

    def evaluation(self, inputs: Inputs, observed: Outputs) -> Evaluation:
        return evaluation_of(self.graph_for(inputs), inputs, observed, self.options, self.device)

    def kept_in(self, evaluation: Evaluation) -> Kept:
        keys = {each: (step_of(each.node), each.operand) for each in evaluation.optional_roundings}
        return {each: self.kept[key] for each, key in keys.items() if key in self.kept}

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        evaluation = self.evaluation(inputs, observed)
        kept = self.kept_in(evaluation)
        stages = list(allowed_by(evaluation, kept))
        why = too_wide(evaluation, kept)
        for each in stages:
            is_wide = why and why.startswith(f"{each.output} ")
            unjudged = np.ones(each.expected.shape, bool) if is_wide else each.unjudged
            yield replace(each, notes=(*each.notes, *self._way), unjudged=unjudged)

    def _given(self, inputs: Inputs, returned: Outputs) -> Evaluation:
        storage = self.signature.storage(inputs)
        return self.evaluation(inputs, {n: storage[n].read(n, x)[0] for n, x in returned.items()})

    def too_wide(self, inputs: Inputs, returned: Outputs) -> str | None:
        evaluation = self._given(inputs, returned)
        return too_wide(evaluation, self.kept_in(evaluation))

    def why_unjudged(self, inputs: Inputs) -> str:
        why = self.too_wide(inputs, correct_outputs(self, inputs))
        return (
            why.replace(" cannot be judged: its range is", " has a range that is", 1)
            if why
            else super().why_unjudged(inputs)
        )

    @cached_property
    def _way(self) -> list[str]:
        parts = []
        for verb, is_kept in (("keeps", True), ("leaves out", False)):
            by_line: dict[str, list[str]] = {}
            for ((source, target, _), operand), kept in self.kept.items():
                if kept is is_kept and operand is None:
                    by_line.setdefault(source.partition(": ")[0], []).append(_spelt(target))
            listed = (f"{line} ({', '.join(names)})" for line, names in by_line.items())
            parts += [f"{verb} the rounding to 16 bits at {', '.join(listed)}"] if by_line else []
        held = f"{WAY}: the kernel {', and '.join(parts)}. It is judged accordingly."
        return [held] if parts else []

    def probes(self, plan: Plan) -> Iterator[Case]:
        shape = self.signature.survey.plain
        yield Case(f"ordinary values of shape {list(shape)}", self.ordinary(shape, plan.dtype))

    def settled(self, calls: Sequence[Answered], only_shown: bool = True) -> "Traced":
        """Held to the roundings under which the fewest of its outputs are wrong.

        Under `only_shown`, those that these calls do not tell stay open for later ones.
        """
        by_trace: dict[Trace, list[Evaluation]] = {}
        for case, returned in calls:
            with suppress(WrongSignature):
                evaluation = self._given(case.inputs, returned)
                by_trace.setdefault(evaluation.trace, []).append(evaluation)
        return self._held_to(by_trace.values(), only_shown)

    def _held_to(self, groups: Iterable[list[Evaluation]], only_shown: bool) -> "Traced":
        kept: dict[tuple[Step, int | None], bool] = {}
        for evaluations in groups:
            found = kept_roundings(evaluations, only_shown).items()
            kept = {(step_of(each.node), each.operand): is_kept for each, is_kept in found} | kept
        return replace(self, kept=kept)

    def judged_in_place(self, outputs: Tensors) -> "tuple[Traced, bool] | None":
        """For the example's own call: the settled contract, and whether every output is right.

        No tensor leaves its device. None if the outputs are not as traced, or memory runs out.
        """
        survey = self.signature.survey
        template, inputs = survey.example.at((), None)
        graph = trace(inputs, partial(called, survey.function, template))
        if (own := as_traced(graph, outputs)) is None or not any(map(torch.numel, own.values())):
            return None
        evaluation = Evaluation(graph, inputs, own, self.options, self.device)
        with suppress(torch.OutOfMemoryError):
            settled = self._held_to([[evaluation]], only_shown=False)
            kept = settled.kept_in(evaluation)
            if why := too_wide(evaluation, kept):
                raise AssertionError(why)
            return settled, not evaluation.mismatches(kept)
        return None

    def trace_answer(
        self, inputs: Inputs, returned: Outputs, output: str, index: Shape
    ) -> list[Line]:
        evaluation = self._given(inputs, returned)
        return chain_to(evaluation, self.kept_in(evaluation), output, index)


def _is_of_floats(node: Node) -> bool:
    return any(example_of(each).is_floating_point() for each in (node, *node.all_input_nodes))


def _values_read(graph: Trace, inputs: Inputs) -> tuple[tuple[str, int], ...]:
    return tuple((name, hash(inputs[name].tobytes())) for name in graph.read)


def _spelt(target: str) -> str:
    name = target.removeprefix("aten.").partition(".")[0]
    return "cast" if name in ("_to_copy", "copy", "copy_") else name.strip("_")
