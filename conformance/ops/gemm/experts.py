"""A GEMM for each expert. Every input gains a first axis, and `rows` says how many rows count."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bitparity.conformance.core.legacy import Cut
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.sums.epilogue import as_values
from bitparity.reference.base.arrays import Array, Shape

EMPTY = "empty experts of d"
PADDING = "padding of d"
# Of the rows, for each expert. Among many, one is hot, and empty ones come first and in runs.
_SHARES = ((1, 0.9), (0.7, 0, 1, 0.01, 0), (0, 0.05, 0, 0, 1, 0.01, 0.1, 0))


def stacked(each: list[Inputs], shape: Shape) -> Inputs:
    count, rows, *_ = shape
    shares = np.resize(next((each for each in _SHARES if count <= len(each)), _SHARES[-1]), count)
    inputs = {name: np.stack([one[name] for one in each])[:count] for name in each[0]}
    return inputs | {"rows": np.ceil(shares * rows).astype(np.int32)}


def require_rows(rows: Array, most: int) -> None:
    if rows.dtype.kind not in "iu" or ((rows < 0) | (rows > most)).any():
        raise WrongSignature(f"rows is {rows.tolist()[:8]}, not whole numbers from 0 to {most}")


def cuts(of_one: list[Cut]) -> list[Cut]:
    along_rows, *others = of_one

    def some_experts(inputs: Inputs, part: slice) -> Inputs:
        return {name: array[part].copy() for name, array in inputs.items()}

    def some_rows(inputs: Inputs, part: slice) -> Inputs:
        start, stop, _ = part.indices(along_rows.length(inputs))
        return along_rows.crop(inputs, part) | {"rows": inputs["rows"].clip(start, stop) - start}

    by_expert = Cut(lambda inputs: len(inputs["rows"]), 1, some_experts)
    return [by_expert, replace(along_rows, crop=some_rows), *others]


def one_of_them(inputs: Inputs, expert: int) -> Inputs:
    """Its inputs, cut to its own rows."""
    own = {name: array[expert, ...] for name, array in inputs.items() if name != "rows"}
    return own | {name: own[name][: inputs["rows"][expert]] for name in ("a", "a_scale")}


def expected(single: Gemm, inputs: Inputs) -> Array:
    shape = (*inputs["a"].shape[:2], inputs["b"].shape[1])
    codes = np.zeros(shape, single.out_format(inputs).code_dtype)
    for expert, rows in enumerate(inputs["rows"]):
        codes[expert, :rows] = single.expected(one_of_them(inputs, expert))["d"]
    return codes


def compare(single: Gemm, inputs: Inputs, actual: Array, padding: str) -> list[Comparison]:
    """The rows that count, then the others: first of experts that have some, then of empty ones."""
    format, counts = single.out_format(inputs), inputs["rows"]
    zeros = np.zeros_like(actual)
    wanted, got, low, high = (zeros.copy() for _ in range(4))
    wrong, unjudged = np.zeros((2, *actual.shape), bool)
    parts = []
    for expert, rows in enumerate(counts):
        own = expert, slice(rows)
        (part,) = single.compare(one_of_them(inputs, expert), {"d": actual[own]})
        wanted[own], got[own], wrong[own] = part.expected, part.actual, part.wrong
        low[own], high[own] = part.ends or (part.expected,) * 2
        unjudged[own] = False if part.unjudged is None else part.unjudged
        parts.append(part)
    comparisons = [
        Comparison(
            "d",
            format,
            wanted,
            got,
            wrong,
            open=sum(part.open for part in parts),
            ends=(low, high),
            counted=sum(part.elements for part in parts),
            notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
            unjudged=unjudged,
            by_found_model=any(part.by_found_model for part in parts),
        )
    ]
    is_past = (np.arange(actual.shape[1]) >= counts[:, None])[..., None]
    is_empty = (counts == 0)[:, None, None]
    for name, where in ((PADDING, is_past & ~is_empty), (EMPTY, is_past & is_empty)):
        if padding == "zero" and (counted := int(where.sum()) * actual.shape[2]):
            stray = where & (as_values(actual, format) != 0)
            comparisons.append(Comparison(name, format, zeros, actual, stray, counted=counted))
    return comparisons


def fullest_product(contract: Gemm, inputs: Inputs, d: Array) -> tuple[Gemm, Inputs, Array]:
    """The contract, inputs and part of `d` of the expert with the most rows, if it has experts."""
    if not contract.experts:
        return contract, inputs, d
    expert = int(inputs["rows"].argmax())
    rows = inputs["rows"][expert]
    return replace(contract, experts=False), one_of_them(inputs, expert), d[expert, :rows]


def joined(array: Array, rows: Array, store: Callable[[Array], Array] = np.asarray) -> Array:
    """Each expert's own rows, as `store` gives them, end to end."""
    parts = [store(matrix[:count]) for matrix, count in zip(array, rows, strict=True)]
    return np.concatenate(parts or [store(np.zeros((0, array.shape[2]), array.dtype))])


def spread(array: Array, rows: Array, most: int) -> Array:
    """The inverse of `joined`, with zeros up to `most` rows."""
    padded = np.zeros((len(rows), most, array.shape[1]), array.dtype)
    padded[np.arange(most) < rows[:, None]] = array
    return padded
