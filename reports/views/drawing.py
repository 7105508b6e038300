"""The geometry of a failure's pictures, for `templates/figures.html`."""

import re
from dataclasses import dataclass
from itertools import zip_longest

from bitparity.reports.model.figures import Grid, MismatchMap, NumberLine
from bitparity.reports.model.record import Line

_WIDTH, _HEIGHT = 512, 192
_LARGEST_CELL = 24
_LEAST_GAP = 6
_FIELDS = {3: ("sign", "exponent", "mantissa")}

Bits = list[tuple[str, bool]]


def bit_fields(line: Line, lines: list[Line]) -> list[tuple[str, Bits]]:
    """Each field of the line's code by name, in runs marked where expected and actual differ."""
    other_label = {"expected": "actual", "actual": "expected"}.get(line.label)
    other = next((each.bits for each in lines if each.label == other_label), "") or line.bits
    fields = line.bits.split(" ")
    return [
        (name or "bits", _runs(bits, twin or ""))
        for name, bits, twin in zip_longest(_FIELDS.get(len(fields), ()), fields, other.split(" "))
        if bits
    ]


def _runs(bits: str, other: str) -> Bits:
    marks = "".join("=" if bit == other[at : at + 1] else "x" for at, bit in enumerate(bits))
    return [(bits[run.start() : run.end()], "x" in run[0]) for run in re.finditer("=+|x+", marks)]


def exact_percent(line: NumberLine) -> float | None:
    """How far along the ticks, which stand in the middles of equal columns, the exact value is."""
    if line.exact_at is None:
        return None
    column = max((n for n, tick in enumerate(line.ticks) if tick.at <= line.exact_at), default=0)
    place = column + 0.5 + max(min(line.exact_at - line.ticks[column].at, 1), -0.5)
    return round(100 * min(place / len(line.ticks), 1), 2)


@dataclass(frozen=True)
class Drawing:
    """A grid in pixels. `shades` are SVG paths in cells, which `scale` turns into pixels."""

    width: float
    height: float
    scale: tuple[float, float]
    shades: dict[str, str]
    edges: dict[str, str]
    padding: str
    rows: tuple[int, int]
    columns: tuple[int, int]


def draw(map: MismatchMap, grid: Grid) -> Drawing:
    cells = len(grid.rows), max(len(row) for row in grid.rows)
    step = (
        min(_HEIGHT / cells[0], _LARGEST_CELL, 2 * _WIDTH / cells[1]),
        min(_WIDTH / cells[1], _LARGEST_CELL * 2),
    )
    # The last cell of an axis may be a partial one.
    ends = [
        max(min(grid.origin[axis] + cells[axis] * grid.cell[axis], map.padded[axis]), 1)
        for axis in (0, 1)
    ]

    def pixel(axis: int, index: int) -> float:
        inside = min(max(index, grid.origin[axis]), ends[axis]) - grid.origin[axis]
        return round(inside / grid.cell[axis] * step[axis], 1)

    height, width = cells[0] * step[0], cells[1] * step[1]

    def lines(axis: int, every: int) -> str:
        if every == 1 or every / grid.cell[axis] * step[axis] < _LEAST_GAP:
            return ""
        first = (grid.origin[axis] // every + 1) * every
        places = (pixel(axis, index) for index in range(first, ends[axis], every))
        return "".join(f"M{at} 0V{height:g}" if axis else f"M0 {at}H{width:g}" for at in places)

    bottom, right = (
        pixel(axis, map.shape[axis]) if map.shape[axis] < ends[axis] else full
        for axis, full in enumerate((height, width))
    )
    padding = f"M{right:g} 0H{width:g}V{height:g}H0V{bottom:g}H{right:g}z"
    return Drawing(
        width=round(width, 1),
        height=round(height, 1),
        scale=(round(step[1], 4), round(step[0], 4)),
        shades={level: path for level in "123" if (path := _strokes(grid.rows, level))},
        edges={edge.kind: lines(0, edge.every[0]) + lines(1, edge.every[1]) for edge in map.edges},
        padding=padding if (bottom, right) != (height, width) else "",
        rows=(grid.origin[0], ends[0] - 1),
        columns=(grid.origin[1], ends[1] - 1),
    )


def _strokes(rows: list[str], level: str) -> str:
    """A horizontal stroke through each run of cells at this level."""
    parts = []
    for number, row in enumerate(rows):
        end = None
        for run in re.finditer(f"{level}+", row):
            move = f"M{run.start()} {number}.5" if end is None else f"m{run.start() - end} 0"
            parts.append(f"{move}h{len(run[0])}")
            end = run.end()
    return "".join(parts)
