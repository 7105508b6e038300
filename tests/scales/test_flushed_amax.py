"""The kernel that gives TransformerEngine's master weights their scale flushes a subnormal amax."""

import torch

from bitparity.conformance import check
from bitparity.reference import te


def test_a_scale_of_one_for_subnormals_is_put_down_to_flushing():
    def flushing(x):
        return torch.from_numpy(te.current_scale(x.where(x.abs() >= 2.0**-126, 0).numpy()))

    (result,) = check(flushing, "scale/current.te", only="tiny", dtypes="float32").results
    assert result.pin == "flushed-inputs"
