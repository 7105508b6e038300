"""`quantize/<recipe>`: values to codes and scales."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EDGE_CHECKS, Answered, Outputs, Reach, Section
from bitparity.conformance.core.options import VALUE_DTYPES, choice
from bitparity.conformance.core.plan import Case, Inputs, Plan, narrow, random_bits_like
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.inputs.far_scales import far_values
from bitparity.conformance.judging.display import code_line, place_on_grid, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.cast.contracts import RandomWidth, random_bits_ports
from bitparity.conformance.ops.quantize.block_scaled import (
    MATRIX,
    BlockScaled,
    RecipeOptions,
    calibrated_scale,
)
from bitparity.conformance.ops.quantize.cases import around_amax_max, matrices
from bitparity.conformance.ops.quantize.stages import FALSE_ALARM_RATE, Call
from bitparity.conformance.ops.quantize.ways import WayState, probes, ways_section
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.arithmetic import POWER_OF_TWO_RULES
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.formulas import abbreviated, names_in
from bitparity.reference.recipes.hadamard import transformed
from bitparity.reference.recipes.quantizer import computed_tensor_scale, intermediates, out_of_range
from bitparity.reference.recipes.record import NAN_RESULTS, NONFINITE_RULES, OPEN_CASES, Recipe
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.model.record import Line


class QuantizeOptions(RecipeOptions):
    random_bits: Annotated[str, choice(("given", "own"))] = "given"
    tensor_scale: Annotated[str, choice(("given", "computed"))] = "given"
    random_width: RandomWidth = 16

    def inapplicable(self) -> Collection[str]:
        recipe, names = RECIPES[self.recipe], [*super().inapplicable()]
        if self.rounding != "stochastic":
            names += ["random_bits", "random_width"]
        if recipe.static or not recipe.tensor_scale:
            names.append("tensor_scale")
        return names


@operation("quantize", RECIPES)
@dataclass(frozen=True, kw_only=True)
class Quantize(BlockScaled):
    """A kernel that computes x itself holds one of these, and judges with `allowed_for`."""

    options: QuantizeOptions
    # Only for a family of recipes, in which the kernel chooses its way.
    way_state: WayState | None = None

    @classmethod
    def of(cls, name: str, options: RecipeOptions) -> Self:
        contract = super().of(name, options)
        recipe = contract.recipe
        if recipe.ways and recipe.rounding == "stochastic":
            raise InputError(
                f"rounding is 'stochastic', but the way of a {recipe.name} kernel is read from "
                "its ties; choose a library's recipe."
            )
        return replace(contract, way_state=WayState(recipe, recipe)) if recipe.ways else contract

    def following(self, recipe: Recipe) -> Self:
        """That recipe alone, in no other way."""
        state = self.way_state and replace(self.way_state, choices=None)
        return replace(super().following(recipe), way_state=state)

    @property
    def nominal(self) -> Recipe:
        """The recipe at which inputs are aimed, whatever has been learnt of a kernel."""
        return self.way_state.family if self.way_state else self.recipe

    @property
    def computed(self) -> bool:
        """Whether the kernel computes its tensor-wide scale, and returns it."""
        return self.options.tensor_scale == "computed"

    @property
    def given_scale(self) -> str | None:
        """The name of the tensor-wide scale that the kernel takes."""
        return None if self.computed else self.recipe.tensor_scale

    @property
    def own_bits(self) -> bool:
        return self.options.random_bits == "own"

    @property
    def given_width(self) -> int | None:
        """The number of random bits that the kernel is given for each element."""
        is_given = self.options.rounding == "stochastic" and not self.own_bits
        return self.options.random_width if is_given else None

    @cached_property
    def signature(self) -> Signature:
        recipe = self.recipe
        tensor_wide = [Port(recipe.tensor_scale, (), FLOAT32)] if recipe.tensor_scale else []
        given, computed = ([], tensor_wide) if self.computed else (tensor_wide, [])
        # Scales that were computed in x's dtype may come in it, and whole zero points as int32.
        narrower = {"zero_points": "int32"}
        if "narrow" in recipe.quantizer_names:
            narrower["scales"] = "input"
        stored = (
            replace(port, or_dtype=narrower.get(port.name)) if port.format == FLOAT32 else port
            for port in self.stored_ports()
        )
        return Signature(
            dims=self.dims,
            inputs=(Port("x", MATRIX), *given, *random_bits_ports(self.given_width, MATRIX)),
            outputs=(*stored, *computed),
            dtypes=(*VALUE_DTYPES, "float64") if recipe.exact else VALUE_DTYPES,
            rows_are_tokens=self.rows_are_tokens,
        ).for_experts(self.options.experts)

    @property
    def reach(self) -> Reach:
        reach = super().reach
        if self.own_bits:
            # The test for bias counts every element.
            reach = replace(reach, in_order=True, can_repeat_rows=self.options.experts)
        if self.own_bits or self.computed:
            reach = replace(reach, all_rows=True, batch_invariant=False)
        return reach

    @property
    def is_separable(self) -> bool:
        return super().is_separable and not (self.way_state and self.way_state.choices)

    @property
    def may_refuse(self) -> bool:
        return self.recipe.nonfinite == "refuse" or self.recipe.amax_limit is not None

    def refuses(self, inputs: Inputs) -> bool:
        return self.may_refuse and bool(out_of_range(inputs["x"], self.recipe).any())

    def explain(self) -> list[Section]:
        recipe = self.recipe
        edges = [
            wording.overflow_rule_text(recipe.element_type, recipe.overflow),
            f"NaN and inf: {NONFINITE_RULES[recipe.nonfinite]}.",
        ]
        if recipe.element_type.nan_code is not None:
            edges.append(f"In the cast, {NAN_RESULTS[recipe.nan_becomes][0]}.")
        edges.append("-0 keeps its sign." if recipe.negative_zero else "-0 is never written.")
        if recipe.amax_limit:
            edges.append(f"A magnitude of {recipe.amax_limit:g} or more is refused with an error.")
        formulas = [recipe.amax_formula, recipe.factor, recipe.element_formula]
        if recipe.zero_point_rule:
            formulas.append(recipe.zero_point_rule)
        if recipe.scale_rule not in POWER_OF_TWO_RULES:
            formulas.append(recipe.scale_rule)
        return [
            ("Arithmetic", self._arithmetic()),
            *([ways_section(recipe, recipe.ways, self.computed)] if recipe.ways else []),
            ("Edge rules", edges),
            ("Acceptance", self._acceptance()),
            *self.closing_sections(*formulas),
        ]

    def _arithmetic(self) -> list[str]:
        recipe, words = self.recipe, wording.ROUNDING_WORDS
        rules: dict[str, str] = {}

        def add(name: str, formula: str, sentence: str = "{}") -> None:
            """The recipe's named steps come just before their first use."""
            if name not in recipe.steps:
                formula = abbreviated(formula, recipe.steps)
            for step, own in recipe.steps.items():
                if step in names_in(formula):
                    add(step, own)
            rules[name] = sentence.format(formula)

        if (signs := recipe.hadamard_signs) is not None:
            rules["x"] = "each run of 16 times diag(signs) H / 4, as bfloat16"
            rules["x"] += f"; the signs are the bits of {signs:#06x}"
        if self.computed:
            add(str(recipe.tensor_scale), str(recipe.tensor_scale_rule))
        amax = f"the largest magnitude in the block (block={recipe.block}, axis={recipe.axis})"
        then = "" if recipe.amax_formula == "amax" else ", and then {}"
        add("amax", recipe.amax_formula, amax + then)
        floor = f", at least {recipe.scale_min!r}" if recipe.scale_min else ""
        named = POWER_OF_TWO_RULES.get(recipe.scale_rule)
        add("raw_scale", recipe.scale_rule, (named.summary if named else "{}") + floor)
        rounded = "" if named else f", rounded {words[recipe.scale_rounding]}"
        rules["scale"] = f"raw_scale as {recipe.scale_format}{rounded}"
        if recipe.zero_point_rule:
            add("zero_point", recipe.zero_point_rule)
        if "factor" in names_in(recipe.scaled):
            add("factor", recipe.factor)
        add("scaled", recipe.scaled)
        rules["code"] = (
            f"{recipe.limited('scaled')} as {recipe.element}, rounded {words[recipe.rounding]}"
        )
        precision = (
            "step is exact" if recipe.exact else "operation is float32, in the order written"
        )
        return [*(f"{name:<12} = {rule}" for name, rule in rules.items()), f"Each {precision}."]

    def _acceptance(self) -> list[str]:
        names, inexact = self.recipe.quantizer_names, []
        if names & {"rcp", "div_full"}:
            inexact.append(
                "Interval: each rcp may be 1 ulp off, unless its operand has an E4M3 mantissa."
            )
        if self.recipe.ways:
            inexact.append("Exact in the kernel's way, but for 1 ulp of any rcp in that.")
        if "scalar_div" in names:
            inexact.append("Interval: scalar_div may give either of its two results.")
        if self.own_bits:
            inexact.append(
                "Each code is one of the two neighbours, and each call is tested for bias with "
                f"a false-alarm rate of {FALSE_ALARM_RATE:g}."
            )
        return [
            *(inexact or ["Exact."]),
            "Scales are judged first, then the codes given the kernel's own scales.",
            "Codes are free under a NaN scale, and for a NaN that the format cannot hold.",
            *(f"Left open: {OPEN_CASES[case]}." for case in self.recipe.open_cases),
        ]

    def from_values(self, x: Array) -> Inputs:
        x = self.admissible(x)
        return self._inputs(x, calibrated_scale(x, self.nominal) if self.given_scale else None)

    def _inputs(self, x: Array, scale: Array | None) -> Inputs:
        inputs = {"x": x}
        if self.given_scale and scale is not None:
            inputs[self.given_scale] = scale
        return inputs | random_bits_like(x, self.given_width)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        if check == "nonfinite" and self.may_refuse:
            yield from self._refused_cases(plan)
        for label, x, scale in matrices(check, self.nominal, plan, self.computed):
            yield Case(label, self._inputs(self.admissible(x), scale))
        if self.recipe.amax_max and check == "boundaries":
            x = around_amax_max(self.recipe.amax_max, plan)
            yield Case("values around the bound on amax", self.from_values(x))
        for label, x in far_values(check, plan) if self.recipe.tensor_scale else ():
            yield Case(label, self.from_values(x))
        yield from self._probes_of(check, plan)

    def probes(self, plan: Plan) -> Iterator[Case]:
        for check in EDGE_CHECKS:
            if plan.nonfinite or check != "nonfinite":
                yield from self._probes_of(check, plan)

    def _probes_of(self, check: str, plan: Plan) -> Iterator[Case]:
        if self.way_state is None:
            return
        with_ties = plan.dtype.name == self.way_state.ties_dtype
        for label, x, scale in probes(check, self.nominal, plan, with_ties, self.computed):
            is_narrow = x.shape[-2] < plan.plain_shape()[-2]
            yield Case(label, self._inputs(self.admissible(x), scale), is_narrow=is_narrow)

    def _refused_cases(self, plan: Plan) -> Iterator[Case]:
        limit = self.recipe.amax_limit
        for value in (np.nan, np.inf, -np.inf, *((limit, -limit) if limit else ())):
            x = narrow(plan.matrix_of(np.ones(1)), plan.dtype)
            x.flat[x.size // 3] = value
            yield Case(f"one {value}", self._inputs(x, np.ones(x.shape[:-2], np.float32)))

    def specialize(self, device: str, declared: Mapping[str, Any]) -> "Quantize":
        if self.way_state is None:
            return self
        needed = [name for name in self.signature.output_names if name != "codes"]
        if lacking := [name for name in needed if name not in declared.get("outputs", needed)]:
            raise InputError(f"outputs lacks {lacking[0]}, without which no way can be told.")
        # The finer the dtype, the more ways it tells apart.
        finest = next(name for name in VALUE_DTYPES if name in declared.get("dtypes", [name]))
        return replace(self, way_state=replace(self.way_state, ties_dtype=finest))

    def settled(self, calls: Sequence[Answered]) -> "Quantize":
        return self.settled_by(calls, self.signature, self.call)

    def settled_by(
        self,
        calls: Sequence[Answered],
        signature: Signature,
        as_call: Callable[[Inputs, Outputs], Call],
    ) -> "Quantize":
        """`signature` is that of the contract which took the calls, and may end in this one."""
        if self.way_state is None:
            return self
        read = {}
        for case, returned in calls:
            storage = signature.storage(case.inputs)
            with suppress(WrongSignature):
                codes = {name: storage[name].read(name, each)[0] for name, each in returned.items()}
                if case.main.size:
                    read[as_call(case.inputs, codes)] = case, returned
        if not read:
            return self
        way, state = self.way_state.settled(read)
        return replace(self, recipe=way, way_state=state)

    def call(self, inputs: Inputs, observed: Outputs, bounds: Interval | None = None) -> Call:
        """If the kernel computed x itself, `bounds` holds what it may have come to."""
        x, scale = inputs["x"], inputs[self.given_scale] if self.given_scale else None
        if self.own_bits:
            halves = np.full(x.shape, 0.5)
            return Call(x, observed, bounds, scale, halves, self.options.random_width)
        dither = inputs["random_bits"] / 2.0**self.given_width if self.given_width else None
        return Call(x, observed, bounds, scale, dither)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        return self.allowed_for(self.call(inputs, observed))

    def allowed_for(self, call: Call) -> Iterator[Allowed]:
        if self.way_state and call.observed:
            return self.way_state.allowed(self.recipe, call)
        return call.allowed(self.recipe)

    def tensor_scale_of(self, inputs: Inputs) -> Array | None:
        return self.call(inputs, {}).tensor_scale(self.recipe)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        x, recipe = inputs["x"], self.recipe
        if output == recipe.tensor_scale:
            return [value_line("tensor_amax", computed_tensor_scale(x, recipe)[0][index])]
        if output not in recipe.stored_formats:
            return []
        x, cell = transformed(x, recipe), Blocking.of(recipe, x.shape).cell
        place, within = np.divmod(index, cell) if output == "codes" else (index, ())
        block = x[tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, cell, strict=True))]
        scale = self.tensor_scale_of(inputs)
        scale = None if scale is None else np.asarray(scale[index[:-2]])
        named = intermediates(block.reshape(1, -1), recipe, scale)
        lines = [] if scale is None else [value_line(str(recipe.tensor_scale), scale)]
        if output == "zero_points":
            shown = (name for name in ("lowest", "scale") if name in named)
            return [*lines, *(value_line(name, named[name][0, 0]) for name in shown)]
        if output == "scales":
            raw = named["raw_scale"][0, 0]
            raw_line = value_line("raw scale", raw, place_on_grid(raw, recipe.scale_type))
            return [*lines, value_line("amax", named["amax"][0, 0]), raw_line]
        scaled = named["scaled"].reshape(block.shape)[tuple(within)]
        return [
            value_line("input", x[index]),
            *lines,
            code_line("scale", recipe.scale_type, named["stored_scale"][0, 0]),
            value_line("scaled", scaled, place_on_grid(scaled, recipe.element_type)),
        ]
