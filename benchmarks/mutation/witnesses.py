"""An input on which a mutant differs from its original by more than the contract allows.

The outputs are compared here, by rules that owe nothing to bitparity's judge or its hard cases.
"""

from collections.abc import Iterator
from typing import Literal

import ml_dtypes
import numpy as np

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array
from mutation.subjects.table import Freedom, Subject

Difference = Literal["none", "slight", "clear"]
# A label, the inputs, and the original's outputs.
Candidate = tuple[str, Inputs, Outputs]

# The share of a value, or of a typical one, that is clearly more than such roundings come to.
_NOISE = {"float32": 2.0**-14, "16 bits": 2.0**-2}
# Noise in float32 tips a narrow output to its neighbour only now and then.
_FEWEST_TIPPED, _LEAST_SHARE_TIPPED = 8, 1 / 512
# The error that `stats/` allows a sum grows with its length.
_MOST_ELEMENTS, _MOST_TERMS_OF_A_STATISTIC = 1 << 19, 64


def candidates(subject: Subject, original: Kernel) -> list[Candidate]:
    caller = Examination(original, Settings()).caller
    return [(label, x, caller.plainly(x)) for label, x in _inputs(subject, original)]


def _inputs(subject: Subject, kernel: Kernel) -> Iterator[tuple[str, Inputs]]:
    contract, plan = kernel.contract, next(Examination(kernel, Settings()).plans())
    own = shapes_for(contract, plan)
    most = _MOST_TERMS_OF_A_STATISTIC if subject.family == "stats" else _MOST_ELEMENTS
    made = (contract.ordinary(shape, plan.dtype) for shape in (own.plain(), *own.awkward()[4:10:2]))
    ordinary = [each for each in made if 0 < max(a.size for a in each.values()) <= most]
    for inputs in ordinary:
        yield f"Gaussian values of shape {list(contract.signature.shape_of(inputs))}", inputs
    inputs = ordinary[0]
    floats = [n for n, a in inputs.items() if a.dtype in FLOAT_DTYPES.values() and a.ndim > 1][:2]
    if subject.freedom == "16 bits" or not floats:
        return
    # An MX block of zeros may have any scale.
    sizes = [1e-9, 1e-4, 3, 30, 3000, 1e-20 if "mx" in contract.name else 0]
    # GGUF's factor overflows among the subnormals, where its cast is undefined.
    if subject.freedom == "none" and "gguf" not in contract.name:
        sizes.append(1e-38)
    for size in sizes:
        yield (
            f"Gaussian values times {size:g}",
            inputs | {n: _times(inputs[n], size) for n in floats},
        )
    random = np.random.default_rng(19)
    spread = {n: _times(inputs[n], 2 ** random.uniform(-10, 10, inputs[n].shape)) for n in floats}
    yield "Gaussian values, each times 2**-10 to 2**10", inputs | spread


@np.errstate(all="ignore")
def _times(array: Array, factor: float | Array) -> Array:
    return (array.astype(np.float64) * factor).astype(array.dtype)


def witness(mutant: Kernel, tried: list[Candidate], freedom: Freedom) -> tuple[Difference, str]:
    """How far the mutant differs, and on which input. It raises if the mutant does."""
    caller, found = Examination(mutant, Settings()).caller, ("none", "")
    for label, inputs, right in tried:
        outputs, storage = caller.plainly(inputs), mutant.contract.signature.storage(inputs)
        for name, array in outputs.items():
            # It raises on an output of the wrong shape or type.
            storage[name].read(name, array)
        differences = {difference(right[name], outputs[name], freedom) for name in right}
        if "clear" in differences:
            return "clear", label
        if "slight" in differences and not found[1]:
            found = "slight", label
    return found


@np.errstate(all="ignore")
def difference(right: Array, other: Array, freedom: Freedom) -> Difference:
    """Outputs where the original gives inf or NaN are left out."""
    length = min(right.size, other.size)
    a, b = (each.reshape(-1)[:length].astype(np.float64) for each in (right, other))
    a, b = a[np.isfinite(a)], b[np.isfinite(a)]
    if np.array_equal(a, b):
        return "none"
    if freedom == "none":
        return "clear"
    if right.dtype.kind in "iu":
        step, noise = np.ones(()), np.zeros(())
    else:
        limits = ml_dtypes.finfo(right.dtype)
        step = float(limits.eps) * np.maximum(np.abs(a), float(limits.tiny))
        noise = _NOISE[freedom] * np.maximum(np.abs(a), np.median(np.abs(a)))
    distance = np.nan_to_num(np.abs(a - b), nan=np.inf)
    tipped = np.count_nonzero(distance > noise)
    is_often = tipped >= max(_FEWEST_TIPPED, _LEAST_SHARE_TIPPED * a.size)
    return "clear" if is_often or (distance > noise + step).any() else "slight"
