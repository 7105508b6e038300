"""An MXFP4 quantiser in plain torch.

bitparity check examples/torch_mxfp4.py
"""

import torch

from bitparity.conformance import implements


@implements("quantize/mxfp4.floor")
def quantize(x):
    rows, cols = x.shape
    blocks = x.float().reshape(rows, cols // 32, 32)
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    # The exponent field is floor(log2(amax)) exactly; a float log2 is not.
    scales = ((amax.view(torch.int32) >> 23) - 2).clamp(min=0)
    scales = torch.where(amax.isfinite(), scales, 255)
    scaled = blocks * torch.exp2(127.0 - scales)

    # A tie goes to the even code: up at every second midpoint.
    magnitude = scaled.abs()
    codes = sum(magnitude > midpoint for midpoint in (0.25, 1.25, 2.5, 5.0))
    codes += sum(magnitude >= midpoint for midpoint in (0.75, 1.75, 3.5))
    codes = (codes + 8 * scaled.signbit()).to(torch.uint8).reshape(rows, cols)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales.squeeze(-1).to(torch.uint8)
