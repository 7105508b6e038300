"""What attention computes over one sequence, without any error."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format


class Stored(NamedTuple):
    """The float64 `numbers` that were stored in `format`, and the scales that multiply them."""

    numbers: Array
    scales: Array
    format: Format
    has_token_scales: bool = False

    @property
    def values(self) -> Array:
        return np.asarray(self.numbers * self.scales)

    def sizes(self, product_bits: int) -> Array:
        """Magnitudes as a tensor core aligns them: an FP8 subnormal as the smallest normal."""
        sizes = np.abs(self.numbers)
        if product_bits == 8:
            sizes = np.maximum(sizes, 2.0**self.format.emin) * (sizes > 0)
        sizes *= np.abs(self.scales)
        return np.asarray(sizes)

    def heads(self, chosen: Array) -> "Stored":
        scales = self.scales[chosen] if len(self.scales) > 1 else self.scales
        return self._replace(numbers=self.numbers[chosen], scales=scales)

    def channels(self, kept: Array) -> "Stored":
        scales = self.scales[..., kept] if self.scales.shape[-1] > 1 else self.scales
        return self._replace(numbers=self.numbers[..., kept], scales=scales)


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    """`q` is [kv_heads, rows, D], `k` is [kv_heads, keys, D] and `v` [kv_heads, keys, Dv].

    Each has scales of the same rank. Row r sees the keys from `first[r]` to before `end[r]`.
    `sinks` [kv_heads, rows] are logits that only join the sum of the weights.
    """

    q: Stored
    k: Stored
    v: Stored
    first: Array
    end: Array
    scale: float
    softcap: float | None = None
    sinks: Array | None = None

    def of_row(self, kv_head: int, row: int) -> "Attention":
        heads, rows = np.array([kv_head]), slice(row, row + 1)
        q, k, v = (each.heads(heads) for each in (self.q, self.k, self.v))
        return replace(
            self,
            q=q._replace(numbers=q.numbers[:, rows]),
            k=k,
            v=v,
            first=self.first[rows],
            end=self.end[rows],
            sinks=None if self.sinks is None else self.sinks[heads, rows],
        )

    def scores(self) -> Array:
        """[kv_heads, rows, keys] without any error, and -inf for a key that is not seen."""
        scores = self.q.values @ self.k.values.mT * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        keys = np.arange(scores.shape[-1])
        is_seen = (self.first[:, None] <= keys) & (keys < self.end[:, None])
        return np.where(is_seen, scores, -np.inf)

    def weights(self) -> Array:
        """Each key's share of the keys' weight."""
        with np.errstate(all="ignore"):
            scores = self.scores()
            weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
            return np.asarray(weights / weights.sum(-1, keepdims=True))
