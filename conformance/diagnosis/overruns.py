"""A row's last store that runs on into the next row, shown by changing the row before."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.diagnosis.evidence import Finding, observe_all
from bitparity.conformance.diagnosis.excerpts import is_matrix
from bitparity.conformance.diagnosis.leftovers import Leftover

_LEAST_ROWS = 3


def overrun(examination: Examination, calls: Sequence[Leftover], place: Finding) -> Finding | None:
    """`place` says that only the first columns are wrong."""
    failing = [call for call in calls if call.wrong]
    masks = [mask for call in failing for mask in call.wrong.values()]
    if not is_matrix(calls[0].contract) or any(mask.ndim != 2 or mask[0].any() for mask in masks):
        return None
    call = max(failing, key=lambda each: (each.is_ordinary, len(each.values) >= _LEAST_ROWS))
    (name, values), *_ = call.inputs.items()
    output, wrong = next(iter(call.wrong.items()))
    row = int(wrong.any(axis=1).argmax())
    other = values.copy()
    other[row - 1] = values[row]
    for seen in observe_all(
        examination, [replace(call.call.case, inputs=call.inputs | {name: other})]
    ):
        before = call.comparisons[output]
        after = next(each for each in seen.comparisons if each.output == output)
        is_due_the_same = np.array_equal(after.expected[row], before.expected[row])
        if is_due_the_same and (after.actual != before.actual)[row][wrong[row]].any():
            how = "what stands there depends on the row before, and the first row is right"
            text = f"a row's last store runs on into the next row: {place.text}, {how}"
            return Finding("row-overrun", text, is_whole=True)
    return None
