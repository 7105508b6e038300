"""What the fused contracts share: matrices, with vectors that run along their rows or columns."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from bitparity.conformance.core.legacy import Contract, Port
from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.judging.display import value_line
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.quantized import as_tensor_wide
from bitparity.reports.model.record import Line

Extent = Literal["matrix", "transposed", "rows", "cols", "scalar"]

_SHAPE_TEXTS = {
    "matrix": "[rows, cols]",
    "transposed": "[cols, rows]",
    "rows": "[rows]",
    "cols": "[cols]",
    "scalar": "0-d",
}
_STACKED_ALONG = {"matrix": 0, "transposed": 1, "rows": 0, "cols": None, "scalar": 0}


@dataclass(frozen=True)
class Operand:
    """An input or an output. As an input, a vector is held as a matrix of one row or column."""

    name: str
    extent: Extent
    holds: str

    @property
    def port(self) -> Port:
        return Port(self.name, f"{_SHAPE_TEXTS[self.extent]} {self.holds}")

    def shape(self, rows: int, cols: int) -> Shape:
        shapes = {"matrix": (rows, cols), "transposed": (cols, rows), "rows": (rows,)}
        return (shapes | {"cols": (cols,), "scalar": ()})[self.extent]

    def as_matrix(self, array: Array) -> Array:
        """In a shape that broadcasts against [rows, cols]."""
        if self.extent in ("rows", "cols"):
            return array.reshape((array.size, 1) if self.extent == "rows" else (1, array.size))
        return array.T if self.extent == "transposed" else array


@dataclass(frozen=True, kw_only=True)
class Fused(Contract):
    # An order of summing may depend on the number of rows, unless the kernel declares otherwise.
    batch_invariant: bool = False

    @property
    @abstractmethod
    def takes(self) -> tuple[Operand, ...]: ...

    @property
    @abstractmethod
    def gives(self) -> tuple[Operand, ...]: ...

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return tuple(operand.port for operand in self.takes)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return tuple(operand.port for operand in self.gives)

    @property
    def rows_are_independent(self) -> bool:
        return self.batch_invariant

    @property
    def rows_are_tokens(self) -> bool:
        return all(each.extent != "transposed" for each in self.gives)

    @property
    def stacked_along(self) -> Mapping[str, int | None]:
        return {each.name: _STACKED_ALONG[each.extent] for each in (*self.takes, *self.gives)}

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Contract:
        return replace(self, batch_invariant=declared.get("batch_invariant", False))

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        shape = self.shape_of(inputs)
        return tuple(inputs[each.name].reshape(each.shape(*shape)) for each in self.takes)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = [np.asarray(argument) for argument in arguments]
        self.require_rank(self.takes[0].name, given[0].shape)
        return {
            operand.name: _read(operand, array, given[0].shape)
            for operand, array in zip(self.takes, given, strict=True)
        }

    def stored(self, inputs: Inputs, formats: Mapping[str, Format]) -> dict[str, Storage]:
        shape = self.shape_of(inputs)
        return {
            each.name: Storage(
                format,
                each.shape(*shape),
                of_values=format.bits > 8,
                dense=each.extent == "transposed",
            )
            for each in self.gives
            for format in [formats[each.name]]
        }

    def as_matrix(self, output: str, array: Array) -> Array:
        operand = next((each for each in self.gives if each.name == output), None)
        return array if operand is None else operand.as_matrix(array)

    def operand_lines(self, inputs: Inputs, index: Shape) -> list[Line]:
        """Each input at one element of the matrix."""
        shape = self.shape_of(inputs)
        return [
            value_line(name, np.broadcast_to(array, shape)[index])
            for name, array in inputs.items()
            if array.ndim
        ]


def _read(operand: Operand, array: Array, shape: Shape) -> Array:
    name, wanted = operand.name, operand.shape(*shape)
    if operand.extent == "scalar":
        return as_tensor_wide(name, array, ())
    if array.dtype.name not in VALUE_DTYPES:
        raise WrongSignature(
            f"{name} has dtype {array.dtype}, not one of {', '.join(VALUE_DTYPES)}"
        )
    if array.shape != wanted and array.squeeze().shape != wanted:
        raise WrongSignature(f"{name} has shape {list(array.shape)}, not {list(wanted)}")
    return operand.as_matrix(array.reshape(wanted))
