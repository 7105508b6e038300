"""Judging a quantiser in stages: its tensor-wide scale, its block scales, then its codes.

Each stage is judged given the kernel's own earlier ones, so one wrong scale counts once.
"""

from dataclasses import replace

import numpy as np

from bitparity.conformance.acceptance import (
    Comparison,
    differs,
    exact,
    is_code,
    is_nan,
    outside,
    values_of,
)
from bitparity.conformance.contracts.base import Outputs
from bitparity.reference.arithmetic import Side
from bitparity.reference.arrays import Array, bits_of
from bitparity.reference.block_statistics import amax_of_rows
from bitparity.reference.blocking import Blocking
from bitparity.reference.formats import get_format
from bitparity.reference.quantized import Quantized
from bitparity.reference.quantizer import run_recipe
from bitparity.reference.recipe_record import Recipe


def codes_of(q: Quantized) -> dict[str, Array]:
    """The outputs of a quantiser as codes, by name."""
    recipe = q.recipe
    outputs = {"codes": q.codes, "scales": q.scales.view(recipe.scale_type.code_dtype)}
    if q.zero_points is not None:
        outputs["zero_points"] = q.zero_points.view(get_format(recipe.zero_point_format).code_dtype)
    return outputs


class StagedJudge:
    def __init__(
        self, x: Array, recipe: Recipe, tensor_scale: Array | None, dither: Array | None
    ) -> None:
        self.x, self.recipe, self.tensor_scale, self.dither = x, recipe, tensor_scale, dither
        self.blocking = Blocking.of(recipe, x.shape)
        with np.errstate(invalid="ignore"):
            self.blocks = self.blocking.split(x.astype(np.result_type(x, np.float32), copy=False))
        self.amax = amax_of_rows(self.blocks, "propagate").reshape(self.blocking.grid)
        # Blocks of an all-zero tensor whose own scale is open. They need only decode to zeros.
        self.in_zero_tensor = np.zeros(self.blocking.grid, bool)

    def compare(self, actual: Outputs) -> list[Comparison]:
        comparisons = []
        if self.recipe.tensor_scale and self.recipe.tensor_scale in actual:
            comparisons.append(self._tensor_scale_stage(actual[self.recipe.tensor_scale]))
        expected = self._run()
        ends = (
            (self._run(side=-1), self._run(side=1))
            if self.recipe.approximate
            else (expected, expected)
        )
        scales = actual.get("scales")
        scale_is_wrong = np.zeros(self.blocking.grid, bool)
        if scales is not None:
            comparisons.append(self._scale_stage(expected, ends, scales))
            scale_is_wrong = comparisons[-1].wrong
        if "zero_points" in actual:
            stored_as = get_format(self.recipe.zero_point_format)
            comparisons.append(
                exact("zero_points", stored_as, expected["zero_points"], actual["zero_points"])
            )
        if "codes" in actual:
            comparisons.append(
                self._code_stage(expected, ends, scales, scale_is_wrong, actual["codes"])
            )
        return comparisons

    def _run(self, scales: Array | None = None, side: Side = 0) -> dict[str, Array]:
        q = run_recipe(
            self.x, self.recipe, self.tensor_scale, dither=self.dither, scales=scales, side=side
        )
        return codes_of(q)

    def _tensor_scale_stage(self, actual: Array) -> Comparison:
        expected = bits_of(np.asarray(self.tensor_scale))
        comparison = exact(str(self.recipe.tensor_scale), get_format("fp32"), expected, actual)
        self.tensor_scale = actual.view(np.float32)
        if "zero_tensor" not in self.recipe.open_cases:
            return comparison
        is_zero = np.asarray((self.amax == 0).all(axis=(-2, -1)))
        self.in_zero_tensor |= is_zero[..., None, None]
        # An encode scale of inf is a decode scale of 0, and either decodes zeros to zeros.
        with np.errstate(all="ignore"):
            inverts = self.recipe.tensor_scale == "encode_scale"
            usable = np.isfinite(1 / self.tensor_scale if inverts else self.tensor_scale)
        wrong = np.where(is_zero, ~usable, comparison.wrong)
        return replace(comparison, wrong=wrong, open=int(is_zero.sum()))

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
        wrong = outside(format, interval, actual) & ~anything
        wrong = np.where(any_finite, ~np.isfinite(values_of(format, actual)), wrong)
        left_open = np.count_nonzero(any_finite | anything | (interval[0] != interval[1]))
        return Comparison(
            "scales", format, expected["scales"], actual, wrong, int(left_open), interval
        )

    def _code_stage(
        self,
        expected: Outputs,
        ends: tuple[Outputs, Outputs],
        scales: Array | None,
        scale_is_wrong: Array,
        actual: Array,
    ) -> Comparison:
        format, spread = self.recipe.element_type, self.blocking.spread
        scales_differ = scales is not None and bool((scales != expected["scales"]).any())
        if scales is not None and (scales_differ or (ends[0]["scales"] != ends[1]["scales"]).any()):
            own = self._run(scales)
            ends = (
                (self._run(scales, -1), self._run(scales, 1))
                if self.recipe.approximate
                else (own, own)
            )
        else:
            own = dict(expected)
        interval = ends[0]["codes"], ends[1]["codes"]
        wrong = outside(format, interval, actual)
        if scale_is_wrong.any():
            # A scale that was only stored wrongly leaves the codes as the right scale made them.
            wrong &= ~spread(scale_is_wrong) | differs(format, expected["codes"], actual)
        left_open = interval[0] != interval[1]

        nan_scale = is_nan(self.recipe.scale_type, own["scales"])
        if nan_scale.any() or not np.isfinite(self.amax).all():
            free, required_but_missing = self._nonfinite_rules(
                nan_scale, scales is not None, actual
            )
            wrong = np.where(free, required_but_missing | ~is_code(format, actual), wrong)
            left_open |= free
        if self.in_zero_tensor.any():
            zero_scale = values_of(self.recipe.scale_type, own["scales"]) == 0
            decodes_to_zero = (values_of(format, actual) == 0) | spread(zero_scale)
            wrong = np.where(spread(self.in_zero_tensor), ~decodes_to_zero, wrong)
            left_open |= spread(self.in_zero_tensor)
        return Comparison(
            "codes", format, own["codes"], actual, wrong, int(np.count_nonzero(left_open)), interval
        )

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
        return under_nan_scale | spread(
            ~np.isfinite(self.amax)
        ), lost & ~under_nan_scale & has_scales
