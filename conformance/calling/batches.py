"""[batch, seq, hidden] in place of [rows, cols], as an engine's layers pass it."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array, Shape

Tensor = TypeVar("Tensor", torch.Tensor, Array)


def batch_and_seq(contract: Contract, inputs: Inputs) -> Shape:
    rows = contract.signature.shape_of(inputs)[0]
    batch = next((n for n in (2, 3, 5, 7) if rows and rows % n == 0), 1)
    return batch, rows // batch


def in_batches(tensor: torch.Tensor, name: str, contract: Contract, leading: Shape) -> torch.Tensor:
    """A view, if that port runs along the rows."""
    has_rows = tensor.shape[:1] == (leading[0] * leading[1],)
    along_rows = has_rows and contract.signature.repeat_axis(name) == 0
    return torch.unflatten(tensor, 0, leading) if along_rows else tensor


def as_rows(tensors: Mapping[str, Tensor], leading: Shape) -> dict[str, Tensor]:
    """Those that start with these axes get one axis of rows in their place."""
    rows = torch.Size(leading).numel()
    return {
        name: each.reshape(rows, *each.shape[len(leading) :])
        if tuple(each.shape[: len(leading)]) == leading
        else each
        for name, each in tensors.items()
    }
