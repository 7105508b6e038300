"""`cache/write`: each token's values become codes at its slot, and every other byte stays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.codes import rank_of
from bitparity.conformance.core.contract import Answered, Outputs, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.conformance.ops.cache.inputs import filled_buffers
from bitparity.conformance.ops.cache.options import ANY, ROPE_ROUNDINGS, CacheOptions
from bitparity.conformance.ops.cache.signature import kept, written
from bitparity.conformance.ops.cache.tokens import Tokens
from bitparity.conformance.ops.quantize.stages import Call
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, Shape
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.rope import pairs_of, rotated
from bitparity.reference.caches.paging import Cache
from bitparity.reference.caches.record import Field
from bitparity.reference.caches.schemes import DIVISIONS, PAIRINGS
from bitparity.reports.model.record import Line
from bitparity.reports.views.summary import WAY

_FLOAT32 = FLOAT_DTYPES["float32"]
_SOUND_DIVISIONS = ("exact", "reciprocal", "approximate")
_TURNED = "ordinary values, turned by RoPE"


@dataclass(frozen=True, eq=False)
class _Stored:
    """One of a call's tensors. `codes` are the kernel's, by a quantiser's names for them."""

    field: Field
    tokens: Tokens
    x: Array
    angles: Array | None
    scale: Array | None
    codes: dict[str, Array]


