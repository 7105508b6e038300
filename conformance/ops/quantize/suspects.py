"""Suspects for quantisers and dequantisers: another field, recipe or layout, or a known fault."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.conformance.ops.suspects import (
    convention,
    input_suspects,
    misread,
    other_layouts,
    overflow_suspects,
    rounding_suspects,
    tensor_wide_suspects,
)
from bitparity.conformance.ops.wording import ROUNDING_WORDS
from bitparity.reference.formats.table import FORMATS
from bitparity.reference.recipes.formulas import substituted
from bitparity.reference.recipes.libraries.common import FAST_FACTOR, TIMES_FINITE_FACTOR
from bitparity.reference.recipes.record import NAN_RESULTS, NONFINITE_RULES, Recipe
from bitparity.reference.recipes.scale_rules import POWER_OF_TWO_RULES
from bitparity.reference.recipes.table import RECIPES

Scaled = TypeVar("Scaled", bound=BlockScaled)

_SIXTEEN_BITS = {"fp16": "float16", "bf16": "bfloat16"}
_FLOORED = {"amax_min": "amax", "scale_min": "the scale"}
_SCALE_FLOORS = {"e8m0": ("2**-126",), "e4m3fn": ("2**-6", "2**-9")}
_USUAL_FLOORS = ("1e-12", "1e-10", "1e-8", "2**-23", "1e-6", "1e-5", "1e-4", "1e-3", "1e-2")
_WRONG_LIMITS = {"e4m3fn": (224, 240), "e4m3fnuz": (224, 240, 448), "int8": (127, 127.5, 128)}


def _with(contract: Scaled, **fields: Any) -> Scaled:
    return _following(contract, replace(contract.recipe, **fields))


def _following(contract: Scaled, recipe: Recipe) -> Scaled:
    """That recipe alone, in no other way."""
    if isinstance(contract, Quantize) and contract.leeway:
        return replace(contract, recipe=recipe, leeway=replace(contract.leeway, open=None))
    return replace(contract, recipe=recipe)


def _siblings(recipe: Recipe) -> list[Recipe]:
    """The other recipes whose outputs have the same shapes and types, the strictest first."""

    def outputs(each: Recipe) -> tuple[object, ...]:
        formats = each.element, each.scale_format, each.zero_point_format
        return formats, each.block, each.axis % 2, each.static, each.rounding == "stochastic"

    alike = (r for r in RECIPES.values() if r.name != recipe.name and outputs(r) == outputs(recipe))
    return sorted((each for each in alike if not each.ways), key=lambda each: each.approximate)


def quantize_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe = contract.recipe
    if (leeway := contract.leeway) and not leeway.unsound:
        text = "each call is sound, but it changes its way from one call to another"
        yield Suspect("mixed-ways", "recipe", text, replace(contract, leeway=leeway.reopened({})))
    yield from rounding_suspects(recipe.rounding, lambda value: _with(contract, rounding=value))
    yield from overflow_suspects(
        recipe.element_type, recipe.overflow, lambda value: _with(contract, overflow=value)
    )
    kept = not recipe.negative_zero
    text = "it keeps the sign of zero" if kept else "it never writes -0"
    yield convention("negative_zero", kept, text, _with(contract, negative_zero=kept))
    yield from _scale_suspects(contract)
    yield from _floor_suspects(contract)
    yield from _epsilon_suspects(contract)
    yield from _nan_suspects(contract)
    for option, format in (
        ("code_layout", recipe.element_type),
        ("scale_layout", recipe.scale_type),
    ):
        for layout in other_layouts(getattr(contract, option), format, option):
            text = f"the {option.partition('_')[0]}s are laid out as {layout.name}"
            changes: dict[str, Any] = {option: layout}
            yield convention(option, layout.name, text, replace(contract, **changes))
    yield convention("padding", "any", "the padding is not zero", replace(contract, padding="any"))
    for other in _siblings(recipe):
        if other.tensor_scale == recipe.tensor_scale and recipe.rounding != "stochastic":
            declare = {"contract": f"quantize/{other.name}"}
            yield Suspect(
                f"recipe={other.name}",
                "recipe",
                f"it follows {other.title}",
                _following(contract, other),
                declare=declare,
            )
    yield from input_suspects(contract)
    if contract.given_scale:
        yield from tensor_wide_suspects(contract, contract.given_scale)
    for cause, (aspect, text, fields) in _faults(recipe).items():
        yield Suspect(cause, aspect, text, _with(contract, **fields))


def _scale_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe = contract.recipe
    if recipe.scale_format == "e8m0" or recipe.scale_rule in POWER_OF_TWO_RULES:
        for name, rule in POWER_OF_TWO_RULES.items():
            text = f"the scale follows the {name} rule, {rule.summary}"
            yield convention("scale_rule", name, text, _with(contract, scale_rule=name))


def _floor_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe = contract.recipe
    floors = [("scale_min", floor) for floor in _SCALE_FLOORS.get(recipe.scale_format, ())]
    if recipe.scale_format == "fp32" and not recipe.static:
        floors += product(("amax_min", "scale_min"), _USUAL_FLOORS)
    for option, shown in floors:
        floor = 2.0 ** int(shown[3:]) if shown.startswith("2**") else float(shown)
        if recipe.ways and floor * _as_amax(option, recipe) <= recipe.ways.largest_floor:
            continue
        text = f"{_FLOORED[option]} is never below {shown}"
        # A kernel has one floor, so a second that would hide this one goes.
        lifted = {other: 0.0 for other in _FLOORED if other != option and getattr(recipe, other)}
        declare = {option: floor} | (lifted if recipe.scale_format == "fp32" else {})
        yield Suspect(
            f"{option}={shown}", "floor", text, _with(contract, **declare), declare=declare
        )
    for option, floored in _FLOORED.items():
        if getattr(recipe, option) and not recipe.ways:
            text = f"{floored} has no floor"
            suspect = convention(option, 0.0, text, _with(contract, **{option: 0.0}))
            yield replace(suspect, aspect="floor")


def _epsilon_suspects(contract: Quantize) -> Iterator[Suspect]:
    rule = contract.recipe.scale_rule
    if not contract.leeway or contract.recipe.tensor_scale or " if " in rule:
        return
    for epsilon in ("1e-12", "1e-10", "1e-8", "1e-6", "1e-5"):
        rules = f"{rule} + {epsilon}", substituted(rule, "amax", f"(amax + {epsilon})")
        for where, changed in zip(("scale", "amax"), rules, strict=True):
            yield Suspect(
                f"{where}-plus-{epsilon}",
                "floor",
                f"it adds {epsilon} to {_FLOORED[f'{where}_min']} in place of a floor",
                _with(contract, scale_rule=changed, amax_min=0.0, scale_min=0.0),
                declare={"scale_rule": changed},
            )


def _as_amax(option: str, recipe: Recipe) -> float:
    return recipe.element_type.max_value if option == "scale_min" else 1


def _nan_suspects(contract: Quantize) -> Iterator[Suspect]:
    recipe = contract.recipe
    if "nonfinite" in recipe.open_cases or recipe.ways:
        return
    for rule in ("propagate", "skip", "skip_unless_all"):
        changed = _with(contract, nonfinite=rule)
        suspect = convention("nonfinite", rule, NONFINITE_RULES[rule], changed)
        yield replace(suspect, id=f"nonfinite-{rule}")
    if recipe.element_type.nan_code is not None:
        for result, (text, _) in NAN_RESULTS.items():
            yield convention("nan_becomes", result, text, _with(contract, nan_becomes=result))


def _faults(recipe: Recipe) -> dict[str, tuple[str, str, dict[str, Any]]]:
    """By id: the aspect, the sentence, and the fields that change."""
    faults: dict[str, tuple[str, str, dict[str, Any]]] = {}
    for function, dtype in _SIXTEEN_BITS.items():
        faults[f"scaled-through-{dtype}"] = (
            "scaled",
            f"it rounds twice: the scaled value is first rounded to {dtype}",
            {"scaled": f"{function}({recipe.scaled})"},
        )
        faults[f"factor-in-{dtype}"] = (
            "factor",
            f"the factor that scales the elements is rounded to {dtype}",
            {"factor": f"{function}({recipe.factor})"},
        )
        faults[f"amax-in-{dtype}"] = (
            "amax",
            f"amax is rounded to {dtype}",
            {"amax_rule": substituted(recipe.amax_rule, "amax", f"{function}(amax)")},
        )
    faults["signed-amax"] = (
        "amax",
        "amax is the largest value, not the largest magnitude",
        {"amax_rule": substituted(recipe.amax_rule, "amax", "clamp(highest, 0, inf)")},
    )
    faults["unrounded-scale"] = (
        "factor",
        "the elements are scaled by the scale before it is rounded, not by the stored one",
        {
            field: substituted(getattr(recipe, field), "scale", "raw_scale")
            for field in ("factor", "scaled")
        },
    )
    if recipe.scale_format == "e8m0":
        faults |= _power_of_two_faults(recipe)
    else:
        for rounding in ("toward_zero", "up", "ties_away"):
            text = f"the scale is rounded {ROUNDING_WORDS[rounding]}"
            faults[f"scale-rounded-{rounding}"] = ("scale_rule", text, {"scale_rounding": rounding})
    if recipe.factor == "1 / scale" and not recipe.ways:
        other, text = (
            ("x * factor", "multiplies by the reciprocal of")
            if "/" in recipe.scaled and TIMES_FINITE_FACTOR not in recipe.scaled
            else ("x / scale", "divides by")
        )
        faults["operation-order"] = (
            "scaled",
            f"it {text} the scale, which moves near-ties",
            {"scaled": other},
        )
    if recipe.scale_format == "fp32" and not recipe.static:
        faults |= _float_scale_faults(recipe)
    element = recipe.element_type
    for other_format in FORMATS.values():
        if other_format != element and (other_format.bits, other_format.kind) == (
            element.bits,
            "float" if element.sign_bit else None,
        ):
            text = f"its elements are {other_format.name}, not {element.name}"
            faults[f"element={other_format.name}"] = (
                "element",
                text,
                {"element": other_format.name},
            )
    return faults


def _float_scale_faults(recipe: Recipe) -> dict[str, tuple[str, str, dict[str, Any]]]:
    faults: dict[str, tuple[str, str, dict[str, Any]]] = {}
    own = recipe.limit or recipe.element_type.max_value
    spelt = rf"(element_max|{own:g}(?!\.))"
    for limit in _WRONG_LIMITS.get(recipe.element, ()):
        rules = {
            field: substituted(getattr(recipe, field), spelt, f"{limit:g}")
            for field in ("scale_rule", "factor", "scaled")
        }
        if limit != own and rules["scale_rule"] != recipe.scale_rule:
            text = f"it scales amax to {limit:g}, not to {own:g}"
            faults[f"limit={limit:g}"] = ("limit", text, rules | {"limit": limit})
    if TIMES_FINITE_FACTOR in recipe.scaled:
        faults["factor-overflows"] = (
            "scaled",
            "under a tiny scale its factor overflows, so that small values go to the limit",
            {"scaled": recipe.scaled.replace(TIMES_FINITE_FACTOR, "x * factor")},
        )
    if recipe.factor == FAST_FACTOR:
        faults["reciprocal-flushes"] = (
            "factor",
            "above 2**126 its reciprocal of amax is flushed, so that the block becomes zeros",
            {"factor": "element_max * rcp(amax)"},
        )
    if "-amax" in recipe.scale_rule:
        faults["range-from-zero"] = (
            "scale_rule",
            "a block with no negative value gets a range from 0, so its upper half clips",
            {"scale_rule": recipe.scale_rule.replace("-amax", "(-amax if lowest < 0 else 0)")},
        )
    for function, dtype in _SIXTEEN_BITS.items():
        faults[f"scale-in-{dtype}"] = (
            "scale_rule",
            f"the scale is rounded to {dtype}",
            {"scale_rule": f"{function}({recipe.scale_rule})"},
        )
    return faults


def _power_of_two_faults(recipe: Recipe) -> dict[str, tuple[str, str, dict[str, Any]]]:
    emax = recipe.element_type.emax
    by_logarithm = {
        "floor": f"pow2(floor(log2(amax)) - {emax})",
        "ceil": f"pow2(ceil(log2(amax)) - {emax})",
        "rceil": "pow2(ceil(log2(amax / element_max)))",
    }
    faults: dict[str, tuple[str, str, dict[str, Any]]] = {
        "nearest-power-of-two": (
            "scale_rule",
            (
                "the scale is the power of two whose logarithm is nearest to that of amax "
                "/ element_max"
            ),
            {"scale_rule": "pow2(floor(log2(amax / element_max) + 0.5))"},
        ),
        "nearest-scale": (
            "scale_rule",
            "the scale is amax / element_max rounded to the nearest power of two",
            {"scale_rule": "amax / element_max", "scale_rounding": "nearest_even"},
        ),
        "lowest-scale-halves": (
            "factor",
            (
                "under the lowest scale, 2**-127, it divides by 2**-126, so those values "
                "decode to half"
            ),
            {"factor": f"pow2(126) if scale_code == 0 else ({recipe.factor})"},
        ),
        "lowest-scale-zeroes": (
            "factor",
            (
                "under the lowest scale, 2**-127, it does not scale the elements up, so they "
                "become zeros"
            ),
            {"factor": f"1 if scale_code == 0 else ({recipe.factor})"},
        ),
    }
    if formula := by_logarithm.get(recipe.scale_rule):
        text = (
            "the scale comes from a float32 log2, which rounds to an integer next to a power of two"
        )
        faults["float-log2"] = ("logarithm", text, {"scale_rule": formula})
    return faults


def dequantize_suspects(contract: Dequantize) -> Iterator[Suspect]:
    recipe = contract.recipe
    for name, option, format in (
        ("codes", "code_layout", recipe.element_type),
        ("scales", "scale_layout", recipe.scale_type),
    ):
        if name == "scales" and recipe.static:
            continue

        def stored(inputs: dict[str, Any], name: str = name) -> Any:
            return contract.stored(inputs["codes"].shape)[name]

        for layout in other_layouts(getattr(contract, option), format, option):
            suspect = convention(
                option, layout.name, f"it reads the {name} as {layout.name}", contract
            )
            yield replace(suspect, prepare=misread(name, stored, layout))
    seen = {recipe.decoder}
    for other in _siblings(recipe):
        if other.decoder not in seen and other.decoder_argument == recipe.decoder_argument:
            seen.add(other.decoder)
            text = f"it decodes as {other.name} does, {other.decoder}"
            declare = {"contract": f"dequantize/{other.name}"}
            yield Suspect(
                f"recipe={other.name}",
                "recipe",
                text,
                replace(contract, recipe=other),
                declare=declare,
            )
    if recipe.decoder_argument:
        yield from tensor_wide_suspects(contract, recipe.decoder_argument)
    decoders = {
        "flushed-results": (
            "subnormal float32 results are flushed to zero",
            f"flush({recipe.decoder})",
        )
    }
    for function, dtype in _SIXTEEN_BITS.items():
        narrowed = substituted(recipe.decoder, "scale", f"{function}(scale)")
        decoders[f"scale-in-{dtype}"] = (f"the scale is rounded to {dtype}", narrowed)
        decoders[f"result-through-{dtype}"] = (
            f"the result passes through {dtype}",
            f"{function}({recipe.decoder})",
        )
    for power in (-2, -1, 1, 2):
        shifted = substituted(recipe.decoder, "element", f"(element * {2.0**power})")
        decoders[f"gain={2.0**power:g}"] = (
            f"every value is {2.0**power:g} times the right one",
            shifted,
        )
    for cause, (text, decoder) in decoders.items():
        yield Suspect(cause, "decoder", text, _with(contract, decoder=decoder))
    text = f"the result is truncated to {contract.out_dtype}, not rounded"
    yield Suspect("result-truncated", "narrowing", text, replace(contract, narrowing="toward_zero"))
