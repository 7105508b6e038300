"""What a quantiser may give: its tensor-wide scale, its block scales, and then its codes.

Each stage is judged given the kernel's own earlier ones, so one wrong scale counts once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product

import numpy as np

from bitparity.conformance.core.allowed import Allowed, any_code, any_finite, any_nan, any_zero
from bitparity.conformance.core.codes import differs, is_code, is_nan, rank_of, values_of
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.ports import FLOAT32
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, bits_of
from bitparity.reference.bounds.intervals import Interval, total
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.arithmetic import Side
from bitparity.reference.recipes.blocking import Blocking, amax_of_rows
from bitparity.reference.recipes.formulas import is_approximate
from bitparity.reference.recipes.hadamard import POINTS, transform_matrix, transformed
from bitparity.reference.recipes.quantized import Quantized
from bitparity.reference.recipes.quantizer import computed_tensor_scale, intermediates, run_recipe
from bitparity.reference.recipes.record import Recipe

# The chance that one call of a correct kernel, which draws its own random bits, is called biased.
FALSE_ALARM_RATE = 1e-9
# One hardware conversion rounds four elements from one random word, so these may be dependent.
_DEPENDENT_ELEMENTS = 4
_QUARTERS = 4
_ALMOST_ONE = 1 - 2.0**-53

# The outputs at either end of what is allowed.
Ends = tuple[Outputs, Outputs]


def codes_of(q: Quantized) -> dict[str, Array]:
    """A quantiser's outputs as codes, by name."""
    formats = q.recipe.stored_formats
    return {name: getattr(q, name).view(format.code_dtype) for name, format in formats.items()}


@dataclass(frozen=True, eq=False)
class Call:
    """What a quantiser was given and what it gave, which any recipe can then judge.

    If an earlier step of the kernel computed `x`, `bounds` holds what it may have come to.
    `own_width` is the number of random bits of a kernel that draws them itself.
    `unrounded` is x before it was rounded, if the kernel takes the blocks' statistics from that.
    """

    x: Array
    observed: Outputs
    bounds: Interval | None = None
    given_scale: Array | None = None
    dither: Array | None = None
    own_width: int | None = None
    unrounded: Interval | None = None

    @cached_property
    def measured(self) -> Array | None:
        return None if self.unrounded is None else self.unrounded.value.astype(np.float32)

    @cached_property
    def values(self) -> Interval:
        return Interval.of(self.x) if self.bounds is None else self.bounds

    def tensor_scale(self, recipe: Recipe) -> Array | None:
        is_computed = recipe.tensor_scale and self.given_scale is None
        return computed_tensor_scale(self.x, recipe)[1] if is_computed else self.given_scale

    def allowed(self, recipe: Recipe) -> Iterator[Allowed]:
        if self.observed:
            yield from _Stages(self, recipe).allowed()
            return
        # With no kernel to judge, one run of the recipe will do.
        scale = self.tensor_scale(recipe)
        quantized = run_recipe(self.x, recipe, scale, dither=self.dither, sample=self.measured)
        for name, codes in codes_of(quantized).items():
            yield Allowed(name, recipe.stored_formats[name], codes)
        if recipe.tensor_scale and self.given_scale is None:
            yield Allowed.exactly(recipe.tensor_scale, FLOAT32, np.asarray(scale))

    def mismatches(self, recipe: Recipe) -> dict[str, Array]:
        """Where each output departs from the recipe. One that is all right is left out."""
        masks = {a.output: a.rejects(self.observed[a.output]) for a in self.allowed(recipe)}
        return {name: mask for name, mask in masks.items() if mask.any()}


