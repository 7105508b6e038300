"""What a person found out about a record's failures, which the record itself cannot know."""

import tomllib
from datetime import UTC
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import Record, Result

MOST_BYTES = 1 << 20

Standing = Literal["pass", "confirmed", "unconfirmed", "partial"]
_Words = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Finding(pydantic.BaseModel, extra="forbid"):
    """It is about those `kernels` whose contract's id begins with `contract`."""

    kernels: list[_Words] = pydantic.Field(min_length=1)
    contract: str = ""
    standing: Literal["confirmed", "unconfirmed", "partial"]
    note: _Words

    def is_about(self, result: Result) -> bool:
        return result.kernel in self.kernels and result.contract_id.startswith(self.contract)


class Notes(pydantic.BaseModel, extra="forbid"):
    """`started` ties them to one run, so that no later failure inherits a standing."""

    version: Literal[1]
    started: pydantic.AwareDatetime
    title: str = ""
    packages: list[_Words] = []
    note: str = ""
    finding: list[Finding] = []


def read_notes(path: Path, record: Record) -> Notes:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB for notes.")
        notes = Notes.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one; the misspelling is the better thing to report.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        raise InputError(f"{path}, {place}: {first['msg']}.") from None
    except (OSError, UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as TOML in UTF-8: {error}.") from None
    environment = record.environment
    if notes.started.astimezone(UTC).isoformat() != environment.started:
        raise InputError(
            f"{path} is about the run that started at {notes.started.isoformat()}. Check its "
            f"findings against the record, then write started = {environment.started}."
        )
    if unknown := [name for name in notes.packages if name not in environment.versions]:
        raise InputError(
            f"{path}: the record has no version of {unknown[0]}, only of "
            f"{', '.join(environment.versions)}."
        )
    return notes
