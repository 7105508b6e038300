"""Finding the few suspects under which the reference gives what the kernel gave."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.codes import outside
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import (
    Clues,
    Probe,
    Suspect,
    measured_suspects,
    suspects_for,
    torch_lines,
)
from bitparity.conformance.diagnosis.evidence import Call, Masks, total, without
from bitparity.conformance.diagnosis.excerpts import Excerpt, cropped, excerpt_around, is_large
from bitparity.conformance.diagnosis.misreadings import misreadings
from bitparity.conformance.judging.effort import (
    affordable,
    cost_of_judging,
    is_spent,
    limited_to,
    spend,
)
from bitparity.conformance.judging.judge import Comparison, judge
from bitparity.reference.base.errors import InputError

# For each stage of a search, in the units of `effort`.
_MOST_WORK = 4e7
_PROBES, _SMALL, _PRODUCTS_FOR_AN_ELEMENT = 4, 1 << 14, 64
_FIRST_OF_A_PAIR = 3
_FINALISTS = 8
_MOST_HARM, _REFUTING_HARM, _FEW = 1.5, 4, 1 / 64
_MOST_LEFT_BY_A_CLEAR_FIRST, _MOST_LEFT_BY_A_FIRST = 1 / 8, 1.25
_ROUNDS = 3
_RIVALS = 3
_LONGEST_CHAIN = 4
# A chain is gone on from if it leaves less than this share of the probes' mismatches.
_MOST_LEFT_BY_A_LINK = 0.8
# A chain of three has so many forms that one of them will explain a part of anything.
_MOST_LEFT_BY_A_CHAIN = 1 / 64
# The aspects whose suspects change each input value on its own.
_BY_ELEMENT = ("input", "subnormals", "tail", "a", "b")


@dataclass(frozen=True, eq=False)
class Theory:
    """Suspects taken together. Each one was made from the contract of the one before it."""

    contract: Contract
    suspects: tuple[Suspect, ...] = ()

    def extensions(self, probes: Sequence[Call], calls: Sequence[Call]) -> Iterator[list["Theory"]]:
        """The theories with one suspect more: listed ones, then those that cost more to find."""

        def extended(suspect: Suspect) -> Theory:
            return Theory(suspect.contract, (*self.suspects, suspect))

        # Another recipe would undo the field that was changed before it.
        taken = {aspect for suspect in self.suspects for aspect in (suspect.aspect, "recipe")}
        yield [extended(each) for each in suspects_for(self.contract) if each.aspect not in taken]
        if not (fitting := list(self.as_probes(probes))):
            return
        # A lone call, without the other checks' hard inputs, would fit too many faults.
        ordinary = [call for call in calls if not call.own and call.case.is_ordinary]
        clues = Clues(
            probes=fitting,
            ordinary=(each for call in ordinary[:1] for each in self.compare(call)),
            explains_all=lambda suspect: not any(map(extended(suspect).wrong, (*probes, *calls))),
        )
        measured = measured_suspects(self.contract, clues)
        yield [extended(each) for each in measured if each.aspect not in taken]
        if not self.suspects:
            yield list(map(extended, misreadings(self.contract, clues)))

    def as_probes(self, calls: Sequence[Call]) -> Iterator[Probe]:
        for call in calls:
            with suppress(WrongSignature, InputError):
                case = replace(call.case, inputs=self.prepared(call.case.inputs))
                yield Probe(case, call.observation.outputs, self.compare(call))

    def prepared(self, inputs: Inputs) -> Inputs:
        for suspect in self.suspects:
            inputs = suspect.prepare(inputs)
        return inputs

    def compare(self, call: Call) -> list[Comparison]:
        if not self.suspects:
            return call.observation.comparisons
        return call.remembered(self.suspects, partial(self._judged, call))

    @np.errstate(all="ignore")
    def _judged(self, call: Call) -> list[Comparison]:
        before = {each.output: each for each in call.observation.comparisons}
        try:
            spend(cost_of_judging(self.contract, call.case.inputs, before.values()))
            if own_judge := self.suspects[-1].judge:
                after = own_judge(Probe(call.case, {}, call.observation.comparisons))
            elif not isinstance(call, Excerpt):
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

    def only_widens(self, call: Call) -> bool:
        """Whether it still allows what was expected in place of the wrong outputs."""
        pairs = zip(call.observation.comparisons, self.compare(call), strict=False)
        return all(
            after.ends is not None
            and np.array_equal(after.actual, before.actual)
            and outside(after.format, after.ends, before.expected)[before.wrong].mean() < _FEW
            for before, after in pairs
            if before.mismatches
        )

    def contradicts(self, call: Call) -> Masks:
        """What it calls wrong, of the elements that matched."""
        return without(self.wrong(call), call.unexplained())


def _no_looser(after: Comparison, before: Comparison) -> Comparison:
    """A theory does not explain a mismatch by judging it more loosely."""
    if before.by_found_model and not after.by_found_model:
        return replace(after, wrong=after.wrong | before.wrong)
    if after.unjudged is not None and after.unjudged.shape == before.wrong.shape:
        # Under a vague bound, a false theory shows only by how many more outputs are far off.
        doubtful = before.wrong if before.unjudged is None else before.wrong | before.unjudged
        is_worse = np.count_nonzero(after.unjudged) > _MOST_HARM * np.count_nonzero(doubtful)
        return replace(after, wrong=after.wrong | after.unjudged & (before.wrong | is_worse))
    return after


class Found(NamedTuple):
    """A theory, the mismatches that it leaves, and the rivals that do as well."""

    theory: Theory
    left: int
    rivals: tuple[Theory, ...] = ()
    was_cut_short: bool = False

    @staticmethod
    def nothing(contract: Contract, calls: Sequence[Call]) -> "Found":
        return Found(Theory(contract), total(map(Call.unexplained, calls)))


def search(contract: Contract, calls: Sequence[Call], needs_several: Callable[[], bool]) -> Found:
    """The theory that leaves the fewest mismatches, of those that contradict no match.

    `needs_several` is asked before suspects are combined.
    """
    return _in_excerpts(partial(_among_suspects, needs_several), contract, calls)


def search_edits(contract: Contract, calls: Sequence[Call]) -> Found:
    """The same among the edits of the contract's arithmetic in torch, if it has that."""
    if not torch_lines(contract):
        return Found.nothing(contract, calls)
    return _in_excerpts(_among_edits, contract, calls)