@operation("cache", ["write"])
@dataclass(frozen=True, kw_only=True)
class Write(CacheContract):
    """`rope_rounding` is set once the kernel's probes have shown it."""

    options: CacheOptions
    rope_rounding: str | None = None

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        if not observed:
            after = self.right_cache(inputs)
            for buffer in self.layout.buffers:
                format = self.layout.format_of(buffer)
                yield Allowed.exactly(buffer.name, format, after.buffers[buffer.name])
            return
        before, after = self.cache(inputs), self.cache({**inputs, **observed})
        places = self.layout.places(after.geometry)
        for stored in self._tensors(inputs, observed):
            for stage in self._stages(stored):
                field = self._parts(stored.field)[stage.output]
                if stage.output in stored.codes:
                    output, codes = places[field.name].buffer, stored.codes[stage.output]
                    yield stored.tokens.verdict(stage, codes, output, written(field))
        stays = np.ones(after.slots, bool)
        stays[inputs["slots"][inputs["slots"] >= 0]] = False
        stays[:1] &= self.options.padding_slots != "slot_0"
        for field in self.layout.fields + self.layout.unused:
            yield _unchanged(field, before, after, stays)

    def right_cache(self, inputs: Inputs) -> Cache:
        cache, slots = self.cache(inputs).copy(), inputs["slots"]
        is_token = self.signature.is_token(slots)
        for name, codes in self.right_codes(inputs).items():
            cache.write(name, codes[is_token], slots[is_token])
        return cache

    def right_codes(self, inputs: Inputs) -> dict[str, Array]:
        """By field, [tokens, heads, width]."""
        return {
            self._parts(stored.field)[stage.output].name: stored.tokens.spread(stage.expected)
            for stored in self._tensors(inputs, {})
            for stage in self._stages(stored)
        }

    def _parts(self, field: Field) -> dict[str, Field]:
        scales = self.layout.scales_of(field)
        return {"codes": field} | ({"scales": scales} if scales else {})

    def _tensors(self, inputs: Inputs, observed: Outputs) -> Iterator[_Stored]:
        after, slots = self.cache({**inputs, **observed}), inputs["slots"]
        places, heads = self.layout.places(after.geometry), after.geometry.heads
        is_token = self.signature.is_token(slots)
        for field in self.layout.values:
            x = inputs[field.name].reshape(len(slots), heads, inputs[field.name].shape[-1])
            codes = {
                name: after.at_tokens(part.name, slots, is_token)
                for name, part in self._parts(field).items()
                if places[part.name].buffer in observed
            }
            turns = bool(self.options.rope) and field.name == self.scheme.rotated.name
            positions = [inputs["positions"]] if turns else []
            tokens = Tokens.among(is_token, [x, *positions, *codes.values()])
            angles = inputs["cos_sin"][positions[0][tokens.firsts]] if turns else None
            scale = self.given_scale(inputs, field, heads)
            yield _Stored(field, tokens, tokens.pool(x), angles, scale, codes)

    def _stages(self, stored: _Stored) -> list[Allowed]:
        """In the first sound way that gives the kernel's codes, or else in the nearest."""
        got = {name: stored.tokens.pool(codes) for name, codes in stored.codes.items()}
        tried = []
        for stages in self._in_each_way(stored, got):
            wrong = sum(int(s.rejects(got[s.output]).sum()) for s in stages if s.output in got)
            if not wrong:
                return stages
            tried.append((wrong, stages))
        return min(tried, key=lambda each: each[0])[1]

    def _in_each_way(self, stored: _Stored, got: Outputs) -> Iterator[list[Allowed]]:
        recipe, is_turned = self.quantizer.recipe, stored.angles is not None
        is_open = recipe.static and self.options.division == ANY
        found = self.rope_rounding if is_turned else None
        notes = (f"{WAY}: {ROPE_ROUNDINGS[found]}.",) if found else ()
        for rounding in self._rope_roundings()[: None if is_turned else 1]:
            x, bounds = self._values(stored, [rounding])
            if not self.scheme.is_quantized(stored.field):
                plain = Allowed.within("codes", stored.field.format, bounds or Interval.of(x))
                yield [replace(plain, notes=notes)]
                continue
            call = Call(x, got, bounds, stored.scale)
            for division in _SOUND_DIVISIONS[: None if is_open else 1]:
                scaled = recipe.scaled.replace(DIVISIONS["exact"], DIVISIONS[division])
                quantizer = self.quantizer.with_fields(scaled=scaled) if is_open else self.quantizer
                yield (
                    stages := [
                        replace(s, notes=s.notes + notes) for s in quantizer.allowed_for(call)
                    ]
                )
                if is_open and _is_far_off(stages[0], got["codes"]):
                    break

    def _rope_roundings(self) -> list[str]:
        chosen = self.rope_rounding or self.options.rope_rounding
        if chosen != ANY:
            return [chosen]
        # To store the keys as they are is to round the result.
        return list(ROPE_ROUNDINGS)[not self.scheme.is_quantized(self.scheme.rotated) :]

    def _values(self, stored: _Stored, roundings: Sequence[str]) -> tuple[Array, Interval | None]:
        """What goes on to be stored, and its range if it was turned in any of these ways."""
        x, angles = stored.x, stored.angles
        if angles is None:
            return x, None

        def turned(rounding: str) -> Interval:
            products = x.dtype if rounding == "products" else _FLOAT32
            # Unrounded, the scale's reciprocal may be multiplied into the cosines and sines.
            folded = 2 * (rounding == "none" and self.scheme.is_quantized(stored.field))
            sums = rotated(x, angles, str(self.options.rope), products, folded)
            return sums.rounded(_FLOAT32 if rounding == "none" else x.dtype)

        bounds = reduce(Interval.hull, map(turned, roundings))
        return bounds.value.astype(_FLOAT32 if "none" in roundings else x.dtype), bounds

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        yield from super().cases(check, plan)
        if check == "nonfinite":
            inputs = self.ordinary(self.plain_shape(plan), plan.dtype)
            poison = filled_buffers(self.layout, self.signature.geometry(inputs), 0xFF)
            yield Case("a cache that is full of NaN", inputs | poison)
            is_padding = ~self.signature.is_token(inputs["slots"])
            for field in self.layout.values:
                inputs[field.name] = inputs[field.name].copy()
                inputs[field.name][is_padding] = np.nan
            yield Case("NaN in the padding", inputs)

    # The kernel's way.

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Self:
        own = {"dtypes": declared.get("dtypes", self.signature.dtypes)}
        return replace(self, quantizer=self.quantizer.specialize(device, own))

    def probes(self, plan: Plan) -> Iterator[Case]:
        yield from self.quantizer_cases(self.quantizer.probes(self.plain_rows(plan)), plan)
        if self.options.rope and self.options.rope_rounding == ANY:
            yield Case(_TURNED, self.ordinary(self.plain_shape(plan), plan.dtype), is_ordinary=True)

    def settled(self, calls: Sequence[Answered]) -> Self:
        own = [call for call in calls if call[0].label != _TURNED]
        found = replace(self, quantizer=self.quantizer.settled_by(own, self.signature, self._call))
        turned = [call for call in calls if call[0].label == _TURNED]
        for rounding in self._rope_roundings() if turned else ():
            held = replace(found, rope_rounding=rounding)
            with suppress(WrongSignature):
                verdicts = (each for case, got in turned for each in judge(held, case.inputs, got))
                if not any(each.mismatches for each in verdicts):
                    return held
        return found

    def _call(self, inputs: Inputs, observed: Outputs) -> Call:
        """That of the last quantised tensor, which is turned only if it is the only one."""
        *_, last = (s for s in self._tensors(inputs, observed) if self.scheme.is_quantized(s.field))
        x, bounds = self._values(last, self._rope_roundings())
        got = {name: last.tokens.pool(codes) for name, codes in last.codes.items()}
        return Call(x, got, bounds, last.scale)

    # Words.

    def explain(self) -> list[Section]:
        return [self.layout_section(), *self.writing_sections(), *self.source_sections()]

    def writing_sections(self) -> list[Section]:
        own = dict(self.quantizer.explain()) if self.scheme.recipe else {}
        plain = [f.name for f in self.layout.values if not self.scheme.is_quantized(f)]
        arithmetic, acceptance = own.get("Arithmetic", []), own.get("Acceptance", ["Exact."])
        if (recipe := self.scheme.recipe) and recipe.static:
            scales = " or ".join(self.scheme.given_scales)
            arithmetic = [f"scale        = {scales}", *arithmetic[-3:]]
            acceptance = ["Exact."]
            own["Edge rules"] = [rule for rule in own["Edge rules"] if "amax" not in rule]
            if self.options.division == ANY:
                ways = ", ".join(DIVISIONS[each] for each in _SOUND_DIVISIONS)
                acceptance = [f"Exact, with each tensor of a call in any one of: {ways}."]
        arithmetic = [*arithmetic, *(f"{name} is stored as it is." for name in plain)]
        if rope := self.options.rope:
            arithmetic = [
                f"First each pair (a, b) of {self.scheme.rotated.name}, at {PAIRINGS[rope]}, "
                "becomes (a * cos - b * sin, b * cos + a * sin).",
                *arithmetic,
            ]
            ways = "; or ".join(map(ROPE_ROUNDINGS.__getitem__, self._rope_roundings()))
            acceptance = [*acceptance, f"Either product may be fused. For the whole run, {ways}."]
        acceptance = [*acceptance, "Every byte of every other slot must stay, NaN's too."]
        kept_titles = (title for title in ("Ways", "Edge rules", "Oddities") if title in own)
        return [
            ("Arithmetic", arithmetic),
            *((title, own[title]) for title in kept_titles),
            ("Acceptance", acceptance),
        ]

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        kind, _, name = output.partition(" ")
        if kind == "kept":
            page, offset, head, _ = index
            slot = page * self.signature.geometry(inputs).page_size + offset
            return [self.slot_line(inputs, slot, head, "; no token has it")]
        (token, head, at), field = index, self.layout.field(name)
        source = self.layout.field(field.of or name)
        alone = self.signature.cropped(inputs, 0, slice(token, token + 1))
        stored = next(each for each in self._tensors(alone, {}) if each.field == source)
        lines = [self.slot_line(inputs, int(inputs["slots"][token]), head)]
        x, _ = self._values(stored, self._rope_roundings()[:1])
        if stored.angles is not None and not field.of:
            lines += self._rope_lines(stored.x[head, 0], stored.angles[0], at)
        if not self.scheme.is_quantized(source):
            return [*lines, value_line("input", x[head, 0, at])]
        given = {} if stored.scale is None else {"decode_scale": stored.scale}
        stage = "scales" if field.of else "codes"
        for line in self.quantizer.trace({"x": x} | given, stage, (head, 0, at)):
            if line.label == "decode_scale":
                lines.append(line.model_copy(update={"label": self.scheme.given_scale(source)}))
            elif line.label != "scale" or not self.quantizer.recipe.static:
                lines.append(line)
        return lines

    def _rope_lines(self, head: Array, angles: Array, at: int) -> list[Line]:
        half, number = len(angles) // 2, np.arange(len(angles))
        pairs = np.stack([number[each] for each in pairs_of(str(self.options.rope), 2 * half)], 1)
        lines = []
        for angle in np.flatnonzero((pairs == at).any(axis=1)):
            lines += [value_line(f"unturned[{each}]", head[each]) for each in pairs[angle]]
            lines += [value_line("cos", angles[angle]), value_line("sin", angles[half + angle])]
        return lines


def _is_far_off(allowed: Allowed, codes: Array) -> bool:
    """Whether some code is wrong by more than the one step that another division can make."""
    wrong = allowed.rejects(codes)
    ends = allowed.ends or (allowed.expected,)
    got, *due = (rank_of(allowed.format, each[wrong]).astype(int) for each in (codes, *ends))
    return bool((np.abs(got - due).min(axis=0) > 1).any())


def _unchanged(field: Field, before: Cache, after: Cache, stays: Array) -> Allowed:
    pages, page_size, heads, head_dim = after.geometry
    shape = (pages, page_size, heads, field.count(head_dim))
    old, new = (cache.read(field.name).reshape(shape) for cache in (before, after))
    buffer = after.layout.places(after.geometry)[field.name].buffer
    judged = stays.reshape(pages, page_size, 1, 1)
    allowed = Allowed(
        buffer, field.format, old, label=kept(field), judged=judged, arrange=lambda _: new
    )
    # Here one NaN does not stand for another.
    return allowed.instead(True, lambda format, got: got == old, opens=False)
