"""Fixed inputs for a decoder: codes, and codes under scales."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs, Plan, fixed_generator, repeated, thinned
from bitparity.conformance.inputs.blocks import arrange, block_size
from bitparity.conformance.inputs.elementwise import smallest_ordinary
from bitparity.reference.base.arrays import Array, bits_of, round_up
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.record import Recipe

LABELS = {
    "boundaries": "ordinary and largest codes",
    "tiny": "zeros and the smallest codes",
    "nonfinite": "NaN and infinite codes",
    "exhaustive": "every code",
}
_SCALES_AT_MOST = 256


def codes_for(check: str, format: Format, plan: Plan) -> Array:
    """The format's codes that belong to a check. Those of float32 are a sample."""
    if format.bits == 32:
        low = fixed_generator().integers(0, 1 << 20, 1 << 12, dtype=np.uint32)
        codes = np.arange(1 << 12, dtype=np.uint32) << 20 | low * (np.arange(1 << 12) % 8 > 0)
    else:
        codes = np.arange(format.code_range[0], format.code_range[1] + 1).astype(format.code_dtype)
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(decode(codes, format))
        finite, tiny = np.isfinite(magnitudes), magnitudes <= smallest_ordinary(format)
    chosen = {
        "boundaries": finite & ~tiny,
        "tiny": tiny,
        "nonfinite": ~finite,
        "exhaustive": finite | plan.nonfinite,
    }
    return np.asarray(codes[chosen[check]])


def _finite_codes(format: Format, plan: Plan) -> Array:
    return np.concatenate([codes_for(part, format, plan) for part in ("tiny", "boundaries")])


def pairs(check: str, recipe: Recipe, plan: Plan) -> Iterator[tuple[str, Inputs]]:
    """Each chosen element code under each chosen scale."""
    element, scale = recipe.element_type, recipe.scale_type
    if recipe.static:
        if (chosen := codes_for(check, element, plan)).size:
            yield f"elements: {LABELS[check]}", {"codes": plan.matrix_of(chosen)}
        return
    finite = _finite_codes(element, plan)
    scales = codes_for(check, scale, plan)
    if check != "exhaustive" and "peak" not in recipe.quantizer_names:
        # Only a scale that comes from a signed peak can be negative.
        scales = scales[bits_of(scales) & scale.sign_bit == 0]
    elements = codes_for(check, element, plan) if check == "exhaustive" else finite
    # A whole-tensor scale takes a call of its own.
    for part in thinned(scales, 4)[:, None] if recipe.block == "tensor" else [scales]:
        yield f"scales: {LABELS[check]}", _under_each(elements, part, recipe, plan)
    if check == "nonfinite" and (special := codes_for(check, element, plan)).size:
        ordinary = thinned(codes_for("boundaries", scale, plan), 8)
        yield f"elements: {LABELS[check]}", _under_each(special, ordinary, recipe, plan)


def _under_each(elements: Array, scales: Array, recipe: Recipe, plan: Plan) -> Inputs:
    size = block_size(recipe, plan)
    blocks = repeated(elements, (round_up(elements.size, size) // size, size))
    most = min(_SCALES_AT_MOST, max(4, 4 * plan.profile.case_elements // blocks.size))
    scales = thinned(scales, most)
    codes = arrange(np.tile(blocks, (len(scales), 1)), recipe, plan)
    grid = Blocking.of(recipe, codes.shape).grid
    inputs = {"codes": codes, "scales": repeated(np.repeat(scales, len(blocks)), grid)}
    if recipe.zero_point_format:
        offsets = _finite_codes(get_format(recipe.zero_point_format), plan)
        inputs["zero_points"] = fixed_generator().choice(offsets, grid)
    return inputs
