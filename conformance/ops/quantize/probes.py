"""The fixed inputs from which the way of a family's kernel is read."""

import numpy as np

from bitparity.conformance.core.plan import Plan, fixed_generator, limits, narrow
from bitparity.conformance.inputs.blocks import arrange, block_size
from bitparity.conformance.inputs.elementwise import turning_points
from bitparity.reference.base.arrays import Array, DType, round_up
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantizer import computed_tensor_scale
from bitparity.reference.recipes.record import Recipe

# A label, the values, and the tensor-wide scale if the recipe has one.
Probe = tuple[str, Array, Array | None]

TIES = "ties that tell the ways apart"
# That is every significand of bfloat16. rcp.approx is off for about one in eight.
_SIGNIFICANDS = 128
# A block repeats this many values. It is odd, so that each of them meets every lane.
_PERIOD = 31
_FEW_ROWS = 4
_SCALES_AIMED_AT = 16


def calls_of_ties(recipe: Recipe) -> int:
    """A scale for the whole tensor takes a call for each significand."""
    return _SIGNIFICANDS if recipe.block == "tensor" or recipe.tensor_scale else 1


def probes(check: str, recipe: Recipe, plan: Plan, with_ties: bool, computed: bool) -> list[Probe]:
    """Those that belong to one check."""
    if check == "boundaries" and with_ties:
        return _ties(recipe, plan)
    if check == "tiny":
        return _placed("the floor", _ladder(recipe, plan.dtype), recipe, plan, computed)
    if check == "nonfinite":
        return _placed("the rule for NaN", _specials(plan.dtype), recipe, plan, computed)
    return []


def _ties(recipe: Recipe, plan: Plan) -> list[Probe]:
    # All in one binade, which is high enough for float16 to reach the smallest codes.
    significands = 1 + np.arange(_SIGNIFICANDS) / _SIGNIFICANDS
    finer = fixed_generator().random(_SIGNIFICANDS) / _SIGNIFICANDS
    # Some stay short, since an approximate reciprocal of those is exact.
    finer[::4] = 0
    maxima = narrow(256 * (significands + finer * (plan.dtype.name != "bfloat16")), plan.dtype)
    if recipe.tensor_scale:
        return [_under_tensor_amax(top, recipe, plan) for top in maxima]
    steps = maxima.astype(np.float64) / recipe.element_type.max_value
    blocks = _nearest_to_ties(maxima, steps, recipe)
    if recipe.block == "tensor":
        return [(TIES, _in_few_rows(block[None], recipe, plan), None) for block in blocks]
    return _placed(TIES, _twice(blocks), recipe, plan, computed=False)


def _under_tensor_amax(top: Array, recipe: Recipe, plan: Plan) -> Probe:
    """Blocks whose scales are near ties, and blocks under each of the highest scales."""
    scale_type, largest = recipe.scale_type, recipe.element_type.max_value
    unit = float(top) / recipe.full_range
    points = turning_points(scale_type)
    points = points[(points >= 2.0**scale_type.emin) & (points <= scale_type.max_value)]
    midpoints = points[1::2] * largest * unit
    nearest = np.argsort(_miss(midpoints, plan.dtype), kind="stable")[:_SCALES_AIMED_AT]
    highest = points[::-2][:_SCALES_AIMED_AT] * largest * unit
    maxima = narrow(np.concatenate([highest, midpoints[nearest]]), plan.dtype)
    scales = decode(encode(maxima.astype(np.float64) / (largest * unit), scale_type), scale_type)
    blocks = _nearest_to_ties(maxima, scales * unit, recipe)
    x = _in_few_rows(_twice(blocks), recipe, plan)
    return TIES, x, plan.per_expert(computed_tensor_scale(top.reshape(1, 1), recipe)[1], x.shape)


def _miss(wanted: Array, dtype: DType) -> Array:
    """How far the nearest value of `dtype` is, relatively. Within a float32 step all are alike."""
    return np.asarray(np.maximum(np.abs(narrow(wanted, dtype) / wanted - 1), 2.0**-23))


def _nearest_to_ties(maxima: Array, steps: Array, recipe: Recipe) -> Array:
    """Each amax, then the values that come nearest to where its codes turn."""
    element = recipe.element_type
    points = turning_points(element)
    points = (
        points[1::2] if "ties" in recipe.rounding or "even" in recipe.rounding else points[2::2]
    )
    points = fixed_generator().permutation(points[points <= element.max_value])
    wanted = np.minimum(steps[:, None] * points, maxima.astype(np.float64)[:, None])
    order = np.argsort(_miss(wanted, maxima.dtype), axis=1, kind="stable")
    chosen = np.take_along_axis(wanted, order.take(range(_PERIOD - 1), axis=1, mode="wrap"), axis=1)
    chosen[:, 1::2] *= -1
    return np.concatenate([maxima[:, None], narrow(chosen, maxima.dtype)], axis=1)


def _twice(blocks: Array) -> Array:
    """However approximate a kernel is, a block must get the same bits in another place."""
    return np.concatenate([blocks, fixed_generator().permutation(blocks)])


def _ladder(recipe: Recipe, dtype: DType) -> Array:
    """Zero, the least values, those whose scale is around the least normal, and usual floors."""
    around_normal = 2.0**-126 * recipe.element_type.max_value * np.array([2**-3, 0.7, 1.3, 21])
    maxima = [0, limits(dtype)[0], 2.0**-130, *around_normal, *np.geomspace(1e-15, 1.9e-3, 13)]
    return _under(np.array(maxima), dtype)


def _specials(dtype: DType) -> Array:
    blocks = _under(np.full(4, 1.75), dtype)
    blocks[:, 1], blocks[3] = [np.nan, np.inf, -np.inf, np.nan], np.nan
    return blocks


def _under(maxima: Array, dtype: DType) -> Array:
    shares = np.concatenate([[1, 0], (-0.7) ** np.arange(1, _PERIOD - 1)])
    return narrow(maxima[:, None] * shares, dtype)


def _filled(blocks: Array, size: int) -> Array:
    return np.tile(blocks, round_up(size, blocks.shape[1]) // blocks.shape[1])[:, :size]


def _placed(label: str, blocks: Array, recipe: Recipe, plan: Plan, computed: bool) -> list[Probe]:
    """In plain shapes. Alone, a block also shows what a `computed` scale does at its amax."""
    blocks = _filled(blocks, block_size(recipe, plan))
    parts = [] if recipe.block == "tensor" else [blocks]
    if recipe.block == "tensor" or computed:
        parts += list(blocks[:, None])
    matrices = (arrange(part, recipe, plan) for part in parts)
    return [(label, x, plan.per_expert(1.0, x.shape)) for x in matrices]


def _in_few_rows(blocks: Array, recipe: Recipe, plan: Plan) -> Array:
    *experts, _, columns = plan.plain_shape()
    needed = 0 if recipe.block == "tensor" else len(blocks) * block_size(recipe, plan) // columns
    rows = round_up(max(needed, _FEW_ROWS), plan.shape_multiple[0])
    blocking = Blocking.of(recipe, (*experts, rows, columns))
    order = np.arange(np.prod(blocking.grid)) % len(blocks)
    return blocking.join(_filled(blocks, blocking.size)[order])
