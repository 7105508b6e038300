"""Reading from a selecting query's output whose values it got in place of its key's."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.plan import thinned
from bitparity.conformance.core.suspect import Probe, own_pattern
from bitparity.conformance.ops.attention.batch import Batch
from bitparity.conformance.ops.attention.contract import PagedAttention
from bitparity.conformance.ops.attention.saturation import saturated_weights
from bitparity.reference.base.arrays import Array

_ROWS_OF_A_CALL = 24
_CALLS = 4
# A rounding to bfloat16 moves a row by less than this share of its length.
_NEAR = 2.0**-7
# In a row with so few values that are not zero, a match may be chance.
_LEAST_VALUES = 8

Found = tuple[str, str]


@own_pattern.register
def _in_rows(contract: PagedAttention, calls: Sequence[Probe]) -> Found | None:
    failing = [call for call in calls if any(each.mismatches for each in call.comparisons)]
    failing.sort(key=lambda call: sum(array.size for array in call.case.inputs.values()))
    return _other_values(contract, failing) or saturated_weights(contract, failing)


def _other_values(contract: PagedAttention, failing: Sequence[Probe]) -> Found | None:
    """Every wrong query that picks one key must have got the values of one other slot."""
    by_call = filter(None, (list(_substitutions(contract, call)) for call in failing))
    found = [each for _, own in zip(range(_CALLS), by_call, strict=False) for each in own]
    named = [each for each in found if each]
    if not named or len(named) < len(found):
        return None
    ((cause, count),) = Counter(cause for cause, _ in named).most_common(1)
    text = next(text for each, text in named if each == cause)
    return cause if count == len(named) else "wrong-key", text


def _substitutions(contract: PagedAttention, call: Probe) -> Iterator[Found | None]:
    """For some of the wrong queries that pick one key. None where the values are no slot's."""
    batch = Batch(contract.options, call.case.inputs)
    out = next((each for each in call.comparisons if each.output == "out"), None)
    if out is None:
        return
    stored: Array | None = None
    for token, head in thinned(np.argwhere(out.wrong.any(axis=-1)), _ROWS_OF_A_CALL).tolist():
        weights = contract.row(batch, token, head).weights()[0, 0]
        due, got = (
            values_of(out.format, codes[token, head]) for codes in (out.expected, out.actual)
        )
        if not weights.max(initial=0) > 1 - _NEAR**2 or np.count_nonzero(due) < _LEAST_VALUES:
            continue
        if stored is None:
            stored = batch.keys_and_values(np.arange(batch.cache.slots))[1].values
        distances = np.nan_to_num(np.linalg.norm(stored - got, axis=-1), nan=np.inf)
        heads, slots = np.nonzero(distances < _NEAR * np.linalg.norm(got.astype(np.float64)))
        yield _described(batch, token, head, int(weights.argmax()), heads, slots)


def _described(
    batch: Batch, token: int, head: int, key: int, heads: Array, slots: Array
) -> Found | None:
    """`heads` and `slots` are those of every row of the cache that the output matches."""
    sequence, page_size = batch.sequence_of(token), batch.geometry.page_size
    own, own_head = batch.slots(sequence), head // batch.group
    if not len(slots) or np.any((slots == own[key]) & (heads == own_head)):
        return None
    # Sequences with a common prefix hold the same values, and so do unused slots.
    likeness = 2 * np.isin(slots, own) + (slots % page_size == own[key] % page_size)
    kv_head, slot = int(heads[likeness.argmax()]), int(slots[likeness.argmax()])
    (keys,) = np.nonzero(own == slot)
    got = f"key {keys[0]}" if len(keys) else "a slot that is not its sequence's"
    got, due = f"{got} ({batch.place_of(slot)})", f"key {key} ({batch.place_of(own[key])})"
    if kv_head != own_head:
        cause, got, due = (
            "wrong-kv-head",
            f"{got} in KV head {kv_head}",
            f"{due} in KV head {own_head}",
        )
    elif slot % page_size == own[key] % page_size:
        cause = "wrong-page"
    else:
        cause = "wrong-key"
    query = f"head {head} of query {token - batch.tokens(sequence).start} of sequence {sequence}"
    text = f"it takes values from the wrong place: {query} got those of {got} in place of {due}"
    return cause, text
