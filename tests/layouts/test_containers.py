"""GGUF's blocks, against recordings and against the gguf package."""

import numpy as np
import pytest
from golden import assert_same_bits, golden
from hypothesis import given, settings
from hypothesis import strategies as st

from bitparity import reference as ref
from bitparity.conformance import assert_matches, check
from bitparity.conformance.cli.describing import explanation
from bitparity.device.ops.checkpoints import pack_blocks
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.layouts.packing import read_parts, write_parts

ENCODED = ["q8_0", "q4_0", "q4_1", "mxfp4"]
DECODED = [*ENCODED, "q4_k", "q6_k"]


@pytest.mark.parametrize("kind", ENCODED)
def test_recorded_bytes(kind):
    case = golden(f"gguf_{kind}")
    q = ref.quantize(case["x"], f"{kind}.gguf")
    assert_same_bits(ref.pack(q, f"gguf.{kind}"), case["bytes"])
    back = ref.unpack(case["bytes"], f"gguf.{kind}", case["x"].shape)
    assert_same_bits(back.codes, q.codes)
    assert_same_bits(back.scales, q.scales)
    parts = tuple(part for part in (q.codes, q.scales, q.zero_points) if part is not None)
    assert_matches(f"pack/gguf.{kind}", inputs=parts, outputs=(case["bytes"],))


@pytest.mark.parametrize("kind", DECODED)
def test_recorded_values(kind):
    case = golden(f"gguf_{kind}")
    q = ref.unpack(case["bytes"], f"gguf.{kind}", case["dequant"].shape)
    assert_same_bits(ref.dequantize(q), case["dequant"])


@pytest.mark.parametrize("kind", DECODED)
def test_any_bytes_decode_as_in_gguf(kind):
    gguf = pytest.importorskip("gguf")
    shape = CONTAINERS[f"gguf.{kind}"].buffer_shape((64, 2048))
    buffer = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with np.errstate(all="ignore"):
        theirs = gguf.dequantize(buffer, gguf.GGMLQuantizationType[kind.upper()])
    assert_same_bits(ref.dequantize(ref.unpack(buffer, f"gguf.{kind}", (64, 2048))), theirs)


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=10)
@given(data=st.data())
def test_every_bit_belongs_to_one_element(name, data):
    container = CONTAINERS[name]
    shape, size = (2, 2 * container.block), 4 * container.block_bytes
    buffer = np.random.default_rng(data.draw(st.integers(0, 99))).integers(0, 256, size, np.uint8)
    parts = read_parts(buffer, container, shape)
    assert_same_bits(write_parts(parts, container).reshape(-1), buffer)

    byte = data.draw(st.integers(0, size - 1))
    found = ref.occupants(name, shape, byte)
    assert sum((1 << f.width) - 1 << f.bit for f in found) == 0xFF
    fields = ((int(parts[f.array][f.index]) >> f.shift) % (1 << f.width) << f.bit for f in found)
    assert sum(fields) == buffer[byte]
    assert all(f in ref.locate(name, shape, f.index, array=f.array) for f in found)


def test_another_recipe_with_the_same_meaning_is_taken():
    q = ref.quantize(golden("gguf_mxfp4")["x"], "mxfp4.rceil")
    back = ref.unpack(ref.pack(q, "gguf.mxfp4"), "gguf.mxfp4", q.codes.shape)
    np.testing.assert_array_equal(ref.dequantize(back), ref.dequantize(q))


X = np.ones((2, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ref.pack(X, "gguf.q8_0"), "pass quantize"),
        (lambda: ref.pack(ref.quantize(X, "q8_0.gguf"), "nibbles"), "pack its codes"),
        (lambda: ref.pack(ref.quantize(X, "q4_1.gguf"), "gguf.q4_0"), "zero_point_format='fp16'"),
        (lambda: ref.pack(ref.quantize(X, "q4_0.gguf"), "gguf.q4_k"), "decode only"),
        (lambda: ref.unpack(np.zeros(99, np.uint8), "gguf.q4_0", (48,)), "pad it to 64"),
        (lambda: ref.unpack(np.zeros(17, np.uint8), "gguf.q4_0", (32,)), "17 elements"),
        (lambda: ref.convert(X, "gguf.q4_0", "nibbles", (2, 32)), "codes and scales together"),
        (lambda: ref.locate("gguf.q4_0", (32,), (0,), array="zeros"), "codes, scales"),
    ],
)
def test_refusals_give_the_reason(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()


def test_a_packer_that_pairs_neighbours_fails():
    def pairs_neighbours(codes, scales):
        shuffled = codes.reshape(-1, 16, 2).transpose(1, 2).reshape(codes.shape)
        return pack_blocks((shuffled, scales), "gguf.q4_0")

    verdict = check(pairs_neighbours, "pack/gguf.q4_0", only="values")
    assert [result.status for result in verdict.results if result.failed] == ["fail"]


def test_explain_draws_a_block():
    lines = [" ".join(line.split()) for line in explanation("gguf.q4_k", []).splitlines()]
    assert "bytes 12-15 bits 4-7 sub_minima[4:8], bits 0-3" in lines
