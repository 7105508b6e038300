"""Suspects for an upper bound on amax, such as vLLM's `scale_ub`."""

from collections.abc import Iterator

from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.suspects import convention

# Of the Llama checkpoints in FBGEMM's FP8.
_USUAL_BOUND = 1200.0


def bound_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe, changed = contract.recipe, contract.with_fields
    if recipe.amax_max:
        yield convention("amax_max", None, "it ignores the bound on amax", changed(amax_max=None))
        top = recipe.limit or recipe.element_type.max_value
        text = "it applies the upper bound to the scale, not to amax"
        yield Suspect("bound-on-scale", "amax_max", text, changed(amax_max=recipe.amax_max * top))
    elif recipe.scale_format == "fp32" and not recipe.static and recipe.amax_min < _USUAL_BOUND:
        text = f"amax is never above {_USUAL_BOUND:g}"
        yield convention("amax_max", _USUAL_BOUND, text, changed(amax_max=_USUAL_BOUND))
