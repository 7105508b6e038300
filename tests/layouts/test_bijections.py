"""Each layout is a bijection onto the bits that are not padding, and its queries agree."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitparity import device
from bitparity import reference as ref
from bitparity.reference.layouts.table import LAYOUTS

_SHIPPED = tuple(LAYOUTS.values())


@st.composite
def shapes(draw, layout):
    sizes = (
        step * draw(st.integers(1, 2 if step > 8 else (tile + 9) // step))
        for step, tile in zip(layout.shape_multiple, layout.tile, strict=True)
    )
    return (*draw(st.sampled_from([(), (2,)])), *sizes)


@st.composite
def user_layouts(draw):
    sizes = st.integers(1, 5)
    order = draw(st.permutations(["R", "a", "C", "b", "c"]))
    cut, bits = draw(st.integers(0, 4)), draw(st.none() | st.integers(1, 8))
    fields = {}
    if bits:
        word, signed = draw(st.sampled_from(["uint8", "int32"])), draw(st.booleans())
        fields = {
            "word": word,
            "high_first": word == "uint8" and draw(st.booleans()),
            "transposed": cut > 0 and draw(st.booleans()),
            "signed": signed,
            "offset": draw(st.sampled_from([0, signed << (bits - 1)])),
        }
    return ref.Layout(
        name="mine",
        rows=f"R a:{draw(sizes)}",
        columns=f"C b:{draw(sizes)} c:{draw(sizes)}",
        order=" ".join([*order[:cut], "|", *order[cut:]] if cut else order),
        multiple=(draw(st.integers(1, 2)), 1),
        pads=True,
        bits=bits,
        **fields,
    )


def random_codes(layout, shape):
    least, most = layout.code_range
    return np.random.default_rng(0).integers(least, most, shape, layout.format.code_dtype, True)


def assert_bijection(layout, shape, data):
    codes = random_codes(layout, shape)
    buffer = ref.pack(codes, layout)
    np.testing.assert_array_equal(ref.unpack(buffer, layout, shape), codes, strict=True)

    # With every field all ones, each bit that is set belongs to exactly one element.
    width = layout.format.bits
    plain = np.full(shape, (1 << width) - 1, f"u{codes.itemsize}")
    ones = ref.pack(plain, replace(layout, signed=None, offset=0)).reshape(-1).view(np.uint8)
    assert np.bitwise_count(ones).sum() == math.prod(shape) * width
    stored = buffer.reshape(-1).view(np.uint8)
    assert not (stored & ~ones).any()

    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    fragments = ref.locate(layout, shape, index)
    field = sum((int(stored[f.byte]) >> f.bit) % (1 << f.width) << f.shift for f in fragments)
    assert field == (int(codes[index]) + layout.offset) % (1 << width)
    assert all(f in ref.occupants(layout, shape, f.byte) for f in fragments)
    for byte in (data.draw(st.integers(0, stored.size - 1)), stored.size - 1):
        masks = ((1 << f.width) - 1 << f.bit for f in ref.occupants(layout, shape, byte))
        assert sum(masks) == ones[byte]


@pytest.mark.parametrize("layout", _SHIPPED, ids=lambda layout: layout.name)
@settings(max_examples=8)
@given(data=st.data())
def test_shipped_layouts(layout, data):
    assert_bijection(layout, data.draw(shapes(layout)), data)


@settings(max_examples=100)
@given(layout=user_layouts(), data=st.data())
def test_any_layout_on_both_sides(layout, data):
    shape = data.draw(shapes(layout))
    assert_bijection(layout, shape, data)
    codes = random_codes(layout, shape)
    buffer = device.pack(torch.from_numpy(codes), layout)
    np.testing.assert_array_equal(buffer.numpy(), ref.pack(codes, layout), strict=True)
    np.testing.assert_array_equal(device.unpack(buffer, layout, shape).numpy(), codes, strict=True)


@pytest.mark.parametrize("layout", _SHIPPED, ids=lambda layout: layout.name)
def test_a_buffer_tells_its_shape_or_says_that_it_cannot(layout):
    shape = (2, 3 * layout.tile[0], 5 * layout.tile[1])
    if layout.pads or len(layout.dimensions) == 1:
        with pytest.raises(ref.InputError, match="does not tell the shape"):
            layout.unpacked_shape(layout.buffer_shape(shape))
    else:
        assert layout.unpacked_shape(layout.buffer_shape(shape)) == shape
