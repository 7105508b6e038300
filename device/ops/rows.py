"""Launchers of the kernels that work row by row: norms, their gradients, and SwiGLU.

`normed` and `gated` describe the values, and `to_fp8`, `to_values` and `to_recipe` write them.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitparity.device.codegen.declarations import (
    IN_FLOAT32,
    Arithmetic,
    cpp_bool,
    divides_by_shared,
    fp8_type,
    layout_type,
    recipe_struct,
)
from bitparity.device.ops import quantizers, tuned_recipes
from bitparity.device.ops.casts import column_sums
from bitparity.device.ops.packing import empty_buffer
from bitparity.device.ops.recipe_arguments import Arrays, Geometry
from bitparity.device.runtime import gpu, tensors
from bitparity.device.runtime.launching import Argument, Entry, processors_of, turns_for
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

_PIECE, _HELD, _MOST_THREADS = 8, 4, 512  # as in `WholeRow` of rows.cuh
_THREADS_IN_A_PART = 256  # as in `SplitRow`
# Half of what all resident blocks hold. Much further ahead, rows leave the cache again unread.
_BYTES_AHEAD = 4 << 20
_MOST_BYTES_IN_A_PREFETCH = 1 << 17
_MOST_COLUMNS = 2**30
_MOST_STAGES, _HOST_SHARED_BYTES = 3, 227 * 1024

# Fused in any shape: the hot recipes, and those that inference engines put behind a norm or an
# activation. Any other is fused wherever its quantiser would get a build of its own.
FUSED_RECIPES = tuned_recipes.HOT_RECIPES | {
    *("fp8_row.vllm", "int8_row.vllm", "fp8_1x128.vllm", "fp8_1x128_ue8m0.vllm", "nvfp4.vllm"),
    *("fp8_row.sglang", "fp8_1x128.sglang"),
}
_GATE_ORDERS = ("gate_first", "up_first", "interleaved")


def _threads_for(columns: int, piece: int = _PIECE, turns: int = _HELD) -> int:
    if columns > _MOST_COLUMNS:
        raise InputError(f"x has {columns} columns; the limit is 2**30.")
    return min(max(ceil_div(columns, 32 * piece * turns), 1) * 32, _MOST_THREADS)


class _Share(NamedTuple):
    """A `WholeRow` or a `SplitRow` of rows.cuh, with 2**part_bits blocks for each row."""

    type: str
    piece: int
    part_bits: int
    threads: int


def _split(count: int, columns: int, recipe: Recipe | None, device: torch.device) -> _Share:
    """The choices that were fastest on an H200."""
    divides = recipe is not None and divides_by_shared(recipe)
    if recipe is None or recipe.static:
        piece, held, resident = _PIECE, 2, 5
    else:
        # Each piece works out its block's scale, so it is longer. Dividing takes more registers.
        piece, held, resident = 2 * _PIECE, 1, 5 if divides else 6
    pieces = max(ceil_div(columns, piece), 1)
    turns = turns_for(count * pieces, held, device)
    most_threads = _THREADS_IN_A_PART // (2 if divides or count < processors_of(device) else 1)
    part_bits = (ceil_div(pieces, turns * most_threads) - 1).bit_length()
    threads = 32 * ceil_div(pieces, 32 * turns << part_bits)
    return _Share(f"SplitRow<{piece}, {held}, {resident}>", piece, part_bits, threads)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows:
    """A float32 matrix that a kernel computes as it goes, or with `counts` one for each expert.

    `kind` is a type of rows.cuh, and `choices` are its last template arguments. The kernel also
    fills `new_residual`.
    """

    kind: str
    choices: str
    x: Tensor
    columns: int
    arithmetic: Arithmetic
    residual: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    new_residual: Tensor | None = None
    counts: Tensor | None = None
    eps: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.columns

    def _share(self, recipe: Recipe | None) -> _Share:
        threads = _threads_for(self.columns)
        if self.gamma is None and not (recipe and recipe.block == "axis"):
            return _split(math.prod(self.shape[:-1]), self.columns, recipe, self.x.device)
        # A norm's threads depend on its width alone, since they decide the order of its sums.
        full = threads if self.columns == threads * _HELD * _PIECE else 0
        return _Share(f"WholeRow<{full}>", _PIECE, 0, threads)

    def launch(
        self,
        kernel: str,
        choices: str,
        rest: list[Argument],
        recipe: Recipe | None = None,
    ) -> None:
        """These kernels are large, so each type of input is built only when it is used."""
        x, rounds, share = self.x, self.arithmetic.roundings_type, self._share(recipe)
        inputs = f"RowInputs<{{0}}, {cpp_bool(self.columns % share.piece == 0)}, {share.type}>"
        row = f"{self.kind}<{inputs}, {rounds}, {self.choices}>"
        template = f"{kernel}<{row}, {rounds}, {cpp_bool(self.counts is not None)}, {choices}>"
        name = template.format(tensors.value_type("x", x.dtype))

        count = math.prod(x.shape[:-1])
        row_bytes = x.shape[-1] * x.element_size() * (1 if self.residual is None else 2)
        ahead = _BYTES_AHEAD // row_bytes if 0 < row_bytes <= _MOST_BYTES_IN_A_PREFETCH else 0
        given = x, self.residual, self.gamma, self.beta, self.new_residual, self.counts
        numbers = (
            x.shape[-2] if count else 0,
            self.columns,
            share.part_bits,
            ahead,
            np.float32(self.eps),
        )
        entry = Entry(f"fused/{kernel}.cu", name, appendix=recipe_struct(recipe) if recipe else "")
        grid = max(count, 1) << share.part_bits
        entry.launch(grid, [*given, *numbers, *rest], share.threads, starts_early=True)


def normed(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    residual_taken: str = "before_rounding",
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    arithmetic: Arithmetic = IN_FLOAT32,
) -> Rows:
    """LayerNorm if there is a `beta`, or else RMSNorm, of x plus any residual, all in one dtype."""
    x = tensors.dense_matrix("x", x)
    taken = one_of("residual_taken", residual_taken, ("before_rounding", "after_rounding"))
    adds = f"Residual::{'none' if residual is None else taken}"
    return Rows(
        kind="NormedRow",
        choices=f"{cpp_bool(beta is not None)}, {cpp_bool(zero_centered_gamma)}, {adds}",
        x=x,
        columns=x.shape[1],
        arithmetic=arithmetic,
        residual=tensors.optional_like("residual", residual, x.shape, x.dtype),
        gamma=tensors.dense_like("gamma", gamma, x.shape[1:], x.dtype),
        beta=tensors.optional_like("beta", beta, x.shape[1:], x.dtype),
        new_residual=None if residual is None else torch.empty_like(x),
        eps=eps,
    )


def gated(
    x: Tensor,
    counts: Tensor | None = None,
    *,
    gate_order: str = "gate_first",
    limit: float | None = None,
    limit_applied: str = "before_activation",
    alpha: float = 1.0,
    up_offset: float | None = None,
    arithmetic: Arithmetic = IN_FLOAT32,
) -> Rows:
    """SwiGLU. With int32 `counts`, x is [experts, rows, 2 * cols], and later rows are skipped."""
    x = tensors.dense_matrix("x", x) if counts is None else tensors.dense("x", x)
    if counts is not None and x.ndim != 3:
        raise InputError(
            f"x has shape {list(x.shape)}; with counts, give a matrix for each expert."
        )
    if x.shape[-1] % 2:
        raise InputError(f"x has shape {list(x.shape)}; give it two halves of equal width.")
    place = one_of("limit_applied", limit_applied, ("before_activation", "after_activation"))
    numbers = limit or 0, alpha, -0.0 if up_offset is None else up_offset
    bits = (f"{np.float32(each).view(np.uint32):#x}u" for each in numbers)
    gate = f"Swiglu<{arithmetic.math_type}, Limit::{place if limit else 'none'}, {', '.join(bits)}>"
    return Rows(
        kind="GatedRow",
        choices=f"{gate}, GateOrder::{one_of('gate_order', gate_order, _GATE_ORDERS)}",
        x=x,
        columns=x.shape[-1] // 2,
        arithmetic=arithmetic,
        counts=tensors.optional_like("counts", counts, x.shape[:1], torch.int32),
    )


def to_fp8(
    rows: Rows, scale: Tensor | float, amax: Tensor | float = 0.0, *, format: object = "e4m3fn"
) -> tuple[Tensor, ...]:
    """Codes, a norm's statistics, `amax` updated in place, and `1 / scale`."""
    scale, amax, scale_inv = tensors.scaling_state(scale, amax, rows.x)
    return *_cast(rows, fp8_type(format), torch.uint8, scale, amax, scale_inv), amax, scale_inv


