"""Libraries by name: the shipped adapters, and those that packages add through an entry point."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from types import ModuleType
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
# Libraries of CUDA kernels, each with the module that shows it is installed. Their adapters are
# packages, with a module for each kind of operation.
_FOR_GPUS = {
    "vllm": "vllm",
    "sglang": "sgl_kernel",
    "transformer-engine": "transformer_engine.pytorch",
    "flashinfer": "flashinfer",
    "deepgemm": "deep_gemm",
}
# Where `pip install NAME` would not do.
_INSTALLING = {
    "transformer-engine": "pip install 'transformer-engine[pytorch]'",
    "flashinfer": "pip install flashinfer-python",
    "deepgemm": "install it from its repository, or put vLLM's third_party folder on PYTHONPATH",
}


def library_names() -> list[str]:
    added = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*_SHIPPED, *_FOR_GPUS, *added]))


def library_kernels(name: str, device: str) -> list[Kernel]:
    one_of("library", name, library_names())
    try:
        with watched("importing", name):
            with lasting_objects():
                adapter = _adapter(name)
            functions = list(adapter(device))
    except ImportError as error:
        remedy = _INSTALLING.get(name, f"pip install {name}")
        raise SetupError(
            f"library is {name!r}, which cannot be imported ({error}); {remedy}."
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
    adapter: Adapter
    if name in _FOR_GPUS:
        importlib.import_module(_FOR_GPUS[name])
        adapter = partial(_kernels_of_package, _shipped(name))
    elif name in _SHIPPED:
        adapter = _shipped(name).kernels
    else:
        adapter = metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
    return adapter


def _shipped(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.for_{name.replace('-', '_')}")


def _kernels_of_package(package: ModuleType, device: str) -> Iterator[Callable[..., Any]]:
    if not device.startswith("cuda"):
        return
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(found.name)
        if hasattr(module, "kernels"):
            yield from module.kernels(device)
