"""Suspects for a GEMM's experts, its zero points, and 4-bit weights beside wider activations."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.experts import Grouped
from bitparity.conformance.ops.row_counts import SHORT_COUNTS
from bitparity.conformance.ops.suspects import changing, convention, other_option
from bitparity.reference.base.arrays import Array

# A cause's id and text, and what the kernel takes an input to be.
_Faults = tuple[tuple[str, str, Callable[[Array], Array]], ...]

_OF_WEIGHTS: _Faults = (
    (
        "first-expert-weights",
        "it uses the first expert's {} for every expert",
        lambda b: b[:1].repeat(len(b), 0),
    ),
    (
        "neighbour-expert-weights",
        "it uses the next expert's {}",
        partial(np.roll, shift=-1, axis=0),
    ),
    (
        "neighbour-expert-weights",
        "it uses the previous expert's {}",
        partial(np.roll, shift=1, axis=0),
    ),
)
_OF_ZERO_POINTS: _Faults = (
    ("zero-point-added", "it adds {} instead of subtracting it", np.negative),
    ("zero-point-wraps", "it holds {} in 8 bits", lambda zero: (zero + 128) % 256 - 128),
    ("zero-point-squared", "it multiplies by {} sums that already include it", np.square),
    ("zero-point-offset", "{} is off by +128, as for unsigned codes", lambda zero: zero + 128),
    ("zero-point-offset", "{} is off by -128, as for unsigned codes", lambda zero: zero - 128),
)
_OF_E8M0: _Faults = (
    (
        "lowest-scale-zeroes",
        "it reads code 0 of {} as zero, not as 2**-127",
        lambda s: s * (s != 2.0**-127),
    ),
)
_OF_E4M3: _Faults = (
    (
        "subnormal-scale-zeroes",
        "it reads subnormal values of {} as zero",
        lambda s: s * (np.abs(s) >= 2.0**-6),
    ),
)
_OF_INT4: _Faults = (
    ("int4-read-as-unsigned", "it does not extend the sign of {}'s codes", lambda b: b % 16),
    ("int4-read-with-offset", "it reads {}'s codes as unsigned, less 8", lambda b: b % 16 - 8),
)


def serving_suspects(contract: Gemm) -> Iterator[Suspect]:
    def faults(name: str, table: _Faults) -> Iterator[Suspect]:
        for cause, text, change in table:
            yield Suspect(cause, name, text.format(name), contract, changing(name, change))

    signature = contract.signature
    if isinstance(signature, Grouped):
        yield from faults(signature.input_names[1], _OF_WEIGHTS)
        yield from _count_suspects(contract, signature)
    for name in (each for each in signature.input_names if each.endswith("_zero_point")):
        yield from faults(name, _OF_ZERO_POINTS)
    if isinstance(contract, BlockScaledGemm) and contract.b.element.name == "int4":
        yield from faults("b", _OF_INT4)
    for port in signature.logical:
        if port.format and port.format.kind == "exponent":
            yield from faults(port.name, _OF_E8M0)
        if port.format and port.format.name == "e4m3fn" and port.name.endswith("_scale"):
            yield from faults(port.name, _OF_E4M3)
    # If both operands have four bits, their order cancels.
    if (
        isinstance(contract, BlockScaledGemm)
        and contract.b.element.bits == 4 < contract.a.element.bits
    ):
        orders = {"nibbles": "nibbles_high_first", "nibbles_high_first": "nibbles"}
        if other := orders.get(contract.options.code_layout):
            suspect = convention("code_layout", other, f"it reads b as {other}", contract)
            swapped = changing("b", lambda b: b[..., np.arange(b.shape[-1]) ^ 1])
            yield replace(suspect, prepare=swapped)


def _count_suspects(contract: Gemm, signature: Grouped) -> Iterator[Suspect]:
    # With fewer rows, those would only go unjudged, which explains nothing.
    if signature.split == "M" and (signature.contiguous or contract.options.padding == "any"):
        return
    if signature.split == "M":
        yield other_option(contract, "padding", "any", "rows past an expert's own are not zero")
    for cause, text, shorten in SHORT_COUNTS:
        yield Suspect(cause, "counts", text, contract, changing("rows", shorten))
    if signature.split == "K" and not signature.contiguous:
        text = "it sums each expert's padding too"
        whole = changing("rows", lambda rows: np.full_like(rows, np.iinfo(rows.dtype).max))
        yield Suspect("expert-counts-ignored", "counts", text, contract, whole)
