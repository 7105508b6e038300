"""`scale/delayed.*`: one update of TransformerEngine's delayed scaling, for several tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EDGE_CHECKS, EVERYTHING, Contract, Section
from bitparity.conformance.core.options import Fp8Name, Options, choice, default_after, whole
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, repeated
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs.amaxes import amaxes_for
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.scale.suspects import other_options
from bitparity.reference import te
from bitparity.reference.base.arrays import Array, DType, Shape, round_up
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.tensor_scale_rules import (
    AMAX_CHOICES,
    DELAYED_RULES,
    MOST_MARGIN,
    DelayedRule,
)
from bitparity.reports.model.record import Line

_SHORT_HISTORY, _STEPS = 4, 12
_HISTORY = Port("amax_history", ("rows", "cols"), FLOAT32)


class DelayedOptions(Options):
    format: Fp8Name = "e4m3fn"
    amax_choice: Annotated[str, choice(AMAX_CHOICES)] = default_after(
        lambda own: DELAYED_RULES[own["subject"]].amax_choice
    )
    margin: Annotated[int, whole(0, MOST_MARGIN)] = 0


@operation("scale", DELAYED_RULES)
@dataclass(frozen=True, kw_only=True)
class DelayedUpdate(Contract):
    options: DelayedOptions

    signature = Signature(
        inputs=(
            replace(_HISTORY, note="a column for each tensor", in_place=True),
            Port("scale", (None, "cols"), FLOAT32, in_place=True),
        ),
        outputs=(
            _HISTORY,
            Port("scale", ("cols",), FLOAT32),
            Port("scale_inv", ("cols",), FLOAT32),
        ),
    )
    value_checks = EDGE_CHECKS
    reach = EVERYTHING

    @property
    def rule(self) -> DelayedRule:
        return DELAYED_RULES[self.options.subject]

    def explain(self) -> list[Section]:
        rule = self.rule
        picked = "h[0]" if self.options.amax_choice == "most_recent" else "the maximum of h"
        arithmetic = [
            f"amax      = {picked}, where h is a tensor's column of amax_history",
            "h         = [0, h[2], ..., h[-1], h[0]]",
            f"scale     = {te.FORMULAS[rule.formula][1]}",
            "scale_inv = 1 / scale",
            wording.format_facts(get_format(self.options.format)),
        ]
        edges = [
            "An amax of 0 or NaN keeps the old scale.",
            f"An amax of inf {'inverts' if rule.inf_inverts else 'keeps'} the old scale.",
            f"The maximum {'ignores' if rule.skips_nan else 'propagates'} NaN.",
        ]
        if rule.rests_when_idle:
            edges.append("If h[0] is 0, the history and the scale stay as they are.")
        return wording.explanation(
            arithmetic, edges, oddities=rule.notes, source=rule.source, evidence=rule.evidence
        )

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return 2.0**-30, 2.0**30

    def from_values(self, x: Array) -> Inputs:
        scale = 1.5 + np.arange(x.shape[1], dtype=np.float32) % 13
        return {"amax_history": np.abs(x).astype(np.float32), "scale": scale[None]}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        rows, columns = plan.plain_shape()
        amaxes = amaxes_for(check, get_format(self.options.format).max_value, plan.dtype)
        special = repeated(amaxes, (columns,))
        older = fixed_generator().uniform(0.1, 0.9, (rows, columns)).astype(np.float32)
        if check != "nonfinite":
            older *= special
        tensor = np.arange(columns)
        for label, row in (("newest entry", 0), ("each entry in turn", tensor // 2 % rows)):
            history = older.copy()
            history[row, tensor] = special
            yield Case(f"amax at the {label}", self.from_values(history))
        if check == "tiny":
            yield Case("all zeros", self.from_values(np.zeros_like(older)))
        yield from self._sequence(special, round_up(_SHORT_HISTORY, plan.shape_multiple[0]))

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

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        state = self._updated(inputs)
        for name in self.signature.output_names:
            yield Allowed.exactly(name, FLOAT32, getattr(state, name))

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        column = inputs["amax_history"][:, index[-1]]
        return [
            *(value_line("newest amax", newest) for newest in column[:1]),
            value_line("chosen amax", te.chosen_amax(column, self.rule, self.options.amax_choice)),
            value_line("old scale", inputs["scale"][0, index[-1]]),
        ]

    def _updated(self, inputs: Inputs) -> te.DelayedScaling:
        return te.DelayedScaling(inputs["amax_history"], inputs["scale"][0]).updated(
            self.rule.name, **self.options.values()
        )


@suspects_for.register
def _suspects(contract: DelayedUpdate) -> Iterator[Suspect]:
    yield from other_options(contract)
    for name, rule in DELAYED_RULES.items():
        if rule != contract.rule:
            declare = {"contract": f"scale/{name}"}
            if rule.amax_choice != contract.options.amax_choice:
                declare["amax_choice"] = contract.options.amax_choice
            text, changed = f"it follows {name}", contract.with_options(subject=name)
            yield Suspect(f"rule={name}", "recipe", text, changed, declare=declare)
