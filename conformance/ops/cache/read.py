"""`cache/read`: the values of the tokens at some slots. `cache/write_read`: a writer with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator
from bitparity.conformance.core.registry import operation
from bitparity.conformance.judging.display import code_line, value_line
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.conformance.ops.cache.inputs import Batch, filled_buffers
from bitparity.conformance.ops.cache.options import CacheOptions
from bitparity.conformance.ops.cache.tokens import Tokens
from bitparity.conformance.ops.cache.write import Write
from bitparity.conformance.ops.cast.contracts import narrowing_text
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.caches.record import CacheLayout, Field, Geometry
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.arithmetic import evaluate
from bitparity.reports.model.record import Line

# One token in so many is read a second time, as the pages of a shared prefix are.
_SHARED = 9


@dataclass(frozen=True, kw_only=True)
class Reading(CacheContract):
    """Only a suspect changes these. `scale_as_read` is a formula of the first `scale`."""

    layout_as_read: CacheLayout | None = None
    element_as_read: Format | None = None
    scale_as_read: str = "scale"
    narrowing: str = "nearest_even"

    def element_of(self, field: Field) -> Format:
        is_quantized = self.scheme.is_quantized(field)
        return self.element_as_read if self.element_as_read and is_quantized else field.format

    def allowed_values(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        """From the buffers among `inputs`."""
        cache, slots = self.cache(inputs, self.layout_as_read), inputs["slots"]
        is_token, format = self.signature.is_token(slots), get_format(self.options.out_dtype)
        for field in self.layout.values:
            name, scales = f"{field.name}_out", self.layout.scales_of(field)
            stored = [cache.at_tokens(f.name, slots, is_token) for f in (field, scales) if f]
            got = observed.get(name, np.zeros(stored[0].shape, format.code_dtype))
            got = got.reshape(stored[0].shape)
            tokens = Tokens.among(is_token, stored)
            given = self.given_scale(inputs, field, cache.geometry.heads)
            values = self._decoded(field, given, *map(tokens.pool, stored))
            allowed = Allowed.within(name, format, values, self.narrowing)
            # Whatever stands in the padding is no part of the result.
            yield tokens.verdict(allowed, np.where(is_token[:, None, None], got, 0), name)

    @np.errstate(all="ignore")
    def _decoded(
        self, field: Field, given: Array | None, codes: Array, scale_codes: Array | None = None
    ) -> Interval:
        elements, scales = values_of(self.element_of(field), codes), []
        if (stored := self.layout.scales_of(field)) and scale_codes is not None:
            block = codes.shape[-1] // scale_codes.shape[-1]
            scales.append(values_of(stored.format, scale_codes).repeat(block, axis=-1))
        if given is not None:
            scales.append(given[:, None, None])
        if not scales:
            return Interval.of(elements)
        first, *second = scales
        first = evaluate(self.scale_as_read, {"scale": first})
        if not second:
            return Interval.of(elements * first)
        orders = elements * (first * second[0]), elements * first * second[0]
        return (
            Interval.of(orders[0])
            .hull(Interval.of(orders[1]))
            .hull(Interval.of(elements * second[0] * first))
        )

    def reading_sections(self) -> list[Section]:
        recipe = self.scheme.recipe
        factors = ["its stored scale"] if recipe and not recipe.static else []
        factors += ["its given scale"] if self.scheme.given_scales else []
        product = f" * {' * '.join(factors)}, in float32 and in any order" if factors else ""
        edges = [narrowing_text(self.options.out_dtype), "The rows of padding may hold anything."]
        return [("Reading", [f"value = element{product}", *edges])]

    def reading_lines(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        (token, head, at), cache = index, self.cache(inputs)
        field, slot = self.layout.field(output.removesuffix("_out")), inputs["slots"][[token]]
        codes = cache.read(field.name, slot)[0, head]
        lines = [
            self.slot_line(inputs, int(slot[0]), head),
            code_line("element", self.element_of(field), codes[at]),
        ]
        if scales := self.layout.scales_of(field):
            stored = cache.read(scales.name, slot)[0, head]
            lines.append(code_line("scale", scales.format, stored[at * len(stored) // len(codes)]))
        if (given := self.given_scale(inputs, field, cache.geometry.heads)) is not None:
            lines.append(value_line(str(self.scheme.given_scale(field)), given[head]))
        return lines


@operation("cache", ["read"])
@dataclass(frozen=True, kw_only=True)
class Read(Reading):
    options: CacheOptions

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        return self.allowed_values(inputs, observed)

    def explain(self) -> list[Section]:
        return [self.layout_section(), *self.reading_sections(), *self.source_sections()]

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return self.reading_lines(inputs, output, index)

    @cached_property
    def _writer(self) -> Write:
        return Write.of("cache/write", self.options.model_copy(update={"subject": "write"}))

    def call_on(self, batch: Batch, geometry: Geometry, given: Inputs) -> Inputs:
        """The cache that a writer would leave."""
        cache = self._writer.right_cache(self._writer.call_on(batch, geometry, given))
        slots = given["slots"]
        if self.options.padding_slots == "none":
            slots = np.maximum(slots, 0)
        return given | cache.buffers | {"slots": slots}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        inputs = self.ordinary(self.plain_shape(plan), plan.dtype)
        if check == "exhaustive":
            yield from self._every_code(plan)
            return
        yield from super().cases(check, plan)
        slots = inputs["slots"]
        if check == "boundaries":
            shared = np.where(np.arange(len(slots)) % _SHARED, slots, slots[0])
            yield Case("slots that are read again", inputs | {"slots": shared})
        if check == "nonfinite":
            used, cache = slots[self.signature.is_token(slots)], self.cache(inputs)
            poisoned = self.cache(filled_buffers(self.layout, cache.geometry, 0xFF))
            for field in self.layout.fields:
                poisoned.write(field.name, cache.read(field.name, used), used)
            yield Case("NaN in every other slot", inputs | poisoned.buffers)

    def _every_code(self, plan: Plan) -> Iterator[Case]:
        for inputs in self.holding(np.ones((1 << 16,), self.dtype_for(plan.dtype)), plan):
            cache, slots = self.cache(inputs).copy(), inputs["slots"]
            for field in self.layout.values:
                format, like = field.format, cache.read(field.name, slots)
                codes = fixed_generator().permutation(1 << min(format.bits, 16))
                codes = np.resize(codes << max(format.bits - 16, 0), like.shape).astype(like.dtype)
                codes = codes if plan.nonfinite else codes * np.isfinite(values_of(format, codes))
                cache.write(field.name, codes, slots)
            yield Case("every code", inputs | cache.buffers)


@operation("cache", ["write_read"])
@dataclass(frozen=True, kw_only=True)
class WriteRead(Reading, Write):
    """The reader is judged on the bytes that the writer left, and on no others."""

    options: CacheOptions

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Self:
        buffers = self.signature.updated
        if lacking := [name for name in buffers if name not in declared.get("outputs", buffers)]:
            raise InputError(f"outputs lacks {lacking[0]}, without which no reader can be judged.")
        return super().specialize(device, declared)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield from super().allowed(inputs, observed)
        left = observed or self.right_cache(inputs).buffers
        yield from self.allowed_values({**inputs, **left}, observed)

    def explain(self) -> list[Section]:
        sections = (*self.writing_sections(), *self.reading_sections(), *self.source_sections())
        return [self.layout_section(), *sections]

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        if output in self.signature.views:
            return super().trace(inputs, output, index)
        return self.reading_lines(inputs | self.right_cache(inputs).buffers, output, index)
