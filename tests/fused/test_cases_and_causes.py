"""What the fused contracts make of a kernel that refuses a case, or errs in one output."""

import pytest

from bitparity.conformance import check
from zoo.fused_parts import Te


@pytest.mark.parametrize("op", ["rmsnorm", "rmsnorm_backward", "rmsnorm_quantize"])
def test_a_refusal_of_narrow_rows_is_left_to_the_shapes_check(op):
    widths = set()

    def only_wide(x, *rest):
        widths.add(x.shape[1])
        assert x.shape[1] >= 256
        return getattr(Te(), op)(x, *rest)

    (result,) = check(only_wide, f"fused/{op}", dtypes="bfloat16", only="boundaries").results
    assert (result.status, min(widths)) == ("pass", 24)


def test_an_amax_that_went_through_bfloat16_is_named():
    def kernel(*arguments):
        *codes, amax, scale_inv = Te().cast_transpose(*arguments)
        return *codes, amax.bfloat16().float().maximum(arguments[-1]), scale_inv

    (result,) = check(kernel, "fused/cast_transpose", dtypes="float32", only="values").results
    assert result.failure.cause.id == "amax-in-bfloat16"
