"""Launchers of the plain GEMM, which runs on any GPU and on the host."""

from math import prod

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type, layout_type
from bitparity.device.ops.gemm_arguments import (
    ACTIVATIONS,
    FP8_TYPES,
    operand,
    require_depth,
    scale_and_stride,
)
from bitparity.device.runtime.launching import Argument, Entry, blocks_for
from bitparity.device.runtime.tensors import dense_items, optional_like, per_expert, value_type
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

_FILE, _TILE, _DEPTH = "gemm/plain_gemm.cu", 64, 16  # its kTile and kDepth
# Whether K is the first axis of a, and of b.
_FORMS = {"TN": (False, False), "NN": (False, True), "NT": (True, True)}
_OPERANDS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "fp16", "bf16", "fp32", "int8")


def gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    form: str = "TN",
    out_dtype: torch.dtype = torch.float32,
    bias: Tensor | None = None,
    activation: str = "identity",
    math: str = "libm",
    c: Tensor | None = None,
    gradient: bool = False,
    pre_activation: Tensor | None = None,
    bias_grad: bool = False,
    bias_dtype: torch.dtype | None = None,
    d_scale: Tensor | None = None,
    tf32: bool = False,
) -> dict[str, Tensor]:
    """The outputs of `gemm/fp8` or `gemm/int8` by name. A scale is one float32, or one per row."""
    a_first, b_first = _FORMS[one_of("form", form, _FORMS)]
    a, b = operand("a", a), operand("b", b)
    types = _operand_types(a, b, tf32)
    rows, depth = a.shape[::-1] if a_first else a.shape
    columns, b_depth = b.shape[::-1] if b_first else b.shape
    require_depth(depth, b_depth, f"in the form {form}")
    if a.dtype != torch.int8 and a.element_size() == 1 and (a_scale is None or b_scale is None):
        raise InputError("a and b are FP8, and a_scale or b_scale is missing; pass both.")
    if out_dtype == torch.int32 and (a.dtype != torch.int8 or a_scale is not None):
        raise InputError("out_dtype is int32, the plain sum; pass int8 operands and no scales.")
    if (out_dtype in FP8_TYPES) != (d_scale is not None):
        raise InputError(
            f"out_dtype is {out_dtype}; pass d_scale for an FP8 output, and only then."
        )
    if out_dtype in FP8_TYPES and c is not None:
        raise InputError(
            f"out_dtype is {out_dtype}, which cannot be accumulated into; leave out c."
        )
    one_of("activation", activation, ("identity", "gelu") if gradient else ACTIVATIONS)
    if gradient and activation == "gelu" and pre_activation is None:
        raise InputError("gradient is True with GELU; pass the forward pass's pre_activation.")

    side = bias_dtype or (torch.bfloat16 if out_dtype in FP8_TYPES else out_dtype)
    sum_dtype = torch.int32 if a.dtype == torch.int8 else torch.float32
    sums = torch.empty((rows, columns), dtype=sum_dtype, device=a.device)
    scales = (
        *scale_and_stride("a_scale", a_scale, rows, a),
        *scale_and_stride("b_scale", b_scale, columns, a),
    )
    bias = optional_like("bias", bias, (columns,), side)
    c = optional_like("c", c, sums.shape, out_dtype)
    pre_activation = optional_like("pre_activation", pre_activation, sums.shape, side)
    no_blocks = None, None, 0, 1  # the scales of a and b, their depth, and b's rows to a scale
    _multiply(types, "FP32, FP32, RowMajor", a, b, sums, [depth, a_first, b_first, *no_blocks])
    if out_dtype == torch.int32:
        return {"d": sums}

    outputs = {"d": torch.empty_like(sums, dtype=out_dtype)}
    if activation == "gelu" and not gradient:
        outputs["pre_activation"] = pre_activation = torch.empty_like(sums, dtype=side)
    amax = None if d_scale is None else torch.zeros((), device=a.device)
    d_scale = None if d_scale is None else per_expert("d_scale", d_scale, a)
    chosen = "dgelu" if gradient and activation == "gelu" else activation
    rest = [*scales, bias, c, pre_activation, d_scale, amax, None]
    _finish(sums, outputs["d"], side, chosen, math, rest)
    if bias_grad and chosen == "dgelu":
        outputs["bias_grad"] = _row_sums("FP32", sums, True, side, (None, 0))
    elif bias_grad:
        outputs["bias_grad"] = _row_sums(types[0], a, a_first, side, scales[:2])
    return outputs if amax is None else outputs | {"amax": amax}