def to_values(
    rows: Rows, dtype: str = "input", amax: Tensor | float | None = None, *, clears: bool = False
) -> tuple[Tensor, ...]:
    """The values rounded to `dtype`, a norm's statistics, and any `amax`, updated in place.

    Masked rows are zero if it `clears` them.
    """
    rows = replace(rows, arithmetic=replace(rows.arithmetic, intermediate_dtype=dtype))
    out_dtype = rows.x.dtype if dtype == "input" else getattr(torch, dtype)
    out_type = "{0}" if dtype == "input" else tensors.value_type("dtype", out_dtype)
    new = None if amax is None else tensors.per_expert("amax", amax, rows.x).reshape(())
    outputs = _cast(rows, out_type, out_dtype, amax=new, clears=clears)
    return outputs if new is None else (*outputs, new)


def _cast(
    rows: Rows,
    out_type: str,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    scale_inv: Tensor | None = None,
    clears: bool = False,
) -> tuple[Tensor, ...]:
    x = rows.x
    out = (x.new_zeros if clears else x.new_empty)(rows.shape, dtype=dtype)
    mu, rsigma = (
        None if weight is None else x.new_empty(len(x), dtype=torch.float32)
        for weight in (rows.beta, rows.gamma)
    )
    choices = f"{out_type}, {cpp_bool(amax is not None)}"
    rows.launch("row_cast", choices, [mu, rsigma, scale, out, amax, scale_inv])
    return out, *(statistic for statistic in (mu, rsigma) if statistic is not None)


