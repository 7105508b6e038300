"""A call's arguments and results, with a name for each tensor in them."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.frameworks import any_tensor
from bitparity.reference.base.errors import InputError

Function = Callable[..., Any]
Tensors = dict[str, torch.Tensor]

_RESHAPES = ("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous")


@dataclass(frozen=True)
class Slot:
    """Where a tensor stands among the arguments."""

    name: str


@dataclass(frozen=True, eq=False)
class Template:
    """Arguments by name, with a `Slot` in place of each tensor."""

    values: dict[str, Any]
    are_keywords: bool

    def filled(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments."""
        given = _mapped(self.values, lambda _, x: tensors[x.name] if isinstance(x, Slot) else x)
        return ([], given) if self.are_keywords else (list(given.values()), {})

    @property
    def numbers(self) -> dict[str, int | float]:
        return {name: x for name, x in self.values.items() if isinstance(x, int | float)}


def taken_apart(function: Function, given: Any) -> tuple[Template, Tensors]:
    """From a dict of keyword arguments, a tuple of positional ones, or one tensor."""
    are_keywords = isinstance(given, Mapping)
    if not are_keywords:
        values = list(given) if isinstance(given, tuple | list) else [given]
        given = dict(zip(_parameter_names(function, len(values)), values, strict=True))
    tensors = {}

    def to_slot(name: str, value: object) -> object:
        if not isinstance(value, torch.Tensor | np.ndarray):
            return value
        tensors[name] = any_tensor(value).detach()
        return Slot(name)

    return Template(_mapped(dict(given), to_slot), are_keywords), tensors


def _mapped(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """The second tensor of a list `scales` is named `scales_1`."""
    prefix = name and f"{name}_"
    if type(value) is dict:
        return {key: _mapped(each, change, f"{prefix}{key}") for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(each, change, f"{prefix}{n}") for n, each in enumerate(value))
    return change(name, value)


def _parameter_names(function: Function, count: int) -> list[str]:
    names = [f"input{number}" for number in range(count)]
    # Torch's own functions have no signature.
    with suppress(ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names[: len(named)] = named[:count]
    return names


def name_of_function(function: Function) -> str:
    """A module goes by its class, and a `functools.partial` by its function."""
    named = getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__)).strip("<>")


def called(function: Function, template: Template, tensors: Mapping[str, Any]) -> Tensors:
    """What it returns, by the keys of its dict or the variables of its `return` statement."""
    positional, keywords = template.filled(tensors)
    returned = function(*positional, **keywords)
    if isinstance(returned, Mapping):
        named = {str(name): each for name, each in returned.items()}
    else:
        values = list(_flattened(returned))
        plain = [f"output{n}" for n in range(len(values))] if values[1:] else ["output"]
        own = _returned_variables(inspect.unwrap(getattr(function, "forward", function)))
        spelt = [name or other for name, other in zip(own, plain, strict=False)]
        is_usable = len(own) == len(values) == len(set(spelt))
        named = dict(zip(spelt if is_usable else plain, values, strict=False))
    results = {}
    for name, each in named.items():
        if isinstance(each, torch.Tensor):
            results[f"{name}_out" if name in tensors else name] = each
        elif each is not None:
            raise InputError(
                f"the function's {name} is {type(each).__name__}; return only tensors."
            )
    return results


def _flattened(returned: object) -> Iterator[object]:
    if isinstance(returned, tuple | list):
        for each in returned:
            yield from _flattened(each)
    else:
        yield returned


def _returned_variables(function: Function) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return _variables_in(code) if code and code.co_name != "<lambda>" else ()


@lru_cache(maxsize=256)
def _variables_in(code: Any) -> tuple[str, ...]:
    """Of a function that ends in its only `return`. An expression there has no name."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):
        return ()
    returns = [each.value for each in ast.walk(definition) if isinstance(each, ast.Return)]
    if len(returns) != 1:
        return ()
    parts = returns[0].elts if isinstance(returns[0], ast.Tuple) else returns
    names = map(_variable_of, parts)
    return tuple(name if name in code.co_varnames else "" for name in names)


def _variable_of(expression: ast.expr | None) -> str:
    """`codes.flatten(-2)` is still `codes`."""
    match expression:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Attribute(value=inner, attr=method)) if method in _RESHAPES:
            return _variable_of(inner)
    return ""
