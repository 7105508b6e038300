"""Finding the one or two suspects under which the reference gives what the kernel gave."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.diagnosis.evidence import Call, Masks, total, without
from bitparity.conformance.diagnosis.excerpts import Excerpt, cropped, excerpt_around, is_large
from bitparity.conformance.judging.judge import Comparison, judge
from bitparity.reference.base.errors import InputError

_PROBES = 4
_FIRST_OF_A_PAIR = 3
_FINALISTS = 8
_MOST_HARM = 1.5
_ROUNDS = 3
_RIVALS = 3
# The aspects whose suspects change each input value on its own.
_BY_ELEMENT = ("input", "subnormals", "tail", "a", "b")


@dataclass(frozen=True, eq=False)
class Theory:
    """Suspects taken together. Each one was made from the contract of the one before it."""

    contract: Contract
    suspects: tuple[Suspect, ...] = ()

    def extensions(self, probes: Sequence[Call], calls: Sequence[Call]) -> Iterator["Theory"]:
        """The theories with one suspect more."""

        def extended(suspect: Suspect) -> Theory:
            return Theory(suspect.contract, (*self.suspects, suspect))

        # A lone call, without the other checks' hard inputs, would fit too many faults.
        ordinary = [call for call in calls if not call.own and call.case.is_ordinary]
        verdicts = ((call.case.inputs, each) for call in probes for each in self.compare(call))
        clues = Clues(
            failing=((self.prepared(inputs), each) for inputs, each in verdicts if each.mismatches),
            ordinary=(each for call in ordinary[:1] for each in self.compare(call)),
            explains_all=lambda suspect: not any(map(extended(suspect).wrong, (*probes, *calls))),
        )
        # Another recipe would undo the field that was changed before it.
        taken = {aspect for suspect in self.suspects for aspect in (suspect.aspect, "recipe")}
        suspects = (*suspects_for(self.contract), *measured_suspects(self.contract, clues))
        return (extended(suspect) for suspect in suspects if suspect.aspect not in taken)

    def prepared(self, inputs: Inputs) -> Inputs:
        for suspect in self.suspects:
            inputs = suspect.prepare(inputs)
        return inputs

    def compare(self, call: Call) -> list[Comparison]:
        if not self.suspects:
            return call.observation.comparisons
        if call.latest is None or call.latest[0] is not self:
            call.latest = self, self._judged(call)
        return call.latest[1]

    @np.errstate(all="ignore")
    def _judged(self, call: Call) -> list[Comparison]:
        before = {each.output: each for each in call.observation.comparisons}
        try:
            if not isinstance(call, Excerpt):
                inputs = self.prepared(call.case.inputs)
                after = judge(self.contract, inputs, call.observation.outputs)
            elif any(suspect.aspect in _BY_ELEMENT for suspect in self.suspects):
                after = call.judged(self.contract, self.prepared(call.case.inputs))
            else:
                # The change may draw on what lies outside the window.
                whole = self.prepared(call.whole.case.inputs)
                after = call.judged(self.contract, cropped(self.contract, whole, call.window))
        except (WrongSignature, InputError):
            # These arrays do not fit the theory, so it explains nothing of them.
            return call.observation.comparisons
        return [_no_looser(each, before.get(each.output, each)) for each in after]

    def wrong(self, call: Call) -> Masks:
        return call.unexplained(self.compare(call))

    def contradicts(self, call: Call) -> Masks:
        """What it calls wrong, of the elements that matched."""
        return without(self.wrong(call), call.unexplained())


def _no_looser(after: Comparison, before: Comparison) -> Comparison:
    """A theory does not explain a mismatch by judging it more loosely."""
    if before.by_found_model and not after.by_found_model:
        return replace(after, wrong=after.wrong | before.wrong)
    if after.unjudged is not None and after.unjudged.shape == before.wrong.shape:
        return replace(after, wrong=after.wrong | before.wrong & after.unjudged)
    return after


class Found(NamedTuple):
    """A theory, the mismatches that it leaves, and the rivals that do as well."""

    theory: Theory
    left: int
    rivals: tuple[Theory, ...] = ()


def search(contract: Contract, calls: Sequence[Call]) -> Found:
    """The theory that leaves the fewest mismatches, of those that contradict no match.

    A large call is searched in excerpts. Where the winner is wrong on the whole, one is added.
    """
    tried = [excerpt_around(contract, call, call.unexplained()) or call for call in calls]
    if tried == list(calls):
        return _search(contract, calls)
    best = nothing = Found(Theory(contract), total(map(Call.unexplained, calls)))
    for _ in range(_ROUNDS):
        theory, left, rivals = _search(contract, tried)
        if not theory.suspects:
            break
        confirmed = _best([theory, *rivals[:_RIVALS]], calls, nothing)
        best = min(best, confirmed, key=lambda each: each.left)
        more = []
        for call in (each for each in calls if best.left and is_large(contract, each)):
            unforeseen = theory.contradicts(call) or ({} if left else theory.wrong(call))
            excerpt = excerpt_around(contract, call, unforeseen) if unforeseen else None
            if excerpt and theory.wrong(excerpt):
                more.append(excerpt)
        if not more:
            break
        tried += more
    return best


def _search(contract: Contract, calls: Sequence[Call]) -> Found:
    nothing = Found(Theory(contract), total(map(Call.unexplained, calls)))
    best, singles = _best_extension(nothing.theory, calls, nothing)
    for first in dict.fromkeys([best.theory, *singles[:_FIRST_OF_A_PAIR]]):
        if best.left and first.suspects:
            best, _ = _best_extension(first, calls, best)
    return best


def _best_extension(base: Theory, calls: Sequence[Call], best: Found) -> tuple[Found, list[Theory]]:
    """The best so far, and the theories with one more suspect that help on the probes."""
    # What a first suspect leaves over may not show in the same calls.
    probes = _probes(calls, base)

    @cache
    def share_left(theory: Theory, probe: Call) -> float:
        # A second suspect may yet mend what a first one spoils, but there is no third.
        is_out = base.suspects and theory.contradicts(probe)
        return math.inf if is_out else total([theory.wrong(probe)]) / probes[probe]

    theories = list(base.extensions(list(probes), calls))
    # Most suspects show on the first probe that they leave something, so look for that first.
    flawless = [t for t in theories if probes and not any(share_left(t, p) for p in probes)]
    if not (found := _best(flawless, calls, best)).left:
        return found, flawless
    harmless = (t for t in theories if all(share_left(t, p) <= _MOST_HARM for p in probes))
    helpful = (t for t in harmless if any(share_left(t, p) < 1 for p in probes))
    ranked = sorted(helpful, key=lambda t: sum(share_left(t, p) for p in probes))
    return _best(ranked[len(flawless) : _FINALISTS], calls, found), ranked


def _probes(calls: Sequence[Call], theory: Theory) -> dict[Call, int]:
    """A few small failing calls of different kinds, the check's own first, with their counts."""
    probes: dict[Call, int] = {}
    kinds = set()
    for call in sorted(calls, key=lambda each: (not each.own, max(each.case.main.size, 1 << 14))):
        kind = call.case.label.rstrip("0123456789[], ")
        if len(probes) < _PROBES and kind not in kinds and (wrong := theory.wrong(call)):
            kinds.add(kind)
            probes[call] = total([wrong])
    return probes


def _best(theories: Sequence[Theory], calls: Sequence[Call], best: Found) -> Found:
    """Of `best` and those that contradict no match. One that is as good and simple is a rival."""
    for theory in theories[:_FINALISTS]:
        left, is_as_simple = 0, len(theory.suspects) == len(best.theory.suspects)
        for call in calls:
            left += total([theory.wrong(call)])
            if left >= best.left + is_as_simple or theory.contradicts(call):
                break
        else:
            if left < best.left:
                best = Found(theory, left)
            elif {s.id for s in theory.suspects} != {s.id for s in best.theory.suspects}:
                best = best._replace(rivals=(*best.rivals, theory))
    return best
