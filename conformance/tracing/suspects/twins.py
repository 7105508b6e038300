"""The edits of a torch function for a catalogue's contract, made on its arithmetic in torch.

That twin runs in plain float32 and knows none of the contract's edge rules. So it speaks only for
the elements at which it agrees with the contract, and it never judges a kernel.
"""

import ast
import linecache
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Part, Probe, Suspect, torch_lines, torch_parts
from bitparity.conformance.judging.effort import affordable
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.judging.solving import distinct_errors, numbers_of
from bitparity.conformance.tracing.graph import Trace, trace
from bitparity.conformance.tracing.nodes import name_of
from bitparity.conformance.tracing.suspects.edits import Edit
from bitparity.conformance.tracing.suspects.screening import Sample, Screen, part_of
from bitparity.conformance.tracing.suspects.search import fitting_edits
from bitparity.conformance.tracing.suspects.steps import READ_AT
from bitparity.reference.base.arrays import Array, round_up
from bitparity.reference.base.errors import InputError

_FINALISTS, _SAMPLES = 6, 2
_ROWS_SCREENED, _ENOUGH_MISMATCHES = 32, 64
_MOST_SCREENED_ELEMENTS, _MOST_ELEMENTS, _MOST_WORK = 1 << 20, 1 << 22, 1 << 28
_FLOAT32_NOISE, _NEAR = 2.0**-20, 2.0**-7
# Near-ties fall either way: among an edit's own effects, and among all elements.
_NEAR_TIES_IN_EFFECTS, _NEAR_TIES_IN_ALL = 1 / 16, 1 / 1024
_LEAST_AGREEMENT, _EDGES_IN_EFFECTS = 1 / 2, 1 / 16
# Operators whose arguments hold the sizes of the call that was traced.
_SIZED = ("view", "_unsafe_view", "expand", "split_with_sizes", "arange", "full")


class Twin:
    """A variable of its lines stands for the comparison of that name."""

    def __init__(self, contract: Contract) -> None:
        lines = torch_lines(contract)
        file, source = f"<{hash(tuple(lines))}>", "\n".join(lines)
        linecache.cache[file] = len(source), None, lines, file
        names = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Name))
        made = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        labels = (*contract.signature.output_names, *contract.signature.views)
        self.variables = {n: n.replace(" ", "_") for n in labels if n.replace(" ", "_") in made}
        self.contract, self.code = contract, compile(source, file, "exec")
        self.traces: dict[object, Trace] = {}

    def _run(self, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        exec(self.code, variables := {"torch": torch, **inputs})
        return {label: variables[name] for label, name in self.variables.items()}

    def _graph_for(self, values: Inputs) -> Trace:
        """Tracing costs far more than running, so a graph serves every shape if it can."""
        general = tuple((each.ndim, each.dtype) for each in values.values())
        own = tuple((each.shape, each.dtype) for each in values.values())
        if not (graph := self.traces.get(general) or self.traces.get(own)):
            graph = trace({name: tensor_from(x) for name, x in values.items()}, self._run)
            nodes = graph.module.graph.nodes
            is_sized = any(name_of(n) in _SIZED and n.args[1:] != ([-1],) for n in nodes)
            self.traces[own if is_sized else general] = graph
        return graph

    def parts(self, inputs: Inputs) -> Iterator[Part]:
        """None of a call that is too large."""
        signature = self.contract.signature
        shape = signature.shape_of(inputs)
        if all(shape) and signature.work_in(shape) <= _MOST_WORK:
            parts = torch_parts(self.contract, inputs)
            yield from (each for each in parts if 0 < _size(each) <= _MOST_ELEMENTS)

    def corner(self, inputs: Inputs) -> Iterator[Part]:
        """The first few rows, and of a product's columns too, if no output needs the others."""
        signature, reach = self.contract.signature, self.contract.reach
        shape, dims = signature.shape_of(inputs), list(signature.dims)
        own = signature.outputs[0].dims
        if signature.any_rank or reach.all_rows or reach.in_order or own[:1] != dims[:1]:
            return
        window = []
        for dim, step in enumerate(signature.steps(shape)[: len(own) if own == dims[:-1] else 1]):
            window.append(slice(round_up(_ROWS_SCREENED, step)))
            inputs = signature.cropped(inputs, dim, window[-1])
        whole = (each for each in self.parts(inputs) if not each.where)
        yield from (Part(tuple(window), each.values) for each in whole)

    def verdicts(self, part: Part, probe: Probe) -> dict[str, Comparison]:
        own = (each for each in probe.comparisons if each.output in self.variables)
        placed = (each for each in own if each.wrong.ndim >= len(part.where))
        return {each.output: part_of(each, lambda x: x[part.where]) for each in placed}

    def sample(self, part: Part, probe: Probe) -> Sample:
        return Sample(self._graph_for(part.values), part.values, self.verdicts(part, probe))

    def samples(self, probes: Sequence[Probe]) -> Iterator[Sample]:
        """First those with enough mismatches, and of those the small ones with no axis of one."""
        ranked = []
        for probe in probes:
            for part in (*self.corner(probe.case.inputs), *self.parts(probe.case.inputs)):
                verdicts = self.verdicts(part, probe)
                wrong = [each for each in verdicts.values() if each.mismatches]
                if wrong and _size(part) <= _MOST_SCREENED_ELEMENTS:
                    count = min(sum(each.mismatches for each in wrong), _ENOUGH_MISMATCHES)
                    is_thin = min(wrong[0].wrong.shape, default=0) < 3
                    rank = -count, not probe.case.is_ordinary, is_thin, max(_size(part), 1 << 12)
                    ranked.append((rank, probe, part))
        ranked.sort(key=lambda each: each[0])
        seen = set()
        for _, probe, part in ranked:
            if id(probe) not in seen:
                seen.add(id(probe))
                yield self.sample(part, probe)

    @np.errstate(all="ignore")
    def judged(self, edit: Edit, probe: Probe) -> list[Comparison]:
        wrong = {each.output: np.array(each.wrong) for each in probe.comparisons}
        # Indices that are wrong may point outside their table.
        with suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError):
            for part in self.parts(probe.case.inputs):
                _, _, verdicts = sample = self.sample(part, probe)
                for name, each in verdicts.items():
                    left = _left_by(edit, sample, name)
                    if left.any() and any(v.mismatches for v in verdicts.values() if v is not each):
                        # Not every contract goes on from the kernel's own earlier outputs.
                        alone = _left_by(edit, sample._replace(verdicts={name: each}), name)
                        left = min(left, alone, key=np.count_nonzero)
                    wrong[name][part.where] = left
        return [replace(each, wrong=wrong[each.output]) for each in probe.comparisons]


