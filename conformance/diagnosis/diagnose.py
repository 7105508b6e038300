"""From a check's mismatches to their cause, or to "unexplained".

First come experiments on the kernel's conduct, then changes to the reference, then patterns in
whatever is left. A part is reported only if it accounts for some of the check's own mismatches.
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from bitparity.conformance.calling.examination import Examination, Observation
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.diagnosis.accounts import FEW, MOST, Account, Inquiry
from bitparity.conformance.diagnosis.conduct import explain_conduct
from bitparity.conformance.diagnosis.evidence import Call, Finding, observe_all, total
from bitparity.conformance.diagnosis.observations import by_size, observations
from bitparity.conformance.diagnosis.search import Theory
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.reference.base.arrays import DType
from bitparity.reports.model.record import Cause

# Among hundreds of faults, one will resemble the true one. It must leave no more than this.
_MOST_LEFT_BY_A_FAULT = 1 / 8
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


# One fault usually fails several checks, which can share these calls.
_STANDARD_CALLS: WeakKeyDictionary[Claim, dict[DType, list[Observation]]] = WeakKeyDictionary()


def diagnose(examination: Examination) -> Diagnosis:
    try:
        return _diagnose(examination)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # The kernel has failed whatever becomes of the search, and that verdict must not be lost.
        cause = _cause([], 0, sum(each.mismatches for each in examination.failing))
        where = traceback.extract_tb(error.__traceback__)[-1].name
        cause.details = [f"The search broke off on an error of bitparity's in {where}: {error!r}."]
        return Diagnosis(cause, examination.failing[0])


def _diagnose(examination: Examination) -> Diagnosis:
    own = [Call(each) for each in examination.failing]
    # The first is shown, so it should be small, and in a mode that can be shrunk.
    own.sort(key=lambda call: (not call.observation.mode.shrinks, call.case.main.size > 1 << 17))
    examined = sum(call.observation.mismatches for call in own)
    conduct = explain_conduct(examination, own) if examination.can_call else []
    loose = tuple(each.id for each in conduct if each.id == "out-of-bounds-write")
    failing = [call for call in own if call.unexplained()]
    shown = examined - total(map(Call.unexplained, failing))
    by_conduct = Diagnosis(_cause(conduct, shown, examined), own[0].observation, loose=loose)
    if not failing:
        return by_conduct

    further = _further_calls(examination, failing) if examination.can_call else examination.recorded
    calls = [*own, *map(Call, examination.passing[:8]), *(Call(o, own=False) for o in further)]
    inquiry = Inquiry(examination, own, calls)
    account = inquiry.best_account()
    (theory, _, rivals, _), patterns, left = account[:3]
    parts: list[Finding | Suspect] = [*conduct, *_suspects_needed(theory, own), *patterns]
    cause = _cause(parts, examined - left, examined, rivals)
    if not parts or not _is_supported(account, parts, examined):
        if shown >= MOST * examined:
            return by_conduct
        guess, cause = cause, _cause([], 0, examined)
        was_cut_short = account.found.was_cut_short
        cause.details = observations(inquiry.as_they_are, examination.can_call, was_cut_short)
        if guess.explained >= MOST * examined:
            share = f"{guess.explained:,} of {examined:,}"
            cause.details.append(f"A guess that explains only {share}: {guess.text}.")
    elif patterns and not patterns[0].id.startswith(("later", "partial")):
        cause.details = list(by_size(account.leftovers))
    loose += tuple(each.id for each in patterns)
    reproduced = next((call for call in own if not call.explained and not theory.wrong(call)), None)
    if reproduced and cause.kind != "unexplained":
        return Diagnosis(cause, reproduced.observation, theory, loose)
    return Diagnosis(cause, own[0].observation, loose=loose)


def _is_supported(account: Account, parts: Sequence[Finding | Suspect], examined: int) -> bool:
    if account.mends_first_stage is not None:
        return account.mends_first_stage
    if account.left <= _MOST_LEFT_BY_A_FAULT * examined:
        return True
    # A convention is tried before it is advised, and a finding rests on an experiment or a pattern.
    is_guessed = any(isinstance(each, Suspect) and not each.declare for each in parts)
    # Hard values may well meet a second fault.
    plain = [each for each in account.leftovers if each.is_ordinary]
    before, after = total(each.call.unexplained() for each in plain), total(e.wrong for e in plain)
    return account.left <= MOST * examined and (not is_guessed or after < FEW * before)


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


def _suspects_needed(theory: Theory, own: Sequence[Call]) -> list[Suspect]:
    """Those that make a difference to the check's own calls, each given those before it."""
    if not theory.suspects:
        return []
    suspects = theory.suspects
    shorter = (Theory(each.contract, suspects[: n + 1]) for n, each in enumerate(suspects[:-1]))
    left = [
        total(map(Call.unexplained, own)),
        *(total(map(t.wrong, own)) for t in (*shorter, theory)),
    ]
    needed = (each for n, each in enumerate(suspects) if left[n + 1] != left[n])
    return list(needed) if left[-1] < left[0] else []


def _cause(
    parts: Sequence[Finding | Suspect], explained: int, examined: int, rivals: Sequence[Theory] = ()
) -> Cause:
    if not parts:
        text = "unexplained; no other convention and no known fault gives this output"
        return Cause(id="unexplained", kind="unexplained", text=text, examined=examined)
    alternatives = [", and ".join(each.text for each in rival.suspects) for rival in rivals]
    return Cause(
        id="+".join(part.id for part in parts),
        kind="convention" if all(part.kind == "convention" for part in parts) else "fault",
        text="; and ".join(dict.fromkeys(part.text for part in parts)),
        explained=explained,
        examined=examined,
        declare={key: value for part in parts for key, value in part.declare.items()},
        alternatives=alternatives[:_ALTERNATIVES_SHOWN],
    )
