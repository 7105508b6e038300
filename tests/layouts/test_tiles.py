"""The kernels that are built for one layout, which most layouts get only for a large array."""

import numpy as np
import pytest
import torch

from bitparity import device
from bitparity import reference as ref
from bitparity.device.codegen.tiles import tile_of
from bitparity.device.ops import packing
from bitparity.reference.layouts.table import LAYOUTS

_OWN = (
    ref.Layout(name="single bits", order="R | C", pads=True, bits=1, high_first=True),
    ref.Layout(
        name="bytes down columns",
        rows="R a:2 b:2",
        order="C | R b a",
        bits=2,
        transposed=True,
        signed=True,
        multiple=(12, 1),
        pads=True,
    ),
)
_SHIPPED = (
    *("gptq.int2", "gptq.int4.zeros_v1", "compressed_tensors.int4.zeros", "tinygemm.int4.k8"),
    *("marlin.int4.zeros", "marlin.scales", "deepgemm.mn_major", "deepgemm.ue8m0", "te.transposed"),
    *("compressed_tensors.int5", "gptq.int3.zeros_v1"),
)


def _codes(layout, shape):
    random, dtype = np.random.default_rng(0), layout.format.code_dtype
    if dtype.itemsize > 1:
        return random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    return random.integers(*layout.code_range, shape, dtype, endpoint=True)


def _assert_both_ways(layout, shape):
    codes = _codes(layout, shape)
    buffer = device.pack(torch.from_numpy(codes), layout)
    np.testing.assert_array_equal(buffer.numpy(), ref.pack(codes, layout), strict=True)
    np.testing.assert_array_equal(device.unpack(buffer, layout, shape).numpy(), codes, strict=True)


@pytest.mark.parametrize("layout", [*map(ref.layout, _SHIPPED), *_OWN], ids=lambda each: each.name)
def test_both_ways_without_the_general_kernel(layout, monkeypatch):
    monkeypatch.setattr(packing, "is_large", lambda _: True)
    monkeypatch.delattr(packing, "_move_runs")
    _assert_both_ways(layout, (2, 384, 640))


def test_padding_is_not_given_the_offset(monkeypatch):
    monkeypatch.setattr(packing, "is_large", lambda _: True)
    padded = ref.Layout(
        name="mine", order="R | C", multiple=(1, 32), pads=True, bits=4, signed=True, offset=8
    )
    _assert_both_ways(padded, (3, 40))


def test_every_layout_of_whole_fields_to_a_byte_has_a_tile():
    for layout in LAYOUTS.values():
        tile = tile_of(layout, layout.format.code_dtype.itemsize)
        assert (tile is not None) == (8 % (layout.bits or 8) == 0), layout.name
        assert tile is None or tile.takes((4096, 4096))
