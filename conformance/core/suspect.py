"""A suspect: one thing that a kernel may do differently, as a change to the reference."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, Literal

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs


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


@singledispatch
def suspects_for(contract: Contract) -> Iterator[Suspect]:
    """Likeliest first. Each operation registers its own."""
    return iter(())
