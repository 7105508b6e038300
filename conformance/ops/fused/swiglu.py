"""The step silu(gate) * up, with its limits, its orders of gate and up, and masked experts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow
from bitparity.conformance.core.ports import Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.shapes import Shapes, shapes_for
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused.base import (
    MATRIX,
    dtype_for,
    rounded_text,
)
from bitparity.conformance.ops.fused.gated_rows import GatedSignature, with_counts
from bitparity.conformance.ops.fused.steps import SATURATING, Gated, WithStep
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds import activations
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.bounds.norms import Statistics
from bitparity.reference.formats.table import get_format


class SiluMul(Gated):
    argument, multiplier = "gate", "up"
    ports = Port("gate", MATRIX), Port("up", MATRIX)

    def completed(self, signature: Signature) -> Signature:
        return GatedSignature.of(signature, self.options.gate_order, self.options.experts)

    @property
    def passes_values(self) -> bool:
        return not (self.options.limit or self.options.up_offset) and self.options.alpha >= 1

    def formulas(self) -> list[str]:
        options, factor, up = self.options, "silu(gate)", "up"
        if limit := options.limit:
            is_before = options.limit_applied == "before_activation"
            factor = f"silu(min(gate, {limit:g}))" if is_before else f"min({factor}, {limit:g})"
            up = f"clamp(up, -{limit:g}, {limit:g})"
        up = f"({up} + {options.up_offset:g})" if options.up_offset is not None else up
        alpha = "" if options.alpha == 1 else f"{options.alpha:g} * "
        v = f"v = {rounded_text(factor, options.factor_dtype)} * {up}"
        return [f"silu(x) = x / (1 + exp(-{alpha}x))", v]

    def acceptance(self) -> list[str]:
        rules = super().acceptance()
        if self.options.limit:
            rules.append("A NaN that meets the limit may give anything, since fminf drops it.")
        if self.options.experts:
            rules.append("Rows past an expert's count are no part of it, and may get any output.")
        return rules

    def values(self, inputs: Inputs, statistics: Statistics) -> Interval:
        options = self.options
        gate, up = Interval.of(inputs["gate"]), Interval.of(inputs["up"])
        is_before = options.limit_applied == "before_activation"
        factor = activations.silu(
            self.capped(gate) if is_before else gate, options.math, options.alpha
        )
        meets_nan = bool(options.limit) and np.isnan(factor.value) | np.isnan(up.value)
        factor = factor if is_before else self.capped(factor)
        factor = factor.rounded(dtype_for(options.factor_dtype, inputs["gate"].dtype))
        up = self.clamped(up)
        if options.up_offset:
            # fma(factor, up, factor) adds 1 without rounding the sum, and gives +0 for -1.
            up = up + np.float32(options.up_offset)
            v = (factor * up.hull(up.rounded())).with_either_zero()
        else:
            # Adding zero turns -0 into +0.
            v = factor * (up if options.up_offset is None else up + 0.0)
        return v.rounded().open_where(np.asarray(meets_nan))

    def capped(self, values: Interval) -> Interval:
        limit = self.options.limit
        return values.map(lambda end: np.minimum(end, np.float32(limit))) if limit else values

    def clamped(self, up: Interval) -> Interval:
        return -self.capped(-self.capped(up)) if self.options.limit else up

    def paired(self, argument: Array, multiplier: Array) -> Inputs:
        inputs, (*experts, rows, _) = super().paired(argument, multiplier), argument.shape
        return with_counts(inputs, np.full(experts, rows)) if experts else inputs

    def from_values(self, x: Array) -> Inputs:
        gate = rows.noise(x.shape, x.dtype, spread=1.5)
        if limit := self.options.limit:
            # One in six lies above it, and few lie so far below zero that the gate is shut.
            gate = narrow((gate.astype(np.float32) / 3 + 0.5) * limit, x.dtype)
        inputs = self.paired(gate, x)
        return with_counts(inputs) if self.options.experts else inputs

    def passing_through(self, x: Array) -> Inputs:
        with np.errstate(invalid="ignore"):
            up = narrow(x.astype(np.float64) / SATURATING, x.dtype)
        return self.paired(np.full_like(x, SATURATING), up)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        yield from super().cases(check, plan)
        if self.options.limit and check == "boundaries":
            gate, up = rows.around_limit(self.options.limit, plan)
            yield Case("values around the limit", self.paired(gate, up))
        # Before a quantiser, its own cases reach up, if they can be passed through.
        is_plain = self.options.subject.endswith("_plain")
        if check != "boundaries" and (is_plain or not self.passes_values):
            for label, x in elementwise.CASES[check](get_format("e5m2"), plan):
                yield Case(f"up: {label}", self.paired(rows.noise(x.shape, x.dtype), x))


class _MaskedShapes(Shapes):
    def large_cases(self, shape: Shape) -> Iterator[Case]:
        """A pool's rows come shuffled, so the experts get their counts afterwards."""
        for case in super().large_cases(shape):
            yield replace(case, inputs=with_counts(case.inputs)) if self.plan.experts else case


shapes_for.register(WithStep, _MaskedShapes)