def _fuses(recipe: Recipe, rows: Rows, codes: Layout, scales: Layout) -> bool:
    """Whether row_quantize.cu does it all. Otherwise the values go through memory."""
    block, shape = recipe.block, rows.shape
    in_a_warp = block in (16, 32, 64, 128, 32 * _PIECE)
    in_one_block = block == "axis" or recipe.static
    return (
        (recipe.name in FUSED_RECIPES or tuned_recipes.is_worth_a_build(shape, rows.x.device))
        and recipe.axis in (-1, len(shape) - 1)
        and recipe.rounding != "stochastic"
        and recipe.zero_point_format is None
        and recipe.quantizer_names.isdisjoint({"lowest", "highest", "peak"})
        and recipe.hadamard_signs is None
        and not (recipe.static and tuned_recipes.needs_amax(recipe))
        and (shape[-1] % block == 0 if isinstance(block, int) and in_a_warp else in_one_block)
        and (codes.name == "row_major" or (codes.name == "nibbles" and in_a_warp))
        and (in_a_warp or recipe.nonfinite != "skip_unless_all")
        and tuned_recipes.addresses(scales, recipe)
        and 0 not in shape
    )


def to_recipe(
    rows: Rows,
    recipe: str | Recipe,
    tensor_scale: Tensor | float | None = 1.0,
    *,
    random_bits: Tensor | None = None,
    random_width: int = 16,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
) -> tuple[Tensor, ...]:
    """As `quantize`. A `tensor_scale` of None is computed from the values, and returned last."""
    recipe, x = get_recipe(recipe), rows.x
    code_layout = quantizers.code_layout_for(recipe, code_layout)
    scale_layout = get_layout(scale_layout)
    if tensor_scale is None or not _fuses(recipe, rows, code_layout, scale_layout):
        if _shares_its_amax(rows, recipe) and code_layout.name == scale_layout.name == "row_major":
            return _under_one_scale(rows, recipe)
        # Zeros in the masked rows change no amax.
        dtype = rows.arithmetic.intermediate_dtype
        values = to_values(rows, dtype, clears=rows.counts is not None)[0]
        given = quantizers.tensor_scale(values, recipe) if tensor_scale is None else tensor_scale
        outputs = quantizers.quantize(
            values,
            recipe,
            given,
            random_bits=random_bits,
            random_width=random_width,
            code_layout=code_layout,
            scale_layout=scale_layout,
        )
        return (*outputs, torch.as_tensor(given)) if tensor_scale is None else outputs

    choices = f"Chosen, {layout_type(scale_layout)}, {cpp_bool(code_layout.name == 'nibbles')}"
    grid = Geometry.of(recipe, rows.shape).grid
    codes = empty_buffer(code_layout, rows.shape, tensors.code_dtype(recipe.element_type), x.device)
    scale = scales = None
    if not recipe.static:
        scales = empty_buffer(scale_layout, grid, tensors.stored_dtype(recipe.scale_type), x.device)
    if recipe.tensor_scale:
        scale = tensors.per_expert("tensor_scale", tensor_scale, x, rows.shape[:-2])
    with quantizers.refusals(recipe, x) as refused:
        rest: list[Argument] = [scale, codes, scales, refused]
        rows.launch("row_quantize", choices, rest, recipe)
    return (codes,) if scales is None else (codes, scales)


