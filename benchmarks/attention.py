"""How sharply attention is judged, whether correct kernels pass, and how long that takes.

    python benchmarks/attention.py [--seeds 10] [--gpu]

It stores the shares of outputs with one allowed value; `--seeds 0` measures only those.
`--gpu` instead times quick checks of vLLM's FlashAttention-3, on a Hopper GPU.
The exit status is 1 if a correct kernel fails.
"""

import argparse
import importlib
import sys
import time
from collections.abc import Iterator

import numpy as np
import recording
import torch

from bitparity.conformance import check
from bitparity.conformance.adapters.libraries.for_vllm import attention as for_vllm
from bitparity.conformance.core.allowed import Observed
from bitparity.conformance.core.plan import Inputs, Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES
from zoo.attention_parts import Tiled, by_sdpa

CONTRACT = "attention/paged"
VERSIONS = {"sdpa": by_sdpa, "tiled": Tiled(tile=48, splits=3, backward=True)}
FORMS = {"bfloat16": {}, "float16": {}, "FP8 queries and weights": {"q_format": "e4m3fn"}}
ON_A_GPU = {
    "bfloat16": "format-input:vllm.flash_attention_3",
    "FP8": "q_format-e4m3fn+scales-head:vllm.flash_attention_3",
}


def exact_inputs(options: dict[str, str], dtype: str) -> Iterator[Inputs]:
    """Those of a quick run's `boundaries`, `shapes` and `sizes` on a CPU that are not Gaussian."""
    contract, plan = get_contract(CONTRACT, options), Plan(PROFILES["quick"], FLOAT_DTYPES[dtype])
    shapes = shapes_for(contract, plan)
    cases = [case for case in contract.cases("boundaries", plan) if "Gaussian" not in case.label]
    cases += [case for shape in shapes.production() for case in shapes.large_cases(shape)]
    yield from (case.inputs for case in cases)
    for shape in (shapes.plain(), *shapes.awkward(), *shapes.batches()):
        yield contract.ordinary(shape, plan.dtype)


def longer_inputs(options: dict[str, str], dtype: str) -> Iterator[Inputs]:
    """Those that the standard profile adds to `sizes`."""
    contract = get_contract(CONTRACT, options)
    quick, standard = (
        shapes_for(contract, Plan(PROFILES[name], FLOAT_DTYPES[dtype]))
        for name in ("quick", "standard")
    )
    for shape in standard.production():
        if shape not in quick.production():
            yield from (case.inputs for case in standard.large_cases(shape))


def shares(options: dict[str, str], calls: Iterator[Inputs]) -> dict[str, int | str]:
    contract, counts = get_contract(CONTRACT, options), np.zeros(4, int)
    for inputs in calls:
        allowed = next(contract.allowed(inputs, Observed()))
        is_open, is_nonzero = np.not_equal(*allowed.ends), allowed.expected != 0
        counts += is_open.size, is_open.sum(), is_nonzero.sum(), is_open[is_nonzero].sum()
    return {
        "Outputs": int(counts[0]),
        "With one allowed value": f"{1 - counts[1] / counts[0]:.3%}",
        "Of those that are not zero": f"{1 - counts[3] / counts[2]:.3%}",
    }


def sharpness() -> recording.Rows:
    rows: recording.Rows = {}
    for suffix, inputs_of in (("", exact_inputs), (", longer sizes", longer_inputs)):
        for name, options in FORMS.items():
            calls = inputs_of(options, "bfloat16" if options else name)
            rows[name + suffix] = shares(options, calls)
            print(name + suffix, rows[name + suffix])
    return rows


def time_on_gpu() -> bool:
    """Imports and the start of CUDA are left out. The kernel's first launch is not."""
    functions = {kernels_of(each, None, {})[0].id: each for each in for_vllm.kernels("cuda")}
    importlib.import_module("vllm.vllm_flash_attn")
    torch.zeros(1, device="cuda")
    rows: recording.Rows = {}
    for name, form in ON_A_GPU.items():
        started = time.perf_counter()
        verdict = check(functions[f"{CONTRACT}+{form}"], dtypes=["bfloat16"])
        seconds = time.perf_counter() - started
        if not verdict.passed:
            print(verdict)
            return False
        calls = sum(result.cases for result in verdict.results)
        rows[name] = {"Checks": len(verdict.results), "Cases": calls, "Time": f"{seconds:.1f} s"}
        print(name, rows[name])
        recording.save("attention-check-time", rows, hardware=torch.cuda.get_device_name())
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.gpu:
        sys.exit(not time_on_gpu())
    seeds, passed = arguments.seeds, True
    recording.save("sharpness-attention", sharpness())
    for name, kernel in VERSIONS.items() if seeds else ():
        started = time.process_time()
        verdicts = [check(kernel, CONTRACT, name=name)]
        seconds = time.process_time() - started
        # `values` is the only check that the seed reaches.
        verdicts += [check(kernel, CONTRACT, seed=seed, only="values") for seed in range(1, seeds)]
        count = sum(verdict.passed for verdict in verdicts)
        print(f"{name}: {count} of {seeds} seeds pass; a quick check takes {seconds:.1f} s of CPU")
        for verdict in (each for each in verdicts if not each.passed):
            passed = False
            print(verdict)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
