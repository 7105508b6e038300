"""Libraries by name: the shipped adapters, and those that packages add through an entry point."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib import metadata
from typing import Any

from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.calling.watchdog import watched
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.api import kernels_of
from bitparity.reference.base.errors import BitparityError, SetupError, one_of

ENTRY_POINT_GROUP = "bitparity.libraries"

# Takes a torch device's name; yields functions that carry `@implements`.
Adapter = Callable[[str], Iterable[Callable[..., Any]]]

_SHIPPED = (
    "torch",
    "triton",
    "torchao",
    "ml_dtypes",
    "gguf",
    "compressed-tensors",
    "bitsandbytes",
    "jax",
)


def library_names() -> list[str]:
    return list(
        dict.fromkeys([*_SHIPPED, *sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)])
    )


def library_kernels(name: str, device: str) -> list[Kernel]:
    one_of("library", name, library_names())
    try:
        with watched("importing", name):
            with lasting_objects():
                adapter = _adapter(name)
            functions = list(adapter(device))
    except ImportError as error:
        raise SetupError(
            f"library is {name!r}, which cannot be imported ({error}); pip install {name}."
        ) from None
    except (BitparityError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise SetupError(
            f"library is {name!r}, which cannot be loaded: {type(error).__name__}: {error}"
        ) from None
    if not functions:
        raise SetupError(
            f"library is {name!r}, which has no kernels for {device}; choose another target."
        )
    kernels = (kernel for function in functions for kernel in kernels_of(function, None, {}))
    return [replace(kernel, origin=f"library:{name}") for kernel in kernels]


def _adapter(name: str) -> Adapter:
    adapter: Adapter = (
        importlib.import_module(f"{__package__}.for_{name.replace('-', '_')}").kernels
        if name in _SHIPPED
        else metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
    )
    return adapter
