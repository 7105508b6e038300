"""Holding a kernel to one way, where its contract allows several.

The way is read from the contract's fixed probes. Every check, in any process, therefore arrives at
the same one, and a kernel that takes another for some shape, dtype or value fails there.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Examination, Raised
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.storage import WrongSignature

# For each kernel, by whether NaN and inf are left out.
_SETTLED: WeakKeyDictionary[Claim, dict[bool, Claim]] = WeakKeyDictionary()


def settle(examination: Examination) -> None:
    kernel, key = examination.kernel, examination.skips("nonfinite")
    if key not in _SETTLED.get(kernel, {}):
        # What the kernel does wrong on a probe is for the check that owns the probe to report.
        aside = examination.aside()
        calls = []
        for case in (case for plan in aside.plans() for case in kernel.contract.probes(plan)):
            with suppress(Raised, WrongSignature, Misbehaviour):
                call = partial(aside.caller.plainly, case.inputs)
                calls.append((case, aside.guarded(case, PLAIN, call)))
        if not calls:
            return
        settled = replace(kernel, contract=kernel.contract.settled(calls))
        _SETTLED.setdefault(kernel, {})[key] = settled
    examination.kernel = _SETTLED[kernel][key]
    examination.contract = examination.kernel.contract
