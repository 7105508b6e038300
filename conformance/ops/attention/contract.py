"""`attention/paged`: queries against the keys and values in a paged cache."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_zero
from bitparity.conformance.core.contract import EVERYTHING, Contract, Reach, Section
from bitparity.conformance.core.declarations import UNLIMITED
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import FLOAT32
from bitparity.conformance.core.registry import operation
from bitparity.conformance.judging.display import range_line
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.cases import MIXED, Cases
from bitparity.conformance.ops.attention.explanation import explanation
from bitparity.conformance.ops.attention.options import AttentionOptions
from bitparity.conformance.ops.attention.ports import DIMS, PagedSignature
from bitparity.reference.base.arrays import Array, DType, Shape, round_up
from bitparity.reference.base.counting import counted
from bitparity.reference.bounds.attention import Attended, attend, with_rounded_operands
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.caches.attention import Attention
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line

# From a batch, the number of a sequence and its attention, to what a faulty kernel computes.
Edit = Callable[[Batch, int, Attention], Attention]

_LSE_UNITS = {"ln": 1.0, "log2": math.log(2)}


@operation("attention", ["paged"])
@dataclass(frozen=True, kw_only=True)
class PagedAttention(Contract):
    options: AttentionOptions
    # What the kernel declares of its sizes, which every sequence of a batch must heed.
    units: Shape = (1,) * len(DIMS)
    limits: Shape = (UNLIMITED,) * len(DIMS)
    on_gpu: bool = False
    # A suspect's changes.
    edits: tuple[Edit, ...] = ()
    rounding: str = "nearest_even"
    may_be_vague: bool = False

    @cached_property
    def signature(self) -> PagedSignature:
        return PagedSignature.of(self.options)

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Contract:
        own = self.signature.dims.values()
        return replace(
            self,
            units=tuple(map(math.lcm, own, declared.get("multiple_of", self.units))),
            limits=declared.get("max_shape", self.limits),
            on_gpu=device.startswith("cuda"),
        )

    @property
    def reach(self) -> Reach:
        return replace(EVERYTHING, dim=0, can_repeat_rows=True, looks_up=True)

    @property
    def value_checks(self) -> tuple[str, ...]:
        has_nan = self.options.format != "int8" or self.options.scales == "token"
        return ("boundaries", "nonfinite") if has_nan else ("boundaries",)

    def cases_in(self, dtype: DType) -> Cases:
        return Cases(self.options, dtype, self.units, self.limits)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        cases = self.cases_in(plan.dtype)
        made = {"boundaries": cases.boundaries, "nonfinite": cases.nonfinite}
        return made[check]() if check in self.value_checks else iter(())

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        """Its heads take turns at the exact patterns, so that any size is judged sharply."""
        # Of those, the dyadic one shows most by itself: every key counts, and so does its score.
        is_lone = shape[DIMS.index("sequences")] == shape[DIMS.index("kv_heads")] == 1
        turns = MIXED[::-1] if is_lone else MIXED
        return self.cases_in(dtype).builder(shape, patterns=turns).inputs()

    def other_inputs(self, inputs: Inputs) -> Inputs:
        pages = Batch(self.options, inputs).geometry.pages
        kept = {name: inputs[name] for name in ("query_starts", "kv_lengths")}
        table = {"block_table": pages - 1 - inputs["block_table"]}
        return super().other_inputs(inputs) | kept | table

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        batch, rows = Batch(self.options, inputs), inputs["q"].shape[:2]
        out, lse = np.zeros((3, *rows, batch.geometry.head_dim)), np.zeros((3, *rows))
        for sequence in batch.with_queries():
            parts = self._bounds(self.attention(batch, sequence), batch.activations)
            for whole, part in zip((out, lse), parts, strict=True):
                ends = part.value, part.low, part.high
                whole[:, batch.tokens(sequence)] = [batch.by_query(each) for each in ends]
        return self._codes(Interval(*out), Interval(*lse), batch.activations)

    def allowed_in_row(self, inputs: Inputs, token: int, head: int) -> Iterator[Allowed]:
        """For one head of one query, which costs far less than the whole call."""
        batch = Batch(self.options, inputs)
        out, lse = self._bounds(self.row(batch, token, head), batch.activations)
        return self._codes(out[0, 0], lse[0, 0], batch.activations)

    def attention(self, batch: Batch, sequence: int) -> Attention:
        # A fault may reach into the rest of the last page.
        whole_pages = round_up(batch.requests[sequence].keys, batch.geometry.page_size)
        attention = batch.attention(sequence, whole_pages if self.edits else None)
        for edit in self.edits:
            attention = edit(batch, sequence, attention)
        return attention

    def row(self, batch: Batch, token: int, head: int) -> Attention:
        sequence = batch.sequence_of(token)
        attention, query = self.attention(batch, sequence), token - batch.tokens(sequence).start
        group = batch.heads // len(attention.q.numbers)
        return attention.of_row(head // group, query * group + head % group)

    def _bounds(self, attention: Attention, activations: DType) -> Attended:
        """`out` and `lse` before their last rounding."""
        options, precision = self.options, self.options.precision(activations)
        v_scale = attention.v.scales
        if options.v_scale_applied == "output":
            attention = replace(attention, v=attention.v._replace(scales=np.ones((1, 1, 1))))
        ways = with_rounded_operands(attention, precision.output)
        outs, lses = zip(*(attend(way, precision) for way in ways), strict=True)
        if options.sinks and options.lse and not options.sink_in_lse:
            lses = tuple(attend(replace(way, sinks=None), precision).lse for way in ways)
        out, lse = reduce(Interval.hull, outs), reduce(Interval.hull, lses)
        if options.v_scale_applied == "output":
            out = (out.rounded(activations) * v_scale).after(1)
        lse = lse.where(~np.isneginf(lse.value), float(options.empty_lse))
        return Attended(out, lse.map(lambda end: end / _LSE_UNITS[options.lse or "ln"]))

    def _codes(self, out: Interval, lse: Interval, activations: DType) -> Iterator[Allowed]:
        format = get_format(activations)
        allowed = _with_either_zero(Allowed.within("out", format, out, self.rounding), format)
        with np.errstate(all="ignore"):
            typical = np.sqrt(np.square(out.value).mean(-1, keepdims=True))
            is_narrow = out.high - out.value <= np.fmax(typical, np.abs(out.value))
        # Outputs that are too small for their format have only zero to be, which is no vagueness.
        is_vague = ~is_narrow & (allowed.ends is not None and np.not_equal(*allowed.ends))
        yield replace(
            allowed, unjudged=is_vague if is_vague.any() and not self.may_be_vague else None
        )
        if self.options.lse:
            yield Allowed.within("lse", FLOAT32, lse)

    def why_unjudged(self, inputs: Inputs) -> str:
        return (
            "they meet NaN or inf, or the roundings of their weights could hide an error as large "
            "as an output. Use fewer keys, or values whose mean is not zero; or use "
            "`check`, whose inputs have weights that do not round."
        )

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        token, head = index[:2]
        batch = Batch(self.options, inputs)
        sequence = batch.sequence_of(token)
        request, row = batch.requests[sequence], self.row(batch, token, head)
        query, (first,), (end,) = token - batch.tokens(sequence).start, row.first, row.end
        lines = [
            Line(label="sequence", value=str(sequence), note=f"of {counted(request.keys, 'key')}"),
            Line(label="query", value=str(query), note=f"at position {request.positions[query]}"),
            Line(label="head", value=str(head), note=f"reads KV head {head // batch.group}"),
            Line(label="sees keys", value=f"{first} to {end - 1}" if first < end else "none"),
        ]
        if first < end:
            weights = row.weights()[0, 0]
            key = int(weights.argmax())
            note = f"{batch.place_of(batch.slots(sequence)[key])}, weighs {weights[key]:.3g}"
            lines.append(Line(label="heaviest key", value=str(key), note=note))
        exact = self._bounds(row, batch.activations)[output == "lse"]
        return [*lines, range_line("before rounding", exact, (0, 0, *index[2:]))]

    def explain(self) -> list[Section]:
        return explanation(self.options)


def _with_either_zero(allowed: Allowed, format: Format) -> Allowed:
    """The sign of a zero sum depends on its order, and does not make it a second value."""

    def unsigned(codes: Array) -> Array:
        return np.where(codes == format.sign_bit, 0, codes)

    low, high = map(unsigned, allowed.ends or (allowed.expected,) * 2)
    either = replace(allowed, expected=unsigned(allowed.expected), ends=(low, high))
    return either.also(low == 0, any_zero, opens=False)
