"""The edits of a torch function for a catalogue's contract, made on its arithmetic in torch.

That twin is plain, and knows none of the contract's edge rules. So it speaks only for the elements
at which it agrees with the contract, and it never judges a kernel.
"""

import ast
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Contract, Reach, Section
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Probe, Suspect
from bitparity.conformance.judging.solving import numbers_of
from bitparity.conformance.tracing.evaluation import Evaluation
from bitparity.conformance.tracing.graph import Trace, trace
from bitparity.conformance.tracing.nodes import shape_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.suspects.edits import Edit
from bitparity.conformance.tracing.suspects.search import (
    FINALISTS,
    fitting_edits,
    most_telling,
    with_edits,
)
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format

_MOST_ELEMENTS = 1 << 17


@dataclass(frozen=True, kw_only=True, eq=False)
class Twin(Contract):
    """`own`, but with the edits. `traces` is shared by all the twins of one contract."""

    own: Contract
    function: Callable[[dict[str, Any]], dict[str, torch.Tensor]]
    edits: tuple[Edit, ...] = ()
    traces: dict[object, Trace] = field(default_factory=dict, repr=False)

    @property
    def signature(self) -> Signature:
        return self.own.signature

    @property
    def reach(self) -> Reach:
        # An edit may read a neighbouring row.
        return replace(self.own.reach, in_order=True)

    def explain(self) -> list[Section]:
        return self.own.explain()

    def values_in(self, inputs: Inputs) -> Inputs:
        coded = (
            p for p in self.signature.logical if p.format and inputs[p.name].dtype.kind in "iu"
        )
        decoded = {p.name: numbers_of(p.format, inputs[p.name]) for p in coded if p.format}
        return inputs | {name: values.astype(np.float32) for name, values in decoded.items()}

    def graph_for(self, values: Inputs, edits: tuple[Edit, ...]) -> Trace:
        key = edits, *((each.shape, each.dtype) for each in values.values())
        if key not in self.traces:
            tensors = {name: tensor_from(each) for name, each in values.items()}
            plain = self.graph_for(values, ()) if edits else trace(tensors, self.function)
            self.traces[key] = with_edits(plain, edits)
        return self.traces[key]

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        stages, values = list(self.own.allowed(inputs, observed)), self.values_in(inputs)
        graphs = [self.graph_for(values, edits) for edits in ((), self.edits)]
        shown = {
            each.output: numbers_of(each.format, observed[each.output]).reshape(shape_of(node))
            for each in stages
            if (node := graphs[0].outputs.get(each.output)) and each.output in observed
        }
        options = TracedOptions.read(self.name, {"math": getattr(self.options, "math", "libm")})
        runs = [Evaluation(graph, values, shown, options) for graph in graphs]
        ranges = [run.outputs(dict.fromkeys(run.optional_roundings, True)) for run in runs]
        for each in stages:
            if each.label or each.output not in graphs[0].outputs:
                yield each
                continue
            shaped = (
                x[each.output].map(partial(np.reshape, shape=each.expected.shape)) for x in ranges
            )
            plain, edited = (Allowed.within(each.output, each.format, x) for x in shaped)
            is_beyond = plain.rejects(each.expected)
            for rule in each.rules:
                is_beyond = is_beyond | rule.where
            yield edited.instead(is_beyond, partial(_either_allows, each, edited))


def _either_allows(one: Allowed, other: Allowed, format: Format, codes: Array) -> Array:
    return np.asarray(~(one.rejects(codes) & other.rejects(codes)))


def twin_suspects(
    contract: Contract, lines: Sequence[str], probes: Sequence[Probe]
) -> Iterator[Suspect]:
    """`lines` compute outputs from the logical inputs, each under its own name."""
    function = _compiled(lines, contract.signature.output_names)
    twin = Twin(name=contract.name, options=contract.options, own=contract, function=function)
    for probe in most_telling([p for p in probes if p.case.main.size <= _MOST_ELEMENTS])[:2]:
        with suppress(InputError):
            graph = twin.graph_for(values := twin.values_in(probe.case.inputs), ())
            verdicts = {c.output: c for c in probe.comparisons if c.output in graph.outputs}
            edits = fitting_edits((graph, values, verdicts))[:FINALISTS]
            for edit in edits:
                # The twin's lines are in no file that the user could open.
                text = re.sub(r", at \S+:\d+ ", ", in ", edit.text)
                yield Suspect(edit.id, "step", text, replace(twin, edits=(edit,)))
            if edits:
                return


def _compiled(
    lines: Sequence[str], outputs: Sequence[str]
) -> Callable[[dict[str, Any]], dict[str, torch.Tensor]]:
    file, source = f"<{hash(tuple(lines))}>", "\n".join(lines)
    linecache.cache[file] = len(source), None, list(lines), file
    code = compile(source, file, "exec")
    names = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Name))
    made = {each.id for each in names if isinstance(each.ctx, ast.Store)}

    def function(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        exec(code, variables := {"torch": torch, **inputs})
        return {output: variables[output] for output in outputs if output in made}

    return function
