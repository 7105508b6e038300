"""Every layout against what its library's own code wrote."""

import numpy as np
import pytest
from golden import assert_same_bits, golden

from bitparity import reference as ref


def assert_both_ways(array, layout, buffer):
    assert_same_bits(ref.pack(array, layout), buffer)
    assert_same_bits(ref.unpack(buffer, layout, array.shape), array)


@pytest.mark.parametrize("case", ["to_blocked_130x5", "to_blocked_257x9"])
def test_128x4(case):
    assert_both_ways(golden(case)["x"], "scale_128x4", golden(case)["out"])


@pytest.mark.parametrize("case", ["ct_int4_pack", "ct_int4_pack_ragged"])
def test_compressed_tensors(case):
    assert_both_ways(golden(case)["x"], "compressed_tensors.int4", golden(case)["out"])


@pytest.mark.parametrize("architecture", ["sm70", "sm80"])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_faster_transformer(architecture, kind):
    case, layout = golden(f"ft_{kind}"), f"ft.{architecture}.{kind}"
    assert_both_ways(case["codes"], layout, case[architecture])
    experts = np.stack([np.zeros_like(case["codes"]), case["codes"]])
    assert_same_bits(ref.pack(experts, layout).reshape(2, -1)[1], case[architecture])


def test_marlin():
    case = golden("marlin_int4")
    assert_both_ways(case["codes"], "marlin.int4", case["packed"])
    assert_both_ways(case["scales"], "marlin.scales", case["packed_scales"])


def test_awq():
    case = golden("awq_int4")
    codes = ref.unpack(case["qweight"], "awq.int4", case["dequant"].shape)
    zero_points = ref.unpack(case["qzeros"], "awq.int4", case["scales"].shape)
    steps = codes.astype(np.float16) - np.repeat(zero_points, 32, axis=0).astype(np.float16)
    assert_same_bits(steps * np.repeat(case["scales"], 32, axis=0), case["dequant"])
    assert_same_bits(ref.pack(codes, "awq.int4"), case["qweight"])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits):
    case = golden(f"gptq_int{bits}")
    assert_both_ways(case["codes"], f"gptq.int{bits}", case["qweight"])
    assert_both_ways(case["zero_points"], f"gptq.int{bits}.zeros_v1", case["qzeros"])
    assert_both_ways(case["zero_points"] - 1, f"gptq.int{bits}.zeros_v2", case["qzeros"])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_g_idx_picks_each_rows_scale_and_zero_point(bits):
    case, generator = golden(f"gptq_int{bits}"), np.random.default_rng(bits)
    scales = generator.uniform(0.1, 2, (2, 64)).astype(np.float16)
    for g_idx in (None, generator.permutation(np.arange(64) // 32)):
        weights = ref.gptq.dequantize(case["qweight"], case["qzeros"], scales, g_idx, bits=bits)
        for row, group in enumerate(np.arange(64) // 32 if g_idx is None else g_idx):
            steps = case["codes"][row].astype(int) - case["zero_points"][group]
            assert_same_bits(weights[row], scales[group] * steps.astype(np.float16))


def test_sorting_by_group_is_stable():
    codes, order = ref.gptq.sort_by_group(np.arange(8).reshape(4, 2), [1, 0, 1, 0])
    assert order.tolist() == [1, 3, 0, 2]
    assert codes[:, 0].tolist() == [2, 6, 0, 4]
