"""A contract's named dimensions and its ports, from which every shape follows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.core.plan import Inputs, take_bands
from bitparity.conformance.core.ports import ANY_SHAPE, SHAPE, Axis, Port, Sizes
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.reference.base.arrays import Array, Shape, ceil_div

Given = TypeVar("Given")


@dataclass(frozen=True, kw_only=True, eq=False)
class Signature:
    """What a kernel takes and returns.

    `dims` names the sizes of a problem, each with what it must be a multiple of. A problem's
    *shape* lists them in that order.

    Cases hold *logical* inputs: unpacked and row-major, with one array for each input port. Where a
    kernel's arguments join or split those arrays, `parts` describes the logical ones, and a
    subclass converts between the two.
    """

    dims: Mapping[str, int] = field(default_factory=lambda: {"rows": 1, "cols": 1})
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parts: tuple[Port, ...] = ()
    # Those that a kernel may declare.
    dtypes: tuple[str, ...] = VALUE_DTYPES
    # How many of the first inputs hold the data, which shrinking sets to zero.
    operands: int = 1
    # Whether [batch, seq] may stand for the first dimension.
    rows_are_tokens: bool = False
    returns_dict: bool = False
    # The labels of comparisons that show a part of an output along other axes.
    views: tuple[str, ...] = ()
    # The input that is repeated past 2**31 elements, if not the first.
    large_input: str | None = None

    def for_experts(self, experts: bool = True) -> Self:
        """The same for a stack of problems, if `experts`: every port gains a first axis."""

        def stacked(ports: tuple[Port, ...]) -> tuple[Port, ...]:
            return tuple(
                port if port is SHAPE else replace(port, axes=("experts", *port.axes))
                for port in ports
            )

        if not experts:
            return self
        return replace(
            self,
            dims={"experts": 1, **self.dims},
            inputs=stacked(self.inputs),
            outputs=stacked(self.outputs),
            parts=stacked(self.parts),
            rows_are_tokens=False,
        )

    @cached_property
    def logical(self) -> tuple[Port, ...]:
        arrays = (port for port in self.inputs if port.name != SHAPE.name)
        return self.parts or tuple(replace(port, name=port.held_as or port.name) for port in arrays)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def not_passed(self) -> tuple[str, ...]:
        """The inputs that only describe a case, and that the kernel does not get."""
        return ()

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    @cached_property
    def updated(self) -> list[str]:
        """The outputs that are read back from the arguments."""
        return [port.name for port in self.inputs if port.updated]

    def port(self, name: str) -> Port:
        """The output of that name, or else the input."""
        return next(port for port in (*self.outputs, *self.inputs) if port.name == name)

    def axis_names(self, output: str) -> list[str]:
        """Empty if the output may have any shape."""
        axes = self.port(output).axes
        return [
            f"{axis.dim} block" if isinstance(axis, Axis) and axis.per > 1 else str(axis)
            for axis in (() if axes == ANY_SHAPE else axes)
        ]

    @property
    def experts(self) -> bool:
        return "experts" in self.dims

    @cached_property
    def multiples(self) -> dict[str, int]:
        """`dims` without the experts: the sizes that a kernel's declarations speak of."""
        return {name: multiple for name, multiple in self.dims.items() if name != "experts"}

    @property
    def shape_multiple(self) -> tuple[int, int]:
        """What the rows and columns of the first input are multiples of."""
        each = list(self.multiples.values()) or [1]
        return each[0], each[-1]

    @property
    def any_rank(self) -> bool:
        return self.logical[0].axes == ANY_SHAPE

    @property
    def takes_values(self) -> bool:
        """Whether a kernel is tried on each dtype that it declares."""
        return self.logical[0].format is None

    def __str__(self) -> str:
        return self.call_line(self.output_names)

    def call_line(self, outputs: Iterable[str], fills_outputs: bool = False) -> str:
        """As "(x, scale) -> codes", for a kernel with these outputs."""
        returned = [name for name in outputs if name not in self.updated]
        taken = [*self.input_names, *(returned if fills_outputs else ())]
        result = "dict" if self.returns_dict else ", ".join(returned)
        result = "None" if fills_outputs or not returned else result
        return f"({', '.join(taken)}) -> {f'({result})' if ',' in result else result}"

    def describe_ports(self) -> list[str]:
        ports = {port.name: port for port in (*self.outputs, *self.inputs)}
        names = dict.fromkeys((*self.input_names, *self.output_names))
        width = max(map(len, names))
        return [f"{name:<{width}}  {ports[name].describe()}" for name in names]

    def cuda_names(self, outputs: Iterable[str]) -> list[str]:
        """The inputs and these outputs, as CUDA source and launch lines spell them."""
        inputs, outputs = self.input_names, (n for n in outputs if n not in self.updated)
        spelt = (f"{n}_out" if n in inputs else n.replace("%", "_percent") for n in outputs)
        return [*inputs, *spelt]

    def launch_sizes(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        """For a launch line: the sizes that no single argument's shape shows."""
        return {}

    def by_name(self, arguments: Iterable[Given]) -> dict[str, Given]:
        return dict(zip(self.input_names, arguments, strict=True))

    def call_arguments(self, given: Sequence[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A kernel's positional and keyword arguments, from one for each port and buffer."""
        return given, {}

    def shape_of(self, inputs: Inputs) -> Shape:
        if self.any_rank:
            return inputs[self.logical[0].name].shape
        return tuple(inputs[name].shape[at] for name, at in self._measures)

    @cached_property
    def _measures(self) -> list[tuple[str, int]]:
        """For each dimension, an input and an axis of exactly that length."""
        return [
            next((name, at) for name, (at, axis) in self.along(n).items() if axis == Axis(dim))
            for n, dim in enumerate(self.dims)
        ]

    def sizes(self, shape: Shape) -> Sizes:
        return {...: shape} if self.any_rank else dict(zip(self.dims, zip(shape), strict=True))

    def elements_in(self, shape: Shape) -> int:
        """Of the largest port in a problem of this shape, before any packing."""
        if self.any_rank:
            return math.prod(shape)
        sizes = dict(zip(self.dims, shape, strict=True))
        ports = (*self.logical, *self.outputs)
        return max(math.prod(sizes[dim] for dim in port.dims) for port in ports)

    def along(self, dim: int) -> dict[str, tuple[int, Axis]]:
        """The logical inputs that run along a dimension, each with its axis for that."""
        if self.any_rank:
            return {p.name: (dim, Axis("")) for p in self.logical if p.axes == ANY_SHAPE}
        found = {port.name: port.axis_along(list(self.dims)[dim]) for port in self.logical}
        return {name: axis for name, axis in found.items() if axis}

    def steps(self, shape: Shape) -> Shape:
        """For each dimension, the least by which a problem can be cut down."""
        own = (*[1] * len(shape), *self.dims.values())[len(self.dims) :]
        return tuple(
            math.lcm(multiple, *(axis.per for _, axis in self.along(dim).values()))
            for dim, multiple in enumerate(own)
        )

    def cropped(self, inputs: Inputs, dim: int, part: slice) -> Inputs:
        """The inputs for a part of one dimension. Indices and counts along it stay valid."""
        start, stop, _ = part.indices(self.shape_of(inputs)[dim])
        result = dict(inputs)
        for name, (at, axis) in self.along(dim).items():
            kept = slice(start // axis.per * axis.times, ceil_div(stop, axis.per) * axis.times)
            result[name] = inputs[name][(slice(None),) * at + (kept,)].copy()
        name = "" if self.any_rank else list(self.dims)[dim]
        for port in self.logical:
            if port.counts == name:
                result[port.name] = result[port.name].clip(start, stop) - start
            elif port.indexes and port.indexes.dim == name:
                first, end = start // port.indexes.per, ceil_div(stop, port.indexes.per)
                indices = result[port.name]
                # A negative index marks a slot that is skipped.
                moved = (indices - first) % max(end - first, 1)
                result[port.name] = np.where(indices < 0, indices, moved)
        return result

    def zeroable(self, inputs: Inputs) -> list[str]:
        """The inputs whose elements shrinking may set to zero."""
        return list(inputs)[: self.operands]

    def taken(self, inputs: Inputs, dim: int, picks: Array) -> Inputs:
        """The inputs for these places along one dimension, which come in whole blocks."""
        return inputs | {
            name: inputs[name].take(picks[:: axis.per] // axis.per, axis=at)
            for name, (at, axis) in self.along(dim).items()
        }

    def in_bands(self, inputs: Inputs, dim: int, bands: int, picks: Array) -> Inputs:
        """The inputs for these of the `bands` equal parts of a dimension."""
        along = self.along(dim).items()
        return inputs | {n: take_bands(inputs[n], at, bands, picks) for n, (at, _) in along}

    def repeat_axis(self, name: str) -> int | None:
        """Where a port's memory grows with the first dimension. None for a sum over that."""
        port = self.port(name)
        if self.any_rank or not port.dims:
            return 0
        found = port.axis_along(next(iter(self.dims)))
        return found and (len(port.axes) - 1 - found[0] if port.transposed else found[0])

    def index_step(self, name: str, inputs: Inputs) -> int:
        """What an index grows by from one repeat of a call to the next, unless it is negative."""
        return 0

    def work_in(self, shape: Shape) -> int:
        """What the time of a call grows with."""
        return math.prod(shape)

    def as_matrix(self, output: str, array: Array) -> Array:
        """An array of an output's shape, turned to lie along the problem's rows and columns."""
        if self.any_rank or len(self.dims) > 2 or output not in self.output_names:
            return array
        own = self.port(output).dims
        if len(own) == array.ndim == 1:
            return array.reshape([array.size if dim in own else 1 for dim in self.dims])
        return array.T if own == list(self.dims)[::-1] else array

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        """How each output of a call sits in memory."""
        sizes, first = self.sizes(self.shape_of(inputs)), self.logical[0].name
        return {
            port.name: port.storage(sizes, inputs[port.like or first].dtype)
            for port in self.outputs
        }

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        """What the kernel is given."""
        shape = self.shape_of(inputs)
        return tuple(
            shape
            if port.name == SHAPE.name
            else port.argument(inputs[port.held_as or port.name], self.sizes(shape))
            for port in self.inputs
        )

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        """The inverse of `arguments`, for a call that somebody else made.

        The first argument along a dimension sets its size, and the others must agree.
        """
        given, inputs = self.by_name(arguments), {}
        sizes = self.sizes(self.stated_shape(given.pop("shape"))) if "shape" in given else {}
        for port in (port for port in self.inputs if port.name in given):
            argument = np.asarray(given[port.name])
            if port.format is None and argument.dtype.name not in self.dtypes:
                raise WrongSignature(
                    f"{port.name} has dtype {argument.dtype}, not one of {', '.join(self.dtypes)}"
                )
            if not sizes.keys() >= {*(ANY_SHAPE if port.axes == ANY_SHAPE else port.dims)}:
                sizes = port.sizes_in(argument) | sizes
            inputs[port.held_as or port.name] = port.read(argument, sizes)
        return inputs

    def stated_shape(self, shape: Sequence[int]) -> Shape:
        given = np.asarray(shape)
        if given.shape != (len(self.dims),) or given.dtype.kind not in "iu" or given.min() < 0:
            raise WrongSignature(f"shape is {given.tolist()}, not [{', '.join(self.dims)}]")
        return tuple(given.tolist())
