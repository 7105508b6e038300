"""What an operation tells the diagnosis: its suspects, and what its failures look like.

Each function here has a default, and an operation registers its own for its contracts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, Literal, NamedTuple

from bitparity.conformance.core.contract import Contract, Outputs
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.recipes.blocking import Blocking


@dataclass(frozen=True, eq=False)
class Suspect:
    """The kernel would follow `contract`, on inputs changed by `prepare`.

    Suspects of one `aspect` exclude each other. One that can be declared is a convention.
    One that no contract expresses has a `judge` of its own, which amends a call's comparisons.
    """

    id: str
    aspect: str
    text: str
    contract: Contract
    prepare: Callable[[Inputs], Inputs] = lambda inputs: inputs
    declare: Mapping[str, Any] = field(default_factory=dict)
    judge: Callable[["Probe"], list[Any]] | None = None

    @property
    def kind(self) -> Literal["convention", "fault"]:
        return "convention" if self.declare else "fault"


class Probe(NamedTuple):
    """A call, with the judge's `Comparison` of each output."""

    case: Case
    outputs: Outputs
    comparisons: Sequence[Any]


@dataclass(frozen=True)
class Clues:
    """What a kernel gave, under the suspects that have been taken up so far."""

    # A few small calls that failed.
    probes: Sequence[Probe]
    # The comparisons of one call on ordinary values, if the kernel's hard cases are at hand too.
    ordinary: Iterable[Any]
    explains_all: Callable[[Suspect], bool]

    @property
    def failing(self) -> list[tuple[Inputs, Any]]:
        """Each wrong output of the probes, with its call's inputs."""
        return [(p.case.inputs, c) for p in self.probes for c in p.comparisons if c.mismatches]


class ValueClass(NamedTuple):
    """A kind of value on which kernels go wrong: a cause's id and text, and a mask."""

    id: str
    text: str
    members: Array


class Part(NamedTuple):
    """What a contract's torch lines read, and `where` in the outputs their results lie."""

    where: tuple[Any, ...]
    values: Inputs


class OwnAxes(NamedTuple):
    """A noun for each axis of a comparison: those that run down its map, and those across."""

    down: tuple[str, ...]
    across: tuple[str, ...]


@singledispatch
def suspects_for(contract: Contract) -> Iterator[Suspect]:
    """Likeliest first."""
    return iter(())


@singledispatch
def measured_suspects(contract: Contract, clues: Clues) -> Iterator[Suspect]:
    """Suspects whose parameters, such as a gain, are read from the kernel's outputs."""
    return iter(())


@singledispatch
def value_classes(contract: Contract, inputs: Inputs) -> Iterator[ValueClass]:
    """The same classes for every call, as masks over the problem's rows and columns."""
    return iter(())


@singledispatch
def before_cast(contract: Contract, inputs: Inputs) -> Array | None:
    """The values that are rounded to the output `codes`, if they are known exactly."""
    return None


@singledispatch
def blocks_of(contract: Contract, shape: Shape) -> Blocking | None:
    """The blocks of the first input, if each has a scale of its own."""
    return None


@singledispatch
def axes_of(contract: Contract, output: str) -> OwnAxes | None:
    """None if they are just rows and columns."""
    return None


@singledispatch
def own_pattern(contract: Contract, calls: Sequence[Probe]) -> tuple[str, str] | None:
    """A cause's id and text, read from all the calls. It must hold every mismatch in them."""
    return None


@singledispatch
def torch_lines(contract: Contract) -> list[str]:
    """Its arithmetic in torch, from the values of a part to the outputs, under their own names."""
    return []


@singledispatch
def torch_parts(contract: object, inputs: Inputs) -> Iterator[Part]:
    """The parts of a call, on each of which the lines run once."""
    return iter(())
