"""What running a function on its example in a few sizes shows about all sizes.

That is: what each size must be a multiple of, which axes follow it, whether its rows are
independent, and how the work grows.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.core.declarations import UNLIMITED, for_each_size
from bitparity.conformance.tracing.examples.arguments import Tensors, name_of_function
from bitparity.conformance.tracing.examples.example import Example
from bitparity.conformance.tracing.examples.sketch import Sketch, run, sketched
from bitparity.conformance.tracing.lines import raised_at
from bitparity.reference.base.arrays import Array, Shape, round_up
from bitparity.reference.base.errors import InputError

PLAIN_ELEMENTS = 1 << 15
# What tracing an operator costs, in elements. It counts where a loop makes more of them.
_STEP_COST = 1 << 16
_MOST_PLAIN_WORK = 1 << 22
_LEAST_PLAIN_ROWS = 8
_PROBED_BANDS = 8
_ROWS = [
    re.compile(each, re.IGNORECASE) for each in ("rows|tokens|^[mt]$", "seq.*len|^seq$", "batch")
]


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


class Survey:
    """A shape lists the example's sizes. `declared` holds a kernel's keywords, as they were given.

    The function is not traced here, so it may be a kernel; then `counts_steps` must be off.
    """

    def __init__(self, example: Example, declared: Mapping[str, Any], counts_steps: bool) -> None:
        self.function, self.example = example.function, example
        self._counts_steps = counts_steps
        self.names = list(self.example.sizes)
        # The dimension that counts the rows.
        named = (n for each in _ROWS for n, name in enumerate(self.names) if each.search(name))
        self.batch = next(named, 0)
        self._multiples, self.limits = (
            for_each_size(key, declared[key], self.names)
            if key in declared
            else (default,) * len(self.names)
            for key, default in (("multiple_of", 1), ("max_shape", UNLIMITED))
        )
        self.usual = self.fitted(self.example.sizes.values(), self._multiples)
        self._sketches: dict[tuple[Shape, str | None], Sketch | None] = {}
        self.first, self.infinite = self._first_run()

    def _first_run(self) -> tuple[Sketch, set[str]]:
        """Also names the outputs that hold infinities even for the example, as masked scores do."""
        try:
            arguments = self.example.at(self.usual, None)
        except Exception as error:
            raise InputError(raised_at("The example", error)) from error
        try:
            sketch, outputs = sketched(self.function, *arguments, self._counts_steps)
        except InputError:
            raise
        except Exception as error:
            raise InputError(raised_at("The function", error)) from error
        if not sketch.inputs or not sketch.outputs:
            name = name_of_function(self.function)
            raise InputError(f"{name} must take a tensor, and return or change one.")
        for name, each in outputs.items():
            if each.dtype == torch.int64 and not torch.equal(each, each.int().long()):
                raise InputError(f"the function's {name} does not fit int32; return it in halves.")
        self._sketches[self.usual, self.example.dtype] = sketch
        floats = {name: each for name, each in outputs.items() if each.element_size() > 1}
        return sketch, {name for name, each in floats.items() if each.isinf().any()}

    def fitted(self, sizes: Iterable[int], units: Shape) -> Shape:
        """Rounded up to `units`, and cut to what the kernel takes."""
        each = zip(sizes, units, self.limits, strict=True)
        return tuple(
            min(round_up(n, unit), max(most - most % unit, unit)) for n, unit, most in each
        )

    def _exact_sketch(self, shape: Shape, dtype: str | None = None) -> Sketch | None:
        """None if the example or the function raises, or gives other tensors than it first did."""
        key = shape, self.example.dtype and (dtype or self.example.dtype)
        if key not in self._sketches:
            try:
                arguments = self.example.at(*key)
                sketch = sketched(self.function, *arguments, self._counts_steps)[0]
                is_alike = list(sketch.tensors) == list(self.first.tensors)
                self._sketches[key] = sketch if is_alike else None
            except Exception:
                self._sketches[key] = None
        return self._sketches[key]

    def sketch(self, shape: Shape, dtype: str | None = None) -> Sketch | None:
        """Where rows are independent, two bands of them tell of any number."""
        if self.rows is None or shape[self.rows] <= (few := 2 * self.units[self.rows]):
            return self._exact_sketch(shape, dtype)
        small = self._exact_sketch(with_size(shape, self.rows, few), dtype)
        if small is None:
            return None
        outlines, rows = small.tensors, shape[self.rows]
        for name, axis in self.axes[self.rows].items():
            own = outlines[name].shape
            outlines[name] = outlines[name]._replace(
                shape=with_size(own, axis, own[axis] * rows // few)
            )
        inputs, outputs = ({n: outlines[n] for n in each} for each in (small.inputs, small.outputs))
        return replace(small, inputs=inputs, outputs=outputs)

    @cached_property
    def _small(self) -> Shape:
        """The usual shape, cut down if it is large, so that probing is quick."""
        shape = self.usual
        for dim in sorted(range(len(shape)), key=lambda dim: (dim != self.batch, -shape[dim])):
            least = max(_LEAST_PLAIN_ROWS if dim == self.batch else 256, self._multiples[dim])
            while shape[dim] >= 2 * least and self._largest_input(shape) > 2 * PLAIN_ELEMENTS:
                # A big step first, since each try runs the function.
                sizes = (max(shape[dim] // by, least) for by in (16, 2))
                fewer = (with_size(shape, dim, round_up(n, self._multiples[dim])) for n in sizes)
                if not (found := next(filter(self._exact_sketch, fewer), None)):
                    break
                shape = found
        return shape

    def _largest_input(self, shape: Shape) -> int:
        sketch = self._exact_sketch(shape)
        return max(each.size for each in sketch.inputs.values()) if sketch else 0

    @cached_property
    def units(self) -> Shape:
        """What the example, the function and the kernel need each size to be a multiple of."""
        shape, units = self._small, list(self._small)
        others = [dim for dim in range(len(shape)) if dim != self.batch]
        # Beside even sizes, a view in blocks may take a ragged one. So each is made an odd number
        # of its units as that is found, and the first is probed again.
        for dim in [self.batch, *others, *[self.batch] * bool(others)] if shape else ():
            unit = units[dim] = self._unit_of(dim, with_size(shape, dim, self._small[dim]))
            odd = with_size(shape, dim, (self._small[dim] // unit - 1 | 1) * unit)
            shape = odd if self._exact_sketch(odd) else shape
        return tuple(units)

    def _unit_of(self, dim: int, shape: Shape) -> int:
        size = shape[dim]
        for unit in (math.lcm(1 << power, self._multiples[dim]) for power in range(11)):
            sizes = [n for n in (size + unit, 2 * size + unit) if n <= self.limits[dim]]
            tries = (with_size(shape, dim, n) for n in sizes or [size - unit])
            if unit < size and size % unit == 0 and all(map(self._exact_sketch, tries)):
                return unit
        return size

    @cached_property
    def _neighbours(self) -> list[tuple[int, Sketch] | None]:
        """For each dimension, another size of it and the sketch there."""
        found = []
        for dim, (size, unit) in enumerate(zip(self._small, self.units, strict=True)):
            sizes = (n for n in (2 * size, size + unit, size - unit) if 0 < n <= self.limits[dim])
            pairs = ((n, self._exact_sketch(with_size(self._small, dim, n))) for n in sizes)
            found.append(next(((n, sketch) for n, sketch in pairs if sketch), None))
        return found

    @property
    def _base(self) -> Sketch:
        return self._exact_sketch(self._small) or self.first

    @cached_property
    def axes(self) -> list[dict[str, int]]:
        """For each dimension, the tensors that have one axis in proportion to it."""
        found: list[dict[str, int]] = [{} for _ in self.names]
        for dim, neighbour in enumerate(self._neighbours):
            for name, outline in self._base.tensors.items() if neighbour else ():
                assert neighbour is not None
                size, other = neighbour[0], neighbour[1].tensors[name].shape
                for axis, length in enumerate(outline.shape):
                    scaled, rest = divmod(length * size, self._small[dim])
                    if length and not rest and other == with_size(outline.shape, axis, scaled):
                        found[dim][name] = axis
        return found

    @cached_property
    def rows(self) -> int | None:
        """`batch`, if each part of the outputs follows from that part of the inputs along it."""
        return self.batch if self.names and self._is_independent(self.batch) else None

    def _is_independent(self, dim: int) -> bool:
        base, neighbour, axes = self._base, self._neighbours[dim], self.axes[dim]
        if not neighbour or repr(neighbour[1].template.values) != repr(base.template.values):
            return False
        others = neighbour[1].tensors
        if not axes.keys() >= base.outputs.keys() or any(
            each.shape != others[name].shape
            for name, each in base.tensors.items()
            if name not in axes
        ):
            return False
        shape = with_size(self._small, dim, _PROBED_BANDS * self.units[dim])
        if shape[dim] > self.limits[dim] or self.work(shape) > 16 * _MOST_PLAIN_WORK:
            return False
        try:
            template, tensors = self.example.at(shape, None)
            tensors = {name: _stirred(each) for name, each in tensors.items()}
            whole = run(self.function, template, tensors)
            # Each leaves out half of the bands, and puts the others in new places.
            for picks in ([5, 3, 3, 7, 1, 5, 7, 1, 1, 3, 5], [6, 0, 4, 2, 0]):
                part = run(self.function, template, _bands(tensors, axes, picks))
                wanted = _bands(whole, axes, picks)
                if not all(
                    torch.equal(as_integers(part[n]), as_integers(wanted[n])) for n in whole
                ):
                    return False
        except Exception:
            return False
        return True

    @cached_property
    def _growth(self) -> tuple[Array, Array]:
        """The cost of each step in the small shape, and its exponent in each size."""
        base = np.array([*self._base.steps, _STEP_COST * len(self._base.steps)], float).clip(1)
        exponents, ports = np.zeros((len(base), len(self.names))), len(self._base.tensors)
        for dim, neighbour in enumerate(self._neighbours):
            if neighbour:
                size, steps = neighbour[0], neighbour[1].steps
                other = np.array([*steps, _STEP_COST * len(steps)], float).clip(1)
                # Under a loop the steps do not pair off, so they all grow as their sum does.
                ratios = np.full(len(base), other[:-1].sum() / base[:-1].sum())
                paired = len(base) if len(other) == len(base) else ports
                ratios[:paired], ratios[-1] = other[:paired] / base[:paired], other[-1] / base[-1]
                exponents[:, dim] = np.log(ratios) / math.log(size / self._small[dim])
        # The steps outside a loop would make it seem to grow more slowly than it does.
        exponents[-1] = np.ceil(exponents[-1] - 1e-9)
        return base, exponents

    def _costs(self, shape: Shape) -> Array:
        base, exponents = self._growth
        factors = np.divide(shape, self._small) ** exponents.clip(0)
        return np.asarray(base * factors.prod(axis=1))

    def work(self, shape: Shape) -> float:
        """About how many elements the function makes in all, and the cost of any more steps."""
        costs, usual_steps = self._costs(shape), self._growth[0][-1]
        return float(costs[:-1].sum() + max(costs[-1] - usual_steps, 0))

    def elements(self, shape: Shape) -> int:
        """Of the largest input or output, without making it."""
        return round(float(self._costs(shape)[: len(self._base.tensors)].max()))

    @cached_property
    def plain(self) -> Shape:
        """A small shape, with enough rows for rare values to turn up."""
        shape, dim = self._small, self.batch
        if not shape:
            return shape
        growing = [name for name in self.axes[dim] if name in self._base.inputs]
        size = max((self._base.inputs[name].size for name in growing), default=PLAIN_ELEMENTS)
        while size < PLAIN_ELEMENTS or shape[dim] < _LEAST_PLAIN_ROWS:
            more = with_size(shape, dim, 2 * shape[dim])
            is_too_much = more[dim] > self.limits[dim] or self.work(more) > _MOST_PLAIN_WORK
            if is_too_much or not self.sketch(more):
                break
            shape, size = more, 2 * size
        return shape


def _stirred(tensor: torch.Tensor) -> torch.Tensor:
    """An example's zeros or ones would hide that one row depends on another."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + noise.to(tensor)


def _bands(tensors: Tensors, axes: Mapping[str, int], picks: list[int]) -> Tensors:
    def picked(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        parts = as_integers(tensor).chunk(_PROBED_BANDS, axis)
        return torch.cat([parts[n] for n in picks], axis).view(tensor.dtype)

    return {n: picked(each, axes[n]) if n in axes else each for n, each in tensors.items()}
