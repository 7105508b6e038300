"""A user's own `.cu` kernel, launched as one line of CUDA describes."""

import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from bitparity.conformance.adapters.importing import Named, named
from bitparity.conformance.adapters.launch_line import LaunchLine
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.marker import KERNELS_ATTRIBUTE
from bitparity.conformance.core.ports import ANY_SHAPE, Port, Sizes
from bitparity.conformance.engine.declaring import Against, make_kernel, origin_of, record_claim
from bitparity.conformance.tracing.examples.signature import ExampleSignature
from bitparity.device.runtime.launching import launch as launch_program
from bitparity.device.runtime.program import Program
from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.errors import InputError, unknown_name

_ANNOTATION = re.compile(r"\s*//[/!]*\s*bitparity\s*:(.*)", re.IGNORECASE)
_STRAY_ANNOTATION = re.compile(r"\bbitparity\s*:\s*\w+\s*=", re.IGNORECASE)
_CPP_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
}
# A wrong number of arguments would otherwise be a wild read at launch.
_ARITY_CHECK = """
template <class> constexpr int bitparity_arity = -1;
template <class... Parameters>
constexpr int bitparity_arity<void (*)(Parameters...)> = sizeof...(Parameters);
static_assert(bitparity_arity<decltype(&{entry})> == {count},
              "the launch line passes {count} arguments, and the kernel takes another number");
"""


def cuda_kernel(
    path: str | Path, contract: str | Callable[..., Any], launch: str, **keywords: Any
) -> Callable[..., None]:
    """Make a `__global__` function into a kernel that `check` takes and pytest collects.

    `launch` is its launch as CUDA spells it, such as
    `cast<T><<<ceil_div(numel, 256), 256>>>(x, codes, numel)`. `keywords` are as for `implements`.
    """
    origins = origin_of(contract), origin_of(keywords.get("example"))
    clause = " against {} with {}".format(*origins) if all(origins) else ""
    kernel = _kernel(Path(path), Named(contract, keywords, clause), launch)
    setattr(kernel.function, KERNELS_ATTRIBUTE, (kernel,))
    record_claim(kernel)
    return kernel.function


def _kernel(path: Path, against: Named, launch: str) -> Kernel:
    source = path.absolute()
    Program(source, ()).source()
    line = LaunchLine.parse(launch)

    def function(*arguments: Any) -> None:
        named = dict(zip(names, arguments, strict=True))
        shape, typed = _problem(kernel, named)
        floats = [each.dtype for each in typed if each.dtype in _CPP_TYPES]
        entry = re.sub(r"\bT\b", _CPP_TYPES[floats[0]] if floats else "float", line.kernel)
        appendix = _ARITY_CHECK.format(entry=entry, count=len(line.arguments))
        grid, block, shared_bytes, values = line.evaluate(named, shape)
        program = Program(source, (entry,), appendix, foreign=True)
        launch_program(program, entry, grid, values, block=block, shared_bytes=shared_bytes)

    # A pointer says nothing of strides or alignment, so by default the kernel is not asked about
    # them.
    declares = {"fills_outputs": True, "contiguous": True, "alignment": 16}
    vars(function).update(
        __bitparity_cuda_source__=True,
        __bitparity_declares__=declares,
        __bitparity_origin__=f"{path}:{launch}{against.clause}",
    )
    function.__name__ = line.kernel.partition("<")[0].strip()
    assert against.contract is not None
    kernel = make_kernel(function, against.contract, **against.keywords)
    if (
        kernel.contract.signature.takes_values
        and len(kernel.dtypes) > 1
        and not re.search(r"\bT\b", line.kernel)
    ):
        raise InputError(
            f'{line.kernel} reads one type of value; declare it, as in dtypes = ["bfloat16"], or '
            f"launch {line.kernel}<T> to have T set for each dtype."
        )
    names = kernel.contract.signature.cuda_names(kernel.output_names)
    numbers: Iterable[str] = ()
    if isinstance(signature := kernel.contract.signature, ExampleSignature):
        numbers = signature.survey.first.template.numbers
    line.check_names([*names, *signature.dims, *numbers])
    return kernel


