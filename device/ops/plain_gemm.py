"""Launchers of the plain GEMM, which runs on any GPU and on the host."""

from dataclasses import dataclass
from math import prod
from typing import cast

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type, layout_type
from bitparity.device.ops.gemm_arguments import (
    ACTIVATIONS,
    FP8_TYPES,
    division,
    operand,
    require_depth,
    require_experts,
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
_SUM_TYPES = {torch.int32: "int", torch.float32: "float"}


@dataclass(frozen=True, eq=False)
class BlockFormat:
    """An operand's elements, and any scale for each block of `rows` and `columns`."""

    element: Format
    scale: Format | None = None
    rows: int = 1
    columns: int = 0

    @staticmethod
    def of(given: "str | Recipe | BlockFormat") -> "BlockFormat":
        if isinstance(given, BlockFormat):
            return given
        recipe = get_recipe(given)
        rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
        if isinstance(columns, str) or not recipe.element_type.signed:
            raise InputError(f"recipe is {recipe.name!r}; give one of signed codes in blocks.")
        return BlockFormat(recipe.element_type, recipe.scale_type, rows, columns)


@dataclass(frozen=True, eq=False)
class _Product:
    """Checked operands and their sizes. `counts` or `ends` divide a's rows among the experts."""

    a: Tensor
    b: Tensor
    k_first: tuple[bool, bool]
    experts: tuple[int, ...]
    counts: Tensor | None
    ends: Tensor | None

    @staticmethod
    def of(
        a: Tensor, b: Tensor, form: str, rows: Tensor | None, offsets: Tensor | None
    ) -> "_Product":
        k_first = _FORMS[one_of("form", form, _FORMS)]
        experts, counts, ends = division(rows, offsets)
        a = operand("a", a, 2 if rows is None else 3)
        b = operand("b", b, a.ndim if k_first[0] else 2 + len(experts))
        require_experts("a", a, experts)
        require_experts("b", b, experts)
        return _Product(a, b, k_first, experts, counts, ends)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output."""
        rows, columns = (
            x.shape[-1 if first else -2]
            for x, first in zip((self.a, self.b), self.k_first, strict=True)
        )
        is_one_matrix = self.ends is not None and not self.k_first[0]
        return *(() if is_one_matrix else self.experts), rows, columns

    def side(self, name: str, values: Tensor | float | None, dtype: torch.dtype) -> list[Argument]:
        """A scale or zero point of a or b, and its stride: 1 by row, and 0 by expert."""
        if values is None:
            return [None, 0]
        values = torch.as_tensor(values, dtype=dtype, device=self.a.device)
        experts = prod(self.experts)
        rows = prod(self.shape[:-1]) if name.startswith("a") else experts * self.shape[-1]
        # Contiguous experts may be as many as their rows, and then the rank tells.
        if values.numel() == rows and (values.ndim > 1 or rows != experts):
            return [values.contiguous(), 1]
        if values.numel() not in (1, experts):
            raise InputError(
                f"{name} has {values.numel()} elements; give 1, one for each expert, or one for "
                f"each of {rows} rows."
            )
        return [values.reshape(-1).expand(experts).contiguous(), 0]

    def sums(self, types: str, dtype: torch.dtype, depth: int, rest: list[Argument]) -> Tensor:
        """`types` are the kernel's template arguments. Rows that no expert has are zero."""
        sums = torch.zeros(self.shape, dtype=dtype, device=self.a.device)
        *_, rows, columns = self.shape
        tiles = prod(self.experts) * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
        sizes = rows, columns, depth, *self.k_first, self.counts, self.ends
        Entry(_FILE, f"multiply<{types}>").launch(tiles, [self.a, self.b, sums, *sizes, *rest])
        return sums

    def finish(
        self,
        sums: Tensor,
        d: Tensor,
        side: torch.dtype,
        activation: str,
        math: str,
        rest: list[Argument],
    ) -> None:
        """The epilogue. `side` is the dtype of the bias and the pre-activation."""
        d_type = FP8_TYPES.get(d.dtype) or value_type("out_dtype", d.dtype)
        entry = (
            f"finish<{_SUM_TYPES[sums.dtype]}, {d_type}, {value_type('bias_dtype', side)}, "
            f"Activation::{activation}, Math::{one_of('math', math, ('libm', 'approx'))}>"
        )
        division = (None, None) if self.k_first[0] else (self.counts, self.ends)
        sizes = d.numel(), *d.shape[-2:], prod(self.experts), *division
        Entry(_FILE, entry).launch(blocks_for(d.numel()), [sums, d, *sizes, *rest])


def gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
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
    rows: Tensor | None = None,
    offsets: Tensor | None = None,
) -> dict[str, Tensor]:
    """The outputs of `gemm/fp8` or `gemm/int8` by name. A scale is one float32, or one per row.

    `rows` or `offsets` make it a product for each expert.
    """
    product = _Product.of(a, b, form, rows, offsets)
    a, b, (a_first, b_first) = product.a, product.b, product.k_first
    types = _operand_types(a, b, tf32)
    depth, b_depth = a.shape[-2 if a_first else -1], b.shape[-2 if b_first else -1]
    if depth != b_depth or not (a_first and product.experts):
        require_depth(depth, b_depth, f"in the form {form}")
    if a.dtype != torch.int8 and a.element_size() == 1 and (a_scale is None or b_scale is None):
        raise InputError("a and b are FP8, and a_scale or b_scale is missing; pass both.")
    if a.dtype != torch.int8 and (a_zero_point is not None or b_zero_point is not None):
        raise InputError(f"a is {a.dtype}; only int8 operands have zero points.")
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
    if product.experts and (bias_grad or d_scale is not None):
        raise InputError("with experts this kernel gives no FP8 output and no bias gradient.")
    one_of("activation", activation, ("identity", "gelu") if gradient else ACTIVATIONS)
    if gradient and activation == "gelu" and pre_activation is None:
        raise InputError("gradient is True with GELU; pass the forward pass's pre_activation.")

    side = bias_dtype or (torch.bfloat16 if out_dtype in FP8_TYPES else out_dtype)
    sum_dtype = torch.int32 if a.dtype == torch.int8 else torch.float32
    scales = [
        *product.side("a_scale", a_scale, torch.float32),
        *product.side("b_scale", b_scale, torch.float32),
    ]
    zero_points = [
        *product.side("a_zero_point", a_zero_point, torch.int32),
        *product.side("b_zero_point", b_zero_point, torch.int32),
    ]
    bias = optional_like("bias", bias, (*product.experts, product.shape[-1]), side)
    c = optional_like("c", c, product.shape, out_dtype)
    pre_activation = optional_like("pre_activation", pre_activation, product.shape, side)
    no_blocks = None, None, 0, 1  # the scales of a and b, their depth, and b's rows to a scale
    template = f"{', '.join(types)}, {_SUM_TYPES[sum_dtype]}, Absent, Absent, RowMajor, Absent"
    sums = product.sums(template, sum_dtype, depth, [*zero_points, *no_blocks])
    if out_dtype == torch.int32:
        return {"d": sums}

    outputs = {"d": torch.empty_like(sums, dtype=out_dtype)}
    if activation == "gelu" and not gradient:
        outputs["pre_activation"] = pre_activation = torch.empty_like(sums, dtype=side)
    amax = None if d_scale is None else torch.zeros((), device=a.device)
    d_scale = None if d_scale is None else per_expert("d_scale", d_scale, a)
    chosen = "dgelu" if gradient and activation == "gelu" else activation
    rest = [*scales, bias, c, pre_activation, d_scale, amax]
    product.finish(sums, outputs["d"], side, chosen, math, rest)
    if bias_grad and chosen == "dgelu":
        outputs["bias_grad"] = _row_sums("FP32", sums, True, side, [None, 0])
    elif bias_grad:
        outputs["bias_grad"] = _row_sums(types[0], a, a_first, side, scales[:2])
    return outputs if amax is None else outputs | {"amax": amax}


