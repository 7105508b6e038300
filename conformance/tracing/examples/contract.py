"""The base of the contracts that a function and an example of its arguments make."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bitparity.conformance.calling.frameworks import array_from
from bitparity.conformance.core.contract import EVERYTHING, VALUE_CHECKS, Contract, Reach
from bitparity.conformance.core.options import Flag, Options
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.tracing.examples.arguments import Tensors
from bitparity.conformance.tracing.examples.inputs import InputMaker
from bitparity.conformance.tracing.examples.signature import ExampleSignature
from bitparity.conformance.tracing.examples.sketch import run
from bitparity.conformance.tracing.examples.survey import PLAIN_ELEMENTS
from bitparity.reference.base.arrays import DType, Shape


class ExampleOptions(Options):
    nonfinite: Flag = False


@dataclass(frozen=True, kw_only=True, eq=False)
class ByExample(Contract):
    """`device` is where the kernel runs."""

    options: ExampleOptions
    example_signature: ExampleSignature
    device: str = "cpu"
    batch_invariant: bool = False

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def signature(self) -> ExampleSignature:
        return self.example_signature

    @property
    def limits(self) -> Sequence[float]:
        """The magnitudes at which it clamps, or to which it scales."""
        return (448.0, 127.0, 6.0)

    @cached_property
    def maker(self) -> InputMaker:
        return InputMaker(self.signature, self.limits, self.admits)

    def results(self, inputs: Inputs) -> Tensors:
        """What the function itself gives."""
        template = self.signature.sketch_of(inputs).template
        return run(self.signature.survey.function, template, self.signature.tensors_of(inputs))

    def admits(self, inputs: Inputs) -> bool:
        """The function takes them, and gives finite results unless NaN and inf were put in."""
        try:
            results = {name: array_from(each) for name, each in self.results(inputs).items()}
        except Exception:
            return False
        if self.options.nonfinite and not all(map(_is_finite, inputs.values())):
            return True
        masked = self.signature.survey.infinite
        return all(_is_finite(each, name in masked) for name, each in results.items())

    @property
    def value_checks(self) -> tuple[str, ...]:
        checks = VALUE_CHECKS if self.maker.data else ()
        return tuple(each for each in checks if each != "nonfinite" or self.options.nonfinite)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        made = self.maker.cases(check, plan).items() if self.maker.data else ()
        return (Case(label, inputs) for label, inputs in made if inputs)

    def left_out(self, check: str, plan: Plan) -> list[str]:
        dropped = [label for label, inputs in self.maker.cases(check, plan).items() if not inputs]
        listed = f"{', '.join(dropped)}: for these the function's own result is not finite"
        return [listed] if dropped else []

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        return self.maker.ordinary(shape, dtype)

    def other_inputs(self, inputs: Inputs) -> Inputs:
        shape, dtype = self.signature.shape_of(inputs), next(iter(inputs.values())).dtype
        return self.maker.random(shape, dtype, seed=1)

    @property
    def reach(self) -> Reach:
        survey = self.signature.survey
        if survey.rows is None:
            return replace(EVERYTHING, dim=survey.batch)
        return Reach(
            dim=survey.rows,
            band=survey.units[survey.rows],
            whole_rows=True,
            batch_invariant=self.batch_invariant,
            can_repeat_rows=survey.rows == 0,
            pooled_from=PLAIN_ELEMENTS + 1,
        )

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Self:
        return replace(self, device=device, batch_invariant=declared.get("batch_invariant", False))


def _is_finite(array: np.ndarray[Any, Any], or_infinite: bool = False) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((~np.isnan(array) if or_infinite else np.isfinite(array)).all())
