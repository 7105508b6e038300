"""`fused/rmsnorm_quantize` and `fused/silu_mul_quantize`: a step, and then any recipe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import (
    EDGE_CHECKS,
    VALUE_CHECKS,
    Answered,
    Outputs,
    Reach,
    Section,
)
from bitparity.conformance.core.legacy import Contract, Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.judging.judge import Comparison, expected_codes
from bitparity.conformance.ops.fused import sentences
from bitparity.conformance.ops.fused.choices import dtype_option, resolved, rounded_text
from bitparity.conformance.ops.fused.operands import Fused, Operand
from bitparity.conformance.ops.fused.steps import Normalise, SiluMul, Step
from bitparity.conformance.ops.quantize.contract import Quantize, QuantizeOptions
from bitparity.conformance.ops.quantize.stages import Call
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.model.record import Line

DEFAULT_RECIPE = "fp8_row.vllm"


@dataclass(frozen=True, kw_only=True)
class Quantizing(Fused):
    step: Step
    quantizer: Quantize
    intermediate_dtype: str

    @staticmethod
    def fields_from(step: Step, options: Options) -> dict[str, Any]:
        recipe = options.take("recipe", DEFAULT_RECIPE, lambda v: one_of("recipe", v, RECIPES))
        given = {k: v for k, v in options._given.items() if k in QuantizeOptions.model_fields}
        given.pop("recipe", None)
        quantizer = Quantize.create(f"quantize/{recipe}", given)
        options.defaults |= quantizer.options.values()
        options.changed |= quantizer.options.changed()
        if quantizer.options.experts:
            raise InputError("experts is True, but a fused quantiser takes one matrix.")
        if quantizer.own_bits:
            raise InputError("random_bits is 'own'; a fused quantiser must be given its bits.")
        intermediate_dtype = dtype_option(options, "intermediate_dtype")
        return {"step": step, "quantizer": quantizer, "intermediate_dtype": intermediate_dtype}

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Contract:
        name = self.quantizer.recipe.tensor_scale
        if self.quantizer.computed and name not in declared.get("outputs", [name]):
            raise InputError(f"outputs lacks {name}, without which the rest cannot be judged.")
        fitted = replace(self, quantizer=self.quantizer.specialize(device, declared))
        return Fused.specialize(fitted, device, declared)

    @property
    def takes(self) -> tuple[Operand, ...]:
        return self.step.operands

    @property
    def gives(self) -> tuple[Operand, ...]:
        return ()

    @property
    def input_ports(self) -> tuple[Port, ...]:
        joined = (Port("x", "[rows, 2 * cols] values: gate, then up"),)
        own = joined if isinstance(self.step, SiluMul) else super().input_ports
        return *own, *self.quantizer.signature.inputs[1:]

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return self.quantizer.signature.outputs

    @property
    def grain(self) -> tuple[int, int]:
        return self.quantizer.signature.shape_multiple

    @property
    def rows_are_independent(self) -> bool:
        return self.batch_invariant and self.quantizer.reach.batch_invariant

    @property
    def old_reach(self) -> Reach:
        reach = self.quantizer.reach
        return replace(reach, whole_rows=reach.whole_rows or isinstance(self.step, Normalise))

    @property
    def rows_are_tokens(self) -> bool:
        return self.quantizer.rows_are_tokens

    @property
    def stacks(self) -> bool:
        return self.quantizer.reach.can_repeat_rows

    @property
    def may_refuse(self) -> bool:
        return self.quantizer.may_refuse

    @property
    def value_checks(self) -> tuple[str, ...]:
        return VALUE_CHECKS if isinstance(self.step, SiluMul) else EDGE_CHECKS

    def explain(self) -> list[Section]:
        name = self.quantizer.name
        quantized = f"{rounded_text('v', self.intermediate_dtype)} goes on as in {name}."
        acceptance = [
            *sentences.acceptance(self.step, ()),
            "Scales are judged first, then the codes given the kernel's own scales.",
            "A block is free if its size is not known to a factor of two.",
        ]
        return [
            ("Arithmetic", [*self.step.formulas(), sentences.IN_FLOAT32, quantized]),
            ("Edge rules", sentences.edge_rules(self.step)),
            ("Acceptance", acceptance),
            *sentences.origin(self.step),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return 2.0**-8, 2.0**6

    def _dtype(self, inputs: Inputs) -> DType:
        return resolved(self.intermediate_dtype, next(iter(inputs.values())).dtype)

    def _values(self, inputs: Inputs) -> Interval:
        return self.step.values(inputs, self.step.statistics(inputs)).rounded(self._dtype(inputs))

    def _beside_values(self, inputs: Inputs) -> Inputs:
        """What the recipe takes besides values: a tensor-wide scale, and random bits."""
        return {port.name: inputs[port.name] for port in self.quantizer.signature.inputs[1:]}

    def quantizer_inputs(self, inputs: Inputs, values: Interval | None = None) -> Inputs:
        """What the quantiser would be given if the step made no error."""
        x = (values or self._values(inputs)).value.astype(self._dtype(inputs))
        return {"x": x} | self._beside_values(inputs)

    def from_values(self, x: Array) -> Inputs:
        return self._completed(self.step.from_values(x))

    def _completed(self, tensors: Inputs) -> Inputs:
        """With a calibrated scale and random bits, if the recipe takes them."""
        if len(self.quantizer.signature.inputs) == 1:
            return tensors
        rest = self.quantizer.from_values(self._values(tensors).value.astype(self._dtype(tensors)))
        return tensors | self._beside_values(rest)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        yield from self._carried(self.quantizer.cases(check, plan))
        yield from self._step_cases(check, plan)

    def _carried(self, cases: Iterator[Case]) -> Iterator[Case]:
        for case in cases:
            if (tensors := self.step.carrying(case.main)) is None:
                break
            yield replace(case, inputs=tensors | self._beside_values(case.inputs))

    def _step_cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for case in self.step.cases(check, plan):
            yield replace(case, inputs=self._completed(case.inputs))

    def probes(self, plan: Plan) -> Iterator[Case]:
        if not isinstance(self.step, Normalise):
            yield from self._carried(self.quantizer.probes(plan))
        elif self.quantizer.way_state:
            # No chosen value can be passed through a norm, so its own cases have to do.
            yield Case("ordinary values", self.ordinary(plan.plain_shape(), plan.dtype))
            for check in ("tiny", "nonfinite")[: 1 + plan.nonfinite]:
                yield from self._step_cases(check, plan)

    def settled(self, calls: Sequence[Answered]) -> Contract:
        return replace(self, quantizer=self.quantizer.settled_by(calls, self.signature, self._call))

    def refuses(self, inputs: Inputs) -> bool:
        return self.may_refuse and self.quantizer.refuses(self.quantizer_inputs(inputs))

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        own = super().arguments(inputs)
        if isinstance(self.step, SiluMul):
            own = (np.concatenate([inputs["gate"], inputs["up"]], axis=1),)
        return *own, *self._beside_values(inputs).values()

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        count = len(self.input_ports) - len(self.quantizer.signature.inputs) + 1
        own = [np.asarray(argument) for argument in arguments[:count]]
        if isinstance(self.step, SiluMul):
            self.require_rank("x", own[0].shape)
            if own[0].shape[1] % 2:
                raise WrongSignature(f"x has shape {list(own[0].shape)}, whose halves are unequal")
            own = np.split(own[0], 2, axis=1)
        rest = self.quantizer.signature.inputs_from([own[0], *arguments[count:]])
        return super().inputs_from(own) | self._beside_values(rest)

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        like = np.broadcast_to(np.zeros((), self._dtype(inputs)), self.shape_of(inputs))
        return self.quantizer.signature.storage({"x": like})

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return expected_codes(self.quantizer, self.quantizer_inputs(inputs))

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        stages = self.quantizer.allowed_for(self._call(inputs, actual))
        return [Comparison.of(each, actual[each.output]) for each in stages]

    def _call(self, inputs: Inputs, actual: Outputs) -> Call:
        values = self._values(inputs)
        return self.quantizer.call(self.quantizer_inputs(inputs, values), actual, values)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        lines = self.quantizer.trace(self.quantizer_inputs(inputs), output, index)
        if output != "codes":
            return lines
        tensors = {each.name: inputs[each.name] for each in self.takes}
        return [
            *self.operand_lines(tensors, index),
            lines[0].model_copy(update={"label": "v"}),
            *lines[1:],
        ]
