"""What a test in the manner of vLLM's tests/kernels/attention/test_cache.py @0022859 catches.

It writes `randn` tokens to random slots, with no padding, and compares the decoded cache.
"""

import numpy as np

from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.allowed import Observed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.ops.cache.inputs import Batch, filled_buffers
from bitparity.conformance.ops.cache.read import Read
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reference.caches.record import Geometry
from zoo.baselines import kernel_of
from zoo.specimen import Specimen

TOKENS, PAGES, PAGE_SIZE, HEADS, HEAD_DIM = 42, 8, 16, 8, 128
# atol and rtol, by the bits of a code.
TOLERANCES = {8: (0.001, 0.1), 4: (1.5, 0.5)}


def at_vllms_tolerance(specimen: Specimen) -> dict[str, bool]:
    kernel, generator = kernel_of(specimen), np.random.default_rng(0)
    contract, layout = kernel.contract, kernel.contract.layout
    geometry = Geometry(
        PAGES, PAGE_SIZE, HEADS if layout.has_heads else 1, layout.head_dim or HEAD_DIM
    )
    rows = {
        field.name: generator.standard_normal(
            (TOKENS, geometry.heads, field.count(geometry.head_dim))
        ).astype(FLOAT_DTYPES["bfloat16"])
        for field in layout.values
    }
    slots = generator.permutation(PAGES * PAGE_SIZE)[:TOKENS]
    inputs = contract.inputs_for(Batch(rows, np.arange(TOKENS)), geometry, slots)
    if contract.signature.updated:
        inputs |= filled_buffers(layout, geometry, 0)

    def values(outputs: dict[str, np.ndarray]) -> np.ndarray:
        decoded = [each for name, each in outputs.items() if name not in contract.signature.updated]
        if not decoded:
            reader = Read.of(
                "cache/read", contract.options.model_copy(update={"subject": "read", "rope": None})
            )
            whole = inputs | outputs | {"slots": np.arange(PAGES * PAGE_SIZE)}
            decoded = [values_of(a.format, a.expected) for a in reader.allowed(whole, Observed())]
        return np.concatenate([each.astype(np.float32).ravel() for each in decoded])

    atol, rtol = TOLERANCES[layout.values[0].format.bits]
    got, due = values(Caller(kernel).plainly(inputs)), values(correct_outputs(contract, inputs))
    return {"a cache test at vLLM's tolerance": not np.allclose(got, due, rtol, atol)}