def _in_excerpts(
    among: Callable[[Contract, Sequence[Call]], Found], contract: Contract, calls: Sequence[Call]
) -> Found:
    """Of a large call only excerpts are tried. Where the winner is wrong, one is added."""
    tried = [excerpt_around(contract, call, call.unexplained()) or call for call in calls]
    if tried == list(calls):
        return among(contract, calls)
    best = nothing = Found.nothing(contract, calls)
    for _ in range(_ROUNDS):
        theory, _, rivals, _ = among(contract, tried)
        if not theory.suspects:
            break
        confirmed = _best([theory, *rivals[:_RIVALS]], calls, nothing)
        best = min(best, confirmed, key=lambda each: each.left)
        # A second fault that only the further calls show has not been searched for.
        more, left = [], any(theory.wrong(call) for call in tried if call.own)
        for call in (each for each in calls if best.left and is_large(contract, each)):
            unforeseen = theory.contradicts(call) or ({} if left else theory.wrong(call))
            excerpt = excerpt_around(contract, call, unforeseen) if unforeseen else None
            if excerpt and theory.wrong(excerpt):
                more.append(excerpt)
        if not more:
            break
        tried += more
    return best


def _among_edits(contract: Contract, calls: Sequence[Call]) -> Found:
    # Torch's tracers take a second to import.
    from bitparity.conformance.tracing.suspects.twins import twin_suspects

    nothing = Found.nothing(contract, calls)
    failing = [call for call in calls if call.unexplained()]
    few = dict.fromkeys([*_probes(calls, nothing.theory), *failing[: 2 * _PROBES]])
    probes = list(nothing.theory.as_probes(list(few)))
    best = nothing
    with limited_to(_MOST_WORK):
        for suspects in twin_suspects(contract, probes):
            best = _best([Theory(contract, (each,)) for each in suspects], calls, best)
            if not best.left:
                break
    return best


def _among_suspects(
    needs_several: Callable[[], bool], contract: Contract, calls: Sequence[Call]
) -> Found:
    """One suspect, then pairs, then longer chains. Each of those stages has its limit of work."""
    nothing = Found.nothing(contract, calls)
    extended = partial(_best_extension, calls, set())
    with limited_to(_MOST_WORK):
        best, singles = extended(nothing.theory, nothing)
        was_cut_short = is_spent()
    # What only the other calls show is for the check that fails on them.
    if not (any(best.theory.wrong(call) for call in calls if call.own) and needs_several()):
        return best._replace(was_cut_short=was_cut_short)
    # A suspect that explains most needs a second, and one that does not may be the wrong first.
    is_clear = best.left < _MOST_LEFT_BY_A_CLEAR_FIRST * nothing.left
    likely = [each for each in singles if singles[each] < _MOST_LEFT_BY_A_FIRST and not is_clear]
    pairs = []
    with limited_to(_MOST_WORK):
        for first in affordable(dict.fromkeys([best.theory, *likely[:_FIRST_OF_A_PAIR]])):
            if best.left and first.suspects:
                best, helpful = extended(first, best, in_full=first in (best.theory, *likely[:1]))
                links = (pair for pair in helpful if helpful[pair] < _MOST_LEFT_BY_A_LINK)
                pairs += [(singles.get(first, 1) * helpful[pair], pair) for pair in links]
    # Each further suspect must mend some of what the others leave.
    _, chain = min(pairs, key=lambda each: each[0], default=(1, None))
    with limited_to(_MOST_WORK):
        while chain and best.left and len(chain.suspects) < _LONGEST_CHAIN and not is_spent():
            longer, helpful = extended(chain, best)
            best = longer if longer.left <= _MOST_LEFT_BY_A_CHAIN * nothing.left else best
            chain = next((each for each in helpful if helpful[each] < _MOST_LEFT_BY_A_LINK), None)
    return best._replace(was_cut_short=was_cut_short)


