"""What the fused contracts share: their options, and the rounding of their outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Any, Self, cast

import numpy as np

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import VALUE_DTYPES, Flag, choice, dtype_choice, read_by
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops.cast.contracts import DecodeOptions
from bitparity.conformance.ops.fused.gated_rows import COUNTED, GATE_ORDERS
from bitparity.reference.base.arrays import FLOAT_DTYPES, DType, Shape
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.norms import Norm
from bitparity.reference.formats.table import FORMATS, Format, get_format
from bitparity.reference.recipes.tensor_scale_rules import as_epsilon
from bitparity.reports.model.record import Line

MATRIX = ("rows", "cols")
TE_SOURCE = "NVIDIA/TransformerEngine transformer_engine/common/{} @d0067d0"
IN_FLOAT32 = "Each operation is float32; a multiply and an add may be fused."
EXACT_SUMS = "A column's sum may be in any order, and is exact where no order would round."

_FP8 = [name for name, entry in FORMATS.items() if entry.bits == 8 and entry.kind == "float"]
_TO_FP8 = {"format", "intermediate_dtype", "amax_taken"}
_ANY_NORM = {"zero_centered_gamma", "chain", "weight_dtype"}
_OF_RESIDUAL = {"residual_taken", "residual_dtype"}
_NORM = {*_ANY_NORM, "eps", "math", "subnormals", "factor_dtype", "residual", *_OF_RESIDUAL}
_SWIGLU = {
    *("math", "subnormals", "factor_dtype", "experts"),
    *("gate_order", "limit", "limit_applied", "alpha", "up_offset"),
}
LIMIT_PLACES = ("before_activation", "after_activation")

# The options that each operation has.
OPTIONS_OF = {
    "cast": {"format"},
    "cast_back": {"format", "out_dtype"},
    "transpose": {"format"},
    "cast_transpose": {"format"},
    "cast_transpose_dbias": {"format"},
    "cast_transpose_dbias_dgelu": {*_TO_FP8, "math", "factor_dtype", "dbias_taken"},
    "gelu": {*_TO_FP8, "math"},
    "layernorm": _NORM | _TO_FP8,
    "layernorm_plain": {*_NORM, "with_amax", "amax_taken"},
    "layernorm_backward": _ANY_NORM,
    "layernorm_quantize": {*_NORM, "intermediate_dtype", "amax_taken", "experts"},
    "rmsnorm": _NORM | _TO_FP8,
    "rmsnorm_plain": {*_NORM, "with_amax", "amax_taken"},
    "rmsnorm_backward": _ANY_NORM,
    "rmsnorm_quantize": {*_NORM, "intermediate_dtype", "amax_taken", "experts"},
    "silu_mul_plain": _SWIGLU,
    "silu_mul_quantize": {*_SWIGLU, "intermediate_dtype", "amax_taken"},
}


# "input" is the dtype of the first input.
_Intermediate = Annotated[str, dtype_choice(("input", *VALUE_DTYPES))]
_Moment = Annotated[str, choice(("before_rounding", "after_rounding"))]
_Wide = Annotated[str, dtype_choice(("input", "float32"))]


def _read_number(name: str, value: object) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and abs(cast(float, value)) <= FLOAT32.max_value):
        raise InputError(f"{name} is {value!r}; give a finite number.")
    return float(cast(float, value))


def _read_positive(name: str, value: object) -> float:
    if (number := _read_number(name, value)) <= 0:
        raise InputError(f"{name} is {value!r}; give a number above zero.")
    return number


class FusedOptions(DecodeOptions):
    zero_centered_gamma: Flag = False
    chain: Annotated[
        int | None, read_by(lambda name, n: None if n is None else whole_number(name, n, 1))
    ] = None
    eps: Annotated[float, read_by(lambda name, value: as_epsilon(value, name))] = Norm.eps
    math: Annotated[str, choice(TANH_ERRORS)] = Norm.math
    subnormals: Annotated[str, choice(("kept", "flushed"))] = "kept"
    weight_dtype: _Wide = "input"
    factor_dtype: _Intermediate = "float32"
    format: Annotated[
        str, read_by(lambda name, value: one_of(name, get_format(value).name, _FP8))
    ] = "e4m3fn"
    with_amax: Flag = False
    intermediate_dtype: _Intermediate = "float32"
    amax_taken: _Moment = "after_rounding"
    dbias_taken: _Moment = "before_rounding"
    residual: Flag = False
    residual_taken: _Moment = "before_rounding"
    residual_dtype: _Wide = "input"
    gate_order: Annotated[str, choice(GATE_ORDERS)] = "gate_first"
    limit: Annotated[
        float | None, read_by(lambda name, x: None if x is None else _read_positive(name, x))
    ] = None
    limit_applied: Annotated[str, choice(LIMIT_PLACES)] = "before_activation"
    alpha: Annotated[float, read_by(_read_positive)] = 1.0
    up_offset: Annotated[
        float | None, read_by(lambda name, x: None if x is None else _read_number(name, x))
    ] = None
    experts: Flag = False

    def inapplicable(self) -> Collection[str]:
        names = FusedOptions.model_fields.keys() - OPTIONS_OF[self.subject]
        names |= set() if self.residual else _OF_RESIDUAL
        return names if self.limit else names | {"limit_applied"}

    @property
    def norm(self) -> Norm:
        return Norm(
            centred=self.subject.startswith("layernorm"),
            eps=self.eps,
            zero_centered_gamma=self.zero_centered_gamma,
            chain=self.chain,
            math=self.math,
        )

    def weight_port(self, name: str) -> Port:
        return Port(
            name, (None, "cols"), FLOAT32 if self.weight_dtype == "float32" else None, like="x"
        )


@dataclass(frozen=True, kw_only=True)
class Fused(Contract):
    """An operation on a matrix, whose outputs are known only to lie in intervals."""

    options: FusedOptions
    # An order of summing may depend on the number of rows, unless the kernel declares otherwise.
    batch_invariant: bool = False

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Self:
        return replace(self, batch_invariant=declared.get("batch_invariant", False))

    def rounded(self, output: str, format: Format, values: Interval) -> Allowed:
        """A result as it is stored: rounded to nearest even, and saturated if it is FP8."""
        overflow = "saturate" if format.bits == 8 else None
        return Allowed.within(output, format, values, overflow=overflow)


def dtype_for(option: str, input_dtype: DType) -> DType:
    return input_dtype if option == "input" else FLOAT_DTYPES[option]


def rounded_text(formula: str, dtype: str) -> str:
    return formula if dtype == "float32" else f"round({formula}, to the {dtype} type)"


def row_sums_text(norm: Norm) -> str:
    order = f"up to {norm.chain} additions in a chain" if norm.chain else "any order"
    return f"Interval: a row's sums may take {order}."


def input_lines(inputs: Inputs, index: Shape) -> list[Line]:
    """For a trace: each matrix and vector at one element of the first input."""
    shape = next(iter(inputs.values())).shape
    return [
        value_line(name, np.broadcast_to(array, shape)[index])
        for name, array in inputs.items()
        if array.ndim == len(shape) and name != COUNTED
    ]
