"""The one judge: what a kernel returned, against what its contract allows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Contract, Outputs
from bitparity.conformance.core.plan import Inputs, take_bands
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.judging.pieces import Joined, in_threads
from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.formats.table import Format

# From so many elements on, a call is judged in pieces, whose temporaries stay in the cache.
_HUGE, _PIECE = 1 << 23, 1 << 21


@dataclass(frozen=True, eq=False)
class Comparison:
    """The verdict on one output, as codes in logical order. `Allowed` explains the fields.

    `counted` is the number of elements compared, if that is not all of them.
    """

    output: str
    format: Format
    expected: Array
    actual: Array
    wrong: Array
    open: int = 0
    ends: tuple[Array, Array] | None = None
    counted: int | None = None
    notes: tuple[str, ...] = ()
    unjudged: Array | None = None
    by_found_model: bool = False

    @staticmethod
    def of(allowed: Allowed, codes: Array) -> "Comparison":
        wrong, actual, judged = allowed.rejects(codes), allowed.arranged(codes), allowed.judged
        return Comparison(
            allowed.label or allowed.output,
            allowed.format,
            allowed.expected,
            actual,
            wrong,
            allowed.open,
            allowed.ends,
            None
            if judged is None
            else int(np.count_nonzero(np.broadcast_to(judged, actual.shape))),
            allowed.notes,
            allowed.unjudged,
            allowed.by_found_model,
        )

    @property
    def elements(self) -> int:
        return self.wrong.size if self.counted is None else self.counted

    @cached_property
    def mismatches(self) -> int:
        return int(np.count_nonzero(self.wrong))


def judge(contract: Contract, inputs: Inputs, returned: Outputs) -> list[Comparison]:
    """Compare the arrays that a kernel returned, padding included. It may leave some out."""
    storage = contract.signature.storage(inputs)
    readings = [returned]
    if any(storage[name].reads_two_ways(array) for name, array in returned.items()):
        readings.append({name: array.copy() for name, array in returned.items()})
    verdicts = [_judge_stored(contract, inputs, storage, each) for each in readings]
    if len(verdicts) == 1:
        return verdicts[0]
    return min(verdicts, key=lambda verdict: sum(each.mismatches for each in verdict))


def compare(
    contract: Contract, inputs: Inputs, actual: Outputs, repeats: Array | int = 1
) -> list[Comparison]:
    """As `judge`, for logical codes."""
    observed = Observed(actual)
    observed.repeats = repeats
    stages = contract.allowed(inputs, observed) if actual else ()
    return [Comparison.of(each, actual[each.output]) for each in stages if each.output in actual]


def expected_codes(contract: Contract, inputs: Inputs) -> dict[str, Array]:
    """The logical codes of a kernel that makes no error."""
    stages = contract.allowed(inputs, Observed())
    codes = {each.output: each.expected for each in stages if not each.label}
    return {name: codes[name] for name in contract.signature.output_names}


def correct_outputs(contract: Contract, inputs: Inputs) -> dict[str, Array]:
    """What such a kernel returns."""
    storage = contract.signature.storage(inputs)
    return {
        name: storage[name].write(codes.reshape(storage[name].shape))
        for name, codes in expected_codes(contract, inputs).items()
    }


def _judge_stored(
    contract: Contract, inputs: Inputs, storage: dict[str, Storage], returned: Outputs
) -> list[Comparison]:
    read = {name: storage[name].read(name, array) for name, array in returned.items()}
    actual = {name: codes for name, (codes, _) in read.items()}
    paddings = [Comparison.of(*padding) for _, found in read.values() for padding in found]
    return (
        _compare_distinct(contract, inputs, actual)
        or _compare_in_pieces(contract, inputs, actual)
        or compare(contract, inputs, actual)
    ) + paddings


def _is_for_pieces(contract: Contract, inputs: Inputs) -> bool:
    signature = contract.signature
    return contract.is_separable and signature.elements_in(signature.shape_of(inputs)) >= _HUGE


def _axes_along_rows(actual: Outputs, in_fewer_rows: dict[str, Storage]) -> dict[str, int]:
    return {
        name: axis
        for name, codes in actual.items()
        for axis, sizes in enumerate(zip(codes.shape, in_fewer_rows[name].shape, strict=True))
        if sizes[0] != sizes[1]
    }


def _compare_in_pieces(contract: Contract, inputs: Inputs, actual: Outputs) -> list[Comparison]:
    """Right outputs take no memory but their own. Empty if the call cannot be cut up."""
    if not _is_for_pieces(contract, inputs):
        return []
    signature, band = contract.signature, contract.reach.band
    shape = signature.shape_of(inputs)
    dim = contract.reach.dim % len(shape)
    band_elements = signature.elements_in(shape) // shape[dim] * band
    step = max(_PIECE // band_elements, 1) * band
    one_piece = signature.storage(signature.cropped(inputs, dim, slice(step)))
    axes = _axes_along_rows(actual, one_piece)
    if len(axes) < len(actual):
        return []

    def place(name: str, rows: slice) -> tuple[slice, ...]:
        length = one_piece[name].shape[axes[name]]
        first = rows.start // step * length
        return (*[slice(None)] * axes[name], slice(first, first + length))

    def judged(rows: slice) -> list[Comparison]:
        piece = {name: codes[place(name, rows)] for name, codes in actual.items()}
        return compare(contract, signature.cropped(inputs, dim, rows), piece)

    joined = {name: Joined(codes) for name, codes in actual.items()}
    latest: dict[str, Comparison] = {}
    left_open = dict.fromkeys(actual, 0)
    parts = list(chunks(shape[dim], elements=step))
    for rows, comparisons in zip(parts, in_threads(judged, parts), strict=True):
        for each in comparisons:
            joined[each.output].put(place(each.output, rows), each.expected, each.ends, each.wrong)
            left_open[each.output] += each.open
            latest[each.output] = each
    return [
        replace(each, **vars(joined[name]), open=left_open[name]) for name, each in latest.items()
    ]


def _compare_distinct(contract: Contract, inputs: Inputs, actual: Outputs) -> list[Comparison]:
    """Bands of rows with the same inputs and outputs are judged once. Empty if few are alike."""
    signature = contract.signature
    shape = signature.shape_of(inputs)
    reach = contract.reach
    if reach.in_order or not -len(shape) <= reach.dim < len(shape):
        return []
    if signature.elements_in(shape) < reach.pooled_from:
        return []
    rows = reach.dim % len(shape)
    bands, ragged = divmod(shape[rows], reach.band)
    if ragged or bands < 2:
        return []
    along = signature.along(rows)
    with_bands = partial(signature.in_bands, inputs, rows, bands)
    one_band = signature.storage(with_bands(np.zeros(1, np.intp)))
    axes = _axes_along_rows(actual, one_band)
    arrays = [
        *((inputs[name], at) for name, (at, _) in along.items()),
        *((actual[name], at) for name, at in axes.items()),
    ]
    if _is_for_pieces(contract, inputs):
        # The search holds each distinct band, so it is first tried on a few.
        few = np.arange(max(bands * _PIECE // signature.elements_in(shape), 2))
        sample = ((take_bands(array, at, bands, few), at) for array, at in arrays)
        if 2 * len(Distinct.among(len(few), *sample).firsts) > len(few):
            return []
    distinct = Distinct.among(bands, *arrays)
    if 2 * len(distinct.firsts) > bands:
        return []
    kept = {name: take_bands(actual[name], at, bands, distinct.firsts) for name, at in axes.items()}
    repeats = distinct.counts.repeat(reach.band)[:, None]
    return [
        _for_every_band(each, axes[each.output], distinct) if each.output in axes else each
        for each in compare(contract, with_bands(distinct.firsts), {**actual, **kept}, repeats)
    ]


def _for_every_band(comparison: Comparison, axis: int, distinct: Distinct) -> Comparison:
    """The count of open elements is scaled, since only their number is known."""
    spread: dict[int, Array] = {}
    actual, ends = comparison.actual, comparison.ends or ()
    for array in (actual, comparison.expected, comparison.wrong, comparison.unjudged, *ends):
        if array is None or id(array) in spread:
            continue
        if spread and array.dtype == actual.dtype and np.array_equal(array, actual):
            spread[id(array)] = spread[id(actual)]
        else:
            spread[id(array)] = take_bands(array, axis, len(distinct.firsts), distinct.index)
    return replace(
        comparison,
        expected=spread[id(comparison.expected)],
        actual=spread[id(comparison.actual)],
        wrong=spread[id(comparison.wrong)],
        unjudged=None if comparison.unjudged is None else spread[id(comparison.unjudged)],
        ends=(spread[id(ends[0])], spread[id(ends[1])]) if ends else None,
        open=math.ceil(comparison.open * len(distinct.index) / len(distinct.firsts)),
    )
