"""`cast/<format>`: values to codes, one by one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.comparison import Comparison, differs, is_code, is_nan
from bitparity.conformance.core.contract import Contract, Outputs, Section
from bitparity.conformance.core.options import VALUE_DTYPES, Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, random_bits_like
from bitparity.conformance.core.storage import Port, Storage
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.judging.display import place_on_grid, value_line
from bitparity.conformance.ops import wording
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.base.errors import whole_number
from bitparity.reference.formats.casts import encode, overflow_rule
from bitparity.reference.formats.table import ROUNDINGS, Format, get_format
from bitparity.reports.model.record import Line


@dataclass(frozen=True, kw_only=True)
class Cast(Contract):
    format: Format
    rounding: str
    overflow: str
    random_width: int | None = None

    elementwise: ClassVar[bool] = True

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        format = get_format(subject)
        rounding = options.choice("rounding", "nearest_even", ROUNDINGS)
        return {
            "format": format,
            "rounding": rounding,
            "overflow": options.take(
                "overflow", format.default_overflow, lambda value: overflow_rule(format, value)
            ),
            "random_width": random_width_option(options, rounding),
        }

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (*VALUE_DTYPES, "float64")

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (Port("x", "values of any shape"), *random_bits_ports(self.random_width))

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("codes", wording.stored_text(self.format, "of x's shape")),)

    def explain(self) -> list[Section]:
        format = self.format
        edges = [wording.overflow_rule_text(format, self.overflow)]
        if format.nan_code is None:
            edges.append("NaN may give any code.")
        else:
            edges.append("NaN gives any NaN.")
        if format.kind == "exponent":
            edges.append("The sign is ignored and zero gives code 0; NaN is accepted for both too.")
            edges.append("Under nearest_even, ties go up, as in torch and ml_dtypes.")
        elif format.kind == "float" and format.specials != "fnuz":
            edges.append("Subnormals and the sign of zero are kept.")
        rule = f"codes = x, rounded once {wording.ROUNDING_WORDS[self.rounding]}"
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

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"codes": Storage(self.format, inputs["x"].shape)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        codes = encode(
            inputs["x"],
            self.format,
            rounding=self.rounding,
            overflow=self.overflow,
            random_bits=inputs.get("random_bits"),
            random_width=self.random_width,
        )
        return {"codes": codes}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        x, codes, format = inputs["x"], actual["codes"], self.format
        expected = self.expected(inputs)["codes"]
        wrong = differs(format, expected, codes)
        with np.errstate(invalid="ignore"):
            if format.nan_code is None:
                left_open = np.isnan(x)
                wrong &= ~(left_open & is_code(format, codes))
            elif format.kind == "exponent":
                # E8M0 has neither a sign nor a zero, and libraries disagree on what to do.
                left_open = x <= 0
                wrong &= ~(left_open & is_nan(format, codes))
            else:
                left_open = np.zeros((), bool)
        return [
            Comparison("codes", format, expected, codes, wrong, int(np.count_nonzero(left_open)))
        ]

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


def random_width_option(options: Options, rounding: str) -> int | None:
    if rounding != "stochastic":
        return None
    return int(
        options.take("random_width", 16, lambda value: whole_number("random_width", value, 1, 31))
    )


def random_bits_ports(width: int | None) -> tuple[Port, ...]:
    return (Port("random_bits", f"int32 of x's shape, below 2**{width}"),) if width else ()
