"""`bitparity matrix`: libraries' records, and the notes beside them, as one page."""

from collections.abc import Sequence
from pathlib import Path

from bitparity.conformance.core.checks import CHECKS
from bitparity.conformance.core.contract import VALUE_CHECKS
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.libraries import Library, annotated, library_of
from bitparity.reports.model.local_paths import portable_record
from bitparity.reports.model.notes import read_notes
from bitparity.reports.views import files
from bitparity.reports.views.columns import MOST_COLUMNS
from bitparity.reports.views.matrix import render_matrix_html, render_matrix_markdown
from bitparity.reports.views.text import printable
from bitparity.reports.views.writing import write_files

# The others depend on the contract.
_OF_EVERY_KERNEL = [check for check in CHECKS if check not in VALUE_CHECKS]


def publish(given: Sequence[Path], out: Path | None) -> str:
    """Returns what to print: without `out`, the page itself as Markdown."""
    paths = [path for place in given for path in files.records_in(place)]
    if len(paths) > MOST_COLUMNS:
        raise InputError(f"{len(paths)} records are given; the limit is {MOST_COLUMNS} columns.")
    libraries = list(map(_library, paths, files.names_of(paths)))
    if out is None:
        return render_matrix_markdown(libraries)
    if out.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"the page would replace {out}; give another file with --out.")
    write_files({out: render_matrix_html(libraries).encode()})
    lines = [
        f"{library.label}: {counted(count, 'failing kernel has', 'failing kernels have')} no "
        f"finding in {_notes_path(path)}, so the page says “unconfirmed”."
        for library, path in zip(libraries, paths, strict=True)
        if (count := sum(not entry.note for entry in library.with_standing("unconfirmed")))
    ]
    return printable("\n".join([*lines, f"Page: {out}"]))


def _notes_path(record_path: Path) -> Path:
    return record_path.with_name(f"{files.stem_of(record_path)}.notes.toml")


def _library(path: Path, name: str) -> Library:
    record = portable_record(files.read_record(path))
    library, notes = library_of(record, name, _OF_EVERY_KERNEL), _notes_path(path)
    return annotated(library, read_notes(notes, record), str(notes)) if notes.exists() else library
