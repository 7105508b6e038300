"""Fixed inputs for a quantiser, aimed at its recipe's own ties and scale steps."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.plan import (
    Labelled,
    Plan,
    both_signs,
    fixed_generator,
    limits,
    narrow,
    repeated,
    thinned,
    with_neighbours,
)
from bitparity.conformance.inputs import elementwise
from bitparity.reference.base.arrays import Array, DType, bits_of, ceil_div, round_up
from bitparity.reference.recipes.arithmetic import evaluate
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantizer import computed_tensor_scale, intermediates
from bitparity.reference.recipes.record import Recipe

# Exact in bfloat16, and not a simple fraction of any format's range.
_AWKWARD_AMAX = 3.703125
_TIE_ELEMENTS = 1 << 15
_PLACE_ELEMENTS = 1 << 16
# Under a static scale no element depends on another, so any small block will do to aim with.
_STATIC_BLOCK = 64


class Matrix(NamedTuple):
    label: str
    x: Array
    # Only used if the recipe has one.
    tensor_scale: Array | None


def block_size(recipe: Recipe, plan: Plan) -> int:
    return Blocking.of(recipe, plan.plain_shape()).size


def in_blocks(values: Array, size: int) -> Array:
    """A block to a row. The last is filled up from the start."""
    return repeated(values, (ceil_div(values.size, size), size))


def arrange(blocks: Array, recipe: Recipe, plan: Plan) -> Array:
    """The blocks in a plain shape, repeated to fill it."""
    shape = plan.plain_shape(blocks.size)
    if recipe.block == "axis" and recipe.axis == -2:
        *experts, rows, columns = plan.plain_shape()
        shape = (*experts, rows, round_up(ceil_div(len(blocks), math.prod(experts)), columns))
    blocking = Blocking.of(recipe, shape)
    return blocking.join(repeated(blocks, (math.prod(blocking.grid), blocking.size)))


def around_amax_max(bound: float, plan: Plan) -> Array:
    """Rows that lie below the bound, reach it, and go far beyond it."""
    shape = plan.plain_shape()
    sizes = repeated(2.0 ** np.array([-5, -2, -1.5, -1, 0, 3, 9]), (shape[-2], 1))
    return narrow(fixed_generator().standard_normal(shape) * sizes * bound, plan.dtype)


def amax_span(recipe: Recipe, dtype: DType) -> tuple[float, float]:
    """The range of block maxima that is neither tiny nor out of range, at a tensor scale of 1."""
    largest = recipe.element_type.max_value
    lowest_scale = max(2.0**recipe.scale_type.emin, 2.0**-60)
    highest_scale = min(recipe.scale_type.max_value, 2.0**60)
    if recipe.scale_rule == recipe.tensor_scale:
        lowest_scale, highest_scale = 2.0**-6, 2.0
    _, smallest_normal, dtype_top = limits(dtype)
    highest = min(largest * highest_scale, dtype_top, (recipe.amax_limit or np.inf) * 0.99)
    return max(largest * lowest_scale, smallest_normal * 16), highest


@dataclass(frozen=True)
class _Aim:
    """A recipe under one tensor-wide scale. `stretch` is that scale's effect on magnitudes."""

    recipe: Recipe
    plan: Plan
    tensor_scale: float | None = None
    stretch: float = 1.0

    @property
    def size(self) -> int:
        return block_size(self.recipe, self.plan)

    @property
    def span(self) -> tuple[float, float]:
        lowest, highest = amax_span(self.recipe, self.plan.dtype)
        return lowest * self.stretch, highest * self.stretch

    def narrow(self, values: Array) -> Array:
        return narrow(values, self.plan.dtype)

    def places(self, most: int) -> Array:
        """Positions in a block, the first and the last among them; fewer if blocks are large."""
        count = min(self.size, most, max(2, _PLACE_ELEMENTS // self.size))
        return np.unique(np.linspace(0, self.size - 1, count).astype(int))

    def noise(self, count: int) -> Array:
        return fixed_generator().uniform(-1, 1, (count, self.size))

    def under(self, maxima: Array) -> Array:
        """A block of smaller values under each amax, whose place and sign vary."""
        maxima = thinned(maxima, max(8, self.plan.profile.case_elements // self.size))
        wide = maxima.astype(np.float64)
        blocks = self.noise(len(wide)) * wide[:, None]
        rows = np.arange(len(wide))
        blocks[rows, rows % self.size] = np.where(rows % 3 == 1, -wide, wide)
        return self.narrow(blocks)

    def ordinary(self, count: int) -> Array:
        return self.under(self.narrow(np.geomspace(0.3, 3, count) * self.stretch**0.5))


@lru_cache(maxsize=256)
def _scale_steps(recipe: Recipe, dtype: DType, tensor_scale: float | None) -> Array:
    """Each amax at which an 8-bit scale steps up, found by bisection, and each power of two."""
    smallest, _, largest = limits(dtype)
    powers = 2.0 ** np.arange(max(math.log2(smallest), -149), min(math.log2(largest), 128))
    steps = [narrow(powers, dtype), narrow([min(largest, limits(np.dtype(np.float32))[2])], dtype)]
    if recipe.scale_type.bits <= 8:
        scale = None if tensor_scale is None else np.asarray(tensor_scale, np.float32)
        wanted = np.arange(1, recipe.scale_type.max_code + 1)
        below = np.zeros(wanted.shape, f"u{dtype.itemsize}")
        above = np.full_like(below, bits_of(steps[1])[0])
        for _ in range(8 * dtype.itemsize - 1):
            middle = below + (above - below) // 2
            named = intermediates(middle.view(dtype)[:, None], recipe, scale)
            reached = named["scale_code"][:, 0] >= wanted
            below, above = np.where(reached, below, middle), np.where(reached, middle, above)
        steps.append(above.view(dtype))
    return np.unique(bits_of(np.concatenate(steps))).view(dtype)


@lru_cache(maxsize=32)
def _ties(aim: _Aim, lowest: float, highest: float) -> Array:
    """Blocks whose elements land on and beside the format's turning points once scaled."""
    element = aim.recipe.element_type
    targets = np.array(element.thresholds or both_signs(elementwise.turning_points(element)[1:]))
    ulps = 1 if aim.plan.dtype.itemsize == 2 else 2
    count = min(max(_TIE_ELEMENTS // (targets.size * (2 * ulps + 1)), 9), 120)
    count = min(count, max(3, 2 * _PLACE_ELEMENTS // aim.size))
    maxima = np.geomspace(lowest, highest, count)
    # A third sit exactly at the element's maximum and a third just under a power of two.
    maxima[0::3] = element.max_value * 2.0 ** np.floor(np.log2(maxima[0::3] / element.max_value))
    maxima[1::3] = 1.984375 * 2.0 ** np.floor(np.log2(maxima[1::3] / 1.984375))
    maxima = aim.narrow(maxima)
    maxima = maxima[maxima > 0]

    scale = None if aim.tensor_scale is None else np.asarray(aim.tensor_scale, np.float32)
    named = intermediates(np.stack([maxima, -maxima], axis=1), aim.recipe, scale)
    # Without its roundings the formula is a straight line, which half of amax keeps unclamped.
    line = re.sub(r"\b(round|narrow)\(", "(", aim.recipe.scaled)
    half = named["x"][:, :1] / 2
    at_zero, at_half = (evaluate(line, named | {"x": x})[:, :1] for x in (0 * half, half))
    with np.errstate(all="ignore"):
        slope = (at_half.astype(np.float64) - at_zero) / half
        aimed = np.nan_to_num((targets - at_zero) / slope)
    magnitudes = with_neighbours(aim.narrow(np.abs(aimed)), ulps).reshape(len(aimed), -1)
    signed = np.where(np.repeat(aimed < 0, 2 * ulps + 1, axis=1), -magnitudes, magnitudes)
    has_two_ends = "lowest" in aim.recipe.quantizer_names
    blocks: list[Array] = []
    for amax, row, fits in zip(maxima, signed, magnitudes <= maxima[:, None], strict=True):
        values = np.concatenate([row[fits], [amax]])
        ends = [amax, -amax] if has_two_ends else [amax]
        filled = in_blocks(values, max(aim.size - len(ends), 1))
        led = np.concatenate([np.tile(ends, (len(filled), 1)), filled], axis=1)[:, -aim.size :]
        blocks.append(np.roll(led, len(blocks), axis=1))
    return np.concatenate(blocks)


def _boundaries(aim: _Aim) -> Labelled:
    lowest, highest = aim.span
    yield "ties after scaling, with neighbours", _ties(aim, 2 * lowest, highest)
    steps = _scale_steps(aim.recipe, aim.plan.dtype, aim.tensor_scale)
    yield "amax around each scale step", aim.under(with_neighbours(steps[steps >= lowest], 2))
    places = aim.places(256)
    peaked = aim.noise(len(places)) / 16
    peaked[np.arange(len(places)), places] = 1.75
    mixed = np.concatenate([peaked, -peaked, np.abs(peaked) + 0.25, -np.abs(peaked) - 0.25])
    yield "amax at each position; one-signed blocks", aim.narrow(mixed * aim.stretch**0.5)


def _tiny(aim: _Aim) -> Labelled:
    lowest, highest = aim.span
    zeros = aim.ordinary(16)
    zeros[1::4], zeros[2::4, ::2], zeros[3::8], zeros[7::8, 1:] = 0.0, -0.0, -0.0, 0.0
    yield "zero blocks and -0", zeros
    steps = _scale_steps(aim.recipe, aim.plan.dtype, aim.tensor_scale)
    low = steps[steps < 2 * lowest]
    yield "the lowest scales", aim.under(with_neighbours(low, 1))
    constant = np.repeat(thinned(low, max(8, _TIE_ELEMENTS // aim.size))[:, None], aim.size, axis=1)
    lone = np.zeros_like(constant)
    lone[:, 0] = constant[:, 0]
    yield "tiny constant blocks, and lone tiny values", np.concatenate([constant, -lone])
    smallest = max(limits(aim.plan.dtype)[0], 2.0**-149)
    least = max(lowest * 2.0**-70, smallest * 64)
    yield "ties under the lowest scales", _ties(aim, least, 2 * lowest)
    dwarfed = aim.narrow(aim.noise(8) * np.geomspace(4 * smallest, lowest, 8)[:, None])
    dwarfed[:, 0] = aim.narrow(np.asarray(highest))
    yield "tiny values beside a large one", dwarfed


def _nonfinite(aim: _Aim) -> Labelled:
    places = aim.places(32)
    for label, special in (("NaN", np.nan), ("infinities", np.inf)):
        blocks = aim.ordinary(2 * len(places) + 5)
        blocks[np.arange(2 * len(places)), np.tile(places, 2)] = np.repeat(
            [special, -special], len(places)
        )
        blocks[-2], blocks[-3], blocks[-3, -1] = special, 0, special
        blocks[-4, 0], blocks[-4, -1] = -np.inf if special == np.inf else special, special
        yield label, blocks
    both = aim.ordinary(2)
    both[0, 0], both[0, -1] = np.nan, np.inf
    yield "NaN beside inf", both


def _exhaustive(aim: _Aim) -> Labelled:
    dtype, profile = aim.plan.dtype, aim.plan.profile
    if dtype.itemsize == 2:
        values = elementwise.every_pattern(dtype, nonfinite=False)
        # Neighbours in a block are 7 patterns apart, so that their scaled values spread.
        order = np.argsort(np.arange(values.size) % 7, kind="stable")
        yield f"every finite {dtype}", in_blocks(values[order], aim.size)
        if profile.name != "quick":
            yield f"every finite {dtype} as amax", aim.under(values[: values.size // 2])
    elif dtype == np.float32 and profile.name == "exhaustive" and aim.stretch == 1:
        for label, values in elementwise.every_float32(nonfinite=False):
            yield label, in_blocks(values, aim.size)


_BLOCKS: dict[str, Callable[[_Aim], Labelled]] = {
    "boundaries": _boundaries,
    "tiny": _tiny,
    "nonfinite": _nonfinite,
    "exhaustive": _exhaustive,
}


def _aims(recipe: Recipe, plan: Plan) -> Iterator[tuple[_Aim, Array | None]]:
    """Each aim, with the tensor amax from which its tensor-wide scale would be computed."""
    if recipe.tensor_scale is None:
        yield _Aim(recipe, plan), None
        return
    full_range = recipe.full_range
    if recipe.static:
        recipe = replace(recipe, static=False, block=_STATIC_BLOCK)
    for amax in (full_range, _AWKWARD_AMAX):
        top = narrow([[amax]], plan.dtype)
        scale = float(computed_tensor_scale(top, recipe)[1])
        yield _Aim(recipe, plan, scale, amax / full_range), top


def matrices(check: str, recipe: Recipe, plan: Plan, computed: bool) -> Iterator[Matrix]:
    recipe = replace(recipe, hadamard_signs=None)
    for aim, top in _aims(recipe, plan):
        for label, blocks in _BLOCKS[check](aim):
            if computed and top is not None and check in ("boundaries", "tiny"):
                # Pin the tensor's amax, so that the kernel computes the scale that was aimed at.
                clipped = np.clip(blocks, -top, top).astype(plan.dtype)
                blocks = np.concatenate([aim.under(top[0]), clipped])
            parts = blocks[:, None] if aim.recipe.block == "tensor" else [blocks]
            for part in parts:
                x = arrange(part, aim.recipe, plan)
                scale = aim.tensor_scale
                yield Matrix(label, x, None if scale is None else plan.per_expert(scale, x.shape))
    if check == "tiny":
        for label, x in _whole_tensors(plan):
            yield Matrix(label, x, plan.per_expert(1.0, x.shape))


def _whole_tensors(plan: Plan) -> Labelled:
    noise = fixed_generator().standard_normal(plan.plain_shape())
    holed = noise.copy()
    holed[..., 1::64, :], holed[..., :, 5::64] = 0, 0
    yield "zero rows and columns", narrow(holed, plan.dtype)
    yield "an all-zero tensor", np.zeros(noise.shape, plan.dtype)
    smallest_normal = max(limits(plan.dtype)[1], 2.0**-126)
    yield "a tensor of tiny values and zeros", narrow(holed * smallest_normal * 20, plan.dtype)
