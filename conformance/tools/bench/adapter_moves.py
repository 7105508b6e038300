"""Keeping the copies and fills of a shipped adapter out of its library's time."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bitparity.conformance.adapters import libraries
from bitparity.conformance.tools.bench.job import Call

_MOVES_DATA = {
    *("clone", "contiguous", "pad", "stack", "cat", "repeat_interleave", "arange"),
    *(
        form.format(fill)
        for fill in ("zeros", "ones", "full")
        for form in ("{}", "{}_like", "new_{}")
    ),
}
# An engine calls these when it loads a model, but an adapter must on every call.
_PACKS_WEIGHTS = {"machete_prepack_B"}


class MovesMadeOnce(TorchFunctionMode):
    """Each later call gets the tensors that the adapter's copies and fills gave the first one.

    The library's own are left alone, but for its packing of weights.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._position = call, 0
        self.made: list[object] = []
        self()

    def __call__(self) -> object:
        self._position = 0
        with self:
            return self._call()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or not _is_made_once(getattr(func, "__name__", "")):
            return func(*args, **(kwargs or {}))
        if self._position == len(self.made):
            self.made.append(func(*args, **(kwargs or {})))
        self._position += 1
        return self.made[self._position - 1]


def _is_made_once(name: str) -> bool:
    return name in _PACKS_WEIGHTS or (name in _MOVES_DATA and _is_called_by_an_adapter())


def _is_called_by_an_adapter() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller: str = next(m for m in modules if m != __name__ and not m.startswith("torch."))
    return caller.startswith(libraries.__name__)
