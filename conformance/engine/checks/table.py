"""What each check does."""

from collections.abc import Callable

import numpy as np

from bitparity.conformance.calling.examination import Ended, Examination
from bitparity.conformance.core.checks import CHECKS
from bitparity.conformance.core.contract import EDGE_CHECKS, VALUE_CHECKS, Contract
from bitparity.conformance.engine.checks import behaviour, sizes, sweep, values


def _exhaustive(examination: Examination) -> None:
    for plan in examination.plans():
        if plan.dtype == np.float32 and sweep.can_sweep(examination) and sweep.sweep(examination):
            continue
        for case in examination.contract.cases("exhaustive", plan):
            examination.run(case)
    if not examination.cases:
        raise Ended("skip", "it takes no 16-bit dtype, and every float32 needs a higher profile")


PROCEDURES: dict[str, Callable[[Examination], None]] = {
    "values": values.values,
    **{check: values.fixed(check) for check in EDGE_CHECKS},
    "exhaustive": _exhaustive,
    "shapes": sizes.shapes,
    "sizes": sizes.sizes,
    "strides": behaviour.strides,
    "memory": behaviour.memory,
    "repeat": behaviour.repeat,
    "streams": behaviour.streams,
    "large": behaviour.large,
    "tensors": values.real_tensors,
}


def checks_for(contract: Contract) -> list[str]:
    """All but the checks of values that mean nothing for this contract."""
    return [name for name in CHECKS if name in contract.value_checks or name not in VALUE_CHECKS]
