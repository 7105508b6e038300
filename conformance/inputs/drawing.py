"""Random matrices that know about blocks.

A shape, a seed and a few special values are drawn, and the bulk is left to NumPy: drawing every
element is slow, and gives arrays with only a handful of distinct values.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import hypothesis
import numpy as np
from hypothesis import strategies as st

from bitparity.conformance.core.keeping import kept
from bitparity.conformance.core.plan import Plan, narrow
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape

_Filler = Callable[[np.random.Generator, Shape, int, tuple[float, float]], Array]


def _magnitudes(generator: np.random.Generator, shape: Shape, span: tuple[float, float]) -> Array:
    return np.asarray(np.exp(generator.uniform(np.log(span[0]), np.log(span[1] / 4), shape)))


def _spread_by_block(
    generator: np.random.Generator, shape: Shape, block: int, span: tuple[float, float]
) -> Array:
    per_block = _magnitudes(generator, (*shape[:-1], shape[-1] // block), span)
    return np.asarray(generator.standard_normal(shape) * np.repeat(per_block, block, axis=-1))


FILLERS: dict[str, _Filler] = {
    "zeros": lambda generator, shape, block, span: np.zeros(shape),
    "normal": lambda generator, shape, block, span: generator.standard_normal(shape),
    "spread by block": _spread_by_block,
    "spread by element": lambda generator, shape, block, span: (
        generator.choice([-1, 1], shape) * _magnitudes(generator, shape, span)
    ),
    "heavy tails": lambda generator, shape, block, span: (
        generator.standard_t(2, shape) * _magnitudes(generator, (), span)
    ),
    "few bits": lambda generator, shape, block, span: (
        generator.integers(-63, 64, shape)
        * 2.0 ** np.round(np.log2(_magnitudes(generator, (), span)) - 4)
    ),
}


def matrices(
    dtype: DType,
    span: tuple[float, float],
    multiples: tuple[int, int],
    experts: bool,
    max_rows: int = 160,
    max_cols: int = 320,
) -> st.SearchStrategy[Array]:
    def size(unit: int, most: int) -> st.SearchStrategy[int]:
        return st.integers(0, max(most // unit - 1, 0)).map(lambda more: unit * (1 + more))

    exponents = sorted(range(int(np.log2(span[0])), int(np.log2(span[1]))), key=abs)
    special = st.tuples(
        st.integers(0, 2**20), st.booleans(), st.integers(0, 31), st.sampled_from(exponents)
    )
    sizes = [size(multiples[0], max_rows), size(multiples[1], max(max_cols, 3 * multiples[1]))]
    sizes += [size(1, 4)] * experts
    fillers, seeds = st.sampled_from(list(FILLERS)), st.integers(0, 2**32 - 1)
    flags, specials = st.booleans(), st.lists(special, max_size=6)

    # Making a strategy costs more than drawing from it, so none is made in here.
    @st.composite
    def matrix(draw: st.DrawFn) -> Array:
        rows, columns, *leading = map(draw, sizes)
        fill = FILLERS[draw(fillers)]
        x = fill(np.random.default_rng(draw(seeds)), (*leading, rows, columns), multiples[1], span)
        if draw(flags):
            # bfloat16-valued data lands on ties; float32 noise almost never does.
            x = narrow(x, FLOAT_DTYPES["bfloat16"]).astype(np.float64)
        for place, negative, mantissa, exponent in draw(specials):
            x.flat[place % x.size] = (-1) ** negative * (1 + mantissa / 32) * 2.0**exponent
        return narrow(x, dtype)

    return matrix()


@lru_cache(maxsize=64)
def _drawer(plan: Plan, span: tuple[float, float]) -> Callable[[bytes], list[Array]]:
    """From bytes to the example that they make, if they make one."""
    drawn: list[Array] = []

    @hypothesis.settings(database=None, deadline=None)
    @hypothesis.given(matrices(plan.dtype, span, plan.shape_multiple, plan.experts))
    def collect(x: Array) -> None:
        drawn.append(x)

    def draw(choices: bytes) -> list[Array]:
        collect.hypothesis.fuzz_one_input(choices)  # type: ignore[attr-defined]
        return [drawn.pop()] if drawn else []

    return draw


@kept
def _examples(plan: Plan, span: tuple[float, float], seed: int) -> list[Array]:
    """Draws from seeded bytes. Hypothesis's own generator also uses constants that it finds in
    whichever modules are imported, so its seed alone would not reproduce a run."""
    drawn: list[Array] = []
    generator = np.random.default_rng([seed, zlib.crc32(f"{plan.dtype} {span}".encode())])
    while len(drawn) < plan.profile.examples:
        drawn += _drawer(plan, span)(generator.bytes(1024))
        # All zeros is what the strategy shrinks to, and belongs to `tiny`.
        if drawn and np.count_nonzero(drawn[-1]) < drawn[-1].size // 2:
            drawn.pop()
    return drawn


def random_matrices(plan: Plan, span: tuple[float, float], seed: int) -> list[Array]:
    # Drawing costs more than judging, and neighbouring contracts share their formats and blocks.
    plan = replace(plan, units=(), limits=())
    return _examples(plan, span, seed)