def _problem(kernel: Kernel, named: dict[str, Any]) -> tuple[Shape, list[Any]]:
    """The shape that `numel` counts, and the tensors whose first float type is `T`.

    The sizes are added to `named`, which has the arguments.
    """
    signature, arguments = kernel.contract.signature, list(named.values())
    if isinstance(signature, ExampleSignature):
        main = named[signature.logical[0].name]
        named |= signature.launch_sizes(named)
        return tuple(main.shape), [main]
    ports = (*signature.inputs, *map(signature.port, kernel.returned_names))
    sizes = _sizes(zip(ports, arguments, strict=True), kernel.batched)
    named |= {dim: sizes[dim][0] for dim in signature.dims if dim in sizes}
    named |= signature.launch_sizes(named)
    result = arguments[len(signature.inputs) if kernel.returned_names else 0]
    # T is the type of the values that it takes, or else of those that it returns.
    typed = [arguments[0] if signature.takes_values else result]
    if "rows" not in signature.dims:
        # A product's own shape is what `numel` counts.
        return tuple(result.shape), typed
    matrices = [each for each in arguments if getattr(each, "ndim", 0) > 1]
    return sizes.get(...) or tuple(named[dim] for dim in signature.dims), typed + matrices


def _sizes(arguments: Iterable[tuple[Port, Any]], batched: bool) -> Sizes:
    """Unpacked arguments are asked first, since packing may round a size up."""
    sizes: Sizes = {}
    for port, argument in sorted(arguments, key=lambda each: each[0].is_packed):
        if port.dims and not sizes.keys() >= set(port.dims):
            in_rows = argument.flatten(0, 1) if batched and argument.ndim == 3 else argument
            sizes = port.sizes_in(in_rows) | sizes
        elif port.axes == ANY_SHAPE:
            return {...: tuple(argument.shape)}
    return sizes


def kernels_in_file(
    path: Path, name: str, contract: Against | None, keywords: dict[str, Any], clause: str = ""
) -> list[Kernel]:
    """One for each run of `// bitparity: key = value` lines. `name` may be a launch line."""
    if "<<<" in name:
        keywords, name = {"launch": name, **keywords}, ""
    described = _annotations(path) if "launch" not in keywords else []
    launched = [
        LaunchLine.parse(str(table.get("launch"))).kernel.partition("<")[0].strip()
        for table in described
    ]
    if name and described and name not in launched:
        raise unknown_name(f"kernel in {path}:", name, launched)
    kernels = []
    for table in [t for t, each in zip(described, launched, strict=True) if name in ("", each)] or [
        {}
    ]:
        settings = table | keywords | ({"contract": contract} if contract else {})
        if "contract" not in settings or "launch" not in settings:
            raise InputError(
                f"{path} does not say how to check {name or 'a kernel'}; add above it:\n"
                '// bitparity: contract = "cast/e4m3fn"\n'
                f'// bitparity: launch = "{name or "cast"}<T><<<ceil_div(numel, 256), '
                f'256>>>(x, codes, numel)"'
            )
        contract_of, launch = settings.pop("contract"), str(settings.pop("launch"))
        against = named(contract_of, settings, path.parent)
        kernels.append(_kernel(path, against._replace(clause=clause or against.clause), launch))
    return kernels


def _annotations(path: Path) -> list[dict[str, Any]]:
    """A kernel's lines end at any other line, or where its contract or its launch comes again."""
    tables: list[dict[str, Any]] = []
    previous = -2
    for number, text in enumerate(Program(path, ()).text().splitlines(), 1):
        how = f'{path}:{number}: write `// bitparity: key = "value"`'
        if not (found := _ANNOTATION.match(text)):
            if _STRAY_ANNOTATION.search(text):
                raise InputError(f"{how} on a line of its own, or that claim would not be run.")
            continue
        try:
            entry = tomllib.loads(found[1])
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{how} in TOML ({error}).") from None
        if number != previous + 1 or (entry.keys() & tables[-1].keys() & {"contract", "launch"}):
            tables.append({})
        if repeated := entry.keys() & tables[-1].keys():
            raise InputError(
                f"{path}:{number}: {repeated.pop()} is given twice for one kernel; begin each "
                f"kernel's lines with its contract."
            )
        tables[-1] |= entry
        previous = number
    return tables
