"""The table of checks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.calling.examination import Ended, Examination
from bitparity.conformance.core.contract import VALUE_CHECKS, Contract
from bitparity.conformance.engine.checks import behaviour, sizes, sweep, values


@dataclass(frozen=True)
class Check:
    summary: str
    run: Callable[[Examination], None]


def _exhaustive(examination: Examination) -> None:
    for plan in examination.plans():
        if plan.dtype == np.float32 and sweep.can_sweep(examination) and sweep.sweep(examination):
            continue
        for case in examination.contract.cases("exhaustive", plan):
            examination.run(case)
    if not examination.cases:
        raise Ended("skip", "it takes no 16-bit dtype, and every float32 needs a higher profile")


CHECKS = {
    "values": Check("random inputs that know about blocks", values.values),
    "boundaries": Check("ties after scaling, scale steps, saturation", values.fixed("boundaries")),
    "tiny": Check("zero blocks, -0, subnormals, the lowest scales", values.fixed("tiny")),
    "nonfinite": Check("NaN and infinities", values.fixed("nonfinite")),
    "exhaustive": Check("every 8- and 16-bit input; every float32 in higher profiles", _exhaustive),
    "shapes": Check("empty, one row, tails, tile edges, experts", sizes.shapes),
    "sizes": Check("production widths and batches, on ordinary and hard values", sizes.sizes),
    "strides": Check("transposed, sliced and misaligned views", behaviour.strides),
    "memory": Check("poisoned outputs, guard bands, reads past an input", behaviour.memory),
    "repeat": Check("the same bits every time, and in any batch", behaviour.repeat),
    "streams": Check("a side stream, and graph replay (GPU)", behaviour.streams),
    "large": Check("past 2**31 elements (GPU, from the standard profile)", behaviour.large),
    "tensors": Check("your own safetensors files or model", values.real_tensors),
}


def checks_for(contract: Contract) -> list[str]:
    """All but the checks of values that mean nothing for this contract."""
    return [name for name in CHECKS if name in contract.value_checks or name not in VALUE_CHECKS]
