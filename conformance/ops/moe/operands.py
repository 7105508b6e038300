"""Tokens and weights under which a whole layer is judged sharply.

Between dense random matrices, the roundings that a correct layer may make add up to a large part
of an output. So the weights here are sparse, and their terms are dealt over all the columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.ops.moe.assignments import far_from_one, routing_weights
from bitparity.conformance.ops.moe.base import Generator
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.formats.casts import encode
from bitparity.reference.moe.products import E4M3, Matrices
from bitparity.reference.moe.table import GateUpOrder, Scaling

# From 40 on, SiLU and GELU are the identity in any float32 form.
_GATE = 64.0
_TERMS = 3
# One place in each block of x and of h holds its amax, 7 times a power of two, so that amax / 448
# is a power of two. No weight reads these peaks.
_PEAKS = slice(5, None, 128)


class Terms(NamedTuple):
    """A matrix for each expert, as the columns and the values of each row's terms."""

    columns: Array
    values: Array


@dataclass(frozen=True, kw_only=True)
class Draw:
    tokens: int
    top_k: int
    num_experts: int
    hidden: int
    intermediate: int
    dtype: DType
    generator: Generator
    scaling: Scaling | None
    order: GateUpOrder
    weighs_the_gate: bool

    def among(self, values: list[float], *shape: int) -> Array:
        return np.asarray(self.generator.choice(np.array(values, np.float32), shape))

    def dealt(self, rows: int, terms: int, columns: Array) -> Array:
        """[experts, rows, terms]: the columns in turn, from another start for each expert."""
        starts = self.generator.integers(len(columns), size=(self.num_experts, 1, 1))
        turns = starts + np.arange(rows * terms).reshape(rows, terms)
        return np.asarray(self.generator.permutation(columns)[turns % len(columns)])

    def joined(self, gate: Array, up: Array) -> Array:
        """From [experts, intermediate, ...] each, to the rows of `w13`."""
        both = np.empty((len(gate), 2 * self.intermediate, *gate.shape[2:]), gate.dtype)
        gate_rows, up_rows = self.order.rows(self.intermediate)
        both[:, gate_rows], both[:, up_rows] = gate, up
        return both

    def stored(self, name: str, terms: Terms, scales: Callable[[Shape], Array]) -> Inputs:
        """A matrix and any scales, which are drawn for a shape, as the kernel is given them."""
        experts, rows, _ = terms.values.shape
        shape = experts, rows, self.hidden if name == "w13" else self.intermediate
        if self.scaling is None:
            matrix = np.zeros(shape, self.dtype)
            np.put_along_axis(matrix, terms.columns, terms.values.astype(self.dtype), axis=2)
            return {name: matrix}
        cells = [n // size for n, size in zip(shape[1:], self.scaling.cell, strict=True) if size]
        drawn = scales((experts, *cells)).astype(np.float32)
        matrices = Matrices(np.zeros(shape, np.uint8), drawn)
        places = np.arange(experts)[:, None, None], np.arange(rows)[:, None], terms.columns
        quotients = terms.values / matrices.scales_at(*places)
        matrices.codes[places] = encode(quotients.astype(np.float32), E4M3, overflow="saturate")
        return {name: matrices.codes, f"{name}_scale": drawn}


@dataclass(frozen=True)
class Kind:
    label: str
    make: Callable[[Draw], Inputs]


def _exact(draw: Draw) -> Inputs:
    """Every value up to the weighted rows fits in 8 bits, and x and h fit in E4M3.

    A column of x has one sign, so that each gate is 64 or 128. `up` is a whole number up to 14,
    and a row of the second GEMM a whole number below 256. Scales are powers of two.
    """
    generator, experts, inner = draw.generator, draw.num_experts, draw.intermediate
    signs = draw.among([-1, 1], draw.hidden)
    x = signs * draw.among([1, 2], draw.tokens, draw.hidden)
    x[:, _PEAKS] *= 7 * draw.among([1, 2], *x[:, _PEAKS].shape)

    readable = np.delete(np.arange(draw.hidden), _PEAKS)
    gate_columns, up_columns = (draw.dealt(inner, _TERMS, readable) for _ in range(2))
    first = np.arange(_TERMS) == 0
    gate = _GATE * signs[gate_columns] * first
    up = draw.among([-2, -1, 1, 2], experts, inner, _TERMS)
    up[:, _PEAKS] = 28 * signs[up_columns[:, _PEAKS]] * first
    up_bias = draw.among([-2, -1, 1, 2], experts, inner)
    up_bias[:, _PEAKS] = 0

    columns = draw.dealt(draw.hidden, _TERMS, np.delete(np.arange(inner), _PEAKS))
    w2 = Terms(columns, draw.among([-2, -1, 1, 2], *columns.shape) / _GATE)
    w13 = Terms(draw.joined(gate_columns, up_columns), draw.joined(gate, up) + 0.0)
    # A token's weights differ as far as they can. Those that the gate meets keep it large.
    powers = np.array([1, 2] if draw.weighs_the_gate else [1, 0.5, 0.25, 0.125], np.float32)
    turns = generator.integers(4, size=(draw.tokens, 1)) + np.arange(draw.top_k)
    return {
        "x": x.astype(draw.dtype),
        **draw.stored("w13", w13, lambda shape: np.exp2(generator.integers(-2, 5, shape))),
        **draw.stored("w2", w2, lambda shape: np.exp2(generator.integers(-13, -6, shape))),
        "topk_weights": powers[turns % len(powers)],
        "x_scale": np.array(0.25, np.float32),
        "h_scale": np.array(64, np.float32),
        "b13": draw.joined(np.zeros_like(up_bias), up_bias).astype(draw.dtype),
        "b2": generator.integers(-8, 9, (experts, draw.hidden)).astype(draw.dtype),
    }


def _in_one_slot(draw: Draw, weights: Array) -> Array:
    slots = draw.generator.integers(draw.top_k, size=(draw.tokens, 1))
    return np.asarray(weights * (slots == np.arange(draw.top_k)), np.float32)


def _one_weight(draw: Draw) -> Inputs:
    """Only the product by one routing weight rounds, so each of the weight's bits counts."""
    weights = routing_weights(draw.tokens, draw.top_k, draw.generator)
    return _exact(draw) | {"topk_weights": _in_one_slot(draw, weights)}


def _some_weights(draw: Draw) -> Inputs:
    """A race shows in the exact tokens, and another order of summing in every fourth."""
    inputs = _exact(draw)
    inputs["topk_weights"][::4] = routing_weights(draw.tokens, draw.top_k, draw.generator)[::4]
    return inputs


def _far_weights(draw: Draw) -> Inputs:
    inputs = _exact(draw)
    return inputs | {"topk_weights": far_from_one(inputs["topk_weights"], draw.dtype)}


def _one_scale(draw: Draw) -> Inputs:
    """The same for the second GEMM's scales."""
    inputs = _exact(draw)
    inputs["topk_weights"] = _in_one_slot(draw, inputs["topk_weights"])
    if draw.scaling:
        inputs["w2_scale"] *= draw.generator.uniform(1, 2, inputs["w2_scale"].shape).astype("f4")
    return inputs


def _random(draw: Draw, is_dense: bool) -> Inputs:
    """Gates cover the activation's curve, scales fill their mantissas, and given ones saturate."""
    generator, experts = draw.generator, draw.num_experts
    x = generator.standard_normal((draw.tokens, draw.hidden), np.float32)
    x *= draw.among([0.5, 1, 2], draw.tokens, 1)
    x *= draw.among([0.7, 1, 2], draw.tokens, draw.hidden // 128 + 1).repeat(128, 1)[
        :, : draw.hidden
    ]

    def matrix(name: str, rows: int, width: int) -> Inputs:
        columns = draw.dealt(rows, width if is_dense else 1, np.arange(width))
        values = generator.uniform(0.4, 1.6, columns.shape) * draw.among([-1, 1], *columns.shape)
        size = columns.shape[2] ** -0.5
        return draw.stored(
            name,
            Terms(columns, values * size),
            lambda shape: size * np.exp2(generator.uniform(-8, -6, shape)),
        )

    def bias(rows: int) -> Array:
        return generator.uniform(-1, 1, (experts, rows)).astype(draw.dtype)

    return {
        "x": x.astype(draw.dtype),
        **matrix("w13", 2 * draw.intermediate, draw.hidden),
        **matrix("w2", draw.hidden, draw.intermediate),
        "topk_weights": routing_weights(draw.tokens, draw.top_k, generator),
        "x_scale": np.array(generator.uniform(4, 6) / E4M3.max_value, np.float32),
        "h_scale": np.array(generator.uniform(8, 12) / E4M3.max_value, np.float32),
        "b13": bias(2 * draw.intermediate),
        "b2": bias(draw.hidden),
    }


def _zeros(draw: Draw) -> Inputs:
    """An amax of zero, in x and so in h, must not be divided by."""
    inputs = _exact(draw)
    inputs["x"][::4], inputs["x"][1::4, :128], inputs["topk_weights"][2::4] = 0, 0, 0
    return inputs


def _nonfinite(draw: Draw) -> Inputs:
    inputs = _exact(draw)
    inputs["x"][::8], inputs["x"][3::8, -1], inputs["x"][6::8, 0] = np.nan, np.inf, np.nan
    return inputs


EXACT = Kind("weights under which no step rounds", _exact)
ONE_WEIGHT = Kind("one routing weight that rounds", _one_weight)
SOME_WEIGHTS = Kind("some tokens whose routing weights round", _some_weights)
FAR_WEIGHTS = Kind("routing weights far from one", _far_weights)
ONE_SCALE = Kind("one expert for each token, whose scales round", _one_scale)
SELECTING = Kind(
    "ordinary values, through one weight in each row", lambda draw: _random(draw, False)
)
DENSE = Kind("ordinary values, through dense weights", lambda draw: _random(draw, True))
ZEROS = Kind("zero rows and routing weights", _zeros)
NONFINITE = Kind("tokens with NaN or inf", _nonfinite)
