"""A report on disk."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import pydantic

from bitparity.reference.errors import InputError, SetupError
from bitparity.reports.columns import Column, render_columns_html, render_columns_markdown
from bitparity.reports.html import render_html
from bitparity.reports.junit import render_junit, render_suites
from bitparity.reports.markdown import render_markdown
from bitparity.reports.record import SCHEMA, Record

RECORD = "results.json"
INSPECTION_PAGE = "inspection.html"
MOST_BYTES = 1 << 30
_VIEWS = ("index.html", "junit.xml", "summary.md")
_SAVED_FAILURE = re.compile(r"failures/[\w.-]+\.npz")


def prepare_folder(folder: Path) -> None:
    """Fail now if the report could not be written later."""
    failures = folder / "failures"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for place in (folder, *([failures] if os.path.lexists(failures) else [])):
            with tempfile.TemporaryFile(dir=place, buffering=0) as probe:
                probe.write(b"full disks take empty files")
        obstacles = [
            f"{name} is a folder" for name in (RECORD, *_VIEWS) if (folder / name).is_dir()
        ]
    except OSError as error:
        obstacles = [str(error.strerror)]
    if obstacles:
        raise InputError(
            f"out is {str(folder)!r}, which cannot be written ({obstacles[0]}); choose another "
            f"folder."
        )


def write_report(
    record: Record, folder: Path | str, attachments: Mapping[str, bytes] | None = None
) -> None:
    """The record and its views. `attachments` are further files, by path within the folder."""
    folder = Path(folder)
    prepare_folder(folder)
    write_atomically(folder / RECORD, record.model_dump_json(by_alias=True).encode())
    for name, contents in (attachments or {}).items():
        write_atomically(folder / name, contents)
    write_views(record, folder)


def write_views(record: Record, folder: Path) -> None:
    page = render_html(record, has_inspection=(folder / INSPECTION_PAGE).is_file())
    _write_views(folder, page, render_junit(record), render_markdown(record))


def write_columns(columns: Sequence[Column], folder: Path) -> None:
    """The views of several records side by side."""
    suites = render_suites({f"{c.folder}: {c.label}": c.record for c in columns})
    _write_views(folder, render_columns_html(columns), suites, render_columns_markdown(columns))


def _write_views(folder: Path, *views: str) -> None:
    for name, view in zip(_VIEWS, views, strict=True):
        write_atomically(folder / name, view.encode())


def write_atomically(path: Path, contents: bytes) -> None:
    """A reader finds the old file or the new one, whatever happens meanwhile."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns what the system says against it into one message."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"{path} cannot be written ({error.strerror}).") from None


def record_path(path: str | Path) -> Path:
    return Path(path) / RECORD if os.path.isdir(path) else Path(path)


def read_record(path: str | Path) -> Record:
    """The record in a `results.json`, or in the report folder that holds one."""
    path = record_path(path)
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError("it is larger than the limit of 1 GiB")
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path} cannot be read as a record: {why}.") from None
    schema = stored.get("schema") if isinstance(stored, dict) else None
    if schema != SCHEMA:
        newer = isinstance(schema, int) and schema > SCHEMA
        fix = "upgrade bitparity" if newer else "give the results.json of a run"
        raise InputError(f"{path} has schema {schema!r}, and this release reads {SCHEMA}; {fix}.")
    try:
        return Record.model_validate(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top level"
        raise InputError(f"{path} is damaged at {place}: {first['msg']}.") from None


def saved_failures_of(record: Record) -> list[str]:
    return [r.failure.saved_as for r in record.results if r.failure and r.failure.saved_as]


def read_attachments(names: Iterable[str], folder: Path) -> dict[str, bytes]:
    """Those of a record's saved failures that are there. A record may come from anybody, so
    nothing outside its own failures folder is read."""
    return {
        name: (folder / name).read_bytes()
        for name in names
        if _SAVED_FAILURE.fullmatch(name)
        and os.access(folder / name, os.R_OK)
        and (folder / name).is_file()
        and (folder / name).resolve() == folder.resolve() / name
    }
