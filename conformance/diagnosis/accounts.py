"""Choosing among the accounts of a check's mismatches: suspects, one edit, or patterns alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.diagnosis.addressing import misaddressed
from bitparity.conformance.diagnosis.cast_steps import miscast
from bitparity.conformance.diagnosis.evidence import Call, Finding, total
from bitparity.conformance.diagnosis.excerpts import has_depth
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.diagnosis.overruns import overrun
from bitparity.conformance.diagnosis.patterns import find_patterns, is_one_patch
from bitparity.conformance.diagnosis.permutations import misread
from bitparity.conformance.diagnosis.relations import first_wrong_output
from bitparity.conformance.diagnosis.search import Found, Theory, search, search_edits
from bitparity.reference.base.arrays import DType

MOST, FEW = 1 / 2, 1 / 64


class Account(NamedTuple):
    """A theory, the patterns in what it leaves, and the check's mismatches that neither explains.

    `mends_first_stage` is set if nothing is left of a first stage that was mostly wrong, and False
    if most of that is.
    """

    found: Found
    patterns: list[Finding]
    left: int
    leftovers: list[Leftover]
    mends_first_stage: bool | None

    @property
    def pattern_ids(self) -> set[str]:
        return {each.id for each in self.patterns}

    @property
    def leaves_ordinary_values(self) -> bool:
        return self.left > 0 and any(each.is_ordinary and each.wrong for each in self.leftovers)


class _Earlier(NamedTuple):
    found: Found
    pattern_ids: set[str]
    was_complete: bool
    left_ordinary_values: bool
    dtypes: set[DType]


# One fault usually fails several checks, which can share their search.
_EARLIER: WeakKeyDictionary[Claim, _Earlier] = WeakKeyDictionary()


@dataclass(eq=False)
class Inquiry:
    """`own` are the check's failing calls. `calls` also has passing and further ones."""

    examination: Examination
    own: Sequence[Call]
    calls: Sequence[Call]

    def best_account(self) -> Account:
        account = self._by_suspects_and_patterns()
        # Any fault just before the cast looks like this too, so it is tried last.
        is_open = account.left and not account.found.was_cut_short
        if is_open and (finding := miscast(self.as_they_are)):
            return Account(self._nothing, [finding], 0, self.as_they_are, None)
        return account

    def _by_suspects_and_patterns(self) -> Account:
        kernel = self.examination.kernel
        dtypes = {call.case.main.dtype for call in self.calls if not call.own}
        if (earlier := _EARLIER.get(kernel)) and (account := self._as_before(earlier, dtypes)):
            return account
        if has_depth(kernel.contract) and is_one_patch(self.as_they_are):
            # Every suspect of a product changes whole rows or columns, and each costs much to try.
            return self._patterns_alone
        account = self._under(search(kernel.contract, self.calls, self._needs_several))
        if self._loses_to_patterns(account):
            found = self._nothing._replace(was_cut_short=account.found.was_cut_short)
            account = self._patterns_alone._replace(found=found)
        account = self._or_an_edit(account)
        _EARLIER[kernel] = _Earlier(
            account.found,
            account.pattern_ids,
            not account.left,
            account.leaves_ordinary_values,
            dtypes,
        )
        return account

    @cached_property
    def _nothing(self) -> Found:
        return Found.nothing(self.examination.kernel.contract, self.calls)

    @cached_property
    def as_they_are(self) -> list[Leftover]:
        return [Leftover.of(self._nothing.theory, call) for call in self.calls]

    @cached_property
    def _patterns_alone(self) -> Account:
        return self._under(self._nothing)

    @cached_property
    def _best_edit(self) -> Found:
        return search_edits(self.examination.kernel.contract, self.calls)

    @cached_property
    def _fails_plainly(self) -> bool:
        return any(each.is_ordinary and each.wrong for each in self.as_they_are)

    @cached_property
    def _mostly_wrong_stage(self) -> str:
        """The first wrong output, if it is so for most ordinary values. Later ones wait for it."""
        first = first_wrong_output(self.as_they_are)
        plain = [call for call in self.as_they_are if call.is_ordinary] or self.as_they_are
        shares = [call.wrong[first].mean() for call in plain if first in call.wrong]
        return first if sum(shares) > MOST * len(plain) else ""

    def _under(self, found: Found) -> Account:
        leftovers = [Leftover.of(found.theory, call) for call in self.calls]
        patterns, rest = list[Finding](), [e.wrong for e in leftovers if e.call in self.own]
        if total(rest):
            patterns, held = _patterns(self.examination, found.theory, leftovers)
            rest = [{n: mask for n, mask in each.items() if n not in held} for each in rest]
        stage = self._mostly_wrong_stage
        before, after = (
            total({stage: each[stage]} for each in masks if stage in each)
            for masks in (map(Call.unexplained, self.own), rest)
        )
        mends = None if not before or 0 < after <= MOST * before else not after
        return Account(found, patterns, total(rest), leftovers, mends)

    def _as_before(self, earlier: _Earlier, dtypes: set[DType]) -> Account | None:
        holds = not any(map(earlier.found.theory.contradicts, self.own))
        if self._fails_plainly and earlier.left_ordinary_values:
            # What was not found on ordinary values of one dtype will not be on those of another.
            return self._under(earlier.found) if holds else self._patterns_alone
        if not holds or earlier.dtypes != dtypes:
            return None
        account = self._under(earlier.found)
        # A further pattern may be the symptom of a second fault, which a search would name.
        is_new = account.left or not account.pattern_ids <= earlier.pattern_ids
        return None if is_new and earlier.was_complete else account

    def _needs_several(self) -> bool:
        """To combine suspects costs far more than to try the edits."""
        return not (self._fails_plainly and self._best_edit.left <= FEW * self._nothing.left)

    def _loses_to_patterns(self, account: Account) -> bool:
        theory = account.found.theory
        if not theory.suspects:
            return False
        if not (account.left or account.patterns) and all(s.declare for s in theory.suspects):
            # No convention begins at some row, but zeros can hide all else that is wrong there.
            return theory.only_widens(self.own[0]) and any(
                each.id.startswith("later-") for each in self._patterns_alone.patterns
            )
        if not account.found.left:
            return False
        # A suspect that needs a pattern's help loses to a pattern that needs none.
        alone = self._patterns_alone
        ids, ids_alone = account.pattern_ids, alone.pattern_ids
        is_enough = ids_alone and (any(p.is_whole for p in alone.patterns) or ids_alone <= ids)
        return bool(is_enough and alone.left <= account.left) or account.mends_first_stage is False

    def _or_an_edit(self, account: Account) -> Account:
        found = account.found
        if not self._is_vague(account):
            is_doubtful = self._has_look_alikes(found.theory)
            if (
                is_doubtful
                and self._best_edit.theory.suspects
                and self._best_edit.left <= found.left
            ):
                return account._replace(found=_with_edit(found, self._best_edit))
            return account
        # One edit is likelier than several suspects, but a listed one says more.
        if self._best_edit.left >= found.left + (len(found.theory.suspects) > 1):
            return account
        edited = self._under(self._best_edit)
        is_as_good = edited.left == account.left and not self._is_vague(edited)
        return edited if edited.left < account.left or is_as_good else account

    def _is_vague(self, account: Account) -> bool:
        suspects = account.found.theory.suspects
        is_contrived = len(suspects) > 1 and not all(each.declare for each in suspects)
        only_describes = self._mostly_wrong_stage and not all(p.is_whole for p in account.patterns)
        is_partial = account.left > FEW * total(map(Call.unexplained, self.own))
        return bool(is_contrived or only_describes or is_partial)

    def _has_look_alikes(self, theory: Theory) -> bool:
        """A shifted input does what a later shift does, and a wide range holds any small fault."""
        if len(theory.suspects) == 1 and _is_a_shift(theory):
            return True
        call = next((e.call for e in self.as_they_are if e.is_ordinary and e.wrong), None)
        return bool(call and not theory.wrong(call) and theory.only_widens(call))


