"""The experts of a layer: two GEMMs with a gated activation between them, as ranges.

After each step, a kernel may round to the activations' 16-bit type or go on in float32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.gemm.accumulations import Accumulation
from bitparity.reference.moe.combining import maybe_rounded
from bitparity.reference.moe.products import E4M3, Matrices, Rows, products
from bitparity.reference.moe.table import Activation, GateUpOrder, Scaling

# A gate that is folded into the product with `up` is rounded in another order.
_PRODUCT_ROUNDINGS = 2
# Of alpha, of log2(e), and of their products with each other and with the gate.
_ALPHA_ROUNDINGS = 4
_GELUS = {"gelu": activations.gelu, "erf_gelu": activations.erf_gelu}


class Steps(NamedTuple):
    """For each pair of a token and an expert. `h` is what the second GEMM is given."""

    gate: Interval
    up: Interval
    h: Interval
    rows: Interval


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts:
    """`tensors` are `w13` and `w2`, and any scales and biases, by the names of `moe/layer`.

    `model_for` gives the weakest accumulation that a kernel may have, for operands of a dtype.
    """

    tensors: Mapping[str, Array]
    dtype: DType
    order: GateUpOrder
    activation: Activation
    weight_on: str
    scaling: Scaling | None
    quantized: tuple[str, ...]
    math: str
    model_for: Callable[[DType], Accumulation]

    def steps(self, x: Array, experts: Array, weights: Interval) -> Steps:
        """`x` [pairs, hidden] goes through `experts` [pairs], with `weights` [pairs, 1]."""

        def weighted(values: Interval, place: str) -> Interval:
            return self._held(values * weights) if place == self.weight_on else values

        tokens = self.operand("x", weighted(Interval.of(x), "input"))
        both = weighted(self._linear(tokens, "13", experts), "gate_up")
        gate, up = (both[:, rows] for rows in self.order.rows(self.tensors["w2"].shape[2]))
        h = self.operand("h", weighted(self.activated(gate, up), "intermediate"))
        return Steps(gate, up, h.values, weighted(self._linear(h, "2", experts), "output"))

    def operand(self, name: str, values: Interval) -> Rows:
        if self.scaling is None or name not in self.quantized:
            return Rows.unquantized(values, self.dtype)
        return Rows.quantized(values, self.scaling, self.tensors.get(f"{name}_scale"))

    def activated(self, gate: Interval, up: Interval) -> Interval:
        own = self.activation
        gate = gate.map(partial(np.minimum, own.limit))
        up = up.map(lambda end: end.clip(-own.limit, own.limit))
        if own.up_offset:
            up = self._held(up + own.up_offset)
        factor = (
            self._silu(gate) if own.function == "silu" else _GELUS[own.function](gate, self.math)
        )
        h = self._held(factor) * up
        return self._held(h.after(_PRODUCT_ROUNDINGS).where(h.low != h.high, h))

    def _silu(self, gate: Interval) -> Interval:
        """As separate operators compute it, whose roundings also cover those of a fused one."""
        argument, alpha = gate, self.activation.alpha
        if alpha != 1:
            argument = self._held((gate * alpha).after(_ALPHA_ROUNDINGS))
        low, high = (activations.sigmoid(end, self.math) for end in (argument.low, argument.high))
        exact = argument.map(lambda end: 1 / (1 + np.exp(-end))).value
        return gate * self._held(Interval(exact, low.low, high.high))

    def _linear(self, left: Rows, suffix: str, experts: Array) -> Interval:
        codes, scales = self.tensors[f"w{suffix}"], self.tensors.get(f"w{suffix}_scale")
        if scales is not None:
            codes = codes.view(np.dtype(E4M3.dtype))
        chain = self.scaling.cell[1] or None if self.scaling and left.dtype != self.dtype else None
        sums = products(left, Matrices(codes, scales), experts, self.model_for(left.dtype), chain)
        if (bias := self.tensors.get(f"b{suffix}")) is not None:
            sums = self._held(sums) + bias[experts]
        return self._held(sums)

    def _held(self, values: Interval) -> Interval:
        return maybe_rounded(values, self.dtype)
