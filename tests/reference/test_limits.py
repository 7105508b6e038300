"""Each whole number is taken up to its limits, and refused just past them."""

from dataclasses import replace

import numpy as np
import pytest

from bitparity import reference as ref
from bitparity.reference import graphcore

RECIPE, MODEL = ref.recipe("nvfp4_hadamard.te"), ref.accumulation("hopper.wgmma", "e4m3fn")


@pytest.mark.parametrize(
    ("record", "field", "least", "most"),
    [
        (RECIPE, "hadamard_signs", 0, 2**16 - 1),
        (RECIPE, "axis", -64, 63),
        (MODEL, "products", 1, 256),
        (MODEL, "fraction_bits", 1, 40),
        (MODEL, "result_bits", 1, 23),
        (MODEL, "floor", -300, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_records_field(record, field, least, most):
    for taken, refused in ((least, least - 1), (most, most + 1)):
        assert getattr(replace(record, **{field: taken}), field) == taken
        with pytest.raises(ref.InputError, match=f"{field} is {refused}"):
            replace(record, **{field: refused})


@pytest.mark.parametrize(("taken", "refused"), [(-32, -33), (31, 32)])
def test_graphcores_scale(taken, refused):
    one = graphcore.cast(np.ones(1), "float8_143", 0)
    assert graphcore.cast(np.array([2.0**-taken]), "float8_143", taken) == one
    with pytest.raises(ref.InputError, match=f"log2_scale is {refused}"):
        graphcore.cast(np.ones(1), "float8_143", refused)
