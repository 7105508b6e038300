"""`gemm/weight_only`: 16-bit activations times packed integer weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.legacy import Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Inputs, limits, narrow
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.gemm.arguments import unpacked
from bitparity.conformance.ops.gemm.base import Axes, Gemm, K, M, N
from bitparity.conformance.ops.gemm.drafts import Draft, Factors
from bitparity.conformance.ops.gemm.options import read_activation, read_summation
from bitparity.conformance.ops.gemm.sums.epilogue import rounded
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, operand_kind
from bitparity.reference.layouts.packing import pack
from bitparity.reference.layouts.record import Layout

SCALE_PLACES = {
    "weights": "each weight is scaled and rounded to x's type before the product",
    "weights_then_zero": "each weight is scaled and rounded, and rounded again with its zero",
    "accumulator": "the scale multiplies the float32 sum, so no weight is rounded",
    "output": "the sum is rounded to x's type, then scaled and rounded again",
}
_DTYPES = ("float16", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class WeightOnlyGemm(Gemm):
    """Logical codes are [K, N]. Scales and zero points are [groups, N], with one group if none."""

    layout: Layout
    scale_layout: Layout
    zero_layout: Layout
    group: int | None
    zero_points: str | None
    scale_applied: str

    takes_values: ClassVar[bool] = True

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        layouts = {
            "layout": options.layout("layout", "ft.sm80.int4"),
            "scale_layout": options.layout("scale_layout", "row_major"),
            "zero_layout": options.layout("zero_layout", "row_major"),
        }
        group = options.take("group", None, _read_group)
        zero_points = options.take("zero_points", None, _read_zero_points)
        _require_roles(layouts, zero_points)
        place = options.choice("scale_applied", "weights", SCALE_PLACES)
        if place == "output" and (group or zero_points == "float"):
            raise InputError(
                "scale_applied is 'output', which needs one scale per column and no float zeros."
            )
        if place == "weights_then_zero" and zero_points != "float":
            raise InputError("scale_applied is 'weights_then_zero'; declare zero_points='float'.")
        summation = read_summation(options, "fp16", (group or 0) * (place == "accumulator"))
        if place == "accumulator" and zero_points == "float" and summation.fixes_bits("fp16"):
            raise InputError(
                "no model says how float zeros join an accumulator; declare split_k='any', or "
                "leave the accumulation out."
            )
        depth = math.lcm(16, layouts["layout"].shape_multiple[0], group or 1)
        return {
            **layouts,
            "group": group,
            "zero_points": zero_points,
            "scale_applied": place,
            "epilogue": replace(read_activation(options), rounds_before_scaling=place == "output"),
            "summation": summation,
            "multiples": (
                1,
                math.lcm(16, *(each.shape_multiple[1] for each in layouts.values())),
                depth,
            ),
        }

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

    @property
    def dtypes(self) -> tuple[str, ...]:
        models = ACCUMULATIONS.get(str(self.summation.accumulation))
        return tuple(name for name in _DTYPES if not models or operand_kind(name) in models)

    @property
    def axes(self) -> dict[str, Axes]:
        per_group: Axes = (("k", self.group) if self.group else ("", 1), N)
        return {
            "x": (M, K),
            "weight": (K, N),
            "scales": per_group,
            **({"zero_points": per_group} if self.zero_points else {}),
            **({"bias": (("", 1), N)} if self.epilogue.bias else {}),
        }

    @property
    def input_ports(self) -> tuple[Port, ...]:
        def placed(what: str, layout: Layout) -> str:
            shape = f"[K / {self.group}, N]" if self.group else "[N]"
            return f"{what} {shape}" + f", in {layout.name}" * (layout.name != "row_major")

        bits, is_flat = self.element.bits, len(self.layout.dimensions) == 1
        word = "int8" if self.layout.word == "uint8" else self.layout.word
        nominal = f" [K, N{f' / {8 // bits}' if bits < 8 else ''}]" * is_flat
        nominal = " [N, K]" if self.layout.name == "column_major" else nominal
        zeros = "x's type" if self.zero_points == "float" else f"{self.element.name} codes"
        texts = {
            "x": "float16 or bfloat16 [M, K]",
            "weight": f"{word}{nominal}: {self.element.name} codes [K, N] in {self.layout.name}",
            "scales": placed("x's type", self.scale_layout),
            "zero_points": placed(zeros, self.zero_layout),
            "bias": "x's type [N]",
        }
        return tuple(Port(name, texts[name]) for name in self.axes)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("y", "x's type [M, N]"),)

    def explain(self) -> list[Section]:
        code = f"(code - {self.centre})" if self.centre else "code"
        weight = {
            None: f"{code} * scale",
            "integer": "(code - zero_point) * scale",
            "float": f"{code} * scale + zero_point",
        }[self.zero_points]
        rules = [f"w = {weight}: {SCALE_PLACES[self.scale_applied]}."]
        return [
            ("Arithmetic", rules + self.epilogue.formulas("x @ w", "y")),
            *self.acceptance("fp16"),
            ("Layout", wording.layout_facts(self.layout)),
            ("Source", ["NVIDIA/FasterTransformer fpA_intB_gemm @df4a753"]),
        ]

    def formats(self, dtype: DType) -> tuple[Format, Format]:
        return get_format(dtype), replace(self.element, signed=True)

    def summed_dtype(self, inputs: Inputs) -> DType:
        return inputs["x"].dtype

    def out_format(self, inputs: Inputs) -> Format:
        return get_format(inputs["x"].dtype)

    def assemble(self, draft: Draft) -> Inputs:
        format, (_, columns, depth) = draft.formats[0], draft.sizes
        dtype, groups = np.dtype(format.dtype), depth // self.group if self.group else 1
        # No scale is subnormal, and no weight overflows.
        exponent = min(max(draft.exponent, format.emin), format.emax - 11)
        scales = draft.factors(columns, groups).T * 2.0**exponent
        inputs = {
            "x": draft.a.astype(dtype),
            "weight": (draft.b.T + self.centre).astype(self.element.code_dtype),
            "scales": scales.astype(dtype),
        }
        varies = draft.varying is not Factors.EQUAL
        if self.zero_points == "integer":
            least, most = self.element.code_range
            # GPTQ's first format cannot store the lowest.
            least -= min(self.zero_layout.offset, 0)
            zeros = draft.generator.integers(least, most, scales.shape, endpoint=True)
            inputs["zero_points"] = np.where(varies, zeros, self.centre).astype(
                self.element.code_dtype
            )
        elif self.zero_points:
            steps = draft.generator.integers(-3, 4, scales.shape) * varies
            inputs["zero_points"] = (
                steps * draft.factors(columns, groups).T * 2.0**exponent
            ).astype(dtype)
        if self.epilogue.bias:
            inputs["bias"] = draft.addends(format, 1, columns).astype(dtype)
        return inputs

    def lowest_scales(self, inputs: Inputs) -> Inputs | None:
        dtype, scales = inputs["x"].dtype, inputs["scales"]
        steps = np.arange(scales.size).reshape(scales.shape) % 7
        # Subnormal in float16. In bfloat16 they would be subnormal in the accumulator too.
        lowest = max(limits(dtype)[0], 2.0**-100)
        return inputs | {
            "x": inputs["x"] * dtype.type(256),
            "scales": narrow(steps * lowest, dtype),
        }

    def packed(self, codes: Array) -> Array:
        """Bytes are int8, and a flat buffer keeps the weights' shape, as in FasterTransformer."""
        buffer = pack(codes, self.layout)
        if self.layout.name == "column_major":
            buffer = buffer.reshape(codes.T.shape)
        elif buffer.ndim == 1 and buffer.itemsize == 1:
            buffer = buffer.reshape(len(codes), codes.shape[1] * self.element.bits // 8)
        return buffer.view(np.int8) if buffer.itemsize == 1 else buffer

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        given = inputs | {"weight": self.packed(inputs["weight"])}
        for name, layout in (("scales", self.scale_layout), ("zero_points", self.zero_layout)):
            if name in inputs:
                buffer = pack(inputs[name], layout)
                given[name] = buffer if self.group else buffer.reshape(-1)
        if "bias" in inputs:
            given["bias"] = inputs["bias"][0]
        return tuple(given[name] for name in self.axes)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = super().inputs_from(arguments)
        x, buffer, scales = given["x"], given["weight"], given["scales"]
        groups = max(x.shape[1] // (self.group or x.shape[1] or 1), 1)
        shape = (groups, scales.size // groups)
        signed = self.element.signed
        given["weight"] = unpacked("weight", buffer, self.layout, (x.shape[1], shape[1]), signed)
        for name, layout in (("scales", self.scale_layout), ("zero_points", self.zero_layout)):
            if name in given and layout.name != "row_major":
                given[name] = unpacked(name, given[name], layout, shape, signed)
        for name in ("scales", "bias", *["zero_points"] * (self.zero_points == "float")):
            if name in given and given[name].dtype != x.dtype:
                raise WrongSignature(f"{name} has dtype {given[name].dtype}, and x has {x.dtype}")
        return self.require_shapes(given)

    def problem(self, inputs: Inputs) -> Problem:
        x, codes = inputs["x"], inputs["weight"].T.astype(np.float32)
        block = self.group or max(x.shape[1], 1)
        scales = inputs["scales"].T.astype(np.float32)
        centres, zeros = np.full(scales.shape, self.centre, np.float32), None
        if self.zero_points == "integer":
            centres = inputs["zero_points"].T.astype(np.float32)
        elif self.zero_points:
            zeros = inputs["zero_points"].T.astype(np.float32)
        rest = {"bias": inputs["bias"].astype(np.float32)} if "bias" in inputs else {}

        def spread(per_group: Array) -> Array:
            return np.repeat(per_group, block, axis=1)[:, : x.shape[1]]

        def in_type(values: Array) -> Array:
            return rounded(values, get_format(x.dtype)).view(x.dtype)

        with np.errstate(all="ignore"):
            if self.scale_applied.startswith("weights"):
                weights = (codes - spread(centres)).astype(np.float64) * spread(scales)
                if self.scale_applied == "weights_then_zero":
                    weights = in_type(weights).astype(np.float64)
                weights = in_type(weights if zeros is None else weights + spread(zeros))
                return Problem(Operand(x), Operand(weights), **rest)
            if zeros is not None or self.summation.fixes_bits(x.dtype) or not centres.any():
                codes, offsets = codes - spread(centres), zeros
            else:
                # A kernel may multiply by the codes as they are, and subtract the rest later.
                offsets = np.asarray(-centres.astype(np.float64) * (scales if self.group else 1))
        if self.group or zeros is not None:
            return Problem(
                Operand(x), Operand(codes.astype(x.dtype), block, scales, offsets), **rest
            )
        weight = Operand(codes.astype(x.dtype), block, None, offsets)
        return Problem(Operand(x), weight, b_scale=scales.T, **rest)


def _read_group(value: object) -> int | None:
    if value is None or value == -1:
        return None
    if whole_number("group", value, 16, 1 << 14) % 16:
        raise InputError(f"group is {value!r}; give a multiple of 16, or None for whole columns.")
    return whole_number("group", value, 16)


def _read_zero_points(value: object) -> str | None:
    if value is None or isinstance(value, bool):
        return "integer" if value else None
    return one_of("zero_points", value, ("integer", "float"))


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
    if zeros.bits and not (
        zero_points == "integer" and zeros.bits == (weights.bits or 8) and is_alike
    ):
        raise InputError(
            f"zero_layout is {zeros.name!r}, which needs zero_points='integer' and weights of "
            f"{zeros.format.name}."
        )
