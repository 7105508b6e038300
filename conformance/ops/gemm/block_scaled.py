"""`gemm/block_scaled`: a product in which the weights, or both operands, have block scales."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.options import (
    DTypeName,
    LayoutName,
    Options,
    choice,
    default_after,
    read_by,
)
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, Axis
from bitparity.conformance.core.registry import operation
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.blocks import (
    Blocks,
    blocks_of,
    read_recipe,
    usual_partner,
    why_unfit,
)
from bitparity.conformance.ops.gemm.operands import Draft, nearest
from bitparity.conformance.ops.gemm.options import GemmOptions
from bitparity.conformance.ops.gemm.ports import GemmSignature, ValuePort, as_given
from bitparity.conformance.ops.gemm.sums.epilogue import rounded
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import DType, ceil_div
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import operand_kind
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout

SCALE_PLACES = {
    "accumulator": "each block's sum is scaled in float32",
    "operands": (
        "each element is first scaled and rounded to bfloat16, or to a's type if a has no blocks"
    ),
}
_SOURCE = "deepseek-ai/DeepGEMM, for 1x128 and experts; OCP Microscaling Formats 1.0"
_BFLOAT16 = get_format("bf16")
# In binades either way, so that the products of two scales span more than a tensor core keeps.
_SPREAD_OF_SCALES = 8
# Under scales of about these sizes, 4-bit and 8-bit weights are normal and finite in float16.
_EXPONENTS_IN_16_BITS = (-12, 4)


def _usual_scale_place(given: dict[str, Any]) -> str:
    """Weights are expanded to 16-bit activations' type, or to the type of their own scales."""
    a, b = blocks_of("recipe", given["recipe"]), blocks_of("b_recipe", given["b_recipe"])
    expands = a.scale is None and (a.element.bits == 16 or b.scale == a.element)
    return "operands" if expands else "accumulator"


def _read_block(name: str, value: object) -> int | None:
    if value is not None and whole_number(name, value, 16, 1 << 14) % 16:
        raise InputError(f"block is {value!r}; give a multiple of 16.")
    return None if value is None else whole_number(name, value, 16)


