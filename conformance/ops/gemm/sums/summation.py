"""What a kernel declares about its sums along K, and the sums that follow from that."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from bitparity.conformance.ops.gemm.ports import as_given
from bitparity.conformance.ops.gemm.sums.problem import Problem, ends_of, hull, scaled_sums
from bitparity.reference.base.arrays import DType, ceil_div
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.sums import Held, bound_sums
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import (
    ACCUMULATIONS,
    Accumulation,
    accumulation,
    operand_kind,
    require_block_scales,
)
from bitparity.reference.gemm.products import Order, chain_sums, product

# By architecture. Any other GPU may be as weak as the weakest of them all.
_GENERATIONS = {
    "sm_70": "volta",
    "sm_80": "ampere",
    "sm_86": "ampere",
    "sm_87": "ampere",
    "sm_89": "ada",
    "sm_90a": "hopper",
    "sm_100a": "blackwell",
    "sm_120a": "rtx_blackwell",
    "gfx942": "cdna3",
}
# No instruction rounds a 16-bit accumulator more often than this.
_NARROWEST_SLICE = 8


@dataclass(frozen=True, kw_only=True)
class Summation:
    """`accumulation` is None if undeclared. `split_k` is None if K may be split in any way."""

    accumulation: str | Accumulation | None = None
    promote_every: int | None = None
    split_k: int | None = 1
    split_k_tile: int = 128
    split_k_dtype: str = "float32"
    scale_order: str = "any"
    device: str = "cpu"
    # Under block scales that a tensor core could take: a's and b's, then those of their scales.
    formats: tuple[Format, ...] = ()

    def require_fit(self, kind: str, block: int) -> None:
        model, interval = self.model(kind), self.promote_every
        if interval and model is None:
            raise InputError(f"promote_every is {interval}; declare the accumulation too.")
        if interval and model and interval % model.depth:
            raise InputError(
                f"promote_every is {interval}; give a multiple of {model.depth}, which one "
                f"instruction of {model.name} takes."
            )
        if model and model.block_scaled:
            require_block_scales(model, self.formats, block)
        elif interval and block % interval:
            raise InputError(f"promote_every is {interval}; give a divisor of the block, {block}.")
        if block and self.split_k not in (None, 1) and self.split_k_tile % block:
            raise InputError(
                f"split_k_tile is {self.split_k_tile}; give a multiple of the block, {block}."
            )

    def model(self, operands: object) -> Accumulation | None:
        return None if self.accumulation is None else accumulation(self.accumulation, operands)

    def weakest(self, operands: object) -> Accumulation:
        """The declared model, or else one that keeps no more than any on this device."""
        return self.model(operands) or _weakest(self.device, operands)

    def fixes_bits(self, operands: object) -> bool:
        """Whether a model gives every bit. Integers need none, since their sums are exact."""
        model = None if isinstance(operands, np.dtypes.Int8DType) else self.model(operands)
        return model is not None and model.fixes_order and self.split_k is not None

    def is_coarse(self, operands: object) -> bool:
        """Whether its instruction keeps less than float32 does, so that the bound says little."""
        model = self.weakest(operands)
        return model.unit == "tensor_core" and min(model.fraction_bits, model.result_bits) < 23

    def sums(self, problem: Problem) -> Interval:
        """Those that the model gives, or without one those that the bound allows."""
        bound, operands = self.bound(problem), problem.a.values.dtype
        if not self.fixes_bits(operands):
            return bound
        is_exact = bound.is_point and not self.weakest(operands).flushes_subnormals
        return bound if is_exact else self.modelled(problem)

    def bound(self, problem: Problem) -> Interval:
        """The exact sums, and how far any order may take them."""
        a, b, dtype = problem.a, problem.b, problem.a.values.dtype
        if dtype == np.int8:
            left, right = (x.values + (0.0 if x.offsets is None else x.offsets) for x in (a, b))
            return Interval.of(left.astype(np.float64) @ right.astype(np.float64).T)
        held = None if self.held_in(dtype) == "float32" else self.partial_sums(problem)
        # Unless a model says otherwise, a kernel may scale its operands, which a power of two
        # does without rounding.
        scales = problem.a_scale, problem.b_scale
        a_rounds, b_rounds = (np.abs(np.frexp(scale)[0]) != 0.5 for scale in scales)
        rescaled = (a_rounds | b_rounds) & (not self.fixes_bits(dtype))
        model, chain = self.weakest(dtype), self.promote_every
        return bound_sums(a, b, model, chain, held, rescaled, problem.operand_error)

    def partial_sums(self, problem: Problem) -> Held:
        """How they are held, if that is in 16 bits."""
        format = get_format(self.held_in(problem.a.values.dtype))
        return Held(
            format,
            format.mantissa_bits + 1,
            self.split_k or ceil_div(problem.a.values.shape[1], _NARROWEST_SLICE) or 1,
            problem.a_scale.astype(np.float64) * problem.b_scale,
            np.abs(problem.bias) + np.abs(problem.c),
        )

    @np.errstate(all="ignore")
    def modelled(self, problem: Problem) -> Interval:
        """The declared model's sums. They differ only in the order of a block's scales."""
        a, b = problem.a, problem.b
        model = self.weakest(a.values.dtype)
        order = Order(
            promote_every=self.promote_every,
            split_k=self.split_k or 1,
            split_k_tile=self.split_k_tile,
            split_k_dtype=self.held_in(a.values.dtype),
        )
        if model.block_scaled:
            require_block_scales(model, self.formats, b.block)
            scales = [as_given(np.asarray(x.scales), self.formats[-1]) for x in (a, b)]
            return hull(product(a.values, b.values, model, order, block_scales=scales))
        if b.scales is None:
            return hull(product(a.values, b.values, model, order))
        a_scales = np.ones((1, b.scales.shape[1]), np.float32) if a.scales is None else a.scales
        length = self.promote_every or b.block
        runs = []
        for run in order.runs(a.values.shape[1]):
            total = hull(np.zeros((len(a.values), len(b.values))))
            chains = chain_sums(a.values[:, run], b.values[:, run], model, length)
            for number, chain in enumerate(chains if a.values.shape[1] else ()):
                at = (run.start + number * length) // b.block
                scaled = partial(scaled_sums, chain, a_scales[:, at, None], b.scales[:, at])
                sums = (each for end in ends_of(total) for each in scaled(end, self.scale_order))
                total = hull(*(each.astype(np.float32) for each in sums))
            runs.append([end.astype(np.float32) for end in (total.low, total.high)])
        return hull(*(order.join(list(ends)) for ends in zip(*runs, strict=True)))

    def held_in(self, dtype: DType) -> str:
        return dtype.name if self.split_k_dtype == "input" else self.split_k_dtype

    def describe(self, operands: object) -> str:
        model = self.weakest(operands)
        text = model.describe()
        if self.accumulation is None:
            return f"{text}, the weakest known for these operands on {self.device}"
        if self.promote_every:
            text += f", promoted every {self.promote_every}"
        elif model.unit == "tensor_core":
            text += ", in one chain"
        if self.split_k != 1:
            text += f", K split {self.split_k} ways" if self.split_k else ", K split in any way"
        if self.split_k_dtype != "float32":
            held = "the input's type" if self.split_k_dtype == "input" else self.split_k_dtype
            text += f", partial sums held in {held}"
        return text


@cache
def generation_of(device: str) -> str | None:
    """The prefix of the models of this GPU, if it is a known one."""
    import torch

    from bitparity.device.runtime.gpu import architecture_of

    if not device.startswith("cuda") or not torch.cuda.is_available():
        return None
    return _GENERATIONS.get(architecture_of(torch.device(device)))


def tensor_cores_of(device: str, kind: str) -> list[Accumulation]:
    """The models for this kind of operand that the device may follow."""
    models = (by_kind[kind] for by_kind in ACCUMULATIONS.values() if kind in by_kind)
    prefix = generation_of(device) or ""
    return [each for each in models if each.unit == "tensor_core" and each.name.startswith(prefix)]


def _weakest(device: str, operands: object) -> Accumulation:
    if device == "cpu":
        return accumulation("float32", operands)
    # A chip with no instruction for these operands converts them to float16.
    models = tensor_cores_of(device, operand_kind(operands)) or tensor_cores_of(device, "fp16")
    if len(models) == 1:
        return models[0]
    fields = ("products", "fraction_bits", "result_bits")
    least: dict[str, Any] = {name: min(getattr(m, name) for m in models) for name in fields}
    return Accumulation(**least)
