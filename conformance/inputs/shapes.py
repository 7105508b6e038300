"""The shapes on which indexing goes wrong: empty, single, and just off a tile's edge."""

from collections.abc import Sequence
from itertools import cycle

from bitparity.conformance.inputs.plan import Plan
from bitparity.reference.arrays import Shape, round_up

# Rows, and columns in units of the grain, which for a quantiser is a block.
_IN_GRAINS = (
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
_MORE_IN_GRAINS = ((31, 7), (32, 33), (64, 15), (65, 17), (255, 4), (256, 31), (385, 13), (1025, 1))
# Rows, and at least this many columns: past what one block of threads covers.
_WIDE = ((2, 1025), (3, 8193))
_MORE_WIDE = ((1, 65537), (130, 4097))
_EXPERTS = (2, 1, 3, 5)


def awkward_shapes(plan: Plan, any_rank: bool) -> list[Shape]:
    row_grain, column_grain = plan.grain
    quick = plan.profile.name == "quick"
    in_grains = _IN_GRAINS if quick else _IN_GRAINS + _MORE_IN_GRAINS
    sizes = [(rows, count * column_grain) for rows, count in in_grains]
    sizes += _WIDE if quick else _WIDE + _MORE_WIDE
    sizes += [(0, column_grain), (3, 0)]
    shapes: list[Shape] = list(
        dict.fromkeys(
            (round_up(rows, row_grain), round_up(columns, column_grain)) for rows, columns in sizes
        )
    )
    if plan.experts:
        return with_experts(shapes, _EXPERTS)
    if any_rank and plan.grain == (1, 1):
        shapes += [(1,), (4099,), (2, 3, 35)]
    return shapes


def with_experts(shapes: Sequence[Shape], counts: Sequence[int]) -> list[Shape]:
    """Each shape under one of `counts` in turn, and the first also under no expert at all."""
    stacked = [(count, *shape) for count, shape in zip(cycle(counts), shapes)]
    return [*stacked, (0, *shapes[0])]
