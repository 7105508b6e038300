"""From a check's mismatches to their cause, or to "unexplained".

First come experiments on the kernel's conduct, then changes to the reference, then patterns in
whatever is left. A part is reported only if it accounts for some of the check's own mismatches.
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from bitparity.conformance.calling.examination import Examination, Observation
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.diagnosis.addressing import misaddressed
from bitparity.conformance.diagnosis.conduct import explain_conduct
from bitparity.conformance.diagnosis.evidence import Call, Finding, observe_all, total
from bitparity.conformance.diagnosis.excerpts import has_depth
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.diagnosis.observations import by_size, observations
from bitparity.conformance.diagnosis.overruns import overrun
from bitparity.conformance.diagnosis.patterns import find_patterns, is_one_patch
from bitparity.conformance.diagnosis.permutations import misread
from bitparity.conformance.diagnosis.relations import first_wrong_output
from bitparity.conformance.diagnosis.search import Found, Theory, search, search_edits
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.reference.base.arrays import DType
from bitparity.reports.model.record import Cause

# A cause that leaves more than half unexplained is likelier a coincidence than a lead.
_LEAST_SHARE = 0.5
# Among hundreds of faults, one will resemble the true one. It must leave no more than this.
_MOST_LEFT_BY_A_FAULT, _FEW = 1 / 8, 1 / 64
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
    """The best theory, the patterns in what it leaves, and how much neither explains.

    `mends_first_stage` is set if nothing is left of a first stage that was mostly wrong, and False
    if most of that is.
    """

    found: Found
    patterns: list[Finding]
    left: int
    leftovers: list[Leftover]
    mends_first_stage: bool | None


class _Search(NamedTuple):
    best: Found
    was_complete: bool
    # It left even ordinary values unexplained.
    was_in_vain: bool
    dtypes: set[DType]


# One fault usually fails several checks, which can share their work.
_SEARCHES: WeakKeyDictionary[Claim, _Search] = WeakKeyDictionary()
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
    account = _account(examination, own, calls)
    (theory, _, rivals, _), patterns, left = account[:3]
    parts: list[Finding | Suspect] = [*conduct, *_suspects_needed(theory, own), *patterns]
    cause = _cause(parts, examined - left, examined, rivals)
    if not parts or not _is_supported(account, parts, examined):
        if shown >= _LEAST_SHARE * examined:
            return by_conduct
        guess, cause = cause, _cause([], 0, examined)
        bare = [Leftover.of(Theory(examination.contract), call) for call in calls]
        cause.details = observations(bare, examination.can_call, account.found.was_cut_short)
        if guess.explained >= _LEAST_SHARE * examined:
            share = f"{guess.explained:,} of {examined:,}"
            cause.details.append(f"A guess that explains only {share}: {guess.text}.")
    elif patterns and not patterns[0].id.startswith(("later", "partial")):
        cause.details = list(by_size(account.leftovers))
    loose += tuple(each.id for each in patterns)
    reproduced = next((call for call in own if not call.explained and not theory.wrong(call)), None)
    if reproduced and cause.kind != "unexplained":
        return Diagnosis(cause, reproduced.observation, theory, loose)
    return Diagnosis(cause, own[0].observation, loose=loose)


def _is_supported(account: _Account, parts: Sequence[Finding | Suspect], examined: int) -> bool:
    if account.mends_first_stage is not None:
        return account.mends_first_stage
    if account.left <= _MOST_LEFT_BY_A_FAULT * examined:
        return True
    # A convention is tried before it is advised, and a finding rests on an experiment or a pattern.
    is_guessed = any(isinstance(each, Suspect) and not each.declare for each in parts)
    # Hard values may well meet a second fault.
    plain = [each for each in account.leftovers if each.is_ordinary]
    before, after = total(each.call.unexplained() for each in plain), total(e.wrong for e in plain)
    return account.left <= _LEAST_SHARE * examined and (not is_guessed or after < _FEW * before)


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


def _account(examination: Examination, own: Sequence[Call], calls: Sequence[Call]) -> _Account:
    kernel = examination.kernel
    nothing = Found.nothing(kernel.contract, calls)
    as_they_are = [Leftover.of(nothing.theory, call) for call in calls]
    stage = _mostly_wrong_stage(as_they_are)

    def under(found: Found) -> _Account:
        leftovers = [Leftover.of(found.theory, call) for call in calls]
        mine = [each for each in leftovers if each.call in own]
        patterns, rest = list[Finding](), [each.wrong for each in mine]
        if total(rest):
            patterns, held = _patterns(examination, found.theory, leftovers)
            rest = [{n: mask for n, mask in each.items() if n not in held} for each in rest]
        before, after = (
            total({stage: each[stage]} for each in masks if stage in each)
            for masks in (map(Call.unexplained, own), rest)
        )
        mends = None if not before or 0 < after <= _LEAST_SHARE * before else not after
        return _Account(found, patterns, total(rest), leftovers, mends)

    dtypes = {call.case.main.dtype for call in calls if not call.own}
    fails_plainly = any(each.is_ordinary and each.wrong for each in as_they_are)
    if earlier := _SEARCHES.get(kernel):
        holds = not any(map(earlier.best.theory.contradicts, own))
        if fails_plainly and earlier.was_in_vain:
            # What was not found on ordinary values of one dtype will not be on those of another.
            return under(earlier.best if holds else nothing)
        if holds and earlier.dtypes == dtypes:
            account = under(earlier.best)
            if not account.left or not earlier.was_complete:
                return account
    if has_depth(kernel.contract) and is_one_patch(as_they_are):
        # Every suspect of a product changes whole rows or columns, and each costs much to try.
        return under(nothing)
    best_edit = cache(partial(search_edits, kernel.contract, calls))

    def needs_several() -> bool:
        """To combine suspects costs far more than to try the edits."""
        return not (fails_plainly and best_edit().left <= _FEW * nothing.left)

    account = under(search(kernel.contract, calls, needs_several))
    suspects, cut_short = account.found.theory.suspects, account.found.was_cut_short
    is_declarable = not (account.left or account.patterns) and all(s.declare for s in suspects)
    if account.found.left and suspects and not is_declarable:
        # A suspect that needs a pattern's help loses to a pattern that needs none.
        bare = under(nothing)
        ids, bare_ids = ({each.id for each in a.patterns} for a in (account, bare))
        is_whole = any(each.is_whole for each in bare.patterns)
        is_enough = bare_ids and (is_whole or bare_ids <= ids)
        if (is_enough and bare.left <= account.left) or account.mends_first_stage is False:
            account = bare._replace(found=nothing._replace(was_cut_short=cut_short))
    elif is_declarable and suspects and account.found.theory.only_widens(own[0]):
        # No convention begins at some row. Zeros can hide all else that is wrong from there on.
        bare = under(nothing)
        account = bare if any(p.id.startswith("later-") for p in bare.patterns) else account
    found = account.found
    if _is_vague(account, own, stage):
        edit = best_edit()
        # One edit is likelier than several suspects, but a listed one says more.
        is_better = edit.left < found.left + (len(found.theory.suspects) > 1)
        if edit.theory.suspects and is_better and (edited := under(edit)).left <= account.left:
            is_sharper = edited.left < account.left or not _is_vague(edited, own, stage)
            account = edited if is_sharper else account
    elif _has_look_alikes(found, calls) and best_edit().left <= found.left:
        account = account._replace(found=_with_edit(found, best_edit()))
    was_in_vain = account.left > 0 and any(e.is_ordinary and e.wrong for e in account.leftovers)
    _SEARCHES[kernel] = _Search(account.found, not account.left, was_in_vain, dtypes)
    return account


def _is_vague(account: _Account, own: Sequence[Call], stage: str) -> bool:
    """Whether one edit could do better. `stage` is set if most ordinary outputs are wrong."""
    suspects = account.found.theory.suspects
    is_contrived = len(suspects) > 1 and not all(each.declare for each in suspects)
    only_describes = stage and any(not each.is_whole for each in account.patterns)
    is_partial = account.left > _FEW * total(map(Call.unexplained, own))
    return bool(is_contrived or only_describes or is_partial)


def _has_look_alikes(found: Found, calls: Sequence[Call]) -> bool:
    """A shifted input does what a shift at a later step does; a wide range holds small faults."""
    suspects = found.theory.suspects
    if len(suspects) == 1 and "-along-" in suspects[0].id:
        return True
    call = next((each for each in calls if each.unexplained() and each.case.is_ordinary), None)
    return bool(call and not found.theory.wrong(call) and found.theory.only_widens(call))


def _with_edit(found: Found, edit: Found) -> Found:
    """Both explain the outputs. A rounding says what the kernel does that a convention allows."""
    (*others, last), (own,) = found.theory.suspects, edit.theory.suspects
    if "-along-" in last.id:
        steps = (each for each in (edit.theory, *edit.rivals) if "`" in each.suspects[0].text)
        return found._replace(rivals=(*steps, *found.rivals))
    if others or "rounded-to" not in own.id:
        return edit
    text = f"{own.text}, which errs no more than a kernel where {last.text}"
    return found._replace(theory=replace(found.theory, suspects=(replace(last, text=text),)))


def _mostly_wrong_stage(calls: Sequence[Leftover]) -> str:
    """The first wrong output, if it is so for most ordinary values. Later ones then wait for it."""
    first = first_wrong_output(calls)
    plain = [call for call in calls if call.is_ordinary] or calls
    shares = [call.wrong[first].mean() for call in plain if first in call.wrong]
    return first if sum(shares) > _LEAST_SHARE * len(plain) else ""


def _patterns(
    examination: Examination, theory: Theory, calls: Sequence[Leftover]
) -> tuple[list[Finding], set[str]]:
    """With the outputs whose mismatches they hold: all, or else those of the first stage."""
    outputs = {name for call in calls for name in call.wrong}
    if examination.can_call and (finding := misread(examination, calls)):
        return [finding], outputs
    patterns = find_patterns(theory, calls)
    # A permutation of index bits is found without further calls.
    has_formula = any(" lies at " in each.text for each in patterns)
    if examination.can_call and not has_formula and (finding := misaddressed(examination, calls)):
        return [finding], outputs
    if examination.can_call and [each.id for each in patterns] == ["first-columns"]:
        return [overrun(examination, calls, *patterns)], outputs
    if patterns:
        return patterns, outputs
    first = first_wrong_output(calls)
    patterns = find_patterns(theory, [c.only_in(first) for c in calls]) if len(outputs) > 1 else []
    return (patterns, {first}) if any(each.is_whole for each in patterns) else ([], set())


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