def block_scaled_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    recipe: str | Recipe | BlockFormat,
    b_recipe: str | Recipe | BlockFormat | None = None,
    *,
    a_decode_scale: Tensor | float | None = None,
    b_decode_scale: Tensor | float | None = None,
    scale_layout: str | Layout = "row_major",
    expanded_to: Format | None = None,
    out_dtype: torch.dtype = torch.float32,
    bias: Tensor | None = None,
    activation: str = "identity",
    math: str = "libm",
    rows: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """`gemm/block_scaled`. If a has no blocks, `a_scale` is None, or for its rows or all of it.

    Block scales multiply the sums, unless the elements are scaled and `expanded_to` a float format.
    """
    left, right = BlockFormat.of(recipe), BlockFormat.of(b_recipe or recipe)
    block, layout = right.columns, get_layout(scale_layout)
    if not block or block % _DEPTH or left.rows != 1 or left.columns not in (0, block):
        raise InputError(
            f"the recipes have blocks of {left.rows} x {left.columns} and {right.rows} x {block}; "
            "they must scale K alike in multiples of 16, and a needs a scale for each row."
        )
    if offsets is not None and left.scale and layout.name != "row_major":
        raise InputError(
            f"scale_layout is {layout.name!r}; with offsets, this kernel needs row_major."
        )
    a, b = (
        dense_items(n, x, ceil_div(f.element.bits, 8))
        for n, x, f in (("a", a, left), ("b", b, right))
    )
    product = _Product.of(a, b, "TN", rows, offsets)
    depth, b_depth = (
        x.shape[-1] * (2 if each.element.bits == 4 else 1) for x, each in ((a, left), (b, right))
    )
    require_depth(depth, b_depth, "once unpacked", block)

    def stored(name: str, scales: Tensor | None, own: BlockFormat, x: Tensor) -> Tensor | None:
        if own.scale is None:
            return None
        grid = *x.shape[:-2], ceil_div(x.shape[-2], own.rows), depth // block
        return dense_items(
            name, cast(Tensor, scales), own.scale.bits // 8, prod(layout.buffer_shape(grid))
        )

    blocks = stored("a_scale", a_scale, left, a), stored("b_scale", b_scale, right, b)
    a_outer = ("a_decode_scale", a_decode_scale) if left.scale else ("a_scale", a_scale)
    rest: list[Argument] = [
        *product.side(*a_outer, torch.float32),
        *product.side("b_decode_scale", b_decode_scale, torch.float32),
        optional_like("bias", bias, (*product.experts, b.shape[-2]), out_dtype),
        *(None, None, None, None),  # c, pre_activation, d_scale and amax
    ]
    a_type, b_type, *scale_types, expanded = (
        format_type(each) if each else "Absent"
        for each in (left.element, right.element, left.scale, right.scale, expanded_to)
    )
    template = ", ".join([a_type, b_type, "float", *scale_types, layout_type(layout), expanded])
    no_zero_points = None, 0, None, 0
    sums = product.sums(
        template, torch.float32, depth, [*no_zero_points, *blocks, block, right.rows]
    )
    d = torch.empty_like(sums, dtype=out_dtype)
    product.finish(sums, d, out_dtype, one_of("activation", activation, ACTIVATIONS), math, rest)
    return d


def _row_sums(
    cpp_type: str, matrix: Tensor, k_first: bool, dtype: torch.dtype, scale: list[Argument]
) -> Tensor:
    rows, depth = matrix.shape[::-1] if k_first else matrix.shape
    sums = torch.empty(rows, dtype=dtype, device=matrix.device)
    entry = f"sum_rows<{cpp_type}, {value_type('bias_dtype', dtype)}>"
    Entry(_FILE, entry).launch(blocks_for(rows), [matrix, sums, rows, depth, k_first, *scale])
    return sums


def _operand_types(a: Tensor, b: Tensor, tf32: bool) -> list[str]:
    formats = [get_format(x.dtype) for x in (a, b)]
    for name, format in zip("ab", formats, strict=True):
        one_of(f"format of {name}", format.name, _OPERANDS)
    if a.dtype != b.dtype and any(f.bits != 8 or f.kind == "integer" for f in formats):
        raise InputError(f"a is {a.dtype} and b is {b.dtype}; only FP8 formats mix.")
    return ["TF32" if tf32 and f.bits == 32 else format_type(f) for f in formats]
