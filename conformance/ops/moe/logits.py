"""The logits and biases on which routers go wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from bitparity.conformance.core.plan import Inputs, narrow
from bitparity.conformance.ops.moe.base import Generator
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.moe.routing import Router

# float32 tells apart scores whose logits differ by this much, and no 16-bit type does.
_CLOSE = 2.0**-13


class Draw(NamedTuple):
    """Ordinary logits, and a bias that is as large as the gaps between good scores."""

    logits: Array
    bias: Array
    router: Router
    dtype: DType
    generator: Generator

    def by_token(self, *values: float) -> Array:
        return np.resize(values, (len(self.logits), 1))

    def in_groups(self, array: Array) -> Array:
        """A view in which the last axis is split into the groups and their members."""
        groups = self.router.groups
        return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


@dataclass(frozen=True)
class Kind:
    label: str
    change: Callable[[Draw], tuple[Array, Array]]


def inputs_of(
    kind: Kind, router: Router, tokens: int, experts: int, dtype: DType, generator: Generator
) -> Inputs:
    logits = generator.standard_normal((tokens, experts)) * generator.uniform(0.5, 2, (tokens, 1))
    # The first token's best expert is the last, which a loop over whole tiles would miss.
    logits[:1, -1] = logits[:1].max(axis=1) + 2
    bias = generator.uniform(-1, 1, experts) * (
        0.15 if router.scoring == "sigmoid" else 0.4 / experts
    )
    logits, bias = kind.change(Draw(logits, bias, router, dtype, generator))
    return {"logits": narrow(logits, dtype), "bias": bias.astype(np.float32)}


def _tied(draw: Draw) -> tuple[Array, Array]:
    """Few distinct values. In every third token, all the groups are alike too."""
    logits, bias = np.rint(draw.logits).clip(-1, 1), np.sign(draw.bias) * np.abs(draw.bias).max()
    draw.in_groups(bias)[1:] = draw.in_groups(bias)[:1]
    alike = draw.in_groups(logits)[::3]
    alike[:, 1:] = alike[:, :1]
    return logits, bias


def _close(draw: Draw) -> tuple[Array, Array]:
    """Neighbouring values of the dtype, which a narrower type would make equal."""
    start = draw.by_token(0.25, 1, -0.5, 0.03125)
    step = np.maximum(float(ml_dtypes.finfo(draw.dtype).eps) * np.abs(start), _CLOSE)
    return start + step * np.argsort(draw.logits), draw.bias * _CLOSE


def _far_apart(draw: Draw) -> tuple[Array, Array]:
    """A sigmoid saturates, and a softmax's exp overflows unless the maximum is subtracted."""
    if draw.router.scoring == "softmax":
        spread, offset = draw.by_token(1, 1, 8, 40, 1, 1000), draw.by_token(100, -120, 0, 0, 500, 0)
        return draw.logits * spread + offset, draw.bias
    signs = np.resize([1, -1], draw.logits.shape[1])
    return np.abs(draw.logits) * signs * draw.by_token(4, 15, 100), draw.bias


def _one_group(draw: Draw) -> tuple[Array, Array]:
    """A token's best experts are neighbours, or a warp apart, so that one thread holds them all."""
    places = np.arange(draw.logits.shape[1])
    first = draw.generator.integers(len(places), size=(len(draw.logits), 1))
    stride = draw.by_token(1, 1, 32)
    is_best = ((places - first) % stride == 0) & (
        np.abs(places - first) <= draw.router.top_k * stride
    )
    return draw.logits / 2 + np.where(is_best, 2, -1), draw.bias


def _zeros(draw: Draw) -> tuple[Array, Array]:
    return np.copysign(0, draw.logits) * draw.by_token(1, 0, -1), np.zeros_like(draw.bias)


def _masked(draw: Draw) -> tuple[Array, Array]:
    """A few experts are shut out, by -inf or by the lowest finite value."""
    is_shut = (np.arange(draw.logits.shape[1]) + draw.by_token(0, 1, 2, 3)) % 4 == 3
    lowest = draw.by_token(-np.inf, -np.inf, float(ml_dtypes.finfo(draw.dtype).min))
    return np.where(is_shut, lowest, np.abs(draw.logits)), draw.bias


def _undefined(draw: Draw) -> tuple[Array, Array]:
    """As the padding of a batch may be, between tokens that are sound."""
    logits = draw.logits.copy()
    logits[1::12], logits[3::12], logits[5::12] = np.nan, np.inf, -np.inf
    logits[7::12, 0], logits[9::12, -1], logits[11::12, -1] = np.nan, np.nan, np.inf
    return logits, draw.bias


ORDINARY = Kind("ordinary logits", lambda draw: (draw.logits, draw.bias))
TIED = Kind("tied logits", _tied)
CLOSE = Kind("logits that are nearly tied", _close)
FAR_APART = Kind("large logits", _far_apart)
ONE_GROUP = Kind("best experts that lie together", _one_group)
# A group that is masked with 0, and not with -inf, then wins.
NEGATIVE_KEYS = Kind("biases below -1", lambda draw: (draw.logits, draw.bias - 2))
ZEROS = Kind("all zero logits", _zeros)
MASKED = Kind("experts masked out", _masked)
UNDEFINED = Kind("tokens with NaN or inf", _undefined)
