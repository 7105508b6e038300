import numpy as np
import pytest
from golden import assert_same_bits
from recipe_peers import bnb_blockwise_fallback, to_torch

from bitparity import reference as ref
from bitparity.reference.double_quantization import quantize_scales, with_nested_scales

functional = pytest.importorskip("bitsandbytes.functional")

X = np.random.default_rng(0).standard_normal((128, 256), np.float32)


def test_the_levels_are_bitsandbytes_own():
    assert_same_bits(
        ref.decode(np.arange(256), "dynamic8"), functional.create_dynamic_map().numpy()
    )


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_against_bitsandbytes(kind):
    packed, state = functional.quantize_4bit(to_torch(X), quant_type=kind, compress_statistics=True)
    q = ref.quantize(X, f"{kind}.bnb_cpu")
    nested = quantize_scales(q, state.offset.item())
    assert abs(quantize_scales(q).offset - nested.offset) <= 4 * np.spacing(nested.offset)
    assert_same_bits(nested.residuals.scales, state.state2.absmax.numpy())
    fallback_codes, _ = bnb_blockwise_fallback(q.scales.reshape(1, -1) - nested.offset)
    assert_same_bits(nested.residuals.codes, fallback_codes[0])

    state.absmax = to_torch(nested.residuals.codes)
    values = functional.dequantize_4bit(packed, state).numpy()
    np.testing.assert_array_equal(ref.dequantize(with_nested_scales(q, nested)), values)


def test_a_last_short_block_of_scales():
    q = ref.quantize(X[:75], "nf4.bnb")
    restored = with_nested_scales(q, quantize_scales(q))
    assert restored.scales.shape == (75, 4)
    np.testing.assert_allclose(restored.scales, q.scales, rtol=0.02)


def test_it_needs_float32_scales():
    with pytest.raises(ref.InputError, match="dtype uint8"):
        quantize_scales(ref.quantize(X, "mxfp4.floor"))
