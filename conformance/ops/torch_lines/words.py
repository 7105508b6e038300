"""What the lines of several operations share."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Part, torch_parts
from bitparity.conformance.judging.solving import numbers_of
from bitparity.reference.formats.table import Format

ACTIVATED = {
    "relu": "{0}.clamp(min=0.0)",
    "silu": "{0} * torch.sigmoid({0})",
    "gelu": "{0} * (0.5 + 0.5 * torch.tanh({0} * (0.79788456 + 0.03567741 * {0} * {0})))",
    "erf_gelu": "{0} * (0.5 + 0.5 * torch.erf({0} * 0.70710678))",
}
_IN_TORCH = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8", "fp16", "bf16", "fp32")


def cast(value: str, format: Format, limit: float | None = None, ties: str = "nearest_even") -> str:
    """To a format that torch lacks, the value is rounded once it has left the lines."""
    if format.bits <= 8:
        top = float(limit or format.max_value)
        bottom = -top if limit or format.kind != "integer" else float(format.code_range[0])
        if format.kind == "integer":
            away = f"(({value}.abs() + 0.5).floor() * {value}.sign())"
            value = away if ties == "ties_away" else f"{value}.round()"
        value = f"{value}.clamp({bottom}, {top})"
    return f"{value}.to(torch.{format.dtype})" if format.name in _IN_TORCH else value


def values_in(contract: Contract, inputs: Inputs) -> Inputs:
    """Codes become what they stand for, and indices int64."""
    values = dict(inputs)
    for port in contract.signature.logical:
        if port.format and (array := inputs[port.name]).dtype.kind in "iu":
            is_index = port.format.kind == "integer" and port.format.bits > 16
            values[port.name] = numbers_of(port.format, array).astype(
                np.int64 if is_index else np.float32
            )
    return values


@torch_parts.register
def _whole(contract: Contract, inputs: Inputs) -> Iterator[Part]:
    yield Part((), values_in(contract, inputs))
