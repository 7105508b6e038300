"""From a check's mismatches to their cause, or to "unexplained".

First come experiments on the kernel's conduct, then changes to the reference, then patterns in
whatever is left. A part is reported only if it accounts for some of the check's own mismatches.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bitparity.conformance.calling.examination import Examination, Observation, Raised
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.suspect import blocks_of
from bitparity.conformance.diagnosis.conduct import catch_rate, explain_conduct
from bitparity.conformance.diagnosis.evidence import Exhibit, Masks, battery, observe_all, total
from bitparity.conformance.diagnosis.excerpts import Excerpt, excerpt_around, is_large
from bitparity.conformance.diagnosis.finding import Finding
from bitparity.conformance.diagnosis.patterns import WHOLE_PATTERNS, Leftover, find_patterns
from bitparity.conformance.diagnosis.search import Found, Theory, search, still_stands
from bitparity.reference.base.arrays import DType
from bitparity.reports.model.record import Cause

# A cause that leaves more than half unexplained is likelier a coincidence than a lead.
_LEAST_SHARE = 0.5
_ALTERNATIVES_SHOWN = 3
_SEARCHED: WeakKeyDictionary[Claim, tuple[Found, bool, set[DType]]] = WeakKeyDictionary()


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
        return self.theory is None or not self.theory.wrong(Exhibit(observation))


def diagnose(examination: Examination) -> Diagnosis:
    own = [Exhibit(each) for each in sorted(examination.failing, key=_plainest_first)]
    examined = sum(each.observation.mismatches for each in own)
    example = own[0].observation
    findings = _excuse_conduct(examination, own) if examination.can_call else []
    if any(finding.id == "nondeterministic" for finding in findings):
        with suppress(Raised):
            examination.notes.append(catch_rate(examination, example))
    left = sum(total(each.unexcused()) for each in own)
    loose = tuple(each.id for each in findings if each.id == "out-of-bounds-write")
    if not left:
        return Diagnosis(_cause(findings, examined, examined), example, loose=loose)

    exhibits = [*own, *(Exhibit(each) for each in examination.passing[:8])]
    if examination.can_call:
        unexcused = next(each for each in own if each.unexcused())
        plan = examination.plan_for(unexcused.observation.case)
        extra = [*battery(examination, plan), *_ordinary_twins(examination, own, plan)]
    else:
        extra = examination.recorded
    exhibits += [Exhibit(each, own=False) for each in extra]
    found, patterns, left = _account(examination.kernel, own, exhibits)
    theory = found.theory
    findings += _suspects_needed(theory, own) + patterns
    cause = _cause(findings, examined - left, examined, found)
    loose += tuple(each.id for each in patterns)
    reproduced = next((each for each in own if not each.excused and not theory.wrong(each)), None)
    if reproduced and cause.kind != "unexplained":
        return Diagnosis(cause, reproduced.observation, theory, loose)
    return Diagnosis(cause, example, loose=loose)


def _account(
    kernel: Claim, own: Sequence[Exhibit], exhibits: Sequence[Exhibit]
) -> tuple[Found, list[Finding], int]:
    """The best theory, the patterns in what it leaves, and how much neither explains."""

    def under(found: Found) -> tuple[Found, list[Finding], int]:
        left = sum(total(found.theory.wrong(each)) for each in own)
        leftovers = (_leftover(kernel.contract, found.theory, each) for each in exhibits)
        patterns = find_patterns(list(leftovers)) if left else []
        return found, patterns, 0 if patterns else left

    # One fault usually fails several checks, and they all see the same battery.
    dtypes = {each.observation.case.main.dtype for each in exhibits if not each.own}
    earlier, sufficed, searched_with = _SEARCHED.get(kernel, (None, False, None))
    if earlier and dtypes == searched_with and still_stands(earlier, own):
        account = under(earlier)
        if not account[2] or not sufficed:
            return account
    account = under(search(kernel.contract, exhibits))
    if account[0].left and account[0].theory.suspects:
        # One pattern that holds everything beats a suspect that needs help.
        bare = under(Found(Theory(kernel.contract), 0))
        if len(bare[1]) == 1 and bare[1][0].id in WHOLE_PATTERNS:
            account = bare
    _SEARCHED[kernel] = account[0], not account[2], dtypes
    return account


def _ordinary_twins(
    examination: Examination, own: Sequence[Exhibit], plan: Plan
) -> list[Observation]:
    """Ordinary values in the shapes that failed, to tell a fault of place from one of value."""
    cases = (each.observation.case for each in own if each.unexcused())
    shapes = dict.fromkeys(
        examination.contract.signature.shape_of(case.inputs)
        for case in cases
        if not case.is_ordinary
    )
    return observe_all(
        examination, [examination.ordinary(shape, plan.dtype) for shape in list(shapes)[:3]]
    )


def _plainest_first(observation: Observation) -> tuple[bool, bool]:
    return not observation.mode.shrinks, observation.case.main.size > 1 << 17


def _excuse_conduct(examination: Examination, own: Sequence[Exhibit]) -> list[Finding]:
    findings: dict[str, Finding] = {}
    clean_by_manner: dict[str, int] = {}
    for exhibit in own:
        observation = exhibit.observation
        # If several calls show nothing of the kind, the fault is in the arithmetic.
        if clean_by_manner.get(observation.mode.name, 0) >= 3 and not findings:
            continue
        explanation = explain_conduct(examination, observation)
        if explanation is None:
            clean_by_manner[observation.mode.name] = (
                clean_by_manner.get(observation.mode.name, 0) + 1
            )
            continue
        findings.setdefault(explanation.finding.id, explanation.finding)
        everything = {
            each.output: np.ones(each.wrong.shape, bool) for each in observation.comparisons
        }
        exhibit.excused = explanation.excused or everything
    if "nondeterministic" in findings:
        # An unsteady kernel can repeat a wrong answer, so no call says anything about arithmetic.
        for exhibit in own:
            exhibit.excused = {each.output: each.wrong for each in exhibit.observation.comparisons}
        # Stale memory is unsteady too, and is the more exact account.
        stale = [finding for name, finding in findings.items() if name.startswith("unwritten")]
        return stale or [findings["nondeterministic"]]
    return list(findings.values())


def _suspects_needed(theory: Theory, own: Sequence[Exhibit]) -> list[Finding]:
    """Those without which the check's own calls would keep more mismatches."""
    if not theory.suspects:
        return []
    alone = theory.suspects[:1]
    first = theory if alone == theory.suspects else Theory(alone[0].contract, alone)
    with_none = sum(total(each.unexcused()) for each in own)
    with_all, with_first = (sum(total(t.wrong(each)) for each in own) for t in (theory, first))
    helps = (
        with_first != with_none and with_all < with_none,
        with_all < min(with_first, with_none),
    )
    return [
        Finding(s.id, s.kind, s.text, s.declare)
        for s, needed in zip(theory.suspects, helps, strict=False)
        if needed
    ]


