"""Number formats as data: how one value is encoded."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from bitparity.reference.base.arrays import DType, ceil_div
from bitparity.reference.base.errors import unknown_name
from bitparity.reference.formats import level_tables

DETERMINISTIC_ROUNDINGS = (
    "nearest_even",
    "ties_away",
    "ties_toward_zero",
    "toward_zero",
    "up",
    "down",
)
ROUNDINGS = (*DETERMINISTIC_ROUNDINGS, "stochastic")
OVERFLOWS = ("saturate", "nonfinite")
Specials = Literal["ieee", "fn", "fnuz", "none"]


@dataclass(frozen=True, kw_only=True)
class Format:
    """A binary number format. A *code* is its bit pattern; an integer's code is the integer.

    `specials` says which patterns are not numbers: "ieee" keeps the top exponent for infinities
    and NaN, "fn" keeps only the all-ones magnitude for NaN, and "fnuz" has NaN in place of -0.
    An "exponent" format has no sign, no mantissa and no zero. An "integer" counts steps of
    2**-mantissa_bits. A "table" lists its `levels` as (code, value), lowest first; the nearest
    level is the one that has as many levels below it as there are `thresholds` below the value.
    """

    name: str
    bits: int
    kind: Literal["float", "exponent", "integer", "table"] = "float"
    mantissa_bits: int = 0
    bias: int = 0
    signed: bool = True
    specials: Specials = "none"
    dtype_name: str | None = None
    levels: tuple[tuple[int, float], ...] = field(default=(), repr=False, hash=False)
    thresholds: tuple[float, ...] = field(default=(), repr=False, hash=False)
    source: str

    @property
    def exponent_bits(self) -> int:
        has_exponent = self.kind in ("float", "exponent")
        return self.bits - self.signed - self.mantissa_bits if has_exponent else 0

    @cached_property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1) if self.kind == "float" else 0

    @cached_property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return (1 << (self.bits - self.signed)) - 1 - reserved

    @cached_property
    def code_range(self) -> tuple[int, int]:
        if self.kind == "integer" and self.signed:
            return -self.max_code - 1, self.max_code
        return 0, (1 << self.bits) - 1

    @cached_property
    def nan_code(self) -> int | None:
        if self.specials == "none":
            return None
        return self.sign_bit if self.specials == "fnuz" else (1 << (self.bits - self.signed)) - 1

    @cached_property
    def emin(self) -> int:
        """The exponent of the smallest normal value."""
        return -self.bias if self.kind == "exponent" else 1 - self.bias

    @cached_property
    def max_value(self) -> float:
        if self.kind == "table":
            return self.levels[-1][1]
        if self.kind == "integer":
            return math.ldexp(self.max_code, -self.mantissa_bits)
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + mantissa / (1 << self.mantissa_bits), exponent - self.bias)

    @cached_property
    def emax(self) -> int:
        return math.frexp(self.max_value)[1] - 1

    @property
    def default_overflow(self) -> str:
        return "saturate" if self.specials == "none" or self.name == "e4m3fn" else "nonfinite"

    @cached_property
    def code_dtype(self) -> DType:
        sign = "i" if self.code_range[0] < 0 else "u"
        return np.dtype(f"{sign}{ceil_div(self.bits, 8)}")

    @cached_property
    def dtype(self) -> DType | None:
        """The NumPy or ml_dtypes type with this encoding, if there is one."""
        if self.dtype_name is None:
            return None
        return np.dtype(getattr(ml_dtypes, self.dtype_name, self.dtype_name))


_OCP_FP8 = "OCP 8-bit Floating Point Specification 1.0"
_OCP_MX = "OCP Microscaling Formats 1.0"
_FNUZ = "ONNX float8 types, as on Graphcore IPU and AMD CDNA3"
_IEEE = "IEEE 754"


def _float(
    name: str, fields: tuple[int, int], bias: int, specials: Specials, dtype_name: str, source: str
) -> Format:
    exponent_bits, mantissa_bits = fields
    return Format(
        name=name,
        bits=1 + exponent_bits + mantissa_bits,
        mantissa_bits=mantissa_bits,
        bias=bias,
        specials=specials,
        dtype_name=dtype_name,
        source=source,
    )


def _integer(name: str, bits: int, *, signed: bool) -> Format:
    source = "two's complement" if signed else "unsigned binary"
    return Format(
        name=name, bits=bits, kind="integer", signed=signed, dtype_name=name, source=source
    )


FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        _float("e4m3fn", (4, 3), 7, "fn", "float8_e4m3fn", _OCP_FP8),
        _float("e5m2", (5, 2), 15, "ieee", "float8_e5m2", _OCP_FP8),
        _float("e4m3fnuz", (4, 3), 8, "fnuz", "float8_e4m3fnuz", _FNUZ),
        _float("e5m2fnuz", (5, 2), 16, "fnuz", "float8_e5m2fnuz", _FNUZ),
        _float("e2m1", (2, 1), 1, "none", "float4_e2m1fn", _OCP_MX),
        _float("e2m3", (2, 3), 1, "none", "float6_e2m3fn", _OCP_MX),
        _float("e3m2", (3, 2), 3, "none", "float6_e3m2fn", _OCP_MX),
        Format(
            name="e8m0",
            bits=8,
            kind="exponent",
            bias=127,
            signed=False,
            specials="fn",
            dtype_name="float8_e8m0fnu",
            source=_OCP_MX,
        ),
        _float("bf16", (8, 7), 127, "ieee", "bfloat16", "the top half of IEEE 754 binary32"),
        _float("fp16", (5, 10), 15, "ieee", "float16", _IEEE),
        _float("fp32", (8, 23), 127, "ieee", "float32", _IEEE),
        _integer("int8", 8, signed=True),
        _integer("int4", 4, signed=True),
        _integer("uint8", 8, signed=False),
        _integer("uint4", 4, signed=False),
        Format(name="mxint8", bits=8, kind="integer", mantissa_bits=6, source=_OCP_MX),
    )
}


def _table(name: str, table: level_tables.Table, source: str) -> Format:
    levels, thresholds = table
    bits = len(levels).bit_length() - 1
    return Format(
        name=name,
        bits=bits,
        kind="table",
        signed=False,
        levels=levels,
        thresholds=thresholds,
        source=source,
    )


# These exist only under a block scale, so they have no cast contracts of their own.
TABLE_FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        _table("nf4", level_tables.NF4, "bitsandbytes csrc/kernels.cu"),
        _table("fp4_bnb", level_tables.FP4_CUDA, "bitsandbytes csrc/kernels.cu"),
        _table("fp4_bnb_cpu", level_tables.FP4_CPU, "bitsandbytes backends/default/ops.py"),
        _table("dynamic8", level_tables.DYNAMIC8, "bitsandbytes create_dynamic_map"),
    )
}

ALL_FORMATS = FORMATS | TABLE_FORMATS

_BY_ANY_NAME = {
    **ALL_FORMATS,
    **{entry.dtype_name: entry for entry in FORMATS.values() if entry.dtype_name},
    "float4_e2m1fn_x2": FORMATS["e2m1"],
    "half": FORMATS["fp16"],
}


def get_format(name: object) -> Format:
    """The format with this name, or with this NumPy, ml_dtypes or torch dtype."""
    if isinstance(name, Format):
        return name
    if isinstance(name, str) and name in FORMATS:
        return FORMATS[name]
    text = name.__name__ if isinstance(name, type) else str(name)
    found = _BY_ANY_NAME.get(text.removeprefix("torch.").lower())
    if found is None:
        raise unknown_name("format", text, FORMATS)
    return found
