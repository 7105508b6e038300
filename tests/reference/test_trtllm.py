import numpy as np
import pytest
from golden import assert_same_bits, golden

from bitparity import reference as ref
from bitparity.reference import trtllm
from bitparity.reference.recipes.arithmetic import evaluate

TYPES = [("ue8m0", 32, 0), ("ue4m3", 16, 1)]


def block(*values, size=16, dtype=np.float32):
    return np.pad(np.array(values, dtype), (0, size - len(values)))[None]


@pytest.mark.parametrize(("name", "size", "sf_type"), TYPES)
def test_cpu_quantiser_matches_the_real_one(name, size, sf_type):
    case = golden(f"trtllm_cpu_{name}")
    outputs = trtllm.float_to_e2m1_and_ufp8sf_scale(case["x"], size, sf_type)
    for ours, field in zip(outputs, ("packed", "scales", "dequant"), strict=True):
        assert_same_bits(ours, case[field])


@pytest.mark.parametrize(("name", "size", "sf_type"), TYPES)
def test_both_dequantisers_match_the_real_ones(name, size, sf_type):
    case = golden(f"trtllm_decode_{name}")
    packed, scales, global_scale = case["packed"], case["scales"], case["global_scale"]
    assert_same_bits(
        trtllm.e2m1_and_ufp8sf_scale_to_float(packed, scales, size, sf_type), case["v1"]
    )
    assert_same_bits(
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, global_scale, size, sf_type),
        case["v2"],
    )
    linear = ref.unpack(scales, "scale_128x4", (8, 4)).ravel()
    assert_same_bits(
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(
            packed, linear, global_scale, size, sf_type, False
        ),
        case["v2"],
    )


@pytest.mark.parametrize(("sf_type", "byte"), [(0, 127), (1, 0x38)])
def test_linear_scales_keep_the_padded_length(sf_type, byte):
    x = np.repeat(block(7, -2.5, 0.25, 0.75, -0.1, 5, 1.25, 3.5), 2, axis=0)
    packed, scales, _ = trtllm.float_to_e2m1_and_ufp8sf_scale(x, 16, sf_type, False)
    assert packed[0, :4].tolist() == [0xC7, 0x20, 0x68, 0x62]
    assert scales.tolist() == [byte, byte] + [0] * 510


@pytest.mark.parametrize(("value", "sf_type"), [(np.nan, 0), (np.inf, 0), (np.nan, 1), (-1024, 1)])
def test_cpu_quantiser_refuses_what_it_cannot_hold(value, sf_type):
    with pytest.raises(ref.InputError, match=r"x\[0, 1\] is .* takes only finite values"):
        trtllm.float_to_e2m1_and_ufp8sf_scale(block(1, value), 16, sf_type)


def test_cpu_quantiser_at_the_ends_of_its_range():
    assert ref.quantize(block(1023.99), "fp4_ue4m3.trtllm_cpu").scales.item() == 0x70
    assert ref.quantize(block(), "fp4_ue4m3.trtllm_cpu").scales.item() == 0x08
    assert ref.quantize(block(size=32), "fp4_ue8m0.trtllm_cpu").scales.item() == 1


@pytest.mark.parametrize(
    ("byte", "v1", "v2"),
    [(0x00, 2**-7, 0), (0x3C, 1, 1.5), (0x80, 2**9, -0.0), (0x7F, 2**8, np.nan)],
)
def test_decoder_oddities_are_kept(byte, v1, v2):
    packed, scales = np.full((1, 8), 0x22, np.uint8), np.full(512, byte, np.uint8)
    assert trtllm.e2m1_and_ufp8sf_scale_to_float(packed, scales, 16, 1)[0, 0] == v1
    assert_same_bits(
        trtllm.e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, [1.0, 9.0], 16, 1)[0, 0],
        np.float32(v2),
    )


@pytest.mark.parametrize(
    ("recipe", "values", "scale", "codes"),
    [
        ("nvfp4.trtllm", (5, -2.5, 1, 0.2), 0x35, [7, 0xD, 2, 0]),
        ("nvfp4.trtllm", (0, -0.0), 0, [0, 8]),
        ("nvfp4.trtllm", (1e-3, -1e-3, 0), 0, [7, 0xF, 7]),
        ("nvfp4.trtllm", (-np.inf, 448), 0x7E, [0xF, 2]),
        ("nvfp4.trtllm", (np.nan, -6), 0x38, [7, 0xF]),
        ("nvfp4.trtllm", (np.nan,) * 32, 0x7F, [7, 7]),
        ("mxfp4.trtllm", (6, 1), 127, [7, 2]),
        ("mxfp4.trtllm", (6.03125, 1), 128, [5, 1]),
        ("mxfp4.trtllm", (2.0**-126, -(2.0**-126)), 0, [0, 8]),
        ("mxfp4.trtllm", (np.inf, 1), 254, [7, 0]),
        ("mxfp4.trtllm", (np.nan,) * 32, 255, [7, 7]),
    ],
)
def test_gpu_quantiser_edge_rules(recipe, values, scale, codes):
    q = ref.quantize(block(*values, size=32), recipe)
    assert (q.scales[0, 0], q.codes[0, : len(codes)].tolist()) == (scale, codes)


def test_gpu_quantiser_scales_and_pads_each_expert_alone():
    x = np.random.default_rng(0).standard_normal((3, 5, 48)).astype(np.float16)
    global_scales = np.array([1, 37.5, 448], np.float32)
    packed, scales = trtllm.half_to_e2m1_and_ufp8sf_scale(x, global_scales, 16, 1)
    alone = [
        trtllm.half_to_e2m1_and_ufp8sf_scale(*pair, 16, 1)
        for pair in zip(x, global_scales, strict=True)
    ]
    assert_same_bits(packed, np.stack([codes for codes, _ in alone]))
    assert_same_bits(scales, np.concatenate([each for _, each in alone]))
    assert scales.size == 3 * 512


def test_interleave_reverse_returns_the_padded_matrices():
    scales = np.arange(1, 2 * 130 * 5 + 1).astype(np.uint8).reshape(2, 130, 5)
    interleaved = trtllm.block_scale_interleave(scales)
    restored = trtllm.block_scale_interleave_reverse(interleaved.reshape(2, 256, 8))
    assert_same_bits(restored, np.pad(scales, [(0, 0), (0, 126), (0, 3)]))
    with pytest.raises(ref.InputError, match="rows a multiple of 128"):
        trtllm.block_scale_interleave_reverse(scales)


def test_rcp_is_open_by_one_ulp_except_on_e4m3_mantissas():
    x = np.array([6, 448, 1.125, 1.1, 0, np.inf, 1e-40, 2.0**127], np.float32)
    low, middle, high = (evaluate("rcp(x)", {"x": x}, side).view(np.int32) for side in (-1, 0, 1))
    assert middle[:2].tolist() == [0x3E2AAAAB, 0x3B124925]
    assert middle[4:].view(np.float32).tolist() == [np.inf, 0, np.inf, 0]
    assert (high - middle).tolist() == (middle - low).tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
