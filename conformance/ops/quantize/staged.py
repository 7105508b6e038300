"""Judging a quantiser in stages: its tensor-wide scale, its block scales, then its codes.

Each stage is judged given the kernel's own earlier ones, so one wrong scale counts once.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.codes import differs, is_code, is_nan, outside, values_of
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.legacy import exact
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.quantize.own_bits import biased
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.arithmetic import Side
from bitparity.reference.recipes.block_statistics import amax_of_rows
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.formulas import APPROXIMATE_FUNCTIONS, names_in
from bitparity.reference.recipes.hadamard import transformed
from bitparity.reference.recipes.quantized import Quantized
from bitparity.reference.recipes.quantizer import intermediates, run_recipe
from bitparity.reference.recipes.record import Recipe

_ALMOST_ONE = 1 - 2.0**-53


def codes_of(q: Quantized) -> dict[str, Array]:
    """The outputs of a quantiser as codes, by name."""
    recipe = q.recipe
    outputs = {"codes": q.codes}
    if not recipe.static:
        outputs["scales"] = q.scales.view(recipe.scale_type.code_dtype)
    if q.zero_points is not None:
        outputs["zero_points"] = q.zero_points.view(get_format(recipe.zero_point_format).code_dtype)
    return outputs


class StagedJudge:
    """`own_width` is the number of random bits of a kernel that draws them itself."""

    def __init__(
        self,
        x: Array,
        recipe: Recipe,
        tensor_scale: Array | None,
        dither: Array | None,
        own_width: int | None = None,
    ) -> None:
        if recipe.hadamard_signs is not None:
            x, recipe = transformed(x, recipe), replace(recipe, hadamard_signs=None)
        self.own_width = own_width
        self.x, self.recipe, self.tensor_scale, self.dither = x, recipe, tensor_scale, dither
        self.blocking = Blocking.of(recipe, x.shape)
        with np.errstate(invalid="ignore"):
            self.blocks = self.blocking.split(x.astype(np.result_type(x, np.float32), copy=False))
        self.amax = amax_of_rows(self.blocks, "propagate").reshape(self.blocking.grid)
        # Blocks of an all-zero tensor whose own scale is open. They need only decode to zeros.
        self.in_zero_tensor = np.zeros(self.blocking.grid, bool)
        # Blocks of a tensor whose NaN or inf has gone into its own scale, and so into everything.
        self.in_lost_tensor = np.zeros(self.blocking.grid, bool)

    def compare(self, actual: Outputs) -> list[Comparison]:
        comparisons = []
        if self.recipe.tensor_scale and self.recipe.tensor_scale in actual:
            comparisons.append(self._tensor_scale_stage(actual[self.recipe.tensor_scale]))
        expected = self._run()
        ends = self._ends(expected, None)
        scales = actual.get("scales")
        scale_is_wrong = np.zeros(self.blocking.grid, bool)
        if scales is not None:
            comparisons.append(self._scale_stage(expected, ends, scales))
            scale_is_wrong = comparisons[-1].wrong
        own = expected
        if scales is not None and any((scales != each["scales"]).any() for each in (own, *ends)):
            own = self._run(scales)
            ends = self._ends(own, scales)
        if "zero_points" in actual:
            comparisons.append(self._zero_point_stage(own, actual["zero_points"]))
        if "codes" in actual:
            codes = actual["codes"]
            comparisons.append(self._code_stage(expected, own, ends, scales, scale_is_wrong, codes))
            if self.own_width:
                comparisons.append(self._bias_stage(own, ends, codes, self.own_width))
        return comparisons

    def _run(
        self, scales: Array | None = None, side: Side = 0, dither: float | None = None
    ) -> dict[str, Array]:
        dithers = self.dither if dither is None else np.full(self.x.shape, dither)
        q = run_recipe(
            self.x, self.recipe, self.tensor_scale, dither=dithers, scales=scales, side=side
        )
        return codes_of(q) | {"scales": q.scales.view(self.recipe.scale_type.code_dtype)}

    def _ends(self, middle: Outputs, scales: Array | None) -> tuple[Outputs, Outputs]:
        """The outputs at either end of what the approximate steps and own random bits allow."""
        if self.own_width:
            return self._run(scales, -1, 0.0), self._run(scales, 1, _ALMOST_ONE)
        steps = [self.recipe.factor, self.recipe.scaled]
        steps += [self.recipe.scale_rule] if scales is None else []
        if any(names_in(step) & APPROXIMATE_FUNCTIONS for step in steps):
            return self._run(scales, -1), self._run(scales, 1)
        return middle, middle

    def _scaled(self, scales: Array) -> Array:
        """The values that are rounded to the element format, under these scales."""
        wide = None if self.tensor_scale is None else self.blocking.per_block(self.tensor_scale)
        named = intermediates(self.blocking.split(self.x), self.recipe, wide, scales)
        return self.blocking.join(named["scaled"])

    @cached_property
    def _zero_has_either_sign(self) -> Array:
        """The blocks whose lowest or highest element is -0 or +0, by the order of the search."""
        if self.recipe.quantizer_names.isdisjoint({"lowest", "highest"}):
            return np.zeros(self.blocking.grid, bool)
        zeros, negative = self.blocks == 0, np.signbit(self.blocks)
        both = (zeros & negative).any(axis=1) & (zeros & ~negative).any(axis=1)
        return np.asarray(both.reshape(self.blocking.grid))

    def _same_zero(self, format: Format, expected: Array, actual: Array) -> Array:
        if not self._zero_has_either_sign.any():
            return self._zero_has_either_sign
        both = (values_of(format, expected) == 0) & (values_of(format, actual) == 0)
        return np.asarray(self._zero_has_either_sign & both & is_code(format, actual))

    def _under_lost_scale(self, own: Outputs) -> Array:
        """The blocks that decode to nothing finite, whatever their codes."""
        lost = is_nan(self.recipe.scale_type, own["scales"]) | self.in_lost_tensor
        if "infinite_scale" in self.recipe.open_cases:
            lost |= np.isinf(values_of(self.recipe.scale_type, own["scales"]))
        return np.asarray(lost)

    def _under_free_scale(self, own: Outputs) -> Array:
        """The blocks whose scale leaves their codes and their zero point free."""
        free = self._under_lost_scale(own)
        if "zero_scale" in self.recipe.open_cases:
            free = free | (values_of(self.recipe.scale_type, own["scales"]) == 0)
        return free

    def _zero_point_stage(self, own: Outputs, actual: Array) -> Comparison:
        format = get_format(self.recipe.zero_point_format)
        comparison = exact("zero_points", format, own["zero_points"], actual)
        free = self._under_free_scale(own) | self._same_zero(format, own["zero_points"], actual)
        if "undefined_cast" in self.recipe.open_cases and format.kind == "integer":
            # With inf in the block, the zero point is inf / inf cast to an integer.
            free |= ~np.isfinite(self.amax)
        wrong = np.where(free, ~is_code(format, actual), comparison.wrong)
        return replace(comparison, wrong=wrong, open=int(np.count_nonzero(free)))

    def _bias_stage(
        self, own: Outputs, ends: tuple[Outputs, Outputs], actual: Array, width: int
    ) -> Comparison:
        format = self.recipe.element_type
        if self.recipe.approximate:
            ends = self._run(own["scales"], 0, 0.0), self._run(own["scales"], 0, _ALMOST_ONE)
        inner, outer = (values_of(format, end["codes"]) for end in ends)
        wrong = biased(self._scaled(own["scales"]), inner, outer, values_of(format, actual), width)
        return Comparison("bias of codes", format, own["codes"], actual, wrong)

    def _tensor_scale_stage(self, actual: Array) -> Comparison:
        expected = bits_of(np.asarray(self.tensor_scale))
        comparison = exact(str(self.recipe.tensor_scale), get_format("fp32"), expected, actual)
        self.tensor_scale = actual.view(np.float32)
        # An encode scale of inf is a decode scale of 0, and either decodes zeros to zeros.
        with np.errstate(all="ignore"):
            inverts = self.recipe.tensor_scale == "encode_scale"
            usable = np.isfinite(1 / self.tensor_scale if inverts else self.tensor_scale)
        cases, largest = self.recipe.open_cases, self.amax.max(axis=(-2, -1), initial=0)
        is_zero = np.asarray((largest == 0) & ("zero_tensor" in cases))
        is_lost = np.asarray(~np.isfinite(largest) & ~usable & ("infinite_scale" in cases))
        self.in_zero_tensor |= is_zero[..., None, None]
        self.in_lost_tensor |= is_lost[..., None, None]
        wrong = np.where(is_zero, ~usable, comparison.wrong & ~is_lost)
        return replace(comparison, wrong=wrong, open=int((is_zero | is_lost).sum()))

    def _scale_stage(
        self, expected: Outputs, ends: tuple[Outputs, Outputs], actual: Array
    ) -> Comparison:
        format = self.recipe.scale_type
        interval = ends[0]["scales"], ends[1]["scales"]
        any_finite = self.in_zero_tensor.copy()
        if "zero_block" in self.recipe.open_cases:
            any_finite |= self.amax == 0
        # A block with NaN or inf is judged by what its elements decode to.
        anything = ~np.isfinite(self.amax) & ("nonfinite" in self.recipe.open_cases)
        anything |= self.in_lost_tensor
        wrong = outside(format, interval, actual) & ~anything
        if wrong.any():
            wrong &= ~self._same_zero(format, expected["scales"], actual)
        if any_finite.any():
            wrong = np.where(any_finite, ~np.isfinite(values_of(format, actual)), wrong)
        left_open = np.count_nonzero(any_finite | anything | (interval[0] != interval[1]))
        return Comparison(
            "scales", format, expected["scales"], actual, wrong, int(left_open), interval
        )

    def _code_stage(
        self,
        expected: Outputs,
        own: Outputs,
        ends: tuple[Outputs, Outputs],
        scales: Array | None,
        scale_is_wrong: Array,
        actual: Array,
    ) -> Comparison:
        format, spread = self.recipe.element_type, self.blocking.spread
        interval = ends[0]["codes"], ends[1]["codes"]
        wrong = outside(format, interval, actual)
        if scale_is_wrong.any():
            # A scale that was only stored wrongly leaves the codes as the right scale made them.
            wrong &= ~spread(scale_is_wrong) | differs(format, expected["codes"], actual)
        left_open = interval[0] != interval[1]

        nan_scale = self._under_lost_scale(own)
        if nan_scale.any() or not np.isfinite(self.amax).all():
            free, required_but_missing = self._nonfinite_rules(
                nan_scale, scales is not None, actual
            )
            wrong = np.where(free, required_but_missing | ~is_code(format, actual), wrong)
            left_open |= free
        if {"zero_scale", "undefined_cast"} & set(self.recipe.open_cases):
            undefined = self._undefined(own)
            # NaN times a scale of zero is still NaN.
            lost = is_nan(format, actual) & ~is_nan(format, own["codes"]) & ~spread(nan_scale)
            lost &= "undefined_cast" not in self.recipe.open_cases
            wrong = np.where(undefined, lost | ~is_code(format, actual), wrong)
            left_open |= undefined
        if self.in_zero_tensor.any():
            zero_scale = values_of(self.recipe.scale_type, own["scales"]) == 0
            decodes_to_zero = (values_of(format, actual) == 0) | spread(zero_scale)
            wrong = np.where(spread(self.in_zero_tensor), ~decodes_to_zero, wrong)
            left_open |= spread(self.in_zero_tensor)
        return Comparison(
            "codes", format, own["codes"], actual, wrong, int(np.count_nonzero(left_open)), interval
        )

    def _undefined(self, own: Outputs) -> Array:
        """Where the library's own code is undefined, or depends on which of its kernels ran."""
        free = self.blocking.spread(self._under_free_scale(own))
        if "undefined_cast" in self.recipe.open_cases:
            free |= ~np.isfinite(self._scaled(own["scales"]))
        return free

    def _nonfinite_rules(
        self, nan_scale: Array, has_scales: bool, actual: Array
    ) -> tuple[Array, Array]:
        """Where any code will do, and where among those a NaN or an inf was lost all the same."""
        format, spread = self.recipe.element_type, self.blocking.spread
        x = self.blocking.join(self.blocks)
        under_nan_scale = spread(nan_scale)
        if "nonfinite" not in self.recipe.open_cases:
            free = under_nan_scale | (np.isnan(x) & (format.nan_code is None))
            return free, np.zeros(x.shape, bool)
        values = values_of(format, actual)
        saturated = (np.abs(values) >= format.max_value) & (np.signbit(values) == np.signbit(x))
        lost = (np.isnan(x) & ~np.isnan(values)) | (np.isinf(x) & np.isfinite(values) & ~saturated)
        free = under_nan_scale | spread(~np.isfinite(self.amax))
        # Without the kernel's scales, a NaN may have gone into one of them.
        return free, lost & ~under_nan_scale & has_scales
