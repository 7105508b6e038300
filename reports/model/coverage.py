"""What a verdict does not cover, apart from what never applied."""

from collections.abc import Iterable, Sequence

from bitparity.reference.base.counting import counted
from bitparity.reports.model.record import Record, Result

_NO_GPU, _NO_TENSORS, _NO_VIEWS = "it needs a GPU", "no tensors were given", "copies of its inputs"


def is_inapplicable(result: Result) -> bool:
    """Nothing is missing without this check. A reason that is not known here counts as a gap."""
    has_no_views = result.check == "strides" and result.reason.endswith(_NO_VIEWS)
    return result.status == "skip" and (result.reason == _NO_TENSORS or has_no_views)


def needs_gpu(result: Result) -> bool:
    return result.status == "skip" and result.reason == _NO_GPU


def gaps_of(result: Result) -> list[str]:
    """Why the check, or a part of it, was not tried."""
    if result.status == "skip":
        return [] if is_inapplicable(result) else [result.reason]
    if result.status == "unsupported" and not any("refuses" in each for each in result.left_out):
        return ["the kernel refuses some inputs", *result.left_out]
    return result.left_out


def is_idle(result: Result) -> bool:
    """The check compared nothing, and found nothing wrong."""
    return result.status == "skip" or (result.status == "unsupported" and not result.elements)


def inapplicable(results: Sequence[Result]) -> str:
    checks = _by_reason((r.reason, r.check) for r in results if is_inapplicable(r))
    return "; ".join(f"{', '.join(dict.fromkeys(own))} ({why})" for why, own in checks.items())


def gaps(results: Sequence[Result]) -> list[str]:
    """One line for each reason, those of whole checks first."""
    has_one_kernel = len({result.kernel_id for result in results}) == 1
    lines = []
    for is_whole, extent in ((True, ""), (False, ", in part")):
        chosen = (result for result in results if is_idle(result) == is_whole)
        for why, checks in _by_reason((why, r.check) for r in chosen for why in gaps_of(r)).items():
            count = "" if has_one_kernel else f" ({counted(len(checks), 'check')})"
            lines.append(f"{', '.join(dict.fromkeys(checks))}{count}{extent}: {why}")
    if withheld := {result.kernel_id for result in results if "outputs" in result.declarations}:
        kernels = counted(len(withheld), "kernel does", "kernels do")
        lines.append(f"outputs that {kernels} not return")
    return lines


def _by_reason(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    checks: dict[str, list[str]] = {}
    for why, check in pairs:
        checks.setdefault(why, []).append(check)
    return checks


def not_run(record: Record) -> list[str]:
    """The checks that have no result at all."""
    lines, scope = [], record.scope
    if scope and scope.selected > len(record.results):
        where = "in other shards" if record.shards and record.complete else "with no result"
        lines.append(f"{counted(scope.selected - len(record.results), 'selected check')} {where}")
    if scope and scope.deselected:
        by = f" by -k {scope.pattern}" if scope.pattern else ""
        lines.append(f"{counted(scope.deselected, 'check was', 'checks were')} left out{by}")
    return lines
