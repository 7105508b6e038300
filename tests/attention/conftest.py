import pytest

from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.ops.attention.batch import Request
from bitparity.conformance.ops.attention.cases import MIXED, PATTERNS
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES


@pytest.fixture
def call():
    """Makes a small call's arguments by name, from each sequence's queries and keys."""

    def make(
        requests=((1, 150), (5, 70), (3, 3)), pattern=None, dtype="bfloat16", nan=False, **options
    ):
        contract = get_contract("attention/paged", options)
        cases = contract.cases_in(FLOAT_DTYPES[dtype])
        inputs = cases.builder(
            cases.fitted((1, 1, 1, 2, 2, 64, 16)),
            [Request(*each) for each in requests],
            patterns=[PATTERNS[name] for name in pattern.split()] if pattern else MIXED,
            nan=nan,
        ).inputs()
        return contract.signature.by_name(map(tensor_from, contract.signature.arguments(inputs)))

    return make
