"""Whether wrong outputs are those of an online softmax whose FP8 weights saturate.

Such a kernel multiplies its weights by a power of two, and keeps its running maximum until that is
far too low. A weight can then pass the format's limit, while the weights' sum keeps all of it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import thinned
from bitparity.conformance.core.suspect import Probe
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.reference.base.arrays import Array

_ROWS_OF_A_CALL, _CALLS, _LEAST_ROWS = 6, 3, 3
_TILES = (128, 64, 256, 32)
# In binades: how far the maximum may lag, and what the weights are multiplied by.
_LAGS, _OFFSETS = (4, 8), range(9)
# The share of a row's error that may remain, for the weights' own rounding.
_NOISE = 1 / 4
# In a row that barely saturates, that rounding is most of the error.
_LEAST_FITTING = 7 / 8


def saturated_weights(contract: PagedAttention, failing: Sequence[Probe]) -> tuple[str, str] | None:
    """One tile, lag and offset must fit nearly all the wrong rows that are examined."""
    rows, fitting = 0, Counter[tuple[int, bool, int, int]]()
    for call in failing[:_CALLS]:
        batch = Batch(contract.options, call.case.inputs)
        format = contract.options.precision(batch.activations).weights
        out = next((each for each in call.comparisons if each.output == "out"), None)
        if out is None or format.bits > 8:
            return None
        for token, head in thinned(np.argwhere(out.wrong.any(axis=-1)), _ROWS_OF_A_CALL).tolist():
            row, rows = contract.row(batch, token, head), rows + 1
            weights, values = row.weights()[0, 0], row.v.values[0]
            got = values_of(out.format, out.actual[token, head])
            error = np.linalg.norm(weights @ values - got)
            for way, held in _weights_as_held(row.scores()[0, 0] / np.log(2)):
                kept = np.minimum(1, format.max_value / held)
                fitting[way] += bool(np.linalg.norm(weights * kept @ values - got) < _NOISE * error)
    if rows < _LEAST_ROWS or max(fitting.values()) < _LEAST_FITTING * rows:
        return None
    ((way, _),) = fitting.most_common(1)
    text = (
        f"its weights saturate in {format.name}, while their sum does not: they are multiplied by "
        f"about 2**{way[-1]}, under a running maximum that is left too low"
    )
    return "weights-saturate", text


def _weights_as_held(scores: Array) -> Iterator[tuple[tuple[int, bool, int, int], Array]]:
    """From one row's scores in binades, under each way to keep the maximum."""
    for tile, is_backward, lag in product(_TILES, (False, True), _LAGS):
        maximum, maxima = -np.inf, np.empty_like(scores)
        for start in range(0, len(scores), tile)[:: -1 if is_backward else 1]:
            top = scores[start : start + tile].max()
            maxima[start : start + tile] = maximum = top if top > maximum + lag else maximum
        for offset in _OFFSETS:
            yield (tile, is_backward, lag, offset), np.nan_to_num(np.exp2(scores - maxima + offset))
