"""Several records side by side, each marked with what `bitparity diff` says of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bitparity.reports.model.record import Record, Result
from bitparity.reports.views import html, markdown, summary, text
from bitparity.reports.views.changes import KINDS, Change
from bitparity.reports.views.diff import Diff, diff_records
from bitparity.reports.views.html import Row

MOST_COLUMNS = 16
_MOST_IN_MARKDOWN = 30
_LONGEST_IN_MARKDOWN = 50_000


@dataclass(frozen=True)
class Column:
    """`folder` is where the record's own report lies, beside the page.

    `diff` holds the changes from `baseline`, an earlier column. The first column has neither.
    """

    label: str
    record: Record
    folder: Path
    baseline: "Column | None" = None
    diff: Diff | None = None

    def anchor(self, result: Result) -> str:
        return f"{self.folder}/{result.id}"

    def anchor_of(self, changes: Sequence[Change]) -> str:
        """For one kernel's changes of one kind."""
        kind = "-".join(changes[0].kind.lower().replace(",", "").split())
        return f"{self.folder}/{kind}/{changes[0].result.kernel_id}"

    def comparison(self) -> str:
        if self.baseline is None or self.diff is None:
            return ""
        return f"Against {self.baseline.label}: {self.diff.verdict()}"


@dataclass
class Entry:
    """One kernel in one column: its results if it ran, and its differences by kind."""

    kernel: str
    rows: list[Row] = field(default_factory=list)
    differences: dict[str, list[Change]] = field(default_factory=dict)

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows for result in row.results]


@dataclass(frozen=True)
class ContractRow:
    """One contract. Each cell has an entry for each kernel, by its name."""

    first: Result
    cells: list[dict[str, Entry]]

    @property
    def entries(self) -> list[Entry]:
        return [entry for cell in self.cells for entry in cell.values()]

    @property
    def failed(self) -> bool:
        return any(result.failed for entry in self.entries for result in entry.results)

    @property
    def differs(self) -> bool:
        return any(entry.differences for entry in self.entries)


def columns_of(records: Sequence[Record], labels: Sequence[str]) -> list[Column]:
    columns: list[Column] = []
    for number, (label, record) in enumerate(zip(labels, records, strict=True), 1):
        baseline = _baseline_for(record, columns)
        diff = diff_records(baseline.record, record) if baseline else None
        columns.append(Column(label, record, Path(str(number)), baseline, diff))
    return columns


def _baseline_for(record: Record, earlier: Sequence[Column]) -> Column | None:
    """The first that has one of its kernels, or else one of its contracts, or else the first."""
    kernels = {result.kernel_id for result in record.results}
    contracts = {result.contract_id for result in record.results}

    def shared(column: Column) -> tuple[bool, bool]:
        results = column.record.results
        has_a_kernel = any(result.kernel_id in kernels for result in results)
        return has_a_kernel, any(result.contract_id in contracts for result in results)

    return max(earlier, key=shared, default=None)


def _contract_rows(columns: Sequence[Column]) -> list[ContractRow]:
    lines: dict[str, ContractRow] = {}

    def entry_of(number: int, result: Result) -> Entry:
        line = lines.setdefault(result.contract_id, ContractRow(result, [{} for _ in columns]))
        return line.cells[number].setdefault(result.kernel, Entry(result.kernel))

    for number, column in enumerate(columns):
        for row in html.rows_of(column.record.results):
            entry_of(number, row.results[0]).rows.append(row)
        changes = column.diff.changes if column.diff else []
        for change in sorted(changes, key=lambda change: KINDS.index(change.kind)):
            if change.is_difference:
                differences = entry_of(number, change.result).differences
                differences.setdefault(change.kind, []).append(change)
    return sorted(lines.values(), key=lambda line: (not line.differs, not line.failed))


def _facts(records: Sequence[Record]) -> dict[str, list[str]]:
    each = [summary.facts(record.environment) for record in records]
    return {name: [facts.get(name, "") for facts in each] for facts in each for name in facts}


def headline(columns: Sequence[Column]) -> str:
    conforming = sum(column.record.passed for column in columns)
    return f"{conforming} of {len(columns)} records conform{'s' if conforming == 1 else ''}"


def render_columns_text(columns: Sequence[Column], folder: Path) -> str:
    lines = []
    for column in columns:
        record = column.record
        lines.append(f"{column.label}: {summary.verdict_sentence(record.results, record.complete)}")
        lines += [f"  {column.comparison()}"] if column.diff else []
    lines += [f"Report: {folder / 'index.html'}", "", f"{headline(columns)}."]
    return text.printable("\n".join(lines))


def render_columns_html(columns: Sequence[Column], folder: Path = Path()) -> str:
    lines = _contract_rows(columns)
    most = html.MOST_ILLUSTRATED // len(columns)
    return html.render_results_page(
        "columns.html",
        folder,
        columns=columns,
        lines=lines,
        kinds=KINDS,
        checks_of=_checks_of,
        headline=headline(columns),
        facts=_facts([column.record for column in columns]),
        families=list(dict.fromkeys(line.first.contract.partition("/")[0] for line in lines)),
        illustrated=[html.illustrated(column.record.results, most) for column in columns],
    )


def _checks_of(changes: Sequence[Change]) -> str:
    return ", ".join(change.result.check for change in changes)


def render_columns_markdown(columns: Sequence[Column]) -> str:
    labels = [markdown.span(column.label) for column in columns]
    verdicts = [
        [
            label,
            summary.verdict_sentence(column.record.results, column.record.complete),
            summary.decided_sentence(column.record.results).partition(" ")[0],
            markdown.span(column.comparison()),
        ]
        for label, column in zip(labels, columns, strict=True)
    ]
    notable = [line for line in _contract_rows(columns) if line.failed or line.differs]
    rows = [
        [markdown.span(line.first.contract_id), *map(_markdown_cell, line.cells)]
        for line in notable[:_MOST_IN_MARKDOWN]
    ]
    while len(table := markdown.table(["Contract", *labels], rows)) > _LONGEST_IN_MARKDOWN:
        rows.pop()
    warnings = [f"{c.label}: {warning}" for c in columns for warning in summary.warnings(c.record)]
    parts = [
        markdown.heading(all(c.record.passed for c in columns), f": {headline(columns)}"),
        markdown.table(["Record", "Verdict", "One allowed code", "Changes"], verdicts),
        markdown.bullets(warnings),
        table if rows else "",
        f"And {len(notable) - len(rows):,} more, in index.html." if notable[len(rows) :] else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_cell(cell: dict[str, Entry]) -> str:
    results = [result for entry in cell.values() for result in entry.results]
    if failed := dict.fromkeys(result.check for result in results if result.failed):
        outcome = f"❌ {markdown.span(', '.join(failed))}"
    else:
        outcome = summary.outcomes(results) if results else "not run"
    differences = (
        f"{kind}: {markdown.span(_checks_of(changes))}"
        for entry in cell.values()
        for kind, changes in entry.differences.items()
    )
    return ". ".join([outcome, *differences])
