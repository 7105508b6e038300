"""Every contract that a kernel might follow, and how near it comes on ordinary values."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from bitparity.conformance.calling.examination import Ended, Examination, Raised
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.contract import Contract, Outputs
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.judging.judge import expected_codes, judge
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.suspects import other_layouts
from bitparity.conformance.tools.identification.answer import KernelFor, Match
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError

_LAYOUT_OPTIONS = {"codes": "code_layout", "scales": "scale_layout"}
# A candidate this wrong on ordinary data is not a near miss.
_HOPELESS_SHARE = 0.6


def candidates_for(operation: str, kernel_for: KernelFor) -> Iterator[Kernel]:
    """One for each subject and signature, in its default layouts."""
    made, refusal = 0, None
    for name in contract_names(operation):
        computes = "tensor_scale" in get_contract(name).options.values()
        for options in [{}, {"tensor_scale": "computed"}] if computes else [{}]:
            try:
                yield kernel_for(Match(name, options))
                made += 1
            except InputError as error:
                refusal = refusal or error
    if refusal and not made:
        raise refusal


def first_look(
    candidates: Sequence[Kernel], kernel_for: KernelFor
) -> tuple[dict[Kernel, float], str]:
    """The share of ordinary outputs that is wrong under each candidate whose signature fits."""
    shares: dict[Kernel, float] = {}
    problem = "Its signature fits none of them."
    calls: dict[object, tuple[Case, Outputs]] = {}
    for candidate in sorted({k.id: k for k in candidates}.values(), key=_takes_random_bits):
        # A matrix of bits where the kernel expects one scale could broadcast to gigabytes.
        if _takes_random_bits(candidate) and not all(map(_takes_random_bits, shares)):
            break
        examination = Examination(candidate, Settings())
        plan = next(examination.plans())
        key = _arguments_key(candidate), plan.plain_shape(), candidate.output_names
        try:
            if key not in calls:
                examination.caller.check_arity()
                case = examination.ordinary(plan.plain_shape(), plan.dtype)
                call = partial(examination.caller.plainly, case.inputs)
                calls[key] = case, examination.guarded(case, PLAIN, call)
            case, returned = calls[key]
        except (WrongSignature, InputError):
            continue
        except (Raised, Ended) as error:
            problem = f"It raises {error}"
            continue
        judged = set()
        for layouts in _likely_layouts(candidate.contract, case.inputs, returned):
            with suppress(WrongSignature, InputError):
                options = {**candidate.contract.options.changed(), **layouts}
                kernel = kernel_for(Match(candidate.contract.name, options))
                if kernel.id not in judged:
                    judged.add(kernel.id)
                    comparisons = judge(kernel.contract, case.inputs, returned)
                    shares[kernel] = fmean(each.mismatches / each.elements for each in comparisons)
    return {
        kernel: share for kernel, share in shares.items() if share < _HOPELESS_SHARE
    } or shares, problem


def _takes_random_bits(kernel: Kernel) -> bool:
    return any(port.name == "random_bits" for port in kernel.contract.signature.inputs)


def _arguments_key(kernel: Kernel) -> str:
    """Equal for all quantisers that take ordinary values as they are, and nothing else."""
    contract = kernel.contract
    if not isinstance(contract, Quantize) or len(contract.signature.inputs) > 1:
        return kernel.id
    return kernel.id if contract.may_refuse or contract.recipe.hadamard_signs is not None else "x"


def _likely_layouts(
    contract: Contract, inputs: Inputs, returned: Outputs
) -> Iterator[dict[str, str]]:
    """The layouts in which a quantiser's outputs come nearest to the recipe's.

    Codes and scales are tried apart, so the cost is the sum of the layouts and not their product.
    """
    if not isinstance(contract, Quantize):
        yield {}
        return
    stored = contract.signature.storage(inputs)
    readings = {
        name: dict(_readings(name, stored[name], returned[name]))
        for name in _LAYOUT_OPTIONS
        if name in returned
    }
    if not all(readings.values()):
        return
    expected = expected_codes(contract, inputs)
    choices = []
    for name, by_layout in readings.items():
        misses = {
            layout: np.count_nonzero(codes != expected[name]) for layout, codes in by_layout.items()
        }
        best = [layout for layout, count in misses.items() if count == min(misses.values())]
        # One will do where nothing fits, or where a lone row or column makes them all the same.
        is_hopeless = min(misses.values()) > _HOPELESS_SHARE * expected[name].size
        is_vector = name == "scales" and isinstance(contract.recipe.block, str)
        choices.append(
            [
                (_LAYOUT_OPTIONS[name], layout)
                for layout in (best[:1] if is_hopeless or is_vector else best)
            ]
        )
    yield from map(dict, itertools.product(*choices))


def _readings(name: str, stored: Storage, returned: Array) -> Iterator[tuple[str, Array]]:
    """An output's codes in each layout that its size allows."""
    assert stored.layout is not None
    for layout in (
        stored.layout,
        *other_layouts(stored.layout, stored.format, _LAYOUT_OPTIONS[name]),
    ):
        # Layouts that pad are for scales.
        if name == "scales" or (not layout.pads and layout.rows_lead):
            with suppress(WrongSignature, InputError):
                yield layout.name, replace(stored, layout=layout).read(name, returned)[0]
