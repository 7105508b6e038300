"""Products of matrices, and convolutions: sums of products under the kernel's accumulation."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.conformance.tracing.nodes import dtype_of, example_of, name_of
from bitparity.conformance.tracing.ranges.arithmetic import add, multiply, or_flushed
from bitparity.conformance.tracing.ranges.casts import HALVES
from bitparity.conformance.tracing.ranges.context import Context, NoRule
from bitparity.conformance.tracing.ranges.moves import MOVES
from bitparity.conformance.tracing.ranges.range import SMALLEST_NORMAL, Binary, Range
from bitparity.conformance.tracing.ranges.sums import step_of, summed
from bitparity.reference.bounds.sums import Operand, bound_sums, error_in
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import Accumulation, operand_kind
from bitparity.reference.gemm.products import matmul

# A model takes about a second for this many products. Beyond that only its bound is used.
_MODELLED_PRODUCTS = 1 << 26
_TF32_ERROR = 2.0**-10


class _Source(NamedTuple):
    """The narrowest format that an operand has passed through, and whether it was scaled since."""

    format: Format
    is_scaled: bool = False


def _source_of(node: Any) -> _Source:
    """A reference widens and scales its operands, and a tensor core takes them as they were."""
    dtype, name = dtype_of(node), name_of(node)
    if name == "decode":
        return _Source(
            get_format(node.args[1] if get_format(node.args[1]).kind == "float" else "bf16")
        )
    if not dtype.is_floating_point:
        return _Source(get_format("bf16"))
    found = [_Source(get_format(torch.float32 if dtype == torch.float64 else dtype))]
    if name in ("mul", "div"):
        size = example_of(node).numel()
        whole = (each for each in node.all_input_nodes if example_of(each).numel() == size)
        found += [_Source(_source_of(each).format, True) for each in whole]
    elif (name in MOVES or name in ("_to_copy", "getitem")) and isinstance(node.args[0], Node):
        found.append(_source_of(node.args[0]))
    elements = [each for each in found if each.format.kind == "float"] or [
        _Source(get_format("bf16"))
    ]
    return min(elements, key=lambda each: each.format.bits)


class _Sums(NamedTuple):
    """How the kernel multiplies two operands, which came from these `sources`."""

    summation: Summation
    sources: tuple[_Source, _Source]
    kind: str

    @staticmethod
    def at(c: Context, a: Any, b: Any) -> "_Sums":
        options, sources = c.options, (_source_of(a), _source_of(b))
        summation = Summation(
            accumulation=options.accumulation,
            promote_every=options.promote_every,
            device=c.kernel_device,
        )
        kind = operand_kind(max((each.format for each in sources), key=lambda each: each.bits))
        # TF32 has to be declared. The bound for 16 bits holds for float32 multiply-adds too.
        kind = "fp16" if kind == "tf32" and options.accumulation is None else kind
        summation.require_fit(kind, 0)
        return _Sums(summation, sources, kind)

    @property
    def model(self) -> Accumulation:
        return self.summation.weakest(self.kind)


@cache
def _share_lost(model: Accumulation, depth: int, promote_every: int | None) -> float:
    """Of the products' magnitudes, as the GEMM contracts' bound gives it for an inexact sum."""
    row = Operand(np.full((1, max(depth, 1)), 1 / 3, np.float32))
    bound = bound_sums(row, row, model, promote_every)
    return float((error_in(bound) / bound.value).item())


def _bounded(
    c: Context,
    sums: _Sums,
    contract: Binary,
    a: Range,
    b: Range,
    depth: int,
    step: Tensor,
    bias: Range | None,
) -> Range:
    """`contract` sums `depth` products for each result, all of them multiples of `step`."""
    model = sums.model
    on_cores = model.unit == "tensor_core"
    left, right = (x.map(lambda end: end.nan_to_num(0, 0, 0)) for x in (a, b))
    # A CPU's instructions for bfloat16 products flush subnormal operands and sums.
    flushes = c.kernel_device == "cpu" and sums.kind == "bf16"
    left, right = (or_flushed(x) if flushes else x for x in (left, right))
    left_size, right_size = left.largest, right.largest
    exact = Range.of(contract(left.value, right.value))

    def as_aligned(size: Tensor, source: _Source) -> Tensor:
        """A tensor core aligns a subnormal as the smallest normal value."""
        if not on_cores or source.is_scaled:
            return size
        return size.clamp(min=2.0**source.format.emin).mul_(size.sign())

    size = contract(*map(as_aligned, (left_size, right_size), sums.sources))
    if bias is not None:
        exact, size, step = (
            exact + bias,
            size + bias.finite_size,
            torch.minimum(step, step_of(bias)),
        )
    depth += bias is not None
    terms = depth if on_cores else min(depth, (c.options.chain or depth) + 1)
    share = _share_lost(model, terms, c.options.promote_every)
    bits = 1 + min(model.fraction_bits, model.result_bits) if on_cores else 24
    if on_cores and sums.kind == "tf32":
        share, bits = share + 2 * _TF32_ERROR * (1 + share), 11
    radius = size * share + size.sign() * (depth * SMALLEST_NORMAL * (1 if flushes else share))
    radius.masked_fill_((size < step * 2.0**bits) & (step >= SMALLEST_NORMAL), 0)
    if not left.is_point:
        radius += contract(_reach(left), right_size)
    if not right.is_point:
        radius += contract(left_size, _reach(right))
    y = summed(exact, radius, size)
    if a.is_finite and b.is_finite:
        return y

    def meets(test: Callable[[Range], Tensor]) -> Tensor:
        ones = torch.ones_like(a.low), torch.ones_like(b.low)
        return contract(test(a).double(), ones[1]) + contract(ones[0], test(b).double()) > 0

    special = Range.of(contract(a.known_value, b.known_value))
    special = special if bias is None else special + bias
    is_unknown = (meets(lambda x: ~x.is_certain) | y.is_open) & ~meets(lambda x: x.low.isnan())
    return special.open_where(is_unknown).where(meets(lambda x: ~x.largest.isfinite()), y)


def _reach(x: Range) -> Tensor:
    return torch.maximum(x.high - x.value, x.value - x.low)


def _of_integers(a: Range, b: Range) -> Range:
    exact = Range.of(a.known_value @ b.known_value)
    if a.is_point and b.is_point:
        return exact
    return exact.widened((a.high - a.low) @ b.largest + a.largest @ (b.high - b.low))


def _modelled(sums: _Sums, a: Range, b: Range) -> Range | None:
    """The bits of a declared model, where the tensor core's operands are known."""
    formats = [each.format for each in sums.sources]
    is_known = a.is_point and b.is_point and not any(each.is_scaled for each in sums.sources)
    is_small = 0 < a.low.numel() * b.shape[-1] <= _MODELLED_PRODUCTS
    # Libraries round or cut float32 to TF32, as they please.
    is_known &= sums.kind != "tf32"
    if not (is_known and is_small and sums.summation.fixes_bits(sums.kind)):
        return None
    if len(set(map(operand_kind, formats))) > 1:
        formats = [max(formats, key=lambda each: each.bits)] * 2
    wide = [x.reshape(-1, *x.shape[-2:]).cpu().numpy() for x in (a.low, b.low.mT)]
    narrow = [x.astype(format.dtype) for x, format in zip(wide, formats, strict=True)]
    if not all(np.array_equal(x, y.astype(float), True) for x, y in zip(wide, narrow, strict=True)):
        return None
    every = sums.summation.promote_every
    bits = [matmul(x, y, sums.model, promote_every=every) for x, y in zip(*narrow, strict=True)]
    values = torch.from_numpy(np.stack(bits)).to(a.low).reshape(*a.shape[:-1], -1)
    return Range.of(values).with_either_zero()


