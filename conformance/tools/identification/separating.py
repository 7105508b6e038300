"""Telling apart the candidates that agree on ordinary values."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from bitparity.conformance.calling.examination import Examination, Observation, Raised
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.judge import judge
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.reference.base.errors import InputError


def survivors_of(candidates: Sequence[Kernel]) -> list[Kernel]:
    """Those that fit the kernel on the hard inputs of every candidate."""
    alive = list(candidates)
    for author in candidates:
        if author not in alive:
            continue
        for observation in _hard_calls(author):
            alive = [kernel for kernel in alive if _fits(kernel, observation)]
            if author not in alive:
                break
    # An approximate step's range holds the exact result too, so an exact fit says more.
    alive = [kernel for kernel in alive if not _is_approximate(kernel)] or alive
    return (list(filter(_pads_alike, alive)) or alive) if len(alive) > 1 else alive


def _is_approximate(kernel: Kernel) -> bool:
    return isinstance(kernel.contract, Quantize) and kernel.contract.recipe.approximate


def _pads_alike(kernel: Kernel) -> bool:
    """Layouts that differ only in their padding show it only off the edges of their tiles."""
    examination = Examination(kernel, Settings())
    plan = next(examination.plans())
    *experts, _, columns = plan.plain_shape()
    shape = (*experts, 3 * plan.shape_multiple[0], 3 * columns + plan.shape_multiple[1])
    try:
        return not examination.observe(examination.ordinary(shape, plan.dtype)).mismatches
    except Raised:
        return True
    except WrongSignature:
        return False


def _hard_calls(kernel: Kernel) -> Iterator[Observation]:
    examination = Examination(kernel, Settings())
    # Two layouts can agree on a matrix that is one tile wide.
    plan = next(examination.plans())
    *leading, columns = plan.plain_shape()
    with suppress(Raised, WrongSignature):
        yield examination.observe(examination.ordinary((*leading, 3 * columns), plan.dtype))
    for check in EDGE_CHECKS:
        if check in kernel.contract.value_checks and check not in kernel.skip:
            for plan in examination.plans():
                for case in kernel.contract.cases(check, plan):
                    with suppress(Raised, WrongSignature):
                        yield examination.observe(case)


def _fits(kernel: Kernel, observation: Observation) -> bool:
    contract = kernel.contract
    # An encode scale and a decode scale go by other names, in the same position.
    inputs = dict(
        zip(
            (contract.signature.input_names),
            observation.case.inputs.values(),
            strict=False,
        )
    )
    outputs = dict(zip(kernel.output_names, observation.outputs.values(), strict=True))
    try:
        return not contract.refuses(inputs) and not any(
            each.mismatches for each in judge(contract, inputs, outputs)
        )
    except (WrongSignature, InputError):
        return False
