"""Whatever ignores NaN ignores a signalling one too.

NumPy's fmax and fmin drop it only in their vector loops, so each test tries several lengths.
"""

import numpy as np
import pytest

from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES, bits_of
from bitparity.reference.recipes.arithmetic import evaluate
from bitparity.reference.recipes.blocking import STATISTICS

SIGNALLING = {"float32": 0x7F800001, "float16": 0x7C01, "bfloat16": 0x7F81}

pytestmark = pytest.mark.parametrize("length", [1, 2, 3, 17, 100])


def twos_and_a_nan(length, dtype="float32"):
    x = np.full((1, length), 2, FLOAT_DTYPES[dtype])
    bits_of(x)[0, -1] = SIGNALLING[dtype]
    return x


@pytest.mark.parametrize("dtype", SIGNALLING)
@pytest.mark.parametrize("op", ["cast", "cast_transpose", "cast_transpose_dbias", "gelu"])
def test_a_running_amax_ignores_it(op, dtype, length):
    contract = get_contract(f"fused/{op}")
    x = twos_and_a_nan(length, dtype)
    x[0, :-1] = 64
    inputs = contract.from_values(x) | {"amax": np.zeros((), np.float32)}
    assert correct_outputs(contract, inputs)["amax"] == (64 if length > 1 else 0)


@pytest.mark.parametrize("formula", ["max(x, 2)", "min(2, x)"])
def test_a_formula_ignores_it(formula, length):
    assert (evaluate(formula, {"x": twos_and_a_nan(length)}) == 2).all()


@pytest.mark.parametrize("statistic", STATISTICS)
def test_a_block_statistic_skips_it(statistic, length):
    assert STATISTICS[statistic](twos_and_a_nan(length + 1), "skip") == 2
