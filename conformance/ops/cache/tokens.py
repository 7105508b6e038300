"""Judging each distinct token of a call once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.core.allowed import Allowed, no_code
from bitparity.conformance.judging.distinct import Distinct
from bitparity.reference.base.arrays import Array

# From this size on, it pays to look for tokens that come again.
_LARGE_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class Tokens:
    """Token t has the verdict of token `firsts[index[t]]`, unless it is padding."""

    is_token: Array
    firsts: Array
    index: Array

    @staticmethod
    def among(is_token: Array, arrays: Sequence[Array]) -> "Tokens":
        """Two tokens are alike if they are so in each of the arrays, [tokens, ...]."""
        firsts, index = np.flatnonzero(is_token), np.maximum(np.cumsum(is_token) - 1, 0)
        if firsts.size and max(each.size for each in arrays) >= _LARGE_ELEMENTS:
            distinct = Distinct.among(len(firsts), *((each[firsts], 0) for each in arrays))
            firsts, index = firsts[distinct.firsts], distinct.index[index]
        return Tokens(is_token, firsts, index)

    def pool(self, array: Array) -> Array:
        """[heads, distinct tokens, width], so that a head has its own scale as an expert has."""
        return np.ascontiguousarray(array[self.firsts].swapaxes(0, 1))

    def spread(self, pooled: Array) -> Array:
        """Back to [tokens, heads, width]."""
        by_token = pooled.swapaxes(0, 1)
        if not len(by_token):
            return np.zeros((len(self.index), *by_token.shape[1:]), pooled.dtype)
        return np.ascontiguousarray(by_token).take(self.index, axis=0)

    def verdict(self, allowed: Allowed, codes: Array, output: str, label: str = "") -> Allowed:
        """From what is allowed of the pool. `codes` are the kernel's, for every token."""
        shape, expected = allowed.expected.shape, self.spread(allowed.expected)
        ends = allowed.ends if allowed.ends and (allowed.ends[0] != allowed.ends[1]).any() else None
        whole = Allowed(
            output,
            allowed.format,
            expected,
            ends and (self.spread(ends[0]), self.spread(ends[1])),
            label=label,
            judged=self.is_token[:, None, None],
            arrange=lambda _: codes,
            notes=allowed.notes,
        )
        if not allowed.rules:
            return whole
        # A rule may speak of arrays in the pool's shape, so only its outcome can be spread.
        is_right = ~self.spread(allowed.rejects(self.pool(codes)))
        for rule in (each for each in allowed.rules if each.opens):
            whole = whole.also(self.spread(np.broadcast_to(rule.where, shape)), no_code)
        return whole.instead(True, lambda format, got: is_right, opens=False)
