"""Interleaves and repacks, both ways, beside torchao or the same moves under torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from bitparity import device
from bitparity.conformance.tools.bench.job import (
    CHECKED_ROWS,
    Arguments,
    Job,
    Peer,
    Workbench,
    compiled,
)
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout

_LAYOUTS = (
    *("scale_128x4", "scale_8x4", "column_major", "nibbles"),
    *("ft.sm80.int4", "ft.sm80.int8", "marlin.int4", "gptq.int4", "awq.int4"),
    *("stream_6bit", "gptq.int3"),
)


def jobs(bench: Workbench) -> Iterator[Job]:
    for layout in map(get_layout, _LAYOUTS):
        peers = [Peer("torch.compile", partial(_in_torch, layout))] * (8 % (layout.bits or 8) == 0)
        if layout.name == "scale_128x4":
            peers.append(Peer("torchao, Triton", _torchao_interleave))
        yield Job(
            contract=f"pack/{layout.name}", arguments=partial(_array, bench, layout), peers=peers
        )
        yield Job(
            contract=f"unpack/{layout.name}",
            arguments=partial(_buffer, bench, layout),
            checked=partial(_as_fewer_rows, layout),
        )


def _array(bench: Workbench, layout: Layout) -> Arguments:
    least, most = layout.code_range
    dtype = torch.int8 if least < 0 else torch.uint8
    shape = bench.size, bench.size
    return (torch.randint(least, most + 1, shape, dtype=dtype, device=bench.target.device),)


def _buffer(bench: Workbench, layout: Layout) -> Arguments:
    (array,) = _array(bench, layout)
    return device.pack(array, layout), tuple(array.shape)


def _as_fewer_rows(layout: Layout, arguments: Arguments) -> Arguments:
    """The start of the buffer, read as that of a lower matrix."""
    buffer, (rows, columns) = arguments
    shape = CHECKED_ROWS, columns
    start = buffer.reshape(-1)[: buffer.numel() // rows * CHECKED_ROWS]
    return start.view(layout.buffer_shape(shape)), shape


def _in_torch(layout: Layout, array: torch.Tensor) -> Callable[[], object]:
    shape, bits, offset = tuple(array.shape), layout.bits or 8, layout.offset
    sizes, stored = layout.digit_sizes(shape), layout.buffer_shape(shape)
    split, order = list(sizes.values()), [list(sizes).index(name) for name in layout.memory_order]
    word, in_word = getattr(torch, layout.word), 8 * layout.word_bytes // bits
    transposed = layout.transposed

    def pack(array: torch.Tensor) -> torch.Tensor:
        fields = (array + offset).to(word).view(split).permute(order).reshape(-1, in_word)
        words = fields[:, 0]
        for place in range(1, in_word):
            words = words | fields[:, place] << bits * place
        return (words.reshape(stored[::-1]).T if transposed else words).contiguous()

    return compiled(pack)(array)


def _torchao_interleave(array: torch.Tensor) -> Callable[[], object]:
    from torchao.prototype.mx_formats.kernels import triton_mx_block_rearrange

    return partial(triton_mx_block_rearrange, array)
