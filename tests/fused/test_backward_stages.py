"""The in-tree backward norms, on GPUs with room for one, two or three rows in shared memory."""

import pytest
import torch

from bitparity.conformance import assert_matches
from bitparity.device.ops import rows
from bitparity.device.runtime.targets import get_target


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_each_block_takes_many_rows_through_any_number_of_stages(stages, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_STAGES", stages)
    monkeypatch.setattr(rows, "processors_of", lambda device: 2)
    generator, device = torch.Generator().manual_seed(0), get_target("auto").device
    # Over 32 rows to a block, and two pieces to each thread but the last few.
    dz, x = torch.randn(2, 67, 4200, generator=generator).bfloat16().to(device)
    gamma = torch.randn(4200, generator=generator).bfloat16().to(device)
    inputs = dz, x, x.float().mean(1), x.float().var(1).rsqrt(), gamma
    assert_matches("fused/layernorm_backward", inputs, rows.norm_backward(*inputs))
