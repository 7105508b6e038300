"""The shapes on which cache kernels go wrong, and their large inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.plan import Case, Inputs, fixed_generator, thinned
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.inputs.drawing import random_matrices
from bitparity.conformance.inputs.shapes import RandomExample, Shapes, shapes_for
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.conformance.ops.cache.inputs import serving_slots
from bitparity.reference.base.arrays import Array, Shape, ceil_div
from bitparity.reference.caches.record import Geometry

# Tokens, pages, page size, heads and head size. The sizes are rounded up to their multiples.
_AWKWARD = (
    *((1, 1, 1, 1, 8), (1, 3, 16, 3, 64), (2, 5, 1, 2, 20), (7, 4, 3, 5, 40), (17, 2, 24, 1, 80)),
    *((33, 9, 8, 3, 96), (32, 1, 32, 2, 112), (65, 3, 64, 7, 32), (5, 2, 128, 2, 192)),
    *((129, 11, 16, 1, 256), (3, 2, 8, 33, 136), (0, 2, 16, 2, 64)),
)
_MORE_AWKWARD = (
    *((3, 7, 5, 3, 3), (31, 5, 48, 12, 72), (257, 2, 256, 2, 120), (9, 3, 16, 2, 512)),
    *((1025, 70, 16, 1, 16), (4, 2, 544, 2, 64), (6, 3, 4, 129, 64)),
)
# Decoding with grouped and with 64 heads, more tokens or pages than a grid's second axis, and a
# prefill of more than 2**22 elements.
_PRODUCTION = (
    *((1, 40, 16, 8, 128), (19, 3, 16, 64, 128), (128, 3, 256, 2, 256), (65600, 4110, 16, 1, 16)),
    *((40, 65600, 1, 1, 16), (4100, 270, 16, 8, 128)),
)
_MORE_PRODUCTION = ((256, 400, 16, 8, 128), (512, 9, 64, 40, 128), (16390, 260, 64, 4, 128))
_BATCHES = tuple((n, n // 12 + 2, 16, 8, 128) for n in (6, 12, 24, 48, 100, 200, 400, 768))
_RANDOM_PAGE_SIZES, _RANDOM_HEAD_DIMS = (1, 8, 16, 16, 32, 64), (32, 64, 80, 96, 128, 256)
_HARD_ELEMENTS = 1 << 16


class CacheShapes(Shapes):
    contract: CacheContract

    def _fitted(self, listed: Iterable[Shape]) -> list[Shape]:
        """Each has a slot for every token, as far as the kernel allows."""
        shapes = []
        for tokens, *sizes in listed:
            shape = self.contract.fitted(tokens, Geometry(*sizes), self.plan)
            tokens, geometry = self.contract.signature.sizes_named(shape)
            pages = max(geometry.pages, ceil_div(tokens, geometry.page_size))
            shapes.append(self.contract.fitted(tokens, geometry._replace(pages=pages), self.plan))
        return list(dict.fromkeys(shapes))

    def plain(self, elements: int = 1) -> Shape:
        plain = self.contract.plain_shape(self.plan)
        tokens, geometry = self.contract.signature.sizes_named(plain)
        needed = ceil_div(elements, geometry.heads * geometry.head_dim)
        return self.contract.plain_shape(self.plan, max(tokens, needed))

    def taller(self, times: int) -> Shape:
        return self.contract.plain_shape(self.plan, times * self.plain()[0])

    def repeatable(self) -> Shape:
        """Three times as many slots as tokens, so that a huge cache needs few of those."""
        tokens, pages, *rest = self.plain()
        return (tokens, 3 * pages, *rest)

    def awkward(self) -> list[Shape]:
        return self._fitted(_AWKWARD if self.is_quick else _AWKWARD + _MORE_AWKWARD)

    def production(self) -> list[Shape]:
        return self._fitted(_PRODUCTION if self.is_quick else _PRODUCTION + _MORE_PRODUCTION)

    def batches(self) -> list[Shape]:
        return self._fitted(_BATCHES)

    def random_inputs(self, seed: int) -> Iterator[RandomExample]:
        contract, generator = self.contract, np.random.default_rng(seed)
        rows = contract.plain_rows(self.plan)
        plan = replace(self.plan, dtype=rows.dtype, shape_multiple=(1, 1), units=(), limits=())

        def inputs_in(shape: Shape, x: Array) -> Inputs:
            tokens, geometry = contract.signature.sizes_named(shape)
            slots = serving_slots(tokens, geometry, contract.options.padding_slots, generator)
            return contract.inputs_for(contract.batch_of(x, tokens, geometry), geometry, slots)

        for x in random_matrices(plan, contract.magnitudes(plan.dtype), seed):
            tokens, pages, heads = generator.integers(1, (40, 6, 9)).tolist()
            sizes = (
                int(generator.choice(each)) for each in (_RANDOM_PAGE_SIZES, _RANDOM_HEAD_DIMS)
            )
            (shape,) = self._fitted([(tokens, pages, next(sizes), heads, next(sizes))])
            yield RandomExample(inputs_in(shape, x), partial(inputs_in, self.plain(), x))

    def takes_width(self, width: int) -> bool:
        return not width % self.contract.signature.sizes_named(self.plain())[1].head_dim

    def inputs_from_matrix(self, x: Array) -> Iterator[Inputs]:
        return self.contract.holding(x.astype(self.contract.dtype_for(x.dtype)), self.plan)

    def with_room_to_differ(self, ordinary: Case) -> Case:
        return ordinary

    def large_cases(self, shape: Shape) -> Iterator[Case]:
        contract, (tokens, geometry) = self.contract, self.contract.signature.sizes_named(shape)
        ordinary = contract.ordinary(shape, self.plan.dtype)
        yield Case(f"ordinary values of shape {list(shape)}", ordinary, is_ordinary=True)
        rows, scale = self._hard_rows
        batch = contract.batch_of(rows, tokens, geometry)
        yield Case(f"hard values, in {shape}", contract.unturned(batch, geometry, scale))

    @cached_property
    def _hard_rows(self) -> tuple[Array, Array | None]:
        """Some rows of each of the quantiser's edge cases under one awkward given scale."""
        plan = replace(self.contract.plain_rows(self.plan), profile=PROFILES["quick"])
        checks = [check for check in EDGE_CHECKS if plan.nonfinite or check != "nonfinite"]
        cases = [case for check in checks for case in self.contract.quantizer.cases(check, plan)]
        scales = [case.inputs.get("decode_scale") for case in cases]
        scale = next((each for each in scales if each != 1), None)
        chosen = [case.main for case, own in zip(cases, scales, strict=True) if own == scale]
        most = max(_HARD_ELEMENTS // (len(chosen) * chosen[0].shape[1]), 2)
        rows = np.concatenate([thinned(x, most) for x in chosen])
        return fixed_generator().permutation(rows), scale


shapes_for.register(CacheContract, CacheShapes)
