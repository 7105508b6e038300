"""Sorting the pairs of a token and an expert into blocks, each of which belongs to one expert.

Pair p is slot `p % top_k` of token `p // top_k`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitparity.reference.base.arrays import Array


def local_experts(topk_ids: Array, expert_map: Array | None) -> Array:
    """Each pair's index among the local experts, or -1 for a remote expert or for none."""
    mapped = topk_ids if expert_map is None else expert_map[np.maximum(topk_ids, 0)]
    return np.where((topk_ids < 0) | (mapped < 0), -1, mapped)


@dataclass(frozen=True, eq=False)
class Alignment:
    """A run for each expert in turn, padded to whole blocks with the number of pairs.

    `experts` has that of each pair. A pair with a negative one is left out.
    """

    experts: Array
    block_size: int

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.experts[self.experts >= 0])

    @cached_property
    def block_experts(self) -> Array:
        blocks = (self.counts + self.block_size - 1) // self.block_size
        return np.arange(len(blocks)).repeat(blocks)

    @cached_property
    def place_experts(self) -> Array:
        return self.block_experts.repeat(self.block_size)

    @cached_property
    def sorted_ids(self) -> Array:
        """With the pairs of each run in rising order."""
        owners = self.place_experts
        in_run = np.arange(len(owners)) - np.searchsorted(owners, range(len(self.counts)))[owners]
        # NumPy sorts integers of up to 16 bits in linear time.
        narrow = self.experts.clip(-1).astype(np.min_scalar_type(-1 - len(self.counts)))
        order = np.argsort(narrow, kind="stable")
        ids = np.full(len(owners), len(self.experts))
        ids[in_run < self.counts[owners]] = order[self.experts[order] >= 0]
        return ids

    def in_rising_order(self, ids: Array) -> Array:
        """A kernel's `sorted_ids`, with each pair that is in its own run moved to its place there.

        Whatever else stands among a run's pairs fills the places that are left. So the result
        equals `sorted_ids` if and only if the kernel's order is a valid one.
        """
        pairs, wanted = len(self.experts), self.sorted_ids
        places = np.flatnonzero(wanted < pairs)
        given = ids[places]
        owners = self.experts[given.clip(0, max(pairs - 1, 0))]
        belongs = (given >= 0) & (given < pairs) & (owners == self.place_experts[places])
        # Where each pair stands. Of several copies one counts, and the others are strays.
        stands_at = np.full(pairs, -1)
        stands_at[given[belongs]] = np.flatnonzero(belongs)
        is_stray = np.ones(len(given), bool)
        is_stray[stands_at[stands_at >= 0]] = False
        result = ids.copy()
        result[places] = wanted[places]
        result[places[stands_at[wanted[places]] < 0]] = given[is_stray]
        return result
