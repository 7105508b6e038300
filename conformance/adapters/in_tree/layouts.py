"""The in-tree kernels of the layouts' contracts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.catalogue import contract_names
from bitparity.conformance.ops.layout.containers import DequantizeBlocks, PackBlocks, UnpackBlocks
from bitparity.conformance.ops.layout.gptq import GptqCheckpoint
from bitparity.conformance.ops.layout.packing import Pack, Unpack
from bitparity.device.ops.checkpoints import dequantize_gptq, pack_blocks, unpack_blocks
from bitparity.device.ops.packing import is_tuned

# Between them, these take the general kernels' paths: bit fields, transposed words, whole items
# and containers.
_REPRESENTATIVES = (
    *("pack/scale_128x4", "unpack/scale_128x4"),
    *("pack/ft.sm80.int4", "pack/compressed_tensors.int3", "unpack/gptq.int3"),
    *("pack/deepgemm.mn_major", "pack/gguf.q4_1", "unpack/gguf.q4_1"),
)


def claims(thorough: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    names = [*contract_names("pack"), *contract_names("unpack")] if thorough else _REPRESENTATIVES
    yield from ((name, {"experts": True}) for name in names)
    if thorough:
        yield "checkpoint/gptq", {"bits": 3, "version": 2}


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """One kernel serves the long tail of layouts, and only shapes tell them apart. So a quick run
    leaves the other checks to a few."""
    is_general = isinstance(contract, PackBlocks | UnpackBlocks | DequantizeBlocks) or (
        isinstance(contract, Pack | Unpack) and not is_tuned(contract.layout)
    )
    if is_general and not thorough and not contract.options.changed():
        return {"skip": ("values", "strides", "memory", "repeat")}
    return {}


def launcher(contract: Contract) -> Callable[..., Any] | None:
    match contract:
        case Pack(layout=layout):
            return lambda array: device.pack(array, layout)
        case Unpack(layout=layout):
            return lambda buffer, shape: device.unpack(buffer, layout, shape)
        case PackBlocks(container=container):
            return lambda *parts: pack_blocks(parts, container)
        case UnpackBlocks(container=container):
            return lambda buffer, shape: unpack_blocks(buffer, container, shape)
        case DequantizeBlocks():
            return partial(_dequantize_blocks, contract)
        case GptqCheckpoint(options=options):
            return lambda *tensors: dequantize_gptq(
                *tensors, bits=options.bits, version=options.version
            )
    return None


def _dequantize_blocks(contract: DequantizeBlocks, buffer: torch.Tensor) -> torch.Tensor:
    container = contract.container
    shape = (*buffer.shape[:-1], buffer.shape[-1] // container.block_bytes * container.block)
    codes, scales, *zero_points = unpack_blocks(buffer, container, shape)
    return device.dequantize(
        codes,
        scales,
        container.recipe,
        zero_points=zero_points[0] if zero_points else None,
        code_layout="row_major",
        out_dtype=getattr(torch, contract.options.out_dtype),
    )
