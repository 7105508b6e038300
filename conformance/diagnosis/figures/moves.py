"""For a fault of layout: where each element belongs, and where it went.

One call cannot tell, since many elements share a code. Over several calls on unrelated values each
element has a sequence of codes of its own, which is then looked for in the kernel's buffers. That
needs no guess at the kernel's layout.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bitparity.conformance.calling.examination import Examination, Observation
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.plan import Case, fixed_generator
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.diagnosis.diagnose import Diagnosis
from bitparity.conformance.diagnosis.evidence import observe_all
from bitparity.conformance.judging.judge import correct_outputs, expected_codes
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of, ceil_div, first_index
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.locating import locate
from bitparity.reference.layouts.packing import codes_from, unpack_with_padding
from bitparity.reports.model.figures import Moves

_CALLS = 16
_MOST_ELEMENTS = 1 << 18
_WINDOW = (8, 8)
_LEAST_FOUND = 0.5


def moves(
    examination: Examination, diagnosis: Diagnosis, observation: Observation, output: str
) -> Moves | None:
    """None unless most of the output's elements turn up, and some of them elsewhere."""
    contract, main = examination.contract, observation.case.main
    storage = contract.signature.storage(observation.case.inputs).get(output)
    if storage is None or len(storage.shape) < 2 or main.size > _MOST_ELEMENTS:
        return None
    # An element that went into the padding hides an unknown layout from the diagnosis.
    may_hide = diagnosis.cause.kind == "unexplained" and storage.layout and storage.layout.pads
    if "layout" not in diagnosis.cause.id and not may_hide:
        return None
    dtype = examination.plan_for(observation.case).dtype
    try:
        cases = [Case("spread values", contract.from_values(x)) for x in _spread(main.shape, dtype)]
    except InputError:
        # Its inputs cannot be made from one matrix, as those of a function or a cache cannot.
        return None
    answers: list[Outputs] = []
    if examination.can_call:
        answers = [each.outputs for each in observe_all(examination, cases)]
    elif theory := diagnosis.theory:
        # A theory that reproduced the recorded outputs stands in for the kernel.
        answers = [correct_outputs(theory.contract, theory.prepared(c.inputs)) for c in cases]
    if len(answers) < len(cases) or any(output not in answer for answer in answers):
        return None
    if contract.signature.storage(cases[0].inputs)[output] != storage:
        return None
    wanted = _sequences([expected_codes(contract, case.inputs)[output] for case in cases])
    stored = _sequences([_as_stored(storage, answer[output]) for answer in answers])
    return _compare(output, storage, wanted, stored)


def _spread(shape: Shape, dtype: DType) -> Iterator[Array]:
    """Values whose codes vary within a block, and whose scales vary between blocks."""
    generator = fixed_generator()
    for _ in range(_CALLS):
        values = generator.uniform(-1, 1, shape)
        scales = 2.0 ** generator.integers(-6, 7, (*shape[:-1], ceil_div(shape[-1], 32)))
        yield (values * scales.repeat(32, axis=-1)[..., : shape[-1]]).astype(dtype)


def _as_stored(storage: Storage, returned: Array) -> Array:
    """The codes of a buffer in the contract's layout, with whatever lies in its padding."""
    layout, size = storage.layout, int(np.prod(storage.buffer_shape))
    # A buffer in another layout may be shorter.
    buffer = np.zeros(size, returned.dtype)
    buffer[: returned.size] = returned.reshape(-1)[:size]
    if layout is None:
        return buffer.reshape(storage.shape)
    padded = unpack_with_padding(buffer, layout, storage.shape)
    return codes_from(padded, layout, storage.format.code_range[0] < 0)


def _sequences(calls: Sequence[Array]) -> Array:
    """A hash of each element's codes over the calls."""
    mixed = np.zeros(calls[0].shape, np.uint64)
    for codes in calls:
        mixed = (mixed ^ mixed >> 29) * np.uint64(0x9E3779B97F4A7C15) + bits_of(codes)
    return mixed


def _compare(output: str, storage: Storage, wanted: Array, stored: Array) -> Moves | None:
    sequences, places, counts = np.unique(stored, return_index=True, return_counts=True)
    nearest = np.searchsorted(sequences, wanted).clip(max=len(sequences) - 1)
    found = (sequences[nearest] == wanted) & (counts[nearest] == 1)
    stayed = stored[tuple(map(slice, wanted.shape))] == wanted
    moved = found & ~stayed
    if not moved.any() or moved.sum() < _LEAST_FOUND * (~stayed).sum():
        return None
    *leading, row, column = first_index(moved)
    top, left = row - row % _WINDOW[0], column - column % _WINDOW[1]
    window = [
        [(*leading, r, c) for c in range(left, min(left + _WINDOW[1], wanted.shape[-1]))]
        for r in range(top, min(top + _WINDOW[0], wanted.shape[-2]))
    ]

    def offset(index: Shape) -> str:
        """In bytes, with the bit if a byte holds several codes."""
        layout, itemsize = storage.layout, storage.dtype.itemsize
        if layout is None:
            return str(int(np.ravel_multi_index(index, stored.shape)) * itemsize)
        first = locate(layout, stored.shape, index, itemsize=None if layout.bits else itemsize)[0]
        return f"{first.byte}:{first.bit}" if (layout.bits or 8) < 8 else str(first.byte)

    def went_to(index: Shape) -> str:
        place = tuple(map(int, np.unravel_index(places[nearest[index]], stored.shape)))
        return offset(index) if stayed[index] else offset(place) if found[index] else ""

    return Moves(
        output=f"{output}{leading or ''}",
        shape=list(storage.shape),
        origin=(top, left),
        expected=[[offset(index) for index in line] for line in window],
        actual=[[went_to(index) for index in line] for line in window],
    )
