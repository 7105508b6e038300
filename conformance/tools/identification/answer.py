"""What `identify` finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bitparity.conformance.core.kernel import Kernel
from bitparity.reports.views.text import options_text, printable


@dataclass(frozen=True)
class Match:
    contract: str
    options: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.contract, options_text(self.options)]))


# Makes the function under test claim a contract.
KernelFor = Callable[[Match], Kernel]


@dataclass(frozen=True)
class Identification:
    """`matches` fit every output; if there are several, no input that was tried separates them.

    If there are none, `nearest` is the closest contract and `why_not` says how the kernel departs.
    `sums` describes a GEMM's accumulation, and `way` how it evaluates a recipe that is nobody's.
    """

    matches: list[Match]
    nearest: Match | None = None
    why_not: str = ""
    sums: str = ""
    way: str = ""

    def __str__(self) -> str:
        sums = self.sums and f"Its sums: {self.sums}."
        return "\n".join(filter(None, [self._verdict(), sums, self.way]))

    def _verdict(self) -> str:
        if len(self.matches) == 1:
            return f"It follows {self.matches[0]}."
        if self.matches:
            listed = (f"  {match}" for match in self.matches)
            return "\n".join(
                ["It follows one of these, which no input that it takes separates:", *listed]
            )
        nearest = f" The nearest is {self.nearest}." if self.nearest else ""
        return printable(f"It follows no known contract.{nearest}\n{self.why_not}")

    __repr__ = __str__


def match_of(kernel: Kernel) -> Match:
    return Match(kernel.contract.name, kernel.contract.options.changed())
