"""Top-k routing: the experts that a token may be given, and the range of their weights.

Scores carry the errors of float32, so experts whose scores are that close may stand in either
order. Experts with the same logit and bias have the same score in any kernel, and tie.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitparity.reference.base.arrays import Array, DType, bits_of
from bitparity.reference.bounds.activations import sigmoid
from bitparity.reference.bounds.intervals import ROUNDOFF, Interval, error_of, total
from bitparity.reference.moe.combining import FLOAT32, maybe_rounded
from bitparity.reference.moe.table import GROUP_SCORES

TIES = ("lower_index", "higher_index", "any")

# `expf` errs by 2 ulp, and so does a fast division, which may also flush its result.
_EXP_ROUNDINGS = _DIVISION_ROUNDINGS = 4
_SMALLEST_NORMAL = 2.0**-126
# DeepSeek's reference adds this to the sum by which it renormalises.
_GUARD = 1e-20


@dataclass(frozen=True, kw_only=True)
class Router:
    """Scores may be rounded to `score_dtype` after each step."""

    top_k: int
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_score: str = "max"
    renormalize: bool = True
    scaling_factor: float = 1.0
    ties: str = "lower_index"
    math: str = "libm"
    score_dtype: DType = FLOAT32


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each token's experts or groups, by their `keys`. Those of one `identity` tie."""

    keys: Interval
    identity: Array
    ties: str

    def best(self, count: int, among: Array | bool = True) -> Array:
        """Those of a kernel that makes no error, best first."""
        keys = np.where(among, self.keys.value, -np.inf)
        if self.ties == "higher_index":
            return np.argsort(keys, kind="stable")[:, ::-1][:, :count]
        return np.argsort(-keys, kind="stable")[:, :count]

    def ahead_of(self, picks: Array) -> Array:
        """[tokens, picks, all]: whether every correct kernel ranks that one before the pick."""
        high, identity = (
            np.take_along_axis(each, picks, 1)[..., None]
            for each in (self.keys.high, self.identity)
        )
        ahead = self.keys.low[:, None] > high
        if self.ties != "any":
            wins = np.less if self.ties == "lower_index" else np.greater
            places = np.arange(self.identity.shape[1])
            ahead |= (self.identity[:, None] == identity) & wins(places, picks[..., None])
        return np.asarray(ahead)


