"""Suspects for an upper bound on amax, such as vLLM's `scale_ub`."""

from collections.abc import Iterator

from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.judging.solving import HUGE, Solved, Unknown
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.suspects import convention


def bound_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe, changed = contract.recipe, contract.with_fields
    if recipe.amax_max:
        yield convention("amax_max", None, "it ignores the bound on amax", changed(amax_max=None))
        top = recipe.limit or recipe.element_type.max_value
        text = "it applies the upper bound to the scale, not to amax"
        declare = {"amax_max": recipe.amax_max * top}
        yield Suspect("bound-on-scale", "amax_max", text, changed(**declare), declare=declare)


def unknown_bound(contract: Quantize) -> Unknown:
    def with_bound(bound: Solved) -> Suspect:
        changed, declare = contract.with_fields(amax_max=bound.value), {"amax_max": bound.value}
        text = f"amax is never above {bound.words}"
        return Suspect(f"amax_max={bound.spelt}", "amax_max", text, changed, declare=declare)

    return Unknown(contract.recipe.amax_max or HUGE, with_bound)
