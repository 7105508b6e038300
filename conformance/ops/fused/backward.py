"""`fused/layernorm_backward` and `fused/rmsnorm_backward`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS, Reach, Section
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused import sentences
from bitparity.conformance.ops.fused.choices import norm_from, resolved, weight_dtype_option
from bitparity.conformance.ops.fused.narrow_sums import kept_in
from bitparity.conformance.ops.fused.operands import Operand
from bitparity.conformance.ops.fused.stages import Staged, Stages
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds.norms import Norm
from bitparity.reference.formats.table import get_format
from bitparity.reports.model.record import Line


@dataclass(frozen=True, kw_only=True)
class Backward(Staged):
    norm: Norm
    weight_dtype: str
    # Only the diagnosis changes these, to model a fault.
    rounding: str = "nearest_even"
    sums_in: str | None = None

    @staticmethod
    def fields_from(options: Options, centred: bool) -> dict[str, Any]:
        norm = norm_from(options, centred, forward=False)
        return {"norm": norm, "weight_dtype": weight_dtype_option(options)}

    @property
    def takes(self) -> tuple[Operand, ...]:
        return (
            Operand("dz", "matrix", "the gradient of the output"),
            Operand("x", "matrix", "what the forward pass was given"),
            *(Operand(name, "rows", "float32") for name in self.norm.statistic_names),
            Operand("gamma", "cols", "in x's dtype" if self.weight_dtype == "input" else "float32"),
        )

    @property
    def gives(self) -> tuple[Operand, ...]:
        weights = ("dgamma", "dbeta") if self.norm.centred else ("dgamma",)
        return (
            Operand("dx", "matrix", "in x's dtype"),
            *(Operand(name, "cols", "in gamma's dtype") for name in weights),
        )

    @property
    def old_reach(self) -> Reach:
        in_order = bool(self.norm.fault or self.sums_in)
        return Reach(whole_rows=True, all_rows=True, in_order=in_order)

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS

    def explain(self) -> list[Section]:
        centred = self.norm.centred
        arithmetic = [
            f"y = rsigma * {'(x - mu)' if centred else 'x'}",
            f"d = {'(1 + gamma)' if self.norm.zero_centered_gamma else 'gamma'} * dz",
            f"dx = rsigma * (d - mean(d * y) * y{' - mean(d)' * centred})",
            "dgamma = the sum of each column of dz * y",
            *["dbeta = the sum of each column of dz"] * centred,
            sentences.IN_FLOAT32,
            "Each output is rounded once, to nearest even.",
        ]
        return [
            ("Arithmetic", arithmetic),
            ("Edge rules", ["A NaN reaches its row of dx and its column of the sums."]),
            ("Acceptance", [sentences.row_sums(self.norm), sentences.EXACT_SUMS]),
            *sentences.source("normalization/"),
        ]

    def from_values(self, x: Array) -> Inputs:
        return self._inputs(x, rows.activations(x.shape, x.dtype))

    def _inputs(self, dz: Array, x: Array) -> Inputs:
        dtype = resolved(self.weight_dtype, x.dtype)
        saved = {
            name: np.nan_to_num(each.value, posinf=0, neginf=0).astype(np.float32)
            for name, each in self.norm.statistics(x).items()
        }
        gamma = rows.gamma(x.shape[1], dtype, self.norm.zero_centered_gamma)
        return {"dz": dz, "x": x, **saved, "gamma": gamma}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for label, values in rows.CASES[check](plan):
            is_narrow = plan.is_narrow(values)
            yield Case(f"dz: {label}", self.from_values(values), is_narrow=is_narrow)
            if label != rows.NEAR_OVERFLOW:
                inputs = self._inputs(rows.noise(values.shape, plan.dtype), values)
                yield Case(f"x: {label}", inputs, is_narrow=is_narrow)
        for label, dz in rows.exact_sums(plan) if check == "boundaries" else ():
            inputs = self._inputs(dz, dz[::-1, ::-1].copy())
            plain = {"mu": 0.0, "rsigma": 0.5}
            saved = {
                name: np.full_like(inputs[name], plain[name]) for name in self.norm.statistic_names
            }
            yield Case(label, inputs | saved, sums_exactly=True)

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        weights = get_format(inputs["gamma"].dtype)
        return self.stored(
            inputs, {"dx": get_format(inputs["x"].dtype), "dgamma": weights, "dbeta": weights}
        )

    def walk(self, inputs: Inputs, stages: Stages) -> None:
        given = inputs["dz"], inputs["x"], inputs.get("mu"), inputs["rsigma"], inputs["gamma"]
        for name, allowed in self.norm.backward(*given, stages.repeats).items():
            if self.sums_in and name != "dx":
                allowed = kept_in(self.sums_in, allowed, _terms_of(name, inputs))
            stages.judge(name, allowed, self.rounding)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return self.operand_lines(inputs, index) if output == "dx" else []


def _terms_of(output: str, inputs: Inputs) -> Array:
    with np.errstate(all="ignore"):
        dz = inputs["dz"].astype(np.float64)
        if output == "dbeta":
            return dz
        return dz * (inputs["x"].astype(np.float64) - inputs.get("mu", 0)) * inputs["rsigma"]
