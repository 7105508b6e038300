"""The shapes on which indexing goes wrong, and those for which kernels are tuned."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, singledispatch
from itertools import cycle
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Case, Inputs, Plan, repeated
from bitparity.conformance.inputs.drawing import random_matrices
from bitparity.conformance.inputs.pools import Pools
from bitparity.conformance.inputs.refusals import (
    declaration_that_excludes,
    named_declaration_that_excludes,
)
from bitparity.reference.base.arrays import Array, Shape, round_up

# Rows, and columns in units of their multiple, which for a quantiser is a block.
_IN_BLOCKS = (
    (1, 1),
    (1, 3),
    (2, 2),
    (3, 1),
    (7, 5),
    (33, 4),
    (127, 3),
    (128, 8),
    (129, 5),
    (257, 9),
)
_MORE_IN_BLOCKS = ((31, 7), (32, 33), (64, 15), (65, 17), (255, 4), (256, 31), (385, 13), (1025, 1))
# Rows, and at least this many columns: past what one block of threads covers.
_WIDE = ((2, 1025), (3, 8193))
_MORE_WIDE = ((1, 65537), (130, 4097))
_EXPERTS = (2, 1, 3, 5)
OTHER_RANKS = ((1,), (4099,), (2, 3, 35))
# Decoding at the widths of real models, then batches: past 65,535 rows, and past 2**22 elements.
_PRODUCTION = (
    *((1, width) for width in (4096, 7168, 14336, 16385)),
    *((7, 512), (5, 1024), (8, 1024), (3, 2048), (2, 2880), (4, 4096), (2, 5120), (3, 7168)),
    *((2, 11008), (2, 14336), (5, 16385), (17, 512), (30, 512), (16, 8192), (65537, 32)),
    (1040, 4096),
)
# Kernels are chosen by the batch, so one lies between each two powers of two.
_BATCHES = ((12, 8192), (24, 4096), (48, 4096), (67, 7168), (200, 4096), (400, 2048), (768, 2048))
_MORE_PRODUCTION = ((2, 28672), (4, 32768), (256, 7168))
_MANY_EXPERTS = 257
# Reached only where `multiple_of` makes a shape many times larger.
_MOST_ELEMENTS = 1 << 26


class RandomExample(NamedTuple):
    inputs: Inputs
    # The same values, for a kernel that refuses their shape.
    in_a_plain_shape: Callable[[], Inputs]


class Shapes:
    """The shapes that a contract is tried in, and its inputs in them. These suit one matrix."""

    # What `with_exact_sums` gives.
    stand_ins = "exact sums"

    def __init__(self, contract: Contract, plan: Plan) -> None:
        self.contract, self.plan = contract, plan
        self.is_quick = plan.profile.name == "quick"

    def plain(self, elements: int = 1) -> Shape:
        """A shape that any kernel takes, with at least so many elements."""
        return self.plan.plain_shape(elements)

    def taller(self, times: int) -> Shape:
        """The plain shape with so many times its rows."""
        shape = list(self.plain())
        if shape:
            shape[self.contract.reach.dim] *= times
        return tuple(shape)

    def repeatable(self) -> Shape:
        """The shape that is repeated past 2**31 elements.

        With three tiles of rows, an index that wraps at a power of two lands on other values.
        """
        shape = self.taller(3)
        if len(shape) == len(self.contract.signature.dims):
            return shape
        return (*shape[:-1], *(round_up(shape[-1], unit) for unit in self.plan.units[1:]))

    def why_not(self, shape: Shape) -> str | None:
        """The reason to leave a shape out, as in "shape [1, 2], which ..."."""
        is_too_large = self.contract.signature.elements_in(shape) > _MOST_ELEMENTS
        return "its multiples make too large" if is_too_large else None

    def random_inputs(self, seed: int) -> Iterator[RandomExample]:
        contract, plan = self.contract, self.plan

        def in_a_plain_shape(x: Array) -> Inputs:
            return contract.from_values(plan.matrix_of(x))

        for x in random_matrices(plan, contract.magnitudes(plan.dtype), seed):
            yield RandomExample(contract.from_values(x), partial(in_a_plain_shape, x))

    def takes_width(self, width: int) -> bool:
        return not width % self.plan.shape_multiple[1] and width <= self.plan.limits[-1]

    def inputs_from_matrix(self, x: Array) -> Iterator[Inputs]:
        """Calls that hold all of a user's matrix."""
        plan, most_rows = self.plan, self.plan.limits[0]
        if self.takes_width(x.shape[1]):
            x = repeated(x, (round_up(len(x), plan.shape_multiple[0]), x.shape[1]))
            x = np.stack([x, x[::-1] * x.dtype.type(0.5)]) if plan.experts else x
        else:
            x = plan.matrix_of(x)
        step = max(most_rows - most_rows % plan.shape_multiple[0], plan.shape_multiple[0])
        for first in range(0, x.shape[-2], step):
            yield self.contract.from_values(x[..., first : first + step, :])

    def with_room_to_differ(self, ordinary: Case) -> Case:
        """Ordinary values, after some for which the contract may accept more than one answer."""
        contract, x = self.contract, ordinary.main.copy()
        if not contract.signature.takes_values or "boundaries" not in contract.value_checks:
            return ordinary
        label = next(contract.cases("boundaries", self.plan)).label
        *_, ties = (each for each in contract.cases("boundaries", self.plan) if each.label == label)
        is_matrix = x.ndim == ties.main.ndim == 2 + self.plan.experts
        if not is_matrix or ties.main.shape[-1] != x.shape[-1] or x.shape[-2] < 128:
            return ordinary
        x[..., :96, :], x[..., 96:104, :] = ties.main[..., :96, :], 0
        inputs = {n: ties.inputs[n] if a.ndim < 2 else a for n, a in ordinary.inputs.items()}
        return Case("ties, zeros and ordinary values", inputs | {next(iter(inputs)): x})

    def awkward(self) -> list[Shape]:
        """Empty, one row, tails and tile edges."""
        row_step, column_step = self.plan.shape_multiple
        in_steps = _IN_BLOCKS if self.is_quick else _IN_BLOCKS + _MORE_IN_BLOCKS
        sizes = [(rows, count * column_step) for rows, count in in_steps]
        sizes += _WIDE if self.is_quick else _WIDE + _MORE_WIDE
        sizes += [(0, column_step), (3, 0)]
        rounded = ((round_up(rows, row_step), round_up(cols, column_step)) for rows, cols in sizes)
        shapes: list[Shape] = list(dict.fromkeys(rounded))
        return with_experts(shapes, _EXPERTS) if self.plan.experts else shapes

    def production(self) -> list[Shape]:
        """Before they are rounded up to what a kernel needs."""
        shapes = _PRODUCTION if self.is_quick else _PRODUCTION + _MORE_PRODUCTION
        if not self.plan.experts:
            return list(shapes)
        return [*((2, *shape) for shape in shapes), (_MANY_EXPERTS, 3, 256)]

    def batches(self) -> list[Shape]:
        """The sizes between decoding and the largest, at real widths."""
        return [(2, *shape) if self.plan.experts else shape for shape in _BATCHES]

    def large_cases(self, shape: Shape) -> Iterator[Case]:
        """Calls in a shape of any size: on ordinary values, and then on hard ones."""
        return self._pools.cases(shape)

    def with_exact_sums(self, inputs: Inputs) -> Inputs | None:
        """Inputs of the same shapes on which every output is judged, if some may not be."""
        return None

    def may_go_unjudged(self, shape: Shape) -> bool:
        """Whether outputs that cannot be judged in this shape are only listed as not tested."""
        return False

    def way_round(self, shape: Shape, takes: Callable[[Shape], bool]) -> str | None:
        """The declaration that spares a kernel this shape, found by asking what it `takes`."""
        names, units, plain = self.contract.signature.multiples, self.plan.units, self.plain()
        if plain == self.plan.plain_shape():
            return declaration_that_excludes(shape, units, plain, takes)
        return named_declaration_that_excludes(
            shape,
            dict(zip(names, units, strict=True)),
            plain,
            lambda other: not self.why_not(other) and takes(other),
        )

    @cached_property
    def _pools(self) -> Pools:
        return Pools(self.contract, self.plan)


@singledispatch
def shapes_for(contract: Contract, plan: Plan) -> Shapes:
    """An operation with other dimensions registers its own."""
    return Shapes(contract, plan)


def with_experts(shapes: Sequence[Shape], counts: Sequence[int]) -> list[Shape]:
    """Each shape under one of `counts` in turn, and the first also under no expert at all."""
    stacked = [(count, *shape) for count, shape in zip(cycle(counts), shapes)]
    return [*stacked, (0, *shapes[0])]
