"""`gemm/block_scaled`: a product of two quantised matrices, or one for each expert."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import Outputs, Section
from bitparity.conformance.core.legacy import Cut, Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.gemm import experts
from bitparity.conformance.ops.gemm.arguments import as_given, as_logical, unpacked
from bitparity.conformance.ops.gemm.base import Axes, Gemm, K, M, N
from bitparity.conformance.ops.gemm.drafts import Draft, nearest
from bitparity.conformance.ops.gemm.options import read_activation, read_summation
from bitparity.conformance.ops.gemm.sums.epilogue import FLOAT32, rounded
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape, ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import OPERAND_KINDS
from bitparity.reference.layouts.packing import pack
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.table import RECIPES
from bitparity.reference.recipes.table import recipe as get_recipe
from bitparity.reports.model.record import Line

SCALE_PLACES = {
    "accumulator": "each block's sum is scaled in float32",
    "operands": "each element is scaled and rounded to bfloat16 before the product",
}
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


@dataclass(frozen=True, kw_only=True)
class BlockScaledGemm(Gemm):
    a: Blocks
    b: Blocks
    d_format: Format
    code_layout: Layout
    scale_layout: Layout
    scale_applied: str
    padding: str

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        a_name = options.take("recipe", "fp8_1x128.deepgemm", _read_recipe)
        tiled = a_name.replace("1x128", "128x128")
        tiled = tiled if tiled in RECIPES else f"{tiled.partition('.')[0]}.deepgemm"
        b_name = options.take("b_recipe", tiled if "1x128" in a_name else a_name, _read_recipe)
        a, b = Blocks.of("recipe", a_name), Blocks.of("b_recipe", b_name)
        if (a.columns, a.has_tensor_scale) != (b.columns, b.has_tensor_scale) or a.rows > 1:
            raise InputError(
                f"recipe is {a_name!r} and b_recipe is {b_name!r}; they must scale K alike, and "
                "a needs a scale for each row."
            )
        code_layout = options.layout("code_layout", "nibbles")
        one_of("code_layout", code_layout.name, ("nibbles", "nibbles_high_first", "row_major"))
        scale_layout = options.layout("scale_layout", "row_major")
        if scale_layout.bits and not (scale_layout.holds(a.scale) and scale_layout.holds(b.scale)):
            raise InputError(f"scale_layout is {scale_layout.name!r}, which holds no such scales.")
        place = options.choice("scale_applied", "accumulator", SCALE_PLACES)
        kind, block = ("fp8", a.columns) if place == "accumulator" else ("bf16", 0)
        formats = (a.element, b.element, a.scale, b.scale) if block else ()
        depth, rows = (
            math.lcm(16, a.columns * scale_layout.shape_multiple[1]),
            scale_layout.shape_multiple[0],
        )
        grouping = options.take("experts", False, _read_grouping)
        if grouping and rows > 1:
            raise InputError(f"an expert may have any number of rows, and the scales need {rows}.")
        return {
            "a": a,
            "b": b,
            "d_format": get_format(options.out_dtype()),
            "code_layout": code_layout,
            "scale_layout": scale_layout,
            "scale_applied": place,
            "experts": bool(grouping),
            "padding": options.padding(),
            "epilogue": read_activation(options),
            "summation": read_summation(options, kind, block, formats),
            "multiples": (rows, math.lcm(16, rows * b.rows if rows > 1 else 1), depth),
        }

    @property
    def _inputs(self) -> dict[str, tuple[Format, Axes, Layout | None]]:
        def codes(blocks: Blocks) -> Layout | None:
            return self.code_layout if blocks.element.bits == 4 else None

        block = ("k", self.a.columns)
        inputs: dict[str, tuple[Format, Axes, Layout | None]] = {
            "a": (self.a.element, (M, K), codes(self.a)),
            "b": (self.b.element, (N, K), codes(self.b)),
            "a_scale": (self.a.scale, (M, block), self.scale_layout),
            "b_scale": (self.b.scale, (("n", self.b.rows), block), self.scale_layout),
        }
        if self.a.has_tensor_scale:
            inputs |= dict.fromkeys(("a_decode_scale", "b_decode_scale"), (FLOAT32, (), None))
        if self.epilogue.bias:
            inputs["bias"] = self.d_format, (N,), None
        return inputs

    @property
    def axes(self) -> dict[str, Axes]:
        own = {name: axes for name, (_, axes, _) in self._inputs.items()}
        return own | {"rows": ()} if self.experts else own

    @property
    def stacks(self) -> bool:
        return self.experts or self.scale_layout.rows_lead

    @property
    def input_ports(self) -> tuple[Port, ...]:
        def text(format: Format, axes: Axes, layout: Layout | None) -> str:
            sizes = [f"{at.upper()} / {each}" if each > 1 else at.upper() for at, each in axes]
            shape = f"[{', '.join(['E'] * self.experts + sizes)}]".replace("[]", "0-d")
            if format.bits < 8:
                return wording.stored_text(format, shape, layout)
            placed = f", {layout.name}" if layout and layout.name != "row_major" else ""
            return f"{format.dtype} {shape}{placed}"

        ports = [Port(name, text(*entry)) for name, entry in self._inputs.items()]
        return (*ports, *[Port("rows", "int32 [E]: how many rows each expert has")] * self.experts)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("d", f"{self.d_format.dtype} [{'E, ' * self.experts}M, N]"),)

    def explain(self) -> list[Section]:
        scaled = "(a * a_scale) @ (b * b_scale).T"
        scaled += " * a_decode_scale * b_decode_scale" * self.a.has_tensor_scale
        model, place = self.summation.model(self.summed_dtype({})), SCALE_PLACES[self.scale_applied]
        if model and model.block_scaled:
            place = "the tensor core applies the block scales"
        lines = [*self.epilogue.formulas(scaled, "d"), f"Here {place}."]
        if "rows" in (port.name for port in self.input_ports):
            rest = "are zero" if self.padding == "zero" else "may hold anything"
            lines.append(f"Past an expert's own rows, those of d {rest}, in an empty expert too.")
        return [
            ("Arithmetic", lines),
            *self.acceptance(self.summed_dtype({})),
            ("Layout of the scales", wording.layout_facts(self.scale_layout)),
            (
                "Source",
                ["deepseek-ai/DeepGEMM, for 1x128 and experts; OCP Microscaling Formats 1.0"],
            ),
        ]

    def formats(self, dtype: DType) -> tuple[Format, Format]:
        return self.a.element, self.b.element

    def summed_dtype(self, inputs: Inputs) -> DType:
        return _BFLOAT16 if self.scale_applied == "operands" else np.dtype(self.a.element.dtype)

    def out_format(self, inputs: Inputs) -> Format:
        return self.d_format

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
                wide[f"{name}_decode_scale"] = np.asarray(
                    draft.factors() * 2.0**exponent, np.float32
                )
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

    def stacked(self, each: list[Inputs], shape: Shape) -> Inputs:
        return experts.stacked(each, shape) if self.experts else each[0]

    def cuts(self, inputs: Inputs, grain: tuple[int, int]) -> list[Cut]:
        cuts = super().cuts(inputs, grain)
        return experts.cuts(cuts) if self.experts else cuts

    def depth_of(self, shape: Shape) -> int:
        return shape[-1] * (2 if self.a.element.bits == self.code_layout.bits == 4 else 1)

    def argument(self, name: str, values: Array) -> Array:
        format, _, layout = self._inputs[name]
        codes = encode(values, format) if format.bits < 8 else as_given(values, format)
        if layout is None:
            return codes
        return pack(codes.view(np.uint8) if layout.bits else codes, layout)

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        given = (self.argument(name, inputs[name]) for name in self._inputs)
        return (*given, *[inputs.get("rows", np.zeros(0))] * self.experts)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = dict(zip(self.axes, map(np.asarray, arguments), strict=True))
        sizes = {}
        for name, axis in (("b", "n"), ("a", "m")):
            self.require_rank(name, given[name].shape)
            *leading, sizes[axis], depth = given[name].shape
            layout = self._inputs[name][2]
            sizes["k"] = depth * 8 // ((layout and layout.bits) or 8)
        if sizes["k"] % self.a.columns:
            raise WrongSignature(f"K is {sizes['k']}, not a multiple of {self.a.columns}")
        for name, (format, axes, layout) in self._inputs.items():
            if layout not in (None, get_layout("row_major")):
                shape = (*leading, *(ceil_div(sizes[at], each) for at, each in axes))
                given[name] = unpacked(name, given[name], get_layout(layout), shape)
            given[name] = as_logical(name, given[name], format)
        inputs = self.require_shapes(given)
        if self.experts:
            experts.require_rows(inputs["rows"], sizes["m"])
        return inputs

    def problem(self, inputs: Inputs) -> Problem:
        def operand(name: str, blocks: Blocks) -> Operand:
            values, scales = inputs[name], inputs[f"{name}_scale"]
            if self.scale_applied == "accumulator":
                return Operand(as_given(values, blocks.element), blocks.columns, scales)
            with np.errstate(all="ignore"):
                scaled = values * np.repeat(scales, blocks.columns, axis=1)
                return Operand(rounded(scaled, get_format(_BFLOAT16)).view(_BFLOAT16))

        names = {"a_scale": "a_decode_scale", "b_scale": "b_decode_scale", "bias": "bias"}
        rest = {field: inputs[name] for field, name in names.items() if name in inputs}
        return Problem(operand("a", self.a), operand("b", self.b), **rest)

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        if not self.experts:
            return super().expected(inputs)
        return {"d": experts.expected(self._single, inputs)}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        if not self.experts:
            return super().compare(inputs, actual)
        return experts.compare(self._single, inputs, actual["d"], self.padding)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        if not self.experts:
            return super().trace(inputs, output, index)
        return self._single.trace(experts.one_of_them(inputs, index[0]), output, index[1:])

    @property
    def _single(self) -> "BlockScaledGemm":
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(BlockScaledGemm(**own), experts=False)


def _read_grouping(value: object) -> bool | str:
    return value if isinstance(value, bool) else one_of("experts", value, ("contiguous",))


def _read_recipe(value: object) -> str:
    """A family, such as "mxfp4", stands for its first recipe: a GEMM cannot tell them apart."""
    family = {"mxfp8": "mxfp8_e4m3"}.get(str(value), str(value))
    members = sorted(
        (n for n in RECIPES if n.startswith(f"{family}.")), key=lambda n: "deepgemm" not in n
    )
    return get_recipe(members[0] if members else str(getattr(value, "name", value))).name
