"""Known failures: a TOML file of faults that are accepted for now, each pinned to what failed."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from bitparity.conformance.core.checks import CHECKS
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.errors import InputError, unknown_name
from bitparity.reports.model.record import Result

MOST_BYTES = 1 << 20
SHIPPED = Path(__file__).parents[1] / "adapters" / "libraries" / "known_failures.toml"

_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_OneOrMore = Annotated[
    list[_Text],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    pydantic.Field(min_length=1),
]


class KnownFailure(pydantic.BaseModel, extra="forbid"):
    """`contract`, `kernel`, `check` and `gpu` may hold `*` and `?`. `pin` may not."""

    contract: _OneOrMore
    kernel: _OneOrMore
    check: _OneOrMore
    pin: _OneOrMore
    reason: _Text
    options: dict[str, object] = {}
    gpu: _OneOrMore | None = None
    versions: dict[str, str] = {}

    @pydantic.field_validator("versions")
    @classmethod
    def _readable_ranges(cls, versions: dict[str, str]) -> dict[str, str]:
        ranges = {
            name: f"=={text}.*" if re.fullmatch(r"[\d.]+", text) else text
            for name, text in versions.items()
        }
        for text in ranges.values():
            try:
                SpecifierSet(text)
            except InvalidSpecifier:
                raise ValueError(
                    f"{text!r} is no version range; write one like '>=0.18,<0.19'"
                ) from None
        return ranges

    def applies_to(self, result: Result, machine: Mapping[str, str]) -> bool:
        gpu = [machine[key] for key in ("gpu", "architecture") if key in machine]
        return (
            _matches(self.contract, [result.contract])
            and _matches(self.kernel, [result.kernel])
            and _matches(self.check, [result.check])
            and (not self.options or _has_options(result, self.options))
            and (self.gpu is None or _matches(self.gpu, gpu))
            and all(_installed_in(name, text) for name, text in self.versions.items())
        )


class _File(pydantic.BaseModel, extra="forbid"):
    version: Literal[1]
    known: list[KnownFailure] = []


def _matches(patterns: Sequence[str], names: Sequence[str]) -> bool:
    return any(
        name == pattern or fnmatchcase(name, pattern) for pattern in patterns for name in names
    )


def _has_options(result: Result, wanted: Mapping[str, object]) -> bool:
    options = dict(result.options)
    # A user's contract has no options, and only the workers may know it.
    with suppress(InputError):
        options = {**get_contract(result.contract).options.values(), **options}
    # TOML has no tuples.
    listed = {name: list(v) if isinstance(v, tuple) else v for name, v in options.items()}
    return all(listed.get(name) == value for name, value in wanted.items())


def _installed_in(package: str, versions: str) -> bool:
    try:
        return SpecifierSet(versions).contains(metadata.version(package), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def load_known_failures(path: str | Path) -> list[KnownFailure]:
    try:
        with open(path, "rb") as file:
            stored = file.read(MOST_BYTES + 1)
        if len(stored) > MOST_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB for known failures.")
        encoding = "utf-16" if stored[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        table = tomllib.loads(stored.decode(encoding))
    except OSError as error:
        raise InputError(f"known failures: cannot read {path}: {error.strerror}.") from None
    except (UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    if table.get("version") != 1:
        fix = (
            "start it with `version = 1`"
            if "version" not in table
            else "this release reads version 1"
        )
        raise InputError(f"{path} has version {table.get('version')!r}; {fix}.")
    try:
        entries = _File.model_validate(table).known
    except pydantic.ValidationError as error:
        raise _explained(path, error) from None
    _check_names(path, entries)
    return entries


def _explained(path: str | Path, error: pydantic.ValidationError) -> InputError:
    # A misspelt key is also a missing one; the misspelling is the better thing to report.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = first["loc"]
    where = f"{path}, entry {int(place[1]) + 1}" if len(place) > 1 else str(path)
    key = place[2] if len(place) > 2 else place[0]
    if first["type"] == "extra_forbidden":
        return InputError(
            f"{where}: "
            f"{unknown_name('key', key, (KnownFailure if len(place) > 1 else _File).model_fields)}"
        )
    hint = " A failed result shows its pin." if key == "pin" else ""
    return InputError(f"{where}: {key}: {first['msg']}.{hint}")


def _check_names(path: str | Path, entries: Sequence[KnownFailure]) -> None:
    for number, entry in enumerate(entries, 1):
        for pattern in entry.check:
            if not _matches([pattern], list(CHECKS)):
                raise InputError(
                    f"{path}, entry {number}: {unknown_name('check', pattern, CHECKS)}"
                )


def apply_known_failures(
    result: Result, entries: Sequence[KnownFailure], machine: Mapping[str, str]
) -> None:
    """A failure becomes `xfail` only if every part of its pin is known; a pass becomes `xpass`."""
    applying = [entry for entry in entries if entry.applies_to(result, machine)]
    if result.status == "pass":
        # An entry for `*` says that some checks fail, not that this one does.
        if named := [entry for entry in applying if result.check in entry.check]:
            result.status = "xpass"
            result.reason = f"It now passes; remove the known failure: {named[0].reason}"
    elif result.failed and applying:
        parts = str(result.pin).split("+")
        pins = [{part for pin in entry.pin for part in pin.split("+")} for entry in applying]
        covering = [_covering(part, parts) for part in parts]
        if all(names & set().union(*pins) for names in covering):
            used = set().union(*covering)
            reasons = dict.fromkeys(
                e.reason for e, pinned in zip(applying, pins, strict=True) if pinned & used
            )
            result.status = "xfail"
            result.reason = " ".join(["Known failure:", *reasons, result.reason]).strip()
        else:
            pinned = ", ".join(sorted(set().union(*pins)))
            result.notes.append(f"This is not the known failure, which is pinned to {pinned}.")


def _covering(part: str, parts: Sequence[str]) -> set[str]:
    """The pins that cover a part: itself, and its bare cause unless another part shares that."""
    cause = part.partition("#")[0]
    is_alone = sum(other.partition("#")[0] == cause for other in parts) == 1
    return {part, cause} if is_alone else {part}
