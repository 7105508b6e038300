"""Every claim that a module makes, also where no name of the module is bound to its function."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.marker import CLAIMS_ATTRIBUTE, KERNELS_ATTRIBUTE
from bitparity.reference.base.errors import InputError


def claims_on(value: object) -> list[Kernel]:
    """A function's own claims, or else those of the function that it wraps, for the wrapper."""
    # A static look-up, since a mock or a lazy proxy answers to any attribute, or objects to it.
    carried = inspect.getattr_static(value, KERNELS_ATTRIBUTE, None)
    if not isinstance(carried, tuple) or not callable(value):
        return []
    own = [claim for claim in carried if claim.function is value]
    return own or [replace(claim, function=value) for claim in carried]


def claims_in(namespace: Mapping[str, Any]) -> list[tuple[str, Kernel]]:
    """Each with the name by which it is found again."""
    carriers = {name: value for name, value in list(namespace.items()) if claims_on(value)}
    bound = {id(value) for value in carriers.values()}
    found, covered = [], set()
    for name, value in carriers.items():
        carried = inspect.getattr_static(value, KERNELS_ATTRIBUTE)
        is_own = any(claim.function is value for claim in carried)
        # Beside the function itself, a wrapper such as torch.compile(function) claims nothing.
        if is_own or not any(id(claim.function) in bound for claim in carried):
            found += [(name, claim) for claim in claims_on(value)]
            covered |= {claim for claim in carried if not is_own or claim.function is value}
    for claim in namespace.get(CLAIMS_ATTRIBUTE, ()):
        if claim not in covered:
            _require_unwrapped(claim, namespace)
            found.append((claim.name, claim))
    return found


def _require_unwrapped(claim: Kernel, namespace: Mapping[str, Any]) -> None:
    """What a decorator made of the function is what gets called, and may take other arguments."""
    function = claim.function
    name = getattr(function, "__qualname__", "")
    is_from_here = getattr(function, "__globals__", None) is namespace
    if is_from_here and name in namespace and not claims_on(namespace[name]):
        raise InputError(
            f"{name} claims {claim.contract.name}, but another decorator or definition has taken "
            f"its name; put @implements above other decorators, and give each kernel its own name."
        )
