"""Statistics of a tensor, and of what quantising loses. Several feeds equal their concatenation."""

import math
from dataclasses import dataclass, fields
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_floats, chunks
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import as_codes, encode
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.quantized import Quantized, dequantize
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import recipe as get_recipe

VALUE_STATISTICS = {
    "min": "the least value",
    "max": "the greatest value",
    "mean": "sum(x) / n",
    "std": "sqrt(sum((x - mean)**2) / (n - 1))",
    "l1_norm": "sum(|x|)",
    "l2_norm": "sqrt(sum(x**2))",
    "cur_amax": "the greatest magnitude",
    "dynamic_range": "log2(cur_amax) - log2(the least magnitude above zero)",
}
LOSS_STATISTICS = {
    "underflows%": "the share of codes that are +0, whatever x was",
    "nonzero_underflows%": "the share of elements that were not zero and became +0 or -0",
    "overflows%": "the share of elements beyond the largest value that their scale can hold",
    "mse": "the mean of (dequantised - x)**2",
}


@dataclass(frozen=True)
class Moments:
    """All that is kept of some feeds. The counts and sums of losses cover `quantized` elements."""

    count: float = 0
    lowest: float = math.inf
    highest: float = -math.inf
    smallest: float = math.inf  # of the magnitudes above zero
    total: float = 0
    magnitudes: float = 0
    squares: float = 0
    deviations: float = 0  # the squares about the mean
    quantized: float = 0
    zero_codes: float = 0
    flushed: float = 0
    overflowed: float = 0
    squared_error: float = 0

    def __add__(self, other: "Moments") -> "Moments":
        merged = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        if self.count and other.count:
            gap = self.total / self.count - other.total / other.count
            merged["deviations"] += gap * gap * self.count * other.count / merged["count"]
        merged["lowest"] = float(np.minimum(self.lowest, other.lowest))
        merged["highest"] = float(np.maximum(self.highest, other.highest))
        merged["smallest"] = min(self.smallest, other.smallest)
        return Moments(**merged)

    def of_values(self) -> dict[str, float]:
        amax = float(np.max([-self.lowest, self.highest, 0])) + 0.0
        binades = math.log2(amax) - math.log2(self.smallest) if amax else 0.0
        return {
            "min": self.lowest,
            "max": self.highest,
            "mean": _over(self.total, self.count),
            "std": math.sqrt(_over(self.deviations, self.count - 1)),
            "l1_norm": float(self.magnitudes),
            "l2_norm": math.sqrt(self.squares),
            "cur_amax": amax,
            "dynamic_range": binades,
        }

    def of_losses(self) -> dict[str, float]:
        sums = 100 * self.zero_codes, 100 * self.flushed, 100 * self.overflowed, self.squared_error
        return {
            name: _over(total, self.quantized)
            for name, total in zip(LOSS_STATISTICS, sums, strict=True)
        }


class TensorStats:
    """Keeps running statistics of tensors in float64, in constant memory.

    docs/statistics.md defines them.
    """

    def __init__(self) -> None:
        self.moments = Moments()

    def update(self, x: ArrayLike, quantized: Quantized | None = None) -> None:
        """Feed values of any shape. With what they were `quantized` to, the losses count too."""
        values = as_floats("x", x)
        losses = Moments() if quantized is None else loss_moments(values, quantized)
        self.moments += value_moments(values) + losses

    def merge(self, other: "TensorStats") -> None:
        """Add everything that `other` has been fed."""
        self.moments += other.moments

    def result(self) -> dict[str, float]:
        """Return each statistic by name, for everything that was fed so far."""
        losses = self.moments.of_losses() if self.moments.quantized else {}
        return self.moments.of_values() | losses


def value_moments(x: Array) -> Moments:
    flat, moments = x.reshape(-1), Moments()
    with np.errstate(all="ignore"):
        for part in chunks(flat.size):
            wide = flat[part].astype(np.float64)
            magnitudes, total = np.abs(wide), float(wide.sum())
            moments += Moments(
                count=wide.size,
                lowest=float(wide.min()),
                highest=float(wide.max()),
                smallest=float(magnitudes.min(initial=np.inf, where=magnitudes > 0)),
                total=total,
                magnitudes=float(magnitudes.sum()),
                squares=float(np.square(wide).sum()),
                deviations=float(np.square(wide - total / wide.size).sum()),
            )
    return moments


def loss_moments(x: Array, q: Quantized) -> Moments:
    restored, recipe = dequantize(q), get_recipe(q.recipe)
    if restored.shape != x.shape:
        raise InputError(f"x has shape {x.shape}, but its codes have shape {restored.shape}.")
    if recipe.hadamard_signs is not None:
        raise InputError(
            f"{recipe.name} stores a transform of x, not x; choose a recipe without one."
        )
    element = recipe.element_type
    codes = as_codes("codes", q.codes, element)
    # Integers and tables have no -0, though a negative scale can make one.
    is_zero_code = codes == 0 if element.kind == "float" else restored == 0
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        lowest, highest = end_codes(element)
        beyond = ((codes == lowest) | (codes == highest)) & (restored != 0)
        beyond &= np.abs(wide) > np.abs(restored.astype(np.float64)) * overflow_margin(recipe)
        return Moments(
            quantized=x.size,
            zero_codes=int(np.count_nonzero(is_zero_code)),
            flushed=int(np.count_nonzero((restored == 0) & (wide != 0))),
            overflowed=int(np.count_nonzero(beyond)),
            squared_error=float(np.square(restored - wide).sum()),
        )


def end_codes(element: Format) -> Array:
    return encode(np.array([-np.inf, np.inf], np.float32), element, overflow="saturate")


def overflow_margin(recipe: Recipe) -> float:
    """A scale made to fit the amax may miss it by float32's rounding, which is no overflow."""
    return 1.0 if recipe.static else 1 + 2.0**-21


def _over(total: float, count: float) -> float:
    return total / count if count > 0 else math.nan


@cache
def given_scale_recipe(format: str) -> Recipe:
    """`scaled_cast` as a recipe, so that its losses can be counted."""
    return Recipe(
        name=f"{format} under a given scale",
        element=format,
        scale_format="fp32",
        block="tensor",
        static=True,
        tensor_scale="encode_scale",
        tensor_scale_rule="1 if tensor_amax == 0 else element_max / tensor_amax",
        scale_rule="1 / encode_scale",
        factor="encode_scale",
        decoder="element * (1 / encode_scale)",
    )
