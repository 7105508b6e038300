"""bitsandbytes' double quantisation: a quantised array's scales, quantised in turn."""

from dataclasses import dataclass, replace

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.quantized import Quantized, dequantize
from bitparity.reference.recipes.quantizer import quantize

_RECIPE, _BLOCK = "dynamic8.bnb_torch", 256


@dataclass(frozen=True, eq=False)
class NestedScales:
    """`residuals` holds the flattened scales less `offset`, padded with zeros to whole blocks."""

    residuals: Quantized
    offset: Array


def quantize_scales(q: Quantized, offset: float | None = None) -> NestedScales:
    """Quantise the scales of `q` less `offset`, which defaults to their mean in float64.

    bitsandbytes sums in float32 in an order that depends on the device, so pass the offset that it
    stored to reproduce its bits.
    """
    if q.scales.dtype != np.float32 or not q.scales.size:
        raise InputError(
            f"q has {counted(q.scales.size, 'scale')} of dtype {q.scales.dtype}; pass a non-empty "
            "array quantised with float32 scales, as by nf4.bnb."
        )
    centre = np.asarray(q.scales.mean(dtype=np.float64) if offset is None else offset, np.float32)
    residuals = np.pad(q.scales.reshape(-1) - centre, (0, -q.scales.size % _BLOCK))
    return NestedScales(quantize(residuals, _RECIPE), centre)


def with_nested_scales(q: Quantized, nested: NestedScales) -> Quantized:
    """Return `q` with the scales that `nested` decodes to, and with its codes unchanged."""
    scales = dequantize(nested.residuals)[: q.scales.size] + nested.offset
    return replace(q, scales=scales.reshape(q.scales.shape))
