"""What an operation tells the diagnosis: its suspects, and what its failures look like.

Each function here has a default, and an operation registers its own for its contracts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, Literal, NamedTuple

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.recipes.blocking import Blocking


@dataclass(frozen=True, eq=False)
class Suspect:
    """The kernel would follow `contract`, on inputs changed by `prepare`.

    Suspects of one `aspect` exclude each other. One that can be declared is a convention.
    """

    id: str
    aspect: str
    text: str
    contract: Contract
    prepare: Callable[[Inputs], Inputs] = lambda inputs: inputs
    declare: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> Literal["convention", "fault"]:
        return "convention" if self.declare else "fault"


@dataclass(frozen=True)
class Clues:
    """A kernel's outputs, each as the judge's `Comparison`. They are judged as they are read."""

    # Those of a few small calls that failed, each with the call's inputs.
    failing: Iterable[tuple[Inputs, Any]]
    # Those of one call on ordinary values, if the kernel's hard cases are at hand too.
    ordinary: Iterable[Any]
    explains_all: Callable[[Suspect], bool]


class ValueClass(NamedTuple):
    """A kind of value on which kernels go wrong: a cause's id and text, and a mask."""

    id: str
    text: str
    members: Array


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
def blocks_of(contract: Contract, shape: Shape) -> Blocking | None:
    """The blocks of the first input, if each has a scale of its own."""
    return None