class _Stages:
    """One call under one recipe.

    Scales and codes rise or fall with each element and with its block's statistics. So if `x` has
    bounds, runs at the extremes of both enclose every other. An exact `x` is its own extreme.
    """

    @np.errstate(all="ignore")
    def __init__(self, call: Call, recipe: Recipe) -> None:
        x, bounds, self.tensor_scale = call.x, call.bounds, call.tensor_scale(recipe)
        if (signs := recipe.hadamard_signs) is not None:
            x, bounds = transformed(x, recipe), None if bounds is None else _rotated(bounds, signs)
            recipe = replace(recipe, hadamard_signs=None)
        self.call, self.x, self.recipe, self.open_cases = call, x, recipe, recipe.open_cases
        self.blocking = Blocking.of(recipe, x.shape)
        self.blocks = self.blocking.split(x.astype(np.result_type(x, np.float32), copy=False))
        self.amax = amax_of_rows(self.blocks, "propagate").reshape(self.blocking.grid)
        self.no_block = np.zeros(self.blocking.grid, bool)
        # Blocks of an all-zero tensor whose own scale is open. They need only decode to zeros.
        self.in_zero_tensor = self.no_block
        # Blocks of a tensor whose NaN or inf has gone into its own scale, and so into everything.
        self.in_lost_tensor = self.no_block
        # The extremes of the elements, and the inputs that have the extreme statistics.
        self.extremes: list[Array] = [x]
        self.samples: list[Array] = []
        self.unbounded, self.size_unknown = np.asarray(False), self.no_block
        if bounds is not None:
            self._take_bounds(bounds)

    def _take_bounds(self, bounds: Interval) -> None:
        def per_block(reducing: np.ufunc, elements: Array) -> Array:
            return np.asarray(reducing.reduce(self.blocking.split(elements), axis=1))

        self.unbounded = bounds.is_open
        known = bounds.where(~self.unbounded, bounds.value)
        low, high = self.extremes = [end.astype(self.x.dtype) for end in (known.low, known.high)]
        if (unrounded := self.call.unrounded) is not None:
            known = unrounded.where(~self.unbounded, unrounded.value)
            low, high = (end.astype(np.float32) for end in (known.low, known.high))
        # A block whose size is not known to a factor of two may meet a rule's case for zero.
        unknown = 2 * per_block(np.fmax, known.smallest) < per_block(np.fmax, known.largest)
        unknown |= per_block(np.logical_or, self.unbounded)
        centre, samples = np.zeros(()), []
        if not self.recipe.quantizer_names.isdisjoint({"lowest", "highest", "peak"}):
            middle = (per_block(np.fmin, known.value) + per_block(np.fmax, known.value)) / 2
            centre, samples = self.blocking.spread(middle), [low, high]
            narrowest = per_block(np.fmax, known.low) - per_block(np.fmin, known.high)
            widest = per_block(np.fmax, known.high) - per_block(np.fmin, known.low)
            unknown |= (2 * narrowest < widest) & (self.blocking.size > 1)
        # Every element as far from its block's centre as it may be, and then as near.
        straddles = (known.low < centre) & (centre < known.high)
        is_lower = np.where(straddles, known.low / 2 + known.high / 2, known.value) < centre
        nearest = np.where(straddles, centre.astype(low.dtype), np.where(is_lower, high, low))
        self.samples = [np.where(is_lower, low, high), nearest, *samples]
        self.size_unknown = unknown.reshape(self.blocking.grid) & (not self.recipe.static)

    def allowed(self) -> Iterator[Allowed]:
        """Only for the outputs that were observed."""
        observed = self.call.observed
        if (name := self.recipe.tensor_scale) and name in observed:
            yield self._tensor_scale(name, observed[name])
        expected = own = self._run(self.x)
        ends, wrong_scale = self._ends(expected, None), self.no_block
        if (scales := observed.get("scales")) is not None:
            yield (allowed := self._scales(expected, ends))
            wrong_scale = allowed.rejects(scales)
            if any((scales != each["scales"]).any() for each in (expected, *ends)):
                own = self._run(self.x, scales)
                ends = self._ends(own, scales)
        if "zero_points" in observed:
            yield self._zero_points(own, ends)
        if "codes" in observed:
            yield self._codes(own, ends, expected["codes"], wrong_scale)
            if self.call.own_width:
                yield self._unbiased(own, ends, self.call.own_width)

    def _run(
        self,
        x: Array,
        scales: Array | None = None,
        side: Side = 0,
        dither: float | None = None,
        sample: Array | None = None,
    ) -> Outputs:
        recipe, scale = self.recipe, self.tensor_scale
        dithers = self.call.dither if dither is None else np.full(x.shape, dither)
        sample = self.call.measured if sample is None else sample
        q = run_recipe(x, recipe, scale, dither=dithers, scales=scales, side=side, sample=sample)
        # A static recipe stores no scales, but the rules ask about them.
        return {"scales": q.scales.view(recipe.scale_type.code_dtype)} | codes_of(q)

    def _ends(self, middle: Outputs, scales: Array | None) -> Ends:
        """As far as approximate steps, the kernel's own random bits and the bounds of x allow."""
        recipe = self.recipe
        settings: list[tuple[Side, float | None]] = [(0, None)]
        if self.call.own_width:
            settings = [(-1, 0.0), (1, _ALMOST_ONE)]
        elif is_approximate(recipe.factor, recipe.scaled) or (
            scales is None and is_approximate(recipe.scale_rule)
        ):
            settings = [(-1, None), (1, None)]
        elif not self.samples:
            return middle, middle
        samples: list[Array | None] = [*self.samples] or [None]
        corners = product(self.extremes, settings, samples)
        runs = [self._run(x, scales, *setting, sample) for x, setting, sample in corners]
        if len(runs) == 2:
            return runs[0], runs[1]
        formats = recipe.stored_formats.items()
        low, high = (
            {name: _extreme(format, [run[name] for run in runs], sign) for name, format in formats}
            for sign in (-1, 1)
        )
        return low, high

    @np.errstate(all="ignore")
    def _tensor_scale(self, name: str, actual: Array) -> Allowed:
        def usable(format: Format, codes: Array) -> Array:
            # An encode scale of inf is a decode scale of 0, and either decodes zeros to zeros.
            with np.errstate(all="ignore"):
                scale = codes.view(np.float32)
                return np.asarray(np.isfinite(1 / scale if name == "encode_scale" else scale))

        allowed = Allowed.exactly(name, FLOAT32, np.asarray(self.tensor_scale))
        if self.samples:
            low, high = (computed_tensor_scale(x, self.recipe)[1] for x in self.samples[:2])
            allowed = replace(allowed, ends=(bits_of(low), bits_of(high)))
        largest = self.amax.max(axis=(-2, -1), initial=0)
        is_zero = np.asarray((largest == 0) & ("zero_tensor" in self.open_cases))
        is_lost = ~np.isfinite(largest) & ("infinite_scale" in self.open_cases)
        is_lost = np.asarray(is_lost & ~usable(FLOAT32, actual))
        all_unknown = (self.size_unknown | (self.amax == 0)).all() & self.size_unknown.any()
        is_unknown = self.unbounded.any() or all_unknown
        self.tensor_scale = actual.view(np.float32)
        self.in_zero_tensor = self.no_block | is_zero[..., None, None]
        self.in_lost_tensor = self.no_block | is_lost[..., None, None]
        return allowed.instead(is_zero, usable).also(is_lost | is_unknown, any_code)

    def _scales(self, expected: Outputs, ends: Ends) -> Allowed:
        allowed = self._between("scales", expected, ends)
        # A block with NaN or inf is judged by what its elements decode to.
        is_nonfinite = ~np.isfinite(self.amax) & ("nonfinite" in self.open_cases)
        is_zero = (self.amax == 0) & ("zero_block" in self.open_cases)
        return (
            allowed.also(is_nonfinite | self.in_lost_tensor, any_code)
            .also(self._either_zero(allowed), any_zero, opens=False)
            .instead(is_zero | self.in_zero_tensor, any_finite)
            .also(self.size_unknown, any_code)
        )

    def _zero_points(self, own: Outputs, ends: Ends) -> Allowed:
        allowed = self._between("zero_points", own, ends if self.samples else (own, own))
        free = self._under_free_scale(own) | self.size_unknown
        if "undefined_cast" in self.open_cases and allowed.format.kind == "integer":
            # With inf in the block, the zero point is inf / inf cast to an integer.
            free |= ~np.isfinite(self.amax)
        return allowed.also(self._either_zero(allowed), any_zero).also(free, any_code)

    def _codes(self, own: Outputs, ends: Ends, expected: Array, wrong_scale: Array) -> Allowed:
        spread, lost = self._spread, self._spread(self._under_lost_scale(own))
        # A scale that was only stored wrongly leaves the codes as the right scale made them.
        allowed = self._between("codes", own, ends).also(
            spread(wrong_scale), lambda format, got: ~differs(format, expected, got), opens=False
        )
        allowed = allowed.also(lost, any_code)
        if not np.isfinite(self.amax).all():
            allowed = self._with_nonfinite_rules(allowed, lost)
        if "undefined_cast" in self.open_cases:
            # The library's own code is undefined there, or depends on which of its kernels ran.
            undefined = ~np.isfinite(self._scaled(own["scales"]))
            allowed = allowed.also(spread(self._under_free_scale(own)) | undefined, any_code)
        elif (
            "zero_scale" in self.open_cases and (free := spread(self._under_free_scale(own))).any()
        ):
            # NaN times a scale of zero is still NaN.
            stays_a_number = free & ~lost & ~is_nan(allowed.format, own["codes"])
            allowed = allowed.also(free, any_code).instead(stays_a_number, _any_number)
        if self.in_zero_tensor.any():
            allowed = allowed.instead(spread(self.in_zero_tensor), any_zero)
            is_zeroed = self.in_zero_tensor & (self._scale_values(own) == 0)
            allowed = allowed.also(spread(is_zeroed), any_code)
        return allowed.also(spread(self.size_unknown) | self.unbounded, any_code)

    def _with_nonfinite_rules(self, allowed: Allowed, under_lost_scale: Array) -> Allowed:
        x = self.blocking.join(self.blocks)

        def shows_infinity(format: Format, codes: Array) -> Array:
            values = values_of(format, codes)
            saturated = (np.abs(values) >= format.max_value) & (np.signbit(values) == np.signbit(x))
            return np.asarray(saturated | ~np.isfinite(values))

        if "nonfinite" not in self.open_cases:
            return allowed.also(np.isnan(x) & (allowed.format.nan_code is None), any_code)
        # Without the kernel's scales, a NaN may have gone into one of them.
        must_show = ~under_lost_scale & ("scales" in self.call.observed)
        return (
            allowed.also(self._spread(~np.isfinite(self.amax)), any_code)
            .instead(np.isnan(x) & must_show, any_nan)
            .instead(np.isinf(x) & must_show, shows_infinity)
        )

    def _unbiased(self, own: Outputs, ends: Ends, width: int) -> Allowed:
        format, scales = self.recipe.element_type, own["scales"]
        if self.recipe.approximate:
            ends = self._run(self.x, scales, 0, 0.0), self._run(self.x, scales, 0, _ALMOST_ONE)
        inner, outer, chosen = (values_of(format, e["codes"]) for e in (*ends, self.call.observed))
        fair = ~_biased(self._scaled(scales), inner, outer, chosen, width)
        allowed = Allowed("codes", format, own["codes"], label="bias of codes")
        return allowed.instead(True, lambda format, codes: fair, opens=False)

    def _between(self, output: str, expected: Outputs, ends: Ends) -> Allowed:
        format = self.recipe.stored_formats[output]
        return Allowed(output, format, expected[output], (ends[0][output], ends[1][output]))

    def _spread(self, blocks: Array) -> Array:
        """The elements of these blocks. Mostly there are none, and then it costs nothing."""
        return self.blocking.spread(blocks) if blocks.any() else np.asarray(False)

    def _scaled(self, scales: Array) -> Array:
        """The values that are rounded to the element format, under these scales."""
        wide = None if self.tensor_scale is None else self.blocking.per_block(self.tensor_scale)
        named = intermediates(self.blocking.split(self.x), self.recipe, wide, scales)
        return self.blocking.join(named["scaled"])

    def _scale_values(self, own: Outputs) -> Array:
        return values_of(self.recipe.scale_type, own["scales"])

    def _either_zero(self, allowed: Allowed) -> Array:
        """Where a zero comes from a block's lowest or highest, of which -0 and +0 may both be."""
        if self.recipe.quantizer_names.isdisjoint({"lowest", "highest"}):
            return self.no_block
        is_zero = values_of(allowed.format, allowed.expected) == 0
        blocks = self.blocks[is_zero.ravel()]
        zeros, negative = blocks == 0, np.signbit(blocks)
        is_zero[is_zero.copy()] = (zeros & negative).any(axis=1) & (zeros & ~negative).any(axis=1)
        return np.asarray(is_zero)

    def _under_lost_scale(self, own: Outputs) -> Array:
        """The blocks that decode to nothing finite, whatever their codes."""
        lost = is_nan(self.recipe.scale_type, own["scales"]) | self.in_lost_tensor
        if "infinite_scale" in self.open_cases:
            lost |= np.isinf(self._scale_values(own))
        return np.asarray(lost)

    def _under_free_scale(self, own: Outputs) -> Array:
        """The blocks whose scale leaves their codes and their zero point free."""
        is_zero = "zero_scale" in self.open_cases and self._scale_values(own) == 0
        return np.asarray(self._under_lost_scale(own) | is_zero)


