"""The values, blocks and scales on which quantisers and dequantisers go wrong."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import ValueClass, before_cast, blocks_of, value_classes
from bitparity.conformance.ops.cast.symptoms import code_classes, rounding_classes
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.casts import decode
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantizer import intermediates

_LOWEST_TEXT = "blocks at or below the lowest scale are mishandled"


@blocks_of.register
def _blocks(contract: BlockScaled, shape: Shape) -> Blocking:
    return Blocking.of(contract.recipe, shape)


def _steps(contract: Quantize, inputs: Inputs) -> dict[str, Array]:
    """The recipe's named values, with a row for each block."""
    x, given = inputs["x"], contract.tensor_scale_of(inputs)
    blocking = Blocking.of(contract.recipe, x.shape)
    return intermediates(
        blocking.split(x), contract.recipe, None if given is None else blocking.per_block(given)
    )


@before_cast.register
def _scaled(contract: Quantize, inputs: Inputs) -> Array:
    return Blocking.of(contract.recipe, inputs["x"].shape).join(_steps(contract, inputs)["scaled"])


@value_classes.register
def _of_quantize(contract: Quantize, inputs: Inputs) -> Iterator[ValueClass]:
    x, recipe = inputs["x"], contract.recipe
    blocking, scale_type = Blocking.of(recipe, x.shape), recipe.scale_type
    named = _steps(contract, inputs)
    yield from rounding_classes(x, blocking.join(named["scaled"]), recipe.element_type)

    def blocks(cause: str, text: str, members: Array) -> ValueClass:
        return ValueClass(cause, text, blocking.spread(members))

    amax, scale = np.abs(named["x"]).max(axis=1, keepdims=True, initial=0), named["raw_scale"]
    lowest = max(2.0**scale_type.emin, recipe.scale_min)
    by_zero = "as when a scale of zero is divided by"
    yield blocks("zero-block", f"all-zero blocks are mishandled, {by_zero}", amax == 0)
    yield blocks("nan-block", "blocks that hold a NaN are mishandled", np.isnan(amax))
    text = "blocks that hold an infinity are mishandled"
    yield blocks("infinite-block", text, np.asarray(np.isinf(named["x"]).any(axis=1)))
    yield blocks("lowest-scale", _LOWEST_TEXT, (amax > 0) & (scale <= lowest))
    high = np.isfinite(amax) & ((amax >= 2.0**126) | (scale > scale_type.max_value))
    yield blocks("highest-scale", "blocks near the top of the range are mishandled", high)
    if scale_type.kind == "float" and scale_type.bits <= 8:
        near = next(c for c in rounding_classes(amax, scale, scale_type) if c.id == "near-ties")
        yield blocks("scale-near-ties", near.text.replace("values", "scales"), near.members)
    if contract.computed:
        largest = np.abs(x.astype(np.float32)).max(axis=(-2, -1), keepdims=True, initial=0)
        text = f"an all-zero tensor is mishandled, {by_zero}"
        yield ValueClass("zero-tensor", text, np.broadcast_to(largest == 0, x.shape))
        full_range = recipe.element_type.max_value * scale_type.max_value
        tiny = (largest > 0) & (largest * lowest < full_range * 2.0**-127)
        text = "a tensor so small that the reciprocal of its scale overflows is mishandled"
        yield ValueClass("tiny-tensor", text, np.broadcast_to(tiny, x.shape))


@value_classes.register
def _of_dequantize(contract: Dequantize, inputs: Inputs) -> Iterator[ValueClass]:
    recipe = contract.recipe
    yield from code_classes(inputs["codes"], recipe.element_type)
    if not recipe.static:
        scales = decode(inputs["scales"], recipe.scale_type)
        spread = Blocking.of(recipe, inputs["codes"].shape).spread
        yield ValueClass("nan-scale", "NaN scales are decoded wrongly", spread(np.isnan(scales)))
        text = "scales with the sign bit set are decoded wrongly"
        yield ValueClass("negative-scale", text, spread(np.signbit(scales)))
        low = np.abs(scales) < 2.0 ** max(recipe.scale_type.emin, -126)
        yield ValueClass("lowest-scale", _LOWEST_TEXT, spread(low))
    values = np.abs(contract.values(inputs))
    text = "results that are subnormal in float32 are wrong"
    yield ValueClass("subnormal-value", text, (values > 0) & (values < 2.0**-126))
    yield ValueClass("overflowing-value", "results that overflow are wrong", np.isinf(values))
