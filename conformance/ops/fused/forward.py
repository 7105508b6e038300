"""A step and then TransformerEngine's scaled FP8 cast, or a plain rounding to the input's dtype."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_code
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.plan import (
    Case,
    Inputs,
    Plan,
    both_signs,
    fixed_generator,
    narrow,
    repeated,
    with_element,
)
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.far_scales import far_values
from bitparity.conformance.judging.display import place_on_grid, range_line, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import cases as rows
from bitparity.conformance.ops.fused.base import (
    EXACT_SUMS,
    IN_FLOAT32,
    MATRIX,
    FusedOptions,
    input_lines,
    rounded_text,
)
from bitparity.conformance.ops.fused.steps import (
    AnyRank,
    DGelu,
    Gelu,
    Identity,
    Normalise,
    Step,
    Values,
    WithStep,
)
from bitparity.conformance.ops.fused.swiglu import SiluMul
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds.intervals import Interval, total
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.quantizer import scaled_cast
from bitparity.reports.model.record import Line

_STEPS: dict[str, type[Step]] = {
    "cast_transpose": Identity,
    "cast_transpose_dbias": Identity,
    "cast_transpose_dbias_dgelu": DGelu,
    "gelu": Gelu,
    "layernorm": Normalise,
    "layernorm_plain": Normalise,
    "rmsnorm": Normalise,
    "rmsnorm_plain": Normalise,
    "silu_mul_plain": SiluMul,
}
_HIGH_AMAX = 2.0**20


@operation("fused", _STEPS)
class Forward(WithStep):
    """Its name says whether it also returns the codes transposed, and the sums `dbias`."""

    @classmethod
    def of(cls, name: str, options: FusedOptions) -> "Forward":
        return cls(name=name, options=options, make_step=_STEPS.get(options.subject, AnyRank))

    @property
    def format(self) -> Format | None:
        """None if the result is returned as `y`, in the input's dtype."""
        return None if self.name.endswith("_plain") else get_format(self.options.format)

    def returns(self, output: str) -> bool:
        return output in self.signature.output_names

    @cached_property
    def signature(self) -> Signature:
        inputs, format = list(self.step.ports), self.format
        outputs = [Port("codes", inputs[0].axes, format) if format else Port("y", MATRIX, like="x")]
        if transposes := "transpose" in self.name:
            outputs.append(Port("transposed", MATRIX[::-1], format, dense=True))
        if "dbias" in self.name:
            outputs.append(Port("dbias", ("cols",), like="dy"))
        if isinstance(self.step, Normalise):
            outputs += [Port(n, ("rows",), FLOAT32) for n in self.options.norm.statistic_names]
        if format:
            inputs.append(Port("scale", (), FLOAT32))
        if format or self.options.with_amax:
            inputs.append(Port("amax", (), FLOAT32, "the running value", in_place=True))
            outputs.append(Port("amax", (), FLOAT32))
        if format:
            outputs.append(Port("scale_inv", (), FLOAT32))
        by_token = inputs[0].axes == MATRIX and not transposes
        own = Signature(inputs=tuple(inputs), outputs=tuple(outputs), rows_are_tokens=by_token)
        return self.step.completed(own)

    @property
    def reach(self) -> Reach:
        return Reach(
            whole_rows=isinstance(self.step, Normalise),
            all_rows=self.returns("dbias"),
            batch_invariant=self.batch_invariant or not self.step.adds_bits,
        )

    def explain(self) -> list[Section]:
        arithmetic, edges = [], []
        rounded = "y" if self.format is None else "v"
        if self.format and self.intermediate_dtype != "float32":
            rounded = "w"
            arithmetic.append(f"w = {rounded_text('v', self.intermediate_dtype)}")
        at = {"before_rounding": "v", "after_rounding": rounded}
        formulas = {
            "codes": f"{rounded} * scale, rounded to nearest, ties to even",
            "y": rounded_text("v", "input"),
            "transposed": "the codes, transposed",
            "dbias": f"the sum of each column of {at[self.options.dbias_taken]}, rounded once",
            "amax": f"max(amax, |{at[self.options.amax_taken]}|), taken before scaling",
            "scale_inv": "1 / scale",
        }
        arithmetic += [f"{name} = {text}" for name, text in formulas.items() if self.returns(name)]
        if self.format:
            arithmetic.append(wording.format_facts(self.format))
            edges.append(wording.overflow_rule_text(self.format, "saturate"))
        if self.returns("amax"):
            edges.append("amax ignores NaN and keeps inf.")
        rules = {
            "rsigma": "Statistics are judged first, then the rest given the kernel's own.",
            "transposed": "The transposed copy equals the kernel's own codes.",
            "dbias": EXACT_SUMS,
        }
        acceptance = [text for output, text in rules.items() if self.returns(output)]
        return self.step.explain([*arithmetic, IN_FLOAT32], edges, acceptance)

    def from_values(self, x: Array) -> Inputs:
        return self._calibrated(self.step.from_values(x))

    def _calibrated(self, tensors: Inputs, running: float | None = None) -> Inputs:
        earlier = self.step.typical_amax(next(iter(tensors.values())))
        scale = self.format.max_value / earlier if self.format else 1.0
        return self._with_state(tensors, scale, earlier if running is None else running)

    def _with_state(self, tensors: Inputs, scale: float, amax: float) -> Inputs:
        state, taken = {"scale": scale, "amax": amax}, self.signature.input_names
        return tensors | {n: np.asarray(state[n], np.float32) for n in state if n in taken}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for scale, amax in ((1.0, 0.0), (3.3, _HIGH_AMAX)):
            for label, tensors in self._aimed_at_format(check, plan, scale):
                yield Case(f"{label}, scale {scale}", self._with_state(tensors, scale, amax))
        for case in self.step.cases(check, plan):
            yield replace(case, inputs=self._calibrated(case.inputs, running=0.0))
        if check == "boundaries" and not isinstance(self.step, SiluMul):
            yield from self._aimed_at_reductions(plan)
        # A norm's outputs are about one, whatever its inputs are.
        if self.format and not isinstance(self.step, Normalise):
            for label, x in far_values(check, plan):
                # The step's other cases have a running amax that is lower than their own.
                running = 2 * float(np.abs(x).max())
                yield Case(label, self._calibrated(self.step.passing_through(x), running))

    def _aimed_at_format(
        self, check: str, plan: Plan, scale: float
    ) -> Iterator[tuple[str, Inputs]]:
        step, format = self.step, self.format
        if format is None:
            return
        if not isinstance(step, Normalise):
            for label, x in elementwise.CASES[check](format, plan, scale):
                yield label, step.passing_through(x)
        elif self.options.norm.centred and check == "boundaries":
            inputs = step.with_gain(plan, 0)
            ties = both_signs(elementwise.turning_points(format)[1::2]) / scale
            beta = repeated(narrow(ties, inputs["beta"].dtype), inputs["beta"].shape)
            yield "a gain of zero, and beta on each midpoint", inputs | {"beta": beta}

    def _aimed_at_reductions(self, plan: Plan) -> Iterator[Case]:
        noise = self.step.from_values(rows.noise(plan.plain_shape(), plan.dtype))
        yield Case("a running amax above every value", self._calibrated(noise, _HIGH_AMAX))
        for label, x in rows.peaks(plan):
            yield Case(label, self._with_state(self.step.passing_through(x), 7.0, 0.5))
        for label, x in rows.exact_sums(plan) if self.returns("dbias") else ():
            inputs = self._with_state(self.step.passing_through(x), 7.0, 0.5)
            yield Case(label, inputs, sums_exactly=True)

    def stages(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        input_format = get_format(next(iter(inputs.values())).dtype)
        statistics = self.statistics(inputs)
        for name, values in statistics.items():
            yield (statistic := Allowed.within(name, FLOAT32, values[:, 0]))
            statistics[name] = as_returned(statistic, values, observed)
        v = self.values(inputs, statistics)
        if self.format:
            scaled = v["after_rounding"] * inputs["scale"]
            yield (codes := self.rounded("codes", self.format, scaled))
            if self.returns("transposed"):
                yield self._transposed(codes, scaled, observed)
        else:
            yield (y := self.rounded("y", input_format, v["before_rounding"]))
            v["after_rounding"] = as_returned(y, v["after_rounding"], observed)
        if self.returns("dbias"):
            yield Allowed.within("dbias", input_format, self.dbias(inputs, v, observed)[0])
        if self.returns("amax"):
            amax = _merged_amax(self.amax_terms(inputs, v), inputs["amax"])
            yield Allowed.within("amax", FLOAT32, amax)
        if self.format:
            inverse = Allowed.within("scale_inv", FLOAT32, 1 / Interval.of(inputs["scale"]))
            yield _free_without_codes(inverse, codes.expected)

    def _transposed(self, codes: Allowed, scaled: Interval, observed: Observed) -> Allowed:
        """The copy must equal the kernel's own codes, unless those are wrong and it is right."""
        own = observed.get("codes") if observed else codes.expected
        if own is None:
            return self.rounded("transposed", codes.format, scaled.map(np.transpose))
        return Allowed("transposed", codes.format, own.T.copy()).also(
            codes.rejects(own).T, lambda _, copy: ~codes.rejects(copy.T).T, opens=False
        )

    def dbias(self, inputs: Inputs, v: Values, observed: Observed) -> Interval:
        return total(v[self.options.dbias_taken], axis=0, repeats=observed.repeats)

    def amax_terms(self, inputs: Inputs, v: Values) -> Interval:
        return v[self.options.amax_taken]

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        state = [value_line(name, array) for name, array in inputs.items() if not array.ndim]
        if output == "residual":
            return input_lines(inputs, index)[:2]
        if output not in ("codes", "transposed", "y"):
            return state if output in ("amax", "scale_inv") else []
        *row, column = index[::-1] if output == "transposed" else index
        alone, place = inputs, (*[0] * len(row), column)
        for dim, at in enumerate(row):
            alone = self.signature.cropped(alone, dim, slice(at, at + 1))
        lines = input_lines(alone, place)
        lines += [range_line(n, each, (0, 0)) for n, each in self.statistics(alone).items()]
        v = self.values(alone)["after_rounding" if self.format else "before_rounding"]
        if self.step.adds_bits:
            lines.append(range_line("v", v, place))
        return lines + self._scaling_lines(v[place], inputs["scale"]) if self.format else lines

    def _scaling_lines(self, v: Interval, scale: Array) -> list[Line]:
        scaled = (v * scale).rounded().value.astype(np.float32)
        place = place_on_grid(scaled, get_format(self.options.format))
        return [value_line("scale", scale), value_line("scaled", scaled, place)]


@operation("fused", ["cast"])
class FusedCast(Forward):
    """The cast alone, which takes any rank."""

    def _aimed_at_reductions(self, plan: Plan) -> Iterator[Case]:
        noise = fixed_generator().uniform(-1, 1, plan.plain_shape())
        last = noise.size - 1
        for position in (0, 1, 7, 31, 255, 256 * 8 - 1, last // 2, last):
            x = narrow(with_element(noise, position, -3.3), plan.dtype)
            yield Case(f"amax at element {position}", self._with_state({"x": x}, 64.0, 0.5))

    def stages(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        # The same as by intervals, and twice as fast.
        x, format = inputs["x"], get_format(self.options.format)
        codes, amax, inverse = scaled_cast(x, inputs["scale"], inputs["amax"], format=format)
        yield Allowed("codes", format, codes)
        yield Allowed.exactly("amax", FLOAT32, amax)
        yield _free_without_codes(Allowed.exactly("scale_inv", FLOAT32, inverse), codes)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        scale = inputs["scale"]
        if output != "codes":
            return [value_line("scale", scale), value_line("running amax", inputs["amax"])]
        x = inputs["x"][index]
        return [value_line("input", x), *self._scaling_lines(Interval.of(x), scale)]


def _free_without_codes(scale_inv: Allowed, codes: Array) -> Allowed:
    """Then it decodes nothing, and TransformerEngine leaves it unwritten."""
    return scale_inv if codes.size else scale_inv.also(True, any_code, opens=False)


def as_returned(stage: Allowed, values: Interval, observed: Observed) -> Interval:
    """What later stages start from in place of `values`: the kernel's own, if it returned them."""
    codes = observed.get(stage.output) if observed else stage.expected
    if codes is None:
        return values
    own = Interval.of(values_of(stage.format, codes).reshape(values.value.shape))
    # A value that was only stored wrongly leaves the later outputs as the right one made them.
    wrong = stage.rejects(codes).reshape(values.value.shape)
    return own.where(~wrong, own.hull(values)) if wrong.any() else own


def _merged_amax(values: Interval, running: Array) -> Interval:
    def merged(magnitudes: Array) -> Array:
        return np.asarray(np.maximum(running, np.fmax.reduce(magnitudes, None, initial=0)))

    if values.is_point:
        return Interval.of(merged(values.largest))
    return Interval(*map(merged, (np.abs(values.value), values.smallest, values.largest)))
