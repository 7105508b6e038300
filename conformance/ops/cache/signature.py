"""The ports of the cache contracts, whose buffers take their shapes from a layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, INT64, Port, Sizes
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.ops.cache.options import CacheOptions
from bitparity.reference.base.arrays import Array, DType, Shape, first_index
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.caches.paging import Cache
from bitparity.reference.caches.record import Buffer, CacheLayout, Field, Geometry
from bitparity.reference.caches.schemes import Scheme
from bitparity.reference.formats.table import get_format

_PER_TOKEN = ("slots", "positions")


def written(field: Field) -> str:
    """The name of a field's comparison at the tokens' slots: [tokens, heads, width]."""
    return f"written {field.name}"


def kept(field: Field) -> str:
    """That at all other slots: [pages, page_size, heads, width]."""
    return f"kept {field.name}"


def geometry_in(layout: CacheLayout, sizes: Mapping[str, int]) -> Geometry:
    head_dim = layout.head_dim or sizes["head_dim"]
    return Geometry(sizes["pages"], sizes["page_size"], sizes.get("heads", 1), head_dim)


def held_dtype(layout: CacheLayout, buffer: Buffer) -> DType:
    """That of a buffer among a case's inputs."""
    format = layout.format_of(buffer)
    return np.dtype(format.dtype if format.bits > 8 else format.code_dtype)


@dataclass(frozen=True, kw_only=True)
class _BufferPort(Port):
    """An axis that is no dimension's own is listed with the length 0."""

    cache: CacheLayout
    buffer: Buffer

    def shape(self, sizes: Sizes) -> Shape:
        named = {str(dim): size for dim, (size,) in sizes.items()}
        return self.cache.shapes(geometry_in(self.cache, named))[self.name]

    def describe(self) -> str:
        updated = ", updated in place" if self.updated else ""
        return f"{self._dtype} {self.cache.describe(self.buffer)}, in {self.cache.name}{updated}"

    @property
    def _dtype(self) -> DType:
        return np.dtype(self.cache.format_of(self.buffer).dtype)

    def argument(self, logical: Array, sizes: Sizes) -> Array:
        return logical.view(self._dtype)

    def read(self, argument: Array, sizes: Sizes) -> Array:
        as_bytes = argument.dtype == np.uint8 and self._dtype.itemsize == 1
        if argument.dtype != self._dtype and not as_bytes:
            raise WrongSignature(f"{self.name} has dtype {argument.dtype}, not {self._dtype}")
        return np.ascontiguousarray(argument).view(held_dtype(self.cache, self.buffer))


