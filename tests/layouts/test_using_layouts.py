"""Converting, refusing, drawing, and naming the layout that a kernel follows."""

import numpy as np
import pytest
import torch
from golden import assert_same_bits, golden

from bitparity import device
from bitparity import reference as ref
from bitparity.conformance import check, identify
from bitparity.conformance.cli.describing import explanation
from bitparity.conformance.ops.layout.drawing import draw_tile
from bitparity.device.ops.checkpoints import dequantize_gptq
from bitparity.reference.layouts.table import LAYOUTS


def zeros(*shape):
    return np.zeros(shape, np.uint8)


def test_convert_between_architectures():
    case = golden("ft_int4")
    assert_same_bits(
        ref.convert(case["sm70"], "ft.sm70.int4", "ft.sm80.int4", (128, 128)), case["sm80"]
    )


def test_convert_between_signed_and_unsigned_codes():
    case = golden("gptq_int4")
    converted = ref.convert(
        case["qweight"], "gptq.int4", "compressed_tensors.int4", (64, 64), add=-8, transpose=True
    )
    assert_same_bits(converted, case["qweight"].T)


@pytest.mark.parametrize(
    ("least", "add", "target"),
    [(-8, 8, "awq.int4"), (-8, 0, "ft.sm70.int4"), (0, -8, "ft.sm70.int4"), (0, 0, "awq.int4")],
)
def test_convert_from_a_layout_of_either_kind(least, add, target):
    codes = np.arange(least, least + 16).reshape(2, 8)
    converted = ref.convert(ref.pack(codes, "nibbles"), "nibbles", target, (2, 8), add=add)
    assert_same_bits(converted, ref.pack(codes + add, target))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ref.pack([[8, 8, 0, 8, 8, 8, 8, 8]], "gptq.int4.zeros_v1"),
            r"array\[0, 2\] is 0.*stores code -1",
        ),
        (
            lambda: device.pack(torch.zeros(1, 8, dtype=torch.uint8), "gptq.int4.zeros_v1"),
            "holds 0.*code -1",
        ),
        (lambda: ref.pack(zeros(64, 96), "ft.sm80.int8"), "pad it to 64 x 128"),
        (lambda: ref.pack(zeros(64, 64) + 8, "ft.sm80.int4"), "from -8 to 7"),
        (lambda: ref.pack(np.full((8, 1), -1), "gptq.int4"), "from 0 to 15"),
        (lambda: ref.pack(zeros(16, 2), "gptq.int3"), "pad it to 32 x 2"),
        (lambda: ref.pack(zeros(48, 3), "tinygemm.int4.k2"), "pad it to 64 x 3"),
        (lambda: ref.unpack(zeros(31), "awq.int4", (8, 8)), "31 elements"),
        (lambda: ref.convert([[-1]], "gptq.int4", "ft.sm70.int4", (8, 1), transpose=True), "is 15"),
        (lambda: ref.locate("nibbles", (2, 4), (2, 0)), r"index\[0\] is 2"),
        (lambda: ref.locate("nibbles", (2, 4), (0, 0), itemsize=2), "itemsize is 2"),
        (lambda: ref.occupants("nibbles", (2, 4), 4), "byte is 4"),
        (lambda: ref.unpack(zeros(32).view(np.int16), "awq.int4", (8, 8)), "int32 words"),
        (lambda: ref.Layout(name="x", order="R | C", offset=1), "bits is None"),
        (lambda: ref.Layout(name="x", order="R | C", high_first=True), "bits is None"),
        (lambda: ref.Layout(name="x", order=["R", "C"]), "order is .* as text"),
        (lambda: ref.Layout(name="x", order="R | C", bits=8, signed="no"), "signed is 'no'"),
        (lambda: ref.Layout(name="x", order="R C", bits=8, transposed=True), "two dimensions"),
        (lambda: ref.Layout(name="x", order="R | C", bits=8, word="int32"), "whole words"),
        (
            lambda: ref.gptq.dequantize([[0] * 8], [[0]], np.ones((1, 8)), [1] * 8),
            r"g_idx\[0\] is 1",
        ),
    ],
)
def test_refusals_give_the_reason(call, message):
    with pytest.raises(ref.InputError, match=message):
        call()


def test_explain_draws_a_tile_and_lists_the_steps():
    text = explanation("ft.sm80.int4", [])
    assert "transpose to [N, K]" in text
    assert ["r1", "2.0", "34.0", "66.0", "98.0"] in [line.split()[:5] for line in text.splitlines()]


def test_every_drawing_fits_a_terminal():
    too_wide = [n for n, layout in LAYOUTS.items() if max(map(len, draw_tile(layout))) > 120]
    assert not too_wide


def packer(layout):
    return lambda array: torch.from_numpy(ref.pack(array.numpy(), layout))


def failures(function, contract):
    return [result for result in check(function, contract, skip=["sizes"]).results if result.failed]


def test_a_packer_that_stores_a_zero_point_of_0_fails():
    def wraps(array):
        return packer("gptq.int4.zeros_v2")((array - 1) & 15)

    failed = failures(wraps, "pack/gptq.int4.zeros_v1")
    assert [result.failure.cause.id for result in failed] == ["missing-refusal"]


def test_stray_bits_after_a_stream_fail():
    def strays(array):
        words = packer("compressed_tensors.int3")(array)
        if array.shape[1] % 32:
            words[:, -1] |= -(2**31)
        return words

    assert {r.failure.output for r in failures(strays, "pack/compressed_tensors.int3")} == {
        "padding bits of buffer"
    }


def test_the_diagnosis_names_another_architectures_layout():
    failed = failures(packer("trtllm.sm90.int4"), "pack/ft.sm80.int4")
    assert {result.failure.cause.id for result in failed} == {"layout=trtllm.sm90.int4"}


@pytest.mark.parametrize("layout", ["row_major", "te.rowwise", "marlin.int4", "scale_cdna4"])
def test_identify_names_one_layout(layout):
    def kernel(array):
        return device.pack(array, layout)

    assert [match.contract for match in identify(kernel, "pack").matches] == [f"pack/{layout}"]


@pytest.mark.parametrize("cause", ["g-idx-ignored", "version=2"])
def test_a_gptq_readers_fault_is_named(cause):
    def reader(qweight, qzeros, scales, g_idx):
        if cause == "version=2":
            return dequantize_gptq(qweight, qzeros, scales, g_idx, version=2)
        return dequantize_gptq(qweight, qzeros, scales, g_idx.sort().values)

    verdict = check(reader, "checkpoint/gptq", only="values")
    assert [result.failure.cause.id for result in verdict.results if result.failed] == [cause]


def test_no_two_layouts_give_the_same_buffers():
    def fingerprint(layout):
        """On a shape that every layout holds, and on one that shows its padding."""
        codes = 1 + np.random.default_rng(0).integers(0, 255, (256, 256)) % layout.code_range[1]
        whole = ref.pack(codes.astype(layout.format.code_dtype), layout)
        return (
            whole.tobytes(),
            whole.shape,
            layout.shape_multiple,
            layout.buffer_shape(layout.shape_multiple),
        )

    assert len(set(map(fingerprint, LAYOUTS.values()))) == len(LAYOUTS)


@pytest.mark.parametrize("taken", ["row_major", "gguf.q8_0"])
def test_a_name_that_is_taken_is_not_registered_again(taken):
    before = dict(LAYOUTS)
    with pytest.raises(ref.InputError, match="already named"):
        ref.register_layout(ref.Layout(name=taken, order="C R"))
    assert ref.register_layout(LAYOUTS["row_major"]) == before["row_major"]
    assert before == LAYOUTS
