"""From a check's mismatches to their cause, or to "unexplained".

First come experiments on the kernel's conduct, then changes to the reference, then patterns in
whatever is left. A part is reported only if it accounts for some of the check's own mismatches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from bitparity.conformance.calling.examination import Examination, Observation
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.diagnosis.conduct import explain_conduct
from bitparity.conformance.diagnosis.evidence import Call, Finding, observe_all, total
from bitparity.conformance.diagnosis.patterns import WHOLE_PATTERNS, find_patterns
from bitparity.conformance.diagnosis.search import Found, Theory, search
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.reference.base.arrays import DType
from bitparity.reports.model.record import Cause

# A cause that leaves more than half unexplained is likelier a coincidence than a lead.
_LEAST_SHARE = 0.5
_ALTERNATIVES_SHOWN = 3


@dataclass(frozen=True)
class Diagnosis:
    """`example` is the call to shrink. `theory` is set if it reproduces that call's outputs.

    `loose` are the parts of the cause that say where the kernel is wrong, but not what it gives.
    """

    cause: Cause
    example: Observation
    theory: Theory | None = None
    loose: tuple[str, ...] = ()

    def covers(self, observation: Observation) -> bool:
        return self.theory is None or not self.theory.wrong(Call(observation))


class _Account(NamedTuple):
    """The best theory, the patterns in what it leaves, and how much neither explains."""

    found: Found
    patterns: list[Finding]
    left: int


class _Search(NamedTuple):
    best: Found
    was_complete: bool
    dtypes: set[DType]


# One fault usually fails several checks, which can share their work.
_SEARCHES: WeakKeyDictionary[Claim, _Search] = WeakKeyDictionary()
_STANDARD_CALLS: WeakKeyDictionary[Claim, dict[DType, list[Observation]]] = WeakKeyDictionary()


def diagnose(examination: Examination) -> Diagnosis:
    own = [Call(each) for each in examination.failing]
    # The first is shown, so it should be small, and in a mode that can be shrunk.
    own.sort(key=lambda call: (not call.observation.mode.shrinks, call.case.main.size > 1 << 17))
    examined = sum(call.observation.mismatches for call in own)
    conduct = explain_conduct(examination, own) if examination.can_call else []
    loose = tuple(each.id for each in conduct if each.id == "out-of-bounds-write")
    if not (failing := [call for call in own if call.unexplained()]):
        return Diagnosis(_cause(conduct, examined, examined), own[0].observation, loose=loose)

    further = _further_calls(examination, failing) if examination.can_call else examination.recorded
    calls = [*own, *map(Call, examination.passing[:8]), *(Call(o, own=False) for o in further)]
    (theory, _, rivals), patterns, left = _account(examination.kernel, own, calls)
    parts: list[Finding | Suspect] = [*conduct, *_suspects_needed(theory, own), *patterns]
    cause = _cause(parts, examined - left, examined, rivals)
    loose += tuple(each.id for each in patterns)
    reproduced = next((call for call in own if not call.explained and not theory.wrong(call)), None)
    if reproduced and cause.kind != "unexplained":
        return Diagnosis(cause, reproduced.observation, theory, loose)
    return Diagnosis(cause, own[0].observation, loose=loose)


def _further_calls(examination: Examination, failing: Sequence[Call]) -> list[Observation]:
    """Calls on inputs that tell suspects apart, whichever check failed.

    Without them, a check that feeds only zeros would blame zeros for a kernel that is always wrong.
    """
    contract, made = examination.contract, _STANDARD_CALLS.get(examination.kernel, {})
    plan = replace(examination.plan_for(failing[0].case), profile=PROFILES["quick"], nonfinite=True)
    if plan.dtype not in made:
        own = shapes_for(contract, plan)
        cases = [examination.ordinary(own.taller(times), plan.dtype) for times in (1, 2)]
        for check in EDGE_CHECKS:
            if check in contract.value_checks and not examination.skips(check):
                cases += contract.cases(check, plan)
        made[plan.dtype] = observe_all(examination, cases)
        # Only the latest kernel's are kept, since its checks run one after another.
        _STANDARD_CALLS.clear()
        _STANDARD_CALLS[examination.kernel] = made
    # Ordinary values in the shapes that failed tell a fault of place from one of value.
    crafted = (call.case.inputs for call in failing if not call.case.is_ordinary)
    shapes = list(dict.fromkeys(map(contract.signature.shape_of, crafted)))[:3]
    ordinary = [examination.ordinary(shape, plan.dtype) for shape in shapes]
    return made[plan.dtype] + observe_all(examination, ordinary)


def _account(kernel: Claim, own: Sequence[Call], calls: Sequence[Call]) -> _Account:
    def under(found: Found) -> _Account:
        left = total(map(found.theory.wrong, own))
        patterns = find_patterns(kernel.contract, found.theory, calls) if left else []
        return _Account(found, patterns, 0 if patterns else left)

    dtypes = {call.case.main.dtype for call in calls if not call.own}
    earlier = _SEARCHES.get(kernel)
    if earlier and earlier.dtypes == dtypes and not any(map(earlier.best.theory.contradicts, own)):
        account = under(earlier.best)
        if not account.left or not earlier.was_complete:
            return account
    account = under(search(kernel.contract, calls))
    if account.found.left and account.found.theory.suspects:
        # One pattern that holds everything beats a suspect that needs help.
        bare = under(Found(Theory(kernel.contract), 0))
        if len(bare.patterns) == 1 and bare.patterns[0].id in WHOLE_PATTERNS:
            account = bare
    _SEARCHES[kernel] = _Search(account.found, not account.left, dtypes)
    return account


def _suspects_needed(theory: Theory, own: Sequence[Call]) -> list[Suspect]:
    """Those without which the check's own calls would keep more mismatches."""
    if not theory.suspects:
        return []
    first, *second = theory.suspects
    with_none, with_all = total(map(Call.unexplained, own)), total(map(theory.wrong, own))
    with_first = total(map(Theory(first.contract, (first,)).wrong, own)) if second else with_all
    needed = [first] if with_first != with_none and with_all < with_none else []
    return needed + second if with_all < min(with_first, with_none) else needed


def _cause(
    parts: Sequence[Finding | Suspect], explained: int, examined: int, rivals: Sequence[Theory] = ()
) -> Cause:
    if not parts or explained < _LEAST_SHARE * examined:
        text = "unexplained; no other convention and no known fault gives this output"
        return Cause(id="unexplained", kind="unexplained", text=text, examined=examined)
    alternatives = [", and ".join(each.text for each in rival.suspects) for rival in rivals]
    return Cause(
        id="+".join(part.id for part in parts),
        kind="convention" if all(part.kind == "convention" for part in parts) else "fault",
        text="; and ".join(part.text for part in parts),
        explained=explained,
        examined=examined,
        declare={key: value for part in parts for key, value in part.declare.items()},
        alternatives=alternatives[:_ALTERNATIVES_SHOWN],
    )
