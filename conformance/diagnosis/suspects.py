"""The suspects for each kind of contract, likeliest first."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.core.suspect import (
    Suspect,
    changing,
    convention,
    input_suspects,
    misread,
    other_layouts,
    overflow_suspects,
    rounding_suspects,
    same_size,
)
from bitparity.conformance.ops.cast.decode import Decode
from bitparity.conformance.ops.cast.encode import Cast
from bitparity.conformance.ops.fused.suspects import fused_suspects
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.suspects import gemm_suspects
from bitparity.conformance.ops.layout.gptq import GptqCheckpoint
from bitparity.conformance.ops.layout.packing import Pack, Unpack
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.conformance.ops.quantize.suspects import (
    dequantize_suspects,
    quantize_suspects,
)
from bitparity.conformance.ops.quantize.way_suspects import with_ways_read_again
from bitparity.conformance.ops.scale.suspects import scale_suspects
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.conformance.ops.stats.suspects import statistics_suspects


def suspects_for(contract: Contract) -> Iterator[Suspect]:
    return with_ways_read_again(contract, _suspects_for(contract))


def _suspects_for(contract: Contract) -> Iterator[Suspect]:
    match contract:
        case _ if contract.name.startswith("fused/"):
            yield from fused_suspects(contract)
        case Cast():
            yield from _cast_suspects(contract)
        case Decode():
            for other in same_size(contract.format):
                yield _other_contract(
                    "decode",
                    other.name,
                    f"it reads the codes as {other.name}",
                    replace(contract, format=other),
                )
        case Quantize():
            yield from quantize_suspects(contract)
        case Dequantize():
            yield from dequantize_suspects(contract)
        case Pack():
            for layout in other_layouts(contract.layout, contract.item):
                yield _other_contract(
                    "pack",
                    layout.name,
                    f"it writes {layout.name}",
                    replace(contract, layout=layout),
                )
            yield convention(
                "padding", "any", "the padding is not zero", replace(contract, padding="any")
            )
        case Unpack(item=item, layout=written):
            for layout in other_layouts(written, item):
                prepare = misread(
                    "array", lambda inputs: Storage(item, inputs["array"].shape, written), layout
                )
                yield replace(
                    _other_contract("unpack", layout.name, f"it reads {layout.name}", contract),
                    prepare=prepare,
                )
        case Statistics():
            yield from statistics_suspects(contract)
        case Gemm():
            yield from gemm_suspects(contract)
        case GptqCheckpoint():
            yield from _gptq_suspects(contract)
        case _:
            yield from scale_suspects(contract)


def _gptq_suspects(contract: GptqCheckpoint) -> Iterator[Suspect]:
    in_order = changing("g_idx", lambda g: np.arange(len(g))[:, None] // contract.group)
    yield Suspect("g-idx-ignored", "groups", "it ignores g_idx", contract, in_order)
    other, step = (2, -1) if contract.version == 1 else (1, 1)
    shifted = changing("zero_points", lambda z: (z.astype(np.int16) + step) % (1 << contract.bits))
    # Version 2 can hold every zero point that either reading gives.
    suspect = convention(
        "version", other, f"it reads qzeros as version {other}", replace(contract, version=2)
    )
    yield replace(suspect, prepare=shifted)


def _other_contract(family: str, subject: str, text: str, contract: Contract) -> Suspect:
    aspect = "layout" if "pack" in family else "format"
    return Suspect(
        f"{aspect}={subject}", aspect, text, contract, declare={"contract": f"{family}/{subject}"}
    )


def _cast_suspects(contract: Cast) -> Iterator[Suspect]:
    format = contract.format
    yield from rounding_suspects(contract.rounding, lambda value: replace(contract, rounding=value))
    yield from overflow_suspects(
        format, contract.overflow, lambda value: replace(contract, overflow=value)
    )
    for other in same_size(format):
        changed = replace(contract, format=other, overflow=other.default_overflow)
        yield _other_contract("cast", other.name, f"it writes {other.name}", changed)
    yield from input_suspects(contract)
    if format.kind == "float":
        text = f"values below {format.name}'s smallest normal are flushed to zero"
        flushed = changing(
            "x",
            lambda x: np.where(np.abs(x) < np.float32(2.0**format.emin), x * x.dtype.type(0), x),
        )
        yield Suspect("flushed-results", "subnormals", text, contract, flushed)
