"""The values on which rounding to a format goes wrong, and the codes on which decoding does."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs, limits
from bitparity.conformance.core.suspect import ValueClass, before_cast, value_classes
from bitparity.conformance.inputs.elementwise import turning_points
from bitparity.conformance.ops.cast.contracts import Cast, Decode
from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format

NAN_TEXT, INFINITY_TEXT = "NaN inputs are mishandled", "infinite inputs are mishandled"
_NEAR = 2.0**-21


@before_cast.register
def _input(contract: Cast, inputs: Inputs) -> Array:
    return inputs["x"]


@value_classes.register
def _of_cast(contract: Cast, inputs: Inputs) -> Iterator[ValueClass]:
    return rounding_classes(inputs["x"], inputs["x"], contract.format)


@value_classes.register
def _of_decode(contract: Decode, inputs: Inputs) -> Iterator[ValueClass]:
    return code_classes(inputs["codes"], contract.format)


def rounding_classes(x: Array, scaled: Array, format: Format) -> Iterator[ValueClass]:
    """`scaled` is what is rounded to `format`."""
    flat, flat_scaled = x.reshape(-1), scaled.reshape(-1)
    classes = [
        each._replace(members=np.empty(x.shape, bool))
        for each in _of_piece(flat[:0], flat_scaled[:0], format)
    ]
    # In pieces, since the steps are in float64.
    for part in chunks(x.size):
        pieces = _of_piece(flat[part], flat_scaled[part], format)
        for whole, piece in zip(classes, pieces, strict=True):
            whole.members.reshape(-1)[part] = piece.members
    return iter(classes)


def _of_piece(x: Array, scaled: Array, format: Format) -> Iterator[ValueClass]:
    wide, magnitude = x.astype(np.float64), np.abs(scaled.astype(np.float64))
    result = np.abs(decode(encode(scaled, format, overflow="saturate"), format))
    yield ValueClass("nan", NAN_TEXT, np.isnan(wide))
    yield ValueClass("infinity", INFINITY_TEXT, np.isinf(wide))
    text = "values beyond the format's largest are mishandled"
    yield ValueClass("overflow", text, magnitude > format.max_value)
    text = "negative values that round to zero, or -0 itself, get the wrong code"
    yield ValueClass("negative-zero", text, np.signbit(wide) & (result == 0))
    text = "subnormal inputs are mishandled"
    yield ValueClass("subnormal-input", text, (wide != 0) & (np.abs(wide) < limits(x.dtype)[1]))
    if format.kind != "integer":
        smallest_normal = 2.0 ** (format.emin + (format.kind == "exponent"))
        text = "values in the format's subnormal range are mishandled"
        yield ValueClass("subnormal-result", text, (wide != 0) & (magnitude < smallest_normal))
        top = 2.0**format.emax * (1 - 2.0 ** -(format.mantissa_bits + 2))
        text = "values at the format's highest exponent or beyond are mishandled"
        yield ValueClass("top-binade", f"{text}, as under a lower limit", magnitude >= top)
        carries = (np.frexp(result)[0] == 0.5) & (magnitude < result)
        text = "values that round up to the next power of two are mishandled"
        yield ValueClass("lost-carry", f"{text}, as when a carry is lost", carries)
    midpoints = turning_points(format)[1::2]
    above = np.minimum(np.searchsorted(midpoints, magnitude), len(midpoints) - 1)
    distance = np.minimum(*(np.abs(magnitude - midpoints[at]) for at in (above, above - 1)))
    yield ValueClass("ties", "exact ties are broken by no rule that bitparity knows", distance == 0)
    near = np.isfinite(magnitude) & (distance <= magnitude * _NEAR)
    text = "values within a few float32 ulps of a tie go the other way"
    yield ValueClass("near-ties", f"{text}, as under another order of operations", near)


def code_classes(codes: Array, format: Format) -> Iterator[ValueClass]:
    values = decode(codes, format)
    yield ValueClass("nan-code", "NaN codes are decoded wrongly", np.isnan(values))
    yield ValueClass("infinite-code", "infinite codes are decoded wrongly", np.isinf(values))
    text = "the code for -0 is decoded wrongly"
    yield ValueClass("negative-zero-code", text, (values == 0) & np.signbit(values))
    yield ValueClass("negative-code", "negative codes are decoded wrongly", values < 0)
    if format.kind != "integer":
        subnormal = (values != 0) & (np.abs(values) < 2.0 ** max(format.emin, -126))
        yield ValueClass("subnormal-code", "subnormal codes are decoded wrongly", subnormal)
        text = "codes with the highest exponent are decoded wrongly"
        yield ValueClass("top-exponent-code", text, ~(np.abs(values) < 2.0**format.emax))
