"""The launcher that reads a GPTQ checkpoint."""

from pathlib import Path

import torch

from bitparity.device.ops.packing import unpack
from bitparity.device.runtime.launching import Argument, blocks_for, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import dense, dense_items
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.table import gptq_layouts


def dequantize(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor,
    *,
    bits: int = 4,
    version: int = 1,
    sources: Path = KERNEL_FOLDER,
) -> torch.Tensor:
    """The float16 [K, N] weights. `g_idx` is int32 [K]."""
    weight_layout, zero_layout = gptq_layouts(bits, version)
    scales, shape = (
        dense("scales", scales),
        weight_layout.unpacked_shape(tuple(dense("qweight", qweight).shape)),
    )
    if scales.dtype != torch.float16 or len(shape) != 2 or scales.shape[1:] != shape[1:]:
        raise InputError(
            f"scales is {scales.dtype} {list(scales.shape)}; for weights of shape "
            f"{list(shape)} give float16 [groups, N]."
        )
    codes = unpack(qweight, weight_layout, shape, sources=sources)
    zero_points = unpack(qzeros, zero_layout, scales.shape, sources=sources)
    weights = torch.empty(shape, dtype=torch.float16, device=scales.device)
    g_idx = dense_items("g_idx", g_idx, 4, shape[0])
    arguments: list[Argument] = [codes, zero_points, scales, g_idx, weights, *shape, len(scales)]
    program = Program(sources / "layout/gptq.cu", ("weights_by_group",))
    launch(program, program.entries[0], blocks_for(weights.numel()), arguments)
    return weights
