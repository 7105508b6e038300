"""`gemm/weight_only`: 16-bit activations times packed integer weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.options import LayoutName, Options, choice, read_by
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, limits, narrow
from bitparity.conformance.core.ports import Axis, Port, Sizes
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.operands import Draft, Factors
from bitparity.conformance.ops.gemm.options import GemmOptions
from bitparity.conformance.ops.gemm.ports import GemmSignature, PackedPort, unpacked
from bitparity.conformance.ops.gemm.sums.epilogue import rounded
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, operand_kind
from bitparity.reference.layouts.packing import pack
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout

SCALE_PLACES = {
    "weights": "each weight is scaled and rounded to x's type before the product",
    "weights_then_zero": "each weight is scaled and rounded, and rounded again with its zero",
    "accumulator": "the scale multiplies the float32 sum, so no weight is rounded",
    "output": "the sum is rounded to x's type, then scaled and rounded again",
}
_DTYPES = ("float16", "bfloat16")


def _read_group(name: str, value: object) -> int | None:
    if value is None or value == -1:
        return None
    if whole_number("group", value, 16, 1 << 14) % 16:
        raise InputError(f"group is {value!r}; give a multiple of 16, or None for whole columns.")
    return whole_number("group", value, 16)


def _read_zero_points(name: str, value: object) -> str | None:
    if value is None or isinstance(value, bool):
        return "integer" if value else None
    return one_of("zero_points", value, ("integer", "float"))


class _WeightOptions(Options):
    layout: LayoutName = "ft.sm80.int4"
    scale_layout: LayoutName = "row_major"
    zero_layout: LayoutName = "row_major"
    group: Annotated[int | None, read_by(_read_group)] = None
    zero_points: Annotated[str | None, read_by(_read_zero_points)] = None
    scale_applied: Annotated[str, choice(SCALE_PLACES)] = "weights"


class WeightOnlyOptions(GemmOptions, _WeightOptions):
    def layouts(self) -> dict[str, Layout]:
        names = ("layout", "scale_layout", "zero_layout")
        return {name: get_layout(getattr(self, name)) for name in names}


class _Weights(Port):
    """Bytes are int8, and a flat buffer keeps the weights' rows, as in FasterTransformer."""

    format: Format
    layout: Layout

    @property
    def _is_flat(self) -> bool:
        return len(self.layout.dimensions) == 1 and self.layout.word == "uint8"

    def describe(self) -> str:
        word = "int8" if self.layout.word == "uint8" else self.layout.word
        per_byte = f" / {8 // self.format.bits}" if self.format.bits < 8 else ""
        shape = " [N, K]" if self.transposed else f" [K, N{per_byte}]" if self._is_flat else ""
        each = ", for each expert" if "experts" in self.dims else ""
        return f"{word}{shape}: {self.format.name} codes [K, N] in {self.layout.name}{each}"

    def argument(self, logical: Array, sizes: Sizes) -> Array:
        buffer, (depth, columns) = pack(logical, self.layout), logical.shape
        if self.transposed:
            buffer = buffer.reshape(columns, depth)
        elif self._is_flat:
            buffer = buffer.reshape(depth, columns * self.format.bits // 8)
        return buffer.view(np.int8) if buffer.itemsize == 1 else buffer

    def sizes_in(self, argument: Array) -> Sizes:
        if self.transposed:
            columns, depth = argument.shape[-2:]
        elif self._is_flat or self.layout.keeps_rows:
            depth, words = argument.shape[-2:]
            columns = words * 8 * self.layout.word_bytes // self.format.bits
        else:
            try:
                depth, columns = self.layout.unpacked_shape(argument.shape)[-2:]
            except InputError:
                # A padded buffer does not tell, but x and y do.
                return {}
        return {"K": (depth,), "N": (columns,)}

    def read(self, argument: Array, sizes: Sizes) -> Array:
        return unpacked(self.name, argument, self.layout, self.shape(sizes), self.format.signed)


class _Signature(GemmSignature):
    def sizes_in(self, arguments: Sequence[Array]) -> Sizes:
        """Somebody else's weights may have any shape, so the scales give N."""
        x, _, scales, *_ = arguments
        if x.dtype.name not in self.dtypes:
            raise WrongSignature(f"x has dtype {x.dtype}, not one of {', '.join(self.dtypes)}")
        sizes = self.inputs[0].sizes_in(x)
        for port, each in zip(self.inputs, arguments, strict=True):
            if port.like and each.dtype != x.dtype:
                raise WrongSignature(f"{port.name} has dtype {each.dtype}, and x has {x.dtype}")
        groups, _ = self.port("scales").shape(sizes | {"N": (0,)})
        return sizes | {"N": (scales.size // max(groups, 1),)}


@operation("gemm", ["weight_only"])
@dataclass(frozen=True, kw_only=True)
class WeightOnlyGemm(Gemm):
    """Logical codes are [K, N]. Scales and zero points are [groups, N], with one group if none."""

    options: WeightOnlyOptions

    @classmethod
    def of(cls, name: str, options: WeightOnlyOptions) -> "WeightOnlyGemm":
        layouts, group, zero_points = options.layouts(), options.group, options.zero_points
        _require_roles(layouts, zero_points)
        place = options.scale_applied
        if place == "output" and (group or zero_points == "float"):
            raise InputError(
                "scale_applied is 'output', which needs one scale per column and no float zeros."
            )
        if place == "weights_then_zero" and zero_points != "float":
            raise InputError("scale_applied is 'weights_then_zero'; declare zero_points='float'.")
        summation = options.summation("fp16", group or 0 if place == "accumulator" else 0)
        if place == "accumulator" and zero_points == "float" and summation.fixes_bits("fp16"):
            raise InputError(
                "no model says how float zeros join an accumulator; declare split_k='any', or "
                "leave the accumulation out."
            )
        depth = math.lcm(16, layouts["layout"].shape_multiple[0], group or 1)
        multiples = 1, math.lcm(16, *(each.shape_multiple[1] for each in layouts.values())), depth
        epilogue = options.epilogue()
        return cls(
            name=name, options=options, summation=summation, epilogue=epilogue, multiples=multiples
        )

    @property
    def layout(self) -> Layout:
        return get_layout(self.options.layout)

    @property
    def element(self) -> Format:
        """The codes. They are signed unless the layout says otherwise."""
        bits, signed = self.layout.bits or 8, self.layout.signed is not False
        name = f"{'' if signed else 'u'}int{bits}"
        return Format(name=name, bits=bits, kind="integer", signed=signed, source="")

    @property
    def centre(self) -> int:
        """The code of zero, where no integer zero point says otherwise."""
        return 0 if self.element.signed else 1 << (self.element.bits - 1)

    @cached_property
    def single(self) -> GemmSignature:
        options, (layout, scale_layout, zero_layout) = self.options, self.options.layouts().values()
        per_group = Axis("K", options.group) if options.group else None, "N"
        by_column = layout.name == "column_major"
        inputs = [
            Port("x", ("M", "K")),
            _Weights("weight", ("K", "N"), self.element, layout=layout, transposed=by_column),
            PackedPort("scales", per_group, like="x", layout=scale_layout),
        ]
        if options.zero_points == "integer":
            inputs.append(PackedPort("zero_points", per_group, self.element, layout=zero_layout))
        elif options.zero_points:
            inputs.append(PackedPort("zero_points", per_group, like="x", layout=zero_layout))
        if self.epilogue.bias:
            inputs.append(PackedPort("bias", (None, "N"), like="x"))
        models = ACCUMULATIONS.get(str(self.summation.accumulation))
        return _Signature(
            dims=self.dims,
            inputs=tuple(inputs),
            outputs=(Port("y", ("M", "N"), like="x"),),
            dtypes=tuple(name for name in _DTYPES if not models or operand_kind(name) in models),
            operands=2,
        )

    def explain(self) -> list[Section]:
        code = f"(code - {self.centre})" if self.centre else "code"
        weight = {
            None: f"{code} * scale",
            "integer": "(code - zero_point) * scale",
            "float": f"{code} * scale + zero_point",
        }[self.options.zero_points]
        rules = [f"w = {weight}: {SCALE_PLACES[self.options.scale_applied]}."]
        return [
            ("Arithmetic", rules + self.epilogue.formulas("x @ w", "y")),
            *self.acceptance(np.dtype(np.float16)),
            ("Layout", wording.layout_facts(self.layout)),
            ("Source", ["NVIDIA/FasterTransformer fpA_intB_gemm @df4a753"]),
        ]

    def summed_dtype(self, inputs: Inputs) -> DType:
        return inputs["x"].dtype

    def assemble(self, draft: Draft) -> Inputs:
        format, (_, columns, depth) = draft.formats[0], draft.sizes
        dtype, group = np.dtype(format.dtype), self.options.group
        groups = depth // group if group else 1
        # No scale is subnormal, and no weight overflows.
        exponent = min(max(draft.exponent + draft.shifts[1], format.emin), format.emax - 11)
        scales = draft.factors(columns, groups).T * 2.0**exponent
        inputs = {
            "x": draft.a.astype(dtype),
            "weight": (draft.b.T + self.centre).astype(self.element.code_dtype),
            "scales": scales.astype(dtype),
        }
        varies = draft.varying is not Factors.EQUAL
        if self.options.zero_points == "integer":
            least, most = self.element.code_range
            # GPTQ's first format cannot store the lowest.
            least -= min(get_layout(self.options.zero_layout).offset, 0)
            zeros = draft.generator.integers(least, most, scales.shape, endpoint=True)
            zeros = np.where(varies, zeros, self.centre)
            inputs["zero_points"] = zeros.astype(self.element.code_dtype)
        elif self.options.zero_points:
            steps = draft.generator.integers(-3, 4, scales.shape) * varies
            offsets = steps * draft.factors(columns, groups).T * 2.0**exponent
            inputs["zero_points"] = offsets.astype(dtype)
        if self.epilogue.bias:
            inputs["bias"] = draft.addends(format, 1, columns).astype(dtype)
        return inputs

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        yield from super().cases(check, plan)
        if check == "boundaries":
            # A quantiser that maps each group's peak to the lowest code gives such scales.
            inputs = self.ordinary(plan.plain_shape(), plan.dtype)
            signs = fixed_generator().choice([-1, 1], inputs["scales"].shape).astype(plan.dtype)
            yield Case("scales of both signs", inputs | {"scales": inputs["scales"] * signs})

    def lowest_scales(self, inputs: Inputs) -> Inputs | None:
        dtype, scales = inputs["x"].dtype, inputs["scales"]
        steps = np.arange(scales.size).reshape(scales.shape) % 7
        # Subnormal in float16. In bfloat16 they would be subnormal in the accumulator too.
        lowest = max(limits(dtype)[0], 2.0**-100)
        return inputs | {
            "x": inputs["x"] * dtype.type(256),
            "scales": narrow(steps * lowest, dtype),
        }

    def problem(self, inputs: Inputs, summation: Summation) -> Problem:
        group, place = self.options.group, self.options.scale_applied
        x, codes = inputs["x"], inputs["weight"].T.astype(np.float32)
        block = group or max(x.shape[1], 1)
        scales = inputs["scales"].T.astype(np.float32)
        centres, zeros = np.full(scales.shape, self.centre, np.float32), None
        if self.options.zero_points == "integer":
            centres = inputs["zero_points"].T.astype(np.float32)
        elif self.options.zero_points:
            zeros = inputs["zero_points"].T.astype(np.float32)
        rest: dict[str, Any] = {"rounds_before_scaling": place == "output"}
        if "bias" in inputs:
            rest["bias"] = inputs["bias"].astype(np.float32)

        def spread(per_group: Array) -> Array:
            return np.repeat(per_group, block, axis=1)[:, : x.shape[1]]

        def in_type(values: Array) -> Array:
            return rounded(values, get_format(x.dtype)).view(x.dtype)

        with np.errstate(all="ignore"):
            if place.startswith("weights"):
                weights = (codes - spread(centres)).astype(np.float64) * spread(scales)
                if place == "weights_then_zero":
                    weights = in_type(weights).astype(np.float64)
                weights = in_type(weights if zeros is None else weights + spread(zeros))
                return Problem(Operand(x), Operand(weights), **rest)
            if zeros is not None or summation.fixes_bits(x.dtype) or not centres.any():
                codes, offsets = codes - spread(centres), zeros
            else:
                # A kernel may multiply by the codes as they are, and subtract the rest later.
                offsets = np.asarray(-centres.astype(np.float64) * (scales if group else 1))
        if group or zeros is not None:
            weight = Operand(codes.astype(x.dtype), block, scales, offsets)
            return Problem(Operand(x), weight, **rest)
        weight = Operand(codes.astype(x.dtype), block, None, offsets)
        return Problem(Operand(x), weight, b_scale=scales.T, **rest)


def _require_roles(layouts: dict[str, Layout], zero_points: str | None) -> None:
    weights, scales, zeros = layouts.values()
    if weights.role not in ("weights", "codes", "any") or weights.item:
        raise InputError(f"layout is {weights.name!r}, which holds {weights.role}, not weights.")
    for name, layout in list(layouts.items())[1:]:
        if layout.tile[0] > 1 or layout.tile != layout.shape_multiple:
            raise InputError(
                f"{name} is {layout.name!r}; give one that takes any [groups, N] as it is."
            )
    if scales.bits:
        raise InputError(f"scale_layout is {scales.name!r}, which holds bit fields, not scales.")
    is_alike = zeros.signed in (None, weights.signed is not False)
    is_as_wide = zeros.bits == (weights.bits or 8)
    if zeros.bits and not (zero_points == "integer" and is_as_wide and is_alike):
        raise InputError(
            f"zero_layout is {zeros.name!r}, which needs zero_points='integer' and weights of "
            f"{zeros.format.name}."
        )
