"""`cast/<format>` and `decode/<format>`: values to codes and back, one by one."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_code, any_nan
from bitparity.conformance.core.contract import (
    VALUE_CHECKS,
    Contract,
    Section,
)
from bitparity.conformance.core.options import (
    VALUE_DTYPES,
    DTypeName,
    Options,
    choice,
    default_after,
    read_after,
    whole,
)
from bitparity.conformance.core.plan import Case, Inputs, Plan, random_bits_like
from bitparity.conformance.core.ports import ANY_SHAPE, INT32, Axes, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs import codes as code_inputs
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.judging.display import code_line, place_on_grid, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.suspects import (
    changing,
    input_suspects,
    other_contract,
    overflow_suspects,
    rounding_suspects,
    same_size,
)
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of
from bitparity.reference.formats.casts import decode, encode, overflow_rule
from bitparity.reference.formats.table import FORMATS, ROUNDINGS, Format, get_format
from bitparity.reports.model.record import Line

NARROW_FORMATS = [name for name in FORMATS if name != "fp32"]
RandomWidth = Annotated[int, whole(1, 31)]


class CastOptions(Options):
    rounding: Annotated[str, choice(ROUNDINGS)] = "nearest_even"
    overflow: Annotated[
        str, read_after(lambda value, own: overflow_rule(get_format(own["subject"]), value))
    ] = default_after(lambda own: get_format(own["subject"]).default_overflow)
    random_width: RandomWidth = 16

    def inapplicable(self) -> Collection[str]:
        return () if self.rounding == "stochastic" else ("random_width",)


@operation("cast", NARROW_FORMATS)
@dataclass(frozen=True, kw_only=True)
class Cast(Contract):
    options: CastOptions

    value_checks = VALUE_CHECKS
    is_separable = True

    @property
    def format(self) -> Format:
        return get_format(self.options.subject)

    @property
    def random_width(self) -> int | None:
        return self.options.values().get("random_width")

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            inputs=(Port("x", ANY_SHAPE), *random_bits_ports(self.random_width, ANY_SHAPE)),
            outputs=(Port("codes", ANY_SHAPE, self.format, passes_codes=True),),
            dtypes=(*VALUE_DTYPES, "float64"),
        )

    def explain(self) -> list[Section]:
        format = self.format
        edges = [wording.overflow_rule_text(format, self.options.overflow)]
        if format.nan_code is None:
            edges.append("NaN may give any code.")
        else:
            edges.append("NaN gives any NaN.")
        if format.kind == "exponent":
            edges.append("The sign is ignored and zero gives code 0; NaN is accepted for both too.")
            edges.append("Under nearest_even, ties go up, as in torch and ml_dtypes.")
        elif format.kind == "float" and format.specials != "fnuz":
            edges.append("Subnormals and the sign of zero are kept.")
        rule = f"codes = x, rounded once {wording.ROUNDING_WORDS[self.options.rounding]}"
        return [
            ("Arithmetic", [rule, wording.format_facts(format)]),
            ("Edge rules", edges),
            ("Source", [format.source]),
            ("Evidence", [format_evidence(format)]),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return elementwise.span_of(self.format, dtype)

    def from_values(self, x: Array) -> Inputs:
        return {"x": x, **random_bits_like(x, self.random_width)}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, x in elementwise.CASES[check](self.format, plan):
            yield Case(label, self.from_values(x))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        x, format = inputs["x"], self.format
        codes = encode(
            x,
            format,
            rounding=self.options.rounding,
            overflow=self.options.overflow,
            random_bits=inputs.get("random_bits"),
            random_width=self.random_width,
        )
        allowed = Allowed("codes", format, codes)
        with np.errstate(invalid="ignore"):
            if format.nan_code is None:
                allowed = allowed.also(np.isnan(x), any_code)
            elif format.kind == "exponent":
                # E8M0 has neither a sign nor a zero, and libraries disagree on what to do.
                allowed = allowed.also(x <= 0, any_nan)
        yield allowed

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        x = inputs["x"][index]
        lines = [value_line("input", x, place_on_grid(x, self.format))]
        if self.random_width:
            lines.append(value_line("random_bits", inputs["random_bits"][index]))
        return lines


def format_evidence(format: Format) -> str:
    peer = (
        "gfloat"
        if format.dtype is None
        else "NumPy"
        if format.dtype.isbuiltin == 1
        else "ml_dtypes"
    )
    return f"matched against the real code ({peer}), and against exact rational arithmetic"


def random_bits_ports(width: int | None, axes: Axes) -> tuple[Port, ...]:
    return (Port("random_bits", axes, INT32, f"below 2**{width}"),) if width else ()


@suspects_for.register
def _cast_suspects(contract: Cast) -> Iterator[Suspect]:
    format, options = contract.format, contract.options
    yield from rounding_suspects(options.rounding, lambda v: contract.with_options(rounding=v))
    yield from overflow_suspects(
        format, options.overflow, lambda v: contract.with_options(overflow=v)
    )
    for other in same_size(format):
        changed = contract.with_options(subject=other.name, overflow=other.default_overflow)
        yield other_contract(f"cast/{other.name}", "format", f"it writes {other.name}", changed)
    yield from input_suspects(contract)
    if format.kind == "float":
        text = f"values below {format.name}'s smallest normal are flushed to zero"
        flushed = changing(
            "x",
            lambda x: np.where(np.abs(x) < np.float32(2.0**format.emin), x * x.dtype.type(0), x),
        )
        yield Suspect("flushed-results", "subnormals", text, contract, flushed)


class DecodeOptions(Options):
    out_dtype: DTypeName = "float32"


@operation("decode", NARROW_FORMATS)
@dataclass(frozen=True, kw_only=True)
class Decode(Contract):
    options: DecodeOptions

    is_separable = True

    @property
    def format(self) -> Format:
        return get_format(self.options.subject)

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            inputs=(Port("codes", ANY_SHAPE, self.format, passes_codes=True),),
            outputs=(Port("values", ANY_SHAPE, get_format(self.options.out_dtype)),),
        )

    @property
    def value_checks(self) -> tuple[str, ...]:
        has_nan = self.format.nan_code is not None
        return tuple(check for check in VALUE_CHECKS if has_nan or check != "nonfinite")

    def explain(self) -> list[Section]:
        return [
            (
                "Arithmetic",
                ["values = what each code stands for", wording.format_facts(self.format)],
            ),
            ("Edge rules", [narrowing_text(self.options.out_dtype), "A NaN code gives any NaN."]),
            ("Source", [self.format.source]),
            ("Evidence", [format_evidence(self.format)]),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return elementwise.span_of(self.format, dtype)

    def from_values(self, x: Array) -> Inputs:
        return {"codes": encode(x, self.format, overflow="saturate")}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        chosen = code_inputs.codes_for(check, self.format, plan)
        yield Case(code_inputs.LABELS[check], {"codes": plan.matrix_of(chosen)})

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield narrowed(decode(inputs["codes"], self.format), self.options.out_dtype)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [code_line("code", self.format, inputs["codes"][index])]


@suspects_for.register
def _decode_suspects(contract: Decode) -> Iterator[Suspect]:
    for other in same_size(contract.format):
        text, changed = (
            f"it reads the codes as {other.name}",
            contract.with_options(subject=other.name),
        )
        yield other_contract(f"decode/{other.name}", "format", text, changed)


def narrowed(values: Array, out_dtype: str, rounding: str = "nearest_even") -> Allowed:
    """The output `values`, from their float32 results."""
    codes = (
        bits_of(values) if out_dtype == "float32" else encode(values, out_dtype, rounding=rounding)
    )
    return Allowed("values", get_format(out_dtype), codes)


def narrowing_text(out_dtype: str) -> str:
    if out_dtype == "float32":
        return "Subnormal results and the sign of zero are kept."
    return (
        f"The float32 result is rounded once to {out_dtype}, to nearest even; overflow gives inf."
    )
