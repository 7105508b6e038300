"""`gemm/block_scaled`: a product of two quantised matrices, or one for each expert."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.options import (
    DTypeName,
    LayoutName,
    Options,
    Padding,
    choice,
    default_after,
    read_by,
)
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, Axis
from bitparity.conformance.core.registry import operation
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.gemm import experts
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.operands import Draft, nearest
from bitparity.conformance.ops.gemm.options import GemmOptions
from bitparity.conformance.ops.gemm.ports import GemmSignature, ValuePort, as_given
from bitparity.conformance.ops.gemm.sums.epilogue import rounded
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import OPERAND_KINDS
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.table import RECIPES
from bitparity.reference.recipes.table import recipe as get_recipe

SCALE_PLACES = {
    "accumulator": "each block's sum is scaled in float32",
    "operands": "each element is scaled and rounded to bfloat16 before the product",
}
_SOURCE = "deepseek-ai/DeepGEMM, for 1x128 and experts; OCP Microscaling Formats 1.0"
_BFLOAT16 = FLOAT_DTYPES["bfloat16"]
# In binades either way, so that the products of two scales span more than a tensor core keeps.
_SPREAD_OF_SCALES = 8


@dataclass(frozen=True)
class Blocks:
    """What a GEMM needs of a recipe: its formats, and the rows and columns under one scale."""

    element: Format
    scale: Format
    rows: int
    columns: int
    has_tensor_scale: bool

    @staticmethod
    def of(argument: str, name: str) -> "Blocks":
        recipe = get_recipe(name)
        rows, columns = recipe.block if isinstance(recipe.block, tuple) else (1, recipe.block)
        is_plain = recipe.axis == -1 and not recipe.zero_point_format
        if isinstance(columns, str) or not is_plain or OPERAND_KINDS.get(recipe.element) != "fp8":
            raise InputError(
                f"{argument} is {name!r}; give one of floats of up to 8 bits, in blocks along K "
                "and without zero points. gemm/fp8 takes a scale per row or tensor."
            )
        has_tensor_scale = recipe.tensor_scale is not None and recipe.scale_format == "e4m3fn"
        return Blocks(recipe.element_type, recipe.scale_type, rows, columns, has_tensor_scale)


def _read_grouping(name: str, value: object) -> bool | str:
    return value if isinstance(value, bool) else one_of("experts", value, ("contiguous",))


def _read_recipe(name: str, value: object) -> str:
    """A family, such as "mxfp4", stands for its first recipe: a GEMM cannot tell them apart."""
    family = {"mxfp8": "mxfp8_e4m3"}.get(str(value), str(value))
    members = [each for each in RECIPES if each.startswith(f"{family}.")]
    members.sort(key=lambda each: "deepgemm" not in each)
    return get_recipe(members[0] if members else str(getattr(value, "name", value))).name


def _usual_b_recipe(given: dict[str, Any]) -> str:
    """Tiles of 128 x 128 go with rows of 1 x 128. Any other recipe goes with itself."""
    own = str(given["recipe"])
    tiled = own.replace("1x128", "128x128")
    return tiled if tiled in RECIPES else f"{tiled.partition('.')[0]}.deepgemm"


class _BlockOptions(Options):
    recipe: Annotated[str, read_by(_read_recipe)] = "fp8_1x128.deepgemm"
    b_recipe: Annotated[str, read_by(_read_recipe)] = default_after(_usual_b_recipe)
    code_layout: LayoutName = "nibbles"
    scale_layout: LayoutName = "row_major"
    scale_applied: Annotated[str, choice(SCALE_PLACES)] = "accumulator"
    experts: Annotated[bool | str, read_by(_read_grouping)] = False
    out_dtype: DTypeName = "float32"
    padding: Padding = "zero"


class BlockScaledOptions(GemmOptions, _BlockOptions):
    pass


@operation("gemm", ["block_scaled"])
@dataclass(frozen=True, kw_only=True)
class BlockScaledGemm(Gemm):
    options: BlockScaledOptions
    a: Blocks
    b: Blocks

    @classmethod
    def of(cls, name: str, options: BlockScaledOptions) -> "BlockScaledGemm":
        a, b = Blocks.of("recipe", options.recipe), Blocks.of("b_recipe", options.b_recipe)
        if (a.columns, a.has_tensor_scale) != (b.columns, b.has_tensor_scale) or a.rows > 1:
            raise InputError(
                f"recipe is {options.recipe!r} and b_recipe is {options.b_recipe!r}; they must "
                "scale K alike, and a needs a scale for each row."
            )
        one_of("code_layout", options.code_layout, ("nibbles", "nibbles_high_first", "row_major"))
        layout = get_layout(options.scale_layout)
        if layout.bits and not (layout.holds(a.scale) and layout.holds(b.scale)):
            raise InputError(f"scale_layout is {layout.name!r}, which holds no such scales.")
        depth, rows = math.lcm(16, a.columns * layout.shape_multiple[1]), layout.shape_multiple[0]
        if options.experts and rows > 1:
            raise InputError(f"an expert may have any number of rows, and the scales need {rows}.")
        if options.scale_applied == "operands":
            summation = options.summation("bf16")
        else:
            formats = a.element, b.element, a.scale, b.scale
            summation = options.summation("fp8", a.columns, formats)
        return cls(
            name=name,
            options=options,
            a=a,
            b=b,
            summation=summation,
            epilogue=options.epilogue(),
            multiples=(rows, math.lcm(16, rows * b.rows if rows > 1 else 1), depth),
        )

    @property
    def d_format(self) -> Format:
        return get_format(self.options.out_dtype)

    @property
    def scale_layout(self) -> Layout:
        return get_layout(self.options.scale_layout)

    @cached_property
    def single(self) -> GemmSignature:
        codes, scales, wide = [], [], []
        for name, dim, blocks in (("a", "M", self.a), ("b", "N", self.b)):
            layout = get_layout(self.options.code_layout) if blocks.element.bits == 4 else None
            codes.append(ValuePort(name, (dim, "K"), blocks.element, layout=layout))
            axes = Axis(dim, blocks.rows), Axis("K", blocks.columns)
            scales.append(ValuePort(f"{name}_scale", axes, blocks.scale, layout=self.scale_layout))
            if blocks.has_tensor_scale:
                wide.append(ValuePort(f"{name}_decode_scale", (), FLOAT32))
        if self.epilogue.bias:
            wide.append(ValuePort("bias", ("N",), self.d_format))
        inputs, d = (*codes, *scales, *wide), ValuePort("d", ("M", "N"), self.d_format)
        return GemmSignature(dims=self.dims, inputs=inputs, outputs=(d,), operands=2)

    @cached_property
    def signature(self) -> GemmSignature:
        if self.options.experts == "contiguous":
            return experts.Contiguous.of(self.single)
        return experts.padded(self.single) if self.options.experts else self.single

    @property
    def reach(self) -> Reach:
        # Offsets would have to grow from one copy of contiguous experts to the next.
        grouping = self.options.experts
        repeats = grouping != "contiguous" if grouping else self.scale_layout.rows_lead
        return replace(super().reach, can_repeat_rows=repeats)

    def explain(self) -> list[Section]:
        scaled = "(a * a_scale) @ (b * b_scale).T"
        scaled += " * a_decode_scale * b_decode_scale" if self.a.has_tensor_scale else ""
        model = self.summation.model(self.summed_dtype({}))
        place = SCALE_PLACES[self.options.scale_applied]
        if model and model.block_scaled:
            place = "the tensor core applies the block scales"
        lines = [*self.epilogue.formulas(scaled, "d"), f"Here {place}."]
        if self.options.experts is True:
            rest = "are zero" if self.options.padding == "zero" else "may hold anything"
            lines.append(f"Past an expert's own rows, those of d {rest}, in an empty expert too.")
        return [
            ("Arithmetic", lines),
            *self.acceptance(self.summed_dtype({})),
            ("Layout of the scales", wording.layout_facts(self.scale_layout)),
            ("Source", [_SOURCE]),
        ]

    def summed_dtype(self, inputs: Inputs) -> DType:
        is_dequantized = self.options.scale_applied == "operands"
        return _BFLOAT16 if is_dequantized else np.dtype(self.a.element.dtype)

    def assemble(self, draft: Draft) -> Inputs:
        rows, columns, depth = draft.sizes
        inputs = {"a": draft.a, "b": draft.b}
        wide = {}
        sides = (
            ("a", self.a, rows, draft.exponent // 2),
            ("b", self.b, columns, ceil_div(draft.exponent, 2)),
        )
        for name, blocks, count, exponent in sides:
            factors = draft.factors(ceil_div(count, blocks.rows), depth // blocks.columns)
            if draft.cancels and blocks.scale.bits == 8:
                # Under like scales, no accumulator loses anything of FP4 products.
                most = min(-blocks.scale.emin, _SPREAD_OF_SCALES)
                factors = factors * 2.0 ** draft.generator.integers(-most, most + 1, factors.shape)
            if blocks.has_tensor_scale:
                wide[f"{name}_decode_scale"] = nearest(draft.factors() * 2.0**exponent, FLOAT32)
            else:
                factors = factors * 2.0**exponent
            inputs[f"{name}_scale"] = nearest(factors, blocks.scale)
        if self.epilogue.bias:
            wide["bias"] = draft.addends(self.d_format, columns)
        return inputs | wide

    def lowest_scales(self, inputs: Inputs) -> Inputs | None:
        format, scales = self.a.scale, inputs["a_scale"]
        steps = np.arange(scales.size).reshape(scales.shape) % 3
        if format.kind != "exponent":
            lowest = max(2.0 ** (format.emin - format.mantissa_bits), 2.0**-60)
            return inputs | {"a_scale": nearest(steps * lowest, format)}
        # Code 0 is 2**-127, and not zero. The other side makes up for it.
        return inputs | {
            "a_scale": nearest(2.0 ** (format.emin + steps), format),
            "b_scale": nearest(inputs["b_scale"] * 2.0**120, self.b.scale),
        }

    def problem(self, inputs: Inputs, summation: Summation) -> Problem:
        def operand(name: str, blocks: Blocks) -> Operand:
            values, scales = inputs[name], inputs[f"{name}_scale"]
            if self.options.scale_applied == "accumulator":
                return Operand(as_given(values, blocks.element), blocks.columns, scales)
            with np.errstate(all="ignore"):
                scaled = values * np.repeat(scales, blocks.columns, axis=1)
                return Operand(rounded(scaled, get_format(_BFLOAT16)).view(_BFLOAT16))

        names = {"a_scale": "a_decode_scale", "b_scale": "b_decode_scale", "bias": "bias"}
        rest: dict[str, Any] = {
            field: inputs[name] for field, name in names.items() if name in inputs
        }
        return Problem(operand("a", self.a), operand("b", self.b), **rest)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        if not self.options.experts:
            yield from super().allowed(inputs, observed)
            return
        rows, shape = inputs["rows"], self.signature.shape_of(inputs)[:-1]
        counted = experts.own_rows(rows, shape[1])
        is_contiguous = self.options.experts == "contiguous"

        def padded(d: Array) -> Array:
            return experts.spread(d if is_contiguous else d[counted], rows, shape[1])

        actual = {name: padded(codes) for name, codes in observed.items()}
        parts = []
        for expert, count in enumerate(rows):
            own = Observed({name: codes[expert, :count] for name, codes in actual.items()})
            (part,) = super().allowed(experts.one_of_them(inputs, expert), own)
            parts.append((np.s_[expert, :count], part))
        zeros = Allowed("d", self.d_format, np.zeros(shape, self.d_format.code_dtype))
        whole = zeros.with_parts(*parts)
        if is_contiguous and not observed:
            yield whole.map(lambda array: array[counted])
        else:
            yield replace(whole, judged=counted[..., None], arrange=padded)
        if self.options.padding == "zero" and not is_contiguous:
            yield from experts.allowed_padding(zeros, rows)
