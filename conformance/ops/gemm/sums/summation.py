"""What a kernel declares about its sums along K, and the sums that follow from that."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bitparity.conformance.ops.gemm.arguments import as_given
from bitparity.conformance.ops.gemm.sums.problem import Ends, Problem, distinct, hull, scaled_sums
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.sums import Held, SumBound, bound_sums
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import (
    ACCUMULATIONS,
    Accumulation,
    accumulation,
    fixes_order,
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
    # For the diagnosis: bits that partial sums keep beyond those of `split_k_dtype`.
    spare_bits: int = 0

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
        model = self.model(operands)
        return model is not None and fixes_order(model) and self.split_k is not None

    def flushes(self, operands: object) -> bool:
        return self.weakest(operands).flushes_subnormals

    def bound(self, problem: Problem) -> SumBound:
        a, b = problem.a, problem.b
        dtype, held = a.values.dtype, None
        if self._held_in(dtype) != "float32":
            format = get_format(self._held_in(dtype))
            held = Held(
                format,
                format.mantissa_bits + 1 + self.spare_bits,
                self.split_k or -(-a.values.shape[1] // _NARROWEST_SLICE) or 1,
                problem.a_scale.astype(np.float64) * problem.b_scale,
                np.abs(problem.bias) + np.abs(problem.c),
            )
        if dtype == np.int8:
            exact = a.values.astype(np.float64) @ b.values.astype(np.float64).T
            return SumBound(exact, np.zeros_like(exact))
        # Unless a model says otherwise, a kernel may scale its operands, which a power of two
        # does without rounding.
        a_rounds, b_rounds = (
            np.abs(np.frexp(s)[0]) != 0.5 for s in (problem.a_scale, problem.b_scale)
        )
        rescaled = (a_rounds | b_rounds) & (not self.fixes_bits(dtype))
        bound = bound_sums(a, b, self.weakest(dtype), self.promote_every, held, rescaled)
        return SumBound(bound.exact, bound.error + problem.doubt)

    def modelled(self, problem: Problem) -> Ends:
        """The declared model's sums. They differ only in the order of a block's scales."""
        a, b = problem.a, problem.b
        model = self.weakest(a.values.dtype)
        order = Order(
            promote_every=self.promote_every,
            split_k=self.split_k or 1,
            split_k_tile=self.split_k_tile,
            split_k_dtype=self._held_in(a.values.dtype),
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
                total = self._promoted(chain, a_scales[:, at, None], b.scales[:, at], total)
            runs.append([end.astype(np.float32) for end in total])
        return hull(*(order.join(list(ends)) for ends in zip(*runs, strict=True)))

    def _promoted(self, chain: Array, a_scale: Array, b_scale: Array, total: Ends) -> Ends:
        sums = (
            each.astype(np.float32)
            for end in distinct(total)
            for each in scaled_sums(chain, a_scale, b_scale, end, self.scale_order)
        )
        return hull(*sums)

    def _held_in(self, dtype: DType) -> str:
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


def _weakest(device: str, operands: object) -> Accumulation:
    if device == "cpu":
        return accumulation("float32", operands)
    generation = generation_of(device)

    def on_this_gpu(kind: str) -> list[Accumulation]:
        models = (by_kind[kind] for by_kind in ACCUMULATIONS.values() if kind in by_kind)
        return [
            model
            for model in models
            if model.unit == "tensor_core" and generation in (None, model.name.partition(".")[0])
        ]

    # A chip with no instruction for these operands converts them to float16.
    models = on_this_gpu(operand_kind(operands)) or on_this_gpu("fp16")
    if len(models) == 1:
        return models[0]
    fields = ("products", "fraction_bits", "result_bits")
    least: dict[str, Any] = {name: min(getattr(m, name) for m in models) for name in fields}
    return Accumulation(**least)
