"""Finding a GEMM kernel's accumulation by experiment."""

from typing import Any

import numpy as np

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case, Inputs, thinned
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.ops.gemm import operands
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.sums.finding import (
    Sample,
    declaration,
    fitting,
    known_summations,
    unnamed_summations,
)
from bitparity.conformance.ops.gemm.sums.summation import generation_of
from bitparity.reference.base.arrays import Array, round_up

# Twice the longest interval that is tried.
_SIZES = (128, 128, 2048)
# Most candidates fall at a few outputs of a short sum.
_SHORT, _FEW, _MANY = 128, 4, 24


def accumulations_of(kernel: Kernel) -> tuple[list[dict[str, Any]], str]:
    """The declarations under which a model gives the kernel's bits, and the first one in words."""
    contract, examination = kernel.contract, Examination(kernel, Settings())
    assert isinstance(contract, Gemm)
    plan = next(examination.plans())
    sizes = tuple(map(round_up, _SIZES, contract.multiples))
    shape = (*plan.plain_shape()[:-2], *sizes)

    def call(inputs: Inputs, depth: int) -> tuple[Inputs, Array]:
        """With zeros past `depth`, where a model then has nothing to compute."""
        name = next(iter(inputs))
        inputs = inputs | {name: inputs[name].copy()}
        inputs[name][..., depth:] = 0
        comparison = examination.observe(Case("an experiment", inputs)).comparisons[0]
        kept = contract.signature.cropped(inputs, len(contract.signature.dims) - 1, slice(depth))
        return contract.fullest_product(kept, comparison.actual)

    cancelling, gaussian = (
        contract.build(make, shape, plan.dtype) for make in (operands.cancelling, operands.gaussian)
    )
    short = call(cancelling, round_up(_SHORT, contract.multiples[2]))
    calls = [short, call(cancelling, sizes[2]), call(gaussian, sizes[2])]

    def sample(side: int, inputs: Inputs, d: Array) -> Sample:
        places = (thinned(np.arange(count), side) for count in d.shape)
        return Sample.at(contract.product_of(inputs), d, *places)

    samples = [sample(_FEW, *each) for each in calls[:2]] + [sample(_MANY, *each) for each in calls]
    like, summed = contract.summation, contract.summed_dtype(gaussian)
    found = (
        fitting(known_summations(like, summed), samples)
        or fitting(known_summations(like, summed, split=True), samples)
        or fitting(unnamed_summations(like), samples)
    )
    if not found:
        return [], ""
    # Several generations share an arithmetic, and the GPU at hand can be only one of them.
    generation = f"{generation_of(kernel.device)}."
    found = [each for each in found if str(each.accumulation).startswith(generation)] or found
    where = " at M, N, K = {}, {}, {}".format(*sizes)
    return [declaration(each, like) for each in found], found[0].describe(summed) + where
