"""A whole mixture-of-experts layer from the plain kernels: sort, multiply, activate, sum."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitparity.device.ops.moe import assignment, sort_pairs, sum_rows
from bitparity.device.runtime.launching import Entry, blocks_for
from bitparity.device.runtime.tensors import (
    dense,
    dense_like,
    dense_matrix,
    optional_like,
    per_expert,
    value_type,
)
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.moe.table import (
    ACTIVATIONS,
    GATE_UP_ORDERS,
    QUANTIZED,
    SCALINGS,
    WEIGHT_PLACES,
    Scaling,
)

_PAIRS, _COLUMNS, _DEPTH = 16, 64, 16  # as in experts.cu
_FUNCTIONS = ("silu", "erf_gelu", "gelu")  # in the order of its `Function`
_KERNELS = (
    *("weigh_tokens<{0}>", "quantize_rows<{0}>", "activate_rows<{0}>"),
    *("multiply<{0}, {0}, {0}>", "multiply<{0}, E4M3, {0}>", "multiply<E4M3, E4M3, {0}>"),
)


def moe_layer(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    scales: str = "none",
    quantized: str = "all",
    gate_up: str = "gate_first",
    activation: str = "silu",
    weight_on: str = "output",
) -> Tensor:
    """Run a whole mixture-of-experts layer, rounding after each step.

    The arguments are the inputs and options that `bitparity explain moe/layer` lists.
    """
    x, w2 = dense_matrix("x", x), dense("w2", w2)
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise InputError(f"x has dtype {x.dtype}; use float16 or bfloat16.")
    if w2.ndim != 3 or not len(w2):
        raise InputError(f"w2 has shape {list(w2.shape)}; give [experts, hidden, intermediate].")
    (tokens, hidden), (experts, _, inner) = x.shape, w2.shape
    scaling = SCALINGS.get(one_of("scales", scales, ("none", *SCALINGS)))
    multiple = (scaling and scaling.block) or _DEPTH
    if hidden % multiple or inner % multiple or not hidden * inner:
        raise InputError(
            f"hidden is {hidden} and intermediate {inner}; give positive multiples of {multiple}."
        )
    topk_ids, expert_map, known = assignment(topk_ids, expert_map, experts)
    top_k = topk_ids.shape[1]
    topk_ids = dense_like("topk_ids", topk_ids, (tokens, top_k), torch.int32)
    weights = dense_like("topk_weights", topk_weights, topk_ids.shape, torch.float32)
    # The weights by the step that they multiply.
    weights_on = {one_of("weight_on", weight_on, WEIGHT_PLACES): weights}
    gate, up = GATE_UP_ORDERS[one_of("gate_up", gate_up, GATE_UP_ORDERS)].rows(inner)
    own = ACTIVATIONS[one_of("activation", activation, ACTIVATIONS)]
    names = QUANTIZED[one_of("quantized", quantized, QUANTIZED)]

    sorted_ids, expert_ids, _ = sort_pairs(topk_ids, expert_map, None, known, _PAIRS)
    steps = _Steps(x.dtype, scaling, names, sorted_ids, expert_ids, pairs := topk_ids.numel())
    first = steps.matrices("13", (experts, 2 * inner, hidden), w13, w13_scale, b13)
    second = steps.matrices("2", (experts, hidden, inner), w2, w2_scale, b2)

    if weight_on == "input":
        x, unweighted = x.new_empty((pairs, hidden)), x
        steps.entry("weigh_tokens<{0}>").launch(
            blocks_for(x.numel()), [unweighted, weights, x, pairs, top_k, hidden]
        )
    both = steps.multiply(steps.operand("x", x, x_scale), first, weights_on.get("gate_up"))
    h = x.new_empty((pairs, inner))
    places = gate.start, up.start, gate.step, _FUNCTIONS.index(own.function)
    constants = map(np.float32, (own.alpha, own.limit, own.up_offset))
    steps.entry("activate_rows<{0}>").launch(
        blocks_for(h.numel()),
        [both, weights_on.get("intermediate"), h, pairs, inner, *places, *constants],
    )
    del both
    rows = steps.multiply(steps.operand("h", h, h_scale), second, weights_on.get("output"))
    return sum_rows(rows, (tokens, top_k), None, None, topk_ids, expert_map, known)


@dataclass(frozen=True)
class _Operand:
    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class _Steps:
    """The launches of one call. Nothing writes the rows of pairs that have no local expert."""

    dtype: torch.dtype
    scaling: Scaling | None
    quantized: tuple[str, ...]
    sorted_ids: Tensor
    expert_ids: Tensor
    pairs: int

    def entry(self, template: str) -> Entry:
        own = value_type("x", self.dtype)
        return Entry(
            "moe/experts.cu", template.format(own), [each.format(own) for each in _KERNELS]
        )

    def matrices(
        self,
        suffix: str,
        shape: tuple[int, int, int],
        values: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
    ) -> _Operand:
        name, scaling = f"w{suffix}", self.scaling
        if (scales is None) != (scaling is None):
            raise InputError(f"pass {name}_scale if scales is not 'none', and only then.")
        values = dense_like(name, values, shape, torch.float8_e4m3fn if scaling else self.dtype)
        if scaling:
            cells = (n // size for n, size in zip(shape[1:], scaling.cell, strict=True) if size)
            scales = optional_like(f"{name}_scale", scales, (shape[0], *cells), torch.float32)
        return _Operand(values, scales, optional_like(f"b{suffix}", bias, shape[:2], self.dtype))

    def operand(self, name: str, values: Tensor, given: Tensor | None) -> _Operand:
        if self.scaling is None or name not in self.quantized:
            return _Operand(values)
        if (given is None) == (self.scaling.block is None):
            raise InputError(f"pass {name}_scale if scales is 'tensor', and only then.")
        given = None if given is None else per_expert(f"{name}_scale", given, values)
        block = self.scaling.block or values.shape[1]
        codes = torch.empty_like(values, dtype=torch.float8_e4m3fn)
        scales = values.new_empty(values.numel() // block, dtype=torch.float32)
        self.entry("quantize_rows<{0}>").launch(
            blocks_for(len(scales)), [values, given, codes, scales, len(scales), block]
        )
        return _Operand(codes, scales)

    def multiply(self, a: _Operand, w: _Operand, weights: Tensor | None) -> Tensor:
        experts, columns, depth = w.values.shape
        cell_rows, chain = self.scaling.cell if self.scaling else (0, 0)
        out = a.values.new_empty((self.pairs, columns), dtype=self.dtype)
        types = ("{0}" if each.scales is None else "E4M3" for each in (a, w))
        tensors = [a.values, a.scales, w.values, w.scales, w.bias, weights]
        sizes = [self.pairs, self.pairs // max(len(a.values), 1), experts, columns, depth]
        self.entry(f"multiply<{', '.join(types)}, {{0}}>").launch(
            len(self.expert_ids) * ceil_div(columns, _COLUMNS),
            [
                *tensors,
                self.sorted_ids,
                self.expert_ids,
                out,
                *sizes,
                chain or depth,
                cell_rows or columns,
            ],
            block=_COLUMNS,
        )
        return out
