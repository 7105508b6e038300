"""Watchers, which see every GEMM input of a model, whatever its policy logs."""

import re
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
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
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reports.model.record import Result
from bitparity.reports.views.writing import prepare_folder, write_files

# Takes the layer, "activation", "weight" or "gradient", that tensor as a matrix, and the iteration.
# A weight is [out_features, in_features] in every kind of layer, and comes once a step.
Watcher = Callable[[str, str, torch.Tensor, int], None]

_VERSION = "1"
_NAME_AT_MOST = 150

_CHECK = "tensors"
_MOST_ELEMENTS = 1 << 26


def checked_watchers(given: Iterable[Watcher]) -> list[Watcher]:
    if isinstance(given, Iterable) and all(map(callable, watchers := list(given))):
        return watchers
    raise InputError(
        f"watchers is {given!r}; give a list of callables, such as [TensorSaver(...)]."
    )


class TensorSaver:
    """A watcher for `Policy.applied` that saves a model's tensors in `folder`, for `--tensors`.

    Each tensor is saved at once, the first `most` times that it passes.
    """

    def __init__(self, folder: str | Path, most: int = 1) -> None:
        self.folder, self._most = Path(folder), whole_number("most", most, 1)
        self._times: dict[str, int] = {}
        prepare_folder(self.folder)

    @property
    def saved(self) -> int:
        return sum(self._times.values())

    def __call__(self, layer: str, tensor_name: str, matrix: torch.Tensor, iteration: int) -> None:
        name = f"{layer}.{tensor_name}"
        times = self._times.get(name, 0)
        if times == self._most:
            return
        self._times[name] = times + 1
        # The checksum keeps apart names that differ only in what a file name cannot hold.
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[-_NAME_AT_MOST:].lstrip(".")
        contents = safetensors.torch.save(
            {f"{name}@{iteration}": matrix.cpu().contiguous()}, {"bitparity_version": _VERSION}
        )
        file = f"{stem}-{zlib.crc32(name.encode()):08x}-{times}.safetensors"
        write_files({self.folder / file: contents})


class LiveCheck:
    """A watcher for `Policy.applied` that checks a kernel on the tensors of a running model.

    Its arguments are those of `check`. The kernel gets copies, until its first failure.
    """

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
        """The `Verdict` on the tensors that have passed so far."""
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
