"""The record of a run. Every view is derived from it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

SCHEMA = 1

Status = Literal[
    "crash", "timeout", "error", "fail", "xpass", "xfail", "unsupported", "skip", "pass"
]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILING: tuple[Status, ...] = ("crash", "timeout", "error", "fail")


class _Model(BaseModel):
    model_config = ConfigDict(populate_by_name=True)


class Line(_Model):
    """One number on the way from input to output. `bits` has a space between its fields."""

    label: str
    value: str
    format: str = ""
    code: str = ""
    bits: str = ""
    note: str = ""


class InputSummary(_Model):
    """An input's shape, and its first elements that are not zero, labelled by index."""

    name: str
    dtype: str
    shape: list[int]
    nonzero: int
    shown: list[Line]


class Cause(_Model):
    """Why a kernel fails. Of the mismatches that were `examined`, it accounts for `explained`."""

    id: str
    kind: Literal["convention", "fault", "unexplained"]
    text: str
    explained: int = 0
    examined: int = 0
    declare: dict[str, Any] = {}
    alternatives: list[str] = []


class Failure(_Model):
    """The smallest failing input that was found, and its first wrong element."""

    case: str
    inputs: list[InputSummary]
    shrunk: bool = False
    output: str | None = None
    index: list[int] = []
    lines: list[Line] = []
    cause: Cause | None = None
    saved_as: str | None = None


class OutputCount(_Model):
    """`open` counts the elements for which more than one code is accepted."""

    name: str
    elements: int = 0
    mismatches: int = 0
    open: int = 0


class Result(_Model):
    id: str
    contract: str
    options: dict[str, Any]
    kernel: str
    target: str
    check: str
    status: Status
    cases: int = 0
    elements: int = 0
    mismatches: int = 0
    outputs: list[OutputCount] = []
    declarations: dict[str, Any] = {}
    reason: str = ""
    notes: list[str] = []
    seconds: float = 0.0
    pin: str | None = None
    failure: Failure | None = None

    @property
    def failed(self) -> bool:
        return self.status in FAILING

    @property
    def decided_share(self) -> float:
        """The share of the compared elements that have exactly one allowed code."""
        return 1 - sum(output.open for output in self.outputs) / max(self.elements, 1)


class Environment(_Model):
    started: str
    target: str
    profile: str
    seed: int
    machine: dict[str, str] = {}
    versions: dict[str, str] = {}
    caveats: list[str] = []


class Record(_Model):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    environment: Environment
    results: list[Result]
    complete: bool = True

    @property
    def passed(self) -> bool:
        return self.complete and conforms(self.results)


def conforms(results: Iterable[Result]) -> bool:
    """Nothing failed, and something was compared."""
    listed = list(results)
    return any(r.elements for r in listed) and not any(r.failed for r in listed)


def count_statuses(results: Iterable[Result]) -> dict[Status, int]:
    """Worst first."""
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES if counts[status]}
