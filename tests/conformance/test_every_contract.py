"""What the diagnosis asks of a contract only after a kernel has failed it."""

import numpy as np

from bitparity.conformance.core.suspect import suspects_for, value_classes
from bitparity.conformance.ops.catalogue import contract_names, get_contract


def test_each_has_its_classes_of_values_and_its_suspects():
    for name in contract_names():
        contract = get_contract(name)
        inputs = contract.ordinary(tuple(contract.signature.dims.values()), np.dtype(np.float16))
        with np.errstate(all="ignore"):
            assert all(each.id and each.text for each in value_classes(contract, inputs)), name
        assert all(suspect.id and suspect.text for suspect in suspects_for(contract)), name
