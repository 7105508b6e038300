"""The launcher of the backward pass of LayerNorm and RMSNorm."""

from pathlib import Path

import torch

from bitparity.device.codegen.declarations import cpp_bool
from bitparity.device.ops.rows import MOST_THREADS, threads_for
from bitparity.device.ops.transposes import column_sums
from bitparity.device.runtime.launching import launch, processors_of
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import dense_like, dense_matrix, value_type


def norm_backward(
    dz: torch.Tensor,
    x: torch.Tensor,
    mu: torch.Tensor | None,
    rsigma: torch.Tensor,
    gamma: torch.Tensor,
    *,
    zero_centered_gamma: bool = False,
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """dx, dgamma and dbeta of LayerNorm; or, if `mu` is None, dx and dgamma of RMSNorm."""
    x = dense_matrix("x", x)
    rows, columns = x.shape
    piece = 16 // x.element_size()
    choices = map(cpp_bool, (columns % piece == 0, mu is not None, zero_centered_gamma))
    entry = f"norm_backward<{value_type('x', x.dtype)}, {', '.join(choices)}>"
    inputs = [
        dense_like("dz", dz, x.shape, x.dtype),
        x,
        None if mu is None else dense_like("mu", mu, (rows,), torch.float32),
        dense_like("rsigma", rsigma, (rows,), torch.float32),
        dense_like("gamma", gamma, (columns,), x.dtype),
    ]
    threads = threads_for(columns, piece)
    # As many blocks as are resident at once, since each leaves a row of sums behind.
    blocks = min(rows, processors_of(x.device, 1) * (MOST_THREADS // threads))
    dx = torch.empty_like(x)
    sums = x.new_empty(blocks, 1 if mu is None else 2, columns, dtype=torch.float32)
    launch(
        Program(sources / "fused/norm_backward.cu", (entry,)),
        entry,
        blocks,
        [*inputs, dx, sums, rows, columns],
        block=threads,
    )
    return dx, *column_sums(sums, x.dtype, sources)