class _BlockOptions(Options):
    recipe: Annotated[str, read_by(read_recipe)] = "fp8_1x128.deepgemm"
    b_recipe: Annotated[str, read_by(read_recipe)] = default_after(
        lambda given: usual_partner(given["recipe"])
    )
    block: Annotated[int | None, read_by(_read_block)] = None
    code_layout: LayoutName = "nibbles"
    scale_layout: LayoutName = "row_major"
    scale_applied: Annotated[str, choice(SCALE_PLACES)] = default_after(_usual_scale_place)
    out_dtype: DTypeName = "float32"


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
        a, b = blocks_of("recipe", options.recipe), blocks_of("b_recipe", options.b_recipe)
        if options.block:
            a, b = (replace(x, columns=options.block) if x.scale else x for x in (a, b))
        if reason := why_unfit(a, b):
            raise InputError(
                f"recipe is {options.recipe!r} and b_recipe is {options.b_recipe!r}; {reason}."
            )
        one_of("code_layout", options.code_layout, ("nibbles", "nibbles_high_first", "row_major"))
        layout, scales = get_layout(options.scale_layout), [x.scale for x in (a, b) if x.scale]
        if layout.bits and not all(map(layout.holds, scales)):
            raise InputError(f"scale_layout is {layout.name!r}, which holds no such scales.")
        depth, rows = math.lcm(16, b.columns * layout.shape_multiple[1]), layout.shape_multiple[0]
        if options.experts and a.scale and rows > 1:
            raise InputError(f"an expert may have any number of rows, and the scales need {rows}.")
        summed, _ = _summed_formats(a, b, options.scale_applied)
        kind = None if summed.kind == "integer" else operand_kind(summed)
        if options.scale_applied == "operands":
            summation = options.summation(kind)
        else:
            formats = (a.element, b.element, *scales) if a.scale else ()
            summation = options.summation(kind, b.columns, formats)
        columns = math.lcm(16, rows * b.rows if rows > 1 else 1)
        return cls(
            name=name,
            options=options,
            a=a,
            b=b,
            summation=summation,
            epilogue=options.epilogue(),
            multiples=(rows if a.scale else 1, columns, depth),
        )

    @property
    def d_format(self) -> Format:
        return get_format(self.options.out_dtype)

    @property
    def scale_layout(self) -> Layout:
        return get_layout(self.options.scale_layout)

    @property
    def scale_format(self) -> Format:
        """Of the first operand that has blocks."""
        return get_format(self.a.scale or self.b.scale)

    @property
    def outer_scales(self) -> dict[str, str]:
        """For each operand with a scale outside the sum, the name of that argument."""
        return {
            name: f"{name}_decode_scale" if blocks.scale else f"{name}_scale"
            for name, blocks in (("a", self.a), ("b", self.b))
            if blocks.outer
        }

    @cached_property
    def single(self) -> GemmSignature:
        codes, scales = [], []
        wide: list[ValuePort] = []
        for name, dim, blocks in (("a", "M", self.a), ("b", "N", self.b)):
            layout = get_layout(self.options.code_layout) if blocks.element.bits == 4 else None
            codes.append(ValuePort(name, (dim, "K"), blocks.element, layout=layout))
            if blocks.scale:
                axes = Axis(dim, blocks.rows), Axis("K", blocks.columns)
                scales.append(
                    ValuePort(f"{name}_scale", axes, blocks.scale, layout=self.scale_layout)
                )
            if blocks.outer:
                outer = ValuePort(
                    self.outer_scales[name], (dim, 1) if blocks.outer == "row" else (), FLOAT32
                )
                (wide if blocks.scale else scales).append(outer)
        if self.epilogue.bias:
            wide.append(ValuePort("bias", ("N",), self.d_format))
        inputs, d = (*codes, *scales, *wide), ValuePort("d", ("M", "N"), self.d_format)
        return GemmSignature(dims=self.dims, inputs=inputs, outputs=(d,), operands=2)

    @property
    def reach(self) -> Reach:
        reach, layout = super().reach, self.scale_layout
        repeats = bool(self.options.experts) or self.a.scale is None or layout.rows_lead
        return replace(reach, can_repeat_rows=reach.can_repeat_rows and repeats)

    def explain(self) -> list[Section]:
        product = f"{'(a * a_scale)' if self.a.scale else 'a'} @ (b * b_scale).T"
        scaled, summed = " * ".join([product, *self.outer_scales.values()]), self.summed_dtype({})
        model = None if summed == np.int8 else self.summation.model(summed)
        place = SCALE_PLACES[self.options.scale_applied]
        if model and model.block_scaled:
            place = "the tensor core applies the block scales"
        return [
            ("Arithmetic", [*self.epilogue.formulas(scaled, "d"), f"Here {place}."]),
            *self.acceptance(summed),
            ("Layout of the scales", wording.layout_facts(self.scale_layout)),
            ("Source", [_SOURCE]),
        ]

    @property
    def _summed(self) -> tuple[Format, Format]:
        return _summed_formats(self.a, self.b, self.options.scale_applied)

    def summed_dtype(self, inputs: Inputs) -> DType:
        return np.dtype(self._summed[0].dtype)

    def _exponents(self, draft: Draft) -> tuple[int, int]:
        """Each operand's share. Weights that are expanded must stay within the type of a."""
        whole, (a_shift, b_shift) = draft.exponent, draft.shifts
        if self.a.scale or (self.a.outer and self.b.outer):
            return whole // 2 + a_shift, ceil_div(whole, 2) + b_shift
        if self.a.outer:
            return whole + a_shift + b_shift, 0
        if self.a.element.name == "fp16" and not self.b.outer:
            whole, b_shift = whole + b_shift, 0
        return 0, int(np.clip(whole, *_EXPONENTS_IN_16_BITS)) + b_shift

    def assemble(self, draft: Draft) -> Inputs:
        rows, columns, depth = draft.sizes
        inputs, wide = {"a": draft.a, "b": draft.b}, {}
        expands_to_8_bits = self.options.scale_applied == "operands" and self._summed[1].bits == 8
        sides = zip("ab", (self.a, self.b), (rows, columns), self._exponents(draft), strict=True)
        for name, blocks, count, exponent in sides:
            if blocks.scale:
                factors = draft.factors(ceil_div(count, blocks.rows), depth // blocks.columns)
                if draft.cancels and blocks.scale.bits == 8 and not expands_to_8_bits:
                    # Under like scales, no accumulator loses anything of FP4 products.
                    most = min(-blocks.scale.emin, _SPREAD_OF_SCALES)
                    spread = draft.generator.integers(-most, most + 1, factors.shape)
                    factors = factors * 2.0**spread
                factors = factors if blocks.outer else factors * 2.0**exponent
                inputs[f"{name}_scale"] = nearest(factors, blocks.scale)
            if blocks.outer:
                outer = draft.factors(count, 1) if blocks.outer == "row" else draft.factors()
                wide[self.outer_scales[name]] = nearest(outer * 2.0**exponent, FLOAT32)
        if self.epilogue.bias:
            wide["bias"] = draft.addends(self.d_format, columns)
        return {name: (inputs | wide)[name] for name in self.single.input_names}

    def lowest_scales(self, inputs: Inputs) -> Inputs | None:
        format, name = self.scale_format, "a_scale" if self.a.scale else "b_scale"
        steps = np.arange(inputs[name].size).reshape(inputs[name].shape) % 3
        if format.kind != "exponent":
            lowest = max(2.0 ** (format.emin - format.mantissa_bits), 2.0**-60)
            scales = steps * lowest
            if self.b.outer == "tensor":
                # As in any NVFP4 tensor, so that no loader can move the low scales out of harm.
                scales[..., -1:, :] = format.max_value
            return inputs | {name: nearest(scales, format)}
        # Code 0 is 2**-127, and not zero. The other side makes up for it, if it has the range.
        other, range_of = ("b_scale", self.b.scale) if self.a.scale else ("a", self.a.element)
        if get_format(range_of).emax < FLOAT32.emax and not self.a.scale:
            return None
        return inputs | {
            name: nearest(2.0 ** (format.emin + steps), format),
            other: nearest(inputs[other] * 2.0**120, get_format(range_of)),
        }

    def problem(self, inputs: Inputs, summation: Summation) -> Problem:
        def operand(name: str, blocks: Blocks, summed: Format) -> Operand:
            values = inputs[name]
            if blocks.scale is None:
                return Operand(as_given(values, summed))
            scales = inputs[f"{name}_scale"]
            if self.options.scale_applied == "accumulator":
                return Operand(as_given(values, summed), blocks.columns, scales)
            with np.errstate(all="ignore"):
                scaled = values * np.repeat(scales, blocks.columns, axis=1)
                return Operand(rounded(scaled, summed).view(np.dtype(summed.dtype)))

        outer = {side: inputs[name] for side, name in self.outer_scales.items()}
        rest: dict[str, Any] = {f"{n}_scale": x.T if n == "b" else x for n, x in outer.items()}
        rest |= {"bias": inputs["bias"]} if self.epilogue.bias else {}
        a, b = map(operand, "ab", (self.a, self.b), self._summed)
        return Problem(a, b, **rest)


def _summed_formats(a: Blocks, b: Blocks, scale_applied: str) -> tuple[Format, Format]:
    """Integers under block scales are summed as floats, in a type that has them all."""
    if a.element.bits == 16 or (scale_applied == "operands" and a.scale is None):
        return a.element, a.element
    if scale_applied == "operands" or a.element.kind == "integer":
        return _BFLOAT16, _BFLOAT16
    return a.element, b.element if b.element.kind == "float" else a.element
