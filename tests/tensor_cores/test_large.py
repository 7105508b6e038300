"""Operands and outputs past 2^31 elements: the far corner must equal the same product alone."""

import pytest
import torch

from bitparity import device
from bitparity.device.ops.fp8_wgmma import why_unavailable

pytestmark = pytest.mark.gpu

LONG = (1 << 16) + 128


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs a GPU with 24 GiB free")


def random_bytes(*shape):
    return torch.randint(0, 64, shape, dtype=torch.int8, device="cuda")


@pytest.mark.parametrize("sizes", [(LONG, LONG, 64), (3, LONG, LONG), (LONG, 128, LONG)])
def test_weight_only(sizes):
    rows, columns, depth = sizes
    x = torch.randn(rows, depth, dtype=torch.bfloat16, device="cuda")
    weight, scales = random_bytes(depth, columns), torch.rand(depth // 64, columns).to(x)
    last_columns = weight.view(-1)[-64 * depth :].view(depth, 64)
    alone = device.weight_only_gemm(x[-3:], last_columns, scales[:, -64:], group=64)
    assert torch.equal(device.weight_only_gemm(x, weight, scales, group=64)[-3:, -64:], alone)


@pytest.mark.parametrize("sizes", [(LONG, LONG, 128), (3, LONG, LONG), (LONG, 128, LONG)])
def test_hopper(sizes):
    if reason := why_unavailable(torch.device("cuda", 0)):
        pytest.skip(reason)
    rows, columns, depth = sizes
    a, b = (random_bytes(n, depth).view(torch.float8_e4m3fn) for n in (rows, columns))
    a_scale, b_scale = (torch.rand(n, depth // 128, device="cuda") for n in (rows, columns // 128))
    options = {"summing": "block_scaled", "out_dtype": torch.bfloat16}
    alone = device.hopper_gemm(a[-3:], b[-128:], a_scale[-3:], b_scale[-1:], **options)
    assert torch.equal(device.hopper_gemm(a, b, a_scale, b_scale, **options)[-3:, -128:], alone)
