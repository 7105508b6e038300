"""The suspects of a traced function: the few edits under which it gives a kernel's outputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Probe, Suspect, measured_suspects
from bitparity.conformance.judging.effort import affordable
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.judging.solving import distinct_errors, solve
from bitparity.conformance.tracing.contract import Traced
from bitparity.conformance.tracing.examples.arguments import called
from bitparity.conformance.tracing.graph import Trace, trace
from bitparity.conformance.tracing.nodes import shape_of
from bitparity.conformance.tracing.suspects.additions import added_edits
from bitparity.conformance.tracing.suspects.constants import (
    OpenEdit,
    added_constants,
    changed_constants,
)
from bitparity.conformance.tracing.suspects.edits import Edit
from bitparity.conformance.tracing.suspects.faults import listed_edits
from bitparity.conformance.tracing.suspects.screening import Sample, Screen, part_of
from bitparity.conformance.tracing.suspects.steps import steps_of
from bitparity.reference.base.arrays import Array, first_index
from bitparity.reference.base.errors import InputError

_FINALISTS, _FINALISTS_OF_A_LARGE_CALL = 4, 2
# The share of the mismatches that an edit may leave in the screening, which has its own near-ties.
_SLACK = 1 / 8
# A screening makes some thousand runs. It takes a few rows of a larger call, or else none of it.
_WANTED_ELEMENTS, _MOST_ELEMENTS = 1 << 15, 1 << 18
_SAMPLES = 2
# Its time grows with the square of the steps, of which a loop in Python makes hundreds.
_MOST_NODES, _MOST_NODES_TO_ADD_TO = 150, 80
_LOOSER_OPTIONS = {
    "zeros": ("any", "only the sign of zero differs"),
    "roundings": ("any", "it drops some of the function's roundings to 16 bits"),
    "chain": (None, "a sum errs by more than the declared chain of additions can"),
    "math": ("approx", "its errors are beyond libm's, and within those of the fast functions"),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Edited(Traced):
    edits: tuple[Edit, ...]
    edited: dict[Trace, Trace] = field(default_factory=dict, repr=False)

    def graph_for(self, inputs: Inputs) -> Trace:
        own = super().graph_for(inputs)
        if own not in self.edited:
            self.edited[own] = with_edits(own, self.edits)
        return self.edited[own]


def with_edits(graph: Trace, edits: Sequence[Edit]) -> Trace:
    try:
        for edit in edits:
            graph = edit.applied_to(graph)
    except (RuntimeError, IndexError, ZeroDivisionError):
        raise InputError("the edit does not fit this shape.") from None
    return graph


def _most_telling(probes: Sequence[Probe]) -> list[Probe]:
    """First those with enough mismatches, and of those the small ones."""

    def rank(probe: Probe) -> tuple[int, int]:
        mismatches = sum(each.mismatches for each in probe.comparisons)
        return -min(mismatches, 64), max(probe.case.main.size, _WANTED_ELEMENTS // 8)

    return sorted(probes, key=rank)


@measured_suspects.register
def _suspects(contract: Traced, clues: Clues) -> Iterator[Suspect]:
    earlier = contract.edits if isinstance(contract, Edited) else ()
    probes = _most_telling(clues.probes)
    small = [each for each in probes if each.case.main.size <= _MOST_ELEMENTS]
    calls = [(each.case, each.outputs) for each in small or probes[:1]]
    own, tried = {each.name: getattr(contract, each.name) for each in fields(Traced)}, set()
    samples = (_sample(contract, each, earlier) for each in affordable(probes[:_SAMPLES]))
    for sample in filter(None, samples):
        evidence = distinct_errors(sample.verdicts.values())
        edits = [each for each in fitting_edits(sample, evidence) if each.id not in tried]
        tried |= {each.id for each in edits}
        suspects = []
        for edit in edits[: _FINALISTS if small else _FINALISTS_OF_A_LARGE_CALL]:
            # An edit may lead to an operator without a rule.
            with suppress(InputError):
                edited = Edited(**own, edits=(*earlier, edit)).settled(calls)
                suspects.append(Suspect(edit.id, edit.id.partition(":")[0], edit.text, edited))
        yield from suspects
        # What fits only one call's hard values may be a part of what another call shows whole.
        if suspects and (not small or any(map(clues.explains_all, suspects))):
            break
    for option, (value, text) in {} if tried or earlier else _LOOSER_OPTIONS.items():
        if getattr(contract.options, option) != value:
            looser = contract.with_options(**{option: value}).settled(calls)
            suspect = Suspect(
                f"{option}={value}".lower(), option, text, looser, declare={option: value}
            )
            # A wider range holds a part of any small fault.
            if clues.explains_all(suspect):
                yield suspect


def _sample(contract: Traced, probe: Probe, edits: Sequence[Edit]) -> Sample | None:
    inputs, whole = probe.case.inputs, contract.graph_for(probe.case.inputs)
    verdicts = {c.output: c for c in probe.comparisons if c.output in whole.outputs}
    if probe.case.main.size > 2 * _WANTED_ELEMENTS:
        for few in _few_rows(contract, inputs, verdicts):
            with suppress(InputError):
                return few._replace(trace=with_edits(few.trace, edits))
    return Sample(whole, inputs, verdicts) if probe.case.main.size <= _MOST_ELEMENTS else None


def _few_rows(
    contract: Traced, inputs: Inputs, verdicts: dict[str, Comparison]
) -> Iterator[Sample]:
    """Those around the first mismatch, traced anew. Which inputs have rows is found by trying."""
    wrong = max((each.wrong for each in verdicts.values() if each.mismatches), key=np.size)
    axis = next((axis for axis, length in enumerate(wrong.shape) if length > 8), None)
    if axis is None:
        return
    signature, rows = contract.signature, wrong.shape[axis]
    count = min(max(_WANTED_ELEMENTS * rows // max(a.size for a in inputs.values()), 4), rows)
    start = min(first_index(wrong)[axis], rows - count)

    def cut(least_rank: int, array: Array) -> Array:
        has_rows = array.ndim >= least_rank and array.shape[axis : axis + 1] == (rows,)
        return array.take(range(start, start + count), axis) if has_rows else array

    call = partial(called, signature.survey.function, signature.sketch_of(inputs).template)
    few = {name: part_of(each, partial(cut, 1)) for name, each in verdicts.items()}
    # A vector as long as the rows may be a weight for each column, or a position for each row.
    for least_rank in (2, 1):
        cropped = inputs | {n: cut(least_rank, inputs[n]) for n in signature.tensor_names}
        with suppress(InputError):
            graph = trace(signature.tensors_of(cropped), call)
            if all(shape_of(graph.outputs[name]) == few[name].wrong.shape for name in few):
                yield Sample(graph, cropped, few)


@np.errstate(all="ignore")
def fitting_edits(sample: Sample, evidence: int) -> list[Edit]:
    """For the first wrong output that any edit explains. `evidence` is as for `solve`."""
    graph, _, verdicts = sample
    order = list(graph.module.graph.nodes)
    wrong = [name for name, each in verdicts.items() if each.mismatches]
    for output in sorted(wrong, key=lambda name: order.index(graph.outputs[name])):
        if len((plain := Screen(sample, output)).nodes) > _MOST_NODES:
            continue
        try:
            steps, screens = steps_of(plain.nodes, graph.inputs), plain.under_each_choice()
        except (RuntimeError, IndexError):
            # An operator that only the GPU has, or a few rows whose indices point outside them.
            continue
        for screen in screens:
            changed = _solved(screen, changed_constants(steps), evidence)
            if found := _best(screen, chain(listed_edits(steps), changed)):
                return found
        # What is added at will fits more easily than a step that is there.
        for screen in screens[:2] if len(plain.nodes) <= _MOST_NODES_TO_ADD_TO else ():
            constants = _solved(screen, added_constants(steps), evidence)
            if found := _best(screen, added_edits(steps)) or _best(screen, constants):
                return found
    return []


def _solved(screen: Screen, edits: Iterable[OpenEdit], evidence: int) -> Iterator[Edit]:
    def errors(edit: OpenEdit, constant: float) -> Array:
        return screen.errors(edit.changes(constant))

    for each in affordable(edits):
        if solved := solve(partial(errors, each), each.start, evidence):
            yield each.edit(solved)


def _best(screen: Screen, edits: Iterable[Edit]) -> list[Edit]:
    left = {edit: int(np.count_nonzero(screen.errors(edit.changes))) for edit in affordable(edits)}
    most = min(2 * min(left.values(), default=0) + 2, _SLACK * screen.mismatches)
    by_line: dict[str, list[Edit]] = {}
    for edit in (edit for edit, count in left.items() if count <= most):
        by_line.setdefault(edit.text.partition(", at ")[2], []).append(edit)
    # Where edits of several lines give the same outputs, the user should hear of each line.
    return [edit for turn in zip_longest(*by_line.values()) for edit in turn if edit]
