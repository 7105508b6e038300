"""A family of recipes, which copies no library, and which a kernel may evaluate in several ways.

Fixed probes show the kernel's way. It is then held to that, and told which it is.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.contract import Answered, Section
from bitparity.conformance.core.plan import Plan, fixed_generator, limits, narrow
from bitparity.conformance.inputs.elementwise import turning_points
from bitparity.conformance.ops.quantize.cases import Matrix, arrange, block_size
from bitparity.conformance.ops.quantize.stages import Call
from bitparity.conformance.ops.quantize.way_search import Fit, fit, ordinary_part
from bitparity.reference.base.arrays import Array, DType, round_up
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.formulas import substituted
from bitparity.reference.recipes.quantizer import computed_tensor_scale
from bitparity.reference.recipes.record import NAN_RESULTS, Recipe, Ways
from bitparity.reference.recipes.table import PUBLIC_FIELDS, RECIPES
from bitparity.reference.recipes.table import recipe as get_recipe
from bitparity.reports.views.summary import WAY

_TIES = "ties that tell the ways apart"
# That is every significand of bfloat16. rcp.approx is off for about one in eight.
_SIGNIFICANDS = 128
# A block repeats this many values. It is odd, so that each of them meets every lane.
_PERIOD = 31
_FEW_ROWS = 4
_SCALES_AIMED_AT = 16


@dataclass(frozen=True)
class WayState:
    """What is known of a kernel's way. `note` says it to the user.

    `choices` has the ways among which each call may still choose, if there are several.
    `unsound` is a probe that no way fits even alone, and `answers` then has all the probes.
    """

    family: Recipe
    choices: Recipe | None
    ties_dtype: str = "float32"
    note: str = ""
    unsound: Answered | None = field(default=None, compare=False)
    answers: Sequence[Answered] = field(default=(), compare=False)

    def settled(self, calls: Mapping[Call, Answered]) -> tuple[Recipe, "WayState"]:
        """The way that these answers to the probes show, and what is known after them."""
        ties = [call.values for call, (case, _) in calls.items() if case.label.startswith(_TIES)]
        known = sum(each.is_point or np.array_equal(each.low, each.high) for each in ties)
        # A scale for the whole tensor takes a call for each significand.
        per_tensor = self.family.block == "tensor" or self.family.tensor_scale
        decisive = known >= (_SIGNIFICANDS if per_tensor else 1)
        found = fit(self.family, list(calls), decisive=decisive)
        way, state = found.way, WayState(self.family, None, self.ties_dtype, _note(found, decisive))
        if found.is_exact:
            return way, replace(state, choices=way if way.ways and way.ways.count > 1 else None)
        for call, answered in calls.items():
            if call.mismatches(way) and not self._choice_for(call):
                return way, replace(state, unsound=answered, answers=list(calls.values()))
        return way, state

    def reopened(self, options: Mapping[str, Any]) -> "WayState":
        """As if nothing had been learnt, and these options declared."""
        fields = {name: value for name, value in options.items() if name in PUBLIC_FIELDS}
        family = get_recipe(self.family, **fields)
        return replace(self, family=family, choices=family)

    def allowed(self, way: Recipe, call: Call) -> Iterator[Allowed]:
        """In `way`, unless the call fits another of the choices instead."""

        def stages(recipe: Recipe) -> list[Allowed]:
            notes = (self.note,) if self.note else ()
            return [replace(each, notes=notes) for each in call.allowed(recipe)]

        first = stages(way)
        is_wrong = any(each.rejects(call.observed[each.output]).any() for each in first)
        return iter(stages(other) if is_wrong and (other := self._choice_for(call)) else first)

    def _choice_for(self, call: Call) -> Recipe | None:
        found = self.choices and fit(self.choices, [call], or_nearest=False)
        return found.way if found and found.is_exact else None


def _note(found: Fit, decisive: bool) -> str:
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
        return f"{WAY}: {'; '.join(parts)}.{_libraries_alike(found)}"
    return f"{WAY}, or one that the probes cannot tell from it: {'; '.join(parts)}."


def _scaling_text(factor: str, scaled: str) -> str:
    factor = factor if re.fullmatch(r"\w+(\([^()]*\))?", factor) else f"({factor})"
    return substituted(scaled.partition(Ways.GUARD)[0], "factor", factor)


def _libraries_alike(found: Fit) -> str:
    way, ordinary = found.way, ordinary_part(found.sample, found.way)
    same: list[str] = []
    usually: list[str] = []
    for other in filter(lambda other: _may_share(other, way), RECIPES.values()):
        if ordinary.fits(other):
            (same if found.sample.fits(other) else usually).append(other.name)
    sentences = [f" It is that of {', '.join(same)}."] if same else []
    sentences += [f" On ordinary values it is that of {', '.join(usually)}."] if usually else []
    return "".join(sentences) or " No library in the catalogue shares it."


def _may_share(other: Recipe, way: Recipe) -> bool:
    def outputs(each: Recipe) -> tuple[object, ...]:
        blocks = each.block, each.axis % 2, each.hadamard_signs
        return each.stored_formats, blocks, each.tensor_scale, each.rounding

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


def probes(check: str, recipe: Recipe, plan: Plan, with_ties: bool, computed: bool) -> list[Matrix]:
    """Those that belong to one check."""
    if check == "boundaries" and with_ties:
        return _ties(recipe, plan)
    if check == "tiny":
        return _placed("the floor", _ladder(recipe, plan.dtype), recipe, plan, computed)
    if check == "nonfinite":
        return _placed("the rule for NaN", _specials(plan.dtype), recipe, plan, computed)
    return []


def _ties(recipe: Recipe, plan: Plan) -> list[Matrix]:
    # All in one binade, which is high enough for float16 to reach the smallest codes, unless
    # that would put it above a bound on amax.
    significands = 1 + np.arange(_SIGNIFICANDS) / _SIGNIFICANDS
    finer = fixed_generator().random(_SIGNIFICANDS) / _SIGNIFICANDS
    # Some stay short, since an approximate reciprocal of those is exact.
    finer[::4] = 0
    binade = min(256, 2.0 ** np.floor(np.log2(recipe.amax_max or np.inf) - 1))
    maxima = narrow(binade * (significands + finer * (plan.dtype.name != "bfloat16")), plan.dtype)
    if recipe.tensor_scale:
        return [_under_tensor_amax(top, recipe, plan) for top in maxima]
    steps = maxima.astype(np.float64) / recipe.element_type.max_value
    blocks = _nearest_to_ties(maxima, steps, recipe)
    if recipe.block == "tensor":
        return [Matrix(_TIES, _in_few_rows(block[None], recipe, plan), None) for block in blocks]
    return _placed(_TIES, _twice(blocks), recipe, plan, computed=False)


def _under_tensor_amax(top: Array, recipe: Recipe, plan: Plan) -> Matrix:
    """Blocks whose scales are near ties, and blocks under each of the highest scales."""
    scale_type, largest = recipe.scale_type, recipe.element_type.max_value
    unit = float(top) / recipe.full_range
    points = turning_points(scale_type)
    points = points[(points >= 2.0**scale_type.emin) & (points <= scale_type.max_value)]
    midpoints = points[1::2] * largest * unit
    nearest = np.argsort(_rounding_error(midpoints, plan.dtype), kind="stable")[:_SCALES_AIMED_AT]
    highest = points[::-2][:_SCALES_AIMED_AT] * largest * unit
    maxima = narrow(np.concatenate([highest, midpoints[nearest]]), plan.dtype)
    scales = decode(encode(maxima.astype(np.float64) / (largest * unit), scale_type), scale_type)
    blocks = _nearest_to_ties(maxima, scales * unit, recipe)
    x = _in_few_rows(_twice(blocks), recipe, plan)
    scale = computed_tensor_scale(top.reshape(1, 1), recipe)[1]
    return Matrix(_TIES, x, plan.per_expert(scale, x.shape))


def _rounding_error(wanted: Array, dtype: DType) -> Array:
    """How far the nearest value of `dtype` is, relatively. Within a float32 step all are alike."""
    return np.asarray(np.maximum(np.abs(narrow(wanted, dtype) / wanted - 1), 2.0**-23))


def _nearest_to_ties(maxima: Array, steps: Array, recipe: Recipe) -> Array:
    """Each amax, then the values that come nearest to where its codes turn."""
    element = recipe.element_type
    points = turning_points(element)
    to_nearest = "ties" in recipe.rounding or "even" in recipe.rounding
    points = points[1::2] if to_nearest else points[2::2]
    points = fixed_generator().permutation(points[points <= element.max_value])
    wanted = np.minimum(steps[:, None] * points, maxima.astype(np.float64)[:, None])
    order = np.argsort(_rounding_error(wanted, maxima.dtype), axis=1, kind="stable")
    chosen = np.take_along_axis(wanted, order.take(range(_PERIOD - 1), axis=1, mode="wrap"), axis=1)
    chosen[:, 1::2] *= -1
    return np.concatenate([maxima[:, None], narrow(chosen, maxima.dtype)], axis=1)


def _twice(blocks: Array) -> Array:
    """However approximate a kernel is, a block must get the same bits in another place."""
    return np.concatenate([blocks, fixed_generator().permutation(blocks)])


def _ladder(recipe: Recipe, dtype: DType) -> Array:
    """Zero, the least values, those whose scale is around the least normal, and usual floors."""
    around_normal = 2.0**-126 * recipe.element_type.max_value * np.array([2**-3, 0.7, 1.3, 21])
    maxima = [0, limits(dtype)[0], 2.0**-130, *around_normal, *np.geomspace(1e-15, 1.9e-3, 13)]
    return _under(np.array(maxima), dtype)


def _specials(dtype: DType) -> Array:
    blocks = _under(np.full(4, 1.75), dtype)
    blocks[:, 1], blocks[3] = [np.nan, np.inf, -np.inf, np.nan], np.nan
    return blocks


def _under(maxima: Array, dtype: DType) -> Array:
    shares = np.concatenate([[1, 0], (-0.7) ** np.arange(1, _PERIOD - 1)])
    return narrow(maxima[:, None] * shares, dtype)


def _placed(label: str, blocks: Array, recipe: Recipe, plan: Plan, computed: bool) -> list[Matrix]:
    """In plain shapes. Alone, a block also shows what a `computed` scale does at its amax."""
    blocks = blocks[:, np.arange(block_size(recipe, plan)) % _PERIOD]
    parts = [] if recipe.block == "tensor" else [blocks]
    if recipe.block == "tensor" or computed:
        parts += list(blocks[:, None])
    matrices = (arrange(part, recipe, plan) for part in parts)
    return [Matrix(label, x, plan.per_expert(1.0, x.shape)) for x in matrices]


def _in_few_rows(blocks: Array, recipe: Recipe, plan: Plan) -> Array:
    *experts, _, columns = plan.plain_shape()
    needed = 0 if recipe.block == "tensor" else len(blocks) * block_size(recipe, plan) // columns
    rows = round_up(max(needed, _FEW_ROWS), plan.shape_multiple[0])
    blocking = Blocking.of(recipe, (*experts, rows, columns))
    order = np.arange(np.prod(blocking.grid)) % len(blocks)
    return blocking.join(blocks[order[:, None], np.arange(blocking.size) % _PERIOD])
