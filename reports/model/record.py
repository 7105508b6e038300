"""The record of a run. Every view is derived from it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PlainSerializer, model_validator

from bitparity.reports.model.figures import Figures

# Optional fields may be added within a schema. Any other change takes a new number.
SCHEMA = 1
MOST_SHARDS = 1024

Status = Literal[
    "crash", "timeout", "error", "fail", "xpass", "xfail", "unsupported", "skip", "pass"
]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILING: tuple[Status, ...] = ("crash", "timeout", "error", "fail")

# A user's text. From a file name or a command line it may hold bytes that UTF-8 cannot.
Text = Annotated[
    str, PlainSerializer(lambda text: text.encode(errors="backslashreplace").decode(), str)
]


class Line(BaseModel):
    """One number on the way from input to output. `bits` has a space between its fields."""

    label: str
    value: str
    format: str = ""
    code: str = ""
    bits: str = ""
    note: str = ""


class InputSummary(BaseModel):
    """An argument as the kernel got it, and its first elements that are not zero, by index.

    If it was `packed_from` other arrays, the elements and their indices are of those.
    """

    name: str
    dtype: str
    shape: list[int]
    packed_from: str = ""
    nonzero: int
    shown: list[Line]


class Cause(BaseModel):
    """Why a kernel fails. Of the mismatches that were `examined`, it accounts for `explained`.

    `remaining` is what the check still finds once the kernel does `declare` that. `details` are
    sentences on mismatches that are unexplained, or only described.
    """

    id: str
    kind: Literal["convention", "fault", "unexplained"]
    text: Text
    explained: int = 0
    examined: int = 0
    declare: dict[str, Any] = {}
    alternatives: list[str] = []
    remaining: Text = ""
    details: list[Text] = []


class Failure(BaseModel):
    """The smallest failing input that was found, and its first wrong element."""

    case: Text
    inputs: list[InputSummary]
    shrunk: bool = False
    output: str | None = None
    index: list[int] = []
    lines: list[Line] = []
    cause: Cause | None = None
    saved_as: str | None = None
    figures: Figures = Figures()


class OutputCount(BaseModel):
    """`open` counts the elements for which more than one code is accepted.

    `digest` is a checksum of the codes that the kernel gave, for comparing runs.
    """

    name: str
    elements: int = 0
    mismatches: int = 0
    open: int = 0
    digest: str = ""


class Result(BaseModel):
    """One check of one kernel.

    Two results with one `inputs_digest` were given the same inputs. `worker` names the machine or
    the GPU in a run that had several. `shapes` are those in which ordinary values were judged, and
    `largest` has the most of each size in any call. `left_out` is what the check did not try.
    """

    id: str
    contract: str
    options: dict[str, Any]
    kernel: Text
    target: Text
    check: str
    status: Status
    cases: int = 0
    elements: int = 0
    mismatches: int = 0
    outputs: list[OutputCount] = []
    declarations: dict[str, Any] = {}
    reason: Text = ""
    notes: list[Text] = []
    seconds: float = 0.0
    pin: str | None = None
    failure: Failure | None = None
    inputs_digest: str = ""
    worker: Text = ""
    shapes: list[list[int]] = []
    largest: dict[str, int] = {}
    left_out: list[Text] = []

    @property
    def kernel_id(self) -> str:
        """The id without its check."""
        return self.id.rpartition(":")[0] or self.id

    @property
    def contract_id(self) -> str:
        """The contract with its options."""
        return self.id.partition(":")[0]

    @property
    def failed(self) -> bool:
        """Whether this result makes the run fail. A known failure does not."""
        return self.status in FAILING

    @property
    def decided_share(self) -> float:
        return decided_share([self])


def now() -> str:
    """As `Environment.started` holds it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Environment(BaseModel):
    """`sanitizer` is the tool of `--sanitize`, if the checks ran under one."""

    started: str
    target: Text
    profile: str
    seed: int
    machine: dict[str, str] = {}
    versions: dict[str, str] = {}
    caveats: list[str] = []
    commit: str = ""
    sanitizer: str = ""


class Scope(BaseModel):
    """The checks that a run chose, in all of its shards. `digest` stands for their ids.

    `chosen_from` has the size of each set of checks that it chose from, by a digest of that set.
    """

    selected: NonNegativeInt
    deselected: NonNegativeInt = 0
    pattern: Text = ""
    digest: str
    chosen_from: dict[str, NonNegativeInt] = {}


def digest_of(ids: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(ids).encode()).hexdigest()[:12]


class Shards(BaseModel):
    """The record holds only these of `count` shards. `places` orders its results among all."""

    count: int = Field(ge=1, le=MOST_SHARDS)
    held: list[int]
    unfinished: list[int] = []
    places: list[int]

    @property
    def missing(self) -> list[int]:
        return [number for number in range(1, self.count + 1) if number not in self.held]


class Record(BaseModel):
    """Everything that one run found, as stored in `results.json`.

    `complete` is false if the run stopped early, or was merged without one of its shards.
    """

    model_config = ConfigDict(populate_by_name=True)

    schema_version: int = Field(default=SCHEMA, alias="schema")
    environment: Environment
    results: list[Result]
    complete: bool = True
    scope: Scope | None = None
    shards: Shards | None = None

    @model_validator(mode="after")
    def _has_a_place_for_each_result(self) -> Self:
        if self.shards and len(self.shards.places) != len(self.results):
            raise ValueError("shards.places and results differ in length")
        return self

    @property
    def passed(self) -> bool:
        """Whether the run is complete, nothing failed, and something was compared."""
        return self.complete and conforms(self.results)


def conforms(results: Iterable[Result]) -> bool:
    """Nothing failed, and something was compared."""
    listed = list(results)
    return any(r.elements for r in listed) and not any(r.failed for r in listed)


def decided_share(results: Iterable[Result]) -> float:
    """The share of the compared elements that have exactly one allowed code."""
    listed = list(results)
    left_open = sum(output.open for result in listed for output in result.outputs)
    return 1 - left_open / max(sum(result.elements for result in listed), 1)


def count_statuses(results: Iterable[Result]) -> dict[Status, int]:
    """Worst first."""
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES if counts[status]}


def schema_text() -> str:
    """The JSON Schema of `results.json`."""
    schema = Record.model_json_schema(by_alias=True)
    schema["title"] = "bitparity results.json"
    schema["properties"]["schema"] = {"const": SCHEMA}
    schema["required"].insert(0, "schema")
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=1) + "\n"
