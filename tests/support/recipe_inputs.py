"""The inputs on which recipes are compared with each other and with the real libraries."""

import numpy as np

from bitparity.conformance.core.plan import Case, Plan, narrow
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES


def hard_cases(contract, dtype="float32", checks=("boundaries", "tiny", "nonfinite")):
    """Ordinary values, then the contract's own fixed inputs."""
    plan = Plan(PROFILES["quick"], FLOAT_DTYPES[dtype], contract.signature.shape_multiple)
    generator = np.random.default_rng(4)
    shape = plan.plain_shape()
    x = generator.standard_normal(shape) * 2.0 ** generator.integers(-4, 5, (shape[0], 1))
    yield Case("ordinary values", contract.from_values(narrow(x, plan.dtype)))
    for check in checks:
        yield from contract.cases(check, plan)


def reference_kernel(name, **options):
    """A NumPy kernel that answers as the reference of `quantize/<name>` does."""
    contract = get_contract(f"quantize/{name}", options)

    def kernel(*arguments):
        if len(arguments) != len(contract.signature.inputs):
            raise TypeError(f"{name} takes {contract.signature!s}")
        inputs = contract.signature.inputs_from(arguments)
        if contract.refuses(inputs):
            raise ValueError(f"{name} refuses these values")
        outputs = tuple(correct_outputs(contract, inputs).values())
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel
