"""Kinds of value on which kernels go wrong. Each is a mask over the first input."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs, limits
from bitparity.conformance.inputs.elementwise import turning_points
from bitparity.conformance.ops.cast.decode import Decode
from bitparity.conformance.ops.cast.encode import Cast
from bitparity.conformance.ops.fused.cast import FusedCast
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.gemm.base import Gemm, K
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantizer import intermediates

Classes = Iterator[tuple[str, Array]]

CLASS_TEXTS = {
    "nan": "NaN inputs are mishandled",
    "infinity": "infinite inputs are mishandled",
    "overflow": "values beyond the format's largest are mishandled",
    "top-binade": (
        "values at the format's highest exponent or beyond are mishandled, as under a lower limit"
    ),
    "negative-zero": "negative values that round to zero, or -0 itself, get the wrong code",
    "subnormal-input": "subnormal inputs are mishandled",
    "subnormal-result": "values in the format's subnormal range are mishandled",
    "lost-carry": (
        "values that round up to the next power of two are mishandled, as when a carry is lost"
    ),
    "ties": "exact ties are broken by no rule that bitparity knows",
    "near-ties": (
        "values within a few float32 ulps of a tie go the other way, as under another order "
        "of operations"
    ),
    "scale-near-ties": (
        "scales within a few float32 ulps of a tie go the other way, as under another order "
        "of operations"
    ),
    "zero-tensor": "an all-zero tensor is mishandled, as when a scale of zero is divided by",
    "tiny-tensor": "a tensor so small that the reciprocal of its scale overflows is mishandled",
    "zero-block": "all-zero blocks are mishandled, as when a scale of zero is divided by",
    "nan-block": "blocks that hold a NaN are mishandled",
    "infinite-block": "blocks that hold an infinity are mishandled",
    "lowest-scale": "blocks at or below the lowest scale are mishandled",
    "highest-scale": "blocks near the top of the range are mishandled",
    "nan-code": "NaN codes are decoded wrongly",
    "infinite-code": "infinite codes are decoded wrongly",
    "negative-zero-code": "the code for -0 is decoded wrongly",
    "subnormal-code": "subnormal codes are decoded wrongly",
    "top-exponent-code": "codes with the highest exponent are decoded wrongly",
    "negative-code": "negative codes are decoded wrongly",
    "nan-scale": "NaN scales are decoded wrongly",
    "negative-scale": "scales with the sign bit set are decoded wrongly",
    "subnormal-value": "results that are subnormal in float32 are wrong",
    "overflowing-value": "results that overflow are wrong",
}
_NEAR = 2.0**-21


def value_classes(contract: Contract, inputs: Inputs) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        match contract:
            case Cast(format=format):
                return dict(_rounded(inputs["x"], inputs["x"], format))
            case FusedCast(format=format):
                return dict(
                    _rounded(inputs["x"], inputs["x"].astype(np.float32) * inputs["scale"], format)
                )
            case Forward(format=Format() as format):
                return dict(_fused(contract, inputs, format))
            case Decode(format=format):
                return dict(_coded(inputs["codes"], format))
            case Quantize():
                return dict(_quantized(contract, inputs))
            case Dequantize():
                return dict(_dequantized(contract, inputs))
            case Gemm() if len(contract.signature.outputs) == 1:
                return dict(_multiplied(contract, inputs))
    return {}


def _multiplied(contract: Gemm, inputs: Inputs) -> Classes:
    """Over the product: the outputs that such a value takes part in."""
    for cause, holds in (("nan", np.isnan), ("infinity", np.isinf)):
        rows, columns = (
            np.asarray(
                holds(inputs[name].astype(np.float32)).any(
                    contract.signature.experts + axes.index(K)
                )
            )
            for name, axes in list(contract.axes.items())[:2]
        )
        yield cause, rows[..., None] | columns[..., None, :]


def _rounded(x: Array, scaled: Array, format: Format) -> Classes:
    """`scaled` is what is rounded to `format`."""
    masks: dict[str, Array] = defaultdict(lambda: np.zeros(x.size, bool))
    flat, flat_scaled = x.reshape(-1), scaled.reshape(-1)
    # In pieces, since the steps are in float64. An empty array has its classes too.
    for part in chunks(max(x.size, 1)):
        for name, mask in _rounded_piece(flat[part], flat_scaled[part], format):
            masks[name][part] = mask
    return ((name, mask.reshape(x.shape)) for name, mask in masks.items())


def _rounded_piece(x: Array, scaled: Array, format: Format) -> Classes:
    wide, magnitude = x.astype(np.float64), np.abs(scaled.astype(np.float64))
    result = np.abs(decode(encode(scaled, format, overflow="saturate"), format))
    yield "nan", np.isnan(wide)
    yield "infinity", np.isinf(wide)
    yield "overflow", magnitude > format.max_value
    yield "negative-zero", np.signbit(wide) & (result == 0)
    yield "subnormal-input", (wide != 0) & (np.abs(wide) < limits(x.dtype)[1])
    if format.kind != "integer":
        smallest_normal = 2.0 ** (format.emin + (format.kind == "exponent"))
        yield "subnormal-result", (wide != 0) & (magnitude < smallest_normal)
        yield "top-binade", magnitude >= 2.0**format.emax * (1 - 2.0 ** -(format.mantissa_bits + 2))
        yield "lost-carry", (np.frexp(result)[0] == 0.5) & (magnitude < result)
    midpoints = turning_points(format)[1::2]
    above = np.minimum(np.searchsorted(midpoints, magnitude), len(midpoints) - 1)
    distance = np.minimum(*(np.abs(magnitude - midpoints[at]) for at in (above, above - 1)))
    yield "ties", distance == 0
    yield "near-ties", np.isfinite(magnitude) & (distance <= magnitude * _NEAR)


def _fused(contract: Forward, inputs: Inputs, format: Format) -> Classes:
    v = contract.values(inputs)["after_rounding"].value.astype(np.float32)
    yield from _rounded(v, v * inputs["scale"], format)


def _quantized(contract: Quantize, inputs: Inputs) -> Classes:
    x, recipe = inputs["x"], contract.recipe
    blocking = Blocking.of(recipe, x.shape)
    tensor_scale = contract.tensor_scale_of(inputs)
    named = intermediates(
        blocking.split(x),
        recipe,
        None if tensor_scale is None else blocking.per_block(tensor_scale),
    )
    yield from _rounded(x, blocking.join(named["scaled"]), recipe.element_type)
    blocks, scale_type = named["x"], recipe.scale_type
    amax = np.abs(blocks).max(axis=1, keepdims=True, initial=0)
    lowest = max(2.0**scale_type.emin, recipe.scale_min)
    per_block = {
        "zero-block": amax == 0,
        "nan-block": np.isnan(amax),
        "infinite-block": np.isinf(blocks).any(axis=1),
        "lowest-scale": (amax > 0) & (named["raw_scale"] <= lowest),
        "highest-scale": np.isfinite(amax)
        & ((amax >= 2.0**126) | (named["raw_scale"] > scale_type.max_value)),
    }
    if scale_type.kind == "float" and scale_type.bits <= 8:
        per_block["scale-near-ties"] = dict(_rounded(amax, named["raw_scale"], scale_type))[
            "near-ties"
        ]
    yield from ((name, blocking.spread(mask)) for name, mask in per_block.items())
    if contract.computed:
        largest = np.abs(x.astype(np.float32)).max(axis=(-2, -1), keepdims=True, initial=0)
        full_range = recipe.element_type.max_value * scale_type.max_value
        yield "zero-tensor", np.broadcast_to(largest == 0, x.shape)
        yield (
            "tiny-tensor",
            np.broadcast_to((largest > 0) & (largest * lowest < full_range * 2.0**-127), x.shape),
        )


def _coded(codes: Array, format: Format) -> Classes:
    values = decode(codes, format)
    yield "nan-code", np.isnan(values)
    yield "infinite-code", np.isinf(values)
    yield "negative-zero-code", (values == 0) & np.signbit(values)
    yield "negative-code", values < 0
    if format.kind != "integer":
        yield "subnormal-code", (values != 0) & (np.abs(values) < 2.0 ** max(format.emin, -126))
        yield "top-exponent-code", ~(np.abs(values) < 2.0**format.emax)


def _dequantized(contract: Dequantize, inputs: Inputs) -> Classes:
    recipe = contract.recipe
    yield from _coded(inputs["codes"], recipe.element_type)
    if not recipe.static:
        scales = decode(inputs["scales"], recipe.scale_type)
        spread = Blocking.of(recipe, inputs["codes"].shape).spread
        yield "nan-scale", spread(np.isnan(scales))
        yield "negative-scale", spread(np.signbit(scales))
        yield "lowest-scale", spread(np.abs(scales) < 2.0 ** max(recipe.scale_type.emin, -126))
    values = np.abs(contract.values(inputs))
    yield "subnormal-value", (values > 0) & (values < 2.0**-126)
    yield "overflowing-value", np.isinf(values)
