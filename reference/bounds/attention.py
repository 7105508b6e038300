"""The range that a kernel's roundings allow for the attention of one sequence.

A kernel rounds each weight relative to a running maximum, which depends on how it tiles the keys.
So a weight may be off by half a step of its format, unless all of a row's scores differ by whole
powers of two: then every tiling holds them exactly. docs/attention.md counts the roundings.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bitparity.reference.base.arrays import Array, chunks
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.bounds.intervals import LARGEST, ROUNDOFF, Interval
from bitparity.reference.caches.attention import Attention, Stored
from bitparity.reference.formats.table import Format

# The relative error of an exponential: 2 ulp, or that of the cubic polynomials with which
# FlashAttention-4 and torch's CPU kernel replace it, which err by up to 1.1e-4.
EXP_ERRORS = {"float32": 2.0**-22, "polynomial": 2.0**-13}

_LN2 = math.log(2)
# What one term of a sum may lose on the weakest tensor core, by the bits of its operands.
_CUT = {8: 2.0**-13, 16: 2.0**-23}
# No tensor core takes fewer products in a step, and no kernel rescales its sums more often.
_TILE = 16
_MOST_SPLITS = 256
# In float32 roundings: three scales and log2(e) with their products; the exponential's argument;
# the exponential, at 2 ulp; and a split's logarithm, at 3 ulp, with its sum and its change of base.
_SCALING, _ARGUMENT, _EXP, _LOG = 7, 2, 4, 8
# The sum's reciprocal, at 2 ulp, the values' scale and the products, for a split and its merge.
_FINISHING = 12
# A kernel may drop a weight that is this far below the largest, in powers of two. One that lets its
# maximum lag may take a key that is `_LAG` lower still for that maximum.
_NEGLIGIBLE, _LAG = -32, 8
# The bits that a product may gain, by the bits of its operands: a kernel may multiply its weights
# by 448 to fill E4M3, or its values by their scale.
_GAINED_BITS = {8: 3, 16: 11}
# A weight below this power of two adds nothing that float32 can hold, whatever its value.
_VANISHED = -320
_PAIRS_AT_ONCE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The formats in which a kernel multiplies, and the roundings to `output` that it adds."""

    queries: Format
    weights: Format
    output: Format
    exp: str = "float32"
    rounds_scores: bool = False
    normalizes_weights: bool = False
    rounds_splits: bool = False


class Attended(NamedTuple):
    """`out` is [kv_heads, rows, Dv], and `lse` [kv_heads, rows] is a natural logarithm."""

    out: Interval
    lse: Interval


