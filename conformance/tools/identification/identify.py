"""From a first look, through hard inputs, to the diagnosis if nothing fits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.calling.examination import Ended, Examination, Raised
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.engine.settling import settle
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.tools.identification.accumulations import accumulations_of
from bitparity.conformance.tools.identification.candidates import (
    KernelFor,
    Match,
    candidates_for,
    first_look,
    in_its_blocks,
    survivors_of,
)
from bitparity.reference.base.errors import one_of
from bitparity.reports.model.record import Result
from bitparity.reports.views.text import describe, printable

_OPERATIONS = ("quantize", "cast", "decode", "pack", "unpack")
_GEMMS = ("gemm", "gemm/fp8", "gemm/weight_only", "gemm/block_scaled")


@dataclass(frozen=True)
class Identification:
    """What `identify` found. Print it for a summary.

    `matches` fit every output; if there are several, no input that was tried separates them.

    If there are none, `nearest` is the closest contract and `why_not` has the smallest input
    on which the kernel departs from it, and the cause.
    `sums` describes a GEMM's accumulation, and `way` how it evaluates a family of recipes.
    """

    matches: list[Match]
    nearest: Match | None = None
    why_not: str = ""
    sums: str = ""
    way: str = ""

    def __str__(self) -> str:
        sums = self.sums and f"Its sums: {self.sums}."
        return "\n".join(filter(None, [self._verdict(), sums, self.way]))

    def _verdict(self) -> str:
        if len(self.matches) == 1:
            return f"It follows {self.matches[0]}."
        if self.matches:
            listed = "".join(f"\n  {match}" for match in self.matches)
            return f"It follows one of these, which no input that it takes separates:{listed}"
        nearest = f" The nearest is {self.nearest}." if self.nearest else ""
        return printable(f"It follows no known contract.{nearest}\n{self.why_not}")

    __repr__ = __str__


def identify(
    function: Callable[..., Any], operation: str = "quantize", **keywords: Any
) -> Identification:
    """Find which recipe, format or layout of `operation` a kernel follows, by trying each.

    `keywords` are as for `check`.

    For a GEMM contract it is the accumulations that are tried; "gemm" means "gemm/fp8".
    """
    one_of("operation", operation, (*_OPERATIONS, *_GEMMS))

    def kernel_for(match: Match) -> Kernel:
        return make_kernel(function, match.contract, **{**match.options, **keywords})

    if operation in _GEMMS:
        name = "gemm/fp8" if operation == "gemm" else operation
        return _gemm(kernel_for(Match(name, {})), kernel_for)
    candidates = list(candidates_for(operation, kernel_for))
    require_setup(candidates[0])
    if operation == "quantize" and keywords.keys().isdisjoint({"block", "axis"}):
        candidates = list(in_its_blocks(candidates, kernel_for))
    shares, problem = first_look(candidates, kernel_for)
    if not shares:
        return Identification([], why_not=problem)
    fitting = [kernel for kernel, share in shares.items() if share == 0]
    families = list(filter(_is_family, fitting))
    plausible = [kernel for kernel in fitting if kernel not in families]
    if survivors := survivors_of(plausible):
        return Identification([Match.of(kernel) for kernel in survivors])
    for kernel in families:
        if _first_failure(kernel) is None:
            return Identification([Match.of(kernel)], way=_way_of(kernel))
    nearest = plausible[:3] or families[:1] or [min(shares, key=shares.__getitem__)]
    explained = [_by_diagnosis(kernel, kernel_for) for kernel in nearest]
    return next((each for each in explained if each.matches), explained[0])


def _is_family(kernel: Kernel) -> bool:
    return isinstance(kernel.contract, Quantize) and kernel.contract.way_state is not None


def _way_of(kernel: Kernel) -> str:
    examination = Examination(kernel, Settings())
    settle(examination)
    contract = examination.contract
    return contract.way_state.note if isinstance(contract, Quantize) and contract.way_state else ""


def _gemm(kernel: Kernel, kernel_for: KernelFor) -> Identification:
    def by_models(match: Match) -> Identification | None:
        declarations, sums = accumulations_of(kernel_for(match))
        claims = (kernel_for(Match(match.contract, match.options | each)) for each in declarations)
        return Identification(list(map(Match.of, claims)), sums=sums) if declarations else None

    require_setup(kernel)
    try:
        Examination(kernel, Settings()).caller.check_arity()
        if found := by_models(Match.of(kernel)):
            return found
    except WrongSignature as error:
        return Identification([], why_not=kernel.wrong_signature(error))
    except (Raised, Ended) as error:
        return Identification([], why_not=f"It raises {error}")
    # Another convention, such as where a scale is applied, hides the accumulation.
    found = _by_diagnosis(kernel, kernel_for)
    if not found.matches:
        return found
    is_amended = found.matches[0] != Match.of(kernel)
    unmodelled = replace(found, sums="within their bound, but no model gives their bits")
    return (is_amended and by_models(found.matches[0])) or unmodelled


def _by_diagnosis(kernel: Kernel, kernel_for: KernelFor) -> Identification:
    """Follows the conventions that the diagnosis names, for as long as it names any."""
    why_not = ""
    for _ in range(4):
        failed = _first_failure(kernel)
        if failed is None:
            return Identification([Match.of(kernel)], way=_way_of(kernel))
        cause = failed.failure.cause if failed.failure else None
        why_not = describe(failed)
        if not cause or cause.kind != "convention":
            break
        options = {**kernel.contract.options.changed(), **cause.declare}
        kernel = kernel_for(Match(options.pop("contract", kernel.contract.name), options))
    return Identification([], Match.of(kernel), why_not)


def _first_failure(kernel: Kernel) -> Result | None:
    edges = (check for check in EDGE_CHECKS if check in kernel.contract.value_checks)
    results = (run_check(kernel, check, Settings()).result for check in ("values", *edges))
    return next((result for result in results if result.failed), None)