def _any_number(format: Format, codes: Array) -> Array:
    return np.asarray(is_code(format, codes) & ~is_nan(format, codes))


def _extreme(format: Format, candidates: list[Array], sign: int) -> Array:
    """At each place, the code of the highest value if `sign` is 1, and of the lowest if -1."""

    def further(first: Array, second: Array) -> Array:
        chosen, at = first.copy(), np.nonzero(first != second)
        beyond = sign * rank_of(format, second[at]) > sign * rank_of(format, first[at])
        chosen[at] = np.where(beyond, second[at], first[at])
        return chosen

    return reduce(further, candidates)


def _rotated(values: Interval, signs: int) -> Interval:
    """After the Hadamard transform, with its sums in any order."""
    terms = values.map(lambda end: end.reshape(-1, POINTS, 1)) * transform_matrix(signs)
    sums = total(terms, axis=1).map(lambda end: end.reshape(values.value.shape))
    return sums.rounded(FLOAT_DTYPES["bfloat16"])


def _biased(scaled: Array, inner: Array, outer: Array, chosen: Array, random_width: int) -> Array:
    """The elements that make a class of them round outward too often or too seldom.

    `inner` and `outer` are the values of each element's neighbours, and `chosen` the kernel's.
    A class has one sign and one quarter of the step. By Hoeffding's inequality a correct kernel
    exceeds the bound at no more than `FALSE_ALARM_RATE`.
    """
    with np.errstate(all="ignore"):
        chance = (scaled.astype(np.float64) - inner) / (outer - inner)
        counted = (chance > 0) & (chance < 1) & ((chosen == inner) | (chosen == outer))
    went_out = chosen[counted] == outer[counted]
    classes = (chance[counted] * _QUARTERS).astype(np.intp) * 2 + (scaled[counted] < 0)
    counts = np.bincount(classes)
    excess = np.bincount(classes, went_out - chance[counted])
    # Each class can stray on either side.
    odds = 2 * (2 * _QUARTERS) / FALSE_ALARM_RATE
    noise = np.sqrt(_DEPENDENT_ELEMENTS * counts * math.log(odds) / 2)
    # A finite number of random bits moves each chance by up to one part in 2**width.
    strays = np.abs(excess) > noise + counts / 2**random_width
    wrong = np.zeros(scaled.shape, bool)
    wrong[counted] = strays[classes] & (went_out == (excess > 0)[classes])
    return wrong
