"""Calls whose matrices are views: the same values, elsewhere in memory."""

from collections.abc import Callable
from itertools import count

import torch

from bitparity.conformance.calling.caller import Argument, Caller, fill_bytes
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array

# From rows, columns and the elements in one unit of declared alignment, to the view's row stride,
# column stride and offset, and the rows that lie unused after each matrix of a stack.
Placement = Callable[[int, int, int], tuple[int, int, int, int]]

PLACEMENTS: dict[str, Placement] = {
    "transposed": lambda rows, columns, unit: (1, rows, 0, 0),
    "a slice of wider rows": lambda rows, columns, unit: (columns + 256, 1, 0, 16),
    "every other row": lambda rows, columns, unit: (2 * columns, 1, 0, 0),
    "every other column": lambda rows, columns, unit: (2 * columns, 2, 0, 0),
    "misaligned": lambda rows, columns, unit: (columns, 1, unit, 0),
}
_FILLER = 0x6B


def viewed(placement: Placement) -> Callable[[Caller, Inputs], dict[str, Array]]:
    def call(caller: Caller, inputs: Inputs) -> dict[str, Array]:
        numbers = count()

        def place(argument: Argument) -> Argument:
            if isinstance(argument, tuple) or argument.ndim < 2:
                return argument
            return _place(argument, placement, caller.kernel.alignment, next(numbers))

        return caller.fetch(caller.invoke(caller.arguments(inputs), inputs, place))

    return call


def _place(tensor: torch.Tensor, placement: Placement, alignment: int, number: int) -> torch.Tensor:
    (rows, columns), unit = tensor.shape[-2:], max(alignment // tensor.element_size(), 1)
    row_stride, column_stride, offset, unused_rows = placement(rows, columns, unit)
    if unused_rows:
        # Each argument is cut from a tensor of its own size, so no stride serves for another's.
        row_stride += 16 * unit * number
    # Twice the room, so that a kernel that ignores the strides reads filler and does not fault.
    matrix = max((rows + unused_rows) * row_stride, columns * column_stride)
    leading = [matrix * stride // max(rows * columns, 1) for stride in tensor.stride()[:-2]]
    backing = torch.empty(
        2 * matrix * tensor.shape[:-2].numel() + offset, dtype=tensor.dtype, device=tensor.device
    )
    fill_bytes(backing, _FILLER)
    view = backing.as_strided(tensor.shape, (*leading, row_stride, column_stride), offset)
    as_integers(view).copy_(as_integers(tensor))
    return view