def _is_a_shift(theory: Theory) -> bool:
    return "-along-" in theory.suspects[-1].id


def _with_edit(found: Found, edit: Found) -> Found:
    """Both explain the outputs. A rounding says what the kernel does that a convention allows."""
    (*others, last), (own,) = found.theory.suspects, edit.theory.suspects
    if _is_a_shift(found.theory):
        # The edits of an input quote no line, and are among the rivals already.
        steps = (each for each in (edit.theory, *edit.rivals) if "`" in each.suspects[0].text)
        return found._replace(rivals=(*steps, *found.rivals))
    if others or "rounded-to" not in own.id:
        return edit
    text = f"{own.text}, which errs no more than a kernel where {last.text}"
    return found._replace(theory=replace(found.theory, suspects=(replace(last, text=text),)))


def _patterns(
    examination: Examination, theory: Theory, calls: Sequence[Leftover]
) -> tuple[list[Finding], set[str]]:
    """With the outputs whose mismatches they hold: all, or else those of the first stage."""
    outputs = {name for call in calls for name in call.wrong}
    patterns = find_patterns(theory, calls)
    if examination.can_call and (finding := _by_experiment(examination, calls, patterns)):
        return [finding], outputs
    if patterns:
        return patterns, outputs
    first = first_wrong_output(calls)
    patterns = find_patterns(theory, [c.only_in(first) for c in calls]) if len(outputs) > 1 else []
    return (patterns, {first}) if any(each.is_whole for each in patterns) else ([], set())


def _by_experiment(
    examination: Examination, calls: Sequence[Leftover], patterns: Sequence[Finding]
) -> Finding | None:
    """Faults of indexing, which further calls can show more exactly than `patterns` do."""
    if [each.id for each in patterns] == ["first-columns"]:
        return overrun(examination, calls, patterns[0])
    has_formula = any(" lies at " in each.text for each in patterns)
    return misread(examination, calls) or (
        None if has_formula else misaddressed(examination, calls)
    )
