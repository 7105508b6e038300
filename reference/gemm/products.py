"""A matrix product, bit for bit as an accumulation model computes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, as_array, bits_of, ceil_div
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.formats.table import get_format
from bitparity.reference.gemm import accumulations
from bitparity.reference.gemm.accumulations import Accumulation, operand_kind, require_block_scales
from bitparity.reference.gemm.chains import exponents_of, run_chains

SPLIT_K_DTYPES = ("float32", "float16", "bfloat16")
_TF32_BITS = np.uint32(0xFFFFE000)


@dataclass(frozen=True, kw_only=True)
class Order:
    """How a GEMM strings its steps together along K.

    A chain of steps restarts from zero every `promote_every` values of k, and the chains are
    added in order in float32. K is dealt into `split_k` contiguous runs of whole tiles, each
    `split_k_tile` wide. The runs are added in order, and the sum so far is held in
    `split_k_dtype` between them.
    """

    promote_every: int | None = None
    split_k: int = 1
    split_k_tile: int = 128
    split_k_dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.promote_every is not None:
            whole_number("promote_every", self.promote_every, 1)
        whole_number("split_k", self.split_k, 1)
        whole_number("split_k_tile", self.split_k_tile, 1)
        one_of("split_k_dtype", self.split_k_dtype, SPLIT_K_DTYPES)

    def runs(self, depth: int) -> list[slice]:
        width = max(1, ceil_div(depth, self.split_k_tile * self.split_k)) * self.split_k_tile
        return [slice(start, start + width) for start in range(0, max(depth, 1), width)]

    def join(self, sums: list[Array]) -> Array:
        held = FLOAT_DTYPES[self.split_k_dtype]
        with np.errstate(all="ignore"):
            return reduce(lambda total, run: total.astype(held).astype(np.float32) + run, sums)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    accumulation: str | Accumulation = "exact",
    *,
    c: ArrayLike | None = None,
    block_scales: tuple[ArrayLike, ArrayLike] | None = None,
    promote_every: int | None = None,
    split_k: int = 1,
    split_k_tile: int = 128,
    split_k_dtype: str = "float32",
) -> Array:
    """Compute c + a @ b.T in float32, as the tensor-core model `accumulation` does.

    `a` is [M, K] and `b` is [N, K], of NumPy or ml_dtypes floats.

    `c` is the accumulator that the first step starts from. A chain of steps restarts from zero
    every `promote_every` values of k, where 0 means never. K is dealt into `split_k` runs of tiles
    that are `split_k_tile` wide, and the runs' sum so far is held in `split_k_dtype`.

    A tensor core ignores the low 13 bits of a float32 operand.
    "float32" allows any order, and is computed here from k = 0 up. int8 operands give int32.
    A block-scaled model takes `block_scales`, [M, K / block] and [N, K / block] of E8M0 or E4M3.
    """
    left, right = _operands(a, b)
    order = Order(
        promote_every=None if promote_every == 0 else promote_every,
        split_k=split_k,
        split_k_tile=split_k_tile,
        split_k_dtype=split_k_dtype,
    )
    shape = (len(left), len(right))
    if left.dtype == right.dtype == np.int8:
        if accumulation != "exact" or block_scales is not None:
            raise InputError("int8 operands are summed exactly; give no accumulation or scales.")
        exact = (left.astype(np.float64) @ right.astype(np.float64).T).astype(np.int64)
        return np.asarray(exact + (0 if c is None else _start(c, np.int32, shape)), np.int32)
    if operand_kind(left.dtype) != operand_kind(right.dtype):
        raise InputError(
            f"a is {left.dtype} and b is {right.dtype}; no instruction mixes them, so convert one."
        )
    model = accumulations.accumulation(accumulation, left.dtype)
    if (order.promote_every or 0) % model.depth:
        raise InputError(
            f"promote_every is {promote_every}; give a multiple of {model.depth}, "
            f"which one instruction of {model.name} takes."
        )
    start = None if c is None else _start(c, np.float32, shape)
    return product(left, right, model, order, start, _scales(block_scales, left, right, model))


def product(
    a: Array,
    b: Array,
    model: Accumulation,
    order: Order,
    c: Array | None = None,
    block_scales: Sequence[Array] = (),
) -> Array:
    """`matmul` without its checks."""
    spread = [each.repeat(a.shape[1] // max(each.shape[1], 1), axis=1) for each in block_scales]
    runs, sums = order.runs(a.shape[1]), []
    width = runs[0].stop
    length = min(order.promote_every or width, width)
    count = ceil_div(width, length)
    # Whole runs of whole chains are computed side by side, which is many times faster.
    together = 1 if width % length else max(a.shape[1] // width, 1)
    for part in (slice(0, together * width), *runs[together:]):
        start, scales = None if part.start else c, [each[:, part] for each in spread]
        chains = chain_sums(a[:, part], b[:, part], model, length, start, scales)
        with np.errstate(all="ignore"):
            sums += [reduce(np.add, chains[n : n + count]) for n in range(0, len(chains), count)]
    return order.join(sums)


def chain_sums(
    a: Array,
    b: Array,
    model: Accumulation,
    length: int | None,
    c: Array | None = None,
    scales: Sequence[Array] = (),
) -> Array:
    """The result of each chain of `length` values of k, or of one over them all: [chains, M, N].

    A block-scaled model needs the `scales` of a and of b, one for each element.
    """
    depth = max(a.shape[1], 1)
    values = [_as_read(operand, model) for operand in (a, b)]
    emins: list[int | Array] = [get_format(operand.dtype).emin for operand in (a, b)]
    for side, given in enumerate(scales):
        # The instruction does not read the sign of an E4M3 scale.
        factors = np.abs(_as_read(given, model))
        with np.errstate(invalid="ignore"):
            values[side] *= factors
        emins[side] += exponents_of(factors, get_format(given.dtype).emin)
    return run_chains(values[0], values[1], model, min(length or depth, depth), emins, c)


def as_tf32(x: Array) -> Array:
    """float32 values without the 13 bits that a tensor core ignores. NaN stays NaN."""
    return np.where(np.isnan(x), x, (bits_of(x) & _TF32_BITS).view(np.float32))


def _as_read(operand: Array, model: Accumulation) -> Array:
    with np.errstate(invalid="ignore"):
        if model.unit == "tensor_core" and operand.dtype == np.float32:
            operand = as_tf32(operand)
        return operand.astype(np.float64)


def _operands(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    left, right = as_array("a", a), as_array("b", b)
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[1]:
        raise InputError(
            f"a has shape {left.shape} and b has shape {right.shape}; give [M, K] and [N, K]."
        )
    for name, operand in (("a", left), ("b", right)):
        is_code = operand.dtype.kind in "iub" and not left.dtype == right.dtype == np.int8
        if is_code or operand.dtype == np.float64:
            raise InputError(
                f"{name} has dtype {operand.dtype}; give floats of 32 bits or fewer, or two int8 "
                f"arrays. View codes as their format: {name}.view(ml_dtypes.float8_e4m3fn)."
            )
    return left, right


def _scales(
    given: tuple[ArrayLike, ArrayLike] | None, a: Array, b: Array, model: Accumulation
) -> list[Array]:
    scales = [as_array("block_scales", each) for each in (() if given is None else given)]
    if not model.block_scaled:
        if scales:
            raise InputError(f"accumulation {model.name!r} takes no block_scales; leave them out.")
        return []
    shapes = [each.shape for each in scales]
    blocks = shapes[0][-1] if scales and shapes[0] else 0
    block = a.shape[1] // max(blocks, 1)
    if shapes != [(len(a), blocks), (len(b), blocks)] or block * blocks != a.shape[1]:
        raise InputError(
            f"accumulation {model.name!r} needs block_scales of [M, K / block] and [N, K / block], "
            f"with M, N, K = {len(a)}, {len(b)}, {a.shape[1]}, but is given {shapes or 'none'}."
        )
    require_block_scales(model, [get_format(each.dtype) for each in (a, b, *scales)], block)
    return scales


def _start(c: ArrayLike, dtype: type, shape: tuple[int, int]) -> Array:
    array = as_array("c", c)
    if array.dtype != dtype or array.shape != shape:
        raise InputError(
            f"c is {array.dtype} of shape {array.shape}; give {dtype.__name__} of shape {shape}."
        )
    return array
