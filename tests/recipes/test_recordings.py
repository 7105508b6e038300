"""Recipes against recorded outputs of the real libraries."""

import numpy as np
import pytest
from golden import assert_same_bits, golden

from bitparity import reference as ref


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "mxfp4"])
def test_gguf(name):
    case = golden(f"gguf_{name}")
    q = ref.quantize(case["x"], f"{name}.gguf")
    codes = q.codes.reshape(-1, 32).view(np.uint8)
    per_block = [q.scales] if q.zero_points is None else [q.scales, q.zero_points]
    fields = [array.reshape(-1, 1).view(np.uint8) for array in per_block]
    fields.append(codes if name == "q8_0" else codes[:, :16] | codes[:, 16:] << 4)
    assert_same_bits(np.hstack(fields).reshape(len(q.codes), -1), case["bytes"])
    assert_same_bits(ref.dequantize(q), case["dequant"])


@pytest.mark.parametrize("element", ["int8", "int4"])
def test_faster_transformer(element):
    case = golden(f"ft_{element}")
    q = ref.quantize(case["x"], f"{element}.ft")
    assert_same_bits(q.codes, case["codes"])
    assert_same_bits(q.scales[0], case["scales"])


def test_awq_decoder():
    case = golden("awq_int4")

    def fields(words):
        nibbles = words[..., None] >> 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7]) & 15
        return nibbles.reshape(len(words), -1).astype(np.uint8)

    q = ref.Quantized(
        fields(case["qweight"]),
        case["scales"].astype(np.float32),
        ref.recipe("int4.awq", block=32),
        fields(case["qzeros"]),
    )
    assert_same_bits(ref.dequantize(q).astype(np.float16), case["dequant"])