@dataclass(frozen=True, eq=False)
class Routing:
    """One call: `logits` [tokens, experts], and a `bias` [experts] that only steers the choice."""

    router: Router
    logits: Array
    bias: Array | None = None

    @cached_property
    def is_undefined(self) -> Array:
        """The tokens with NaN, +inf or nothing but -inf. Any distinct experts will do for them."""
        logits = Interval.of(self.logits).value
        return np.asarray(~(logits < np.inf).all(axis=1) | np.isinf(logits).all(axis=1))

    @cached_property
    def _logits(self) -> Array:
        return np.where(self.is_undefined[:, None], 0, Interval.of(self.logits).value)

    @cached_property
    def scores(self) -> Interval:
        if self.router.scoring == "sigmoid":
            return self._held(sigmoid(self._logits, self.router.math))
        return self._held(_softmax(self._logits))

    @cached_property
    def experts(self) -> Ranking:
        # Adding zero makes the two zeros one.
        identity = bits_of((self._logits + 0.0).astype(np.float32)).astype(np.uint64)
        if self.bias is None:
            return Ranking(self.scores, identity, self.router.ties)
        identity |= bits_of(self.bias + np.float32(0)).astype(np.uint64) << np.uint64(32)
        keys = self._held(self.scores + self._held(Interval.of(self.bias)))
        return Ranking(keys, identity, self.router.ties)

    @cached_property
    def groups(self) -> Ranking:
        """Two groups tie if they hold the same logits and biases, in any order."""
        count = GROUP_SCORES[self.router.group_score]
        keys = self.experts.keys.map(lambda end: np.sort(self._by_group(end))[..., -count:].sum(-1))
        members = np.sort(self._by_group(self.experts.identity))
        first_alike = (members[:, :, None] == members[:, None]).all(-1).argmax(-1)
        return Ranking(self._held(keys), first_alike, self.router.ties)

    @cached_property
    def ids(self) -> Array:
        """The experts of a kernel that makes no error, best first."""
        router = self.router
        is_kept = marked(self.groups.best(router.top_groups), router.groups)
        return self.experts.best(router.top_k, is_kept.repeat(self._group_size, axis=1))

    def permits(self, ids: Array) -> Array:
        """For each token, whether a correct kernel may choose these experts, in any order."""
        router, count = self.router, self.logits.shape[1]
        picks = ids.clip(0, count - 1)
        is_chosen = marked(picks, count)
        are_experts = (picks == ids).all(axis=1) & (is_chosen.sum(axis=1) == router.top_k)
        passed_over = self.experts.ahead_of(picks).any(axis=1) & ~is_chosen
        # A group that holds a choice was kept, and one that holds a better expert was not.
        kept, dropped = (
            np.asarray(self._by_group(each).any(-1)) for each in (is_chosen, passed_over)
        )
        ahead = self.groups.ahead_of(np.broadcast_to(np.arange(router.groups), kept.shape))
        kept = kept | (ahead & kept[..., None]).any(axis=1)
        dropped = dropped | (ahead & dropped[:, None]).any(axis=2)
        fits = (kept.sum(1) <= router.top_groups) & ((~dropped).sum(1) >= router.top_groups)
        return np.asarray(are_experts & (fits & ~(kept & dropped).any(axis=1) | self.is_undefined))

    def weights(self, ids: Array) -> Interval:
        """Those that go with these experts, before they are rounded to float32."""
        weights = self.weighed_by.map(lambda end: np.take_along_axis(end, ids, axis=1))
        if self.router.renormalize:
            sums = total(weights, axis=1)
            # A sum of zeros may be -0, which would make a pole of it.
            guarded = Interval(sums.value, sums.low + 0.0, sums.high + _GUARD)
            weights = self._held(_quotient(weights, self._held(guarded.after(1))))
        if self.router.scaling_factor != 1:
            weights = self._held((weights * self.router.scaling_factor).after(2))
        return weights.open_where(np.broadcast_to(self.is_undefined[:, None], ids.shape))

    @property
    def weighed_by(self) -> Interval:
        return self.scores

    @property
    def _group_size(self) -> int:
        return int(self.logits.shape[1]) // self.router.groups

    def _by_group(self, array: Array) -> Array:
        return array.reshape(len(array), self.router.groups, self._group_size)

    def _held(self, values: Interval) -> Interval:
        return maybe_rounded(values, self.router.score_dtype)


def marked(picks: Array, count: int) -> Array:
    """[rows, count]: whether a row's picks hold that number."""
    marks = np.zeros((len(picks), count), bool)
    np.put_along_axis(marks, picks, True, axis=1)
    return marks


def _softmax(logits: Array) -> Interval:
    """The maximum or the log of the sum may be subtracted, before or after a product by log2(e)."""
    top = logits.max(axis=1, keepdims=True, initial=-np.inf)
    with np.errstate(all="ignore"):
        # Beyond this distance every form gives zero.
        distance = np.maximum(logits - top, -200 - 1e-6 * np.abs(top))
        # `__expf` errs by 2.35 more roundings for each unit of its argument.
        radius = ROUNDOFF * (4 * np.abs(distance) + 2 * (np.abs(top) + np.log(logits.shape[1])))
    powers = Interval.around(distance, radius).map(np.exp).within(error_of(_EXP_ROUNDINGS))
    return _quotient(powers, total(powers, axis=1))


def _quotient(parts: Interval, whole: Interval) -> Interval:
    exact = parts / whole
    return exact.within(error_of(_DIVISION_ROUNDINGS), _SMALLEST_NORMAL)
