"""The geometry and the captions of a failure's pictures, for `templates/figures.html`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reports.model.figures import Distances, Grid, MapAxis, MismatchMap, NumberLine
from bitparity.reports.model.record import Line, Result
from bitparity.reports.views.text import elements_of

_WIDTH, _HEIGHT = 512, 192
_LARGEST_CELL = 24
_LEAST_GAP = 6
# The pixels that a label needs, down and across.
_LABEL_ROOM = (20, 48)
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


@dataclass(frozen=True)
class Rung:
    """A row of a number line. `marks` are its classes, and `words` what is said beside it."""

    value: str
    code: str = ""
    marks: str = ""
    words: str = ""


def rungs(line: NumberLine, lines: list[Line]) -> list[Rung]:
    """The largest value first, with a rung for the value before rounding and for each gap."""
    expected = next((each.code for each in lines if each.label == "expected"), None)
    placed: list[tuple[float, Rung]] = []
    for tick in line.ticks:
        role = "expected" if tick.code == expected else "accepted" if tick.accepted else ""
        role = "actual" if tick.actual else role
        placed.append((tick.at, Rung(tick.value, tick.code, role, role)))
    for low, high in pairwise(line.ticks):
        if between := high.at - low.at - 1:
            words = counted(between, "accepted code" if low.accepted and high.accepted else "code")
            placed.append((low.at + 0.999, Rung("", marks="gap", words=words)))
    if line.exact_at is not None and not any(r.value == line.exact for _, r in placed):
        placed.append((line.exact_at, Rung(line.exact, marks="exact", words="before rounding")))
    return [rung for _, rung in sorted(placed, key=lambda each: -each[0])]


def sample_text(distances: Distances, result: Result) -> str:
    """Which elements the histogram counts. A check keeps only so many of its wrong calls."""
    drawn = sum(bar.count for bar in distances.bars)
    wrong = sum(each.mismatches for each in result.outputs if each.name == distances.output)
    if distances.sampled or drawn < wrong:
        return f"in a sample of {drawn:,} of the {wrong:,} wrong {elements_of(distances.output)}"
    return f"of the wrong {elements_of(distances.output)}"


def case_text(map: MismatchMap) -> str:
    """A shape of more than rows and columns needs its names."""
    if len(map.sizes) <= 2:
        return map.case
    named = ", ".join(f"{name} {size:,}" for name, size in map.sizes.items())
    return f"{map.case.replace(f' of shape {list(map.sizes.values())}', '')} ({named})"


def axes_text(axes: list[MapAxis]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{axis.name} ({axis.size:,})" for axis in axes)


def extent_text(map: MismatchMap) -> str:
    """As "head 1, 3 to 4; token 0", without the axes that the mismatches fill."""
    return "; ".join(
        f"{axis.name} " + ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in axis.wrong)
        for axis in (*map.down, *map.across)
        if axis.wrong
    )


def index_text(axes: list[MapAxis], index: Sequence[int]) -> str:
    return ", ".join(f"{axis.name} {at}" for axis, at in zip(axes, index, strict=True))


def origin_text(map: MismatchMap, grid: Grid) -> str:
    """The first element of the grid, by name."""
    parts = []
    for axes, flat in zip((map.down, map.across), grid.origin, strict=True):
        index: list[int] = []
        for axis in axes[:0:-1]:
            flat, at = divmod(flat, max(axis.size, 1))
            index.insert(0, at)
        parts += [index_text(axes, [flat, *index])] if axes else []
    return ", ".join(parts)


@dataclass(frozen=True)
class Drawing:
    """A grid in pixels. `shades` are SVG paths in cells, which `scale` turns into pixels.

    `down` and `across` are the labels of the two edges, by their places in percent.
    """

    width: float
    height: float
    scale: tuple[float, float]
    shades: dict[str, str]
    edges: dict[str, str]
    padding: str
    down: dict[float, int]
    across: dict[float, int]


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

    def labels(axis: int, axes: list[MapAxis], length: float) -> dict[float, int]:
        """Each at the middle of its element, or of its step of the outermost axis."""
        inner = max(math.prod(each.size for each in axes[1:]), 1)
        first, end = grid.origin[axis] // inner, ceil_div(ends[axis], inner)
        most = max(int(length // _LABEL_ROOM[axis]), 1)
        every = 1 << max(ceil_div(end - first, most) - 1, 0).bit_length()
        return {
            round(50 * (pixel(axis, at * inner) + pixel(axis, (at + 1) * inner)) / length, 1): at
            for at in range(ceil_div(first, every) * every, end, every)
        }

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
        down=labels(0, map.down, height) if map.padded[0] > 1 else {},
        across=labels(1, map.across, width),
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
