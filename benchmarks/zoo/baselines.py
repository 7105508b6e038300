"""What the usual tests catch: one `randn` input, compared with a correct reference."""

from typing import NamedTuple

import numpy as np
import torch

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs, narrow
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.reference.base.arrays import FLOAT_DTYPES
from zoo.specimen import Specimen

SHAPE = (128, 256)
# A step of E4M3, and the tolerance most often chosen for it.
RTOL = ATOL = 0.125


def usual_tests(specimen: Specimen) -> dict[str, bool]:
    """For each test by name, whether it fails."""
    if specimen.usual:
        return specimen.usual(specimen)
    kernel = kernel_of(specimen)
    contract, dtype = kernel.contract, FLOAT_DTYPES[kernel.dtypes[0]]
    if callable(specimen.contract):
        examination = Examination(kernel, Settings())
        inputs = examination.plain(next(examination.plans())).inputs
    else:
        shape = (2, *SHAPE) if contract.signature.experts else SHAPE
        inputs = contract.from_values(
            narrow(np.random.default_rng(0).standard_normal(shape), dtype)
        )
    pairs = answers(kernel, inputs).values()
    is_close = (torch.allclose(got.values, due.values, RTOL, ATOL, True) for got, due in pairs)
    return {
        "randn with assert_close": not all(is_close),
        "randn with exact equality": not all(np.array_equal(a.codes, b.codes) for a, b in pairs),
    }


class Output(NamedTuple):
    codes: np.ndarray
    values: torch.Tensor


def kernel_of(specimen: Specimen) -> Kernel:
    keywords = {key: value for key, value in specimen.keywords.items() if key != "only"}
    keywords |= {"device": "cuda"} if specimen.needs_gpu else {}
    (kernel,) = kernels_of(specimen.build(), specimen.contract, keywords)
    return kernel


def answers(kernel: Kernel, inputs: Inputs) -> dict[str, tuple[Output, Output]]:
    """For each output, the kernel's and that of a kernel that makes no error."""
    contract = kernel.contract
    got, due = (
        {
            each.output: Output(each.actual, torch.tensor(values_of(each.format, each.actual)))
            for each in judge(contract, inputs, outputs)
        }
        for outputs in (Caller(kernel).plainly(inputs), correct_outputs(contract, inputs))
    )
    return {name: (got[name], due[name]) for name in contract.signature.output_names if name in got}
