"""`bitparity report`: rendering records again, merging them, or setting them side by side."""

import sys
from collections.abc import Sequence
from pathlib import Path

from bitparity.conformance.core.settings import REPORT
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.merging import are_parts_of_one_run, latest_results, merge_records
from bitparity.reports.model.record import Record
from bitparity.reports.views import files
from bitparity.reports.views.columns import MOST_COLUMNS, columns_of, render_columns_text
from bitparity.reports.views.terminal import render_terminal
from bitparity.reports.views.text import printable
from bitparity.reports.views.writing import holding

Sources = Sequence[tuple[Path, Record]]


def report(
    given: Sequence[Path], out: Path | None, merge: bool | None, labels: Sequence[str], update: bool
) -> int:
    paths = [path for place in given for path in files.records_in(place)]
    try:
        sources = [(path, files.read_record(path)) for path in paths]
        if update:
            sources.sort(key=lambda source: source[1].environment.started)
        records = [record for _, record in sources]
        if update and (merge is not None or len(records) < 2):
            raise InputError("--update takes two or more records, and no --merge or --columns.")
        if merge is None:
            merge = update or (not labels and (len(records) == 1 or are_parts_of_one_run(records)))
        if labels and (merge or len(labels) != len(records)):
            raise InputError(
                f"--label names a column; give one for each record, here {len(records)}."
            )
        merged = (latest_results if update else merge_records)(records) if merge else None
    except InputError:
        # A merge that fails must not leave the verdict of an earlier one.
        if out and out.resolve() not in (path.parent.resolve() for path in paths):
            files.withdraw_report(out)
        raise
    has_own_folder = merge and len(paths) == 1 and paths[0].suffix != ".gz"
    out = out or (paths[0].parent if has_own_folder else REPORT)
    passed = _as_one(merged, sources, out) if merged else _as_columns(sources, labels, out)
    return 0 if passed else 1


def _as_one(merged: Record, sources: Sources, out: Path) -> bool:
    if len(sources) == 1 and sources[0][0].parent.resolve() == out.resolve():
        own = out / files.RECORD
        if own.exists() and not own.samefile(sources[0][0]):
            raise InputError(f"the report in {out} is that of {own}; give another with --out.")
        files.write_views(merged, out)
    else:
        _spare(sources, out)
        with files.reporting_into(out):
            found = _attachments(sources)
            own_failures = found.keys() & files.saved_failures_of(merged)
            files.write_report(merged, out, {name: found[name] for name in own_failures})
    print(render_terminal(merged, out))
    return merged.passed


def _as_columns(sources: Sources, labels: Sequence[str], out: Path) -> bool:
    if len(sources) > MOST_COLUMNS:
        raise InputError(f"{len(sources)} records are given; the limit is {MOST_COLUMNS} columns.")
    if (out / files.RECORD).exists():
        raise InputError(f"out is {str(out)!r}, which holds a run's report; choose another folder.")
    # Merging a shard with nothing marks the others as missing.
    records = [merge_records([record]) for _, record in sources]
    columns = columns_of(records, labels or files.names_of([path for path, _ in sources]))
    for column, source in zip(columns, sources, strict=True):
        _spare([other for other in sources if other is not source], out / column.folder)
    with holding(out, *files.VIEWS):
        files.withdraw_report(out)
        files.write_columns(columns, out, [_attachments([source]) for source in sources])
    print(render_columns_text(columns, out))
    return all(column.record.passed for column in columns)


def _spare(sources: Sources, folder: Path) -> None:
    for path, _ in sources:
        if path.resolve() in (folder.resolve() / name for name in (files.RECORD, files.SUPERSEDED)):
            raise InputError(f"the report would replace {path}; give another folder with --out.")


def _attachments(sources: Sources) -> dict[str, bytes]:
    attachments: dict[str, bytes] = {}
    for path, record in sources:
        names = files.saved_failures_of(record)
        attachments |= (found := files.read_attachments(names, path.parent))
        if lost := len(set(names)) - len(found):
            warning = f"bitparity: {path} lacks {counted(lost, 'saved failure')} beside it."
            print(printable(warning), file=sys.stderr)
    return attachments
