"""Libraries by contract, as one page to publish: in HTML, or in Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitparity.reports.model.coverage import not_run
from bitparity.reports.model.libraries import Entry, Library
from bitparity.reports.model.notes import Standing
from bitparity.reports.model.record import Result, decided_share
from bitparity.reports.views import html, summary, text
from bitparity.reports.views.markdown import prose, span, table


@dataclass(frozen=True)
class Wording:
    """`row` heads the count of the kernels that have this standing."""

    name: str
    mark: str
    row: str
    meaning: str


STANDINGS: dict[Standing, Wording] = {
    "pass": Wording(
        name="Pass",
        mark="✓",
        row="that pass",
        meaning="A kernel passes if no check that ran finds anything wrong. It may refuse some "
        "inputs, such as empty ones.",
    ),
    "confirmed": Wording(
        name="Confirmed defect",
        mark="✗",
        row="with a confirmed defect",
        meaning="A check fails, and the fault was reproduced without bitparity.",
    ),
    "unconfirmed": Wording(
        name="Unconfirmed failure",
        mark="?",
        row="with an unconfirmed failure",
        meaning="A check fails, but that has not been reproduced without bitparity. The fault may "
        "lie in the check, or in how it calls the kernel.",
    ),
    "partial": Wording(
        name="Partial",
        mark="…",
        row="with a partial result",
        meaning="No failure is recorded, but some checks have no result.",
    ),
}
INTRODUCTION = (
    "A kernel here is one function under one contract and one set of options, so one defect can "
    "show in several. Each is held to the arithmetic that its contract states, on extreme values "
    "as well as ordinary ones. Only the kernels below were checked, so the counts do not rank the "
    "libraries."
)


def _ran_on(library: Library) -> str:
    environment = library.record.environment
    on_cpu = sum(entry.first.target in ("cpu", "host") for entry in library.entries)
    if "gpu" not in environment.machine:
        return environment.target
    return environment.machine["gpu"] + (f"; {on_cpu:,} on the CPU" if on_cpu else "")


def _overview(libraries: Sequence[Library]) -> dict[str, list[str]]:
    """By the name of a row: a cell for each library."""
    rows = {
        "Versions": [each.versions for each in libraries],
        "Ran on": [_ran_on(each) for each in libraries],
        "Profile": [each.record.environment.profile for each in libraries],
        "Date": [each.record.environment.started.partition("T")[0] for each in libraries],
        "Kernels": [f"{len(each.entries):,}" for each in libraries],
    }
    for standing, wording in STANDINGS.items():
        rows[f"… {wording.row}"] = [f"{len(each.with_standing(standing)):,}" for each in libraries]
    return rows


def _findings(library: Library, standing: Standing) -> list[tuple[list[Entry], str]]:
    """The kernels of one standing, grouped by what there is to say of them."""
    groups: dict[str, list[Entry]] = {}
    for entry in library.with_standing(standing):
        groups.setdefault(entry.note or _what_happened(entry), []).append(entry)
    return [(entries, said) for said, entries in groups.items()]


def _what_happened(entry: Entry) -> str:
    if entry.failures:
        return " ".join(text.why_sentence(result) for result in _distinct(entry))
    return f"No result for {', '.join(entry.untested)}."


def _distinct(entry: Entry) -> list[Result]:
    """One failure for each cause."""
    by_cause: dict[str, Result] = {}
    for result in entry.failures:
        cause = result.failure and result.failure.cause
        by_cause.setdefault(cause.id if cause else result.status, result)
    return list(by_cause.values())


def _functions(entries: Sequence[Entry]) -> dict[str, Entry]:
    """The first entry of each function, by its name."""
    firsts: dict[str, Entry] = {}
    for entry in entries:
        firsts.setdefault(entry.first.kernel, entry)
    return firsts


def _limits(library: Library) -> str:
    """What a reader must know of the record as a whole."""
    record = library.record
    absent = [f"{line}." for line in not_run(record)]
    return " ".join(filter(None, [*summary.warnings(record), *absent, library.note]))


def _rows(libraries: Sequence[Library]) -> dict[str, list[list[Entry]]]:
    """By operation: each library's kernels."""
    operations = sorted({entry.operation for each in libraries for entry in each.entries})
    return {
        operation: [[e for e in each.entries if e.operation == operation] for each in libraries]
        for operation in operations
    }


def _variant(entry: Entry, cell: Sequence[Entry]) -> str:
    """What tells it from the others of its function in a cell: its recipe, or some options."""

    def parts(each: Entry) -> list[str]:
        return each.first.contract_id.removeprefix(each.operation).lstrip(".").split("+")

    others = [parts(each) for each in cell if each.first.kernel == entry.first.kernel]
    return ", ".join(part for part in parts(entry) if part and not all(part in o for o in others))


def _share(entry: Entry) -> str:
    compared = any(result.elements for result in entry.results)
    return text.share_text(decided_share(entry.results)) if compared else ""


def render_matrix_html(libraries: Sequence[Library]) -> str:
    rows = _rows(libraries)
    return html.render_results_page(
        "matrix.html",
        libraries=libraries,
        rows=rows,
        families=list(dict.fromkeys(operation.partition("/")[0] for operation in rows)),
        standings=STANDINGS,
        introduction=INTRODUCTION,
        overview=_overview(libraries),
        findings=_findings,
        functions=_functions,
        distinct=_distinct,
        limits=_limits,
        variant=_variant,
    )


def render_matrix_markdown(libraries: Sequence[Library]) -> str:
    labels = [prose(library.label) for library in libraries]
    overview = [[name, *map(prose, cells)] for name, cells in _overview(libraries).items()]
    parts = [INTRODUCTION, STANDINGS["pass"].meaning, table(["Library", *labels], overview)]
    for standing, wording in STANDINGS.items():
        found = [
            [label, ", ".join(map(span, _functions(entries))), prose(said)]
            for label, library in zip(labels, libraries, strict=True)
            for entries, said in _findings(library, standing)
        ]
        if found and standing != "pass":
            headings = ["Library", "Function", "What was seen"]
            parts += [f"## {wording.name}", wording.meaning, table(headings, found)]
    counts = [[span(name), *map(_counts, cells)] for name, cells in _rows(libraries).items()]
    parts += ["## By contract", table(["Contract", *labels], counts)]
    headings = ["Function", "Contract", "Standing", "Fails", "Not tested", "One allowed code"]
    for label, library in zip(labels, libraries, strict=True):
        kernels = table(headings, map(_markdown_row, library.entries))
        parts += [f"## {label}", prose(_limits(library)), kernels]
    return "\n\n".join(filter(None, parts))


def _counts(entries: Sequence[Entry]) -> str:
    standings = [entry.standing for entry in entries]
    return ", ".join(f"{standings.count(each)} {each}" for each in STANDINGS if each in standings)


def _markdown_row(entry: Entry) -> list[str]:
    return [
        span(entry.first.kernel),
        span(entry.first.contract_id),
        STANDINGS[entry.standing].name.lower(),
        prose(", ".join(result.check for result in entry.failures)),
        prose(", ".join(entry.untested)),
        _share(entry),
    ]