def product(
    c: Context, a: Range, b: Range, bias: Range | None = None, may_be_exact: Tensor | bool = True
) -> Range:
    """Of two matrices or two batches of them, which are the node's operands after any bias."""
    if c.step.is_whole:
        return _of_integers(a, b) if bias is None else _of_integers(a, b) + bias
    sums = _Sums.at(c, *c.step.node.args[c.step.name == "addmm" :][:2])
    if (bits := _modelled(sums, a, b)) is not None:
        return bits if bias is None else add(bits, bias)
    step = a.constant(math.inf).low
    if depth := a.shape[-1]:
        step = step_of(a).amin(-1, keepdim=True) * step_of(b).amin(-2, keepdim=True)
    step = (step.nan_to_num(math.inf, math.inf) * may_be_exact).nan_to_num_(0, math.inf)
    return _bounded(c, sums, torch.matmul, a, b, depth, step, bias)


def product_with_bias(
    c: Context, bias: Range, a: Range, b: Range, beta: float = 1, alpha: float = 1
) -> Range:
    if beta != 1 or alpha != 1:
        raise NoRule("`alpha` and `beta` have no rule; write alpha * (a @ b) + beta * c.")
    return product(c, a, b, bias)


def scaled_product(
    c: Context,
    a: Range,
    b: Range,
    scale_a: Range,
    scale_b: Range,
    bias: Range | None = None,
    scale_result: Range | None = None,
    *others: Any,
    **more: Any,
) -> Range:
    fits = scale_a.low.numel() == 1 or scale_a.shape == (a.shape[0], 1)
    fits &= scale_b.low.numel() == 1 or scale_b.shape == (1, b.shape[1])
    if (
        not fits
        or dtype_of(c.step.node) not in (*HALVES, torch.float32)
        or a.shape[1] != b.shape[0]
    ):
        raise NoRule(
            "Only scales for a tensor or its rows have a rule, and results of 16 or 32 bits; "
            "multiply each operand by its scales, and use `@`."
        )
    # A kernel may scale its operands first, which only a power of two does without rounding.
    first, second = (x.low.frexp()[0].abs() == 0.5 for x in (scale_a, scale_b))
    y = multiply(multiply(product(c, a, b, None, first & second), scale_a), scale_b, earlier=2)
    return y if bias is None else add(y, bias)


def convolution(c: Context, x: Range, weight: Range, bias: Range | None, *geometry: Any) -> Range:
    def contract(first: Tensor, second: Tensor) -> Tensor:
        sums: Tensor = torch.ops.aten.convolution(first, second, None, *geometry)
        return sums

    if not weight.is_finite:
        # Only some kernels multiply it by the zeros of the padding.
        return c.anything()
    is_transposed = geometry[3]
    depth = weight.low.numel() // weight.shape[1 if is_transposed else 0]
    step = (step_of(x).amin() * step_of(weight).amin()).nan_to_num(math.inf, math.inf)
    if bias is not None:
        bias = bias.map(lambda end: end.reshape(-1, *[1] * (weight.low.ndim - 2)))
    sums = _Sums.at(c, *c.step.node.args[:2])
    return _bounded(c, sums, contract, x, weight, depth, step, bias)
