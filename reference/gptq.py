"""GPTQ checkpoints, whose `g_idx` may put any row in any group."""

import numpy as np
from numpy.typing import ArrayLike

from bitparity.reference.base.arrays import Array, as_array, as_floats, as_integers
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.packing import unpack
from bitparity.reference.layouts.table import gptq_layouts


def dequantize(
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    g_idx: ArrayLike | None = None,
    *,
    bits: int = 4,
    version: int = 1,
) -> Array:
    """Return the [K, N] weights `scale * (code - zero_point)`, rounded once to the scales' dtype.

    `g_idx` gives each row's group. Without it, the groups are equal runs of rows.
    """
    weight_layout, zero_layout = gptq_layouts(bits, version)
    words, steps = as_array("qweight", qweight), as_floats("scales", scales)
    if words.ndim != 2 or steps.ndim != 2 or words.shape[1] != steps.shape[1]:
        raise InputError(
            f"qweight has shape {words.shape} and scales {steps.shape}; give "
            "[K * bits / 32, N] and [groups, N]."
        )
    codes = unpack(words, weight_layout, weight_layout.unpacked_shape(words.shape))
    zero_points = unpack(qzeros, zero_layout, steps.shape)
    groups = _groups(g_idx, len(codes), len(steps))
    with np.errstate(all="ignore"):
        exact = steps[groups].astype(np.float64) * (codes.astype(np.int16) - zero_points[groups])
        return np.asarray(exact.astype(steps.dtype))


def sort_by_group(codes: ArrayLike, g_idx: ArrayLike) -> tuple[Array, Array]:
    """Sort the rows of [K, N] codes by group, as Marlin needs. Return them and their order.

    The activations' columns must be put in the same order: `x[:, order]`.
    """
    rows = np.atleast_1d(as_array("codes", codes))
    order = np.argsort(_groups(as_array("g_idx", g_idx), len(rows), len(rows)), kind="stable")
    return rows[order], order


def _groups(g_idx: ArrayLike | None, rows: int, count: int) -> Array:
    if g_idx is None:
        if not count or rows % count:
            raise InputError(
                f"{counted(rows, 'row does', 'rows do')} not make {count} equal groups; pass g_idx."
            )
        return np.repeat(np.arange(count), rows // count)
    groups = as_integers("g_idx", g_idx, 0, count - 1, "groups")
    if groups.shape != (rows,):
        raise InputError(f"g_idx has shape {groups.shape}; give one group per row: ({rows},).")
    return groups
