"""The shapes on which attention goes wrong, and its large inputs."""

import zlib
from collections.abc import Callable, Iterator

import numpy as np

from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.inputs.shapes import RandomExample, Shapes, shapes_for
from bitparity.conformance.ops.attention import patterns
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.cases import PLAIN, Cases
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.conformance.ops.attention.ports import DIMS
from bitparity.reference.base.arrays import Array, Shape

# Each is sequences, queries, keys, kv_heads, group, head_dim and page_size.
_AWKWARD = (
    (1, 1, 1, 1, 1, 64, 16),
    (1, 33, 33, 3, 1, 128, 16),
    (3, 1, 70, 2, 3, 64, 1),
    (5, 9, 131, 1, 7, 80, 16),
    (2, 17, 100, 2, 2, 96, 48),
    (3, 2, 37, 3, 5, 32, 5),
    (3, 5, 300, 1, 2, 256, 256),
    (2, 3, 65, 1, 20, 64, 8),
    (0, 0, 0, 2, 4, 128, 16),
)
_MORE_AWKWARD = (
    (7, 40, 530, 2, 6, 112, 32),
    (4, 257, 257, 1, 3, 192, 128),
    (2, 4, 1030, 5, 1, 160, 1024),
    (3, 1, 90, 1, 71, 64, 16),
)
# Decoding and a chunk past 4,096 keys, a prompt, and many sequences with a real model's heads.
_PRODUCTION = (
    (1, 1, 4097, 2, 4, 128, 16),
    (3, 20, 4200, 1, 4, 64, 32),
    (1, 400, 400, 2, 2, 64, 64),
    (19, 1, 300, 8, 4, 128, 16),
)
_MORE_PRODUCTION = (
    (1, 2100, 2100, 2, 4, 128, 16),
    (3, 130, 8200, 2, 8, 128, 256),
    (2, 4, 16400, 2, 8, 256, 64),
    (1030, 1, 49, 2, 4, 64, 16),
)
# Kernels are chosen by the batch, and by how many queries there are to verify.
_BATCHES = ((2, 1, 1025, 1, 16, 128, 64), (67, 1, 49, 1, 8, 64, 16), (6, 4, 2049, 1, 8, 128, 128))
_LONGEST_ON_A_GPU = (1, 1, (1 << 17) + 1, 1, 4, 64, 16)
_USUAL_SIZES = {"head_dim": (64, 128, 256, 512), "page_size": (16, 32, 64, 128, 256)}
_LATER_TURNS = (patterns.late_maximum, patterns.selecting, patterns.uniform)


class AttentionShapes(Shapes):
    contract: PagedAttention

    @property
    def _cases(self) -> Cases:
        return self.contract.cases_in(self.plan.dtype)

    def plain(self, elements: int = 1) -> Shape:
        return self.taller(max(elements // self.contract.signature.elements_in(PLAIN), 1))

    def taller(self, times: int) -> Shape:
        return self._cases.fitted((PLAIN[0] * times, *PLAIN[1:]))

    def awkward(self) -> list[Shape]:
        shapes = _AWKWARD if self.is_quick else _AWKWARD + _MORE_AWKWARD
        return list(dict.fromkeys(map(self._cases.fitted, shapes)))

    def production(self) -> list[Shape]:
        shapes = _PRODUCTION if self.is_quick else _PRODUCTION + _MORE_PRODUCTION
        return list(map(self._cases.for_layout, shapes))

    def batches(self) -> list[Shape]:
        # MLA's keys are nine times as wide.
        has_time = self.contract.on_gpu and not (self.is_quick and self.contract.options.is_mla)
        return list(map(self._cases.for_layout, (*_BATCHES, *[_LONGEST_ON_A_GPU] * has_time)))

    def why_not(self, shape: Shape) -> str | None:
        return None if shape == self._cases.fitted(_LONGEST_ON_A_GPU) else super().why_not(shape)

    def way_round(self, shape: Shape, takes: Callable[[Shape], bool]) -> str | None:
        """Most kernels are built for a few powers of two as their heads and their pages."""
        plain, least, most = self.plain(), {}, {}
        for dim, sizes in _USUAL_SIZES.items():
            at = DIMS.index(dim)
            taken = [
                n for n in sizes if n == plain[at] or takes((*plain[:at], n, *plain[at + 1 :]))
            ]
            if taken and taken[0] > sizes[0]:
                least[dim] = taken[0]
            if taken and taken[-1] < sizes[-1]:
                most[dim] = taken[-1]
        found = {"multiple_of": least, "max_shape": most}
        declared = " and ".join(f"{name}={sizes}" for name, sizes in found.items() if sizes)
        return declared or super().way_round(shape, takes)

    def large_cases(self, shape: Shape) -> Iterator[Case]:
        ordinary = self.contract.ordinary(shape, self.plan.dtype)
        yield Case(f"ordinary values of shape {list(shape)}", ordinary, is_ordinary=True)
        later = self._cases.builder(shape, patterns=_LATER_TURNS)
        yield Case(f"late maxima in shape {list(shape)}", later.inputs())

    def random_inputs(self, seed: int) -> Iterator[RandomExample]:
        generator = np.random.default_rng([seed, zlib.crc32(self.plan.dtype.name.encode())])
        for number in range(self.plan.profile.examples):
            drawn, plain = self._cases.random(generator, number)
            yield RandomExample(drawn.inputs(), plain.inputs)

    def takes_width(self, width: int) -> bool:
        return False

    def inputs_from_matrix(self, x: Array) -> Iterator[Inputs]:
        return self._cases.with_values(x)

    def with_room_to_differ(self, ordinary: Case) -> Case:
        shape = self.contract.signature.shape_of(ordinary.inputs)
        return Case(
            "Gaussian inputs", self._cases.builder(shape, patterns=[patterns.gaussian]).inputs()
        )

    def with_exact_sums(self, inputs: Inputs) -> Inputs:
        requests = Batch(self.contract.options, inputs).requests
        return self._cases.builder(self.contract.signature.shape_of(inputs), requests).inputs()


shapes_for.register(PagedAttention, AttentionShapes)
