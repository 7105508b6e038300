"""The shapes on which indexing goes wrong, and those for which kernels are tuned."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, singledispatch
from itertools import cycle

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.inputs.pools import Pools
from bitparity.reference.base.arrays import Shape, round_up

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
_MULTIPLES = tuple(1 << power for power in range(1, 11))


class Shapes:
    """The shapes that a contract is tried in, and its large inputs. These suit one matrix."""

    def __init__(self, contract: Contract, plan: Plan) -> None:
        self.contract, self.plan = contract, plan
        self.is_quick = plan.profile.name == "quick"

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

    @cached_property
    def _pools(self) -> Pools:
        return Pools(self.contract, self.plan)


@singledispatch
def shapes_for(contract: Contract, plan: Plan) -> Shapes:
    """An operation with other dimensions registers its own."""
    return Shapes(contract, plan)


def declaration_that_excludes(
    shape: Shape, units: Shape, plain: Shape, takes: Callable[[Shape], bool]
) -> str | None:
    """The `multiple_of`, or else the `max_shape`, under which a kernel is spared a refused shape.

    `units` are the multiples so far. They belong to the last sizes, after any experts.
    """
    experts, own = shape[: -len(units)], shape[-len(units) :]

    # With every size just past each multiple, one declaration serves the other shapes too.
    ragged = [n - n % (_MULTIPLES[-1] * unit) + unit for n, unit in zip(own, units, strict=True)]

    def takes_multiples(multiples: Sequence[int]) -> bool:
        rounded, other = (tuple(map(round_up, sizes, multiples)) for sizes in (own, ragged))
        is_near = math.prod(rounded) <= max(4 * math.prod(own), 1 << 28)
        return rounded != own and is_near and all(takes((*experts, *s)) for s in {rounded, other})

    for multiple in _MULTIPLES:
        multiples = [math.lcm(unit, multiple) for unit in units]
        if not takes_multiples(multiples):
            continue
        for axis, unit in enumerate(units):
            for least in (math.lcm(unit, each) for each in (1, *_MULTIPLES) if each < multiple):
                if takes_multiples([*multiples[:axis], least, *multiples[axis + 1 :]]):
                    multiples[axis] = least
                    break
        return f"multiple_of={tuple(multiples)}"
    for axis in reversed(range(len(units))):
        limit = 1 << (own[axis] - 1).bit_length() >> 1
        while limit >= max(plain[-2:]):
            if takes((*experts, *own[:axis], limit - limit % units[axis], *own[axis + 1 :])):
                return f"max_shape={tuple(limit if n == axis else None for n in range(len(own)))}"
            limit //= 2
    return None


def with_experts(shapes: Sequence[Shape], counts: Sequence[int]) -> list[Shape]:
    """Each shape under one of `counts` in turn, and the first also under no expert at all."""
    stacked = [(count, *shape) for count, shape in zip(cycle(counts), shapes)]
    return [*stacked, (0, *shapes[0])]
