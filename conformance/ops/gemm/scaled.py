"""`gemm/fp8` and `gemm/int8`: a product under one scale for each tensor or row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import Outputs, Section
from bitparity.conformance.core.legacy import Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm.arguments import as_given, as_logical
from bitparity.conformance.ops.gemm.base import ONE, Axes, Gemm, K, M, N
from bitparity.conformance.ops.gemm.drafts import Draft, Factors
from bitparity.conformance.ops.gemm.options import read_activation, read_format, read_summation
from bitparity.conformance.ops.gemm.sums import gates, tf32
from bitparity.conformance.ops.gemm.sums.epilogue import FLOAT32, INT32, Epilogue
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.bounds.sums import Operand
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import operand_kind

_OPERAND_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "fp16", "bf16", "tf32", "fp32")
_WIDE = ("float32", "float16", "bfloat16")
# Whether a and b are stored with K first.
_FORMS = {"TN": (False, False), "NN": (False, True), "NT": (True, True)}


@dataclass(frozen=True, kw_only=True)
class ScaledGemm(Gemm):
    """`tf32_rounding` is None unless the operands are float32 that is read as TF32."""

    a_format: Format
    b_format: Format
    d_format: Format
    scales: str
    form: str
    tf32_rounding: str | None = None

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        is_integer = subject == "int8"
        a_name = b_name = "int8"
        if not is_integer:
            a_name = read_format(options, "a_format", "e4m3fn", _OPERAND_FORMATS)
            b_name = read_format(options, "b_format", a_name, _OPERAND_FORMATS)
        a_format, b_format = (get_format(name.replace("tf32", "fp32")) for name in (a_name, b_name))
        if a_name != b_name and (a_format.bits, b_format.bits) != (8, 8):
            raise InputError(
                f"a_format is {a_name!r} and b_format is {b_name!r}; only FP8 formats mix."
            )
        others = ("int32",) if is_integer else ("e4m3fn", "e5m2")
        d_name = read_format(options, "out_dtype", "float32", (*_WIDE, *others))
        d_format = INT32 if d_name == "int32" else get_format(d_name)
        is_scaled = a_format.bits == 8 and d_format is not INT32
        scales = options.choice(
            "scales", "tensor" if is_scaled else "none", ("tensor", "row", "none")
        )
        form = options.take("form", "TN", _read_form)
        epilogue = _read_epilogue(options, d_format)
        if d_format is INT32 and (scales != "none" or epilogue != Epilogue(side_format=FLOAT32)):
            raise InputError("out_dtype is 'int32', the plain sum; it takes no scales or epilogue.")
        summation = read_summation(options, None if is_integer else operand_kind(a_format))
        if (
            a_name == "fp32"
            and (model := summation.model(a_format))
            and model.unit == "tensor_core"
        ):
            raise InputError("a_format is 'fp32', which a tensor core reads as TF32; use 'tf32'.")
        if d_format is INT32 and summation.accumulation != "exact":
            raise InputError("out_dtype is 'int32', the exact sum; leave the accumulation out.")
        return {
            "a_format": a_format,
            "b_format": b_format,
            "d_format": d_format,
            "scales": scales,
            "form": form,
            "tf32_rounding": tf32.read_rounding(options, summation) if a_name == "tf32" else None,
            "epilogue": epilogue,
            "summation": summation,
            # An 8-bit operand's rows start at multiples of 16 bytes.
            "multiples": (16 if form == "NT" and a_format.bits == 8 else 1, 16, 16),
        }

    @property
    def side_format(self) -> Format:
        return self.epilogue.side_format or self.d_format

    @property
    def _sums_a(self) -> bool:
        """Whether the bias gradient is that of a weight gradient's GEMM."""
        epilogue = self.epilogue
        return epilogue.gradient and epilogue.bias and epilogue.activation == "identity"

    @property
    def _inputs(self) -> dict[str, tuple[Format, Axes, str]]:
        epilogue, side = self.epilogue, self.side_format
        a_first, b_first = _FORMS[self.form]
        inputs: dict[str, tuple[Format, Axes, str]] = {
            "a": (self.a_format, (M, K), "[K, M]" if a_first else "[M, K]"),
            "b": (self.b_format, (N, K), "[K, N]" if b_first else "[N, K]"),
        }
        for name, axis in (("a", M), ("b", N)):
            if self.scales == "tensor":
                inputs[f"{name}_scale"] = FLOAT32, (), f"0-d, multiplies {name}"
            elif self.scales == "row":
                text = f"[{axis[0].upper()}, 1], multiplies {name}"
                inputs[f"{name}_scale"] = FLOAT32, (axis, ONE), text
        if epilogue.bias and not epilogue.gradient:
            inputs["bias"] = side, (N,), "[N]"
        if epilogue.gradient and epilogue.activation != "identity":
            inputs["pre_activation"] = side, (M, N), "[M, N], as the forward pass saved it"
        if epilogue.accumulate:
            inputs["c"] = self.d_format, (M, N), "[M, N], what d held before"
        if self.d_format.bits == 8:
            inputs["d_scale"] = FLOAT32, (), "0-d, multiplies the result before it is rounded"
        return inputs

    @property
    def axes(self) -> dict[str, Axes]:
        return {name: axes for name, (_, axes, _) in self._inputs.items()}

    @property
    def stacked_along(self) -> Mapping[str, int | None]:
        a_axis = int(_FORMS[self.form][0])
        return {**super().stacked_along, "a": a_axis, "bias_grad": 0 if self._sums_a else None}

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return tuple(
            Port(name, f"{format.dtype} {text}") for name, (format, _, text) in self._inputs.items()
        )

    @property
    def output_ports(self) -> tuple[Port, ...]:
        epilogue, side = self.epilogue, self.side_format.dtype
        ports = [Port("d", f"{self.d_format.dtype} [M, N]")]
        if epilogue.saves_pre_activation:
            ports.append(Port("pre_activation", f"{side} [M, N], the activation's argument"))
        if epilogue.gradient and epilogue.bias:
            text = "[M], a times a_scale summed over K" if self._sums_a else "[N], d summed over M"
            ports.append(Port("bias_grad", f"{side} {text}"))
        if self.d_format.bits == 8:
            ports.append(Port("amax", "float32 0-d, the largest magnitude before d_scale"))
        return tuple(ports)

    def explain(self) -> list[Section]:
        scaled = "a @ b.T" + " * a_scale * b_scale" * (self.scales != "none")
        lines = self.epilogue.formulas(scaled, "d")
        if self.tf32_rounding:
            lines.append(f"Operands become TF32 {tf32.ROUNDINGS[self.tf32_rounding]}.")
        if self.d_format.bits == 8:
            lines.append("d is multiplied by d_scale, and saturates.")
        return [
            ("Arithmetic", lines),
            *self.acceptance(self._summed(self.a_format)),
            ("Source", ["NVIDIA/TransformerEngine common/gemm/cublaslt_gemm.cu: its B is a here."]),
        ]

    def formats(self, dtype: DType) -> tuple[Format, Format]:
        return self.a_format, self.b_format

    def summed_dtype(self, inputs: Inputs) -> DType:
        return np.dtype(self._summed(self.a_format).dtype)

    def _summed(self, format: Format) -> Format:
        """Integers that are summed as floats are held in a type that has them all."""
        as_floats = format.kind == "integer" and self.summation.accumulation != "exact"
        return get_format("bf16") if as_floats else format

    def out_format(self, inputs: Inputs) -> Format:
        return self.d_format

    def assemble(self, draft: Draft) -> Inputs:
        rows, columns, _ = draft.sizes
        sizes = {"m": rows, "n": columns, "": 1}
        exponents = {"a_scale": draft.exponent // 2, "b_scale": ceil_div(draft.exponent, 2)}
        inputs = {"a": draft.a, "b": draft.b}
        for name, (format, axes, _) in list(self._inputs.items())[2:]:
            shape = [sizes[letter] for letter, _ in axes]
            if name == "d_scale":
                # Large enough that some outputs saturate.
                values = draft.factors() * 2.0 ** (self.d_format.emax - 2)
            elif name in exponents:
                values = draft.factors(*shape) * 2.0 ** exponents[name]
            else:
                values = draft.addends(format, *shape) * (draft.varying is not Factors.EQUAL)
            inputs[name] = np.asarray(values, np.float32)
        return inputs

    def depth_of(self, shape: Shape) -> int:
        return shape[0 if _FORMS[self.form][0] else 1]

    def _stored(self, name: str, array: Array) -> Array:
        """Between the logical and the stored form, in either direction."""
        is_flipped = dict(zip("ab", _FORMS[self.form], strict=True)).get(name)
        return array.T if is_flipped else array

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        return tuple(
            as_given(self._stored(name, inputs[name]), format)
            for name, (format, _, _) in self._inputs.items()
        )

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        named = zip(self._inputs.items(), arguments, strict=True)
        return self.require_shapes(
            {
                name: self._stored(name, as_logical(name, given, format))
                for (name, (format, _, _)), given in named
            }
        )

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        rows, columns, _ = self.shape_of(inputs)
        side = self.side_format
        return super().storage(inputs) | {
            "pre_activation": Storage(side, (rows, columns), of_values=True),
            "bias_grad": Storage(side, (rows if self._sums_a else columns,), of_values=True),
            "amax": Storage(FLOAT32, (), of_values=True),
        }

    def _operand(self, values: Array, format: Format) -> Operand:
        if self.tf32_rounding:
            values = tf32.rounded(values, self.tf32_rounding)
        return Operand(as_given(values, self._summed(format)))

    def problem(self, inputs: Inputs) -> Problem:
        others = {name: inputs[name] for name in list(self._inputs)[2:]}
        if "b_scale" in others:
            others["b_scale"] = others["b_scale"].T
        a, b = self._operand(inputs["a"], self.a_format), self._operand(inputs["b"], self.b_format)
        if self.tf32_rounding == "any":
            others["doubt"] = tf32.doubt(inputs["a"], inputs["b"])
        return Problem(a, b, **others)

    def _product_for_bias_grad(self, inputs: Inputs) -> Product:
        """It is the product of a with a row of ones."""

        def problem_of(rows: Array, columns: Array, summation: Summation) -> Problem:
            own = self.problem(self.taken(inputs, rows, columns[:0]))
            ones = np.ones((1, own.a.values.shape[1]), own.a.values.dtype)
            doubt = tf32.doubt(own.a.values, ones) if self.tf32_rounding == "any" else np.zeros(())
            return Problem(own.a, Operand(ones), a_scale=own.a_scale, doubt=doubt)

        whole = self.product_of(inputs)
        return replace(
            whole,
            summation=Summation(device=self.summation.device),
            epilogue=Epilogue(),
            format=self.side_format,
            shape=(whole.shape[0], 1, whole.shape[2]),
            problem_of=problem_of,
            find_distinct=lambda: (whole.distinct[0], Distinct.among(1)),
        )

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        expected = super().expected(inputs)
        if self._sums_a:
            expected["bias_grad"] = self._product_for_bias_grad(inputs).expected()["d"][:, 0]
        return expected

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        if not (self._sums_a and "bias_grad" in actual):
            return super().compare(inputs, actual)
        product = self._product_for_bias_grad(inputs)
        (sums,) = gates.compare(product, {"d": actual["bias_grad"][:, None]})
        rest = super().compare(
            inputs, {n: codes for n, codes in actual.items() if n != "bias_grad"}
        )
        return [*rest, replace(sums, output="bias_grad", notes=())]


def _read_form(value: object) -> str:
    if value == "TT":
        raise InputError("form is 'TT', which TransformerEngine refuses; use TN, NN or NT.")
    return one_of("form", value, _FORMS)


def _read_epilogue(options: Options, d_format: Format) -> Epilogue:
    is_fp8 = d_format.bits == 8
    own_side = "bfloat16" if is_fp8 else "float32" if d_format is INT32 else str(d_format.dtype)
    epilogue = read_activation(options)
    gradient = options.flag("gradient")
    epilogue = replace(
        epilogue,
        gradient=gradient,
        accumulate=options.flag("accumulate"),
        saves_pre_activation=epilogue.activation.endswith("gelu") and not gradient,
        side_format=get_format(read_format(options, "bias_dtype", own_side, _WIDE)),
    )
    if is_fp8 and (epilogue.accumulate or epilogue.bias_applied != "before_rounding"):
        raise InputError(
            f"out_dtype is {d_format.name!r}, and nothing can be added to a scaled FP8 output; "
            "accumulate in a wider type, and apply the bias before rounding."
        )
    if gradient and epilogue.activation in ("relu", "silu"):
        raise InputError(
            f"activation is {epilogue.activation!r}, but gradient mode has only GELU's derivative."
        )
    return epilogue
