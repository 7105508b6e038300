"""Record what a library's quantisers return on a GPU, so that the tests hold its recipes to that.

    python benchmarks/library_recordings.py vllm tests/data/recordings/vllm-0.36.npz

In place of a library's name, give FILE.py with kernels of your own. Each call that its contract
refuses is printed, and is recorded all the same.
"""

import argparse
import hashlib
import json
import math
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from bitparity.conformance import assert_matches
from bitparity.conformance.adapters.libraries.discovery import library_kernels
from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.calling.frameworks import as_integers
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs, Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.ops.cache.write import Write
from bitparity.conformance.ops.fused.gated_rows import with_counts
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.scale.delayed import DelayedUpdate
from bitparity.conformance.ops.scale.tensor_scales import TensorScale
from bitparity.reference.base.arrays import Array

_SIDE = 128


@dataclass(frozen=True)
class Call:
    kernel: str
    case: str
    contract: str
    options: dict[str, Any]
    arguments: list[torch.Tensor]
    outputs: dict[str, torch.Tensor]

    @property
    def recipe(self) -> str:
        family, _, name = self.contract.partition("/")
        return str(self.options["recipe"]) if family in ("fused", "cache") else name

    def judge(self, recipe: str | None = None) -> None:
        """Raises AssertionError unless it follows `recipe`, or else the one that it claimed."""
        contract, options = self.contract, self.options
        if recipe and "recipe" in options:
            options = options | {"recipe": recipe}
        elif recipe:
            contract = f"quantize/{recipe}"
        assert_matches(contract, self.arguments, self.outputs, **options)


def matrices() -> dict[str, Array]:
    """By case. A row's values rise with their place, so that its codes compress well."""
    significands = 1 + np.arange(_SIDE) / _SIDE
    amax = significands[:, None]
    # Under each amax, every significand of bfloat16: so every ratio of two, and every tie.
    ratios = np.where(significands <= amax, significands, significands / 2)
    ratios[1::2] *= -1
    # Rows from 1 down to 2**-62, past every floor, and then rows of zeros.
    row = np.arange(_SIDE)[:, None]
    falling = np.where(row < 63, ratios[83] * 2.0**-row, 0)
    nonfinite = np.tile(ratios[83], (_SIDE, 1))
    nonfinite[[0, 8, 16], [5, 6, 7]] = np.nan, np.inf, -np.inf
    # Where a power-of-two scale steps up: on the step in bfloat16, and just past it in float32.
    steps = np.where(row < 32, 448 * (1 + 2.0**-23) * 2.0 ** (row - 16), 0) * np.ones(_SIDE)
    return {
        "ratios": ratios,
        "falling": falling,
        "steps": steps,
        "zeros": np.zeros_like(ratios),
        "nan": nonfinite,
    }


def single_rows() -> dict[str, Array]:
    """For a rule that gives one scale a call. The last ones are so small that it overflows."""
    cases = matrices()
    cases["tiny"] = cases["falling"][:63] * 2.0**-63
    taken = {"ratios": 2, "falling": 8, "steps": 16, "nan": 8, "tiny": 2}
    return {
        f"{case}, row {at}": cases[case][at : at + 1]
        for case, step in taken.items()
        for at in range(0, 24 if case == "nan" else len(cases[case]), step)
    }


