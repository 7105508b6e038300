"""Which range of a product's K is missing or counted twice, in a patch of its outputs.

The reference gives each stretch of K's share of the patch. The errors must then be a sum of whole
multiples of those shares.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from bitparity.conformance.diagnosis.evidence import Finding
from bitparity.conformance.diagnosis.excerpts import cropped, has_depth
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.judging.judge import expected_codes
from bitparity.conformance.judging.solving import numbers_of
from bitparity.reference.base.arrays import Array, ceil_div, first_index, round_up

_SIDE, _SHORTEST, _MOST_STRETCHES = 16, 8, 48
_OUTPUTS_FOR_EACH_STRETCH = 4
# The share of the errors that may remain, for the outputs' own rounding.
_NOISE = 1 / 16
_CALLS = 3
_COUNTS = {-1: "is missing", 1: "is counted twice", -2: "is subtracted"}


def miscounted_depth(failing: Sequence[Leftover]) -> Finding | None:
    """From the calls with the least K, in which a stretch is shortest. One must confirm another."""
    signature = failing[0].contract.signature
    if not has_depth(failing[0].contract) or signature.experts:
        return None
    output = signature.outputs[0].name
    calls = [call for call in failing if call.is_ordinary] or failing[: len(failing) == 1]
    calls = [call for call in calls if np.sum(call.wrong.get(output, 0)) >= _SIDE**2 // 2]
    by_depth = sorted(calls, key=lambda call: signature.shape_of(call.inputs)[-1])
    found = []
    for call in by_depth[:_CALLS]:
        if not (text := _in_one_patch(call, output)):
            break
        found.append(text)
    if not found or len(found) < min(len(calls), 2):
        return None
    return Finding("k-range", f"it miscounts a part of K: {found[0]}", is_whole=True)


def _in_one_patch(call: Leftover, output: str) -> str | None:
    contract, each = call.contract, call.comparisons[output]
    signature = contract.signature
    shape = signature.shape_of(call.inputs)
    sides = [round_up(_SIDE, step) for step in signature.steps(shape)[:2]]
    corner = first_index(call.wrong[output])
    window = tuple(
        slice(at - at % n, min(at - at % n + n, size))
        for at, n, size in zip(corner, sides, shape, strict=False)
    )
    inputs, wrong = cropped(contract, call.inputs, window), call.wrong[output][window]
    most = min(int(wrong.sum()) // _OUTPUTS_FOR_EACH_STRETCH, _MOST_STRETCHES)
    if most < 2:
        return None
    length = max(_SHORTEST, 1 << (ceil_div(shape[-1], most) - 1).bit_length())
    name = signature.logical[0].name
    axis = signature.along(len(shape) - 1)[name][0]

    def result_of(stretch: slice) -> Array:
        operand = np.zeros_like(inputs[name])
        np.moveaxis(operand, axis, 0)[stretch] = np.moveaxis(inputs[name], axis, 0)[stretch]
        return numbers_of(each.format, expected_codes(contract, inputs | {name: operand})[output])[
            wrong
        ]

    starts, rest = range(0, shape[-1], length), result_of(slice(0))
    shares = np.stack([result_of(slice(at, at + length)) - rest for at in starts], axis=1)
    errors = np.subtract(
        *(numbers_of(each.format, c[window][wrong]) for c in (each.actual, each.expected))
    )
    if not (np.isfinite(shares).all() and np.isfinite(errors).all()):
        return None
    extra = np.rint(np.linalg.lstsq(shares, errors, rcond=None)[0]).astype(int)
    # The same count wherever K adds anything is a gain, or no output at all.
    is_even = len(set(extra[shares.any(axis=0)])) < 2
    if is_even or np.linalg.norm(errors - shares @ extra) > _NOISE * np.linalg.norm(errors):
        return None
    parts = []
    for count, run in groupby(starts, lambda at: int(extra[at // length])):
        ats = list(run)
        how = _COUNTS.get(count, f"is counted {count + 1} times")
        parts += [f"k from {ats[0]} to {min(ats[-1] + length, shape[-1]) - 1} {how}"] * (count != 0)
    rows, columns = (f"{part.start} to {part.stop - 1}" for part in window)
    where = f"at M, N, K = {', '.join(map(str, shape))}, in rows {rows} and columns {columns}"
    return f"{where}, {' and '.join(parts[:4])}{', and more' * (len(parts) > 4)}"
