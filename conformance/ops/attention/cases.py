"""The batches that an attention kernel is given: their lengths, and the patterns in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.declarations import UNLIMITED
from bitparity.conformance.core.plan import Case, Inputs, fixed_generator
from bitparity.conformance.inputs.far_scales import far_powers
from bitparity.conformance.ops.attention import patterns
from bitparity.conformance.ops.attention.batch import Request
from bitparity.conformance.ops.attention.building import Builder
from bitparity.conformance.ops.attention.options import AttentionOptions
from bitparity.conformance.ops.attention.patterns import Pattern
from bitparity.conformance.ops.attention.ports import DIMS, OTHERS_QUERIES
from bitparity.reference.base.arrays import Array, DType, Shape, round_up
from bitparity.reference.formats.table import get_format

PLAIN = (4, 24, 150, 2, 4, 128, 16)
MIXED = (patterns.selecting, patterns.uniform, patterns.dyadic)
# By the label of a case that has only this one. With all but the last, the answer is all but exact.
PATTERNS: dict[str, Pattern] = {
    "selecting": patterns.selecting,
    "uniform": patterns.uniform,
    "dyadic": patterns.dyadic,
    "late-maximum": patterns.late_maximum,
    "large-scores": patterns.large_scores,
    "Gaussian": patterns.gaussian,
}
# FlashAttention-3 has tiles of 80 to 224 keys, and most other kernels a power of two.
_TILES = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256, 512)
_MLA_HEAD_DIM = 512
# The keys of all sequences but the longest have about so many values in all, at most.
_OTHERS_VALUES = 1 << 20


@dataclass(frozen=True)
class Cases:
    """For a kernel whose sizes must be multiples of `units`, and at most `limits`."""

    options: AttentionOptions
    dtype: DType
    units: Shape = (1,) * len(DIMS)
    limits: Shape = (UNLIMITED,) * len(DIMS)

    def for_layout(self, shape: Shape) -> Shape:
        """MLA's heads are all one group, and its latent has the width that models give it."""
        sizes = dict(zip(DIMS, shape, strict=True))
        if self.options.is_mla:
            heads = sizes["kv_heads"] * sizes["group"]
            sizes |= {"kv_heads": 1, "group": heads, "head_dim": _MLA_HEAD_DIM}
        return tuple(sizes.values())

    def fitted(self, shape: Shape) -> Shape:
        """The nearest shape that the layout and the kernel take."""
        return tuple(map(self._fitted, DIMS, self.for_layout(shape)))

    def builder(
        self, shape: Shape, requests: Sequence[Request] | None = None, **choices: Any
    ) -> Builder:
        """`choices` are `Builder`'s. Without `requests`, the longest sequence has the shape's."""
        chosen = choices.setdefault("patterns", MIXED)
        generator = choices.setdefault("generator", fixed_generator())
        kv_heads, group, head_dim, page_size = shape[3:]
        return Builder(
            options=self.options,
            dtype=self.dtype,
            requests=self._requests(shape, generator) if requests is None else requests,
            is_ordinary=patterns.gaussian in chosen,
            kv_heads=kv_heads,
            group=group,
            head_dim=head_dim,
            page_size=page_size,
            **choices,
        )

    def random(self, generator: np.random.Generator, number: int) -> tuple[Builder, Builder]:
        """In a random shape, and in the plain one. Gaussian values have every other turn."""
        turns = (patterns.late_maximum, patterns.selecting, patterns.dyadic, patterns.uniform)
        pattern = turns[number // 2 % len(turns)] if number % 2 else patterns.gaussian
        has_long_scales = number % 4 == 0 or pattern is patterns.selecting
        make = partial(
            self.builder, patterns=[pattern], generator=generator, long_scales=has_long_scales
        )
        kv_heads, group = [(1, 8), (2, 2), (4, 1), (2, 4)][generator.integers(4)]
        lengths = generator.integers((1, 1, 40), (6, 40, 400)).tolist()
        widths = generator.choice([64, 128]).item(), generator.choice([16, 32]).item()
        shape = self.fitted((*lengths, kv_heads, group, *widths))
        return make(shape), make(self.fitted(PLAIN))

    def boundaries(self) -> Iterator[Case]:
        small = self.fitted((1, 1, 1, 1, 4, 64, 16))
        edges = _around(*_TILES, small[-1], 3 * small[-1])
        decoding = [Request(1, keys) for keys in (1, 2, 3, *edges)]
        # A query's own key then lies on either side of each edge of a tile, as does its row.
        chunks = [Request(129, 129), Request(3, 129), Request(65, 257), Request(17, 33)]
        if window := self.options.window:
            decoding += [Request(1, keys) for keys in _around(window, window + small[-1])]
            chunks.append(Request(40, window + 35))
        narrow = self.fitted((1, 1, 1, 1, 2, 64, 32))
        for name in ("uniform", "selecting"):
            label, chosen = f"{name} inputs", [PATTERNS[name]]
            yield from self._calls(f"{label}, decoding at every edge", small, decoding, chosen)
            yield from self._calls(f"{label}, in chunks", narrow, chunks, chosen)
        plain = self.fitted(PLAIN)
        long = [Request(1, 700), Request(6, 450), Request(1, 300)]
        for name in ("dyadic", "late-maximum"):
            yield from self._calls(f"{name} inputs", plain, long, [PATTERNS[name]])
        short = [Request(1, 70), Request(9, 33), Request(3, 3)]
        # Under a cap they are larger still, so that a tanh made of exponentials overflows.
        far = partial(patterns.large_scores, times=16 if self.options.softcap else 1)
        yield from self._calls("scores far from zero", plain, short, [far])
        yield from self._calls("Gaussian inputs, few keys", plain, short, [patterns.gaussian])
        # Heads without groups often have a kernel of their own. A lone key shows its score best.
        ungrouped, fewest = self.fitted((1, 1, 1, 8, 1, 128, 16)), [Request(1, 1), Request(1, 2)]
        yield from self._calls(
            "Gaussian inputs, no groups", ungrouped, fewest * 4, [patterns.gaussian]
        )
        if self.options.is_quantized:
            label, chosen = "selecting inputs, scales with all their bits", [patterns.selecting]
            yield from self._calls(label, plain, short, chosen, long_scales=True)
        for power in self._far_powers():
            label = f"selecting inputs, values times 2**{power}"
            yield from self._calls(label, plain, short, [patterns.selecting], v_gain=2.0**power)
        if self.options.empty_rows:
            empty = [Request(1, 0), Request(5, 2), Request(2, 40), Request(1, 0)]
            # A kernel for decoding alone may take a sequence's number for its query's.
            empty += [Request(0, 0), Request(0, 7), Request(1, 9)] * (self._limit("queries") > 1)
            yield from self._calls("queries that see no key", plain, empty, MIXED)

    def _far_powers(self) -> list[int]:
        """MLA's values are its keys too. Small ones would round if dequantised to float16."""
        if self.options.is_mla:
            return []
        formats = [get_format(self.dtype)]
        small = () if self.dtype == np.float16 else far_powers("tiny", formats)
        return [*far_powers("boundaries", formats), *small]

    def nonfinite(self) -> Iterator[Case]:
        plain, label = self.fitted(PLAIN), "NaN in unused slots"
        decoding = [Request(1, keys) for keys in (1, 21, 64, 131)]
        yield from self._calls(f"{label}, decoding", plain, decoding, MIXED, nan=True)
        yield Case(label, self.builder(plain, nan=True).inputs())

    def with_values(self, matrix: Array) -> Iterator[Inputs]:
        """A user's values as queries, keys and values, in sequences short enough to be judged."""
        values = np.nan_to_num(matrix.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0)
        spread, taken = np.sqrt(np.square(values).mean()) or 1, 0

        def of_values(head: patterns.Head) -> patterns.Filled:
            nonlocal taken
            filled, arrays = patterns.gaussian(head), []
            for like in filled[1:]:
                arrays.append(values.take(np.arange(taken, taken + like.size), mode="wrap"))
                arrays[-1], taken = arrays[-1].reshape(like.shape) / spread, taken + like.size
            return patterns.Filled(filled.channels, *arrays)

        builder = self.builder(self.fitted((8, 8, 48, *PLAIN[3:])))
        while taken < values.size:
            yield replace(builder, patterns=[of_values], is_ordinary=True).inputs()

    def _calls(
        self,
        label: str,
        shape: Shape,
        requests: Sequence[Request],
        chosen: Sequence[Pattern],
        **choices: Any,
    ) -> Iterator[Case]:
        """One, unless the kernel takes fewer sequences."""
        fitted = [self._fitted_request(*each) for each in requests]
        count = self._fitted("sequences", len(fitted))
        for first in range(0, len(fitted), count):
            part = [fitted[at % len(fitted)] for at in range(first, first + count)]
            builder = self.builder(shape, part, patterns=chosen, **choices)
            yield Case(label, builder.inputs())

    def _requests(self, shape: Shape, generator: np.random.Generator) -> list[Request]:
        """Decoding, whole prompts and chunks in turn, with lengths at the edges of tiles."""
        sequences, queries, keys, kv_heads, _, head_dim, page_size = shape
        most = min(keys, max(_OTHERS_VALUES // max(sequences * kv_heads * head_dim, 1), 49))
        edges = [n for n in (1, *_around(*_TILES, page_size, most - 1, most // 2)) if 0 < n <= most]
        requests = []
        for number in range(sequences):
            own, few = int(generator.choice(edges or [keys])), min(queries, OTHERS_QUERIES)
            prompt = int(generator.integers(min(few, most) // 2, min(few, most)) + 1) if few else 0
            forms = [Request(min(few, 1), own), Request(prompt, prompt), Request(prompt, own)]
            request = forms[number % 3 * (few > 1)]
            is_longest = number == (sequences - 1) // 2
            requests.append(self._fitted_request(*((queries, keys) if is_longest else request)))
        return requests

    def _fitted_request(self, queries: int, keys: int) -> Request:
        queries, keys = self._fitted("queries", queries), self._fitted("keys", keys)
        if self.options.empty_rows or not self.options.causal:
            return Request(queries, keys)
        return Request(min(queries, keys), keys)

    def _limit(self, dim: str) -> int:
        at = DIMS.index(dim)
        return max(self.limits[at] - self.limits[at] % self.units[at], self.units[at])

    def _fitted(self, dim: str, size: int) -> int:
        return min(round_up(size, self.units[DIMS.index(dim)]), self._limit(dim))


def _around(*edges: int) -> list[int]:
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)} - {0, -1})
