"""The fast ways of finding equal rows, copying and keeping inputs give what the plain ones do."""

import numpy as np
import pytest

from bitparity.conformance.core import keeping
from bitparity.conformance.judging.distinct import Distinct
from bitparity.reference.base.arrays import row_major


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("width", [3, 1000, 4096])
def test_rows_that_differ_in_one_element_anywhere_are_distinct(axis, width):
    generator = np.random.default_rng(width)
    pool = np.zeros((12, 3, width), np.float16)
    for row in pool[1:]:
        row[generator.integers(3), generator.integers(width)] = generator.choice([-0.0, 1, np.nan])
    rows = pool[generator.integers(0, len(pool), 90)]
    scales = generator.integers(0, 2, 90, np.uint8)
    distinct = Distinct.among(90, (np.moveaxis(rows, 0, axis).copy(), axis), (scales, 0))
    keys = [(row.tobytes(), scale) for row, scale in zip(rows, scales, strict=True)]
    assert distinct.firsts[distinct.index].tolist() == [keys.index(key) for key in keys]
    assert distinct.firsts.tolist() == sorted({keys.index(key) for key in keys})


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_a_copy_in_parts_is_whole(order):
    view = np.arange(3 * 201 * 301, dtype=np.int32).reshape(3, 201, 301).transpose(order)
    assert row_major(view).flags.c_contiguous
    assert np.array_equal(row_major(view), view)


def test_the_least_recently_used_input_makes_room(monkeypatch):
    monkeypatch.setattr(keeping, "MOST_BYTES", 80)
    made = []

    @keeping.kept
    def ten_bytes(number):
        made.append(number)
        return np.full(10, number, np.uint8)

    asked = [*range(8), 0, 8, 0, 2, 1]
    assert [ten_bytes(number)[0] for number in asked] == asked
    assert made == [*range(9), 1]
    assert not ten_bytes(0).flags.writeable
