"""Suspects for a quantiser: another field, recipe or layout, or a known fault."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.quantize.bound_suspects import bound_suspects
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.ways import WayState
from bitparity.conformance.ops.suspects import (
    convention,
    input_suspects,
    other_contract,
    other_layouts,
    other_option,
    overflow_suspects,
    rounding_suspects,
    tensor_wide_suspects,
)
from bitparity.conformance.ops.wording import ROUNDING_WORDS
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import FORMATS
from bitparity.reference.recipes.arithmetic import POWER_OF_TWO_RULES
from bitparity.reference.recipes.formulas import SIXTEEN_BITS, substituted
from bitparity.reference.recipes.libraries.common import FAST_FACTOR, TIMES_FINITE_FACTOR
from bitparity.reference.recipes.record import NAN_RESULTS, NONFINITE_RULES

_FLOORED = {"amax_min": "amax", "scale_min": "the scale"}
_SCALE_FLOORS = {"e8m0": ("2**-126",), "e4m3fn": ("2**-6", "2**-9")}
_USUAL_FLOORS = ("1e-12", "1e-10", "1e-8", "2**-23", "1e-6", "1e-5", "1e-4", "1e-3", "1e-2")
_WRONG_LIMITS = {"e4m3fn": (224, 240), "e4m3fnuz": (224, 240, 448), "int8": (127, 127.5, 128)}


@suspects_for.register
def _suspects(contract: Quantize) -> Iterator[Suspect]:
    def holding(each: Any, state: WayState) -> Any:
        return replace(each, way_state=state)

    return with_ways_read_again(contract, quantize_suspects(contract), contract.way_state, holding)


def with_ways_read_again(
    contract: Contract,
    suspects: Iterator[Suspect],
    state: WayState | None,
    holding: Callable[[Any, WayState], Contract],
) -> Iterator[Suspect]:
    """An undeclared convention, such as a layout, may be why no way fitted the probes.

    `state` is that of the contract's quantiser, and `holding` gives a suspect's contract another.
    """
    if state and state.note and state.choices is state.family:
        # It is already suspected of mixing ways, which a second suspect would undo.
        return iter(())
    if not (state and state.unsound):
        return suspects
    case, outputs = state.unsound

    def mismatches(under: Contract) -> int:
        return sum(each.mismatches for each in judge(under, case.inputs, outputs))

    def read_again(suspect: Suspect) -> Suspect:
        if suspect.declare and suspect.aspect != "recipe":
            with suppress(WrongSignature, InputError):
                reopened = holding(suspect.contract, state.reopened(suspect.declare))
                if mismatches(suspect.contract) < before and not mismatches(reopened):
                    return replace(suspect, contract=reopened.settled(state.answers))
        return suspect

    try:
        before = mismatches(contract)
    except (WrongSignature, InputError):
        # An earlier suspect has made it a contract for other arrays.
        return suspects
    return map(read_again, suspects)


def quantize_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe, changed = contract.recipe, contract.with_fields
    if (state := contract.way_state) and not state.unsound:
        text = "each call is sound, but it changes its way from one call to another"
        yield Suspect("mixed-ways", "recipe", text, replace(contract, way_state=state.reopened({})))
    yield from rounding_suspects(recipe.rounding, lambda value: changed(rounding=value))
    yield from overflow_suspects(
        recipe.element_type, recipe.overflow, lambda v: changed(overflow=v)
    )
    kept = not recipe.negative_zero
    text = "it keeps the sign of zero" if kept else "it never writes -0"
    yield convention("negative_zero", kept, text, changed(negative_zero=kept))
    if recipe.scale_format == "e8m0" or recipe.scale_rule in POWER_OF_TWO_RULES:
        for name, rule in POWER_OF_TWO_RULES.items():
            text = f"the scale follows the {name} rule, {rule.summary}"
            yield convention("scale_rule", name, text, changed(scale_rule=name))
    yield from _floor_suspects(contract)
    if state and not recipe.tensor_scale and " if " not in recipe.scale_rule:
        yield from _epsilon_suspects(contract)
    if "nonfinite" not in recipe.open_cases and not recipe.ways:
        yield from _nan_suspects(contract)
    yield from _layout_suspects(contract)
    yield from bound_suspects(contract)
    for other in contract.siblings():
        if other.tensor_scale == recipe.tensor_scale and recipe.rounding != "stochastic":
            name, text = f"quantize/{other.name}", f"it follows {other.title}"
            yield other_contract(name, "recipe", text, contract.following(other))
    yield from input_suspects(contract)
    if contract.given_scale:
        yield from tensor_wide_suspects(contract, contract.given_scale)
    yield from _faults(contract)


def _floor_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe, changed = contract.recipe, contract.with_fields
    floors = [("scale_min", floor) for floor in _SCALE_FLOORS.get(recipe.scale_format, ())]
    if recipe.scale_format == "fp32" and not recipe.static:
        floors += product(_FLOORED, _USUAL_FLOORS)
    for option, shown in floors:
        floor = 2.0 ** int(shown[3:]) if shown.startswith("2**") else float(shown)
        as_amax = floor * (recipe.element_type.max_value if option == "scale_min" else 1)
        if recipe.ways and as_amax <= recipe.ways.largest_floor:
            continue
        text = f"{_FLOORED[option]} is never below {shown}"
        # A kernel has one floor, so a second that would hide this one goes.
        lifted = {other: 0.0 for other in _FLOORED if other != option and getattr(recipe, other)}
        declare = {option: floor} | (lifted if recipe.scale_format == "fp32" else {})
        yield Suspect(f"{option}={shown}", "floor", text, changed(**declare), declare=declare)
    for option, floored in _FLOORED.items():
        if getattr(recipe, option) and not recipe.ways:
            suspect = convention(option, 0.0, f"{floored} has no floor", changed(**{option: 0.0}))
            yield replace(suspect, aspect="floor")


def _epsilon_suspects(contract: Quantize) -> Iterator[Suspect]:
    rule = contract.recipe.scale_rule
    for epsilon in ("1e-12", "1e-10", "1e-8", "1e-6", "1e-5"):
        to_amax = substituted(rule, "amax", f"(amax + {epsilon})")
        for where, added in (("scale", f"{rule} + {epsilon}"), ("amax", to_amax)):
            cause, declare = f"{where}-plus-{epsilon}", {"scale_rule": added}
            text = f"it adds {epsilon} to {_FLOORED[f'{where}_min']} in place of a floor"
            changed = contract.with_fields(**declare, amax_min=0.0, scale_min=0.0)
            yield Suspect(cause, "floor", text, changed, declare=declare)


def _nan_suspects(contract: Quantize) -> Iterator[Suspect]:
    changed = contract.with_fields
    for rule in ("propagate", "skip", "skip_unless_all"):
        suspect = convention("nonfinite", rule, NONFINITE_RULES[rule], changed(nonfinite=rule))
        yield replace(suspect, id=f"nonfinite-{rule}")
    if contract.recipe.element_type.nan_code is not None:
        for result, (text, _) in NAN_RESULTS.items():
            yield convention("nan_becomes", result, text, changed(nan_becomes=result))


def _layout_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe = contract.recipe
    for what, format in (("code", recipe.element_type), ("scale", recipe.scale_type)):
        option = f"{what}_layout"
        for layout in other_layouts(getattr(contract, option), format, option):
            text = f"the {what}s are laid out as {layout.name}"
            yield other_option(contract, option, layout.name, text)
    yield other_option(contract, "padding", "any", "the padding is not zero")


def _fault(contract: Quantize, cause: str, text: str, aspect: str = "", **fields: Any) -> Suspect:
    """The recipe with other `fields`. The first is the aspect, unless another is given."""
    return Suspect(cause, aspect or next(iter(fields)), text, contract.with_fields(**fields))


def _faults(contract: Quantize) -> Iterator[Suspect]:
    recipe, fault = contract.recipe, partial(_fault, contract)
    for function, dtype in SIXTEEN_BITS.items():
        text = f"it rounds twice: the scaled value is first rounded to {dtype}"
        yield fault(f"scaled-through-{dtype}", text, scaled=f"{function}({recipe.scaled})")
        text = f"the factor that scales the elements is rounded to {dtype}"
        yield fault(f"factor-in-{dtype}", text, factor=f"{function}({recipe.factor})")
        rule = substituted(recipe.amax_rule, "amax", f"{function}(amax)")
        yield fault(f"amax-in-{dtype}", f"amax is rounded to {dtype}", amax_rule=rule)
    text = "amax is the largest value, not the largest magnitude"
    rule = substituted(recipe.amax_rule, "amax", "clamp(highest, 0, inf)")
    yield fault("signed-amax", text, amax_rule=rule)
    text = "the elements are scaled by the scale before it is rounded, not by the stored one"
    factor, scaled = (substituted(f, "scale", "raw_scale") for f in (recipe.factor, recipe.scaled))
    yield fault("unrounded-scale", text, factor=factor, scaled=scaled)
    if recipe.scale_format == "e8m0":
        yield from _power_of_two_faults(contract)
    else:
        for rounding in ("toward_zero", "up", "ties_away"):
            text = f"the scale is rounded {ROUNDING_WORDS[rounding]}"
            yield fault(f"scale-rounded-{rounding}", text, "scale_rule", scale_rounding=rounding)
    if recipe.factor == "1 / scale" and not recipe.ways:
        verb, other = "divides by", "x / scale"
        if "/" in recipe.scaled and TIMES_FINITE_FACTOR not in recipe.scaled:
            verb, other = "multiplies by the reciprocal of", "x * factor"
        yield fault("operation-order", f"it {verb} the scale, which moves near-ties", scaled=other)
    if recipe.scale_format == "fp32" and not recipe.static:
        yield from _float_scale_faults(contract)
    own = recipe.element_type
    for format in FORMATS.values():
        if own.sign_bit and format != own and (format.bits, format.kind) == (own.bits, "float"):
            text = f"its elements are {format.name}, not {own.name}"
            yield fault(f"element={format.name}", text, element=format.name)


def _float_scale_faults(contract: Quantize) -> Iterator[Suspect]:
    recipe, fault = contract.recipe, partial(_fault, contract)
    own, rule = recipe.limit or recipe.element_type.max_value, recipe.scale_rule
    own_limit = rf"(element_max|{own:g}(?!\.))"
    for limit in _WRONG_LIMITS.get(recipe.element, ()):
        rules = {
            field: substituted(getattr(recipe, field), own_limit, f"{limit:g}")
            for field in ("scale_rule", "factor", "scaled")
        }
        if limit != own and rules["scale_rule"] != rule:
            text = f"it scales amax to {limit:g}, not to {own:g}"
            yield fault(f"limit={limit:g}", text, limit=limit, **rules)
    if TIMES_FINITE_FACTOR in recipe.scaled:
        text = "under a tiny scale its factor overflows, so that small values go to the limit"
        unguarded = recipe.scaled.replace(TIMES_FINITE_FACTOR, "x * factor")
        yield fault("factor-overflows", text, scaled=unguarded)
    if recipe.factor == FAST_FACTOR:
        text = "above 2**126 its reciprocal of amax is flushed, so that the block becomes zeros"
        yield fault("reciprocal-flushes", text, factor="element_max * rcp(amax)")
    if "-amax" in rule:
        text = "a block with no negative value gets a range from 0, so its upper half clips"
        from_zero = rule.replace("-amax", "(-amax if lowest < 0 else 0)")
        yield fault("range-from-zero", text, scale_rule=from_zero)
    for function, dtype in SIXTEEN_BITS.items():
        text = f"the scale is rounded to {dtype}"
        yield fault(f"scale-in-{dtype}", text, scale_rule=f"{function}({rule})")


def _power_of_two_faults(contract: Quantize) -> Iterator[Suspect]:
    recipe, fault = contract.recipe, partial(_fault, contract)
    ratio, emax = "amax / element_max", recipe.element_type.emax
    text = f"the scale is the power of two whose logarithm is nearest to that of {ratio}"
    yield fault("nearest-power-of-two", text, scale_rule=f"pow2(floor(log2({ratio}) + 0.5))")
    text = f"the scale is {ratio} rounded to the nearest power of two"
    yield fault("nearest-scale", text, scale_rule=ratio, scale_rounding="nearest_even")
    for effect, factor, how in (
        ("halves", "pow2(126)", "it divides by 2**-126, so those values decode to half"),
        ("zeroes", "1", "it does not scale the elements up, so they become zeros"),
    ):
        text = f"under the lowest scale, 2**-127, {how}"
        changed = f"{factor} if scale_code == 0 else ({recipe.factor})"
        yield fault(f"lowest-scale-{effect}", text, factor=changed)
    by_logarithm = {
        "floor": f"pow2(floor(log2(amax)) - {emax})",
        "ceil": f"pow2(ceil(log2(amax)) - {emax})",
        "rceil": f"pow2(ceil(log2({ratio})))",
    }
    if formula := by_logarithm.get(recipe.scale_rule):
        how = "a float32 log2, which rounds to an integer next to a power of two"
        yield fault("float-log2", f"the scale comes from {how}", "logarithm", scale_rule=formula)
