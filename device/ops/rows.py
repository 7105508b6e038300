"""Launchers of the kernels that compute a row's values in one block: norms, and SiLU times up."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from bitparity.device.codegen.declarations import cpp_bool
from bitparity.device.codegen.fused_choices import IN_FLOAT32, Arithmetic, fp8_type, scaling_state
from bitparity.device.runtime.launching import Argument, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.tensors import dense_like, dense_matrix, per_expert, value_type
from bitparity.reference.base.errors import InputError

PIECE, HELD, MOST_THREADS = 8, 4, 512  # as in rows.cuh
# Half of what all resident blocks hold. Much further ahead, rows leave the cache again unread.
_BYTES_AHEAD = 4 << 20
_MOST_BYTES_IN_A_PREFETCH = 1 << 17
_MOST_COLUMNS = 2**30


def threads_for(columns: int, piece: int = PIECE) -> int:
    if columns > _MOST_COLUMNS:
        raise InputError(f"x has {columns} columns; the limit is 2**30.")
    return min(max(-(-columns // (32 * piece * HELD)), 1) * 32, MOST_THREADS)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows:
    """A float32 matrix that a kernel computes as it goes.

    `kind` is a type of rows.cuh, and `choices` are its last template arguments.
    """

    kind: str
    choices: str
    x: torch.Tensor
    columns: int
    arithmetic: Arithmetic
    gamma: torch.Tensor | None = None
    beta: torch.Tensor | None = None
    eps: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), self.columns

    def entry(self, kernel: str, more: str) -> str:
        """These kernels are large, so each type of input is built only when it is used."""
        rounds = self.arithmetic.roundings_type
        threads = threads_for(self.columns)
        full = threads if self.columns == threads * HELD * PIECE else 0
        inputs = f"RowInputs<{{0}}, {cpp_bool(self.columns % PIECE == 0)}, {full}>"
        template = f"{kernel}<{self.kind}<{inputs}, {rounds}, {self.choices}>, {rounds}, {more}>"
        return template.format(value_type("x", self.x.dtype))

    @property
    def numbers(self) -> list[Argument]:
        row_bytes = self.x.shape[1] * self.x.element_size()
        ahead = _BYTES_AHEAD // row_bytes if 0 < row_bytes <= _MOST_BYTES_IN_A_PREFETCH else 0
        return [*self.shape, ahead, np.float32(self.eps)]


def normed(
    x: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    arithmetic: Arithmetic = IN_FLOAT32,
) -> Rows:
    """LayerNorm if there is a `beta`, or else RMSNorm. The weights have x's dtype."""
    x = dense_matrix("x", x)
    return Rows(
        kind="NormedRow",
        choices=f"{cpp_bool(beta is not None)}, {cpp_bool(zero_centered_gamma)}",
        x=x,
        columns=x.shape[1],
        arithmetic=arithmetic,
        gamma=dense_like("gamma", gamma, x.shape[1:], x.dtype),
        beta=None if beta is None else dense_like("beta", beta, x.shape[1:], x.dtype),
        eps=eps,
    )


def gated(x: torch.Tensor, *, arithmetic: Arithmetic = IN_FLOAT32) -> Rows:
    """SiLU of the left half of `x`, times its right half."""
    x = dense_matrix("x", x)
    if x.shape[1] % 2:
        raise InputError(f"x has shape {list(x.shape)}; give it two halves of equal width.")
    return Rows(
        kind="GatedRow",
        choices=arithmetic.math_type,
        x=x,
        columns=x.shape[1] // 2,
        arithmetic=arithmetic,
    )


def to_fp8(
    rows: Rows,
    scale: torch.Tensor | float,
    amax: torch.Tensor | float = 0.0,
    *,
    format: object = "e4m3fn",
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """Codes, a norm's statistics, the new running amax, and `1 / scale`."""
    scale, amax, scale_inv = scaling_state(scale, amax, rows.x)
    state = scale, amax, scale_inv
    return *_cast(rows, fp8_type(format), torch.uint8, state, sources), amax, scale_inv


def to_values(
    rows: Rows,
    dtype: str = "input",
    amax: torch.Tensor | float | None = None,
    *,
    sources: Path = KERNEL_FOLDER,
) -> tuple[torch.Tensor, ...]:
    """The values rounded to `dtype`, a norm's statistics, and the new running amax if given one."""
    rows = replace(rows, arithmetic=replace(rows.arithmetic, intermediate_dtype=dtype))
    out_dtype = rows.x.dtype if dtype == "input" else getattr(torch, dtype)
    out_type = "{0}" if dtype == "input" else value_type("dtype", out_dtype)
    new = None if amax is None else per_expert("amax", amax, rows.x).reshape(()).clone()
    outputs = _cast(rows, out_type, out_dtype, (None, new, None), sources)
    return outputs if new is None else (*outputs, new)


def _cast(
    rows: Rows,
    out_type: str,
    dtype: torch.dtype,
    state: tuple[torch.Tensor | None, ...],
    sources: Path,
) -> tuple[torch.Tensor, ...]:
    x, (scale, amax, scale_inv) = rows.x, state
    entry = rows.entry("row_cast", f"{out_type}, {cpp_bool(amax is not None)}")
    out = x.new_empty(rows.shape, dtype=dtype)
    mu, rsigma = (
        None if weight is None else x.new_empty(len(x), dtype=torch.float32)
        for weight in (rows.beta, rows.gamma)
    )
    launch(
        Program(sources / "fused/row_cast.cu", (entry,)),
        entry,
        max(1, len(x)),
        [x, rows.gamma, rows.beta, mu, rsigma, *rows.numbers, scale, out, amax, scale_inv],
        block=threads_for(rows.columns),
    )
    return out, *(statistic for statistic in (mu, rsigma) if statistic is not None)
