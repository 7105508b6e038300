"""`fused/layernorm_backward` and `fused/rmsnorm_backward`."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EDGE_CHECKS, Reach, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused.base import (
    EXACT_SUMS,
    IN_FLOAT32,
    MATRIX,
    TE_SOURCE,
    Fused,
    dtype_for,
    input_lines,
    row_sums_text,
)
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import get_format
from bitparity.reports.model.record import Line


@operation("fused", ["layernorm_backward", "rmsnorm_backward"])
class Backward(Fused):
    value_checks = EDGE_CHECKS

    @cached_property
    def signature(self) -> Signature:
        norm = self.options.norm
        sums = ("dgamma", "dbeta") if norm.centred else ("dgamma",)
        return Signature(
            inputs=(
                Port("dz", MATRIX, note="the gradient of the output"),
                Port("x", MATRIX, note="what the forward pass was given"),
                *(Port(name, ("rows", None), FLOAT32) for name in norm.statistic_names),
                self.options.weight_port("gamma"),
            ),
            outputs=(
                Port("dx", MATRIX, like="x"),
                *(Port(n, ("cols",), like="gamma") for n in sums),
            ),
            rows_are_tokens=True,
        )

    @property
    def reach(self) -> Reach:
        return Reach(whole_rows=True, all_rows=True, batch_invariant=self.batch_invariant)

    def explain(self) -> list[Section]:
        norm = self.options.norm
        arithmetic = [
            f"y = rsigma * {'(x - mu)' if norm.centred else 'x'}",
            f"d = {'(1 + gamma)' if norm.zero_centered_gamma else 'gamma'} * dz",
            f"dx = rsigma * (d - mean(d * y) * y{' - mean(d)' if norm.centred else ''})",
            "dgamma = the sum of each column of dz * y",
        ]
        if norm.centred:
            arithmetic.append("dbeta = the sum of each column of dz")
        arithmetic += [IN_FLOAT32, "Each output is rounded once, to nearest even."]
        edges = ["A NaN reaches its row of dx and its column of the sums."]
        rules, source = [row_sums_text(norm), EXACT_SUMS], TE_SOURCE.format("normalization/")
        return wording.explanation(arithmetic, edges, acceptance=rules, source=source)

    def from_values(self, x: Array) -> Inputs:
        return self._inputs(x, rows.activations(x.shape, x.dtype))

    def _inputs(self, dz: Array, x: Array) -> Inputs:
        norm, dtype = self.options.norm, dtype_for(self.options.weight_dtype, x.dtype)
        saved = {
            name: np.nan_to_num(each.value, posinf=0, neginf=0).astype(np.float32)
            for name, each in norm.statistics(norm.moments(x)).items()
        }
        gamma = rows.gamma(x.shape[1], dtype, norm.zero_centered_gamma)
        return {"dz": dz, "x": x, **saved, "gamma": gamma}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, values in rows.CASES[check](plan):
            is_narrow = plan.is_narrow(values)
            yield Case(f"dz: {label}", self.from_values(values), is_narrow=is_narrow)
            if label != rows.NEAR_OVERFLOW:
                inputs = self._inputs(rows.noise(values.shape, plan.dtype), values)
                yield Case(f"x: {label}", inputs, is_narrow=is_narrow)
        for label, gain in rows.gains(check, plan.plain_shape()[1]):
            inputs = self.from_values(rows.noise(plan.plain_shape(), plan.dtype))
            gamma = rows.gamma_of(gain, inputs["gamma"], self.options.zero_centered_gamma)
            yield Case(label, inputs | {"gamma": gamma})
        for label, dz in rows.exact_sums(plan) if check == "boundaries" else ():
            inputs = self._inputs(dz, dz[::-1, ::-1].copy())
            plain = {"mu": 0.0, "rsigma": 0.5}
            inputs |= {n: np.full_like(inputs[n], plain[n]) for n in plain if n in inputs}
            yield Case(label, inputs, sums_exactly=True)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield self.rounded("dx", get_format(inputs["x"].dtype), self.dx(inputs))
        for name, sums in self.column_sums(inputs, observed.repeats).items():
            yield self.rounded(name, get_format(inputs["gamma"].dtype), sums[0])

    def dx(self, inputs: Inputs) -> Interval:
        return self.options.norm.input_gradient(**inputs)

    def column_sums(self, inputs: Inputs, repeats: Array | int) -> dict[str, Interval]:
        given = inputs["dz"], inputs["x"], inputs["rsigma"], inputs.get("mu")
        return self.options.norm.weight_gradients(*given, repeats)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return input_lines(inputs, index) if output == "dx" else []
