"""The signature of a function, as its example shows it.

A case's inputs are the tensors by name and, under "shape", the example's sizes. From those the
arguments that are no tensors are found again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.frameworks import array_from, numpy_dtype, tensor_from
from bitparity.conformance.core.options import VALUE_DTYPES, dtype_name
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import INT32, SHAPE, Axis, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import Extra, Storage, WrongSignature
from bitparity.conformance.tracing.examples.arguments import Tensors
from bitparity.conformance.tracing.examples.sketch import Outline, Sketch
from bitparity.conformance.tracing.examples.survey import Survey, with_size
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format, get_format

_JUDGED_AS_INT32 = (torch.bool, torch.int16, torch.int32, torch.int64)


def format_for(name: str, dtype: torch.dtype) -> Format:
    """That in which an output of this dtype is judged."""
    if dtype in _JUDGED_AS_INT32:
        return INT32
    if dtype == torch.float64 or dtype.is_complex:
        raise InputError(
            f"the function's {name} is {dtype_name(dtype)}; cast it to the dtype of the kernel's."
        )
    return get_format(numpy_dtype(dtype).name)


@dataclass(frozen=True, kw_only=True)
class _AsReturned(Storage):
    """In the function's own dtype. An argument that is updated has its axes in memory's `order`."""

    returned: DType
    order: Shape

    @cached_property
    def dtype(self) -> DType:
        return self.returned

    def write(self, codes: Array) -> Array:
        typed = codes.astype(self.dtype) if self.format == INT32 else codes.view(self.dtype)
        return typed.transpose(self.order)

    def read(self, name: str, returned: Array) -> tuple[Array, list[Extra]]:
        if returned.ndim == len(self.order):
            returned = returned.transpose(np.argsort(self.order))
        if self.format == INT32:
            if returned.dtype != self.dtype:
                raise WrongSignature(f"{name} has dtype {returned.dtype}, not {self.dtype}")
            returned = np.asarray(returned.astype(np.int64).clip(*INT32.code_range), np.int32)
        return Storage(self.format, self.shape, of_values=self.of_values).read(name, returned)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExampleSignature(Signature):
    survey: Survey

    @staticmethod
    def of(survey: Survey) -> "ExampleSignature":
        first = survey.first
        inputs = [
            Port(name, each.shape, updated=name in first.outputs)
            for name, each in first.inputs.items()
        ]
        outputs = [Port(n, x.shape, format_for(n, x.dtype)) for n, x in first.outputs.items()]
        if survey.names and SHAPE.name in first.tensors:
            raise InputError(f"a tensor is named {SHAPE.name}, as the sizes are; rename it.")

        # The first logical input tells a case's dtype.
        def rank(port: Port) -> tuple[bool, bool, int]:
            own = first.inputs[port.name]
            dtype = dtype_name(own.dtype)
            return dtype != survey.example.dtype, dtype not in VALUE_DTYPES, -own.size

        logical = tuple(sorted(inputs, key=rank))
        main = dtype_name(first.inputs[logical[0].name].dtype)
        return ExampleSignature(
            survey=survey,
            dims=dict(zip(survey.names, survey.units, strict=True)),
            inputs=(*inputs, *([SHAPE] if survey.names else [])),
            outputs=tuple(outputs),
            parts=logical,
            dtypes=VALUE_DTYPES if main == survey.example.dtype else (main,),
        )

    @property
    def experts(self) -> bool:
        return False

    @property
    def not_passed(self) -> tuple[str, ...]:
        return (SHAPE.name,) if self.dims else ()

    @cached_property
    def multiples(self) -> dict[str, int]:
        return dict(self.dims)

    @property
    def takes_values(self) -> bool:
        return self.dtypes[0] in VALUE_DTYPES

    @cached_property
    def tensor_names(self) -> list[str]:
        return list(self.survey.first.inputs)

    def zeroable(self, inputs: Inputs) -> list[str]:
        """Integers may be indices, and a tensor of only positive values is likely a scale."""
        names = (port.name for port in self.logical if _is_data(inputs[port.name]))
        return [n for n in names if len(self.logical) == 1 or not (inputs[n] > 0).all()]

    def call_line(self, outputs: Any, fills_outputs: bool = False) -> str:
        line = super().call_line(outputs, fills_outputs)
        return line.replace(
            ", ".join(self.input_names), ", ".join(self.survey.first.template.values), 1
        )

    def describe_ports(self) -> list[str]:
        survey, lines = self.survey, []
        width = max(map(len, survey.first.tensors))
        for name, each in survey.first.tensors.items():
            shape = ", ".join(self._axis_text(name, axis) for axis in range(len(each.shape)))
            parts = [f"{name:<{width}}  {dtype_name(each.dtype)} [{shape}]"]
            if name in survey.first.inputs and list(each.order) != sorted(each.order):
                parts.append(f"stored with its axes in the order {list(each.order)}")
            lines.append(", ".join(parts + ["updated in place"] * (name in self.updated)))
        return lines

    def axis_names(self, output: str) -> list[str]:
        return [self._axis_text(output, axis) for axis in range(len(self.port(output).axes))]

    def _axis_text(self, name: str, axis: int) -> str:
        survey = self.survey
        dims = [dim for dim, axes in enumerate(survey.axes) if axes.get(name) == axis]
        length = survey.first.tensors[name].shape[axis]
        factor = Fraction(length, math.prod(survey.usual[dim] for dim in dims))
        factors = [survey.names[dim] for dim in dims] + [str(factor.numerator)]
        text = " * ".join(factors[:-1] if dims and factor.numerator == 1 else factors)
        return text if factor.denominator == 1 else f"{text} / {factor.denominator}"

    def shape_of(self, inputs: Inputs) -> Shape:
        return tuple(inputs[SHAPE.name].tolist()) if self.dims else ()

    def with_shape(self, arrays: Inputs, shape: Shape) -> Inputs:
        ordered = {port.name: arrays[port.name] for port in self.logical}
        return ordered | ({SHAPE.name: np.array(shape, np.int64)} if self.dims else {})

    def example_inputs(self, shape: Shape, dtype: str | None, seed: int = 0) -> Inputs:
        """Another seed is used only if it leaves the shapes and the plain arguments as they are."""
        sketch = self._sketch(shape, dtype)
        template, tensors = self.survey.example.at(shape, dtype, seed)
        is_alike = all(tuple(tensors[n].shape) == x.shape for n, x in sketch.inputs.items())
        if seed and not (is_alike and repr(template.values) == repr(sketch.template.values)):
            return self.example_inputs(shape, dtype)
        return self.with_shape({name: array_from(each) for name, each in tensors.items()}, shape)

    def _sketch(self, shape: Shape, dtype: str | None) -> Sketch:
        if sketch := self.survey.sketch(shape, dtype):
            return sketch
        sizes = dict(zip(self.dims, shape, strict=True))
        raise InputError(f"the example or its function raises for {sizes} in {dtype}.")

    def sketch_of(self, inputs: Inputs) -> Sketch:
        return self._sketch(self.shape_of(inputs), inputs[self.logical[0].name].dtype.name)

    def tensors_of(self, inputs: Inputs) -> Tensors:
        """As the function takes them: where the example has them, and with its strides."""
        return {
            name: _restored(tensor_from(self.as_stored(name, inputs[name])).to(each.device), each)
            for name, each in self.survey.first.inputs.items()
        }

    def as_stored(self, name: str, array: Array) -> Array:
        """An argument with its axes in memory's order. What the function returns stays as it is."""
        given = self.survey.first.inputs.get(name)
        return array.transpose(given.order) if given and array.ndim == len(given.order) else array

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        arrays = (self.as_stored(name, inputs[name]) for name in self.tensor_names)
        return (*arrays, *([self.shape_of(inputs)] if self.dims else []))

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given, arrays = self.by_name(arguments), {}
        for name, each in self.survey.first.inputs.items():
            array = np.asarray(given[name]).transpose(np.argsort(each.order))
            arrays[name] = array.view(numpy_dtype(each.dtype)) if array.itemsize == 1 else array
        return self.with_shape(arrays, self.stated_shape(given["shape"]) if self.dims else ())

    def _sketch_for(self, given: Mapping[str, Any]) -> Sketch:
        main = given[self.logical[0].name]
        shape = given[SHAPE.name] if self.dims else ()
        return self.survey.first if main is None else self._sketch(shape, dtype_name(main.dtype))

    def call_arguments(self, given: Sequence[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        named, buffers = self.by_name(given[: len(self.inputs)]), given[len(self.inputs) :]
        template = self._sketch_for(named).template
        tensors = {n: _restored(named[n], each) for n, each in self.survey.first.inputs.items()}
        positional, keywords = template.filled(tensors)
        if template.are_keywords:
            returned = (name for name in self.output_names if name not in self.updated)
            return (), keywords | dict(zip(returned, buffers, strict=False))
        return [*positional, *buffers], keywords

    def launch_sizes(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Also the arguments that are numbers."""
        sizes = zip(self.dims, arguments.get(SHAPE.name, ()), strict=True)
        return dict(sizes) | self._sketch_for(arguments).template.numbers

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        stored: dict[str, Storage] = {}
        for name, each in self.sketch_of(inputs).outputs.items():
            format, given = format_for(name, each.dtype), self.survey.first.inputs.get(name)
            stored[name] = _AsReturned(
                format,
                each.shape,
                of_values=format.bits > 8,
                returned=numpy_dtype(each.dtype),
                order=given.order if given else tuple(range(len(each.shape))),
            )
        return stored

    def elements_in(self, shape: Shape) -> int:
        return self.survey.elements(shape)

    def work_in(self, shape: Shape) -> int:
        return round(self.survey.work(shape))

    def along(self, dim: int) -> dict[str, tuple[int, Axis]]:
        axes = self.survey.axes[dim].items()
        own = Axis(self.survey.names[dim])
        return {name: (at, own) for name, at in axes if name in self.tensor_names}

    def repeat_axis(self, name: str) -> int | None:
        if name == SHAPE.name:
            return 0
        axis, given = self.survey.axes[0].get(name), self.survey.first.inputs.get(name)
        return given.order.index(axis) if given and axis is not None else axis

    def steps(self, shape: Shape) -> Shape:
        return self.survey.units

    def as_matrix(self, output: str, array: Array) -> Array:
        return array

    def in_bands(self, inputs: Inputs, dim: int, bands: int, picks: Array) -> Inputs:
        shape = self.shape_of(inputs)
        taken = super().in_bands(inputs, dim, bands, picks)
        return self.with_shape(taken, with_size(shape, dim, shape[dim] // bands * len(picks)))

    def cropped(self, inputs: Inputs, dim: int, part: slice) -> Inputs:
        """Indices come anew from the example, so they stay valid. It may refuse to be cropped."""
        shape, dtype = self.shape_of(inputs), inputs[self.logical[0].name].dtype.name
        start, stop, _ = part.indices(shape[dim])
        smaller, unit = with_size(shape, dim, stop - start), self.survey.units[dim]
        if not self.survey.sketch(smaller, dtype):
            return inputs
        if dim == self.survey.rows:
            picks = np.arange(start // unit, stop // unit)
            return self.in_bands(inputs, dim, shape[dim] // unit, picks)
        result = self.example_inputs(smaller, dtype)
        for name in filter(lambda name: _is_data(inputs[name]), self.tensor_names):
            had, wanted = inputs[name].shape, result[name].shape
            if len(had) == len(wanted) and all(map(int.__le__, wanted, had)):
                starts = (
                    min(n * start // shape[dim], n - m) for n, m in zip(had, wanted, strict=True)
                )
                window = tuple(slice(at, at + m) for at, m in zip(starts, wanted, strict=True))
                result[name] = np.array(inputs[name][window])
        return result


def _is_data(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def _restored(stored: Any, like: Outline) -> Any:
    """From memory's order of axes to the example's, and from bytes to a dtype that NumPy lacks."""
    if stored is None:
        return None
    back = np.argsort(like.order).tolist()
    if not isinstance(stored, torch.Tensor):
        return stored.transpose(back)
    typed = stored.view(like.dtype) if stored.dtype == torch.uint8 != like.dtype else stored
    return typed if back == sorted(back) else typed.permute(back)