def _leftover(contract: Contract, theory: Theory, exhibit: Exhibit) -> Leftover:
    case, comparisons = exhibit.observation.case, theory.compare(exhibit)
    by_name = {each.output: each for each in comparisons}
    wrong, inputs = exhibit.unexcused(comparisons), theory.prepared(case.inputs)
    part = _part_with_like_values(contract, exhibit, wrong)
    excerpt = _leftover(contract, theory, part) if part else None
    return Leftover(theory.contract, inputs, by_name, wrong, exhibit.own, case.is_ordinary, excerpt)


def _part_with_like_values(contract: Contract, exhibit: Exhibit, wrong: Masks) -> Excerpt | None:
    if not wrong or isinstance(exhibit, Excerpt) or not is_large(contract, exhibit):
        return None
    part = excerpt_around(contract, exhibit, wrong)
    # Under another scale than the whole's, other values would be ties or overflow.
    is_scaled = blocks_of(contract, exhibit.observation.case.main.shape)
    return None if part and part.left_out and is_scaled else part


def _cause(
    findings: Sequence[Finding], explained: int, examined: int, found: Found | None = None
) -> Cause:
    if not findings or explained < _LEAST_SHARE * examined:
        text = "unexplained; no other convention and no known fault gives this output"
        return Cause(id="unexplained", kind="unexplained", text=text, examined=examined)
    alternatives = [
        ", and ".join(s.text for s in each.suspects)
        for each in (found.alternatives if found else ())
    ]
    return Cause(
        id="+".join(finding.id for finding in findings),
        kind="convention" if all(finding.kind == "convention" for finding in findings) else "fault",
        text="; and ".join(finding.text for finding in findings),
        explained=explained,
        examined=examined,
        declare={key: value for finding in findings for key, value in finding.declare.items()},
        alternatives=alternatives[:_ALTERNATIVES_SHOWN],
    )
