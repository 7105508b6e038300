"""What the diagnosis asks of a contract only after a kernel has failed it."""

import numpy as np

from bitparity.conformance.adapters.in_tree import fused, gemms, in_tree_kernels
from bitparity.conformance.adapters.in_tree.tensor_cores import tensor_core_claims
from bitparity.conformance.core.suspect import suspects_for, value_classes
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.device.runtime.targets import get_target


def test_each_has_its_classes_of_values_and_its_suspects():
    for name in contract_names():
        contract = get_contract(name)
        inputs = contract.ordinary(tuple(contract.signature.dims.values()), np.dtype(np.float16))
        with np.errstate(all="ignore"):
            assert all(each.id and each.text for each in value_classes(contract, inputs)), name
        assert all(suspect.id and suspect.text for suspect in suspects_for(contract)), name


def test_the_in_tree_claims_of_the_longer_profiles_are_valid():
    kernels = in_tree_kernels(get_target("host"), thorough=True)
    claims = [claim for family in (fused, gemms) for claim in family.claims(thorough=True)]
    claims += tensor_core_claims(get_target("host"), thorough=True)
    assert {get_contract(*claim).id for claim in claims} <= {each.contract.id for each in kernels}
