"""Running a recipe: values to codes and scales."""

import math
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import (
    Array,
    DType,
    as_floats,
    bits_of,
    chunks,
    first_index,
    subscript,
)
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.formats.casts import decode, dither_from, encode, encode_chunk
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.arithmetic import (
    POWER_OF_TWO_RULES,
    Side,
    evaluate,
    power_of_two_scale,
)
from bitparity.reference.recipes.blocking import STATISTICS, Blocking, amax_of_rows
from bitparity.reference.recipes.hadamard import transformed
from bitparity.reference.recipes.quantized import Quantized, as_tensor_wide, select_rows
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

# Scales are found for several chunks at once, since a step on a few values costs mostly its call.
_BATCH_ELEMENTS = 1 << 20


def quantize(
    x: ArrayLike,
    recipe: str | Recipe,
    *,
    encode_scale: ArrayLike | None = None,
    decode_scale: ArrayLike | None = None,
    tensor_scale: str = "given",
    random_bits: ArrayLike | None = None,
    random_width: int | None = None,
) -> Quantized:
    """Quantise `x` as the recipe says, taking each approximate step correctly rounded.

    A recipe with a tensor-wide scale takes `encode_scale` or `decode_scale`: one number, or one
    per expert (the axes before the last two), and 1 if left out. With `tensor_scale="computed"`
    it comes from each expert's amax instead. `random_bits` is as in `encode`.
    """
    recipe = get_recipe(recipe)
    values = as_floats("x", x)
    if values.dtype == np.float64 and not recipe.exact:
        raise InputError(
            f"x has dtype float64, but {recipe.name} computes in float32, and narrowing x here "
            "would round it twice; pass x.astype(np.float32) if that is what the kernel gets."
        )
    Blocking.of(recipe, values.shape)
    _refuse_out_of_range(values, recipe)
    dither = dither_from(random_bits, random_width, recipe.rounding, values.shape)
    computed = one_of("tensor_scale", tensor_scale, ("given", "computed")) == "computed"

    offered = {"encode_scale": encode_scale, "decode_scale": decode_scale}
    given = {name: value for name, value in offered.items() if value is not None}
    for name in given:
        if name != recipe.tensor_scale:
            takes = recipe.tensor_scale or "no tensor-wide scale"
            raise InputError(f"{name} is given, but {recipe.name} takes {takes}.")
        if computed:
            raise InputError(
                f"{name} is given with tensor_scale='computed'; leave out one of them."
            )
    if recipe.tensor_scale is None:
        if computed:
            raise InputError(f"tensor_scale is 'computed', but {recipe.name} has no such scale.")
        return run_recipe(values, recipe, dither=dither)
    if computed:
        amax, scale = computed_tensor_scale(values, recipe)
        return replace(run_recipe(values, recipe, scale, dither=dither), tensor_amax=amax)
    name = recipe.tensor_scale
    scale = as_tensor_wide(name, given.get(name, 1.0), values.shape)
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise InputError(f"{name} is {scale} as float32; give a finite number above zero.")
    return run_recipe(values, recipe, scale, dither=dither)


def computed_tensor_scale(x: Array, recipe: Recipe) -> tuple[Array, Array]:
    """Each matrix's amax, and the tensor-wide scale that the recipe derives from it."""
    experts = x.shape[:-2]
    x = transformed(x, recipe)
    matrices = x.reshape(math.prod(experts), math.prod(x.shape[-2:]))
    amax = amax_of_rows(matrices, recipe.nonfinite).astype(np.float32).reshape(experts)
    variables = _known(recipe, x.dtype) | {"tensor_amax": amax}
    return amax, np.broadcast_to(evaluate(str(recipe.tensor_scale_rule), variables), experts).copy()


def out_of_range(x: Array, recipe: Recipe) -> Array:
    """Where `x` holds a value that the recipe refuses."""
    with np.errstate(invalid="ignore"):
        refused = ~np.isfinite(x) if recipe.nonfinite == "refuse" else np.zeros(x.shape, bool)
        if recipe.amax_limit is not None:
            refused |= np.abs(x) >= np.float32(recipe.amax_limit)
    return np.asarray(refused)


