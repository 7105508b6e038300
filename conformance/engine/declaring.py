"""From a contract's name, or a function, and a user's keywords to a claim or a kernel."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bitparity.conformance.core.contract import Contract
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


@dataclass(frozen=True)
class OldKernel:
    """In a contract's place: a kernel whose very bits are demanded."""

    function: Callable[..., Any]


Against = str | Callable[..., Any] | OldKernel


@default_float_mode()
def make_claim(
    contract: Against,
    name: str,
    device: object = None,
    is_cuda_source: bool = False,
    /,
    example: object = None,
    **keywords: Any,
) -> Claim:
    """`keywords` are the contract's options and the kernel's declarations, mixed."""
    options = {key: value for key, value in keywords.items() if key not in DECLARATIONS}
    try:
        if callable(contract) or isinstance(contract, OldKernel):
            chosen, device = _by_example(contract, example, options, keywords, device)
        else:
            chosen = _by_name(contract, example, options)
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
        against=contract,
        example=example,
        **{"dtypes": dtypes, **declared},
    )


def _by_name(name: str, example: object, options: Mapping[str, Any]) -> Contract:
    if str(name).startswith(("function/", "same_bits/")):
        raise InputError(
            f"{name} stands for a function of yours, which is not loaded unasked; name it, as in "
            f"--contract FILE.py:function --example FILE.py:inputs."
        )
    contract = get_contract(name, options)
    if example is not None:
        raise InputError(f"example is given, but {name} makes its own inputs; leave it out.")
    return contract


def _by_example(
    against: Callable[..., Any] | OldKernel,
    example: object,
    options: Mapping[str, Any],
    keywords: Mapping[str, Any],
    device: object,
) -> tuple[Contract, object]:
    """Also the kernel's device, which by default is that of the example's tensors."""
    # Torch's tracers take a second to import.
    from bitparity.conformance.tracing import making

    if example is None:
        raise InputError(
            "example is missing; give the arguments as a tuple, or a function that makes them, "
            "such as `def inputs(rows=4, cols=4096): return torch.randn(rows, cols)`."
        )
    contract: making.Traced | making.SameBits
    if isinstance(against, OldKernel):
        placed = None if device is None else _device(device, "torch", False)
        contract = making.same_bits_contract(against.function, example, options, keywords, placed)
    else:
        contract = making.traced_contract(against, example, options, keywords)
        contract.require_rules()
    devices = (each.device for each in contract.signature.survey.first.inputs.values())
    return contract, device or next((each for each in devices if each.type != "cpu"), None)


def make_kernel(
    function: Callable[..., Any],
    contract: Against,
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
    found = replace(claim, origin=origin_of(function) if origin is None else origin)
    return Kernel(**vars(found), function=function)


def amended(claim: Kernel, keywords: dict[str, Any]) -> Kernel:
    """With further options and declarations. Among them, "contract" names another contract."""
    own = {
        "name": claim.name,
        "device": claim.device,
        "contract": claim.against,
        "example": claim.example,
        **claim.contract.options.changed(),
        **claim.declared,
    }
    return make_kernel(claim.function, **own | keywords)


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


def origin_of(function: Any) -> str:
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
def implements(
    contract: str | Callable[..., Any], *, example: object = None, **options: Any
) -> Callable[[Function], Function]:
    """Declare that a function claims `contract`, so that pytest and `bitparity check` collect it.

    `contract` is a name, or a torch function with an `example` of its arguments, as for `check`.
    The function is returned as it is, and may be decorated several times.
    """
    if not isinstance(contract, str) and example is None:
        raise InputError(
            'implements needs a contract: write @implements("cast/e4m3fn"), or '
            "@implements(reference, example=inputs)."
        )

    def declare(function: Function) -> Function:
        kernel = make_kernel(function, contract, example=example, **options)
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
