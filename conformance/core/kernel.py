"""A kernel: any callable that claims a contract, with what it declares about itself."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from bitparity.conformance.calling.float_modes import FloatMode, default_float_mode
from bitparity.conformance.core.contract import Contract, id_text
from bitparity.conformance.core.marker import CLAIMS_ATTRIBUTE, KERNELS_ATTRIBUTE
from bitparity.conformance.core.options import VALUE_DTYPES, dtype_name
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.errors import InputError, flag, one_of, whole_number

FRAMEWORKS = ("torch", "numpy", "jax", "cupy")
_MOST_DECLARED_ELEMENTS = 1 << 30
UNLIMITED = 1 << 40
# Of host memory, at the peak of a call that passes.
_BYTES_FOR_AN_ELEMENT = 32

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """`origin` says where `bitparity replay` finds the function again."""

    function: Callable[..., Any]
    contract: Contract
    name: str
    device: str = "cpu"
    origin: str = ""
    # Whether this is CUDA source, which on a CPU runs on the host target.
    is_cuda_source: bool = False
    declared: Mapping[str, Any] = field(default_factory=dict)
    # Why it cannot run on its device, if it cannot.
    unavailable: str = ""
    float_mode: FloatMode = field(default_factory=FloatMode)
    # Whether it meets the production sizes under some seeds only, as ours do on the host.
    takes_turns: bool = False

    framework: str = "torch"
    fills_outputs: bool = False
    dtypes: tuple[str, ...] = VALUE_DTYPES
    outputs: tuple[str, ...] = ()
    multiple_of: tuple[int, ...] = (1, 1)
    max_shape: tuple[int, ...] = ()
    shapes: tuple[Shape, ...] = ()
    batched: bool = False
    contiguous: bool = False
    alignment: int = 1
    deterministic: bool = True
    batch_invariant: bool = True
    skip: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.contract.id}:{id_text(self.name)}"

    @property
    def target(self) -> str:
        return "host" if self.is_cuda_source and self.device == "cpu" else self.device

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.outputs or tuple(self.contract.signature.output_names)

    def expected_signature(self) -> str:
        inputs = self.contract.signature.input_names
        if self.fills_outputs:
            line = f"({', '.join([*inputs, *self.output_names])}) -> None"
        else:
            returned = ", ".join(self.output_names)
            line = f"({', '.join(inputs)}) -> {f'({returned})' if ',' in returned else returned}"
        ports = (f"  {port}" for port in self.contract.signature.describe_ports())
        return "\n".join([f"{self.contract.name} expects {line}", *ports])

    def wrong_signature(self, how: object) -> str:
        return f"Wrong signature: {how}.\n{self.expected_signature()}"


def _listed(argument: str, value: object) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items:
        raise InputError(f"{argument} is empty; name at least one, or leave it out.")
    return items


def _for_each_size(
    argument: str, value: object, contract: Contract, default: int, most: int
) -> tuple[int, ...]:
    """From one number for the last size, or one for each. None stands for `default`."""
    sizes = [
        default if size is None else whole_number(argument, size, 1, most)
        for size in _listed(argument, value)
    ]
    names = list(contract.signature.multiples)
    if len(sizes) not in (1, len(names)):
        raise InputError(
            f"{argument} is {value!r}; give that of {names[-1]}, or ({', '.join(names)})."
        )
    return (*[default] * (len(names) - len(sizes)), *sizes)


def _multiple_of(value: object, contract: Contract) -> tuple[int, ...]:
    return _for_each_size("multiple_of", value, contract, 1, 1 << 14)


def _max_shape(value: object, contract: Contract) -> tuple[int, ...]:
    limits = _for_each_size("max_shape", value, contract, UNLIMITED, UNLIMITED)
    if any(
        limit < unit
        for limit, unit in zip(limits, contract.signature.multiples.values(), strict=True)
    ):
        least = " x ".join(map(str, contract.signature.multiples.values()))
        raise InputError(f"max_shape is {value!r}, and the smallest shape is {least}.")
    return limits


def _shapes(value: object, contract: Contract) -> tuple[Shape, ...]:
    shapes, units = [], contract.signature.multiples
    for shape in _listed("shapes", value):
        sizes = tuple(whole_number("each size in shapes", n, 1) for n in _listed("shapes", shape))
        own = sizes[contract.signature.experts :]
        if len(own) != len(units) or any(n % m for n, m in zip(own, units.values(), strict=True)):
            raise InputError(
                f"shapes holds {shape!r}; give a list of ({'experts, ' * contract.signature.experts}"
                f"{', '.join(units)}), in multiples of {' x '.join(map(str, units.values()))}."
            )
        _require_room(shape, contract.signature.elements_in(sizes))
        shapes.append(sizes)
    return tuple(shapes)


def _require_room(shape: object, elements: int) -> None:
    if elements > _MOST_DECLARED_ELEMENTS:
        raise InputError(f"shapes holds {shape!r}; the limit is 2**30 elements.")
    needed = elements * _BYTES_FOR_AN_ELEMENT
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise InputError(
            f"shapes holds {shape!r}, which takes about {needed / 2**30:.1f} GiB to judge, and "
            f"this machine has {installed / 2**30:.1f} GiB; give a smaller one."
        )


def _alignment(value: object, contract: Contract) -> int:
    alignment = whole_number("alignment", value, 1, 256)
    if alignment & (alignment - 1):
        raise InputError(f"alignment is {value!r}; give a power of two, in bytes.")
    return alignment


def _batched(value: object, contract: Contract) -> bool:
    if flag("batched", value) and not contract.signature.rows_are_tokens:
        raise InputError(f"batched is True, but the rows of {contract.id} are not tokens.")
    return bool(value)


def check_names(argument: str, value: object) -> tuple[str, ...]:
    from bitparity.conformance.engine.checks.table import CHECKS

    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence):
        raise InputError(f"{argument} is {value!r}; give a list of checks.")
    return tuple(one_of("check", name, CHECKS) for name in names)


def _switch(name: str) -> Callable[[object, Contract], bool]:
    return lambda value, contract: flag(name, value)


DECLARATIONS: dict[str, Callable[[Any, Contract], Any]] = {
    "framework": lambda value, contract: one_of("framework", value, FRAMEWORKS),
    "dtypes": lambda value, contract: tuple(
        one_of("dtype", dtype_name(dtype), contract.signature.dtypes)
        for dtype in _listed("dtypes", value)
    ),
    "outputs": lambda value, contract: tuple(
        one_of("output", name, contract.signature.output_names)
        for name in _listed("outputs", value)
    ),
    "multiple_of": _multiple_of,
    "max_shape": _max_shape,
    "shapes": _shapes,
    "alignment": _alignment,
    "batched": _batched,
    "skip": lambda value, contract: check_names("skip", value),
    **{
        name: _switch(name)
        for name in ("fills_outputs", "contiguous", "deterministic", "batch_invariant")
    },
}


def make_kernel(
    function: Callable[..., Any],
    contract: str,
    *,
    name: str | None = None,
    device: object = None,
    origin: str | None = None,
    **keywords: Any,
) -> Kernel:
    """`keywords` are the contract's options and the kernel's declarations, mixed."""
    if not callable(function):
        raise InputError(f"the kernel is {function!r}, which cannot be called; pass a function.")
    keywords = {**getattr(function, "__bitparity_declares__", {}), **keywords}
    options = {key: value for key, value in keywords.items() if key not in DECLARATIONS}
    with default_float_mode():
        chosen = get_contract(contract, options)
    declared = {
        key: DECLARATIONS[key](value, chosen)
        for key, value in keywords.items()
        if key in DECLARATIONS
    }
    is_cuda_source = getattr(function, "__bitparity_cuda_source__", False)
    framework = declared.get("framework", "torch")
    if framework == "jax" and declared.get("fills_outputs"):
        raise InputError("fills_outputs is True, but JAX arrays cannot be written to; return them.")
    placed = _device(device, framework, is_cuda_source)
    return Kernel(
        function=function,
        contract=chosen.specialize(placed, declared),
        name=str(name or getattr(function, "__name__", type(function).__name__)),
        device=placed,
        origin=_origin(function) if origin is None else origin,
        is_cuda_source=is_cuda_source,
        declared=declared,
        **{
            "dtypes": tuple(name for name in VALUE_DTYPES if name in chosen.signature.dtypes),
            **declared,
        },
    )


def _device(device: object, framework: str, is_cuda_source: bool) -> str:
    import torch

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


def implements(contract: str, **keywords: Any) -> Callable[[Function], Function]:
    """Declare that a function claims `contract`, so that pytest and `bitparity check` collect it.

    `keywords` are `device`, `name`, the contract's options and the kernel's declarations.
    The function is returned as it is, and may be decorated several times.
    """
    if not isinstance(contract, str):
        raise InputError('implements needs a contract: write @implements("cast/e4m3fn").')

    def declare(function: Function) -> Function:
        kernel = make_kernel(function, contract, **keywords)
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
