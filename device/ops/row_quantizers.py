"""A row's values straight into a recipe: in one kernel where it can be, and else in two."""

from pathlib import Path

import torch

from bitparity.device.codegen.declarations import cpp_bool, layout_type, recipe_struct
from bitparity.device.ops import quantizers, tuned_recipes
from bitparity.device.ops.any_recipe import Geometry
from bitparity.device.ops.packing import empty_buffer
from bitparity.device.ops.rows import PIECE, Rows, threads_for, to_values
from bitparity.device.runtime.launching import launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import code_dtype, per_expert, stored_dtype
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

# The hot recipes, and those that inference engines put behind a norm or an activation.
FUSED_RECIPES = tuned_recipes.HOT_RECIPES | {
    *("fp8_row.vllm", "int8_row.vllm", "fp8_1x128.vllm", "fp8_1x128_ue8m0.vllm", "nvfp4.vllm"),
    *("fp8_row.sglang", "fp8_1x128.sglang"),
}
_SCALE_LAYOUTS = ("row_major", "scale_128x4", "scale_8x4")


def _fuses(recipe: Recipe, shape: tuple[int, int], codes: Layout, scales: Layout) -> bool:
    block = recipe.block
    in_a_warp = block in (16, 32, 64, 128, 32 * PIECE)
    return (
        recipe.name in FUSED_RECIPES
        and recipe.axis in (-1, 1)
        and recipe.rounding != "stochastic"
        and recipe.zero_point_format is None
        and recipe.quantizer_names.isdisjoint({"lowest", "highest", "peak"})
        and not recipe.depends_on_dtype
        and (shape[1] % block == 0 if isinstance(block, int) and in_a_warp else block == "axis")
        and (codes.name == "row_major" or (codes.name == "nibbles" and in_a_warp))
        and (in_a_warp or recipe.nonfinite != "skip_unless_all")
        and scales.name in _SCALE_LAYOUTS
        and 0 not in shape
    )


def to_recipe(
    rows: Rows,
    recipe: str | Recipe,
    tensor_scale: torch.Tensor | float | None = 1.0,
    *,
    random_bits: torch.Tensor | None = None,
    random_width: int = 16,
    code_layout: str | Layout | None = None,
    scale_layout: str | Layout = "row_major",
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """As `quantize`. A `tensor_scale` of None is computed from the values, and returned last."""
    recipe, x = get_recipe(recipe), rows.x
    code_layout = quantizers.code_layout_for(recipe, code_layout)
    scale_layout = get_layout(scale_layout)
    if tensor_scale is None or not _fuses(recipe, rows.shape, code_layout, scale_layout):
        values = to_values(rows, rows.arithmetic.intermediate_dtype, sources=sources)[0]
        computed = []
        if tensor_scale is None:
            computed.append(
                tensor_scale := quantizers.tensor_scale(values, recipe, sources=sources)
            )
        outputs = quantizers.quantize(
            values,
            recipe,
            tensor_scale,
            random_bits=random_bits,
            random_width=random_width,
            code_layout=code_layout,
            scale_layout=scale_layout,
            sources=sources,
        )
        return *outputs, *computed

    choices = f"Chosen, {layout_type(scale_layout)}, {cpp_bool(code_layout.name == 'nibbles')}"
    entry = rows.entry("row_quantize", choices)
    grid = Geometry.of(recipe, rows.shape).grid
    codes = empty_buffer(code_layout, rows.shape, code_dtype(recipe.element_type), x.device)
    scales = empty_buffer(scale_layout, grid, stored_dtype(recipe.scale_type), x.device)
    given = per_expert("tensor_scale", tensor_scale, x) if recipe.tensor_scale else None
    with quantizers.refusals(recipe, x) as refused:
        launch(
            Program(sources / "fused/row_quantize.cu", (entry,), recipe_struct(recipe)),
            entry,
            len(x),
            [x, rows.gamma, *rows.numbers, given, codes, scales, refused],
            block=threads_for(rows.columns),
        )
    return codes, scales