@dataclass(frozen=True, kw_only=True, eq=False)
class CacheSignature(Signature):
    scheme: Scheme
    padding_slots: str

    @staticmethod
    def of(scheme: Scheme, options: CacheOptions) -> "CacheSignature":
        layout, writes, reads = scheme.layout, "write" in options.subject, "read" in options.subject
        dims = {"tokens": 1} | layout.multiples._asdict()
        if options.rope and not scheme.rotated.width:
            dims["head_dim"] = np.lcm(dims["head_dim"], 2).item()
        for dim, varies in (("heads", layout.has_heads), ("head_dim", not layout.head_dim)):
            if not varies:
                del dims[dim]

        def axes(field: Field) -> tuple[str | int, ...]:
            width = field.width or layout.head_dim or "head_dim"
            return ("tokens", *(("heads",) if layout.has_heads else ()), width)

        buffers = [
            _BufferPort(
                buffer.name,
                tuple(name if name in dims else 0 for name in layout.axis_names(buffer)),
                layout.format_of(buffer),
                updated=writes,
                cache=layout,
                buffer=buffer,
            )
            for buffer in layout.buffers
        ]
        values = [
            Port(field.name, axes(field), note=scheme.dtype or "")
            for field in layout.values
            if writes
        ]
        slots = Port("slots", ("tokens",), INT64, "page * page_size + offset")
        scale_axes = ("heads",) if scheme.per_head else ()
        inputs = [*values, *buffers, slots]
        inputs += [Port(name, scale_axes, FLOAT32) for name in scheme.given_scales]
        if options.rope:
            format = FLOAT32 if options.table_dtype == "float32" else None
            table = Port("cos_sin", ("max_position", "rotary_dim"), format, "cosines, then sines")
            inputs += [Port("positions", ("tokens",), INT64), table]
        result = get_format(options.out_dtype)
        results = [Port(f"{f.name}_out", axes(f), result) for f in layout.values if reads]
        fields = layout.fields + layout.unused
        return CacheSignature(
            dims=dims,
            inputs=tuple(inputs),
            outputs=(*(buffers if writes else ()), *results),
            dtypes=(scheme.dtype,) if scheme.dtype else Signature.dtypes,
            operands=len(values) + len(buffers),
            views=(*map(written, fields), *map(kept, fields)) if writes else (),
            large_input=buffers[0].name,
            scheme=scheme,
            padding_slots=options.padding_slots,
        )

    def geometry(self, inputs: Mapping[str, Any]) -> Geometry:
        layout = self.scheme.layout
        return layout.geometry_of({b.name: np.shape(inputs[b.name]) for b in layout.buffers})

    def sizes_named(self, shape: Shape) -> tuple[int, Geometry]:
        """The number of tokens, and the cache's sizes."""
        named = dict(zip(self.dims, shape, strict=True))
        return named["tokens"], geometry_in(self.scheme.layout, named)

    def shape_for(self, tokens: int, geometry: Geometry) -> Shape:
        return tuple(({"tokens": tokens} | geometry._asdict())[dim] for dim in self.dims)

    def shape_of(self, inputs: Inputs) -> Shape:
        return self.shape_for(len(inputs["slots"]), self.geometry(inputs))

    def elements_in(self, shape: Shape) -> int:
        tokens, (pages, page_size, heads, head_dim) = self.sizes_named(shape)
        return max(tokens, pages * page_size) * heads * head_dim

    def work_in(self, shape: Shape) -> int:
        return self.elements_in(shape)

    def is_token(self, slots: Array) -> Array:
        """False for padding."""
        return np.asarray(slots >= (self.padding_slots == "slot_0"))

    def repeat_axis(self, name: str) -> int | None:
        """Both the tokens and the pages are repeated."""
        dims = [str(axis) for axis in self.port(name).axes]
        return next((at for at, dim in enumerate(dims) if dim in ("tokens", "pages")), None)

    def index_step(self, name: str, inputs: Inputs) -> int:
        pages, page_size, *_ = self.geometry(inputs)
        return pages * page_size if name == "slots" else 0

    def cropped(self, inputs: Inputs, dim: int, part: slice) -> Inputs:
        name, old, layout = list(self.dims)[dim], self.geometry(inputs), self.scheme.layout
        per_token = inputs.keys() & {*_PER_TOKEN, *(field.name for field in layout.values)}
        if name == "tokens":
            return inputs | {each: inputs[each][part].copy() for each in per_token}
        start, stop, _ = part.indices(getattr(old, name))
        new, axis = old._replace(**{name: stop - start}), Geometry._fields.index(name)
        before, after, result = Cache(layout, inputs), Cache.zeros(layout, new), dict(inputs)
        for field in layout.fields + layout.unused:
            # Scales and RoPE's 64 values have widths of their own.
            first = start if axis < 3 else field.count(start) % field.count(old.head_dim)
            lengths = (*new[:3], field.count(new.head_dim))
            window = (slice(None),) * axis + (slice(first, first + lengths[axis]),)
            codes = before.read(field.name)
            after.write(field.name, codes.reshape(*old[:3], codes.shape[-1])[window].copy())
            if field.name in per_token and field in layout.values and axis >= 2:
                result[field.name] = inputs[field.name][(..., *window[2:], *window[: 3 - axis])]
        result |= {name: each.view(inputs[name].dtype) for name, each in after.buffers.items()}
        if name == "heads" and self.scheme.per_head:
            result |= {each: inputs[each][part] for each in self.scheme.given_scales}
        if name == "head_dim" and "cos_sin" in inputs:
            half = self.scheme.rotated.count(new.head_dim) // 2
            result["cos_sin"] = np.hstack([t[:, :half] for t in np.hsplit(inputs["cos_sin"], 2)])
        if axis < 2:
            place = list(np.divmod(inputs["slots"], old.page_size))
            place[axis] = place[axis] - start
            is_token = self.is_token(inputs["slots"])
            result["slots"] = np.where(
                is_token, place[0] * new.page_size + place[1], inputs["slots"]
            )
            stays = ~is_token | (place[axis] >= 0) & (place[axis] < stop - start)
            result |= {each: result[each][stays] for each in per_token}
        return {name: np.array(array, order="C") for name, array in result.items()}

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = {name: np.asarray(each) for name, each in self.by_name(arguments).items()}
        try:
            geometry = self.geometry(given)
        except InputError as error:
            raise WrongSignature(str(error).removesuffix(".")) from None
        if given["slots"].ndim != 1 or np.ndim(given.get("cos_sin", [[]])) != 2:
            name = "slots" if given["slots"].ndim != 1 else "cos_sin"
            raise WrongSignature(f"{name} has shape {list(given[name].shape)}")
        sizes = self.sizes(self.shape_for(len(given["slots"]), geometry))
        inputs, first = {}, given[self.inputs[0].name].dtype
        for port in self.inputs:
            argument = given[port.name]
            if port.format is None and (argument.dtype != first or first.name not in self.dtypes):
                due = first if first.name in self.dtypes else " or ".join(self.dtypes)
                raise WrongSignature(f"{port.name} has dtype {argument.dtype}, not {due}")
            own = port.sizes_in(argument) if port.name == "cos_sin" else sizes
            inputs[port.name] = port.read(argument, own)
        self._require_slots(inputs["slots"], geometry)
        if "cos_sin" in inputs:
            self._require_angles(inputs, self.scheme.rotated.count(geometry.head_dim))
        return inputs

    def _require_slots(self, slots: Array, geometry: Geometry) -> None:
        count = geometry.pages * geometry.page_size
        why = f"the cache has {counted(geometry.pages, 'page')} of {geometry.page_size}"
        _refuse("slots", slots, slots >= count, f"{why}, so its last slot is {count - 1}")
        least = {"negative": -np.inf, "minus_one": -1}.get(self.padding_slots, 0)
        _refuse("slots", slots, slots < least, f"padding_slots is {self.padding_slots!r}")
        comes_again = self.is_token(slots) & bool(self.updated)
        comes_again[np.unique(slots, return_index=True)[1]] = False
        _refuse("slots", slots, comes_again, "an earlier token has that slot, so the two race")

    def _require_angles(self, inputs: Inputs, width: int) -> None:
        (rows, rotary_dim), positions = inputs["cos_sin"].shape, inputs["positions"]
        if rotary_dim % 2 or rotary_dim > width:
            raise InputError(
                f"cos_sin has {counted(rotary_dim, 'column')}; give an even number, at most "
                f"{width}."
            )
        is_missing = ((positions < 0) | (positions >= rows)) & self.is_token(inputs["slots"])
        _refuse("positions", positions, is_missing, f"cos_sin has {counted(rows, 'row')}")


def _refuse(name: str, indices: Array, is_wrong: Array, why: str) -> None:
    if is_wrong.any():
        (at,) = first_index(is_wrong)
        raise InputError(f"{name}[{at}] is {indices[at]}, but {why}.")
