"""Checking kernels against their contracts.

Names are imported on first use: the pytest plugin lives in this package, and must load quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitparity.conformance.api import Verdict, check
    from bitparity.conformance.contracts.custom import register_contract
    from bitparity.conformance.identification.answer import Identification
    from bitparity.conformance.identification.identify import identify
    from bitparity.conformance.kernel import implements
    from bitparity.conformance.matching import assert_matches
    from bitparity.conformance.raw_cuda import cuda_kernel

__all__ = [
    "Identification",
    "Verdict",
    "assert_matches",
    "check",
    "cuda_kernel",
    "identify",
    "implements",
    "register_contract",
]

_HOMES = {
    "Identification": "identification.answer",
    "Verdict": "api",
    "assert_matches": "matching",
    "check": "api",
    "cuda_kernel": "raw_cuda",
    "identify": "identification.identify",
    "implements": "kernel",
    "register_contract": "contracts.custom",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"bitparity.conformance.{_HOMES[name]}"), name)
