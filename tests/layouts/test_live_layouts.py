"""Layouts against the libraries themselves, where they are installed."""

import numpy as np
import pytest
import torch
from golden import assert_same_bits

from bitparity import reference as ref


def codes(shape, least, beyond, dtype=np.uint8):
    return np.random.default_rng(0).integers(least, beyond, shape).astype(dtype)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (200, 7), (385, 13)])
def test_torchao_to_blocked(shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = codes(shape, 1, 256)
    theirs = utils.to_blocked(torch.from_numpy(scales)).numpy()
    assert_same_bits(ref.pack(scales, "scale_128x4"), theirs.reshape(-1))


@pytest.mark.parametrize("bits", range(2, 9))
def test_compressed_tensors(bits):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    names = {1: f"compressed_tensors.int{bits}"}
    if bits in (4, 8):
        names[0] = f"compressed_tensors.int{bits}.zeros"
    for shape in ((1, 1), (5, 43), (64, 64), (37, 3)):
        signed = codes(shape, -(1 << (bits - 1)), 1 << (bits - 1), np.int8)
        for axis, name in names.items():
            theirs = helpers.pack_to_int32(torch.from_numpy(signed), bits, packed_dim=axis).numpy()
            assert_same_bits(ref.pack(signed, name), theirs)
            assert_same_bits(ref.unpack(theirs, name, shape), signed)


@pytest.mark.gpu
@pytest.mark.parametrize("inner_k_tiles", [2, 4, 8])
@pytest.mark.parametrize("shape", [(128, 8), (512, 72), (256, 11)])
def test_tinygemm(inner_k_tiles, shape):
    weights = codes(shape, 0, 16)
    given = torch.from_numpy(ref.pack(weights.T, "nibbles_high_first")).cuda()
    theirs = torch._convert_weight_to_int4pack(given, inner_k_tiles).cpu().numpy()
    assert_same_bits(ref.pack(weights, f"tinygemm.int4.k{inner_k_tiles}"), theirs)