def _refuse_out_of_range(x: Array, recipe: Recipe) -> None:
    if recipe.nonfinite != "refuse" and recipe.amax_limit is None:
        return
    refused = out_of_range(x, recipe)
    if refused.any():
        index = first_index(refused)
        below = "" if recipe.amax_limit is None else f" of magnitude below {recipe.amax_limit:g}"
        raise InputError(
            f"{subscript('x', index)} is {x[index]}, but {recipe.name} takes only finite "
            f"values{below}; clean or rescale x, or choose another recipe."
        )


def run_recipe(
    x: Array,
    recipe: Recipe,
    tensor_scale: Array | None = None,
    *,
    dither: Array | None = None,
    scales: Array | None = None,
    side: Side = 0,
    sample: Array | None = None,
) -> Quantized:
    """`quantize` without its checks, and with what judging a kernel in stages needs.

    `scales` replaces the recipe's own, and `side` picks an end of each approximate step's range.
    The blocks' statistics are those of `sample`, if it is given.
    """
    blocking = Blocking.of(recipe, x.shape)
    x = transformed(x, recipe)
    blocks = blocking.split(x)
    per_block = None if tensor_scale is None else blocking.per_block(tensor_scale)
    fixed = _known(recipe, x.dtype, per_block, scales)
    if sample is not None:
        fixed["sample"] = blocking.split(sample).astype(_working_dtype(x, recipe), copy=False)
    if dither is not None:
        fixed["dither"] = blocking.split(dither.reshape(x.shape))

    zero_point_type = get_format(recipe.zero_point_format or "uint8")
    codes = np.empty(blocks.shape, recipe.element_type.code_dtype)
    scale_codes = np.empty((len(blocks), 1), recipe.scale_type.code_dtype)
    zero_points = np.empty((len(blocks), 1), zero_point_type.code_dtype)
    with np.errstate(all="ignore"):
        for part in chunks(len(blocks), blocking.size, _BATCH_ELEMENTS):
            variables = select_rows(fixed, part)
            variables["x"] = blocks[part].astype(_working_dtype(x, recipe), copy=False)
            scale_codes[part] = _scale_step(recipe, variables, side)
            zero_points[part] = _zero_point_step(recipe, variables)
            variables["factor"] = evaluate(recipe.factor, variables, side)
            for rows in chunks(len(variables["x"]), blocking.size):
                codes[part][rows] = _element_step(recipe, select_rows(variables, rows), side)
    stored = {recipe.tensor_scale: tensor_scale} if recipe.tensor_scale else {}
    if recipe.zero_point_rule:
        stored["zero_points"] = _as_stored(zero_points, zero_point_type).reshape(blocking.grid)
    scales = _as_stored(scale_codes, recipe.scale_type).reshape(blocking.grid)
    return Quantized(blocking.join(codes), scales, recipe, **stored)


def intermediates(
    blocks: Array, recipe: Recipe, tensor_scale: Array | None, scales: Array | None = None
) -> dict[str, Array]:
    """Every named value that the recipe computes for `blocks`, which holds a block to a row."""
    variables = _known(recipe, blocks.dtype, tensor_scale, scales)
    with np.errstate(all="ignore"):
        variables["x"] = blocks.astype(_working_dtype(blocks, recipe))
        _scale_step(recipe, variables, 0)
        _zero_point_step(recipe, variables)
        variables["factor"] = evaluate(recipe.factor, variables)
        variables["scaled"] = _scaled(recipe, variables, 0)
    return variables


def _known(
    recipe: Recipe, dtype: DType, tensor_scale: Array | None = None, scales: Array | None = None
) -> dict[str, Array]:
    """The variables that are there before the first step."""
    known = {"element_max": np.asarray(recipe.element_type.max_value, np.float32), **_limits(dtype)}
    if recipe.tensor_scale and tensor_scale is not None:
        known[recipe.tensor_scale] = tensor_scale
    if scales is not None:
        known["stored_scale"] = scales.view(recipe.scale_type.code_dtype).reshape(-1, 1)
    return known


@cache
def _limits(dtype: DType) -> dict[str, Array]:
    limits = ml_dtypes.finfo(np.float32 if dtype == np.float64 else dtype)
    return {
        "input_max": np.asarray(limits.max, np.float32),
        "input_epsilon": np.asarray(limits.eps, np.float32),
        "narrow": np.zeros((), dtype),
    }


def _working_dtype(x: Array, recipe: Recipe) -> type[np.floating]:
    # Scaling by a power of two is exact in float32 too, except where the product underflows,
    # and only rounding up or down can see that.
    needs_range = x.dtype == np.float64 or recipe.rounding in ("up", "down")
    return np.float64 if recipe.exact and needs_range else np.float32


