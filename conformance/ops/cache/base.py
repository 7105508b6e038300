"""What the cache contracts share: the scheme, the making of inputs, and the explanation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bitparity.conformance.core.contract import VALUE_CHECKS, Contract, Reach, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, repeated
from bitparity.conformance.ops.cache import inputs as parts
from bitparity.conformance.ops.cache.inputs import Batch
from bitparity.conformance.ops.cache.options import PADDING_SLOTS, CacheOptions
from bitparity.conformance.ops.cache.signature import CacheSignature
from bitparity.conformance.ops.quantize.block_scaled import calibrated_scale
from bitparity.conformance.ops.quantize.contract import Quantize, QuantizeOptions
from bitparity.conformance.ops.quantize.ways import WayState
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape, ceil_div, round_up
from bitparity.reference.caches.paging import Cache
from bitparity.reference.caches.record import CacheLayout, Field, Geometry
from bitparity.reference.caches.schemes import Scheme, static_recipe
from bitparity.reference.recipes.record import Recipe
from bitparity.reports.model.record import Line

_PLAIN_TOKENS, _PLAIN = 45, Geometry(pages=6, page_size=16, heads=4, head_dim=128)
_WIDEST_LATENT, _LEAST_POSITIONS = 512, 211
# A calibration leaves some room.
_HEADROOM = np.float32(1.07)


@dataclass(frozen=True)
class _HeadsAsRows(Plan):
    """Has a quantiser aim its cases at rows as wide as a head."""

    width: int = 1

    def plain_shape(self, elements: int = 1) -> Shape:
        return round_up(ceil_div(max(elements, 1), self.width), 32), self.width


def quantizer_for(recipe: Recipe) -> Quantize:
    options = QuantizeOptions.read("quantize/fp8_row", {})
    way_state = WayState(recipe, recipe) if recipe.ways else None
    return Quantize(
        name=f"quantize/{recipe.name}", options=options, recipe=recipe, way_state=way_state
    )


@dataclass(frozen=True, kw_only=True)
class CacheContract(Contract):
    """`scheme` fixes the signature. A suspect may change the `quantizer`, or the layout in which
    the same buffers are taken to be.

    A cache of plain values has a quantiser only as a source of hard ones.
    """

    options: CacheOptions
    scheme: Scheme
    quantizer: Quantize
    layout: CacheLayout

    value_checks = VALUE_CHECKS

    @classmethod
    def of(cls, name: str, options: CacheOptions) -> Self:
        scheme = options.scheme()
        quantizer = quantizer_for(scheme.recipe or static_recipe("e4m3fn"))
        return cls(
            name=name, options=options, scheme=scheme, quantizer=quantizer, layout=scheme.layout
        )

    @cached_property
    def signature(self) -> CacheSignature:
        return CacheSignature.of(self.scheme, self.options)

    @property
    def reach(self) -> Reach:
        return Reach(dim=0, in_order=True, can_repeat_rows=self.options.padding_slots != "slot_0")

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return self.quantizer.magnitudes(dtype)

    def cache(self, buffers: Mapping[str, Array], layout: CacheLayout | None = None) -> Cache:
        layout = layout or self.layout
        layout.require(geometry := self.signature.geometry(buffers))
        shapes = layout.shapes(geometry)
        return Cache(layout, {name: buffers[name].reshape(shapes[name]) for name in shapes})

    def given_scale(self, inputs: Inputs, field: Field, heads: int) -> Array | None:
        """One for each head."""
        name = self.scheme.given_scale(field)
        return np.broadcast_to(inputs[name], (heads,)) if name else None

    # Inputs.

    def fitted(self, tokens: int, geometry: Geometry, plan: Plan) -> Shape:
        """The nearest shape that the kernel takes. Without heads, their widths add up."""
        if not self.layout.has_heads:
            width = min(geometry.heads * geometry.head_dim, _WIDEST_LATENT)
            geometry = geometry._replace(heads=1, head_dim=width)
        sizes = self.signature.shape_for(tokens, geometry)
        units = plan.units or tuple(self.signature.dims.values())
        limits = plan.limits or tuple(map(round_up, sizes, units))
        return tuple(
            min(round_up(size, unit), max(most - most % unit, unit))
            for size, unit, most in zip(sizes, units, limits, strict=True)
        )

    def plain_shape(self, plan: Plan, tokens: int = _PLAIN_TOKENS) -> Shape:
        """Its cache has room for the tokens, and some to spare."""
        tokens, geometry = self.signature.sizes_named(self.fitted(tokens, _PLAIN, plan))
        pages = ceil_div(tokens + _PLAIN_TOKENS, geometry.page_size)
        return self.fitted(tokens, geometry._replace(pages=pages), plan)

    def dtype_for(self, dtype: DType) -> DType:
        return FLOAT_DTYPES[self.scheme.dtype] if self.scheme.dtype else dtype

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        tokens, geometry = self.signature.sizes_named(shape)
        batch = parts.ordinary_batch(self.layout, tokens, geometry, self.dtype_for(dtype))
        return self.inputs_for(batch, geometry)

    def inputs_for(
        self,
        batch: Batch,
        geometry: Geometry,
        slots: Array | None = None,
        scale: Array | None = None,
    ) -> Inputs:
        """A call on these tokens. Without a `scale`, the given ones are calibrated on them."""
        if slots is None:
            padding = self.options.padding_slots
            slots = parts.serving_slots(len(batch.picks), geometry, padding, fixed_generator())
        given = {}
        for field in reversed(self.layout.values):
            if name := self.scheme.given_scale(field):
                own = self._calibrated(batch.rows[field.name]) if scale is None else scale
                given[name] = np.full((geometry.heads,) * self.scheme.per_head, own, np.float32)
        arrays = self.call_on(batch, geometry, given | {"slots": slots})
        return {name: arrays[name] for name in self.signature.input_names}

    def call_on(self, batch: Batch, geometry: Geometry, given: Inputs) -> Inputs:
        """A writer's inputs. `given` has the slots and the scales."""
        rows, arrays = batch.rows, parts.filled_buffers(self.layout, geometry) | given
        if self.options.rope:
            x = rows[self.scheme.rotated.name]
            dtype = x.dtype if self.options.table_dtype == "input" else FLOAT_DTYPES["float32"]
            rotary_dim = min(self.options.rotary_dim or x.shape[-1], x.shape[-1])
            longest = max(len(batch.picks), _LEAST_POSITIONS)
            arrays["cos_sin"] = parts.rope_table(longest, rotary_dim, dtype)
            rows = {"positions": parts.some_positions(len(x), longest)} | rows
        for name, array in Batch(rows, batch.picks).gathered().items():
            arrays[name] = array if self.layout.has_heads or array.ndim == 1 else array[:, 0]
        return arrays

    def _calibrated(self, x: Array) -> Array:
        by_head = x.swapaxes(0, 1) if self.scheme.per_head else x.reshape(-1, x.shape[-1])
        return np.asarray(calibrated_scale(by_head, self.quantizer.nominal) * _HEADROOM)

    def batch_of(self, heads_as_rows: Array, tokens: int, geometry: Geometry) -> Batch:
        """Tokens that hold these rows over and over; the second tensor has them in reverse."""
        count = min(tokens, ceil_div(heads_as_rows.size, geometry.heads * geometry.head_dim))
        rows = {
            field.name: repeated(x, (count, geometry.heads, field.count(geometry.head_dim)))
            for field, x in zip(
                self.layout.values, (heads_as_rows, heads_as_rows[::-1]), strict=False
            )
        }
        return Batch(rows, fixed_generator().permutation(np.arange(tokens) % max(count, 1)))

    def rows_plan(self, plan: Plan, head_dim: int) -> Plan:
        rows = _HeadsAsRows(**vars(plan), width=head_dim)
        return replace(rows, dtype=self.dtype_for(plan.dtype))

    def holding(self, x: Array, plan: Plan, scale: Array | None = None) -> Iterator[Inputs]:
        """Calls that write every row of `x` as a head."""
        _, plain = self.signature.sizes_named(self.plain_shape(plan))
        heads, width = plain.heads, plain.head_dim
        x = repeated(x, (ceil_div(x.size, width), width))
        needed = ceil_div(len(x), heads)
        tokens, geometry = self.signature.sizes_named(self.plain_shape(plan, needed))
        step = min(tokens, geometry.pages * geometry.page_size - 1) * heads
        for first in range(0, len(x), step):
            batch = self.batch_of(x[first : first + step], tokens, geometry)
            yield self.unturned(batch, geometry, scale)

    def unturned(self, batch: Batch, geometry: Geometry, scale: Array | None) -> Inputs:
        """At position 0, so that hard values reach the cast as they are, and with no padding."""
        count, padding = len(next(iter(batch.rows.values()))), self.options.padding_slots
        rows = batch.rows | {"positions": np.zeros(count, np.int64)}
        slots = parts.serving_slots(
            len(batch.picks), geometry, padding, fixed_generator(), padded=False
        )
        return self.inputs_for(replace(batch, rows=rows), geometry, slots, scale)

    def quantizer_cases(self, cases: Iterator[Case], plan: Plan) -> Iterator[Case]:
        for case in cases:
            for inputs in self.holding(case.main, plan, case.inputs.get("decode_scale")):
                yield Case(case.label, inputs)

    def plain_rows(self, plan: Plan) -> Plan:
        return self.rows_plan(plan, self.signature.sizes_named(self.plain_shape(plan))[1].head_dim)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        rows = self.plain_rows(plan)
        # Every float32 is for the casts' own contracts.
        if check != "exhaustive" or rows.dtype.itemsize == 2:
            yield from self.quantizer_cases(self.quantizer.cases(check, rows), plan)
        if check == "boundaries":
            yield from self._slot_cases(plan)

    def _slot_cases(self, plan: Plan) -> Iterator[Case]:
        tokens, geometry = self.signature.sizes_named(self.plain_shape(plan))
        count, padding = geometry.pages * geometry.page_size, self.options.padding_slots
        number, first = np.arange(tokens), int(padding == "slot_0")
        patterns = {
            "consecutive slots from the first": first + number,
            "consecutive slots down from the last": count - 1 - number,
            "the same offset in page after page": first
            + number % geometry.pages * geometry.page_size
            + number // geometry.pages,
        }
        if padding != "none":
            patterns["only padding"] = np.full(tokens, parts.padding_slot(padding))
        if padding == "negative":
            patterns["other negative slots"] = np.where(number % 2, 2 + number, -2 - number)
        batch = parts.ordinary_batch(self.layout, tokens, geometry, self.dtype_for(plan.dtype))
        for label, slots in patterns.items():
            if slots.max() < count:
                yield Case(label, self.inputs_for(batch, geometry, slots), is_ordinary=True)

    def other_inputs(self, inputs: Inputs) -> Inputs:
        other = dict(inputs)
        for name, array in inputs.items():
            if name in self.scheme.given_scales:
                other[name] = np.asarray(array / np.float32(2))
            elif name == "slots":
                other[name] = np.roll(array, 1)
            else:
                other[name] = np.flip(array, self.signature.repeat_axis(name) or 0).copy()
        return other

    def slot_line(self, inputs: Inputs, slot: int, head: int, more: str = "") -> Line:
        place = self.place_text(self.signature.geometry(inputs), slot, head)
        return Line(label="slot", value=str(slot), note=place + more)

    def place_text(self, geometry: Geometry, slot: int, head: int) -> str:
        page, offset = divmod(slot, geometry.page_size)
        return f"page {page}, offset {offset}" + f", head {head}" * self.layout.has_heads

    def layout_section(self) -> Section:
        layout = self.scheme.layout
        return "Layout", [
            f"{layout.name}: {layout.summary}",
            "slot = page * page_size + offset",
            PADDING_SLOTS[self.options.padding_slots],
        ]

    def source_sections(self) -> list[Section]:
        recipe, layout = self.scheme.recipe, self.scheme.layout
        sources = dict.fromkeys([layout.source, *([recipe.source] if recipe else [])])
        return [("Source", list(sources)), ("Evidence", [f"The layout is {layout.evidence}."])]
