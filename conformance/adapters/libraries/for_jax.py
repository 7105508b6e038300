"""JAX's conversions, as XLA compiles them."""

from collections.abc import Callable, Iterator
from typing import Any

from bitparity.conformance.adapters.libraries.for_ml_dtypes import conversions
from bitparity.conformance.calling.frameworks import FRAMEWORKS
from bitparity.reference.formats.table import FORMATS

_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0", "bf16")


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    FRAMEWORKS["jax"].require()
    for name in _FORMATS:
        yield from conversions(
            FORMATS[name],
            ["float32", "float16", "bfloat16"],
            name="jax",
            framework="jax",
            device=device,
        )
