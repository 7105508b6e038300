"""A user's example: fixed arguments, or a function that makes them in any sizes."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from bitparity.conformance.calling.caller import fill_bytes
from bitparity.conformance.core.options import VALUE_DTYPES, dtype_name
from bitparity.conformance.tracing.examples.arguments import (
    Function,
    Template,
    Tensors,
    name_of_function,
    taken_apart,
)
from bitparity.reference.base.arrays import Shape
from bitparity.reference.base.errors import InputError

_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
# Finite and of a modest size in every float format.
_FILLER = 0x3B


class Example:
    """`sizes` are its keywords whose defaults are positive integers. `dtype` may be one more."""

    def __init__(self, function: Function, given: Any, device: str | None = None) -> None:
        """The tensors are moved to `device`, if there is one."""
        self.function, self.given, self.device = function, given, device
        defaults = _defaults(given) if callable(given) else {}
        self.sizes = {name: n for name, n in defaults.items() if type(n) is int and n > 0}
        self.sizes.pop("seed", None)
        dtype = dtype_name(defaults.get("dtype"))
        self.dtype = dtype if dtype in VALUE_DTYPES else None

    def at(self, shape: Shape, dtype: str | None, seed: int = 0) -> tuple[Template, Tensors]:
        given = self._made(shape, dtype, seed) if callable(self.given) else self.given
        template, tensors = taken_apart(self.function, given)
        return template, {name: each.to(self.device) for name, each in tensors.items()}

    def _made(self, shape: Shape, dtype: str | None, seed: int) -> object:
        keywords: dict[str, Any] = dict(zip(self.sizes, shape, strict=True))
        if self.dtype:
            keywords["dtype"] = getattr(torch, dtype or self.dtype)
        with _seeded(seed), _FillEmpty():
            return self.given(**keywords)


def _defaults(example: Function) -> dict[str, Any]:
    parameters = inspect.signature(example).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if lacking := [each.name for each in named if each.default is each.empty]:
        raise InputError(
            f"the example {name_of_function(example)} has no default for {', '.join(lacking)}; "
            f"give each size its usual value, as in `def inputs(rows=4, cols=4096)`."
        )
    return {each.name: each.default for each in named}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The user's own random streams go on afterwards as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    # An example that draws on a GPU may be the first to use it.
    has_gpu = torch.cuda.is_available()
    with torch.random.fork_rng([torch.cuda.current_device()] if has_gpu else []):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if has_gpu:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class _FillEmpty(TorchFunctionMode):
    """A buffer for the kernel to fill must be the same in every run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _UNINITIALISED:
            fill_bytes(result, 1 if result.dtype == torch.bool else _FILLER)
        return result
