"""From a contract's name and a user's keywords to a claim or a kernel."""

import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bitparity.conformance.core.declarations import (
    DECLARATIONS,
    Function,
    read_declarations,
    takes_declarations,
)
from bitparity.conformance.core.float_modes import default_float_mode
from bitparity.conformance.core.kernel import Claim, Kernel
from bitparity.conformance.core.marker import CLAIMS_ATTRIBUTE, KERNELS_ATTRIBUTE
from bitparity.conformance.core.options import VALUE_DTYPES, UnknownOption
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.errors import InputError


@default_float_mode()
def make_claim(
    contract: str,
    name: str,
    device: object = None,
    is_cuda_source: bool = False,
    /,
    **keywords: Any,
) -> Claim:
    """`keywords` are the contract's options and the kernel's declarations, mixed."""
    try:
        chosen = get_contract(
            contract, {k: v for k, v in keywords.items() if k not in DECLARATIONS}
        )
    except UnknownOption as error:
        raise UnknownOption(
            error.contract, error.name, error.known, [*DECLARATIONS, "name", "device"]
        ) from None
    declared = read_declarations(keywords, chosen.signature)
    framework = declared.get("framework", "torch")
    if framework == "jax" and declared.get("fills_outputs"):
        raise InputError("fills_outputs is True, but JAX arrays cannot be written to; return them.")
    placed = _device(device, framework, is_cuda_source)
    dtypes = tuple(dtype for dtype in VALUE_DTYPES if dtype in chosen.signature.dtypes)
    return Claim(
        contract=chosen.specialize(placed, declared),
        name=name,
        device=placed,
        is_cuda_source=is_cuda_source,
        declared=declared,
        **{"dtypes": dtypes, **declared},
    )


def make_kernel(
    function: Callable[..., Any],
    contract: str,
    *,
    name: str | None = None,
    device: object = None,
    origin: str | None = None,
    **keywords: Any,
) -> Kernel:
    if not callable(function):
        raise InputError(f"the kernel is {function!r}, which cannot be called; pass a function.")
    claim = make_claim(
        contract,
        str(name or getattr(function, "__name__", type(function).__name__)),
        device,
        getattr(function, "__bitparity_cuda_source__", False),
        **getattr(function, "__bitparity_declares__", {}) | keywords,
    )
    found = replace(claim, origin=_origin(function) if origin is None else origin)
    return Kernel(**vars(found), function=function)


def _device(device: object, framework: str, is_cuda_source: bool) -> str:
    if device is None:
        device = "auto" if is_cuda_source else "cuda" if framework == "cupy" else "cpu"
    name = {"host": "cpu", "auto": "cuda" if torch.cuda.is_available() else "cpu"}.get(
        str(device), str(device)
    )
    try:
        parsed = torch.device(name)
    except RuntimeError:
        raise InputError(
            f"device is {device!r}; give a torch device, such as 'cpu' or 'cuda:0'."
        ) from None
    if parsed.type != {"numpy": "cpu", "cupy": "cuda"}.get(framework, parsed.type):
        raise InputError(f"device is {device!r}, where {framework} has no arrays; leave it out.")
    return f"cuda:{parsed.index or 0}" if parsed.type == "cuda" else name


def _origin(function: Callable[..., Any]) -> str:
    """`FILE.py:name` or `module:name`, or nothing for a function that cannot be imported."""
    own: str | None = getattr(function, "__bitparity_origin__", None)
    if own is not None:
        return own
    plain = inspect.unwrap(function)
    name = getattr(plain, "__qualname__", "")
    path = getattr(plain, "__globals__", {}).get("__file__")
    if not name.isidentifier() or not path:
        return ""
    module = getattr(plain, "__module__", "")
    if "." in module and module in sys.modules and Path(path).with_name("__init__.py").exists():
        return f"{module}:{name}"
    file = Path(path).absolute()
    return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{name}"


def record_claim(kernel: Kernel) -> None:
    """In the module that is being imported, since a loop or a decorator may take the name."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    module = next((frame.f_globals for frame in frames if frame.f_code.co_name == "<module>"), None)
    if module is not None and module.get("__name__") != "__main__":
        module.setdefault(CLAIMS_ATTRIBUTE, []).append(kernel)


@takes_declarations
def implements(contract: str, **options: Any) -> Callable[[Function], Function]:
    """Declare that a function claims `contract`, so that pytest and `bitparity check` collect it.

    The function is returned as it is, and may be decorated several times.
    """
    if not isinstance(contract, str):
        raise InputError('implements needs a contract: write @implements("cast/e4m3fn").')

    def declare(function: Function) -> Function:
        kernel = make_kernel(function, contract, **options)
        # A wrapper inherits the attribute of the function that it wraps, but not its claims.
        earlier = [k for k in getattr(function, KERNELS_ATTRIBUTE, ()) if k.function is function]
        try:
            setattr(function, KERNELS_ATTRIBUTE, (kernel, *earlier))
        except AttributeError:
            raise InputError(
                f"{function!r} takes no attributes; wrap it in a def or a lambda."
            ) from None
        record_claim(kernel)
        return function

    return declare
