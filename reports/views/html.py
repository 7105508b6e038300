"""The record as one self-contained HTML page, and what every other page shares with it."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from bitparity.reports.model import coverage
from bitparity.reports.model.local_paths import portable
from bitparity.reports.model.record import STATUSES, Record, Result, count_statuses, decided_share
from bitparity.reports.views import drawing, summary, text
from bitparity.reports.views.terminal import next_step

# Pictures are most of a failure's bytes, and a page with thousands of them helps nobody.
MOST_ILLUSTRATED = 300
_MARKS = {"pass": "✓", "fail": "✗ fail", "skip": "\N{EN DASH}", "unsupported": "refused"}


@dataclass
class Row:
    """One kernel under one contract, with its results by check."""

    cells: dict[str, Result] = field(default_factory=dict)

    @property
    def results(self) -> list[Result]:
        return list(self.cells.values())

    @property
    def worst(self) -> Result:
        return min(self.cells.values(), key=severity)

    @property
    def share(self) -> str:
        compared = any(result.elements for result in self.results)
        return text.share_text(decided_share(self.results)) if compared else ""

    @property
    def causes(self) -> list[Result]:
        """One result for each different thing that is wrong."""
        return [group[0] for group in summary.distinct_failures(self.results)]

    @property
    def known(self) -> list[Result]:
        """One result for each known failure."""
        return list({r.reason: r for r in self.results[::-1] if r.status == "xfail"}.values())


def severity(result: Result) -> int:
    return STATUSES.index(result.status)


def tone(result: Result) -> str:
    return "fail" if result.failed else result.status if is_plain(result) else "remark"


def is_plain(result: Result) -> bool:
    return result.status in ("pass", "skip")


def rows_of(results: Iterable[Result]) -> list[Row]:
    rows: dict[str, list[Row]] = {}
    for result in results:
        namesakes = rows.setdefault(result.kernel_id, [Row()])
        if result.check in namesakes[-1].cells:
            namesakes.append(Row())
        namesakes[-1].cells[result.check] = result
    return [row for namesakes in rows.values() for row in namesakes]


def illustrated(results: Sequence[Result], most: int = MOST_ILLUSTRATED) -> set[str]:
    """The ids whose pictures are drawn: one of each different failure first."""
    firsts = [group[0] for group in summary.distinct_failures(results)]
    return set([*dict.fromkeys(r.id for r in (*firsts, *results) if r.failure)][:most])


def render_results_page(template: str, folder: Path = Path(), **context: Any) -> str:
    """A page that shows results with `templates/result.html`, and is to lie in `folder`."""
    return render_page(
        template,
        "report.js",
        here=Path(portable(str(folder))),
        text=text,
        summary=summary,
        drawing=drawing,
        tone=tone,
        mark=lambda result: _MARKS.get(result.status, result.status),
        **context,
    )


def render_html(
    record: Record, folder: Path = Path(), links: Mapping[str, str] | None = None
) -> str:
    """`links` are the addresses of related pages, by what to call them."""
    rows = rows_of(record.results)
    fullest_first = sorted(rows, key=lambda row: -len(row.cells))
    return render_results_page(
        "report.html",
        folder,
        record=record,
        links=links or {},
        failures=summary.distinct_failures(record.results),
        next_step=next_step,
        inapplicable=coverage.inapplicable(record.results),
        rows=sorted(rows, key=lambda row: (not row.worst.failed, is_plain(row.worst))),
        checks=list(dict.fromkeys(check for row in fullest_first for check in row.cells)),
        families=list(dict.fromkeys(r.contract.partition("/")[0] for r in record.results)),
        counts=count_statuses(record.results),
        details=sorted((r for r in record.results if not is_plain(r)), key=severity),
        illustrated=illustrated(record.results),
    )


def render_page(template: str, script: str = "", **context: Any) -> str:
    """`template` extends base.html. The page may run only `page.js` and `script`, from templates/.

    They hold no data, so nothing of a user's is ever parsed as code.
    """
    templates = resources.files("bitparity.reports.views").joinpath("templates")
    names = filter(None, ("page.js", script))
    code = "".join(templates.joinpath(name).read_text(encoding="utf-8") for name in names)
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    page = _environment().get_template(template)
    return page.render(script=Markup(code), script_digest=digest, **context)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bitparity.reports.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.printable(str(value)),
    )
    environment.filters["link"] = lambda anchor: f"#{quote(text.printable(anchor), safe='/:+')}"
    environment.filters["thousands"] = "{:,}".format
    return environment
