"""One input or output of a contract: its axes, its type, and its place in memory."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from types import EllipsisType

import numpy as np

from bitparity.conformance.core.storage import Storage, WrongSignature, squeezed
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div
from bitparity.reference.formats.casts import as_codes
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.recipes.quantized import as_tensor_wide

# The lengths that each dimension stands for: one, but for `...`, which stands for a whole shape.
Sizes = dict[str | EllipsisType, Shape]

ANY_SHAPE = (...,)
FLOAT32 = get_format("fp32")
INT32 = Format(name="int32", bits=32, kind="integer", dtype_name="int32", source="two's complement")
INT64 = Format(name="int64", bits=64, kind="integer", dtype_name="int64", source="two's complement")
# As `Axis.per`: one entry covers the whole dimension.
WHOLE = 1 << 62


@dataclass(frozen=True)
class Axis:
    """`times` entries for each `per` elements of a dimension, as scales have one for a block."""

    dim: str
    per: int = 1
    times: int = 1

    def length(self, size: int) -> int:
        return ceil_div(size, self.per) * self.times

    def __str__(self) -> str:
        if self.per == WHOLE:
            return "1"
        return self.dim + f" / {self.per}" * (self.per > 1) + f" * {self.times}" * (self.times > 1)


Axes = tuple[str | Axis | int | EllipsisType | None, ...]


@dataclass(frozen=True)
class Port:
    """An input or an output.

    Each of `axes` is a dimension's name, an `Axis`, or a fixed length. None is an axis of length 1
    that only the logical input has, so that it broadcasts. Without a `format`, an input has the
    dtype under test, and an output that of the input which it is `like`, by default the first.
    """

    name: str
    axes: Axes
    format: Format | None = None
    note: str = ""
    _: KW_ONLY
    like: str | None = None
    # The name of the logical input, if it has another.
    held_as: str | None = None
    layout: Layout | None = None
    padding: str = "zero"
    # Formats of up to 8 bits are held and passed as codes, and wider ones as values, unless:
    holds_codes: bool = False
    passes_codes: bool = False
    # The kernel is given the transpose of the logical input.
    transposed: bool = False
    # Moving the elements is the work, so an output may not be a mere view.
    dense: bool = False
    # An output may also come in this dtype, which widens exactly; "input" is the one it is `like`.
    or_dtype: str | None = None
    # A kernel may write to this input, which is also an output.
    in_place: bool = False
    # A kernel must write to this input, which is also an output, and need not return it.
    updated: bool = False
    # Its elements are indices along that axis, or lengths along that dimension.
    indexes: Axis | None = None
    counts: str | None = None

    @cached_property
    def _axes(self) -> list[Axis | int | EllipsisType | None]:
        return [Axis(axis) if isinstance(axis, str) else axis for axis in self.axes]

    @cached_property
    def dims(self) -> list[str]:
        return [axis.dim for axis in self._axes if isinstance(axis, Axis)]

    @property
    def is_packed(self) -> bool:
        """Whether its shape in memory is other than the sizes of its dimensions."""
        in_blocks = any(isinstance(axis, Axis) and axis.per > 1 for axis in self._axes)
        return in_blocks or bool(self.layout and self.layout.name != "row_major")

    def axis_along(self, dim: str) -> tuple[int, Axis] | None:
        """The axis that grows with a dimension, and its position."""
        for at, axis in enumerate(self._axes):
            if isinstance(axis, Axis) and axis.dim == dim and axis.per != WHOLE:
                return at, axis
        return None

    def shape(self, sizes: Sizes) -> Shape:
        """The logical one."""
        if self.axes == ANY_SHAPE:
            return sizes[...]
        return tuple(
            axis.length(*sizes[axis.dim])
            if isinstance(axis, Axis)
            else axis
            if isinstance(axis, int)
            else 1
            for axis in self._axes
        )

    def _as_passed(self, each_axis: Iterable[object]) -> list[object]:
        kept = [each for each, axis in zip(each_axis, self.axes, strict=True) if axis is not None]
        return kept[::-1] if self.transposed else kept

    @property
    def _is_codes(self) -> bool:
        return bool(
            self.format and (self.format.bits <= 8 or self.holds_codes or self.passes_codes)
        )

    def describe(self) -> str:
        if self.name == SHAPE.name:
            return self.note
        listed = "" if self.axes == ANY_SHAPE else ", ".join(map(str, self._as_passed(self._axes)))
        shape = "of any shape" if self.axes == ANY_SHAPE else f"[{listed}]" if listed else "0-d"
        format, layout = self.format, self.layout
        if format is None:
            text = f"{shape}, in {self.like}'s dtype" if self.like else f"values {shape}"
        elif layout and layout.bits and format.bits <= 8:
            text = f"{format.name} codes {shape}, packed into {layout.word}"
        elif format.bits <= 8 or self.passes_codes:
            text = f"{format.name} codes {shape}, as {format.code_dtype}"
        else:
            text = f"{format.dtype} {shape}"
        arranged = layout.name if layout and layout.name != "row_major" else ""
        in_place = "which a kernel may update in place" if self.in_place else ""
        in_place = "updated in place" if self.updated else in_place
        return ", ".join(filter(None, (text, arranged, self.note, in_place)))

    def storage(self, sizes: Sizes, like: DType) -> Storage:
        format, shape = self.format or get_format(like), self.shape(sizes)
        # The signature shows one entry along a whole dimension, even if that is empty.
        spans = (isinstance(axis, Axis) and axis.per == WHOLE for axis in self._axes)
        shown = shape if all(shape) else tuple(map(max, shape, map(int, spans)))
        return Storage(
            format,
            shape,
            self.layout,
            self.padding,
            of_values=format.bits > 8 and not self.passes_codes,
            shown=None if shown == shape or self.axes == ANY_SHAPE else shown,
            dense=self.dense,
            or_dtype=like.name if self.or_dtype == "input" else self.or_dtype,
        )

    def argument(self, logical: Array, sizes: Sizes) -> Array:
        """What the kernel is given for a logical input."""
        if self._is_codes:
            logical = self.storage(sizes, logical.dtype).write(logical)
        if None in self.axes:
            logical = logical.squeeze(tuple(n for n, axis in enumerate(self.axes) if axis is None))
        return logical.T if self.transposed else logical

    def sizes_in(self, argument: Array) -> Sizes:
        """The sizes that an argument shows."""
        if self.axes == ANY_SHAPE:
            return {...: argument.shape}
        axes = self._as_passed(self._axes)
        if argument.ndim != len(axes):
            is_stack = (argument.ndim, len(axes)) == (3, 2)
            hint = "; pass experts=True for three dimensions" if is_stack else ""
            raise WrongSignature(f"{self.name} has shape {list(argument.shape)}{hint}")
        shape = self.layout.unpacked_shape(argument.shape) if self.layout else argument.shape
        return {
            axis.dim: (length // axis.times * axis.per,)
            for axis, length in zip(axes, shape, strict=True)
            if isinstance(axis, Axis) and axis.per != WHOLE
        }

    def read(self, argument: Array, sizes: Sizes) -> Array:
        """The logical input behind somebody else's argument."""
        shape, format = self.shape(sizes), self.format
        argument = argument.T if self.transposed else argument
        if format and self._is_codes:
            codes, _ = self.storage(sizes, argument.dtype).read(self.name, argument)
            return codes if self.layout and self.layout.bits else as_codes(self.name, codes, format)
        if format == FLOAT32 and set(self.axes) <= {"experts"}:
            return np.broadcast_to(
                as_tensor_wide(self.name, argument, (*shape, 1, 1)), shape
            ).copy()
        if squeezed(argument.shape) != squeezed(shape):
            wanted = shape if self.axes == ANY_SHAPE else self._as_passed(shape)
            given = argument.T if self.transposed else argument
            raise WrongSignature(f"{self.name} has shape {list(given.shape)}, not {list(wanted)}")
        return self.values_in(argument).reshape(shape)

    def values_in(self, argument: Array) -> Array:
        """An argument's values in the port's dtype, which must hold them all."""
        if self.format is None or argument.dtype == self.format.dtype:
            return argument
        with np.errstate(all="ignore"):
            values = argument.astype(self.format.dtype)
        # NumPy's default dtype says nothing of what the kernel was given.
        may_narrow = self.format.kind == "integer" or argument.dtype == np.float64
        is_exact = may_narrow and np.array_equal(values, argument, equal_nan=True)
        if not (is_exact or np.can_cast(argument.dtype, values.dtype)):
            raise WrongSignature(f"{self.name} has dtype {argument.dtype}, not {values.dtype}")
        return values


# For a packed buffer, whose own shape does not tell. It is no logical input.
SHAPE = Port("shape", (), note="a tuple of ints: the unpacked shape")
