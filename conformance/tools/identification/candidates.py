"""The contracts that a kernel might follow, tried on ordinary values and then on hard ones."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from bitparity.conformance.calling.examination import Ended, Examination, Observation, Raised
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.contract import EDGE_CHECKS, Contract, Outputs
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.judging.judge import expected_codes, judge
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.conformance.ops.quantize.block_scaled import LAYOUT_OPTIONS
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.suspects import other_layouts
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reports.views.text import options_text

# A candidate this wrong on ordinary data is not a near miss.
_HOPELESS_SHARE = 0.6
# It holds several of any usual block.
_WIDE_SHAPE = (512, 1024)


@dataclass(frozen=True)
class Match:
    contract: str
    options: dict[str, Any]

    @staticmethod
    def of(kernel: Kernel) -> "Match":
        return Match(kernel.contract.name, kernel.contract.options.changed())

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.contract, options_text(self.options)]))


# Makes the function under test claim a contract.
KernelFor = Callable[[Match], Kernel]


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


def in_its_blocks(candidates: Sequence[Kernel], kernel_for: KernelFor) -> Iterator[Kernel]:
    """All of them, and more in the blocks that the shape of the kernel's scales shows.

    A recipe gets those blocks only if none with the same elements has them already.
    """
    yield from candidates
    cell = next(filter(None, map(_cell_of, _one_of_each_signature(candidates))), None)
    if cell is None:
        return
    rows, columns = cell
    options = {"block": cell if min(cell) > 1 else max(cell), "axis": -2 if columns == 1 else -1}
    quantizers = [(k, k.contract) for k in candidates if isinstance(k.contract, Quantize)]

    def kind(contract: Quantize) -> object:
        return contract.recipe.element, bool(contract.way_state)

    taken = {kind(contract) for _, contract in quantizers if contract.block == (rows, columns)}
    for kernel, contract in quantizers:
        is_alike = isinstance(contract.recipe.block, tuple if min(cell) > 1 else int)
        if is_alike and kind(contract) not in taken:
            with suppress(InputError):
                yield kernel_for(Match(contract.name, Match.of(kernel).options | options))


def _one_of_each_signature(candidates: Sequence[Kernel]) -> list[Kernel]:
    plain = (each for each in reversed(candidates) if not _takes_random_bits(each))
    return list({str(each.contract.signature): each for each in plain}.values())


def _cell_of(candidate: Kernel) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if they are less than a whole row or column."""
    examination = Examination(candidate, Settings())
    with suppress(WrongSignature, InputError, Raised, Ended):
        examination.caller.check_arity()
        case = examination.ordinary(_WIDE_SHAPE, next(examination.plans()).dtype)
        returned = examination.guarded(
            case, PLAIN, partial(examination.caller.plainly, case.inputs)
        )
        shape = np.shape(returned.get("scales", 0))
        if len(shape) == 2 and min(shape) > 1 and not np.mod(_WIDE_SHAPE, shape).any():
            return _WIDE_SHAPE[0] // shape[0], _WIDE_SHAPE[1] // shape[1]
    return None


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
    near = {kernel: share for kernel, share in shares.items() if share < _HOPELESS_SHARE}
    return near or shares, problem


def _takes_random_bits(kernel: Kernel) -> bool:
    return "random_bits" in kernel.contract.signature.input_names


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
        for name in LAYOUT_OPTIONS
        if name in returned
    }
    if not all(readings.values()):
        return
    expected, choices = expected_codes(contract, inputs), {}
    for name, by_layout in readings.items():
        misses = {
            key: np.count_nonzero(codes != expected[name]) for key, codes in by_layout.items()
        }
        best = [layout for layout, count in misses.items() if count == min(misses.values())]
        # One will do where nothing fits, or where a lone row or column makes them all the same.
        is_hopeless = min(misses.values()) > _HOPELESS_SHARE * expected[name].size
        is_vector = name == "scales" and isinstance(contract.recipe.block, str)
        choices[LAYOUT_OPTIONS[name]] = best[:1] if is_hopeless or is_vector else best
    for layouts in itertools.product(*choices.values()):
        yield dict(zip(choices, layouts, strict=True))


def _readings(name: str, stored: Storage, returned: Array) -> Iterator[tuple[str, Array]]:
    """An output's codes in each layout that its size allows."""
    assert stored.layout is not None
    others = other_layouts(stored.layout, stored.format, LAYOUT_OPTIONS[name])
    for layout in (stored.layout, *others):
        # Layouts that pad are for scales.
        if name == "scales" or (not layout.pads and layout.rows_lead):
            with suppress(WrongSignature, InputError):
                yield layout.name, replace(stored, layout=layout).read(name, returned)[0]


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
    given = observation.case.inputs.values()
    inputs = dict(zip(contract.signature.input_names, given, strict=False))
    outputs = dict(zip(kernel.output_names, observation.outputs.values(), strict=True))
    try:
        return not contract.refuses(inputs) and not any(
            each.mismatches for each in judge(contract, inputs, outputs)
        )
    except (WrongSignature, InputError):
        return False
