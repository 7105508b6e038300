"""Hypothesis strategies that know about blocks, and shrink to one.

They draw a shape, a seed and a few special values, and leave the bulk to NumPy: drawing every
element is slow, and gives arrays with only a handful of distinct values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.core.plan import narrow
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape
from bitparity.reference.base.errors import one_of, whole_number

__all__ = ["arguments", "blocks"]

_Filler = Callable[[np.random.Generator, Shape, int, tuple[float, float]], Array]


def _magnitudes(generator: np.random.Generator, shape: Shape, span: tuple[float, float]) -> Array:
    return np.asarray(np.exp(generator.uniform(np.log(span[0]), np.log(span[1] / 4), shape)))


def _spread_by_block(
    generator: np.random.Generator, shape: Shape, block: int, span: tuple[float, float]
) -> Array:
    per_block = _magnitudes(generator, (*shape[:-1], shape[-1] // block), span)
    return np.asarray(generator.standard_normal(shape) * np.repeat(per_block, block, axis=-1))


_FILLERS: dict[str, _Filler] = {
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
    fillers, seeds = st.sampled_from(list(_FILLERS)), st.integers(0, 2**32 - 1)
    flags, specials = st.booleans(), st.lists(special, max_size=6)

    # Making a strategy costs more than drawing from it, so none is made in here.
    @st.composite
    def matrix(draw: st.DrawFn) -> Array:
        rows, columns, *leading = map(draw, sizes)
        fill = _FILLERS[draw(fillers)]
        x = fill(np.random.default_rng(draw(seeds)), (*leading, rows, columns), multiples[1], span)
        if draw(flags):
            # bfloat16-valued data lands on ties; float32 noise almost never does.
            x = narrow(x, FLOAT_DTYPES["bfloat16"]).astype(np.float64)
        for place, negative, mantissa, exponent in draw(specials):
            x.flat[place % x.size] = (-1) ** negative * (1 + mantissa / 32) * 2.0**exponent
        return narrow(x, dtype)

    return matrix()


def _dtype_of(contract: Contract, dtype: object) -> DType:
    return FLOAT_DTYPES[one_of("dtype", dtype_name(dtype), contract.signature.dtypes)]


def blocks(
    recipe: str, *, dtype: object = "float32", max_rows: int = 160, **options: Any
) -> st.SearchStrategy[Array]:
    """Finite NumPy matrices that `recipe` can quantise. `options` are those of its contract."""
    drawn = arguments(f"quantize/{recipe}", dtype=dtype, max_rows=max_rows, **options)
    return drawn.map(lambda given: given[0])


def arguments(
    contract: str, *, dtype: object = "float32", max_rows: int = 160, **options: Any
) -> st.SearchStrategy[tuple[Any, ...]]:
    """Tuples of NumPy arguments for a kernel of `contract`, as `assert_matches` takes them."""
    chosen = get_contract(contract, options)
    values = _dtype_of(chosen, dtype)
    rows = whole_number("max_rows", max_rows, 1)
    drawn = matrices(
        values,
        chosen.magnitudes(values),
        chosen.signature.shape_multiple,
        chosen.signature.experts,
        rows,
    )
    return drawn.map(lambda x: chosen.signature.arguments(chosen.from_values(x)))
