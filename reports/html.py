"""The record as one self-contained HTML page."""

from dataclasses import dataclass, field
from itertools import zip_longest

import jinja2
from markupsafe import Markup

from bitparity.reports import text
from bitparity.reports.record import STATUSES, Line, Record, Result, count_statuses


@dataclass
class _Row:
    """One kernel under one contract, with its results by check."""

    first: Result
    cells: dict[str, Result] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return any(result.failed for result in self.cells.values())


def render_html(record: Record) -> str:
    rows: dict[str, _Row] = {}
    for result in record.results:
        rows.setdefault(result.id.rpartition(":")[0], _Row(result)).cells[result.check] = result
    remarkable = (result for result in record.results if result.status not in ("pass", "skip"))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bitparity.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.printable(str(value)),
    )
    return environment.get_template("report.html").render(
        record=record,
        rows=sorted(rows.values(), key=lambda row: not row.failed),
        checks=_check_order(list(rows.values())),
        counts=count_statuses(record.results),
        details=sorted(remarkable, key=lambda result: STATUSES.index(result.status)),
        text=text,
        marked_bits=_marked_bits,
    )


def _check_order(rows: list[_Row]) -> list[str]:
    fullest_first = sorted(rows, key=lambda row: -len(row.cells))
    return list(dict.fromkeys(check for row in fullest_first for check in row.cells))


def _marked_bits(line: Line, lines: list[Line]) -> list[tuple[str, bool]]:
    """Each character of the line's bits, and whether expected and actual differ there."""
    other_label = {"expected": "actual", "actual": "expected"}.get(line.label)
    other = next((each.bits for each in lines if each.label == other_label), line.bits)
    return [(bit, bit != twin) for bit, twin in zip_longest(line.bits, other) if bit]