def _inputs(kernel: Kernel, x: Array) -> Inputs:
    contract = kernel.contract
    if isinstance(contract, Write):
        inputs = next(contract.holding(x, Plan(PROFILES["quick"], x.dtype)))
        # The noise that fills a cache would not compress.
        return inputs | {n: np.zeros_like(inputs[n]) for n in contract.signature.output_names}
    units = zip(contract.signature.multiples.values(), kernel.multiple_of, strict=True)
    x = np.tile(x, [math.lcm(_SIDE, *each) // _SIDE for each in units][-2:])
    if isinstance(contract, DelayedUpdate):
        # A tensor's history is a column.
        return contract.from_values(np.ascontiguousarray(x.T))
    if not isinstance(contract, Quantizing):
        return contract.from_values(x)
    if contract.options.experts:
        # One expert, with all of the rows.
        return with_counts(_inputs_behind_step(kernel, contract, x[None]), np.array([len(x)]))
    return _inputs_behind_step(kernel, contract, x)


def _inputs_behind_step(kernel: Kernel, contract: Quantizing, x: Array) -> Inputs:
    if contract.step.passes_values:
        return contract.from_values(x) | contract.step.passing_through(x)
    # The codes behind a norm hardly compress, so take fewer rows.
    return contract.from_values(x[..., :: 8 if kernel.multiple_of[-2] <= _SIDE // 8 else 1, :])


def calls_of(kernel: Kernel) -> Iterator[Call]:
    contract, caller = kernel.contract, Caller(kernel)
    options = contract.options.changed()
    if "recipe" in contract.options.values():
        options["recipe"] = contract.options.values()["recipe"]
    name = "bfloat16" if "bfloat16" in kernel.dtypes else kernel.dtypes[0]
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    for case, x in (single_rows() if isinstance(contract, TensorScale) else matrices()).items():
        inputs = _inputs(kernel, x.astype(dtype))
        if contract.refuses(inputs) or (case == "nan" and "nonfinite" in kernel.skip):
            continue
        outputs = caller.invoke(caller.arguments(inputs), inputs)
        arguments = [each for each in caller.arguments(inputs) if isinstance(each, torch.Tensor)]
        yield Call(kernel.name, case, contract.name, options, arguments, outputs)


def save(calls: list[Call], path: Path) -> None:
    arrays: dict[str, Any] = {}

    def entry(tensor: torch.Tensor) -> dict[str, Any]:
        bits = as_integers(tensor).cpu().contiguous().numpy()
        key = hashlib.sha256(repr(bits.shape).encode() + bits.tobytes()).hexdigest()[:8]
        arrays[key] = bits
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"bits": key, "dtype": dtype, "strides": tensor.stride()}

    header = [
        vars(call)
        | {"arguments": [entry(each) for each in call.arguments]}
        | {"outputs": {name: entry(each) for name, each in call.outputs.items()}}
        for call in calls
    ]
    np.savez_compressed(path, header=np.bytes_(json.dumps(header)), **arrays)


def load(path: Path) -> list[Call]:
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)

    def tensor(entry: dict[str, Any]) -> torch.Tensor:
        bits = torch.from_numpy(arrays[entry["bits"]])
        strided = torch.empty_strided(bits.shape, entry["strides"], dtype=bits.dtype)
        return strided.copy_(bits).view(getattr(torch, entry["dtype"]))

    return [
        Call(
            **each
            | {"arguments": list(map(tensor, each["arguments"]))}
            | {"outputs": {name: tensor(entry) for name, entry in each["outputs"].items()}}
        )
        for each in json.loads(arrays["header"].item())
    ]


def _has_recipe(kernel: Kernel) -> bool:
    if isinstance(kernel.contract, Write):
        return "recipe" in kernel.contract.options.changed()
    return isinstance(kernel.contract, Quantize | Quantizing | TensorScale | DelayedUpdate)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("library")
    parser.add_argument("out", type=Path)
    parser.add_argument("-k", default="", help="only the kernels whose id holds this")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    kernels = (
        load_kernels(given.library, None, {})
        if given.library.endswith(".py")
        else library_kernels(given.library, given.device)
    )
    calls: list[Call] = []
    for kernel in (each for each in kernels if _has_recipe(each) and given.k in each.id):
        try:
            calls += calls_of(kernel)
        except Exception:
            print(f"{kernel.id} is not recorded.\n{traceback.format_exc()}", flush=True)
        # A later kernel may end the process.
        save(calls, given.out)
    for call in load(given.out):
        try:
            call.judge()
        except AssertionError as error:
            print(f"{call.kernel}, {call.case}: {error}\n", flush=True)


if __name__ == "__main__":
    main()
