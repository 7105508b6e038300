"""Several records side by side: GPUs, libraries or commits as columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitparity.reports.model.record import Record, Result
from bitparity.reports.views import html, markdown, summary
from bitparity.reports.views.diff import changed_outputs
from bitparity.reports.views.html import Row

MOST_COLUMNS = 16
_MOST_IN_MARKDOWN = 30
_LONGEST_IN_MARKDOWN = 50_000


@dataclass(frozen=True)
class Column:
    """`folder` is where the record's own report lies, beside the page."""

    label: str
    record: Record
    folder: Path

    def anchor(self, result: Result) -> str:
        return f"{self.folder}/{result.id}"


@dataclass(frozen=True)
class ContractRow:
    """One contract. Each column has a row for each of its kernels."""

    cells: list[list[Row]]

    @property
    def first(self) -> Result:
        return next(row.results[0] for cell in self.cells for row in cell)

    @property
    def failed(self) -> bool:
        return any(row.worst.failed for cell in self.cells for row in cell)

    @property
    def differs(self) -> bool:
        outcomes = {
            frozenset((r.check, r.status) for row in cell for r in row.results)
            for cell in self.cells
        }
        return len(outcomes) > 1 or any(self.other_bits(row) for cell in self.cells for row in cell)

    def other_bits(self, row: Row) -> list[str]:
        """The outputs that are accepted both here and in the first column, but are not equal."""
        firsts = next(cell for cell in self.cells if cell)
        kernel = row.results[0].kernel
        twin = next((each for each in firsts if each.results[0].kernel == kernel), firsts[0])
        changed = (
            changed_outputs(twin.cells[check], result)
            for check, result in row.cells.items()
            if check in twin.cells
        )
        return list(dict.fromkeys(name for names in changed for name in names))


def columns_of(records: Sequence[Record], labels: Sequence[str] = ()) -> list[Column]:
    named = labels or _labels(records)
    return [
        Column(label, record, Path(str(number)))
        for number, (label, record) in enumerate(zip(named, records, strict=True), 1)
    ]


def _labels(records: Sequence[Record]) -> list[str]:
    """The first fact that tells all the records apart."""
    # Any two runs differ in their start, which says the least.
    facts = _facts(records)
    names = ["commit", *(name for name in facts if name != "started"), "started"]
    candidates = [
        [r.environment.machine.get("gpu", r.environment.target) for r in records],
        [", ".join([*dict.fromkeys(each.kernel for each in r.results)][:2]) for r in records],
        *([f"{name} {value or 'none'}" for value in facts.get(name, ())] for name in names),
    ]
    for labels in candidates:
        if len(set(labels)) == len(records):
            return labels
    return [f"record {number}" for number in range(1, len(records) + 1)]


def _contract_rows(columns: Sequence[Column]) -> list[ContractRow]:
    by_contract: dict[str, ContractRow] = {}
    for number, column in enumerate(columns):
        for row in html.rows_of(column.record.results):
            line = by_contract.setdefault(
                row.results[0].contract_id, ContractRow([[] for _ in columns])
            )
            line.cells[number].append(row)
    return sorted(by_contract.values(), key=lambda line: (not line.failed, not line.differs))


def _facts(records: Sequence[Record]) -> dict[str, list[str]]:
    each = [summary.facts(record.environment) for record in records]
    return {name: [facts.get(name, "") for facts in each] for facts in each for name in facts}


def headline(columns: Sequence[Column]) -> str:
    return f"{sum(column.record.passed for column in columns)} of {len(columns)} records conform"


def render_columns_html(columns: Sequence[Column]) -> str:
    lines = _contract_rows(columns)
    most = html.MOST_ILLUSTRATED // len(columns)
    return html.render_results_page(
        "columns.html",
        columns=columns,
        lines=lines,
        headline=headline(columns),
        facts=_facts([column.record for column in columns]),
        families=list(dict.fromkeys(line.first.contract.partition("/")[0] for line in lines)),
        illustrated=[html.illustrated(column.record.results, most) for column in columns],
    )


def render_columns_markdown(columns: Sequence[Column]) -> str:
    labels = [markdown.span(column.label) for column in columns]
    verdicts = [
        [
            label,
            summary.verdict_sentence(column.record.results, column.record.complete),
            summary.decided_sentence(column.record.results).partition(" ")[0],
        ]
        for label, column in zip(labels, columns, strict=True)
    ]
    notable = [line for line in _contract_rows(columns) if line.failed or line.differs]
    rows = [
        [markdown.span(line.first.contract_id), *(_cell(line, cell) for cell in line.cells)]
        for line in notable[:_MOST_IN_MARKDOWN]
    ]
    while len(table := markdown.table(["Contract", *labels], rows)) > _LONGEST_IN_MARKDOWN:
        rows.pop()
    warnings = [f"{c.label}: {warning}" for c in columns for warning in summary.warnings(c.record)]
    parts = [
        markdown.heading(all(c.record.passed for c in columns), f": {headline(columns)}"),
        markdown.table(["Record", "Verdict", "One allowed code"], verdicts),
        markdown.bullets(warnings),
        table if rows else "",
        f"And {len(notable) - len(rows):,} more, in index.html." if notable[len(rows) :] else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _cell(line: ContractRow, cell: Sequence[Row]) -> str:
    results = [result for row in cell for result in row.results]
    if failed := dict.fromkeys(result.check for result in results if result.failed):
        return f"❌ {markdown.span(', '.join(failed))}"
    bits = "; other bits" if any(line.other_bits(row) for row in cell) else ""
    return summary.tally(results).partition(";")[0] + bits if results else "not run"
