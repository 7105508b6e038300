"""`quantize/<recipe>`: values to codes and scales."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS, Answered, Outputs, Reach, Section
from bitparity.conformance.core.legacy import Contract, Port, random_bits_ports, random_width_option
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow, random_bits_like
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.inputs import blocks
from bitparity.conformance.judging.display import code_line, place_on_grid, value_line
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.quantize.block_samples import Call
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled, counted_from_the_end
from bitparity.conformance.ops.quantize.leeway import Leeway
from bitparity.conformance.ops.quantize.own_bits import FALSE_ALARM_RATE
from bitparity.conformance.ops.quantize.probes import TIES, calls_of_ties, probes
from bitparity.conformance.ops.quantize.staged import StagedJudge, codes_of
from bitparity.conformance.ops.quantize.way_wording import ways_section
from bitparity.reference.base.arrays import Array, Shape, bits_of
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.hadamard import transformed
from bitparity.reference.recipes.quantizer import (
    computed_tensor_scale,
    intermediates,
    out_of_range,
    run_recipe,
)
from bitparity.reference.recipes.record import NAN_RESULTS, NONFINITE_RULES, OPEN_CASES, Recipe
from bitparity.reference.recipes.scale_rules import POWER_OF_TWO_RULES
from bitparity.reports.model.record import Line


@dataclass(frozen=True, kw_only=True)
class Quantize(BlockScaled):
    computed: bool = False
    random_width: int | None = None
    own_bits: bool = False
    leeway: Leeway | None = None

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        fields = BlockScaled.fields_from(subject, options)
        recipe = fields["recipe"]
        if recipe.ways:
            family = counted_from_the_end(recipe)
            fields["leeway"] = Leeway(family, family)
        if recipe.rounding == "stochastic":
            if recipe.ways:
                raise InputError(
                    f"rounding is 'stochastic', but the way of a {subject} kernel is read from "
                    "its ties; choose a library's recipe."
                )
            fields["own_bits"] = options.choice("random_bits", "given", ("given", "own")) == "own"
        if recipe.tensor_scale and not recipe.static:
            fields["computed"] = (
                options.choice("tensor_scale", "given", ("given", "computed")) == "computed"
            )
        return fields | {"random_width": random_width_option(options, recipe.rounding)}

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (*VALUE_DTYPES, "float64") if self.recipe.exact else VALUE_DTYPES

    @property
    def nominal(self) -> Recipe:
        return self.leeway.family if self.leeway else self.recipe

    def specialize(self, device: str, declared: Mapping[str, Any]) -> "Quantize":
        if self.leeway is None:
            return self
        needed = [port.name for port in self.output_ports if port.name != "codes"]
        if lacking := [name for name in needed if name not in declared.get("outputs", needed)]:
            raise InputError(f"outputs lacks {lacking[0]}, without which no way can be told.")
        # The finer the dtype, the more ways it tells apart.
        finest = next(name for name in VALUE_DTYPES if name in declared.get("dtypes", [name]))
        return replace(self, leeway=replace(self.leeway, ties_dtype=finest))

    @property
    def rows_are_independent(self) -> bool:
        return super().rows_are_independent and not self.computed and not self.own_bits

    @property
    def old_reach(self) -> Reach:
        # The test for bias counts every element.
        return replace(super().old_reach, in_order=self.own_bits)

    @property
    def stacks(self) -> bool:
        # Repeating the rows leaves a computed tensor scale as it is.
        return replace(self, computed=False).stacks if self.computed else super().stacks

    @property
    def may_refuse(self) -> bool:
        return self.recipe.nonfinite == "refuse" or self.recipe.amax_limit is not None

    @property
    def given_scale(self) -> str | None:
        return None if self.computed else self.recipe.tensor_scale

    @property
    def given_width(self) -> int | None:
        """The number of random bits that the kernel is given for each element."""
        return None if self.own_bits else self.random_width

    @property
    def input_ports(self) -> tuple[Port, ...]:
        given = (self.tensor_wide_port(self.given_scale),) if self.given_scale else ()
        return (
            Port("x", f"values {self.shape_text()}"),
            *given,
            *random_bits_ports(self.given_width),
        )

    @property
    def output_ports(self) -> tuple[Port, ...]:
        computed = (self.tensor_wide_port(str(self.recipe.tensor_scale)),) if self.computed else ()
        return (*self.stored_ports(), *computed)

    def explain(self) -> list[Section]:
        recipe = self.recipe
        named = POWER_OF_TWO_RULES.get(recipe.scale_rule)
        raw = named.summary if named else recipe.scale_rule
        steps = {
            "x": None
            if recipe.hadamard_signs is None
            else (
                f"each run of 16 times diag(signs) H / 4, as bfloat16; the signs are the bits "
                f"of {recipe.hadamard_signs:#06x}"
            ),
            str(recipe.tensor_scale): recipe.tensor_scale_rule if self.computed else None,
            "amax": f"the largest magnitude in the block (block={recipe.block}, axis={recipe.axis})"
            + ("" if recipe.amax_formula == "amax" else f", and then {recipe.amax_formula}"),
            "raw_scale": f"{raw}, at least {recipe.scale_min!r}" if recipe.scale_min else raw,
            "scale": f"raw_scale as {recipe.scale_format}"
            + ("" if named else f", rounded {wording.ROUNDING_WORDS[recipe.scale_rounding]}"),
            "zero_point": recipe.zero_point_rule,
            "factor": recipe.factor,
            "scaled": recipe.element_formula,
            "code": (
                f"scaled as {recipe.element}, rounded {wording.ROUNDING_WORDS[recipe.rounding]}"
            ),
        }
        arithmetic = [f"{name:<12} = {rule}" for name, rule in steps.items() if rule]
        arithmetic.append(
            "Each step is exact."
            if recipe.exact
            else "Each operation is float32, in the order written."
        )
        has_nan = recipe.element_type.nan_code is not None
        edges = [
            wording.overflow_rule_text(recipe.element_type, recipe.overflow),
            f"NaN and inf: {NONFINITE_RULES[recipe.nonfinite]}.",
            f"In the cast, {NAN_RESULTS[recipe.nan_becomes][0]}." if has_nan else "",
            "-0 keeps its sign." if recipe.negative_zero else "-0 is never written.",
        ]
        if recipe.amax_limit:
            edges.append(f"A magnitude of {recipe.amax_limit:g} or more is refused with an error.")
        acceptance = [
            *(self._open_steps() or ["Exact."]),
            "Scales are judged first, then the codes given the kernel's own scales.",
            "Codes are free under a NaN scale, and for a NaN that the format cannot hold.",
            *(f"Left open: {OPEN_CASES[case]}." for case in recipe.open_cases),
        ]
        formulas = recipe.amax_formula, recipe.zero_point_rule or "0", recipe.factor
        return [
            ("Arithmetic", arithmetic),
            *([ways_section(recipe, recipe.ways, self.computed)] if recipe.ways else []),
            ("Edge rules", edges),
            ("Acceptance", acceptance),
            *self.closing_sections(
                *formulas, recipe.element_formula, "0" if named else recipe.scale_rule
            ),
        ]

    def _open_steps(self) -> list[str]:
        names = self.recipe.quantizer_names
        sentences = {
            "Interval: each rcp may be 1 ulp off, unless its operand has an E4M3 mantissa.": (
                not names.isdisjoint({"rcp", "div_full"})
            ),
            "Exact in the kernel's way, but for 1 ulp of any rcp in that.": bool(self.recipe.ways),
            "Interval: scalar_div may give either of its two results.": "scalar_div" in names,
            (
                f"Each code is one of the two neighbours, and each call is tested for bias with "
                f"a false-alarm rate of {FALSE_ALARM_RATE:g}."
            ): self.own_bits,
        }
        return [sentence for sentence, holds in sentences.items() if holds]

    def from_values(self, x: Array) -> Inputs:
        x = self.admissible(x)
        return self._inputs(x, self.calibrated_scale(x) if self.given_scale else None)

    def _inputs(self, x: Array, scale: Array | None) -> Inputs:
        inputs = {"x": x}
        if self.given_scale and scale is not None:
            inputs[self.given_scale] = scale
        return inputs | random_bits_like(x, self.given_width)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        if check == "nonfinite" and self.may_refuse:
            yield from self._refused_cases(plan)
        for label, x, scale in blocks.matrices(check, self.nominal, plan, self.computed):
            yield Case(label, self._inputs(self.admissible(x), scale))
        yield from self._probes_of(check, plan)

    def probes(self, plan: Plan) -> Iterator[Case]:
        for check in EDGE_CHECKS:
            if plan.nonfinite or check != "nonfinite":
                yield from self._probes_of(check, plan)

    def _probes_of(self, check: str, plan: Plan) -> Iterator[Case]:
        if self.leeway is None:
            return
        with_ties = plan.dtype.name == self.leeway.ties_dtype
        for label, x, scale in probes(check, self.nominal, plan, with_ties, self.computed):
            is_narrow = x.shape[-2] < plan.plain_shape()[-2]
            yield Case(label, self._inputs(self.admissible(x), scale), is_narrow=is_narrow)

    def settled(self, calls: Sequence[Answered]) -> "Quantize":
        return self.settled_by(calls, self, self._call)

    def settled_by(
        self,
        calls: Sequence[Answered],
        outer: Contract,
        as_call: Callable[[Inputs, Outputs], Call],
    ) -> "Quantize":
        """`outer` is the contract that took the calls, which may end in this one."""
        if self.leeway is None:
            return self
        read, ties = {}, 0
        for case, returned in calls:
            storage = outer.storage(case.inputs)
            with suppress(WrongSignature):
                codes = {name: storage[name].read(name, each)[0] for name, each in returned.items()}
                if case.main.size:
                    read[call := as_call(case.inputs, codes)] = case, returned
                    ties += case.label.startswith(TIES) and _are_known(call.values)
        if not read:
            return self
        way, leeway = self.leeway.settled(read, decisive=ties >= calls_of_ties(self.nominal))
        return replace(self, recipe=way, leeway=leeway)

    def _refused_cases(self, plan: Plan) -> Iterator[Case]:
        limit = self.recipe.amax_limit
        for value in (np.nan, np.inf, -np.inf, *((limit, -limit) if limit else ())):
            x = narrow(plan.matrix_of(np.ones(1)), plan.dtype)
            x.flat[x.size // 3] = value
            yield Case(f"one {value}", self._inputs(x, np.ones(x.shape[:-2], np.float32)))

    def refuses(self, inputs: Inputs) -> bool:
        return bool(out_of_range(inputs["x"], self.recipe).any())

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        inputs = super().inputs_from(arguments)
        if name := self.given_scale:
            inputs |= self.read_tensor_wide(name, inputs[name], inputs["x"].shape)
        return inputs

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        shape = inputs["x"].shape
        stored = self.stored(shape)
        if self.computed:
            stored[str(self.recipe.tensor_scale)] = Storage(
                get_format("fp32"), shape[:-2], of_values=True
            )
        return stored

    def tensor_scale_of(self, inputs: Inputs, way: Recipe | None = None) -> Array | None:
        if self.computed:
            return computed_tensor_scale(inputs["x"], way or self.recipe)[1]
        return inputs[self.given_scale] if self.given_scale else None

    def dither(self, inputs: Inputs) -> Array | None:
        if self.own_bits:
            return np.full(inputs["x"].shape, 0.5)
        return inputs["random_bits"] / 2.0**self.random_width if self.random_width else None

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        scale = self.tensor_scale_of(inputs)
        outputs = codes_of(run_recipe(inputs["x"], self.recipe, scale, dither=self.dither(inputs)))
        if self.computed and scale is not None:
            outputs[str(self.recipe.tensor_scale)] = bits_of(scale)
        return outputs

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        return self.compare_call(self._call(inputs, actual))

    def compare_call(self, call: Call) -> list[Comparison]:
        return self.leeway.compare(self.recipe, call) if self.leeway else call.compare(self.recipe)

    def _call(self, inputs: Inputs, actual: Outputs) -> Call:
        def compare(recipe: Recipe) -> list[Comparison]:
            scale = self.tensor_scale_of(inputs, recipe)
            own_width = self.random_width if self.own_bits else None
            judge = StagedJudge(inputs["x"], recipe, scale, self.dither(inputs), own_width)
            return judge.compare(actual)

        given = inputs.get(str(self.given_scale))
        return Call(partial(Interval.of, inputs["x"]), given, actual, compare)

    def old_widened(self, inputs, returned):
        return self.widened(inputs, returned)

    def widened(self, inputs: Inputs, returned: Outputs) -> Outputs:
        """Scales that were computed in x's dtype may come in it, and whole zero points as int32."""
        dtype, scales = inputs["x"].dtype, returned.get("scales")
        narrows = self.recipe.scale_format == "fp32" and "narrow" in self.recipe.quantizer_names
        if narrows and scales is not None and scales.dtype == dtype:
            returned = {**returned, "scales": scales.astype(np.float32)}
        points = returned.get("zero_points")
        if self.recipe.zero_point_format == "fp32" and points is not None and points.dtype == "i4":
            returned = {**returned, "zero_points": points.astype(np.float32)}
        return returned

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        x, recipe = inputs["x"], self.recipe
        if output == recipe.tensor_scale:
            return [value_line("tensor_amax", computed_tensor_scale(x, recipe)[0][index])]
        if output not in ("codes", "scales", "zero_points"):
            return []
        x = transformed(x, recipe)
        cell = Blocking.of(recipe, x.shape).cell
        at = index if output == "codes" else tuple(i * n for i, n in zip(index, cell, strict=True))
        block = x[tuple(slice(i - i % n, i - i % n + n) for i, n in zip(at, cell, strict=True))]
        scale = self.tensor_scale_of(inputs)
        scale = None if scale is None else np.asarray(scale[index[:-2]])
        named = intermediates(block.reshape(1, -1), recipe, scale)
        lines = [] if scale is None else [value_line(str(recipe.tensor_scale), scale)]
        if output == "zero_points":
            return [
                *lines,
                *(
                    value_line(name, named[name][0, 0])
                    for name in ("lowest", "scale")
                    if name in named
                ),
            ]
        if output != "codes":
            raw = named["raw_scale"][0, 0]
            place = place_on_grid(raw, recipe.scale_type)
            return [
                *lines,
                value_line("amax", named["amax"][0, 0]),
                value_line("raw scale", raw, place),
            ]
        scaled = named["scaled"].reshape(block.shape)[
            tuple(i % n for i, n in zip(at, cell, strict=True))
        ]
        return [
            value_line("input", x[index]),
            *lines,
            code_line("scale", recipe.scale_type, named["stored_scale"][0, 0]),
            value_line("scaled", scaled, place_on_grid(scaled, recipe.element_type)),
        ]


def _are_known(values: Interval) -> bool:
    return values.is_point or np.array_equal(values.low, values.high)
