"""Which recipe and layout does a kernel follow?"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.calling.manners import PLAIN
from bitparity.conformance.contracts.base import Contract, Outputs
from bitparity.conformance.contracts.catalogue import FAMILIES, get_contract
from bitparity.conformance.contracts.ports import Storage, WrongSignature
from bitparity.conformance.contracts.quantize import Quantize
from bitparity.conformance.diagnosis.suspect import other_layouts
from bitparity.conformance.engine import run_check
from bitparity.conformance.examination import Ended, Examination, Observation, Raised
from bitparity.conformance.inputs.plan import Case, Inputs
from bitparity.conformance.kernel import Kernel, make_kernel
from bitparity.conformance.settings import Settings
from bitparity.reference.arrays import Array
from bitparity.reference.errors import InputError, one_of
from bitparity.reports.record import Result
from bitparity.reports.text import cause_sentences, options_text, printable

_OPERATIONS = ("quantize", "cast", "decode", "pack", "unpack")
_SEPARATING_CHECKS = ("boundaries", "tiny", "nonfinite")
_LAYOUT_OPTIONS = {"codes": "code_layout", "scales": "scale_layout"}
# A candidate this wrong on ordinary data is not a near miss.
_HOPELESS_SHARE = 0.6


@dataclass(frozen=True)
class Match:
    contract: str
    options: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.contract, options_text(self.options)]))


@dataclass(frozen=True)
class Identification:
    """`matches` fit every output; if there are several, no input that was tried separates them.

    If there are none, `nearest` is the closest contract and `why_not` says how the kernel departs.
    """

    matches: list[Match]
    nearest: Match | None = None
    why_not: str = ""

    def __str__(self) -> str:
        if len(self.matches) == 1:
            return f"It follows {self.matches[0]}."
        if self.matches:
            listed = (f"  {match}" for match in self.matches)
            return "\n".join(
                ["It follows one of these, which no input that it takes separates:", *listed]
            )
        nearest = f" The nearest is {self.nearest}." if self.nearest else ""
        return printable(f"It follows no known contract.{nearest}\n{self.why_not}")

    __repr__ = __str__


def identify(
    function: Callable[..., Any], operation: str = "quantize", **keywords: Any
) -> Identification:
    """Try every recipe, format or layout of `operation`. `keywords` are as for `check`."""
    one_of("operation", operation, _OPERATIONS)

    def kernel_for(match: Match) -> Kernel:
        return make_kernel(function, match.contract, **{**match.options, **keywords})

    candidates = list(_candidates(operation, kernel_for))
    require_setup(candidates[0])
    shares, problem = _first_look(candidates, kernel_for)
    if not shares:
        return Identification([], why_not=problem)
    plausible = [kernel for kernel, share in shares.items() if share == 0]
    if survivors := _survivors(plausible):
        return Identification([_match_of(kernel) for kernel in survivors])
    nearest = plausible[:3] or [min(shares, key=shares.__getitem__)]
    explained = [_by_diagnosis(kernel, kernel_for) for kernel in nearest]
    return next((each for each in explained if each.matches), explained[0])


def _match_of(kernel: Kernel) -> Match:
    return Match(kernel.contract.name, dict(kernel.contract.options))


def _candidates(operation: str, kernel_for: Callable[[Match], Kernel]) -> Iterator[Kernel]:
    """One for each subject and signature, in its default layouts."""
    made, refusal = 0, None
    for subject in FAMILIES[operation].subjects():
        name = f"{operation}/{subject}"
        computes = "tensor_scale" in get_contract(name).defaults
        for options in [{}, {"tensor_scale": "computed"}] if computes else [{}]:
            try:
                yield kernel_for(Match(name, options))
                made += 1
            except InputError as error:
                refusal = refusal or error
    if refusal and not made:
        raise refusal


def _first_look(
    candidates: Sequence[Kernel], kernel_for: Callable[[Match], Kernel]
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
                options = {**candidate.contract.options, **layouts}
                kernel = kernel_for(Match(candidate.contract.name, options))
                if kernel.id not in judged:
                    judged.add(kernel.id)
                    comparisons = kernel.contract.judge(case.inputs, returned)
                    shares[kernel] = fmean(each.mismatches / each.elements for each in comparisons)
    return {
        kernel: share for kernel, share in shares.items() if share < _HOPELESS_SHARE
    } or shares, problem


def _takes_random_bits(kernel: Kernel) -> bool:
    return any(port.name == "random_bits" for port in kernel.contract.input_ports)


def _arguments_key(kernel: Kernel) -> str:
    """Equal for all quantisers that take ordinary values as they are, and nothing else."""
    contract = kernel.contract
    if not isinstance(contract, Quantize) or len(contract.input_ports) > 1:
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
    stored = contract.storage(inputs)
    readings = {
        name: dict(_readings(name, stored[name], contract.widened(inputs, returned)[name]))
        for name in _LAYOUT_OPTIONS
        if name in returned
    }
    if not all(readings.values()):
        return
    expected = contract.expected(inputs)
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


def _survivors(candidates: Sequence[Kernel]) -> list[Kernel]:
    """Those that fit the kernel on the hard inputs of every candidate."""
    alive = list(candidates)
    for author in candidates:
        if author not in alive:
            continue
        for observation in _hard_calls(author):
            alive = [kernel for kernel in alive if _fits(kernel, observation)]
            if author not in alive:
                break
    return (list(filter(_pads_alike, alive)) or alive) if len(alive) > 1 else alive


def _pads_alike(kernel: Kernel) -> bool:
    """Layouts that differ only in their padding show it only off the edges of their tiles."""
    examination = Examination(kernel, Settings())
    plan = next(examination.plans())
    *experts, _, columns = plan.plain_shape()
    shape = (*experts, 3 * plan.grain[0], 3 * columns + plan.grain[1])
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
    for check in _SEPARATING_CHECKS:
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
            (port.name for port in contract.input_ports),
            observation.case.inputs.values(),
            strict=False,
        )
    )
    outputs = dict(zip(kernel.output_names, observation.outputs.values(), strict=True))
    try:
        return not contract.refuses(inputs) and not any(
            each.mismatches for each in contract.judge(inputs, outputs)
        )
    except (WrongSignature, InputError):
        return False


def _by_diagnosis(kernel: Kernel, kernel_for: Callable[[Match], Kernel]) -> Identification:
    """Follows the conventions that the diagnosis names, for as long as it names any."""
    match = _match_of(kernel)
    for _ in range(4):
        failed = _first_failure(kernel)
        if failed is None:
            return Identification([match])
        cause = failed.failure and failed.failure.cause
        if not cause or cause.kind != "convention":
            break
        options = {**match.options, **cause.declare}
        kernel = kernel_for(Match(options.pop("contract", match.contract), options))
        match = _match_of(kernel)
    why_not = (
        " ".join(cause_sentences(cause, failed))
        if cause and failed
        else failed.reason
        if failed
        else ""
    )
    return Identification([], match, why_not)


def _first_failure(kernel: Kernel) -> Result | None:
    checks = [
        "values",
        *(check for check in _SEPARATING_CHECKS if check in kernel.contract.value_checks),
    ]
    results = (run_check(kernel, check, Settings()).result for check in checks)
    return next((result for result in results if result.failed), None)
