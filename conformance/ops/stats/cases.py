"""Fixed inputs for statistics. A call gives few numbers, so there are many small ones."""

from collections.abc import Callable

import numpy as np

from bitparity.conformance.core.plan import Labelled, Plan, fixed_generator, limits, repeated
from bitparity.reference.base.arrays import Array, Shape, round_up


def _shapes(plan: Plan) -> tuple[Shape, Shape]:
    """One that fills some tiles, and one so short that a sum's order hides next to nothing."""
    return plan.plain_shape(), (plan.shape_multiple[0], round_up(64, plan.shape_multiple[1]))


def _placed(background: Array, position: int, value: float) -> Array:
    x = background.copy()
    x.flat[position] = value
    return x


def _boundaries(plan: Plan) -> Labelled:
    generator, (plain, short) = fixed_generator(), _shapes(plan)
    # More tiles than a grid has blocks, and still no sum past 2**24.
    for elements in (1, 1 << 16 if plan.profile.name == "quick" else 3 << 21):
        shape = plan.plain_shape(elements)
        yield "small integers, whose sums are exact", generator.integers(-2, 3, shape, np.int8)
    for shape in (plain, short):
        noise = generator.uniform(0.5, 1, shape)
        yield "all positive", noise
        yield "all negative", -noise
        yield "halves with different means", noise + 8 * (np.arange(shape[1]) < shape[1] // 2)
        yield "a constant", np.full(shape, 1000.1)
        for mean in (100, 3000, 50000):
            yield f"a small spread about {mean}", mean + noise
    zeros, noise = np.zeros(plain), generator.uniform(1, 2, plain)
    for position in (0, 1, 7, 31, 255, 2047, zeros.size // 2, zeros.size - 1):
        yield f"one value at element {position}", _placed(zeros, position, 3 - position % 2 * 6)
        yield f"the least magnitude at element {position}", _placed(noise, position, 2.0**-12)
    yield "squares past float16", noise * 1000
    yield "squares past float32", noise * 2.0**70
    yield "the largest values", np.sign(noise - 1.5) * limits(plan.dtype)[2]


def _tiny(plan: Plan) -> Labelled:
    smallest, smallest_normal, _ = limits(plan.dtype)
    for shape in _shapes(plan):
        noise = fixed_generator().uniform(-1, 1, shape)
        yield "all zeros", np.zeros(shape)
        yield "zeros of both signs", noise * 0
        yield "half zeros", np.maximum(noise, 0)
        yield "one subnormal", _placed(noise, noise.size - 2, -smallest)
        yield "subnormals", noise * smallest_normal
        yield "squares below float32", noise * max(2.0**-80, smallest_normal)
        yield "every binade", repeated(2.0 ** np.arange(-24, 16), shape) * np.sign(noise)


def _nonfinite(plan: Plan) -> Labelled:
    noise = fixed_generator().uniform(-1, 1, plan.plain_shape())
    for value in (np.nan, np.inf, -np.inf):
        for position in (0, 1001, noise.size - 1):
            yield f"{value} at element {position}", _placed(noise, position, value)
    yield "both infinities", _placed(_placed(noise, 5, np.inf), 3000, -np.inf)
    yield "nothing but NaN", noise * np.nan


CASES: dict[str, Callable[[Plan], Labelled]] = {
    "boundaries": _boundaries,
    "tiny": _tiny,
    "nonfinite": _nonfinite,
}
