"""TEMPORARY: the old interface on top of the new one, until every operation is converted."""

# mypy: ignore-errors
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from bitparity.conformance.core import contract as new
from bitparity.conformance.core import ports
from bitparity.conformance.core.codes import codes_at, differs, outside
from bitparity.conformance.core.contract import (
    VALUE_CHECKS,
    Outputs,
    Reach,
)
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of, ceil_div
from bitparity.reference.base.errors import whole_number
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import Format

Given = TypeVar("Given")


@dataclass(frozen=True)
class Port:
    name: str
    description: str
    in_place: bool = False
    layout = held_as = format = None

    def describe(self):
        return self.description


class OldOptions(dict):
    defaults: dict = {}

    def changed(self):
        return dict(self)

    def values(self):
        return {**self.defaults, **self}


class OldSignature(Signature):
    def __init__(self, old):
        outs = {p.name for p in old.output_ports}
        vars(self).update(
            old=old,
            dims={**({"experts": 1} if old.experts else {}), **old.sizes},
            inputs=tuple(replace(p, in_place=p.name in outs) for p in old.input_ports),
            outputs=old.output_ports,
            parts=(),
            dtypes=old.dtypes,
            operands=old.operands,
            rows_are_tokens=old.rows_are_tokens,
            returns_dict=old.name.startswith("stats"),
            _along={},
        )

    any_rank = property(lambda self: self.old.elementwise)
    takes_values = property(lambda self: self.old.takes_values)
    logical = property(lambda self: [Port(n, "") for n in self._sample(0, 1)])

    def shape_of(self, inputs):
        return self.old.shape_of(inputs)

    def elements_in(self, shape):
        return self.old.elements_in(shape)

    def _sample(self, dim, n):
        return self.old.ordinary(
            tuple(
                m * (256 if k != "experts" else 1) // math.gcd(m, 256) * (n if i == dim else 1)
                for i, (k, m) in enumerate(self.dims.items())
            ),
            np.dtype("f2"),
        )

    def along(self, dim):
        if self.any_rank:
            return {"x": (dim, ports.Axis(""))}
        if dim not in self._along:
            a, b = self._sample(dim, 1), self._sample(dim, 2)
            size = self.shape_of(a)[dim]
            self._along[dim] = {
                n: (at, ports.Axis("", max(size // x, 1)))
                for n in a
                for at, (x, y) in enumerate(zip(a[n].shape, b[n].shape))
                if x != y
            }
        return self._along[dim]

    def steps(self, shape):
        return tuple(
            c.unit for c in self.old.cuts({"x": np.broadcast_to(0, shape)}, self.old.grain)
        )

    def cropped(self, inputs, dim, part):
        return self.old.cuts(inputs, self.old.grain)[dim].crop(inputs, part)

    def repeat_axis(self, name):
        return self.old.stacked_along.get(name, 0)

    def as_matrix(self, output, array):
        return self.old.as_matrix(output, array)

    def storage(self, inputs):
        return self.old.storage(inputs)

    def arguments(self, inputs):
        return self.old.arguments(inputs)

    def inputs_from(self, arguments):
        return self.old.inputs_from(arguments)


@dataclass(frozen=True, kw_only=True)
class Contract(new.Contract):
    """An operation with its options chosen: a signature, inputs, a reference and its acceptance.

    Inputs are held in logical form, unpacked and row-major, and the first has the shape of the
    whole problem. That lets one shrinker cut down the inputs of every contract.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)
    experts: bool = False

    # Whether the first input holds values, so that a kernel is tried on each dtype it declares.
    takes_values: ClassVar[bool] = True
    # Whether each element is handled alone, so that any rank will do.
    elementwise: ClassVar[bool] = False
    # How many of the first inputs hold the data, which shrinking sets to zero.
    operands: ClassVar[int] = 1

    @cached_property
    def signature(self):
        return OldSignature(self)

    def allowed(self, inputs, observed):
        raise NotImplementedError

    @property
    def reach(self):
        return replace(
            self.old_reach, batch_invariant=self.rows_are_independent, can_repeat_rows=self.stacks
        )

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those that a kernel may declare."""
        return VALUE_DTYPES

    @property
    def value_checks(self) -> tuple[str, ...]:
        """Those of `VALUE_CHECKS` for which it has fixed inputs."""
        return VALUE_CHECKS

    @property
    def grain(self) -> tuple[int, int]:
        """The rows and columns of the first input are multiples of these."""
        return 1, 1

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of a problem, after any experts, and what each is a multiple of."""
        return dict(zip(("rows", "cols"), self.grain, strict=True))

    @property
    def rows_are_independent(self) -> bool:
        """Whether a row's outputs are the same whatever other rows there are."""
        return True

    @property
    def old_reach(self) -> Reach:
        if self.rows_are_independent:
            return Reach(band=self.grain[0])
        return Reach(band=self.grain[0], whole_rows=True, all_rows=True, in_order=True)

    @property
    def stacks(self) -> bool:
        """Whether repeating every argument along its first axis repeats every output likewise."""
        return True

    @property
    def stacked_along(self) -> Mapping[str, int | None]:
        """Ports that repeat along another axis, or along none: such an output goes unchecked."""
        return {}

    @property
    def rows_are_tokens(self) -> bool:
        """Whether [batch, seq] may stand for the rows of its arguments and outputs."""
        return False

    @property
    def may_refuse(self) -> bool:
        """Whether `refuses` holds for some inputs, so that a kernel must look at its results."""
        return False

    @property
    @abstractmethod
    def input_ports(self) -> tuple[Port, ...]: ...

    @property
    @abstractmethod
    def output_ports(self) -> tuple[Port, ...]: ...

    def by_name(self, arguments: Iterable[Given]) -> dict[str, Given]:
        return dict(zip((port.name for port in self.input_ports), arguments, strict=True))

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        """The range over which random inputs spread."""
        return 2.0**-8, 2.0**8

    @abstractmethod
    def from_values(self, x: Array) -> Inputs:
        """Valid inputs made from any float array of a valid shape."""

    def shape_of(self, inputs: Inputs) -> Shape:
        """Any experts, then `sizes`."""
        return next(iter(inputs.values())).shape

    def elements_in(self, shape: Shape) -> int:
        """Of the largest matrix, or stack of them, in a problem of this shape."""
        return math.prod(shape)

    def cuts(self, inputs: Inputs, grain: tuple[int, int]) -> "list[Cut]":
        """One for each of `shape_of`."""
        return cuts_of_first(inputs, grain)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        """The fixed inputs of one of `value_checks`."""
        return iter(())

    def refuses(self, inputs: Inputs) -> bool:
        """Whether a kernel must raise an error instead of answering."""
        return False

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        """What the kernel is given."""
        return tuple(inputs[port.name] for port in self.input_ports)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        """The inverse of `arguments`, for a call that somebody else made."""
        inputs: Inputs = self.by_name(np.asarray(argument) for argument in arguments)
        name, main = next(iter(inputs.items()))
        if self.takes_values and main.dtype.name not in self.dtypes:
            raise WrongSignature(
                f"{name} has dtype {main.dtype}, not one of {', '.join(self.dtypes)}"
            )
        self.require_rank(name, main.shape)
        return inputs

    def require_rank(self, name: str, shape: Shape) -> None:
        if not self.elementwise and len(shape) != 2 + self.experts:
            hint = "; pass experts=True for three dimensions" if len(shape) == 3 else ""
            raise WrongSignature(f"{name} has shape {list(shape)}{hint}")

    @abstractmethod
    def storage(self, inputs: Inputs) -> dict[str, Storage]: ...

    @abstractmethod
    def expected(self, inputs: Inputs) -> dict[str, Array]:
        """Each output's logical codes."""

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        """The acceptance rule, on logical codes. `actual` may lack some outputs."""
        expected, storage = self.expected(inputs), self.storage(inputs)
        return [exact(name, storage[name].format, expected[name], actual[name]) for name in actual]

    def compare_repeated(
        self, inputs: Inputs, actual: Outputs, repeats: Array | int
    ) -> list[Comparison]:
        """As `compare`, where each row stood `repeats` [rows, 1] times in the kernel's input."""
        return self.compare(inputs, actual)

    def as_matrix(self, output: str, array: Array) -> Array:
        """An array of an output's shape, turned to lie along the first input's rows and columns."""
        return array


def exact(output: str, format: Format, expected: Array, actual: Array) -> Comparison:
    return Comparison(output, format, expected, actual, differs(format, expected, actual))


def within(
    output: str,
    format: Format,
    allowed: Interval,
    actual: Array,
    rounding: str = "nearest_even",
    overflow: str | None = None,
) -> Comparison:
    """`allowed` holds the float32 values that a kernel may round to `format`."""
    expected = codes_at(allowed.value, format, rounding, overflow)
    if allowed.is_point:
        return exact(output, format, expected, actual)
    low, high = (codes_at(end, format, rounding, overflow) for end in (allowed.low, allowed.high))
    anything = allowed.is_open
    wrong = outside(format, (low, high), actual) & ~anything
    left_open = int(np.count_nonzero((low != high) | anything))
    return Comparison(output, format, expected, actual, wrong, left_open, (low, high))


def cropped(inputs: Inputs, axis: int, part: slice) -> Inputs:
    """The inputs for a part of the first one. Per-block and per-expert inputs follow it."""
    main = next(iter(inputs.values()))
    start, stop, _ = part.indices(main.shape[axis])
    result = {}
    for name, array in inputs.items():
        if array.ndim <= axis or array.ndim not in (main.ndim, main.ndim - 2):
            result[name] = array
            continue
        each = ceil_div(main.shape[axis], max(array.shape[axis], 1))
        result[name] = array[
            (slice(None),) * axis + (slice(start // each, ceil_div(stop, each)),)
        ].copy()
    return result


@dataclass(frozen=True)
class Cut:
    """One direction in which inputs can be shortened, by multiples of `unit`."""

    length: Callable[[Inputs], int]
    unit: int
    crop: Callable[[Inputs, slice], Inputs]


def cuts_of_first(inputs: Inputs, grain: tuple[int, int]) -> list[Cut]:
    """One for each axis of the first input."""
    name, main = next(iter(inputs.items()))

    def cut(axis: int, unit: int) -> Cut:
        return Cut(
            lambda given: given[name].shape[axis],
            unit,
            lambda given, part: cropped(given, axis, part),
        )

    units = (1,) * (main.ndim - 2) + grain[-main.ndim :] if main.ndim else ()
    return [cut(axis, unit) for axis, unit in enumerate(units)]


def register_old(family, make, fields, subjects):
    from bitparity.conformance.core.legacy_options import Options
    from bitparity.conformance.core.options import UnknownOption

    class Entry:
        names = staticmethod(lambda: [f"{family}/{s}" for s in subjects()])

        @staticmethod
        def create(name, given):
            reader = Options(given)
            own = fields(name.partition("/")[2], reader)
            for each in given:
                if each not in reader.defaults:
                    raise UnknownOption(name, each, reader.defaults)
            options = OldOptions(reader.changed)
            options.defaults = reader.defaults
            return make(name=name, options=options, defaults=reader.defaults, **own)

    new.OPERATIONS.append(Entry)


def random_width_option(options: Options, rounding: str) -> int | None:
    if rounding != "stochastic":
        return None
    return int(
        options.take("random_width", 16, lambda value: whole_number("random_width", value, 1, 31))
    )


def random_bits_ports(width: int | None) -> tuple[Port, ...]:
    return (Port("random_bits", f"int32 of x's shape, below 2**{width}"),) if width else ()


def narrowed_codes(values: Array, out_dtype: str, rounding: str = "nearest_even") -> Array:
    return (
        bits_of(values) if out_dtype == "float32" else encode(values, out_dtype, rounding=rounding)
    )
