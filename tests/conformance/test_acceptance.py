"""What is accepted and what is not, one element at a time."""

import numpy as np
import pytest

from bitparity import reference as ref
from bitparity.conformance import assert_matches
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.catalogue import get_contract


def block(*values, size=32):
    return np.pad(np.array(values, np.float32), (0, size - len(values)))[None]


def wrong(contract, inputs, scale, *codes, **options):
    """The mismatches, by output, of one block with this scale and these first codes."""
    chosen = get_contract(contract, {"code_layout": "row_major", **options})
    padded = np.pad(np.array(codes, np.uint8), (0, inputs["x"].size - len(codes)))[None]
    judged = judge(chosen, inputs, {"codes": padded, "scales": np.array([[scale]], np.uint8)})
    return {each.output: each.mismatches for each in judged if each.mismatches}


@pytest.mark.parametrize(
    ("values", "scale", "codes", "mismatches"),
    [
        ((), 0, (), {}),
        ((), 127, (), {}),
        ((), 255, (), {"scales": 1}),
        ((-0.0,), 0, (0,), {"codes": 1}),
        ((np.nan, 1), 255, (3, 4, 5), {}),
        ((np.nan, 1), 119, (0x7F, 0x78), {}),
        ((np.nan, 1), 119, (0x00, 0x78), {"codes": 1}),
        ((-np.inf, 1), 254, (0xFE,), {}),
        ((-np.inf, 1), 254, (0x7E,), {"codes": 1}),
        ((-np.inf, 1), 254, (0xF0,), {"codes": 1}),
    ],
)
def test_what_the_mx_spec_leaves_open(values, scale, codes, mismatches):
    assert wrong("quantize/mxfp8_e4m3.floor", {"x": block(*values)}, scale, *codes) == mismatches


def test_one_wrong_scale_is_not_32_wrong_elements():
    inputs = {"x": block(*[4] * 32)}
    assert wrong("quantize/mxfp4.floor", inputs, 128, *[4] * 32) == {"scales": 1}
    assert wrong("quantize/mxfp4.floor", inputs, 128, *[6] * 32) == {"scales": 1}
    assert wrong("quantize/mxfp4.floor", inputs, 128, 1, *[4] * 31) == {"scales": 1, "codes": 1}


def test_stray_bits_beside_a_narrow_code_are_wrong():
    assert wrong("quantize/mxfp4.floor", {"x": block(4)}, 127, 0x16) == {"codes": 1}
    assert wrong("quantize/mxfp4.floor", {"x": block(np.nan)}, 255, 0x16) == {"codes": 1}


def test_an_interval_opens_near_ties_and_nothing_else():
    def accepted(x, encode_scale):
        inputs = {"x": x, "encode_scale": np.asarray(encode_scale, np.float32)}
        scale = ref.quantize(x, "nvfp4.trtllm", encode_scale=encode_scale).scales.item()
        return [
            code for code in range(16) if not wrong("quantize/nvfp4.trtllm", inputs, scale, 7, code)
        ]

    assert accepted(block(6, 2.5, size=16), 1.0) == [4]
    assert accepted(block(6, 2.5, size=16) / np.float32(1.1), 1.1) == [4, 5]
    assert accepted(block(6, 2.50001, size=16) / np.float32(1.1), 1.1) == [5]


def test_any_nan_equals_any_nan_but_no_infinity():
    nan = np.array([np.nan], np.float32)
    assert_matches("cast/e5m2", nan, np.array([0xFD], np.uint8))
    with pytest.raises(AssertionError, match="The one element of codes differs"):
        assert_matches("cast/e5m2", nan, np.array([0x7C], np.uint8))


def test_padding_must_be_zero_and_slack_is_free():
    scales = np.ones((1, 1), np.uint8)
    buffer = ref.pack(scales, "scale_128x4")
    assert_matches("pack/scale_128x4", scales, np.append(buffer, np.uint8(9)))
    buffer[511] = 9
    assert_matches("pack/scale_128x4", scales, buffer.reshape(32, 16), padding="any")
    with pytest.raises(AssertionError, match="1 of 511 elements of the padding of buffer differs"):
        assert_matches("pack/scale_128x4", scales, buffer)