def _shares_its_amax(rows: Rows, recipe: Recipe) -> bool:
    """Whether the amax that row_cast.cu finds as it writes the values is all the recipe needs."""
    return (
        (recipe.block, recipe.nonfinite) == ("tensor", "skip")
        and not (recipe.tensor_scale or recipe.zero_point_format or recipe.amax_limit)
        and recipe.hadamard_signs is None
        and rows.counts is None
        and tuned_recipes.takes(recipe, rows.shape, rows.x.device)
    )


def _under_one_scale(rows: Rows, recipe: Recipe) -> tuple[Tensor, Tensor]:
    rows = replace(rows, arithmetic=replace(rows.arithmetic, amax_taken="after_rounding"))
    values, *_, amax = to_values(rows, rows.arithmetic.intermediate_dtype, amax=0.0)
    codes = torch.empty_like(values, dtype=tensors.code_dtype(recipe.element_type))
    scales = values.new_empty(1, 1, dtype=tensors.stored_dtype(recipe.scale_type))
    arrays = Arrays(
        recipe=recipe,
        geometry=Geometry.of(recipe, rows.shape),
        values=values,
        value_type=tensors.value_type("x", values.dtype),
        codes=codes,
        nibbles=False,
        scales=scales,
        zero_points=None,
        scale_layout=get_layout("row_major"),
        tensor_wide=None,
    )
    tuned_recipes.quantize_cells(arrays, amax)
    return codes, scales


def norm_backward(
    dz: Tensor,
    x: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    *,
    zero_centered_gamma: bool = False,
) -> tuple[Tensor, ...]:
    """dx, dgamma and dbeta of LayerNorm; or, if `mu` is None, dx and dgamma of RMSNorm."""
    x = tensors.dense_matrix("x", x)
    rows, columns = x.shape
    piece = 16 // x.element_size()
    inputs = [
        tensors.dense_like("dz", dz, x.shape, x.dtype),
        x,
        tensors.optional_like("mu", mu, (rows,), torch.float32),
        tensors.dense_like("rsigma", rsigma, (rows,), torch.float32),
        tensors.dense_like("gamma", gamma, (columns,), x.dtype),
    ]
    # Larger blocks leave fewer sums behind, but with one piece to a thread the barriers dominate.
    turns = min(max(ceil_div(columns, piece * _MOST_THREADS), 2), _HELD)
    threads = _threads_for(columns, piece, turns)
    # Shared memory holds the same pieces of gamma, and of dz and x for each stage.
    held_bytes = 16 * threads * turns
    room = gpu.limits(x.device.index)[1] if x.is_cuda else _HOST_SHARED_BYTES
    stages = min((room // (16 * _MOST_THREADS * _HELD) - 1) // 2, _MOST_STAGES)
    choices = map(cpp_bool, (columns % piece == 0, mu is not None, zero_centered_gamma))
    entry = f"norm_backward<{tensors.value_type('x', x.dtype)}, {', '.join(choices)}, {stages}>"
    # As many blocks as are resident at once, since each leaves a row of sums behind.
    blocks = min(rows, processors_of(x.device) * (_MOST_THREADS // threads))
    dx = torch.empty_like(x)
    sums = x.new_empty(blocks, 1 if mu is None else 2, columns, dtype=torch.float32)
    arguments: list[Argument] = [*inputs, dx, sums, rows, columns]
    Entry("fused/norm_backward.cu", entry).launch(
        blocks, arguments, threads, held_bytes * (2 * stages + 1), starts_early=True
    )
    return dx, *column_sums(sums, x.dtype)