def block_scaled_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    recipe: str | Recipe,
    b_recipe: str | Recipe | None = None,
    *,
    a_decode_scale: Tensor | float = 1.0,
    b_decode_scale: Tensor | float = 1.0,
    scale_layout: str | Layout = "row_major",
    out_dtype: torch.dtype = torch.float32,
    bias: Tensor | None = None,
    activation: str = "identity",
    math: str = "libm",
    rows: Tensor | None = None,
) -> Tensor:
    """`gemm/block_scaled`. With `rows`, every argument has a first axis of experts."""
    recipes = get_recipe(recipe), get_recipe(b_recipe or recipe)
    (a_rows, block), (b_rows, b_block) = map(_block_of, recipes)
    if a_rows != 1 or block != b_block:
        raise InputError(
            f"the recipes have blocks of {a_rows} x {block} and {b_rows} x {b_block}; they must "
            "scale K alike, and a needs a scale for each row."
        )
    rank, layout = 2 if rows is None else 3, get_layout(scale_layout)
    a, b = (dense_items(name, operand(name, x, rank), 1) for name, x in (("a", a), ("b", b)))
    experts = tuple(a.shape[:-2])
    if experts != b.shape[:-2]:
        raise InputError(f"a has {len(a)} experts and b has {len(b)}; give as many of each.")
    depth, b_depth = (
        x.shape[-1] * (2 if each.element_type.bits == 4 else 1)
        for x, each in zip((a, b), recipes, strict=True)
    )
    require_depth(depth, b_depth, "once unpacked", block)
    sums = torch.empty((*a.shape[:-1], b.shape[-2]), dtype=torch.float32, device=a.device)

    def stored(name: str, scales: Tensor, format: Format, count: int) -> Tensor:
        least = prod(layout.buffer_shape((*experts, count, depth // block)))
        return dense_items(name, scales, format.bits // 8, least)

    a_scale = stored("a_scale", a_scale, recipes[0].scale_type, a.shape[-2])
    b_scale = stored("b_scale", b_scale, recipes[1].scale_type, ceil_div(b.shape[-2], b_rows))
    rest: list[Argument] = [
        *(per_expert("a_decode_scale", a_decode_scale, a, experts), 0),
        *(per_expert("b_decode_scale", b_decode_scale, a, experts), 0),
        optional_like("bias", bias, (*experts, b.shape[-2]), out_dtype),
        *(None, None, None, None),  # c, pre_activation, d_scale and amax
        optional_like("rows", rows, experts, torch.int32),
    ]
    types = [format_type(each.element_type) for each in recipes]
    scale_types = [*(format_type(each.scale_type) for each in recipes), layout_type(layout)]
    sizes: list[Argument] = [depth, False, False, a_scale, b_scale, block, b_rows]
    _multiply(types, ", ".join(scale_types), a, b, sums, sizes)
    d = torch.empty_like(sums, dtype=out_dtype)
    _finish(sums, d, out_dtype, one_of("activation", activation, ACTIVATIONS), math, rest)
    return d


def _multiply(
    types: list[str], scale_types: str, a: Tensor, b: Tensor, sums: Tensor, rest: list[Argument]
) -> None:
    *experts, rows, columns = sums.shape
    tiles = prod(experts) * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    entry = f"multiply<{', '.join(types)}, {_sum_type(sums)}, {scale_types}>"
    Entry(_FILE, entry).launch(tiles, [a, b, sums, rows, columns, *rest])


def _finish(
    sums: Tensor, d: Tensor, side: torch.dtype, activation: str, math: str, rest: list[Argument]
) -> None:
    """The epilogue. `side` is the dtype of the bias and the pre-activation."""
    d_type = FP8_TYPES.get(d.dtype) or value_type("out_dtype", d.dtype)
    entry = (
        f"finish<{_sum_type(sums)}, {d_type}, {value_type('bias_dtype', side)}, "
        f"Activation::{activation}, Math::{one_of('math', math, ('libm', 'approx'))}>"
    )
    Entry(_FILE, entry).launch(blocks_for(d.numel()), [sums, d, d.numel(), *d.shape[-2:], *rest])


def _row_sums(
    cpp_type: str, matrix: Tensor, k_first: bool, dtype: torch.dtype, scale: tuple[Argument, ...]
) -> Tensor:
    rows, depth = matrix.shape[::-1] if k_first else matrix.shape
    sums = torch.empty(rows, dtype=dtype, device=matrix.device)
    entry = f"sum_rows<{cpp_type}, {value_type('bias_dtype', dtype)}>"
    Entry(_FILE, entry).launch(blocks_for(rows), [matrix, sums, rows, depth, k_first, *scale])
    return sums


def _sum_type(sums: Tensor) -> str:
    return "int" if sums.dtype == torch.int32 else "float"


def _operand_types(a: Tensor, b: Tensor, tf32: bool) -> list[str]:
    formats = [get_format(x.dtype) for x in (a, b)]
    for name, format in zip("ab", formats, strict=True):
        one_of(f"format of {name}", format.name, _OPERANDS)
    if a.dtype != b.dtype and any(f.bits != 8 or f.kind == "integer" for f in formats):
        raise InputError(f"a is {a.dtype} and b is {b.dtype}; only FP8 formats mix.")
    return ["TF32" if tf32 and f.bits == 32 else format_type(f) for f in formats]


def _block_of(recipe: Recipe) -> tuple[int, int]:
    rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
    if isinstance(columns, str) or columns % _DEPTH or recipe.element_type.kind != "float":
        raise InputError(f"recipe is {recipe.name!r}; give one of floats, in blocks of 16 or more.")
    return rows, columns
