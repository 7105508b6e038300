"""An MXFP4 quantiser with a fault that has shipped, and that Gaussian float32 data does not show.

bitparity check examples/faulty_mxfp4.py
"""

import torch

from bitparity.conformance import implements

MIDPOINTS = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])


@implements("quantize/mxfp4.floor", dtypes=["bfloat16"], code_layout="row_major")
def my_quantize(x):
    blocks = x.float().contiguous().unflatten(1, (x.shape[1] // 32, 32))
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    scales = torch.where(amax.isfinite(), ((amax.view(torch.int32) >> 23) - 2).clamp(min=0), 255)
    scaled = blocks * torch.exp2(127.0 - scales)
    codes = torch.bucketize(scaled.abs(), MIDPOINTS, right=True) + 8 * scaled.signbit()
    return codes.flatten(1).to(torch.uint8), scales.squeeze(-1).to(torch.uint8)
