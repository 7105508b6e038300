"""Suspects for the scale rules: another value of an option, or another rule."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.suspect import Suspect, changing, convention
from bitparity.conformance.ops.scale.delayed import DelayedUpdate
from bitparity.conformance.ops.scale.graphcore_casts import GraphcoreCast, GraphcoreDecode
from bitparity.conformance.ops.scale.table import SCALE_RULES
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.tensor_scale_rules import AMAX_CHOICES, DELAYED_RULES, LOG2_SCALES

_ALTERNATIVES: dict[str, tuple[Any, ...]] = {
    "amax_choice": AMAX_CHOICES,
    "margin": (0, 1, 2, 3, 4),
    "power_of_two": (False, True),
    "nan_on_overflow": (False, True),
}
_OTHER_FORMAT = {"e4m3fn": "e5m2", "e5m2": "e4m3fn", "e4m3fnuz": "e5m2fnuz", "e5m2fnuz": "e4m3fnuz"}


def scale_suspects(contract: Contract) -> Iterator[Suspect]:
    """None for a contract of another family."""
    if type(contract) not in SCALE_RULES.values():
        return
    fields = vars(contract)

    def changed(option: str, value: object, field: object) -> Suspect:
        changes: dict[str, Any] = {option: field}
        return convention(option, value, f"its {option} is {value}", replace(contract, **changes))

    for option, values in _ALTERNATIVES.items():
        yield from (changed(option, v, v) for v in values if fields.get(option, v) != v)
    other = _OTHER_FORMAT[fields["format"].name]
    yield changed("format", other, get_format(other))
    if isinstance(contract, DelayedUpdate):
        for name, rule in DELAYED_RULES.items():
            if rule != contract.rule:
                declare = {"contract": f"scale/{name}"}
                if rule.amax_choice != contract.amax_choice:
                    declare["amax_choice"] = contract.amax_choice
                following = replace(contract, rule=rule)
                yield Suspect(
                    f"rule={name}", "recipe", f"it follows {name}", following, declare=declare
                )
    if isinstance(contract, GraphcoreCast | GraphcoreDecode):
        negated = changing("log2_scale", lambda scale: np.clip(-scale, *LOG2_SCALES))
        text = "it divides by 2**log2_scale instead of multiplying"
        yield Suspect("log2-scale-negated", "tensor scale", text, contract, negated)
