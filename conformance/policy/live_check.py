"""A watcher that checks kernels on a model's tensors as they pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.calling.frameworks import array_from
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.api import Verdict, kernels_of
from bitparity.conformance.engine.checks.values import run_on_matrix
from bitparity.conformance.engine.run import Outcome, blank_result, run_check
from bitparity.reference.base.arrays import Array
from bitparity.reports.model.record import Result

_CHECK = "tensors"
_MOST_ELEMENTS = 1 << 26


class LiveCheck:
    """Takes a kernel as `check` does, and calls it on copies until its first failure."""

    def __init__(
        self,
        function: Callable[..., Any] | list[Kernel],
        contract: str | None = None,
        **keywords: Any,
    ) -> None:
        self.kernels = (
            function if isinstance(function, list) else kernels_of(function, contract, keywords)
        )
        for kernel in self.kernels:
            require_setup(kernel)
        self._outcomes = {
            kernel: Outcome(blank_result(kernel, _CHECK, "skip", "no tensor passed"))
            for kernel in self.kernels
        }

    @property
    def outcomes(self) -> list[Outcome]:
        return list(self._outcomes.values())

    @property
    def verdict(self) -> Verdict:
        return Verdict([outcome.result for outcome in self.outcomes])

    def __call__(self, layer: str, tensor_name: str, matrix: torch.Tensor, iteration: int) -> None:
        label = f"the {tensor_name} of {layer} at step {iteration}"
        rows = max(_MOST_ELEMENTS // matrix.shape[1], 1)
        is_cut = rows < len(matrix)
        if is_cut:
            # Another run of rows each step, in multiples that keep any block whole.
            rows = 1 << rows.bit_length() - 1
            first = iteration % (len(matrix) // rows) * rows
            matrix, label = matrix[first : first + rows], f"{label}, rows {first}:{first + rows}"
        run = partial(_run, label, array_from(matrix.float()), dtype_name(matrix.dtype), is_cut)
        for kernel, earlier in self._outcomes.items():
            if not earlier.result.failed:
                outcome = run_check(kernel, _CHECK, Settings(), procedure=run)
                _carry_over(earlier.result, outcome.result)
                self._outcomes[kernel] = outcome


def _run(label: str, matrix: Array, dtype: str, is_cut: bool, examination: Examination) -> None:
    if is_cut:
        examination.leave_out("whole tensors of over 2^26 elements; each step tried some rows")
    plans = list(examination.plans())
    plan = next((plan for plan in plans if plan.dtype.name == dtype), plans[0])
    run_on_matrix(examination, label, matrix, plan)


def _carry_over(earlier: Result, latest: Result) -> None:
    if latest.status == "skip" and earlier.cases:
        latest.status, latest.reason = earlier.status, earlier.reason
    latest.cases += earlier.cases
    latest.left_out = list(dict.fromkeys([*earlier.left_out, *latest.left_out]))
    for name, size in earlier.largest.items():
        latest.largest[name] = max(size, latest.largest.get(name, 0))
    latest.elements += earlier.elements
    latest.seconds += earlier.seconds
    counts = {count.name: count for count in latest.outputs}
    for count in earlier.outputs:
        if count.name in counts:
            counts[count.name].elements += count.elements
            counts[count.name].open += count.open
        else:
            latest.outputs.append(count)
