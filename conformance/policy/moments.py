"""Measuring a torch tensor, or what quantising lost of it, on the device that holds it."""

import math

import numpy as np
import torch
from torch.nn.functional import pad

from bitparity.conformance.calling.frameworks import array_from, array_view, as_integers
from bitparity.conformance.policy.quantizing import QuantizedTensor, as_matrix
from bitparity.device.ops.statistics import tensor_moments
from bitparity.device.runtime.gpu import is_nvidia
from bitparity.device.runtime.tensors import VALUE_TYPES
from bitparity.reference.base.arrays import bits_of, chunks
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import decode
from bitparity.reference.recipes.statistics import (
    Moments,
    end_codes,
    overflow_margin,
    value_moments,
)

_AT_ONCE = 1 << 20


def moments_of(tensor: torch.Tensor) -> Moments:
    values = as_matrix(tensor)
    if values.element_size() == 1:
        values = values.float()
    if is_nvidia(values.device) and values.dtype in VALUE_TYPES:
        return Moments(**tensor_moments(values))
    return value_moments(array_view(values.cpu()))


def losses_of(q: QuantizedTensor) -> Moments:
    """The reference's `loss_moments`, where the tensor is. Its extremes are those of the scales."""
    recipe, sums = q.quantizer.recipe, torch.zeros(4, dtype=torch.float64, device=q.codes.device)
    low, high = (int(code) for code in bits_of(end_codes(q.format)))
    for rows in chunks(len(q.source), q.source.shape[1], _AT_ONCE):
        x, restored = q.source[rows].double(), q.restored[rows].double()
        codes, is_zero = as_integers(q.codes[rows]), restored == 0
        beyond = x.abs() > restored.abs() * overflow_margin(recipe)
        sums[0] += (codes == 0 if q.format.kind == "float" else is_zero).count_nonzero()
        sums[1] += (is_zero & (x != 0)).count_nonzero()
        sums[2] += (((codes == low) | (codes == high)) & beyond & ~is_zero).count_nonzero()
        sums[3] += (restored - x).square_().sum()
    stored = array_from(q.scales)
    scales = decode(stored, recipe.scale_format) if stored.itemsize == 1 else stored
    zero_codes, flushed, overflowed, squared_error = sums.tolist()
    return Moments(
        lowest=float(scales.astype(np.float64).min(initial=math.inf)),
        highest=float(scales.astype(np.float64).max(initial=-math.inf)),
        quantized=q.source.numel(),
        zero_codes=zero_codes,
        flushed=flushed,
        overflowed=overflowed,
        squared_error=squared_error,
    )


def zeros_of(codes: torch.Tensor, original: torch.Tensor | None) -> Moments:
    """All that bare FP8 codes tell, beside the values that they were made from."""
    if original is not None and original.numel() != codes.numel():
        raise InputError(f"tensor has {original.numel()} elements, but {codes.numel()} codes.")
    bits = as_integers(codes).flatten()
    flushed = 0 if original is None else int(((bits & 0x7F == 0) & (original.flatten() != 0)).sum())
    return Moments(quantized=len(bits), zero_codes=int((bits == 0).sum()), flushed=flushed)


def widest_block(tensor: torch.Tensor, blocks: tuple[tuple[int, int], ...]) -> Moments:
    """Its `highest` is the largest dynamic range within a block of any of these shapes."""
    magnitudes, widest = as_matrix(tensor).abs().float(), []
    for block in blocks:
        rows, columns = map(min, block, magnitudes.shape)
        padded = pad(magnitudes, (0, -magnitudes.shape[1] % columns, 0, -len(magnitudes) % rows))
        tiles = padded.reshape(len(padded) // rows, rows, -1, columns)
        amax = tiles.amax((1, 3)).double()
        least = tiles.masked_fill(tiles == 0, math.inf).amin((1, 3))
        widest.append((amax / least).log2().masked_fill(amax == 0, 0).max())
    return Moments(highest=float(torch.stack(widest).max()))
