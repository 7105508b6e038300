"""What the record keeps to draw a failure. Each has a bounded size, whatever the tensor's."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StringConstraints

Position = tuple[NonNegativeInt, NonNegativeInt]
Extent = tuple[PositiveInt, PositiveInt]


class Tick(BaseModel):
    """A code on a number line. `at` counts codes, and jumps where some are left out."""

    at: int
    value: str
    code: str
    accepted: bool = False
    actual: bool = False


class NumberLine(BaseModel):
    """`exact` is the value before rounding, and `exact_at` its place among the ticks."""

    ticks: list[Tick] = Field(min_length=2)
    exact: str = ""
    exact_at: float | None = Field(default=None, allow_inf_nan=False)


class Grid(BaseModel):
    """Part of a matrix, from `origin` on, in cells of `cell` rows and columns.

    A character of `rows` says how much of its cell is wrong: 0 none, 1 under a quarter, 2 more,
    3 all.
    """

    origin: Position
    cell: Extent
    rows: list[Annotated[str, StringConstraints(pattern="^[0-3]+$")]] = Field(min_length=1)


class Edge(BaseModel):
    kind: Literal["block", "tile"]
    every: Extent


class MapAxis(BaseModel):
    """`wrong` has the first and last index of each run that holds mismatches, if they are few."""

    name: str
    size: NonNegativeInt
    wrong: list[Position] = []


class MismatchMap(BaseModel):
    """One call's output as a matrix. Whatever `padded` has beyond `shape` is padding.

    The output's axes run `down` or `across` it, the outermost first. `sizes` are the call's.
    """

    output: str
    case: str
    shape: Position
    padded: Extent
    mismatches: NonNegativeInt
    down: list[MapAxis] = []
    across: list[MapAxis] = []
    sizes: dict[str, int] = {}
    edges: list[Edge] = []
    whole: Grid
    close_up: Grid | None = None


class Bar(BaseModel):
    label: str
    count: NonNegativeInt


class Distances(BaseModel):
    """How many codes the wrong elements of `output` lie from the expected ones."""

    output: str
    of_magnitude: bool
    sampled: bool = False
    bars: list[Bar] = Field(min_length=1)


class Moves(BaseModel):
    """For the elements from `origin` on: the byte, or `byte:bit`, that each belongs in and is in.

    An empty text in `actual` stands for an element that was not found.
    """

    output: str
    shape: list[int]
    origin: Position
    expected: list[list[str]] = Field(min_length=1)
    actual: list[list[str]] = Field(min_length=1)


class Figures(BaseModel):
    number_line: NumberLine | None = None
    map: MismatchMap | None = None
    distances: Distances | None = None
    moves: Moves | None = None