def attend(attention: Attention, precision: Precision) -> Attended:
    """Anything is allowed in a row that meets NaN or inf. One without keys gives 0 and -inf."""
    with np.errstate(all="ignore"):
        operands = _Operands(attention, precision)
        heads, rows, _ = attention.q.numbers.shape
        out = np.zeros((2, heads, rows, attention.v.numbers.shape[-1]))
        lse = np.zeros((2, heads, rows, 1))
        longest = int((attention.end - attention.first).max(initial=1))
        for part in chunks(rows, min(heads * longest, _PAIRS_AT_ONCE // 16), _PAIRS_AT_ONCE):
            weights = _weights(operands, part)
            out[:, :, part], lse[:, :, part] = _mean(operands, weights), _log_sum(weights)
        is_empty = np.isneginf(lse[0]) & (attention.end <= attention.first)[:, None]
        out[:, is_empty[..., 0]], lse[1, is_empty] = 0, 0
        for centre, radius in (out, lse):
            radius[~np.isfinite(centre + radius) & ~is_empty] = np.inf
    return Attended(Interval.around(*out), Interval.around(*lse[..., 0]))


def with_rounded_operands(attention: Attention, format: Format) -> list[Attention]:
    """It, and what it becomes in a kernel that first dequantises to `format`, if that rounds."""

    def rounded(stored: Stored) -> Stored:
        if _always_fits(stored, format):
            return stored
        with np.errstate(all="ignore"):
            values = stored.values
            narrow = values.astype(np.float32).astype(format.dtype).astype(np.float64)
        if np.array_equal(narrow, values) or not np.isfinite(narrow).all():
            return stored
        return Stored(narrow, np.ones((1, 1, 1)), format)

    q, k, v = map(rounded, (attention.q, attention.k, attention.v))
    ways = [attention]
    for name, stored in (("q", q), ("k", k), ("v", v)):
        if stored is not getattr(attention, name):
            ways += [replace(way, **{name: stored}) for way in ways]  # type: ignore[arg-type]
    return ways


def _always_fits(stored: Stored, format: Format) -> bool:
    """Whether every number of its format, times any of its scales, is exact in `format`."""
    own, scales = stored.format, np.unique(stored.scales)
    if own.kind != "float" or _smallest(own) * _lowest_bits(scales).min(initial=1) < _smallest(
        format
    ):
        return False
    added = _significant_bits(scales)
    return own.mantissa_bits + (added if added > 1 else 0) <= format.mantissa_bits


class _Operands:
    """What every run of rows needs of the keys and values."""

    def __init__(self, attention: Attention, precision: Precision) -> None:
        self.attention, self.precision = attention, precision
        q, k, v = attention.q, attention.k, attention.v
        # A channel in which every query is zero adds nothing, unless its keys are not finite.
        used = np.asarray(q.numbers.any(axis=(0, 1)))
        if np.isfinite(k.numbers.sum()) and not used.all():
            q, k = q.channels(used), k.channels(used)
        bits, scale = precision.queries.bits, attention.scale / _LN2
        self.q, self.q_sizes = q.values * scale, q.sizes(bits) * abs(scale)
        self.k, self.k_sizes = k.values.mT, k.sizes(bits).mT
        products = np.count_nonzero(q.numbers, axis=-1)[..., None]
        cuts = (products + 2 * np.ceil(products / _TILE)) * (products > 1)
        self.score_error = cuts * _CUT[bits] + (products + _SCALING) * ROUNDOFF
        if precision.rounds_scores:
            # The scaled query, the sum of the products, and the scaled sum.
            self.score_error += 3 * _half_step(precision.output)

        self.v, self.v_sizes = v.values, v.sizes(precision.weights.bits)
        is_nonzero = v.numbers != 0
        self.v_is_nonzero, self.v_quantum = is_nonzero.astype(np.float32), _quantum(v, is_nonzero)

        # The smallest weight that is held exactly, and the step below it.
        weights = precision.weights
        self.least_exact = self.step = _smallest(weights)
        self.holds_powers_of_two = True
        if v.has_token_scales:
            # A scale for each key may multiply its weight before that is rounded.
            bits = _significant_bits(v.scales)
            self.step /= np.abs(v.scales[v.scales != 0]).min(initial=1)
            self.least_exact = self.step * 2.0**bits
            self.holds_powers_of_two = bits <= weights.mantissa_bits + 1


class _Weights(NamedTuple):
    """Of a run of rows, over its `keys` and then any sink. The largest weight of a row is 1."""

    keys: slice
    p: Array
    # The largest score, in powers of two, and the sum of the weights.
    top: Array
    total: Array
    # How far each weight may be off, alike above and below the fraction bar.
    drift: Array
    # How far it may be off on one side only, and how far the sum of the weights may.
    rounding: Array
    total_error: Array
    # How far the largest score may be off.
    top_error: Array
    is_significant: Array
    seen: Array
    # Whether all weights are powers of two, and by how many of those the lowest is below 1.
    is_dyadic: Array
    depth: Array
    # How often the running maximum may rise.
    rises: Array


def _scores(operands: _Operands, rows: slice, keys: slice) -> tuple[Array, Array]:
    """In powers of two, with how far each may be off. A sink's is the last."""
    attention = operands.attention
    scores = operands.q[:, rows] @ operands.k[..., keys]
    errors = operands.q_sizes[:, rows] @ operands.k_sizes[..., keys]
    errors *= operands.score_error[:, rows]
    if attention.softcap:
        cap = attention.softcap / _LN2
        # tanh is steepest at the end of a score's range that is nearer to zero.
        errors *= 1 - np.tanh(np.maximum(np.abs(scores) - errors, 0) / cap) ** 2
        scores = cap * np.tanh(scores / cap)
        share = TANH_ERRORS["approx"][1] + _SCALING * ROUNDOFF
        share += 3 * _half_step(operands.precision.output) * operands.precision.rounds_scores
        # A tanh that is made of exponentials cancels, so its error does not shrink with it.
        errors += np.abs(scores) * share + (scores != 0) * (2 * _EXP * ROUNDOFF * cap)
    at = np.arange(keys.start, keys.stop)
    is_hidden = (at < attention.first[rows, None]) | (at >= attention.end[rows, None])
    if is_hidden.any():
        scores[:, is_hidden], errors[:, is_hidden] = -np.inf, 0
    if attention.sinks is None:
        return scores, errors
    sinks = attention.sinks[:, rows, None] / _LN2
    sink_errors = np.where(np.isneginf(sinks), 0, np.abs(sinks) * (_SCALING * ROUNDOFF))
    return np.concatenate([scores, sinks], -1), np.concatenate([errors, sink_errors], -1)


def _weights(operands: _Operands, rows: slice) -> _Weights:
    attention, precision = operands.attention, operands.precision
    start = max(int(attention.first[rows].min()), 0)
    keys = slice(start, max(int(attention.end[rows].max()), start))
    scores, errors = _scores(operands, rows, keys)
    if not scores.shape[-1]:
        scores, errors = (np.full((*scores.shape[:-1], 1), each) for each in (-np.inf, 0.0))
    seen = np.maximum(attention.end[rows] - attention.first[rows], 1)[:, None]
    largest = scores.argmax(-1, keepdims=True)
    top, top_error = (np.take_along_axis(each, largest, -1) for each in (scores, errors))
    top = np.where(np.isneginf(top), 0, top)
    below = np.maximum(scores - top, 2 * _VANISHED)
    p = _powers_of_two(below)
    total = p.sum(-1, keepdims=True)

    # An error that all of a row's scores share changes nothing, so the largest counts as exact.
    errors += top_error
    np.put_along_axis(errors, largest, 0, -1)
    most = _powers_of_two(scores - top + errors)
    is_significant = most > 2.0**_NEGLIGIBLE
    may_be_maximum = below > _NEGLIGIBLE - _LAG
    depth = -np.min(below, -1, keepdims=True, where=is_significant, initial=0)
    # The exponential of `score * scale - maximum * scale` need not be 1, even for the largest.
    exp_error = np.expm1(_LN2 * _ARGUMENT * (np.abs(top) + top_error + depth) * ROUNDOFF)
    exp_error += EXP_ERRORS[precision.exp]

    on_grid = below - np.log2(total) if precision.normalizes_weights else below
    off_grid = np.abs(on_grid - np.rint(on_grid))
    off_grid += errors
    if attention.sinks is not None and not precision.normalizes_weights:
        # A sink is never rounded, so it matters here only where it may be the running maximum.
        lowest = np.min(below[..., :-1], -1, where=is_significant[..., :-1], initial=0)
        may_be_maximum[..., -1] &= below[..., -1] > lowest
    # Both a key's own score and the running maximum may be off the grid.
    distance = np.max(off_grid, -1, keepdims=True, where=may_be_maximum, initial=0)
    distance = np.expm1(2 * _LN2 * distance) + exp_error
    distance += not operands.holds_powers_of_two
    is_dyadic, half_step = distance < _CUT[8] / 4, _half_step(precision.weights)

    rounding = most * (np.minimum(distance, half_step) + exp_error)
    unit = total if precision.normalizes_weights else 1
    least_normal = operands.step / (2 * half_step)
    least = unit * np.where(is_dyadic, operands.least_exact * 0.75, least_normal * 2)
    if np.any(np.exp2(-depth) < least):
        rounding += np.minimum(most, operands.step / 2 * unit) * (p < least)
    rounding = np.where(is_significant, rounding, most)

    # Each rise of the maximum rescales the sums, and each split of the keys is weighted anew.
    # The maximum is one of the scores, so between just two levels of them it rises once.
    is_third = may_be_maximum & (below < -0.5) & (np.abs(below + depth) > 0.5)
    rises = np.rint(np.where(is_third.any(-1, keepdims=True), depth, np.minimum(depth, 1)))
    rises = np.where(is_dyadic, rises, np.ceil(seen / _TILE))
    rescaling = rises * (_EXP + 1) + _LN2 * _ARGUMENT * depth
    merging = _LOG * (1 + _LN2 * (np.abs(top) + top_error + depth) + np.log(seen))
    drift = most * (1 + (rescaling + merging) * ROUNDOFF) - p
    # Terms that lie near a grid lose no more than their distance from it as they are added.
    sums_exactly = is_dyadic & (total * np.exp2(depth) < 1 << 23)
    additions = np.where(sums_exactly, distance + np.log2(2 * seen) * ROUNDOFF, seen * _CUT[16])
    return _Weights(
        *(keys, p, top, total, drift, rounding, additions * total),
        *(top_error, is_significant, seen, is_dyadic, depth, rises),
    )


def _mean(operands: _Operands, weights: _Weights) -> tuple[Array, Array]:
    """The weighted mean of the values, and how far a kernel's may be from it."""
    precision, keys, p, total = operands.precision, weights.keys, weights.p, weights.total
    width = keys.stop - keys.start
    sizes = operands.v_sizes[:, keys]
    out = p[..., :width] @ operands.v[:, keys] / total
    size = p[..., :width] @ sizes

    # Changing weight j by e moves the mean by e (v_j - out) / total. For the largest weight,
    # v_j - out is at most the others' share of the sum of their own such distances.
    largest = p.argmax(-1, keepdims=True)
    errors = weights.drift + p * (np.take_along_axis(weights.drift, largest, -1) / total)
    np.put_along_axis(errors, largest, 0, -1)
    errors += weights.rounding
    total_error = errors.sum(-1, keepdims=True) + weights.total_error
    least_total = np.maximum(total - total_error, _least_of_largest(weights))

    is_significant = weights.is_significant[..., :width].astype(np.float32)
    terms = is_significant @ operands.v_is_nonzero[:, keys]
    steps, rises = np.ceil(weights.seen / _TILE), weights.rises
    # Each product is cut, each step cuts the sum so far and its result, and so does each rise.
    cuts = terms + 2 * np.minimum(terms, steps) + rises
    bits = min(precision.weights.bits, 16)
    quantum = operands.v_quantum * np.exp2(-np.rint(weights.depth))
    fits = (terms <= 1) | (size * (2 ** _GAINED_BITS[bits] * _CUT[bits]) < 2 * quantum)
    # Where a tensor core's sum is exact, float32 may still round each term of a normalised one.
    exactly = (rises + (rises > 0)) * _CUT[bits] + terms * ROUNDOFF
    lost = np.where(weights.is_dyadic & fits, exactly, cuts * _CUT[bits])
    several = weights.is_significant.sum(-1, keepdims=True) > 1
    lost = lost + (_FINISHING + several * np.minimum(steps, _MOST_SPLITS)) * ROUNDOFF

    moved = errors[..., :width] @ sizes
    radius = (moved + np.abs(out) * total_error + (size + moved) * lost) / least_total
    output = precision.output
    if precision.rounds_splits:
        underflow = _smallest(output) / 2 * (size > 0)
        radius += several * ((size / total + radius) * _half_step(output) + underflow)
    # A kernel may flush what is subnormal in float32, and its sums may overflow.
    radius += np.minimum(size, 2.0**-126)
    is_open = (size * 2.0**_LAG * 448 > LARGEST) | (least_total <= 0)
    return out, np.where(is_open, np.inf, radius)


def _log_sum(weights: _Weights) -> tuple[Array, Array]:
    lse = weights.top * _LN2 + np.log(weights.total)
    errors = (weights.drift + weights.rounding).sum(-1, keepdims=True)
    share = (errors + weights.total_error) / weights.total
    size = np.abs(weights.top) * _LN2 + np.log(weights.total)
    # A sum of weights that were multiplied by 256 has a larger logarithm, and the largest is 1.
    rounding = (_LOG * (1 + size + _LAG * _LN2) + np.log2(2 * weights.seen)) * ROUNDOFF
    lowest = np.maximum(1 - share, _least_of_largest(weights) / weights.total)
    return lse, weights.top_error * _LN2 + np.maximum(-np.log(lowest), np.log1p(share)) + rounding


def _least_of_largest(weights: _Weights) -> Array:
    """However the others drift, the sum of the weights is at least this."""
    return np.asarray(np.maximum(1 - weights.rounding.max(-1, keepdims=True), 0))


def _powers_of_two(exponents: Array) -> Array:
    """Zero where they vanish, since float64's subnormals are slow."""
    return np.asarray(np.exp2(np.maximum(exponents, _VANISHED)) * (exponents > _VANISHED))


def _half_step(format: Format) -> float:
    """The relative error of one rounding to it."""
    return 2.0 ** -(format.mantissa_bits + 1)


def _smallest(format: Format) -> float:
    return 2.0 ** (format.emin - format.mantissa_bits)


def _lowest_bits(values: Array) -> Array:
    """The largest power of two that divides each finite value, or inf for zero."""
    fractions, exponents = np.frexp(np.where(np.isfinite(values), values, 0))
    whole = (fractions * 2.0**53).astype(np.int64)
    return np.where(whole == 0, np.inf, np.ldexp((whole & -whole).astype(float), exponents - 53))


def _significant_bits(values: Array) -> int:
    distinct = np.unique(np.abs(values[np.isfinite(values)]))
    return int((distinct / _lowest_bits(distinct)).max(initial=1)).bit_length()


def _quantum(v: Stored, is_nonzero: Array) -> Array:
    """[kv_heads, 1, Dv]: a step of which all of a channel's values are multiples, or else 0.

    It is looked for only among sparse values, since a sum of dense ones is seldom exact.
    """
    heads, _, width = v.numbers.shape
    quantum = np.zeros((heads, 1, width))
    if v.scales.shape[1:] != (1, 1):
        return quantum
    for own, numbers, mask in zip(quantum[:, 0], v.numbers, is_nonzero, strict=True):
        if 8 * np.count_nonzero(mask) <= mask.size:
            own[:], places = np.inf, np.flatnonzero(mask)
            np.minimum.at(own, places % width, _lowest_bits(numbers.take(places)))
    return np.asarray(quantum * np.abs(v.scales))