def _best_extension(
    calls: Sequence[Call], refuted: set[str], base: Theory, best: Found, in_full: bool = True
) -> tuple[Found, dict[Theory, float]]:
    """The best so far, and the theories with one more suspect that help on the probes.

    Those come best first, each with the share that it leaves. The texts of suspects that only do
    harm are added to `refuted`, and are not tried again.
    """
    # What a first suspect leaves over may not show in the same calls.
    probes = _probes(calls, base)
    if not probes:
        return best, {}

    @cache
    def share_left(theory: Theory, probe: Call) -> float:
        """Each stage counts alike, however few its elements are."""
        wrong = theory.wrong(probe)
        # A few mismatches more or less, in a stage that is nearly right, say little.
        weights = {
            each.output: 1 / (probes[probe].get(each.output, 0) + _FEW * each.wrong.size + 1)
            for each in probe.observation.comparisons
        }
        after = sum(np.count_nonzero(mask) * weights.get(name, 1) for name, mask in wrong.items())
        return float(after / sum(n * weights.get(name, 1) for name, n in probes[probe].items()))

    theories: list[Theory] = []
    for more in itertools.islice(base.extensions(list(probes), calls), None if in_full else 1):
        # Most suspects show on the first probe that they leave something, so look for that first.
        untried = affordable(each for each in more if each.suspects[-1].text not in refuted)
        is_flawless = {t: not any(share_left(t, p) for p in probes) for t in untried}
        more, flawless = list(is_flawless), [t for t in is_flawless if is_flawless[t]]
        if not (best := _best(flawless, calls, best)).left:
            return best, dict.fromkeys(flawless, 0)
        theories += more
        halving = (fmean(share_left(t, p) for p in probes) < 1 / 2 for t in affordable(more))
        if is_spent() or (base.suspects and any(halving)):
            break
    first = next(iter(probes))
    # Whatever work is left goes first to those that do best on the first probe.
    promising = sorted(theories, key=lambda theory: share_left(theory, first))
    afforded = itertools.chain(promising[:_FINALISTS], affordable(promising[_FINALISTS:]))
    harmless = {t for t in afforded if all(share_left(t, p) <= _MOST_HARM for p in probes)}
    refuted |= {t.suspects[-1].text for t in theories if share_left(t, first) > _REFUTING_HARM}
    helpful = (t for t in theories if t in harmless and any(share_left(t, p) < 1 for p in probes))
    shares = {t: fmean(share_left(t, p) for p in probes) for t in helpful}
    ranked = sorted(shares, key=shares.__getitem__)
    # A further suspect may yet mend what one spoils, so those stay in the ranking.
    sound = (t for t in ranked if shares[t] and not any(map(t.contradicts, probes)))
    return _best(list(itertools.islice(sound, _FINALISTS)), calls, best), {
        t: shares[t] for t in ranked
    }


def _probes(calls: Sequence[Call], theory: Theory) -> dict[Call, dict[str, int]]:
    """A few small failing calls of different kinds, the check's own first, with their counts."""
    probes: dict[Call, dict[str, int]] = {}
    kinds = set()

    def rank(call: Call) -> tuple[bool, float]:
        work = theory.contract.signature.work_in(
            theory.contract.signature.shape_of(call.case.inputs)
        )
        return not call.own, max(call.case.main.size, work / _PRODUCTS_FOR_AN_ELEMENT, _SMALL)

    for call in sorted(calls, key=rank):
        kind = call.case.label.rstrip("0123456789[], ")
        if len(probes) < _PROBES and kind not in kinds and (wrong := theory.wrong(call)):
            kinds.add(kind)
            probes[call] = {name: int(mask.sum()) for name, mask in wrong.items()}
    return probes


def _best(theories: Sequence[Theory], calls: Sequence[Call], best: Found) -> Found:
    """Of `best` and those that contradict no match. One that is as good and simple is a rival."""
    for number, theory in enumerate(theories[:_FINALISTS]):
        if number > _RIVALS and (is_spent() or (len(best.rivals) >= _RIVALS and not best.left)):
            break
        left, is_as_simple = 0, len(theory.suspects) == len(best.theory.suspects)
        # It can be no more than a rival, and the calls that were made to tell those apart will do.
        telling = [] if best.left else [call for call in calls if not call.own]
        for call in telling or calls:
            left += total([theory.wrong(call)])
            if left >= best.left + is_as_simple or theory.contradicts(call):
                break
        else:
            if left < best.left:
                best = Found(theory, left)
            elif {s.id for s in theory.suspects} != {s.id for s in best.theory.suspects}:
                best = best._replace(rivals=(*best.rivals, theory))
    return best
