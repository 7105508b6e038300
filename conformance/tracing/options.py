"""What a kernel that is held to a function may declare about its arithmetic."""

from typing import Annotated

from bitparity.conformance.core.options import Options, choice, whole
from bitparity.reference.gemm.accumulations import ACCUMULATIONS


class TracedOptions(Options):
    math: Annotated[str, choice(("ieee", "libm", "approx"))] = "libm"
    roundings: Annotated[str, choice(("any", "all"))] = "any"
    zeros: Annotated[str, choice(("signed", "any"))] = "signed"
    chain: Annotated[int | None, whole(1, 1 << 24)] = None
    accumulation: Annotated[str | None, choice(ACCUMULATIONS)] = None
    promote_every: Annotated[int | None, whole(1, 1 << 24)] = None