def _size(part: Part) -> int:
    return max(each.size for each in part.values.values())


def _typical(values: Array) -> float:
    sizes = np.abs(values[np.isfinite(values)])
    return float(sizes.mean()) if sizes.size else 0.0


def _radius(each: Comparison, plain: Array, result: Array) -> Array:
    """How far from `result` a kernel may be: as far as the contract lets it be from `plain`."""
    low, high = (numbers_of(each.format, end) for end in each.ends or (each.expected,) * 2)
    growth = max(1, _typical(result) / (_typical(plain) or math.inf))
    width = np.abs(high - low) * growth if each.format.kind == "float" else 0
    return np.asarray(np.nan_to_num(width + _FLOAT32_NOISE * np.abs(result), posinf=0))


def _fits(values: Array, result: Array, radius: Array) -> Array:
    is_close = (values == result) | (np.abs(values - result) <= radius)
    return np.asarray(is_close | np.isnan(values) & np.isnan(result))


def _left_by(edit: Edit, sample: Sample, output: str) -> Array:
    """The mismatches that the edit does not explain, and the matches that it contradicts."""
    screen, each = Screen(sample, output).rounding_as_written(), sample.verdicts[output]
    plain, edited = screen.result({}), screen.result(edit.changes)
    actual, expected = (numbers_of(each.format, x) for x in (each.actual, each.expected))
    radius, plain_radius = _radius(each, plain, edited), _radius(each, plain, plain)
    speaks = _fits(expected, plain, plain_radius)
    if speaks.size > 1 and speaks.mean() < _LEAST_AGREEMENT:
        return each.wrong
    # An edit explains a mismatch only if it is what moves the element there.
    is_moved = ~_fits(edited, plain, np.zeros(())) | (np.signbit(edited) != np.signbit(plain))
    fits = _fits(actual, edited, radius)
    explained = each.wrong & fits & is_moved
    contradicted = ~each.wrong & speaks & ~fits & is_moved & _fits(actual, plain, plain_radius)
    if np.count_nonzero(contradicted) <= _EDGES_IN_EFFECTS * np.count_nonzero(explained):
        # The edit may carry a value to where the kernel has an edge rule.
        contradicted = np.zeros_like(contradicted)
    left = each.wrong & ~explained | contradicted
    step = 1.0 if each.format.kind == "integer" else 2.0**-each.format.mantissa_bits * abs(edited)
    is_near = _fits(actual, edited, radius + step + _NEAR * _typical(edited))
    ties = _NEAR_TIES_IN_EFFECTS * np.count_nonzero(explained)
    if np.count_nonzero(left & is_near) <= ties:
        return np.asarray(left & ~is_near)
    if np.count_nonzero(contradicted & is_near) <= _NEAR_TIES_IN_ALL * left.size:
        return np.asarray(left & ~(contradicted & is_near))
    return np.asarray(left)


def twin_suspects(contract: Contract, probes: Sequence[Probe]) -> Iterator[list[Suspect]]:
    """For one sample of the probes after another, the edits that fit it."""
    twin, tried = Twin(contract), set()
    evidence = distinct_errors(each for probe in probes for each in probe.comparisons)
    with suppress(InputError):
        for _, sample in affordable(zip(range(_SAMPLES), twin.samples(probes), strict=False)):
            edits = [each for each in fitting_edits(sample, evidence) if each.id not in tried]
            tried |= {each.id for each in edits[:_FINALISTS]}
            yield [
                Suspect(edit.id, "step", _text(edit), contract, judge=partial(twin.judged, edit))
                for edit in edits[:_FINALISTS]
            ]


def _text(edit: Edit) -> str:
    """The lines are in no file that the user could open."""
    return re.sub(r", at \S+:\d+ ", ", in ", edit.text.partition(READ_AT)[0])
