"""A step and then TransformerEngine's scaled FP8 cast, or a plain rounding to the input's dtype."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS, VALUE_CHECKS, Reach, Section
from bitparity.conformance.core.legacy import cropped
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, both_signs, narrow, repeated
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.judging.display import place_on_grid, range_line, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused import sentences
from bitparity.conformance.ops.fused.choices import (
    dtype_option,
    format_option,
    resolved,
    rounded_text,
)
from bitparity.conformance.ops.fused.narrow_sums import kept_in
from bitparity.conformance.ops.fused.operands import Operand
from bitparity.conformance.ops.fused.stages import Staged, Stages
from bitparity.conformance.ops.fused.steps import Normalise, Step
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape
from bitparity.reference.bounds.intervals import Interval, total
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line

_MOMENTS = ("before_rounding", "after_rounding")
_HIGH_AMAX = 2.0**20


@dataclass(frozen=True, kw_only=True)
class Forward(Staged):
    """`format` is None if the result is returned as `y`, in the input's dtype."""

    step: Step
    format: Format | None
    with_amax: bool
    transposes: bool = False
    with_dbias: bool = False
    intermediate_dtype: str = "float32"
    amax_taken: str = "after_rounding"
    dbias_taken: str = "before_rounding"
    # Only the diagnosis changes these, to model a fault.
    rounding: str = "nearest_even"
    overflow: str = "saturate"
    fault: str | None = None
    sums_in: str | None = None

    @staticmethod
    def fields_from(
        step: Step,
        options: Options,
        *,
        plain: bool = False,
        transposes: bool = False,
        with_dbias: bool = False,
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "step": step,
            "format": None if plain else format_option(options),
            "with_amax": options.flag("with_amax") if plain else True,
            "transposes": transposes,
            "with_dbias": with_dbias,
        }
        if step.adds_bits:
            fields["intermediate_dtype"] = (
                "input" if plain else dtype_option(options, "intermediate_dtype")
            )
            fields["amax_taken"] = options.choice("amax_taken", "after_rounding", _MOMENTS)
        if step.adds_bits and with_dbias:
            fields["dbias_taken"] = options.choice("dbias_taken", "before_rounding", _MOMENTS)
        return fields

    @property
    def takes(self) -> tuple[Operand, ...]:
        scale = [Operand("scale", "scalar", "float32")] if self.format else []
        return *self.step.operands, *scale, *self._amax()

    @property
    def gives(self) -> tuple[Operand, ...]:
        codes = f"{self.format.name} codes, as uint8" if self.format else ""
        return (
            Operand("codes", "matrix", codes) if codes else Operand("y", "matrix", "in x's dtype"),
            *[Operand("transposed", "transposed", "the same codes")] * self.transposes,
            *[Operand("dbias", "cols", "in dy's dtype")] * self.with_dbias,
            *(Operand(name, "rows", "float32") for name in self.step.statistic_names),
            *self._amax(),
            *[Operand("scale_inv", "scalar", "float32")] * bool(codes),
        )

    def _amax(self) -> list[Operand]:
        holds = "float32, the running value; a kernel may update it in place"
        return [Operand("amax", "scalar", holds)] * self.with_amax

    @property
    def rows_are_independent(self) -> bool:
        return self.batch_invariant or not self.step.adds_bits

    @property
    def old_reach(self) -> Reach:
        return Reach(
            whole_rows=isinstance(self.step, Normalise),
            all_rows=self.with_dbias,
            in_order=bool(self.fault or self.sums_in),
        )

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS if isinstance(self.step, Normalise) else VALUE_CHECKS

    def explain(self) -> list[Section]:
        def at(moment: str) -> str:
            return rounded_text("v", self.intermediate_dtype) if moment == "after_rounding" else "v"

        rounded = at("after_rounding")
        formulas = {
            "codes": f"{rounded} * scale, rounded to nearest, ties to even",
            "y": rounded,
            "transposed": "the codes, transposed",
            "dbias": f"the sum of each column of {at(self.dbias_taken)}, rounded once",
            "amax": f"max(amax, |{at(self.amax_taken)}|), taken before scaling",
            "scale_inv": "1 / scale",
        }
        outputs = [f"{g.name} = {formulas[g.name]}" for g in self.gives if g.name in formulas]
        edges = [wording.overflow_rule_text(self.format, "saturate")] if self.format else []
        edges += ["amax ignores NaN and keeps inf."] * self.with_amax
        return [
            ("Arithmetic", [*self.step.formulas(), *outputs, sentences.IN_FLOAT32]),
            ("Edge rules", edges + sentences.edge_rules(self.step)),
            ("Acceptance", sentences.acceptance(self.step, [each.name for each in self.gives])),
            *sentences.origin(self.step),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return (2.0**-8, 2.0**6) if self.step.adds_bits else (2.0**-14, 2.0**14)

    def from_values(self, x: Array) -> Inputs:
        return self._calibrated(self.step.from_values(x))

    def _calibrated(self, tensors: Inputs, running: float | None = None) -> Inputs:
        earlier = self.step.typical_amax(next(iter(tensors.values())))
        scale = self.format.max_value / earlier if self.format else 1.0
        return self._with_state(tensors, scale, earlier if running is None else running)

    def _with_state(self, tensors: Inputs, scale: float, amax: float) -> Inputs:
        state = {"scale": scale, "amax": amax}
        scalars = (each.name for each in self.takes if each.extent == "scalar")
        return tensors | {name: np.asarray(state[name], np.float32) for name in scalars}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for scale, amax in ((1.0, 0.0), (3.3, _HIGH_AMAX)):
            for label, tensors in self._aimed_at_format(check, plan, scale):
                yield Case(f"{label}, scale {scale}", self._with_state(tensors, scale, amax))
        for case in self.step.cases(check, plan):
            yield replace(case, inputs=self._calibrated(case.inputs, running=0.0))
        if check != "boundaries":
            return
        noise = self.step.from_values(rows.noise(plan.plain_shape(), plan.dtype))
        yield Case("a running amax above every value", self._calibrated(noise, _HIGH_AMAX))
        for label, x in rows.peaks(plan):
            yield Case(label, self._carrying(x))
        for label, x in rows.exact_sums(plan) if self.with_dbias else ():
            yield Case(label, self._carrying(x), sums_exactly=True)

    def _carrying(self, x: Array) -> Inputs:
        return self._with_state(self.step.carrying(x) or self.step.from_values(x), 7.0, 0.5)

    def _aimed_at_format(
        self, check: str, plan: Plan, scale: float
    ) -> Iterator[tuple[str, Inputs]]:
        if self.format is None:
            return
        step = self.step
        if not isinstance(step, Normalise):
            for label, x in elementwise.CASES[check](self.format, plan, scale):
                yield label, step.carrying(x) or {}
        elif step.norm.centred and check == "boundaries":
            inputs = step.with_gain(step.from_values(rows.noise(plan.plain_shape(), plan.dtype)), 0)
            ties = both_signs(elementwise.turning_points(self.format)[1::2]) / scale
            beta = repeated(narrow(ties, inputs["beta"].dtype), inputs["beta"].shape)
            yield "a gain of zero, and beta on each midpoint", inputs | {"beta": beta}

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        own = get_format(next(iter(inputs.values())).dtype)
        formats = {each.name: get_format("fp32") for each in self.gives}
        eight_bits = dict.fromkeys(("codes", "transposed"), self.format) if self.format else {}
        return self.stored(inputs, formats | {"y": own, "dbias": own} | eight_bits)

    def values(self, inputs: Inputs, stages: Stages | None = None) -> dict[str, Interval]:
        """The step's value, on either side of the intermediate rounding."""
        statistics = self.step.statistics(inputs)
        if stages:
            for name, allowed in statistics.items():
                stages.judge(name, allowed)
                statistics[name] = stages.settled(name, allowed)
        before = self.step.values(inputs, statistics)
        dtype = resolved(self.intermediate_dtype, next(iter(inputs.values())).dtype)
        after = before if dtype == FLOAT_DTYPES["float32"] else before.rounded(dtype)
        return {"before_rounding": before, "after_rounding": after}

    def walk(self, inputs: Inputs, stages: Stages) -> None:
        at = self.values(inputs, stages)
        if self.format:
            scaled = at["after_rounding"] * inputs["scale"]
            stages.judge("codes", scaled, self.rounding, self.overflow)
            if self.transposes:
                stages.judge_transposed("transposed", "codes", scaled, self.rounding, self.overflow)
        else:
            stages.judge("y", at["before_rounding"], self.rounding)
            at["after_rounding"] = stages.settled("y", at["after_rounding"])
        if self.with_dbias:
            terms = self._dbias_terms(inputs, at, stages)
            sums = total(terms, axis=0, repeats=stages.repeats)
            stages.judge(
                "dbias", kept_in(self.sums_in, sums, terms.value) if self.sums_in else sums
            )
        if self.with_amax:
            stages.judge("amax", _merged_amax(self._amax_terms(inputs, at), inputs["amax"]))
        if self.format:
            with np.errstate(all="ignore"):
                stages.judge("scale_inv", Interval.of(1 / inputs["scale"]))

    def _dbias_terms(self, inputs: Inputs, at: dict[str, Interval], stages: Stages) -> Interval:
        terms = at[self.dbias_taken]
        if self.fault == "dbias-from-codes":
            with np.errstate(all="ignore"):
                inverse = 1 / inputs["scale"].astype(np.float64)
            return (stages.settled("codes", terms * inputs["scale"]) * inverse).after(2)
        return terms.map(lambda end: end[:-1]) if self.fault == "sum-skips-last-row" else terms

    def _amax_terms(self, inputs: Inputs, at: dict[str, Interval]) -> Interval:
        terms = at[self.amax_taken]
        match self.fault:
            case "amax-after-scaling":
                return terms * inputs["scale"]
            case "signed-amax":
                return terms.map(lambda end: np.maximum(end, 0))
            case "amax-of-input":
                return Interval.of(next(iter(inputs.values())))
            case "amax-in-bfloat16" | "amax-in-float16":
                return terms.rounded(FLOAT_DTYPES[self.fault.removeprefix("amax-in-")])
            case "amax-skips-last-row":
                return terms.map(lambda end: end[:-1])
        return terms

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        state = [value_line(name, array) for name, array in inputs.items() if not array.ndim]
        if output not in ("codes", "transposed", "y"):
            return state if output in ("amax", "scale_inv") else []
        row, column = index[::-1] if output == "transposed" else index
        alone = cropped(inputs, 0, slice(row, row + 1))
        lines = self.operand_lines(alone, (0, column))
        lines += [
            range_line(name, each, (0, 0)) for name, each in self.step.statistics(alone).items()
        ]
        v = self.values(alone)["after_rounding" if self.format else "before_rounding"]
        lines += [range_line("v", v, (0, column))] * self.step.adds_bits
        if self.format:
            scaled = (v * inputs["scale"]).rounded().value[0, column].astype(np.float32)
            lines += [state[0], value_line("scaled", scaled, place_on_grid(scaled, self.format))]
        return lines


def _merged_amax(values: Interval, running: Array) -> Interval:
    def merged(magnitudes: Array) -> Array:
        return np.asarray(np.maximum(running, np.fmax.reduce(magnitudes, None, initial=0)))

    if values.is_point:
        return Interval.of(merged(values.largest))
    return Interval(*map(merged, (np.abs(values.value), values.smallest, values.largest)))
