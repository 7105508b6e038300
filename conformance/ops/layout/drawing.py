"""Pictures of a layout's tile and a container's block, for `bitparity explain`."""

from bitparity.reference.base.arrays import round_up
from bitparity.reference.layouts.containers import Container
from bitparity.reference.layouts.locating import locate
from bitparity.reference.layouts.packing import places
from bitparity.reference.layouts.record import Layout

_WIDTH = 98
_GAP = "    "
_LEAST_SHOWN = (4, 8)


def draw_tile(layout: Layout) -> list[str]:
    """The place of each element, in a matrix of one tile, or of a few if they are small."""
    rows, columns = (
        round_up(least, period) for period, least in zip(layout.period, _LEAST_SHOWN, strict=True)
    )
    if min(layout.period) > 1:
        rows, columns = layout.period
    shape = round_up(rows, layout.tile[0]), round_up(columns, layout.tile[1])
    in_bytes = layout.format.bits % 8 == 0

    def place(row: int, column: int) -> str:
        lowest = min(locate(layout, shape, (row, column)), key=lambda each: each.shift)
        return str(lowest.byte) if in_bytes else f"{lowest.byte}.{lowest.bit}"

    cells = [[place(row, column) for column in range(columns)] for row in range(rows)]
    down, across = "r", "c"
    if columns * (len(max(cells[-1], key=len)) + 1) > _WIDTH - 6 and rows < columns:
        cells, down, across = [list(line) for line in zip(*cells, strict=True)], across, down
    unit = "The byte" if in_bytes else "The byte.bit"
    caption = f"{unit} at which the element in row r, column c starts, for shape {list(shape)}:"
    return [caption, *_panels(cells, down, across)]


def draw_block(container: Container) -> list[str]:
    """Each run of bytes that holds consecutive elements, in the order of memory."""
    runs = []
    for part in container.parts:
        for strand in part.strands:
            byte, bit = places(strand)
            length = strand.steps[-1][0] if strand.steps else 1
            for start in range(0, strand.count, length):
                first = strand.first + start
                what = f"{part.name}[{first}:{first + length}]" if part.count > 1 else part.name
                if strand.width < part.bits:
                    what += f", bits {_span(strand.shift, strand.width)}"
                where = (
                    f"bytes {_span(byte[start], length):<7}  bits {_span(bit[start], strand.width)}"
                )
                runs.append((byte[start], bit[start], f"{where}  {what}"))
    return [text for *_, text in sorted(runs)]


def _span(first: int, count: int) -> str:
    return f"{first}-{first + count - 1}" if count > 1 else str(first)


def _panels(cells: list[list[str]], down: str, across: str) -> list[str]:
    """A tall, narrow table is cut into pieces that stand side by side."""
    header = ["", *(f"{across}{number}" for number in range(len(cells[0])))]
    table = [header, *([f"{down}{number}", *line] for number, line in enumerate(cells))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading, *lines = (" ".join(map(str.rjust, line, widths)) for line in table)
    height = len(lines)
    while height % 32 == 0 and 2 * len(lines) // height * len(heading + _GAP) <= _WIDTH + len(_GAP):
        height //= 2
    panels = [[heading, *lines[start : start + height]] for start in range(0, len(lines), height)]
    return [_GAP.join(parts) for parts in zip(*panels, strict=True)]
