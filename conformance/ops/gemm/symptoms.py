"""The values on which GEMMs go wrong, and the faults that their products show."""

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
from bitparity.conformance.ops.cast.symptoms import INFINITY_TEXT, NAN_TEXT
from bitparity.conformance.ops.gemm.base import Gemm, K
from bitparity.conformance.ops.gemm.sum_suspects import sum_suspects


@value_classes.register
def _of_product(contract: Gemm, inputs: Inputs) -> Iterator[ValueClass]:
    """The outputs that such a value takes part in."""
    signature = contract.signature
    if len(signature.outputs) > 1:
        return
    for cause, text, holds in (("nan", NAN_TEXT, np.isnan), ("infinity", INFINITY_TEXT, np.isinf)):
        rows, columns = (
            holds(inputs[name].astype(np.float32)).any(signature.experts + axes.index(K))
            for name, axes in list(contract.axes.items())[:2]
        )
        yield ValueClass(cause, text, np.expand_dims(rows, -1) | np.expand_dims(columns, -2))


@measured_suspects.register
def _in_sums(contract: Gemm, clues: Clues) -> Iterator[Suspect]:
    product = contract.signature.outputs[0].name
    calls = [(inputs, each) for inputs, each in clues.failing if each.output == product]
    return sum_suspects(contract, calls, clues.explains_all)
