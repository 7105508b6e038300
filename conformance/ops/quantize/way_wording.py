"""Sentences about the ways of a recipe that is nobody's."""

import re

from bitparity.conformance.core.contract import Section
from bitparity.conformance.ops.quantize.ways import Fit, ordinary_part
from bitparity.reference.recipes.formulas import substituted
from bitparity.reference.recipes.record import NAN_RESULTS, Recipe, Ways
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.views.summary import WAY


def way_note(found: Fit, decisive: bool) -> str:
    way = found.way
    parts = [f"scale = {way.scale_rule}"]
    parts += [f"amax is at least {way.amax_min:.8g}"] if way.amax_min else []
    parts += [f"the scale is at least {way.scale_min:.8g}"] if way.scale_min else []
    parts.append(f"code = {_scaling_text(way.factor, way.scaled)}")
    if way.nonfinite != "propagate":
        parts.append(f"amax ignores NaN, and {NAN_RESULTS[way.nan_becomes][0]}")
    if not found.is_exact:
        return f"{WAY} is none that is sound. It is held to the nearest: {'; '.join(parts)}."
    if decisive:
        return f"{WAY}: {'; '.join(parts)}.{_sharers(found)}"
    return f"{WAY}, or one that the probes cannot tell from it: {'; '.join(parts)}."


def _scaling_text(factor: str, scaled: str) -> str:
    factor = factor if re.fullmatch(r"\w+(\([^()]*\))?", factor) else f"({factor})"
    return substituted(scaled.partition(Ways.GUARD)[0], "factor", factor)


def _sharers(found: Fit) -> str:
    way, ordinary = found.way, ordinary_part(found.sample, found.way)
    same: list[str] = []
    usually: list[str] = []
    for other in filter(lambda other: _may_share(other, way), RECIPES.values()):
        if not (ordinary.misses(other, "scales") or ordinary.misses(other, "codes")):
            differs = found.sample.misses(other, "scales") or found.sample.misses(other, "codes")
            (usually if differs else same).append(other.name)
    sentences = [f" It is that of {', '.join(same)}."] if same else []
    sentences += [f" On ordinary values it is that of {', '.join(usually)}."] if usually else []
    return "".join(sentences) or " No library in the catalogue shares it."


def _may_share(other: Recipe, way: Recipe) -> bool:
    def outputs(each: Recipe) -> tuple[object, ...]:
        formats = each.element, each.scale_format, each.zero_point_format, each.hadamard_signs
        return formats, each.block, each.axis % 2, each.tensor_scale, each.rounding

    # The range of an approximate step would hold the exact way too.
    is_looser = not way.approximate and not other.quantizer_names.isdisjoint({"rcp", "div_full"})
    rounds = "narrow" in other.quantizer_names
    return outputs(other) == outputs(way) and not (other.ways or is_looser or rounds)


def ways_section(family: Recipe, ways: Ways, computed: bool) -> Section:
    floor = ways.largest_floor
    lines = [
        "The arithmetic above is one way. A kernel may take any one of these, for the whole run.",
        "Its way is read from fixed probes, and every call of every check is then held to it.",
        *(f"{family.tensor_scale} = {rule}" for rule in ways.tensor_scale_rules if computed),
        *(f"scale = {rule}" for rule in ways.scale_rules),
        *(f"code = {_scaling_text(*scaling)}" for scaling in ways.scalings),
        f"One floor: of amax, up to {floor:g}; or of the scale, up to "
        f"{floor / family.element_type.max_value:g}. Any scale may stand in for a scale of zero.",
        "Subnormals may be flushed. amax may skip NaN or keep it, and a NaN may be cast as it is, "
        "as zero, or as either limit.",
        "An option for the scale rule, the floor or NaN fixes that choice.",
    ]
    return "Ways", lines
