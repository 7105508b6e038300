"""Checking kernels against their contracts.

Names are imported on first use: the pytest plugin lives in this package, and must load quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitparity.conformance.adapters.raw_cuda import cuda_kernel
    from bitparity.conformance.engine.api import Verdict, check, compare
    from bitparity.conformance.engine.declaring import implements
    from bitparity.conformance.engine.matching import assert_matches
    from bitparity.conformance.ops.custom import register_contract
    from bitparity.conformance.tools.identification.identify import Identification, identify

__all__ = [
    "Identification",
    "Verdict",
    "assert_matches",
    "check",
    "compare",
    "cuda_kernel",
    "identify",
    "implements",
    "register_contract",
]

_HOMES = {
    "Identification": "tools.identification.identify",
    "Verdict": "engine.api",
    "assert_matches": "engine.matching",
    "check": "engine.api",
    "compare": "engine.api",
    "cuda_kernel": "adapters.raw_cuda",
    "identify": "tools.identification.identify",
    "implements": "engine.declaring",
    "register_contract": "ops.custom",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"bitparity.conformance.{_HOMES[name]}"), name)
