"""`fused/rmsnorm_quantize` and `fused/silu_mul_quantize`: a step, and then any recipe."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Self, cast

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Answered, Outputs, Reach, Section
from bitparity.conformance.core.options import choice
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import Axis, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.ops.fused.base import IN_FLOAT32, FusedOptions, input_lines, rounded_text
from bitparity.conformance.ops.fused.steps import Normalise, SiluMul, WithStep
from bitparity.conformance.ops.fused.suspects import intermediate_suspects, step_suspects
from bitparity.conformance.ops.quantize.contract import Quantize, QuantizeOptions
from bitparity.conformance.ops.quantize.stages import Call
from bitparity.conformance.ops.quantize.suspects import quantize_suspects, with_ways_read_again
from bitparity.conformance.ops.quantize.ways import WayState
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.model.record import Line

_STEPS = {"rmsnorm_quantize": Normalise, "silu_mul_quantize": SiluMul}


class QuantizingOptions(FusedOptions, QuantizeOptions):
    recipe: Annotated[str, choice(RECIPES)] = "fp8_row.vllm"

    def inapplicable(self) -> Collection[str]:
        return [*FusedOptions.inapplicable(self), *QuantizeOptions.inapplicable(self)]


class _JoinedHalves(Signature):
    """The kernel is given the logical inputs `gate` and `up` side by side, as `x`."""

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return super().arguments(inputs | {"x": np.hstack([inputs["gate"], inputs["up"]])})

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        if len(shape := np.shape(arguments[0])) == 2 and shape[1] % 2:
            raise WrongSignature(f"x has shape {list(shape)}, whose halves are unequal")
        inputs = super().inputs_from(arguments)
        gate, up = np.hsplit(inputs.pop("x"), 2)
        return {"gate": gate, "up": up} | inputs


@operation("fused", _STEPS)
@dataclass(frozen=True, kw_only=True)
class Quantizing(WithStep):
    options: QuantizingOptions
    quantizer: Quantize

    @classmethod
    def of(cls, name: str, options: QuantizingOptions) -> Self:
        quantizer = Quantize.of(f"quantize/{options.recipe}", options)
        if options.experts:
            raise InputError("experts is True, but a fused quantiser takes one matrix.")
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
        own, rest = self.quantizer.signature, self.quantizer.signature.inputs[1:]
        parts, kind = (*self.step.ports, *rest), Signature
        inputs = parts
        if isinstance(self.step, SiluMul):
            x = Port("x", ("rows", Axis("cols", times=2)), note="gate, then up")
            inputs, kind = (x, *rest), _JoinedHalves
        # The quantiser's own input is v, in the intermediate dtype.
        outputs = tuple(
            replace(port, or_dtype=self.intermediate_dtype) if port.or_dtype == "input" else port
            for port in own.outputs
        )
        by_token = own.rows_are_tokens
        return kind(
            dims=own.dims, inputs=inputs, parts=parts, outputs=outputs, rows_are_tokens=by_token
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
        return self.may_refuse and self.quantizer.refuses(self.quantizer_inputs(inputs))

    def explain(self) -> list[Section]:
        goes_on = (
            f"{rounded_text('v', self.intermediate_dtype)} goes on as in {self.quantizer.name}."
        )
        acceptance = [
            "Scales are judged first, then the codes given the kernel's own scales.",
            "A block is free if its size is not known to a factor of two.",
        ]
        return self.step.explain([IN_FLOAT32, goes_on], [], acceptance)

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
        if isinstance(self.step, SiluMul):
            yield from map(self._passed_through, self.quantizer.cases(check, plan))
        for case in self.step.cases(check, plan):
            yield replace(case, inputs=self._completed(case.inputs))

    def _passed_through(self, case: Case) -> Case:
        tensors = self.step.passing_through(case.main)
        return replace(case, inputs=tensors | self._beside_values(case.inputs))

    def probes(self, plan: Plan) -> Iterator[Case]:
        if isinstance(self.step, SiluMul):
            yield from map(self._passed_through, self.quantizer.probes(plan))
        elif self.quantizer.way_state:
            # No chosen value can be passed through a norm, so its own cases have to do.
            yield Case("ordinary values", self.ordinary(plan.plain_shape(), plan.dtype))
            yield from self.cases("tiny", plan)
            if plan.nonfinite:
                yield from self.cases("nonfinite", plan)

    def settled(self, calls: Sequence[Answered]) -> Self:
        return replace(self, quantizer=self.quantizer.settled_by(calls, self.signature, self._call))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        return self.quantizer.allowed_for(self._call(inputs, observed))

    def _call(self, inputs: Inputs, observed: Outputs) -> Call:
        v = self.values(inputs)["after_rounding"]
        return self.quantizer.call(self.quantizer_inputs(inputs, v), observed, v)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        lines = self.quantizer.trace(self.quantizer_inputs(inputs), output, index)
        if output != "codes":
            return lines
        tensors = {port.name: inputs[port.name] for port in self.step.ports}
        v = lines[0].model_copy(update={"label": "v"})
        return [*input_lines(tensors, index), v, *lines[1:]]


@suspects_for.register
def _suspects(contract: Quantizing) -> Iterator[Suspect]:
    def holding(each: Quantizing, state: WayState) -> Quantizing:
        return replace(each, quantizer=replace(each.quantizer, way_state=state))

    suspects = chain(
        intermediate_suspects(contract), _quantizer_suspects(contract), step_suspects(contract)
    )
    return with_ways_read_again(contract, suspects, contract.quantizer.way_state, holding)


def _quantizer_suspects(contract: Quantizing) -> Iterator[Suspect]:
    for suspect in quantize_suspects(contract.quantizer):
        # The quantiser's own input is not among this contract's.
        if suspect.aspect != "input":
            declare = dict(suspect.declare)
            if "contract" in declare:
                declare["recipe"] = declare.pop("contract").removeprefix("quantize/")
            changed = replace(contract, quantizer=cast(Quantize, suspect.contract))
            yield replace(suspect, contract=changed, declare=declare)
