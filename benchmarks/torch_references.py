"""Kernels against plain torch references: the verdicts of bitparity and of `assert_close`.

    python benchmarks/torch_references.py [NAME ...] [--seeds 10] [--device cuda] [--verbose]

A right kernel gets a whole quick check, and then the random inputs under each further seed. A
fault's check stops at the first failure. `assert_close` gets the example, at the tolerance of the
library's own test. The exit status is 1 for a false alarm or a missed fault. A run with no
arguments stores its figures.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import recording
import torch
from references import SPECIMENS
from references.specimen import RIGHT, Specimen
from torch.utils._pytree import tree_leaves

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check
from bitparity.reports.model.record import Result
from bitparity.reports.views.text import describe


def is_close(specimen: Specimen, how: str) -> bool:
    def tensors_after(function: Callable[..., Any]) -> list[torch.Tensor]:
        torch.manual_seed(0)
        arguments = specimen.example()
        leaves = tree_leaves([function(*arguments), arguments])
        tensors = [each.float() for each in leaves if isinstance(each, torch.Tensor)]
        return [each.sort().values for each in tensors] if specimen.in_any_order else tensors

    atol, rtol = specimen.tolerance
    pairs = zip(tensors_after(specimen.kernel(how)), tensors_after(specimen.reference), strict=True)
    return all(torch.allclose(got, wanted, rtol, atol) for got, wanted in pairs)


def first_failure(kernel: Kernel, seeds: int) -> Result | None:
    runs = [(name, 0) for name in checks_for(kernel.contract)]
    runs += [("values", seed) for seed in range(1, seeds)]
    results = (run_check(kernel, name, Settings(seed=seed)).result for name, seed in runs)
    return next((each for each in results if each.failed), None)


def decided(kernel: Kernel) -> tuple[int, int]:
    """On the example's Gaussian data: the 8- and 16-bit outputs with one allowed value, and all."""
    narrow = {port.name for port in kernel.contract.signature.outputs if port.format.bits <= 16}

    def on_the_example(examination: Examination) -> None:
        examination.run(examination.plain(next(examination.plans())))

    result = run_check(kernel, "values", Settings(), procedure=on_the_example).result
    counts = [each for each in result.outputs if each.name in narrow]
    return sum(each.elements - each.open for each in counts), sum(each.elements for each in counts)


def sharpness_of_a_long_sum() -> recording.Rows:
    def rmsnorm(x: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
        h = x.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * gamma).to(x.dtype)

    torch.manual_seed(0)
    example = torch.randn(16, 4096).bfloat16(), torch.randn(4096).bfloat16()
    rows: recording.Rows = {}
    for name, options in {"Nothing": {}, "`chain=256`": {"chain": 256}}.items():
        one, every = decided(make_kernel(rmsnorm, rmsnorm, example=example, **options))
        rows[name] = {"Outputs": every, "With one allowed value": f"{one / every:.1%}"}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only references whose name holds one of these")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--device", default="cpu", help="where the kernels run")
    parser.add_argument("--only", choices=("right", "faults"))
    parser.add_argument("--verbose", action="store_true", help="print each fault's failure")
    parser.add_argument("--long-sum", action="store_true", help="only measure one wide RMSNorm")
    options = parser.parse_args()
    if options.long_sum:
        recording.save("sharpness-function", sharpness_of_a_long_sum())
        return
    tally: Counter[str] = Counter()
    print(f"{'reference':22} {'kernel':30} {'assert_close':13} bitparity")
    for name, specimen in SPECIMENS.items():
        if not any(each in name for each in options.names or [""]):
            continue
        kinds = {"right": RIGHT, "faults": specimen.faults}
        for how in kinds.get(options.only, RIGHT + specimen.faults):
            keywords = {"example": specimen.example, "device": options.device, **specimen.declared}
            kernel = make_kernel(specimen.kernel(how), specimen.reference, name=how, **keywords)
            kind = "right" if how in RIGHT else "faults"
            failure = first_failure(kernel, options.seeds if how in RIGHT else 1)
            close = is_close(specimen, how)
            tally.update({kind: 1, f"{kind} fail": bool(failure), f"{kind} far": not close})
            said = f"{failure.status} in {failure.check}" if failure else "pass"
            if failure and failure.failure and failure.failure.cause:
                said += f": {failure.failure.cause.id}"
            if how in RIGHT and not specimen.has_float_product and (counts := decided(kernel))[1]:
                tally.update(decided=counts[0], narrow=counts[1])
                said += f", {counts[0] / counts[1]:.2%} with one allowed value"
            print(f"{name:22} {how:30} {'pass' if close else 'fail':13} {said}", flush=True)
            if failure and (options.verbose or how in RIGHT):
                print(describe(failure), end="\n\n")
    summarize(tally)
    sys.exit(bool(tally["right fail"] or tally["faults fail"] < tally["faults"]))


def summarize(tally: Counter[str]) -> None:
    rows: recording.Rows = {
        title: {
            "Tried": tally[kind],
            "`assert_close` fails": tally[f"{kind} far"],
            "bitparity fails": tally[f"{kind} fail"],
        }
        for kind, title in (("right", "Right kernels"), ("faults", "Faults"))
    }
    note = ""
    if tally["narrow"]:
        note = (
            f"On Gaussian data, {tally['decided'] / tally['narrow']:.1%} of the 8- and 16-bit "
            "outputs have one allowed value, leaving out the float GEMM."
        )
    print(*(f"{title}: {cells}" for title, cells in rows.items()), note, sep="\n")
    if not sys.argv[1:]:
        recording.save("torch-references", rows, note=note)


if __name__ == "__main__":
    main()
