"""The fusions that end in `_quantize`: a norm or SwiGLU, and then any recipe."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Annotated, Any, Self, cast

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Answered, Outputs, Reach, Section
from bitparity.conformance.core.options import VALUE_DTYPES, choice
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import WHOLE
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.ops.fused.base import IN_FLOAT32, FusedOptions, input_lines, rounded_text
from bitparity.conformance.ops.fused.gated_rows import Mask
from bitparity.conformance.ops.fused.serving_suspects import solved_swiglu
from bitparity.conformance.ops.fused.steps import Normalise, WithStep
from bitparity.conformance.ops.fused.suspects import (
    intermediate_suspects,
    other_moment,
    solved_eps,
    step_suspects,
)
from bitparity.conformance.ops.fused.swiglu import SiluMul
from bitparity.conformance.ops.quantize.contract import Quantize, QuantizeOptions
from bitparity.conformance.ops.quantize.stages import Call
from bitparity.conformance.ops.quantize.suspects import (
    formula_suspects,
    quantize_suspects,
    with_ways_read_again,
)
from bitparity.conformance.ops.quantize.ways import WayState
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.model.record import Line

_STEPS = {
    "layernorm_quantize": Normalise,
    "rmsnorm_quantize": Normalise,
    "silu_mul_quantize": SiluMul,
}


class QuantizingOptions(FusedOptions, QuantizeOptions):
    recipe: Annotated[str, choice(RECIPES)] = "fp8_row.vllm"

    def inapplicable(self) -> Collection[str]:
        names = [*FusedOptions.inapplicable(self), *QuantizeOptions.inapplicable(self)]
        recipe = RECIPES[self.recipe]
        # These read more than a block's amax from the rounded values, or take no amax at all.
        if recipe.ways or recipe.tensor_scale or recipe.hadamard_signs is not None:
            names.append("amax_taken")
        return names


@operation("fused", _STEPS)
@dataclass(frozen=True, kw_only=True)
class Quantizing(WithStep):
    options: QuantizingOptions
    quantizer: Quantize

    @classmethod
    def of(cls, name: str, options: QuantizingOptions) -> Self:
        quantizer = Quantize.of(f"quantize/{options.recipe}", options)
        if options.experts and _STEPS[options.subject] is Normalise:
            raise InputError("experts is True, but a norm takes one matrix.")
        if options.experts and quantizer.block[0] > 1 and quantizer.block != (WHOLE, WHOLE):
            raise InputError(
                f"recipe is {options.recipe!r}, whose blocks span rows, but an expert may end at "
                "any row; choose blocks along the rows, or one scale for each expert."
            )
        if quantizer.own_bits:
            raise InputError("random_bits is 'own'; a fused quantiser must be given its bits.")
        return cls(
            name=name, options=options, make_step=_STEPS[options.subject], quantizer=quantizer
        )

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Self:
        name = self.quantizer.recipe.tensor_scale
        if self.quantizer.computed and name not in declared.get("outputs", [name]):
            raise InputError(f"outputs lacks {name}, without which the rest cannot be judged.")
        quantizer = self.quantizer.specialize(device, declared)
        return replace(super().specialize(device, declared), quantizer=quantizer)

    @cached_property
    def signature(self) -> Signature:
        own = self.quantizer.with_options(experts=False).signature
        # The quantiser's own input is v, in the intermediate dtype.
        outputs = tuple(
            replace(port, or_dtype=self.intermediate_dtype) if port.or_dtype == "input" else port
            for port in own.outputs
        )
        inputs = *self.step.ports, *own.inputs[1:]
        return self.step.completed(
            replace(own, inputs=inputs, outputs=outputs, dtypes=VALUE_DTYPES)
        )

    @property
    def reach(self) -> Reach:
        reach = self.quantizer.reach
        return replace(
            reach,
            whole_rows=reach.whole_rows or isinstance(self.step, Normalise),
            batch_invariant=reach.batch_invariant and self.batch_invariant,
        )

    @property
    def may_refuse(self) -> bool:
        return self.quantizer.may_refuse

    def refuses(self, inputs: Inputs) -> bool:
        if self.may_refuse and self.options.experts:
            inputs = Mask(self.signature, inputs).all_filled(inputs)
        return self.may_refuse and self.quantizer.refuses(self.quantizer_inputs(inputs))

    def explain(self) -> list[Section]:
        goes_on = (
            f"{rounded_text('v', self.intermediate_dtype)} goes on as in {self.quantizer.name}."
        )
        acceptance = [
            "Scales are judged first, then the codes given the kernel's own scales.",
            "A block is free if its size is not known to a factor of two.",
        ]
        is_early = self.options.amax_taken == "before_rounding"
        early = ["Its amax is taken before that rounding."] if is_early else []
        return self.step.explain([IN_FLOAT32, goes_on, *early], [], acceptance)

    def _beside_values(self, inputs: Inputs) -> Inputs:
        """What the recipe takes besides values: a tensor-wide scale, and random bits."""
        return {n: inputs[n] for n in self.quantizer.signature.input_names[1:] if n in inputs}

    def quantizer_inputs(self, inputs: Inputs, v: Interval | None = None) -> Inputs:
        """What the quantiser would be given if the step made no error."""
        v = v or self.values(inputs)["after_rounding"]
        return {"x": v.value.astype(self.rounds_to(inputs))} | self._beside_values(inputs)

    def from_values(self, x: Array) -> Inputs:
        return self._completed(self.step.from_values(x))

    def _completed(self, tensors: Inputs) -> Inputs:
        """With a calibrated scale and random bits, if the recipe takes them."""
        if len(self.quantizer.signature.inputs) == 1:
            return tensors
        rest = self.quantizer.from_values(self.quantizer_inputs(tensors)["x"])
        return tensors | self._beside_values(rest)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        if self.step.passes_values:
            yield from map(self._passed_through, self.quantizer.cases(check, plan))
        for case in self.step.cases(check, plan):
            yield replace(case, inputs=self._completed(case.inputs))
        bound = self.quantizer.recipe.amax_max
        if bound and check == "boundaries" and isinstance(self.step, Normalise):
            # The largest of a block's normalised values is about 3.
            for label, gain in (("around", bound / 3), ("far above", bound * 1000)):
                inputs = self._completed(self.step.with_gain(plan, gain))
                yield Case(f"values {label} the bound on amax", inputs)

    def _passed_through(self, case: Case) -> Case:
        tensors = self.step.passing_through(case.main)
        return replace(case, inputs=tensors | self._beside_values(case.inputs))

    def probes(self, plan: Plan) -> Iterator[Case]:
        if self.step.passes_values:
            yield from map(self._passed_through, self.quantizer.probes(plan))
        elif self.quantizer.way_state:
            # No chosen value can be passed through the step, so its own cases have to do.
            yield Case("ordinary values", self.ordinary(plan.plain_shape(), plan.dtype))
            yield from self.cases("tiny", plan)
            if plan.nonfinite:
                yield from self.cases("nonfinite", plan)

    def settled(self, calls: Sequence[Answered]) -> Self:
        def as_call(inputs: Inputs, observed: Outputs) -> Call:
            if self.options.experts:
                mask = Mask(self.signature, inputs)
                inputs, observed = mask.all_filled(inputs), mask.all_filled(dict(observed))
            return self._call(inputs, observed)

        return replace(self, quantizer=self.quantizer.settled_by(calls, self.signature, as_call))

    def stages(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        return self.quantizer.allowed_for(self._call(inputs, observed))

    def _call(self, inputs: Inputs, observed: Outputs) -> Call:
        values = self.values(inputs)
        v, taken = values["after_rounding"], values[self.options.amax_taken]
        call = self.quantizer.call(self.quantizer_inputs(inputs, v), observed, v)
        return call if taken is v else replace(call, unrounded=taken)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        if output == "residual":
            return input_lines(inputs, index)[:2]
        lines = self.quantizer.trace(self.quantizer_inputs(inputs), output, index)
        if output != "codes":
            return lines
        tensors = {port.name: inputs[port.name] for port in self.step.ports}
        v = lines[0].model_copy(update={"label": "v"})
        return [*input_lines(tensors, index), v, *lines[1:]]


@suspects_for.register
def _suspects(contract: Quantizing) -> Iterator[Suspect]:
    # The quantiser's own input is not among this contract's.
    own = (each for each in quantize_suspects(contract.quantizer) if each.aspect != "input")
    in_quantizer = map(partial(_ending_in, contract), own)
    rounding = list(intermediate_suspects(contract))
    if contract.intermediate_dtype != "float32" and "amax_taken" in contract.options.values():
        rounding.append(other_moment(contract, "amax"))
    suspects = chain(rounding, in_quantizer, step_suspects(contract))
    return with_ways_read_again(contract, suspects, contract.quantizer.way_state, _holding)


@measured_suspects.register
def _measured(contract: Quantizing, clues: Clues) -> Iterator[Suspect]:
    in_quantizer = formula_suspects(contract.quantizer, clues, partial(_ending_in, contract))
    suspects = chain(solved_eps(contract, clues), solved_swiglu(contract, clues), in_quantizer)
    return with_ways_read_again(contract, suspects, contract.quantizer.way_state, _holding)


def _holding(contract: Quantizing, state: WayState) -> Quantizing:
    return replace(contract, quantizer=replace(contract.quantizer, way_state=state))


def _ending_in(contract: Quantizing, suspect: Suspect) -> Suspect:
    declare = dict(suspect.declare)
    if "contract" in declare:
        declare["recipe"] = declare.pop("contract").removeprefix("quantize/")
    changed = replace(contract, quantizer=cast(Quantize, suspect.contract))
    return replace(suspect, contract=changed, declare=declare)