def _encoded(values: Array, format: Format, rounding: str) -> Array:
    return encode_chunk(values, format, rounding, "saturate" if format.bits <= 8 else "nonfinite")


def _as_stored(codes: Array, format: Format) -> Array:
    return codes if format.bits <= 8 or format.dtype is None else codes.view(format.dtype)


def _scale_step(recipe: Recipe, variables: dict[str, Array], side: Side) -> Array:
    """The blocks' scale codes. Adds their statistics and scale to `variables`."""
    blocks = variables.get("sample", variables["x"])
    for name in recipe.quantizer_names & set(STATISTICS) | {"amax"}:
        variables[name] = STATISTICS[name](blocks, recipe.nonfinite)
    variables["finite"] = np.isfinite(variables["amax"])
    amax = variables["amax"] = evaluate(recipe.amax_formula, variables)
    scale_type = recipe.scale_type
    if recipe.scale_rule in POWER_OF_TWO_RULES:
        raw = power_of_two_scale(recipe.scale_rule, amax, recipe.element_type)
    else:
        raw = np.broadcast_to(evaluate(recipe.scale_rule, variables, side), amax.shape)
    if recipe.scale_min:
        raw = np.maximum(raw, np.float32(recipe.scale_min))
    if recipe.nonfinite == "poison":
        raw = np.where(variables["finite"], raw, np.float32("nan"))
    codes = variables.get("stored_scale")
    if codes is None:
        codes = _encoded(raw, scale_type, recipe.scale_rounding)
    variables["stored_scale"] = codes
    variables["raw_scale"] = raw
    variables["scale"] = decode(codes, scale_type)
    variables["scale_code"] = codes.astype(np.float32)
    return codes


def _zero_point_step(recipe: Recipe, variables: dict[str, Array]) -> Array | int:
    if recipe.zero_point_rule is None:
        return 0
    stored_as = get_format(recipe.zero_point_format)
    raw = np.broadcast_to(evaluate(recipe.zero_point_rule, variables), variables["amax"].shape)
    codes = _encoded(raw, stored_as, "nearest_even")
    variables["zero_point"] = decode(codes, stored_as)
    return codes


def _scaled(recipe: Recipe, variables: dict[str, Array], side: Side) -> Array:
    x = variables["x"]
    scaled = evaluate(recipe.element_formula, variables, side)
    if scaled.shape != x.shape:
        scaled = np.broadcast_to(scaled, x.shape)
    if scaled.dtype == np.float64:
        # A float64 input can underflow even float64; keep it on its side of zero.
        scaled = np.where((scaled == 0) & (x != 0), np.copysign(5e-324, x), scaled)
    return scaled


def _element_step(recipe: Recipe, variables: dict[str, Array], side: Side) -> Array:
    scaled, element = _scaled(recipe, variables, side), recipe.element_type
    codes = encode_chunk(scaled, element, recipe.rounding, recipe.overflow, variables.get("dither"))
    if not recipe.negative_zero and element.sign_bit and element.specials != "fnuz":
        codes[bits_of(codes) == element.sign_bit] = 0
    if recipe.nonfinite == "poison" and not variables["finite"].all():
        codes[~variables["finite"][:, 0]] = 0
    return codes


def scaled_cast(
    x: ArrayLike,
    scale: ArrayLike,
    amax: ArrayLike = 0.0,
    *,
    format: object = "e4m3fn",
    rounding: str = "nearest_even",
    overflow: str = "saturate",
) -> tuple[Array, Array, Array]:
    """Cast to FP8 as TransformerEngine does, giving the codes of `x * scale`, amax and `1 / scale`.

    All are computed in float32. The amax is that of `x` before scaling, merged into the given
    one. It ignores NaN.
    """
    values = as_floats("x", x)
    if values.dtype == np.float64:
        raise InputError(
            "x has dtype float64; pass float32, float16 or bfloat16, as a kernel gets."
        )
    multiplier = as_tensor_wide("scale", scale, ())
    with np.errstate(all="ignore"):
        values = values.astype(np.float32, copy=False)
        seen = amax_of_rows(values.reshape(1, values.size), "skip")[0, 0]
        return (
            encode(values * multiplier, format, rounding=rounding, overflow=overflow),
            np.asarray(np.maximum(as_tensor_wide("amax", amax, ()), seen)),
            np.asarray(1 / multiplier),
        )
