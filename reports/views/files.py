"""A report on disk."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pydantic

from bitparity.reference.base.errors import InputError
from bitparity.reports.model import foreign_files
from bitparity.reports.model.local_paths import portable_record
from bitparity.reports.model.record import SCHEMA, Environment, Record, now
from bitparity.reports.views.columns import Column, render_columns_html, render_columns_markdown
from bitparity.reports.views.html import render_html
from bitparity.reports.views.junit import render_junit, render_suites
from bitparity.reports.views.markdown import render_markdown
from bitparity.reports.views.writing import (
    head_of,
    holding,
    is_ours,
    prepare_folder,
    require_replaceable,
    write_files,
    writing,
)

RECORD = "results.json"
SUPERSEDED = "results.superseded.json"
VIEWS = ("junit.xml", "summary.md", "index.html")
INSPECTION_PAGE = "inspection.html"
MOST_BYTES = 1 << 30
_MAY_BE_A_RECORD = ("", foreign_files.JSON, foreign_files.COMPRESSED)
_SAVED_FAILURE = re.compile(r"failures/[\w.-]+\.npz")


def write_report(
    record: Record, folder: Path | str, attachments: Mapping[str, bytes] | None = None
) -> None:
    """Write a record and its views into `folder`.

    `attachments` are its saved failures, by their paths within the folder.
    """
    folder = Path(folder)
    _write(folder, {**(attachments or {}), **_report(portable_record(record), folder)})
    if record.complete and record.results and is_ours(folder / SUPERSEDED):
        (folder / SUPERSEDED).unlink(missing_ok=True)


def write_views(record: Record, folder: Path) -> None:
    _write(folder, _views(record, folder))


def write_columns(
    columns: Sequence[Column], folder: Path, attachments: Sequence[Mapping[str, bytes]]
) -> None:
    """The views of several records side by side, and each record's own report."""
    for column, saved in zip(columns, attachments, strict=True):
        own, back = folder / column.folder, {"comparison": "../index.html"}
        _write(own, {**saved, **_report(portable_record(column.record), own, back)})
    suites = render_suites({f"{c.folder}: {c.label}": c.record for c in columns})
    page = render_columns_html(columns, folder)
    _write(folder, _named(suites, render_columns_markdown(columns), page))


@contextmanager
def reporting_into(folder: Path) -> Iterator[None]:
    """Holds the folder for one run. It says "Incomplete" until that run writes its report."""
    withdraw_report(folder)
    with holding(folder, RECORD, *VIEWS):
        write_report(_blank_record(folder), folder)
        if os.path.lexists(folder / "failures"):
            prepare_folder(folder / "failures")
        yield


def withdraw_report(folder: Path) -> None:
    """Has what there is of an earlier report say "Incomplete". Its record is kept under another
    name, and its saved failures stay."""
    names = [name for name in (RECORD, *VIEWS) if is_ours(folder / name)]
    if not names:
        return
    with holding(folder), writing(folder):
        if RECORD in names and b'"results":[]' not in head_of(folder / RECORD):
            require_replaceable([folder / SUPERSEDED])
            (folder / RECORD).replace(folder / SUPERSEDED)
        blank = _report(_blank_record(folder), folder)
        # On a full disk this makes room, and no file is better than a stale one.
        for name in names:
            (folder / name).unlink(missing_ok=True)
        for name in names:
            write_files({folder / name: blank[name]})


def _blank_record(folder: Path) -> Record:
    kept = [f"The record of an earlier run is kept as {SUPERSEDED}."]
    caveats = kept if is_ours(folder / SUPERSEDED) else []
    environment = Environment(started=now(), target="none", profile="", seed=0, caveats=caveats)
    return Record(environment=environment, results=[], complete=False)


def _report(record: Record, folder: Path, links: dict[str, str] | None = None) -> dict[str, bytes]:
    stored = record.model_dump_json(by_alias=True).encode()
    return {**_views(record, folder, links), RECORD: stored}


def _views(record: Record, folder: Path, links: dict[str, str] | None = None) -> dict[str, bytes]:
    if is_ours(folder / INSPECTION_PAGE):
        links = {**(links or {}), "model inspection": INSPECTION_PAGE}
    page = render_html(record, folder, links)
    return _named(render_junit(record), render_markdown(record), page)


def _named(*views: str) -> dict[str, bytes]:
    return {name: view.encode() for name, view in zip(VIEWS, views, strict=True)}


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    with holding(folder, *files):
        write_files({folder / name: contents for name, contents in files.items()})


def record_path(path: str | Path) -> Path:
    return Path(path) / RECORD if os.path.isdir(path) else Path(path)


def records_in(place: Path) -> list[Path]:
    """A folder without a record stands for the reports inside it, as CI downloads them, and for
    its compressed records."""
    path = record_path(place)
    if path == place or path.exists():
        return [path]
    inside = [*place.glob(f"*/{RECORD}"), *place.glob("*.json.gz")]
    return foreign_files.without_litter(inside) or [path]


def names_of(paths: Sequence[Path]) -> list[str]:
    """A name for each record: its folder's or its file's, with as many of the folders above as
    tell it from the others."""
    places = [
        path.parent.parts if path.name == RECORD else (*path.parent.parts, stem_of(path))
        for path in (Path(os.path.abspath(path)) for path in paths)
    ]
    names = []
    for number, place in enumerate(places):
        others = [other for other in places if other != place]
        depth = next(n for n in count(1) if all(other[-n:] != place[-n:] for other in others))
        repeats = places[:number].count(place)
        names.append(str(Path(*place[-depth:])) + (f" ({repeats + 1})" if repeats else ""))
    return names


def stem_of(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".json")


def read_record(path: str | Path) -> Record:
    """Read a record from a `results.json`, a gzipped one, or the folder that holds one."""
    path = record_path(path)
    try:
        stored = json.loads(_contents(path))
    except (OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        if (kind := foreign_files.kind_of(path)) not in _MAY_BE_A_RECORD:
            why = f"it is {kind}; give the {RECORD} of a run, or its folder"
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


def _contents(path: Path) -> bytes:
    if path.stat().st_size <= MOST_BYTES:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            contents = bytearray()
            while len(contents) <= MOST_BYTES:
                if not (piece := file.read(1 << 20)):
                    return bytes(contents)
                contents += piece
    raise ValueError("it is larger than the limit of 1 GiB")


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
