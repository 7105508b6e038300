"""`scale/delayed.*`: one update of TransformerEngine's delayed scaling, for several tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import EDGE_CHECKS, Contract, Section
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, repeated
from bitparity.conformance.core.storage import Port, Storage
from bitparity.conformance.inputs.amaxes import amaxes_for
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.reference import te
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of, round_up
from bitparity.reference.base.errors import whole_number
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.tensor_scale_rules import (
    AMAX_CHOICES,
    DELAYED_RULES,
    MOST_MARGIN,
    DelayedRule,
)
from bitparity.reports.model.record import Line

_SHORT_HISTORY, _STEPS = 4, 12


@dataclass(frozen=True, kw_only=True)
class DelayedUpdate(Contract):
    """Its logical `scale` is a row, [1, tensors], so that it shrinks along with the history."""

    rule: DelayedRule
    format: Format
    amax_choice: str
    margin: int

    takes_values: ClassVar[bool] = False

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        rule = DELAYED_RULES[subject]
        return {
            "rule": rule,
            "format": options.fp8_format(),
            "amax_choice": options.choice("amax_choice", rule.amax_choice, AMAX_CHOICES),
            "margin": options.take(
                "margin", 0, lambda value: whole_number("margin", value, 0, MOST_MARGIN)
            ),
        }

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS

    @property
    def rows_are_independent(self) -> bool:
        return False

    @property
    def stacks(self) -> bool:
        return False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return self.output_ports[:2]

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (
            Port("amax_history", "float32 [length, tensors]; a kernel may update it in place"),
            Port("scale", "float32 [tensors]; likewise"),
            Port("scale_inv", "float32 [tensors]"),
        )

    def explain(self) -> list[Section]:
        rule = self.rule
        picked = "h[0]" if self.amax_choice == "most_recent" else "the maximum of h"
        arithmetic = [
            f"amax      = {picked}, where h is a tensor's column of amax_history",
            "h         = [0, h[2], ..., h[-1], h[0]]",
            f"scale     = {te.FORMULAS[rule.formula][1]}",
            "scale_inv = 1 / scale",
            wording.format_facts(self.format),
        ]
        edges = [
            "An amax of 0 or NaN keeps the old scale.",
            f"An amax of inf {'inverts' if rule.inf_inverts else 'keeps'} the old scale.",
            f"The maximum {'ignores' if rule.skips_nan else 'propagates'} NaN.",
        ]
        if rule.rests_when_idle:
            edges.append("If h[0] is 0, the history and the scale stay as they are.")
        return [
            ("Arithmetic", arithmetic),
            ("Edge rules", edges),
            ("Oddities", list(rule.notes)),
            ("Source", [rule.source]),
            ("Evidence", [rule.evidence]),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return 2.0**-30, 2.0**30

    def from_values(self, x: Array) -> Inputs:
        scale = 1.5 + np.arange(x.shape[1], dtype=np.float32) % 13
        return {"amax_history": np.abs(x).astype(np.float32), "scale": scale[None]}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        rows, columns = plan.plain_shape()
        special = repeated(amaxes_for(check, self.format.max_value, plan.dtype), (columns,))
        older = fixed_generator().uniform(0.1, 0.9, (rows, columns)).astype(np.float32)
        if check != "nonfinite":
            older *= special
        tensor = np.arange(columns)
        for label, row in (
            ("newest entry", 0 * tensor),
            ("each entry in turn", tensor // 2 % rows),
        ):
            history = older.copy()
            history[row, tensor] = special
            yield Case(f"amax at the {label}", self.from_values(history))
        if check == "tiny":
            yield Case("all zeros", self.from_values(np.zeros_like(older)))
        yield from self._sequence(special, round_up(_SHORT_HISTORY, plan.grain[0]))

    def _sequence(self, special: Array, length: int) -> Iterator[Case]:
        """Steps from the initial state, long enough for entries to leave the history.

        A kernel that passes a step has returned the very state that the next one starts from.
        """
        generator, state = fixed_generator(), te.DelayedScaling.start(len(special), length)
        for step in range(_STEPS):
            ordinary = np.exp2(generator.uniform(-12, 12, len(special)))
            kind = generator.choice(3, len(special), p=[0.7, 0.15, 0.15])
            state = state.observed(np.choose(kind, [ordinary, special, 0]))
            inputs = {"amax_history": state.amax_history, "scale": state.scale[None]}
            yield Case(f"a sequence from the initial state, step {step}", inputs)
            state = self._updated(inputs)

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        return inputs["amax_history"], inputs["scale"][0]

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        state = te.DelayedScaling(**super().inputs_from(arguments))
        return {"amax_history": state.amax_history, "scale": state.scale[None]}

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        shape = inputs["amax_history"].shape
        shapes = {"amax_history": shape, "scale": shape[1:], "scale_inv": shape[1:]}
        return {name: Storage(get_format("fp32"), s, of_values=True) for name, s in shapes.items()}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        state = self._updated(inputs)
        return {port.name: bits_of(getattr(state, port.name)) for port in self.output_ports}

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        column = inputs["amax_history"][:, index[-1]]
        return [
            *(value_line("newest amax", newest) for newest in column[:1]),
            value_line("chosen amax", te.chosen_amax(column, self.rule, self.amax_choice)),
            value_line("old scale", inputs["scale"][0, index[-1]]),
        ]

    def _updated(self, inputs: Inputs) -> te.DelayedScaling:
        return te.DelayedScaling(inputs["amax_history"], inputs["scale"][0]).updated(
            self.rule.name, format=self.format, amax_choice=self.amax_choice, margin=self.margin
        )
