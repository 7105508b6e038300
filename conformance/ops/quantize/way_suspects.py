"""Suspects for a kernel whose way had to be read from its outputs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bitparity.conformance.core.legacy import Contract
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.leeway import Leeway
from bitparity.reference.base.errors import InputError


def with_ways_read_again(contract: Contract, suspects: Iterator[Suspect]) -> Iterator[Suspect]:
    """An undeclared convention, such as a layout, may be why no way fitted the probes."""
    leeway = _leeway_of(contract)
    if leeway and leeway.note and leeway.open is leeway.family:
        # It is already suspected of mixing ways, which a second suspect would undo.
        return iter(())
    if not (leeway and leeway.unsound):
        return suspects
    (case, outputs), probes = leeway.unsound

    def mismatches(under: Contract) -> int:
        return sum(each.mismatches for each in under.judge(case.inputs, outputs))

    def read_again(suspect: Suspect) -> Suspect:
        if suspect.declare and suspect.aspect != "recipe":
            with suppress(WrongSignature, InputError):
                reopened = _with_leeway(suspect.contract, leeway.reopened(suspect.declare))
                if mismatches(suspect.contract) < before and not mismatches(reopened):
                    return replace(suspect, contract=reopened.settled(probes))
        return suspect

    try:
        before = mismatches(contract)
    except (WrongSignature, InputError):
        # An earlier suspect has made it a contract for other arrays.
        return suspects
    return map(read_again, suspects)


def _leeway_of(contract: Contract) -> Leeway | None:
    quantizer = contract.quantizer if isinstance(contract, Quantizing) else contract
    return quantizer.leeway if isinstance(quantizer, Quantize) else None


def _with_leeway(contract: Contract, leeway: Leeway) -> Contract:
    if isinstance(contract, Quantizing):
        return replace(contract, quantizer=replace(contract.quantizer, leeway=leeway))
    assert isinstance(contract, Quantize)
    return replace(contract, leeway=leeway)
