"""A report on disk."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pydantic

from bitparity.reference.errors import InputError
from bitparity.reports.html import render_html
from bitparity.reports.junit import render_junit
from bitparity.reports.markdown import render_markdown
from bitparity.reports.record import SCHEMA, Record


def prepare_folder(folder: Path) -> None:
    """Fail now if the report could not be written later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise InputError(
            f"out is {str(folder)!r}, which cannot be written ({error.strerror}); choose "
            f"another folder."
        ) from None


def write_report(
    record: Record, folder: Path, attachments: Mapping[str, bytes] | None = None
) -> None:
    """The record and its views. `attachments` are further files, by path within the folder."""
    prepare_folder(folder)
    write_atomically(folder / "results.json", record.model_dump_json(by_alias=True).encode())
    for name, contents in (attachments or {}).items():
        write_atomically(folder / name, contents)
    views = {"index.html": render_html, "junit.xml": render_junit, "summary.md": render_markdown}
    for name, render in views.items():
        write_atomically(folder / name, render(record).encode())


def write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(contents)
    partial.replace(path)


def read_record(path: str | Path) -> Record:
    """The record in a `results.json`, or in the report folder that holds one."""
    path = Path(path) / "results.json" if Path(path).is_dir() else Path(path)
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a record: {error}.") from None
    schema = stored.get("schema") if isinstance(stored, dict) else None
    if schema != SCHEMA:
        newer = isinstance(schema, int) and schema > SCHEMA
        fix = "upgrade bitparity" if newer else "give the results.json of a run"
        raise InputError(f"{path} has schema {schema!r}, and this release reads {SCHEMA}; {fix}.")
    try:
        return Record.model_validate(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {place}: {first['msg']}.") from None
