"""Hypothesis strategies that know about blocks, and shrink to one."""

from typing import Any

from hypothesis import strategies as st

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.inputs.drawing import matrices
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType
from bitparity.reference.base.errors import one_of, whole_number

__all__ = ["arguments", "blocks"]


def _dtype_of(contract: Contract, dtype: object) -> DType:
    return FLOAT_DTYPES[one_of("dtype", dtype_name(dtype), contract.signature.dtypes)]


def blocks(
    recipe: str, *, dtype: object = "float32", max_rows: int = 160, **options: Any
) -> st.SearchStrategy[Array]:
    """Return a Hypothesis strategy for finite NumPy matrices that `recipe` can quantise.

    `options` are those of the recipe's contract.
    """
    drawn = arguments(f"quantize/{recipe}", dtype=dtype, max_rows=max_rows, **options)
    return drawn.map(lambda given: given[0])


def arguments(
    contract: str, *, dtype: object = "float32", max_rows: int = 160, **options: Any
) -> st.SearchStrategy[tuple[Any, ...]]:
    """Return a Hypothesis strategy for the arguments of a kernel of `contract`.

    It draws tuples of NumPy arrays, as `assert_matches` takes them.
    """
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
