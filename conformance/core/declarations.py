"""What a kernel may declare about itself, beside its contract's options."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, TypeVar

import pydantic

from bitparity.conformance.core.checks import check_names
from bitparity.conformance.core.options import VALUE_DTYPES, Flag, choice, dtype_name, read_by
from bitparity.conformance.core.signature import Signature
from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.errors import InputError, flag, one_of, whole_number

UNLIMITED = 1 << 40
_MOST_ELEMENTS = 1 << 30
# Of host memory, at the peak of a call that passes.
_BYTES_FOR_AN_ELEMENT = 32

Function = TypeVar("Function", bound=Callable[..., Any])


def _against_signature(read: Callable[[Any, Signature], Any]) -> pydantic.PlainValidator:
    return pydantic.PlainValidator(lambda value, info: read(value, info.context))


def _listed(argument: str, value: object) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items:
        raise InputError(f"{argument} is empty; name at least one, or leave it out.")
    return items


def _dtypes(value: object, signature: Signature) -> tuple[str, ...]:
    return tuple(one_of("dtype", dtype_name(d), signature.dtypes) for d in _listed("dtypes", value))


def _outputs(value: object, signature: Signature) -> tuple[str, ...]:
    return tuple(one_of("output", n, signature.output_names) for n in _listed("outputs", value))


def for_each_size(argument: str, value: object, names: Sequence[str]) -> Shape:
    """A `multiple_of` or a `max_shape`: a number for the last size, one for each, or a dict."""
    default, most = (1, 1 << 14) if argument == "multiple_of" else (UNLIMITED, UNLIMITED)
    if not names:
        raise InputError(f"{argument} is {value!r}, but no size is varied; leave it out.")
    if isinstance(value, Mapping):
        given = {one_of(f"size in {argument}", name, names): n for name, n in value.items()}
        value = [given.get(name) for name in names]
    sizes = [
        default if size is None else whole_number(argument, size, 1, most)
        for size in _listed(argument, value)
    ]
    if len(sizes) not in (1, len(names)):
        raise InputError(
            f"{argument} is {value!r}; give that of {names[-1]}, or ({', '.join(names)})."
        )
    return (*[default] * (len(names) - len(sizes)), *sizes)


def _multiple_of(value: object, signature: Signature) -> Shape:
    return for_each_size("multiple_of", value, list(signature.multiples))


def _max_shape(value: object, signature: Signature) -> Shape:
    limits = for_each_size("max_shape", value, list(signature.multiples))
    least = signature.multiples.values()
    if any(limit < size for limit, size in zip(limits, least, strict=True)):
        smallest = " x ".join(map(str, least))
        raise InputError(f"max_shape is {value!r}, and the smallest shape is {smallest}.")
    return limits


def _shapes(value: object, signature: Signature) -> tuple[Shape, ...]:
    shapes, dims = [], signature.dims
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for given in _listed("shapes", value):
        if isinstance(given, Mapping):
            given = [given.get(name) for name in dims]
        shape = tuple(whole_number("each size in shapes", n, 1) for n in _listed("shapes", given))
        if len(shape) != len(dims) or any(n % m for n, m in zip(shape, dims.values(), strict=True)):
            raise InputError(
                f"shapes holds {given!r}; give a list of ({', '.join(dims)}), in multiples of "
                f"{' x '.join(map(str, signature.multiples.values()))}."
            )
        if signature.elements_in(shape) > _MOST_ELEMENTS:
            raise InputError(f"shapes holds {given!r}; the limit is 2**30 elements.")
        if (needed := signature.elements_in(shape) * _BYTES_FOR_AN_ELEMENT) > installed:
            raise InputError(
                f"shapes holds {given!r}, which takes about {needed / 2**30:.1f} GiB to judge, and "
                f"this machine has {installed / 2**30:.1f} GiB; give a smaller one."
            )
        shapes.append(shape)
    return tuple(shapes)


def _alignment(name: str, value: object) -> int:
    alignment = whole_number(name, value, 1, 256)
    if alignment & (alignment - 1):
        raise InputError(f"alignment is {value!r}; give a power of two, in bytes.")
    return alignment


def _batched(value: object, signature: Signature) -> bool:
    if flag("batched", value) and not signature.rows_are_tokens:
        raise InputError("batched is True, but the rows of this contract are not tokens.")
    return bool(value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Declarations:
    framework: Annotated[str, choice(("torch", "numpy", "jax", "cupy"))] = "torch"
    dtypes: Annotated[tuple[str, ...], _against_signature(_dtypes)] = VALUE_DTYPES
    outputs: Annotated[tuple[str, ...], _against_signature(_outputs)] = ()
    fills_outputs: Flag = False
    multiple_of: Annotated[Shape, _against_signature(_multiple_of)] = (1, 1)
    max_shape: Annotated[Shape, _against_signature(_max_shape)] = ()
    shapes: Annotated[tuple[Shape, ...], _against_signature(_shapes)] = ()
    batched: Annotated[bool, _against_signature(_batched)] = False
    contiguous: Flag = False
    alignment: Annotated[int, read_by(_alignment)] = 1
    deterministic: Flag = True
    batch_invariant: Flag = True
    skip: Annotated[tuple[str, ...], read_by(check_names)] = ()


_DOCUMENTATION = """

About the kernel:
    device: Where its arguments are, such as "cuda". "auto" takes a GPU if there is one.
    name: Its name in results, if not the function's.
    framework: Whose arrays it takes: "torch", "numpy", "jax" or "cupy".
    dtypes: The dtypes of values that it takes.
    outputs: The outputs that it returns, if not all.
    fills_outputs: It takes a buffer for each output, after its inputs.
    multiple_of: What its sizes must be multiples of: a number for the last size, a tuple for all
        of them, or a dict by name.
    max_shape: The largest sizes that it takes, in the same form, with None for no limit.
    shapes: More shapes to try.
    batched: It takes [batch, seq, hidden] in place of [rows, cols].
    contiguous: It needs contiguous inputs.
    alignment: The bytes to which it needs its inputs aligned.
    deterministic: The same input gives the same bits.
    batch_invariant: A row's bits do not depend on the other rows. That is not assumed of a GEMM,
        a norm or an activation.
    skip: Checks to leave out.

Any other keyword is one of the contract's options, which `bitparity explain` lists.
"""
DECLARATIONS = {each.name: each.default for each in fields(Declarations)}


@cache
def _reader() -> pydantic.TypeAdapter[Declarations]:
    return pydantic.TypeAdapter(Declarations)


def read_declarations(keywords: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    """Those among `keywords`, checked."""
    given = {name: value for name, value in keywords.items() if name in DECLARATIONS}
    try:
        read = _reader().validate_python(given, context=signature)
    except pydantic.ValidationError as error:
        raise error.errors()[0]["ctx"]["error"] from None
    return {name: getattr(read, name) for name in given}


def takes_declarations(function: Function) -> Function:
    """Shows, in a function's signature and docstring, what its `**options` also accept."""
    own = inspect.signature(function)
    *named, rest = own.parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in {"device": None, "name": None, **DECLARATIONS}.items()
    ]
    vars(function)["__signature__"] = own.replace(parameters=[*named, *added, rest])
    function.__doc__ = f"{inspect.getdoc(function)}{_DOCUMENTATION}"
    return function
