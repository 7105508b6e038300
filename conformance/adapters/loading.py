"""Finding kernels from text: `FILE.py[:function]`, `module[:function]` or `FILE.cu[:kernel]`."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitparity.conformance.adapters.importing import (
    load_function,
    load_module,
    named_in,
    split_spec,
)
from bitparity.conformance.adapters.raw_cuda import kernels_in_file
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.engine.claims import claims_in
from bitparity.conformance.engine.declaring import amended
from bitparity.reference.base.errors import InputError


def load_kernels(spec: str, contract: str | None, keywords: dict[str, Any]) -> list[Kernel]:
    """`spec` may end in ` against REFERENCE with EXAMPLE` or ` like OLD with EXAMPLE`."""
    spec, chosen = named_in(spec, contract, keywords)
    place, name = split_spec(spec)
    if place.endswith(".cu"):
        return kernels_in_file(Path(place), name, *chosen)
    module, float_mode = load_module(place)
    claims = [
        (found_as, claim)
        for found_as, claim in claims_in(vars(module))
        if claim.is_of(chosen.contract) and name in ("", found_as)
    ]
    kernels = [
        amended(claim, {"origin": f"{place}:{found_as}{chosen.clause}", **chosen.keywords})
        for found_as, claim in claims
    ]
    if name and not kernels:
        own = {"origin": spec + chosen.clause, **chosen.keywords}
        kernels = kernels_of(load_function(spec), chosen.contract, own)
    if not kernels:
        raise InputError(
            f"{place} has no function with @implements{f' for {contract}' if contract else ''}; "
            f"decorate one, or give {place}:FUNCTION with --contract."
        )
    return [replace(kernel, float_mode=copy(float_mode)) for kernel in kernels]
