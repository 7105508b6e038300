"""Looking at every GEMM input of a model, whatever its policy logs."""

from collections.abc import Callable, Iterable

import torch

from bitparity.reference.base.errors import InputError

# Takes the layer, "activation", "weight" or "gradient", that tensor as a matrix, and the iteration.
# A weight is [out_features, in_features] in every kind of layer, and comes once a step.
Watcher = Callable[[str, str, torch.Tensor, int], None]


def checked_watchers(given: Iterable[Watcher]) -> list[Watcher]:
    if isinstance(given, Iterable) and all(map(callable, watchers := list(given))):
        return watchers
    raise InputError(
        f"watchers is {given!r}; give a list of callables, such as [TensorSaver(...)]."
    )
