"""Suspects for a quantiser: another field, recipe or layout, or a known fault."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.judging.solving import TINY, Solved, Unknown, solved_suspects
from bitparity.conformance.ops.quantize.bound_suspects import bound_suspects, unknown_bound
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.formula_edits import QUANTIZING, Formulas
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
from bitparity.reference.recipes.formulas import substituted
from bitparity.reference.recipes.libraries.common import FAST_FACTOR, TIMES_FINITE_FACTOR
from bitparity.reference.recipes.record import NAN_RESULTS, NONFINITE_RULES

_FLOORED = {"amax_min": "amax", "scale_min": "the scale"}
_SCALE_FLOORS = {"e8m0": ("2**-126",), "e4m3fn": ("2**-6", "2**-9")}


@suspects_for.register
def _suspects(contract: Quantize) -> Iterator[Suspect]:
    return with_ways_read_again(contract, quantize_suspects(contract), contract.way_state, _holding)


@measured_suspects.register
def _in_formulas(contract: Quantize, clues: Clues) -> Iterator[Suspect]:
    suspects = formula_suspects(contract, clues)
    return with_ways_read_again(contract, suspects, contract.way_state, _holding)


def _holding(contract: Any, state: WayState) -> Any:
    return replace(contract, way_state=state)


def formula_suspects(
    contract: Quantize, clues: Clues, within: Callable[[Suspect], Suspect] = lambda own: own
) -> Iterator[Suspect]:
    """`within` makes a suspect of the quantiser one of the contract that ends in it."""
    formulas = Formulas(contract, QUANTIZING[not contract.computed :])
    yield from map(within, formulas.suspects(clues))
    unknowns = (
        Unknown(start, lambda value, own=own: within(own(value)))  # type: ignore[misc]
        for start, own in (*formulas.unknowns(), *_added_constants(contract))
    )
    yield from solved_suspects(clues, unknowns)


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
    """A scale of 8 bits does not fix a floor closely enough to solve for it."""
    recipe, changed = contract.recipe, contract.with_fields
    for spelt in _SCALE_FLOORS.get(recipe.scale_format, ()):
        floor = 2.0 ** int(spelt.removeprefix("2**"))
        if not recipe.ways or floor * recipe.element_type.max_value > recipe.ways.largest_floor:
            yield _with_floor(contract, "scale_min", Solved(floor, spelt, spelt))
    for option, floored in _FLOORED.items():
        if getattr(recipe, option) and not recipe.ways:
            suspect = convention(option, 0.0, f"{floored} has no floor", changed(**{option: 0.0}))
            yield replace(suspect, aspect="floor")


def _with_floor(contract: Quantize, option: str, floor: Solved) -> Suspect:
    recipe, text = contract.recipe, f"{_FLOORED[option]} is never below {floor.words}"
    # A kernel has one floor, so a second that would hide this one goes.
    lifted = {other: 0.0 for other in _FLOORED if other != option and getattr(recipe, other)}
    declare = {option: floor.value} | (lifted if recipe.scale_format == "fp32" else {})
    changed = contract.with_fields(**declare)
    return Suspect(f"{option}={floor.spelt}", "floor", text, changed, declare=declare)


def _with_epsilon(contract: Quantize, where: str, epsilon: Solved) -> Suspect:
    rule, number = (
        contract.recipe.scale_rule,
        repr(epsilon.value) if "*" in epsilon.spelt or "/" in epsilon.spelt else epsilon.spelt,
    )
    to_amax = substituted(rule, "amax", f"(amax + {number})")
    declare = {"scale_rule": to_amax if where == "amax" else f"{rule} + {number}"}
    text = f"it adds {epsilon.words} to {_FLOORED[f'{where}_min']} in place of a floor"
    changed = contract.with_fields(**declare, amax_min=0.0, scale_min=0.0)
    floors = {option: 0.0 for option in _FLOORED if getattr(contract.nominal, option)}
    return Suspect(
        f"{where}-plus-{epsilon.spelt}", "floor", text, changed, declare=declare | floors
    )


def _added_constants(contract: Quantize) -> Iterator[Unknown]:
    """Those that the recipe's formulas may lack."""
    recipe, fault = contract.recipe, partial(_fault, contract)
    top = recipe.element_type.max_value

    def clamped(limit: Solved) -> Suspect:
        return fault(
            f"clamped-at-{limit.spelt}",
            f"the scaled value is clamped at {limit.words}",
            limit=limit.value,
        )

    def with_gain(field: str, name: str, gain: Solved) -> Suspect:
        text = f"{name.replace('scaled', 'the scaled value')} is multiplied by {gain.words}"
        formula = f"({getattr(recipe, field)}) * {gain.value!r}"
        return fault(f"{name}-times-{gain.spelt}", text, **{field: formula})

    def with_offset(sign: str, offset: Solved) -> Suspect:
        cause = f"scaled-{'plus' if sign == '+' else 'minus'}-{offset.spelt}"
        text = f"it adds {sign}{offset.words} to the scaled value"
        return fault(cause, text, scaled=f"({recipe.scaled}) {sign} {offset.value!r}")

    if not recipe.static:
        for option in ("amax_min", "scale_min"):
            lifted = getattr(recipe, option) or recipe.scale_min * top or recipe.amax_min / top
            yield Unknown(lifted or TINY, partial(_with_floor, contract, option))
        if recipe.scale_format == "fp32" and " if " not in recipe.scale_rule:
            yield from (
                Unknown(TINY, partial(_with_epsilon, contract, w)) for w in ("scale", "amax")
            )
    yield Unknown(recipe.limit or top, clamped)
    yield Unknown(1.0, partial(with_gain, "scaled", "scaled"))
    if not recipe.static:
        yield Unknown(1.0, partial(with_gain, "amax_rule", "amax"))
        yield unknown_bound(contract)
    if recipe.element_type.kind == "integer":
        yield from (Unknown(TINY, partial(with_offset, sign)) for sign in "+-")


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
    text = "amax is the largest value, not the largest magnitude"
    rule = substituted(recipe.amax_rule, "amax", "clamp(highest, 0, inf)")
    yield fault("signed-amax", text, amax_rule=rule)
    text = "the elements are scaled by the scale before it is rounded, not by the stored one"
    factor, scaled = (substituted(f, "scale", "raw_scale") for f in (recipe.factor, recipe.scaled))
    yield fault("unrounded-scale", text, factor=factor, scaled=scaled)
    if (recipe.factor, recipe.scaled) == ("1 / scale", "x * factor"):
        # By a power of two it makes no difference, and so the recipe does not show which it is.
        yield fault("unrounded-scale", text, "factor", scaled="x / raw_scale")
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
    rule = recipe.scale_rule
    if TIMES_FINITE_FACTOR in recipe.scaled:
        text = "under a tiny scale its factor overflows, so that small values go to the limit"
        unguarded = recipe.scaled.replace(TIMES_FINITE_FACTOR, "x * factor")
        yield fault("factor-overflows", text, scaled=unguarded)
    if recipe.factor == FAST_FACTOR:
        text = "above 2**126 its reciprocal of amax is flushed, so that the block becomes zeros"
        yield fault("reciprocal-flushes", text, factor="element_max * rcp(amax)")
    if "!= inf" in rule:
        text = "the range of a block overflows, so that its scale is inf"
        yield fault("range-overflows", text, scale_rule=rule.replace("!= inf", "!= nan"))
    if "-amax" in rule:
        text = "a block with no negative value gets a range from 0, so its upper half clips"
        from_zero = rule.replace("-amax", "(-amax if lowest < 0 else 0)")
        yield fault("range-from-zero", text, scale_rule=from_zero)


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
