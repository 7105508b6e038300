import pytest
import torch

from bitparity.conformance import check


@pytest.mark.parametrize(("subtracted", "passes"), [(0, True), (1, False)])
def test_a_softmax_must_subtract_the_very_largest_logit(subtracted, passes):
    def route(logits):
        best, ids = logits.float().sort(dim=-1, descending=True, stable=True)
        weights = torch.exp(best[:, :2] - best[:, subtracted, None])
        return weights / weights.sum(-1, keepdim=True), ids[:, :2]

    assert check(route, "moe/route", dtypes="bfloat16", only="values").passed is passes
