"""Outputs come back from a GPU in one copy, and huge ones are compared there in wide words."""

import pytest
import torch

from bitparity.conformance.calling import huge
from bitparity.conformance.calling.frameworks import array_from, copied_together

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_one_copy_holds_tensors_of_any_type_and_strides(device):
    x = torch.arange(105.0, device=device).view(3, 5, 7)
    tensors = {
        "odd bytes": x.to(torch.uint8),
        "flag": x.any(),
        "fp8": x.to(torch.float8_e4m3fn)[:, 1],
        "transposed": x.bfloat16().mT,
        "one of a column": x[0, :1, 3],
        "empty": x.half()[:0, 2, 1],
        "expanded": x[0, 0, 1].double().expand(2, 3),
        "negated": torch._neg_view(x),
        "with a gradient": x.clone().requires_grad_() * 2,
    }
    arrays = copied_together(tensors)
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        alone = array_from(tensors[name])
        assert (array.dtype, array.shape) == (alone.dtype, alone.shape)
        assert array.tobytes() == alone.tobytes()
        assert array.flags.aligned


@pytest.mark.parametrize("width", [1, 6, 8, 24])
@pytest.mark.parametrize("offset", [0, 3, 8])
def test_one_byte_tells_a_copy_from_the_others(width, offset):
    memory = torch.zeros(offset + 5 * 3 * width, dtype=torch.uint8)
    copies = memory[offset:].view(5, 3, width)
    copies[3, 2, -1] = 1
    for each in (copies, copies.mT):
        assert huge._unlike(each, 0).tolist() == [False, False, False, True, False]
