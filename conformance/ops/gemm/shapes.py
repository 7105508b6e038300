"""The shapes on which GEMMs go wrong, and their large inputs."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.inputs.shapes import Shapes, shapes_for, with_experts
from bitparity.conformance.ops.gemm import operands
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.reference.base.arrays import Shape, round_up

# M, N and K. The last two are rounded up to their multiples, which leaves tails of every tile.
_AWKWARD = (
    (1, 16, 16),
    (1, 48, 1040),
    (2, 144, 48),
    (7, 16, 208),
    (16, 272, 320),
    (17, 80, 144),
    (33, 32, 608),
    (65, 112, 80),
    (129, 144, 32),
    (257, 16, 96),
    (3, 1040, 64),
    (0, 16, 64),
    (3, 0, 64),
)
_MORE_AWKWARD = (
    (4, 64, 8208),
    (15, 528, 4112),
    (64, 128, 4096),
    (127, 240, 400),
    (255, 272, 528),
    (385, 400, 1168),
    (1025, 48, 272),
    (8, 8208, 256),
)
_EXPERTS = (3, 1, 2, 5)
# Decoding, long sums, more rows than a grid's second axis, and more tiles than a GPU has cores.
_PRODUCTION = (
    *((1, 4096, 4096), (1, 512, 14336), (4, 7168, 1024), (16, 1024, 7168), (2, 16400, 256)),
    *((128, 256, 14336), (65537, 16, 32), (2049, 2064, 272), (2304, 2304, 512)),
)
_MORE_PRODUCTION = ((1, 4096, 14336), (32, 4096, 4096), (2304, 2304, 4096))
# Kernels are chosen by M, and split K into runs of tiles that need not come out even.
_BATCHES = (
    *((2, 256, 11008), (8, 1024, 4736), (24, 1024, 2048), (48, 1024, 4096), (100, 1024, 2944)),
    *((200, 1024, 1024), (400, 1024, 1024), (768, 1024, 1024)),
)
_MANY_EXPERTS = ((65, 3, 128, 128), (8, 640, 128, 256))


class GemmShapes(Shapes):
    contract: Gemm

    def awkward(self) -> list[Shape]:
        listed = _AWKWARD if self.is_quick else _AWKWARD + _MORE_AWKWARD
        rounded = (tuple(map(round_up, sizes, self.contract.multiples)) for sizes in listed)
        shapes = list(dict.fromkeys(rounded))
        return with_experts(shapes, _EXPERTS) if self.plan.experts else shapes

    def production(self) -> list[Shape]:
        shapes = _PRODUCTION if self.is_quick else _PRODUCTION + _MORE_PRODUCTION
        return [*((2, *s) for s in shapes), *_MANY_EXPERTS] if self.plan.experts else list(shapes)

    def batches(self) -> list[Shape]:
        return [(2, *shape) if self.plan.experts else shape for shape in _BATCHES]

    def large_cases(self, shape: Shape) -> Iterator[Case]:
        ordinary = self.contract.ordinary(shape, self.plan.dtype)
        yield Case(f"ordinary values of shape {list(shape)}", ordinary, is_ordinary=True)
        make = partial(operands.hard, self.plan.nonfinite)
        hard = self.contract.build(make, shape, self.plan.dtype, pooled=True)
        yield Case(f"hard values, in {shape}", hard)

    def with_exact_sums(self, inputs: Inputs) -> Inputs:
        contract, summation = self.contract, self.contract.summation
        summed, bits = contract.summed_dtype(inputs), 24
        if summation.split_k_dtype != "float32":
            bits = 8
        elif summed != np.int8 and summation.is_coarse(summed):
            bits = 1 + summation.weakest(summed).fraction_bits
        make, shape = partial(operands.exact_in, bits), contract.signature.shape_of(inputs)
        return contract.build(make, shape, self.plan.dtype, pooled=True)


shapes_for.register(Gemm, GemmShapes)
