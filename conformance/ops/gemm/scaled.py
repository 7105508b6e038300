"""`gemm/fp8` and `gemm/int8`: a product under one scale and zero point for each tensor or row."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.options import (
    VALUE_DTYPES,
    Flag,
    Options,
    choice,
    default_after,
    read_after,
    read_by,
)
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, INT32
from bitparity.conformance.core.registry import operation
from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.operands import Draft, Factors
from bitparity.conformance.ops.gemm.options import GemmOptions, format_choice, read_format
from bitparity.conformance.ops.gemm.ports import GemmSignature, ValuePort, as_given
from bitparity.conformance.ops.gemm.sums import tf32
from bitparity.conformance.ops.gemm.sums.epilogue import Epilogue
from bitparity.conformance.ops.gemm.sums.gates import allowed_for
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import operand_kind

_OPERAND_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "fp16", "bf16", "tf32", "fp32")
# Whether a and b are stored with K first.
_FORMS = {"TN": (False, False), "NN": (False, True), "NT": (True, True)}
# What a's scale covers, and what b's does.
_SCALES = {
    "tensor": ("tensor", "tensor"),
    "row": ("row", "row"),
    "row_tensor": ("row", "tensor"),
    "tensor_row": ("tensor", "row"),
    "none": ("none", "none"),
}
_ZERO_POINTS = ("a_zero_point", "b_zero_point")
# Up to this K, no zero point that is drawn takes a sum past int32.
_SHALLOW = 1 << 14
_ORDER_OPTIONS = ("promote_every", "split_k_dtype", "split_k", "split_k_tile")


def _format_of(name: str) -> Format:
    return INT32 if name == "int32" else get_format(name.replace("tf32", "fp32"))


def _read_out_dtype(value: object, given: dict[str, Any]) -> str:
    others = ("int32",) if given["subject"] == "int8" else ("e4m3fn", "e5m2")
    return read_format("out_dtype", value, (*VALUE_DTYPES, *others))


def _read_form(name: str, value: object) -> str:
    if value == "TT":
        raise InputError("form is 'TT', which TransformerEngine refuses; use TN, NN or NT.")
    return one_of(name, value, _FORMS)


def _usual_scales(given: dict[str, Any]) -> str:
    is_scaled = _format_of(given["a_format"]).bits == 8 and given["out_dtype"] != "int32"
    return "tensor" if is_scaled else "none"


def _usual_bias_dtype(given: dict[str, Any]) -> str:
    own = str(given["out_dtype"])
    return own if own in VALUE_DTYPES else "float32" if own == "int32" else "bfloat16"


def _usual_tf32_rounding(given: dict[str, Any]) -> str:
    """To a library TF32 is a permission, so without a model it may round in any way."""
    is_modelled = given["accumulation"] not in (None, "float32") and given["split_k"] != "any"
    return "toward_zero" if is_modelled else "any"


def _zero_points(draft: Draft, name: str, shape: Shape) -> Array:
    """Of the operand's own size. That of a row of a may lie outside int8, as vLLM's do."""
    is_a = name == "a_zero_point"
    top = min(np.abs(draft.a if is_a else draft.b).max(initial=1), 127)
    reach = 0.25 if draft.sizes[2] > _SHALLOW else 2 if is_a and shape else 1
    sizes = draft.generator.integers(1, max(int(top * reach), 1), shape, endpoint=True)
    return np.asarray(sizes * draft.generator.choice([-1, 1], shape))


class _OperandOptions(Options):
    a_format: Annotated[str, format_choice(_OPERAND_FORMATS)] = default_after(
        lambda given: "int8" if given["subject"] == "int8" else "e4m3fn"
    )
    b_format: Annotated[str, format_choice(_OPERAND_FORMATS)] = default_after(
        lambda given: given["a_format"]
    )
    out_dtype: Annotated[str, read_after(_read_out_dtype)] = "float32"
    scales: Annotated[str, choice(_SCALES)] = default_after(_usual_scales)
    a_zero_point: Annotated[str, choice(("none", "tensor", "row"))] = "none"
    b_zero_point: Annotated[str, choice(("none", "tensor", "row"))] = "none"
    form: Annotated[str, read_by(_read_form)] = "TN"


class ScaledOptions(GemmOptions, _OperandOptions):
    gradient: Flag = False
    accumulate: Flag = False
    bias_dtype: Annotated[str, format_choice(VALUE_DTYPES)] = default_after(_usual_bias_dtype)
    tf32_rounding: Annotated[str, choice(tf32.ROUNDINGS)] = default_after(_usual_tf32_rounding)

    def inapplicable(self) -> tuple[str, ...]:
        if self.subject == "int8":
            return ("a_format", "b_format", *_ORDER_OPTIONS, "tf32_rounding")
        return _ZERO_POINTS if self.a_format == "tf32" else (*_ZERO_POINTS, "tf32_rounding")

    @property
    def zero_points(self) -> list[str]:
        return [name for name in _ZERO_POINTS if getattr(self, name) != "none"]

    def epilogue(self) -> Epilogue:
        epilogue = replace(
            super().epilogue(),
            saves_pre_activation=self.activation.endswith("gelu") and not self.gradient,
            side_format=get_format(self.bias_dtype),
        )
        adds_to_output = self.accumulate or self.bias_applied != "before_rounding"
        if _format_of(self.out_dtype).bits == 8 and adds_to_output:
            raise InputError(
                f"out_dtype is {self.out_dtype!r}, and nothing can be added to a scaled FP8 "
                "output; accumulate in a wider type, and apply the bias before rounding."
            )
        if self.gradient and self.zero_points:
            raise InputError("gradient is True, and that mode takes no zero points.")
        if self.gradient and self.activation in ("relu", "silu"):
            raise InputError(
                f"activation is {self.activation!r}, but gradient mode has only GELU's derivative."
            )
        if self.out_dtype == "int32" and (self.scales != "none" or epilogue != Epilogue()):
            raise InputError("out_dtype is 'int32', the plain sum; it takes no scales or epilogue.")
        return epilogue


@operation("gemm", ["fp8", "int8"])
@dataclass(frozen=True, kw_only=True)
class ScaledGemm(Gemm):
    options: ScaledOptions

    @classmethod
    def of(cls, name: str, options: ScaledOptions) -> "ScaledGemm":
        a_name, b_name = options.a_format, options.b_format
        a, b = _format_of(a_name), _format_of(b_name)
        if a_name != b_name and (a.bits, b.bits) != (8, 8):
            raise InputError(
                f"a_format is {a_name!r} and b_format is {b_name!r}; only FP8 formats mix."
            )
        epilogue = options.epilogue()
        summation = options.summation(None if a_name == "int8" else operand_kind(a))
        if a_name == "fp32" and (model := summation.model(a)) and model.unit == "tensor_core":
            raise InputError("a_format is 'fp32', which a tensor core reads as TF32; use 'tf32'.")
        if a_name == "tf32" and summation.fixes_bits(a) and options.tf32_rounding == "any":
            raise InputError(
                "tf32_rounding is 'any', so no model gives the bits; declare split_k='any'."
            )
        if options.out_dtype == "int32" and summation.accumulation != "exact":
            raise InputError("out_dtype is 'int32', the exact sum; leave the accumulation out.")
        # An 8-bit operand's rows start at multiples of 16 bytes.
        rows = 16 if options.form == "NT" and a.bits == 8 else 1
        # For a weight gradient, K counts each expert's tokens.
        multiples = rows, 16, 1 if options.form == "NT" and options.experts else 16
        return cls(
            name=name, options=options, summation=summation, epilogue=epilogue, multiples=multiples
        )

    @property
    def d_format(self) -> Format:
        return _format_of(self.options.out_dtype)

    @property
    def tf32_rounding(self) -> str | None:
        """None unless the operands are float32 that is read as TF32."""
        return self.options.tf32_rounding if self.options.a_format == "tf32" else None

    @property
    def _sums_a(self) -> bool:
        """Whether the bias gradient is that of a weight gradient's GEMM."""
        epilogue = self.epilogue
        return epilogue.gradient and epilogue.bias and epilogue.activation == "identity"

    @cached_property
    def single(self) -> GemmSignature:
        options, epilogue, side = self.options, self.epilogue, self.epilogue.side_format
        a_first, b_first = _FORMS[options.form]
        inputs = [
            ValuePort("a", ("M", "K"), _format_of(options.a_format), transposed=a_first),
            ValuePort("b", ("N", "K"), _format_of(options.b_format), transposed=b_first),
        ]
        outputs = [ValuePort("d", ("M", "N"), self.d_format)]
        for kind, covers, format, verb in (
            ("scale", _SCALES[options.scales], FLOAT32, "multiplies"),
            ("zero_point", (options.a_zero_point, options.b_zero_point), INT32, "is taken from"),
        ):
            for name, dim, cover in zip("ab", "MN", covers, strict=True):
                if cover != "none":
                    axes = (dim, 1) if cover == "row" else ()
                    inputs.append(ValuePort(f"{name}_{kind}", axes, format, f"{verb} {name}"))
        if epilogue.bias and not epilogue.gradient:
            inputs.append(ValuePort("bias", ("N",), side))
        if epilogue.gradient and epilogue.activation != "identity":
            note = "as the forward pass saved it"
            inputs.append(ValuePort("pre_activation", ("M", "N"), side, note))
        if epilogue.saves_pre_activation:
            note = "the activation's argument"
            outputs.append(ValuePort("pre_activation", ("M", "N"), side, note))
        if self._sums_a:
            outputs.append(ValuePort("bias_grad", ("M",), side, "a times a_scale summed over K"))
        elif epilogue.gradient and epilogue.bias:
            outputs.append(ValuePort("bias_grad", ("N",), side, "d summed over M"))
        if epilogue.accumulate:
            inputs.append(ValuePort("c", ("M", "N"), self.d_format, "what d held before"))
        if self.d_format.bits == 8:
            note = "multiplies the result before it is rounded"
            inputs.append(ValuePort("d_scale", (), FLOAT32, note))
            outputs.append(ValuePort("amax", (), FLOAT32, "the largest magnitude before d_scale"))
        return GemmSignature(dims=self.dims, inputs=(*inputs,), outputs=(*outputs,), operands=2)

    def explain(self) -> list[Section]:
        a, b = (
            f"({name} - {name}_zero_point)"
            if f"{name}_zero_point" in self.options.zero_points
            else name
            for name in "ab"
        )
        scaled = f"{a} @ {b}.T{'' if self.options.scales == 'none' else ' * a_scale * b_scale'}"
        lines = self.epilogue.formulas(scaled, "d")
        if self.tf32_rounding:
            lines.append(f"Operands become TF32 {tf32.ROUNDINGS[self.tf32_rounding]}.")
        if self.d_format.bits == 8:
            lines.append("d is multiplied by d_scale, and saturates.")
        return [
            ("Arithmetic", lines),
            *self.acceptance(self.summed_dtype({})),
            ("Source", ["NVIDIA/TransformerEngine common/gemm/cublaslt_gemm.cu: its B is a here."]),
        ]

    @property
    def _summed(self) -> tuple[Format, ...]:
        """Integers that are summed as floats are held in a type that has them all."""
        if self.options.subject == "int8" and self.summation.accumulation != "exact":
            return (get_format("fp32" if self.options.zero_points else "bf16"),) * 2
        return _format_of(self.options.a_format), _format_of(self.options.b_format)

    def summed_dtype(self, inputs: Inputs) -> DType:
        return np.dtype(self._summed[0].dtype)

    def assemble(self, draft: Draft) -> Inputs:
        exponents = {
            "a_scale": draft.exponent // 2 + draft.shifts[0],
            "b_scale": ceil_div(draft.exponent, 2) + draft.shifts[1],
        }
        # Large enough that some outputs saturate.
        exponents["d_scale"] = self.d_format.emax - 2 - sum(draft.shifts)
        inputs = {"a": draft.a, "b": draft.b}
        for port in self.single.inputs[2:]:
            shape = port.shape(self.single.sizes(draft.sizes))
            if port.name in exponents:
                values = draft.factors(*shape) * 2.0 ** exponents[port.name]
            elif port.name in _ZERO_POINTS:
                values = _zero_points(draft, port.name, shape)
            else:
                make = draft.pre_activations if port.name == "pre_activation" else draft.addends
                values = make(get_format(port.format), *shape)
                values *= draft.varying is not Factors.EQUAL
            inputs[port.name] = np.asarray(values, np.float32)
        return inputs

    def problem(self, inputs: Inputs, summation: Summation) -> Problem:
        others: dict[str, Any] = {name: inputs[name] for name in self.single.input_names[2:]}
        if "b_scale" in others:
            others["b_scale"] = others["b_scale"].T
        a, b = inputs["a"], inputs["b"]
        if self.options.zero_points:
            zeros = [others.pop(name, None) for name in _ZERO_POINTS]
            return Problem(*self._less_zero_points(a, b, *zeros), **others)
        if self.tf32_rounding == "any":
            others["operand_error"] = tf32.operand_error(a, b)
        elif self.tf32_rounding:
            a, b = tf32.rounded(a, self.tf32_rounding), tf32.rounded(b, self.tf32_rounding)
        a_format, b_format = self._summed
        return Problem(Operand(as_given(a, a_format)), Operand(as_given(b, b_format)), **others)

    def _less_zero_points(
        self, a: Array, b: Array, a_zero: Array | None, b_zero: Array | None
    ) -> tuple[Operand, Operand]:
        if self.summation.accumulation == "exact":
            return (
                Operand(a.astype(np.int8), a.shape[1], offsets=None if a_zero is None else -a_zero),
                Operand(b.astype(np.int8), b.shape[1], offsets=None if b_zero is None else -b_zero),
            )
        # In floats the products with a zero point may be summed apart, and then cancel.
        left, right = (
            [x] if zero is None else [x, np.broadcast_to(-zero, x.shape)]
            for x, zero in ((a, a_zero), (b, b_zero))
        )
        a_terms, b_terms = zip(*itertools.product(left, right), strict=True)
        return Operand(np.hstack(a_terms)), Operand(np.hstack(b_terms))

    def allowed_of_one(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        others = Observed({n: c for n, c in observed.items() if n == "d" or not self._sums_a})
        if others or not observed:
            yield from super().allowed_of_one(inputs, others)
        if self._sums_a and ("bias_grad" in observed or not observed):
            sums = {"d": observed["bias_grad"][:, None]} if observed else {}
            (allowed,) = allowed_for(self._product_for_bias_grad(inputs), sums)
            yield replace(allowed.map(np.ravel), output="bias_grad", notes=())

    def _product_for_bias_grad(self, inputs: Inputs) -> Product:
        """It is the product of a with a row of ones."""
        whole = self.product_of(inputs)

        def problem_of(rows: Array, columns: Array, summation: Summation) -> Problem:
            own = whole.problem_of(rows, columns[:0], summation)
            ones = np.ones((len(columns), whole.depth), whole.operands)
            problem = Problem(own.a, Operand(ones), a_scale=own.a_scale)
            if self.tf32_rounding == "any":
                return replace(problem, operand_error=tf32.operand_error(own.a.values, ones))
            return problem

        return replace(
            whole,
            summation=Summation(device=self.summation.device),
            epilogue=Epilogue(format=self.epilogue.side_format),
            problem_of=problem_of,
            columns=Distinct.among(1),
        )
