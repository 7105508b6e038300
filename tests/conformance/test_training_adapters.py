"""What can be held of the TransformerEngine and FlashInfer adapters without a GPU."""

import sys
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest

from bitparity.conformance.adapters.libraries import discovery
from bitparity.conformance.engine.known import SHIPPED, load_known_failures
from bitparity.reference.base.errors import SetupError


@pytest.mark.parametrize(
    ("library", "module", "prefix"),
    [
        ("transformer-engine", "transformer_engine.pytorch", "te."),
        ("flashinfer", "flashinfer", "flashinfer."),
    ],
)
def test_claims_need_no_operator_and_each_known_failure_has_one(
    monkeypatch, library, module, prefix
):
    monkeypatch.setitem(sys.modules, module, SimpleNamespace())
    kernels = discovery.library_kernels(library, "cuda:0")
    assert len({kernel.id for kernel in kernels}) == len(kernels)
    for entry in load_known_failures(SHIPPED):
        for name in (each for each in entry.kernel if each.startswith(prefix)):
            contracts = [kernel.contract.name for kernel in kernels if kernel.name == name]
            assert any(fnmatchcase(c, pattern) for c in contracts for pattern in entry.contract)


def test_a_missing_library_is_named_as_pip_knows_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(SetupError, match="pip install flashinfer-python"):
        discovery.library_kernels("flashinfer", "cuda:0")
