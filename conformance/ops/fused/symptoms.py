"""The values on which a fusion's last cast goes wrong, and the faults that its sums show."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import (
    Clues,
    Suspect,
    ValueClass,
    measured_suspects,
    value_classes,
)
from bitparity.conformance.ops.cast.symptoms import code_classes, rounding_classes
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.cast import FusedCast
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.of_codes import CastBack, Transpose
from bitparity.conformance.ops.fused.row_sum_suspects import row_sum_suspects


@value_classes.register
def _of_cast(contract: FusedCast, inputs: Inputs) -> Iterator[ValueClass]:
    x = inputs["x"]
    return rounding_classes(x, x.astype(np.float32) * inputs["scale"], contract.format)


@value_classes.register
def _of_forward(contract: Forward, inputs: Inputs) -> Iterator[ValueClass]:
    if contract.format:
        v = contract.values(inputs)["after_rounding"].value.astype(np.float32)
        yield from rounding_classes(v, v * inputs["scale"], contract.format)


@value_classes.register
def _of_codes(contract: CastBack | Transpose, inputs: Inputs) -> Iterator[ValueClass]:
    return code_classes(inputs["codes"], contract.format)


@measured_suspects.register
def _in_row_sums(contract: Forward | Backward, clues: Clues) -> Iterator[Suspect]:
    return row_sum_suspects(contract, clues.ordinary, clues.explains_all)
