"""The values on which a fusion's last cast goes wrong."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import ValueClass, value_classes
from bitparity.conformance.ops.cast.symptoms import rounding_classes
from bitparity.conformance.ops.fused.forward import Forward, FusedCast


@value_classes.register
def _of_forward(contract: Forward, inputs: Inputs) -> Iterator[ValueClass]:
    if contract.format:
        v = contract.values(inputs)["after_rounding"].value.astype(np.float32)
        x = inputs["x"] if isinstance(contract, FusedCast) else v
        yield from rounding_classes(x, v * inputs["scale"], contract.format)
