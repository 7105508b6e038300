"""All 2**32 float32 inputs of a cast, compared on the GPU.

No cast to 8 bits or fewer changes its code strictly between two neighbouring patterns that end in
15 zero bits. So the reference judges the ends of each such class, and the GPU need only show that
the class has one code.
"""

import time

import numpy as np
import torch

from bitparity.conformance.calling.examination import Examination, Raised
from bitparity.conformance.calling.frameworks import array_from, as_integers
from bitparity.conformance.calling.huge import gpu_to_ourselves
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.plan import Case, thinned
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.cast.contracts import Cast
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array

ROW = 1 << 15
_ROWS = (1 << 32) // ROW
_ROWS_AT_ONCE = 1 << 13
_ROWS_SHOWN = 4


def can_sweep(examination: Examination) -> bool:
    contract, kernel = examination.contract, examination.kernel
    return (
        isinstance(contract, Cast)
        and contract.format.bits <= 8
        and contract.options.rounding != "stochastic"
        and "float32" in kernel.dtypes
        and examination.can_call
        and examination.caller.on_gpu
        and examination.caller.framework.sees_memory
        and examination.settings.profile.name != "quick"
        and not any(size & (size - 1) for size in kernel.multiple_of)
        and kernel.multiple_of[0] <= _ROWS_AT_ONCE
    )


def patterns(rows: Array, columns: Array) -> Array:
    return np.asarray(rows[:, None] * ROW + columns, np.uint32).view(np.float32)


def sweep(examination: Examination) -> bool:
    """False if the kernel refuses so large a call."""
    with gpu_to_ourselves(examination.caller.device):
        started = time.perf_counter()
        try:
            for first in range(0, _ROWS, _ROWS_AT_ONCE):
                sweep_rows(examination, np.arange(first, first + _ROWS_AT_ONCE))
        except Raised as error:
            examination.refusals.append(f"shape {[_ROWS_AT_ONCE, ROW]}: {error}")
            return False
        examination.notes.append(f"Tried every float32 in {time.perf_counter() - started:.2f} s.")
    return True


def sweep_rows(examination: Examination, rows: Array) -> None:
    """Each row holds one pattern that ends in 15 zero bits, then the class that follows it."""
    caller, contract = examination.caller, examination.contract
    members = patterns(rows, np.array([0, 1, ROW - 1]))
    start = int(members.view(np.int32)[0, 0])
    x = torch.arange(len(rows) * ROW, dtype=torch.int32, device=caller.device).add_(start)
    returned = {}

    def call() -> dict[str, Array]:
        shape_only = {"x": np.broadcast_to(np.float32(0), (len(rows), ROW))}
        returned.update(caller.invoke([x.view(torch.float32).view(-1, ROW)], shape_only))
        return caller.fetch({})

    examination.guarded(
        Case(f"every float32 from {start % 2**32:#010x}", {"x": members}), PLAIN, call
    )
    codes = as_integers(returned["codes"]).reshape(-1, ROW)
    # If a class's least and greatest code are one code, that code is all there is to judge.
    extremes = torch.stack([codes[:, 0], *torch.aminmax(codes[:, 1:], dim=1)], dim=1)
    summary = array_from(extremes.view(returned["codes"].dtype))
    (judged,) = judge(contract, {"x": members}, {"codes": summary})
    tested = np.isfinite(members[:, 0]) | examination.plan(FLOAT_DTYPES["float32"]).nonfinite
    uniform = judged.actual[:, 1] == judged.actual[:, 2]
    mismatches = judged.wrong[:, 0] + judged.wrong[:, 1] * (ROW - 1)
    for row in np.flatnonzero(~uniform & tested):
        mismatches[row] = judged.wrong[row, 0] + _wrong_in_class(
            examination, members[row, 1], codes[row, 1:]
        )
    mismatches[~tested] = 0

    elements = int(tested.sum()) * ROW
    failing = np.flatnonzero(mismatches)
    # Some failing rows go to the CPU too, as evidence for the diagnosis.
    for row in thinned(failing, _ROWS_SHOWN):
        whole = patterns(rows[row : row + 1], np.arange(ROW)).reshape(128, -1)
        outputs = {"codes": array_from(codes[row].view(128, -1))}
        examination.count(examination.judged(Case("every float32", {"x": whole}), PLAIN, outputs))
        elements, mismatches[row] = elements - ROW, 0
    examination.cases += 1
    left_open = judged.open * ROW // members.shape[1]
    examination.credit("codes", elements, int(mismatches.sum()), min(left_open, elements))


def _wrong_in_class(examination: Examination, member: Array, codes: torch.Tensor) -> int:
    every_code = np.arange(256, dtype=np.uint8)
    (judged,) = judge(examination.contract, {"x": np.full(256, member)}, {"codes": every_code})
    return int(torch.bincount(codes, minlength=256).cpu().numpy()[judged.wrong].sum())
