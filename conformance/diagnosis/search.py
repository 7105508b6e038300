"""Finding the one or two suspects under which the reference gives what the kernel gave."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.diagnosis.evidence import Exhibit, Masks, total
from bitparity.conformance.diagnosis.excerpts import Excerpt, excerpt_around, is_large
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

    def extensions(
        self, probes: Sequence[Exhibit], exhibits: Sequence[Exhibit]
    ) -> Iterator["Theory"]:
        taken = {suspect.aspect for suspect in self.suspects}
        for suspect in (*suspects_for(self.contract), *self._measured(probes, exhibits)):
            # Another recipe would undo the field that was changed before it.
            if suspect.aspect not in taken and not (self.suspects and suspect.aspect == "recipe"):
                yield self._with(suspect)

    def _with(self, suspect: Suspect) -> "Theory":
        return Theory(suspect.contract, (*self.suspects, suspect))

    def _measured(
        self, probes: Sequence[Exhibit], exhibits: Sequence[Exhibit]
    ) -> Iterator[Suspect]:
        """Suspects whose parameters are read from the outputs."""

        def explains_all(suspect: Suspect) -> bool:
            return not any(map(self._with(suspect).wrong, (*probes, *exhibits)))

        failing = (
            (self.prepared(probe.observation.case.inputs), each)
            for probe in probes
            for each in self.compare(probe)
            if each.mismatches
        )
        # A lone call, without the other checks' hard inputs, would fit too many faults.
        ordinary = [e for e in exhibits if not e.own and e.observation.case.is_ordinary]
        outputs = (each for exhibit in ordinary[:1] for each in self.compare(exhibit))
        return measured_suspects(self.contract, Clues(failing, outputs, explains_all))

    def prepared(self, inputs: Inputs) -> Inputs:
        for suspect in self.suspects:
            inputs = suspect.prepare(inputs)
        return inputs

    def compare(self, exhibit: Exhibit) -> list[Comparison]:
        if not self.suspects:
            return exhibit.observation.comparisons
        if exhibit.latest is None or exhibit.latest[0] is not self:
            exhibit.latest = self, self._judged(exhibit)
        return exhibit.latest[1]

    def _judged(self, exhibit: Exhibit) -> list[Comparison]:
        observation = exhibit.observation
        try:
            with np.errstate(all="ignore"):
                if isinstance(exhibit, Excerpt):
                    by_element = any(s.aspect in _BY_ELEMENT for s in self.suspects)
                    comparisons = exhibit.judged(self.contract, self.prepared, by_element)
                else:
                    inputs = self.prepared(observation.case.inputs)
                    comparisons = judge(self.contract, inputs, observation.outputs)
            return _without_excuses(comparisons, observation.comparisons)
        except (WrongSignature, InputError):
            # These arrays do not fit the theory, so it explains nothing of them.
            return observation.comparisons

    def wrong(self, exhibit: Exhibit) -> Masks:
        return exhibit.unexcused(self.compare(exhibit))


def _without_excuses(after: list[Comparison], before: list[Comparison]) -> list[Comparison]:
    """A theory does not explain a mismatch by judging it more loosely."""
    originals, kept = {each.output: each for each in before}, []
    for each in after:
        original = originals.get(each.output, each)
        if original.by_found_model and not each.by_found_model:
            each = replace(each, wrong=each.wrong | original.wrong)
        elif each.unjudged is not None and each.unjudged.shape == original.wrong.shape:
            each = replace(each, wrong=each.wrong | original.wrong & each.unjudged)
        kept.append(each)
    return kept


@dataclass(frozen=True)
class Found:
    theory: Theory
    left: int
    alternatives: tuple[Theory, ...] = ()


def search(contract: Contract, exhibits: Sequence[Exhibit]) -> Found:
    """The theory that leaves the fewest mismatches, of those that contradict no match.

    A large call is searched in excerpts. Where the winner is wrong on the whole, one is added.
    """
    large = [each for each in exhibits if is_large(contract, each)]
    tried = [
        (excerpt_around(contract, each, each.unexcused()) if each in large else None) or each
        for each in exhibits
    ]
    if tried == list(exhibits):
        return _search(contract, exhibits)
    best = nothing = Found(Theory(contract), sum(total(each.unexcused()) for each in exhibits))
    for _ in range(_ROUNDS):
        found = _search(contract, tried)
        if not found.theory.suspects:
            break
        confirmed = _best([found.theory, *found.alternatives[:_RIVALS]], exhibits, nothing)
        best = min(best, confirmed, key=lambda each: each.left)
        more = list(_counterexamples(contract, found, large)) if best.left else []
        if not more:
            break
        tried += more
    return best


def _counterexamples(
    contract: Contract, found: Found, large: Sequence[Exhibit]
) -> Iterator[Excerpt]:
    """Windows that show what the excerpts did not."""
    for exhibit in large:
        wrong = found.theory.wrong(exhibit)
        news = _contradicted(exhibit.unexcused(), wrong) or ({} if found.left else wrong)
        excerpt = excerpt_around(contract, exhibit, news) if news else None
        if excerpt and found.theory.wrong(excerpt):
            yield excerpt


def _search(contract: Contract, exhibits: Sequence[Exhibit]) -> Found:
    nothing = Theory(contract)
    best = Found(nothing, sum(total(exhibit.unexcused()) for exhibit in exhibits))
    best, singles = _best_extension(nothing, exhibits, best)
    firsts = dict.fromkeys([best.theory, *singles[:_FIRST_OF_A_PAIR]])
    for first in firsts:
        if best.left and first.suspects:
            best, _ = _best_extension(first, exhibits, best)
    return best


def _best_extension(
    base: Theory, exhibits: Sequence[Exhibit], best: Found
) -> tuple[Found, list[Theory]]:
    """The best so far, and the theories with one more suspect that help on the probes."""
    # What a first suspect leaves over may not show in the same calls.
    probes = _probes(exhibits, base)
    trial = _Trial(base, probes)
    theories = list(base.extensions(probes, exhibits))
    # Most suspects show on the first probe that they leave something, so look for that first.
    flawless = [each for each in theories if probes and not any(trial.shares(each))]
    if not (found := _best(flawless, exhibits, best)).left:
        return found, flawless
    scores = {each: score for each in theories if (score := trial.score(each)) is not None}
    ranked = sorted(scores, key=scores.__getitem__)
    return _best(ranked[len(flawless) : _FINALISTS], exhibits, found), ranked


class _Trial:
    """How much of what `base` leaves on each probe is left by a theory. Each is judged once."""

    def __init__(self, base: Theory, probes: Sequence[Exhibit]) -> None:
        self._before = {probe: total(base.wrong(probe)) for probe in probes}
        self._may_contradict = not base.suspects
        self._shares: dict[tuple[Theory, Exhibit], float] = {}

    def shares(self, theory: Theory) -> Iterator[float]:
        for probe, count in self._before.items():
            if (theory, probe) not in self._shares:
                wrong = theory.wrong(probe)
                # A second suspect may yet mend what a first one spoils, but there is no third.
                is_out = not self._may_contradict and _contradicted(probe.unexcused(), wrong)
                self._shares[theory, probe] = math.inf if is_out else total(wrong) / count
            yield self._shares[theory, probe]

    def score(self, theory: Theory) -> float | None:
        """Lower is better. None unless it helps on some probe, and does little harm on any."""
        shares = list(takewhile(lambda share: share <= _MOST_HARM, self.shares(theory)))
        helps = len(shares) == len(self._before) and min(shares, default=1) < 1
        return sum(shares) if helps else None


def _probes(exhibits: Sequence[Exhibit], theory: Theory) -> list[Exhibit]:
    """A few small failing calls of different kinds, the check's own first."""
    by_size = sorted(
        exhibits, key=lambda each: (not each.own, max(each.observation.case.main.size, 1 << 14))
    )
    probes: dict[str, Exhibit] = {}
    for exhibit in by_size:
        label = exhibit.observation.case.label.rstrip("0123456789[], ")
        if label not in probes and theory.wrong(exhibit):
            probes[label] = exhibit
            if len(probes) == _PROBES:
                break
    return list(probes.values())


def _best(theories: Sequence[Theory], exhibits: Sequence[Exhibit], best: Found) -> Found:
    for theory in theories[:_FINALISTS]:
        is_as_simple = len(theory.suspects) == len(best.theory.suspects)
        left = _left_if_consistent(theory, exhibits, best.left + is_as_simple)
        if left is None:
            continue
        if left < best.left:
            best = Found(theory, left)
        elif {s.id for s in theory.suspects} != {s.id for s in best.theory.suspects}:
            best = Found(best.theory, left, (*best.alternatives, theory))
    return best


def _left_if_consistent(theory: Theory, exhibits: Sequence[Exhibit], fewer_than: int) -> int | None:
    """None if the theory calls something wrong that matched, or leaves too much."""
    left = 0
    for exhibit in exhibits:
        before, after = exhibit.unexcused(), theory.wrong(exhibit)
        left += total(after)
        if left >= fewer_than or _contradicted(before, after):
            return None
    return left


def _contradicted(before: Masks, after: Masks) -> Masks:
    """What a theory calls wrong, of the elements that matched."""
    fresh = {
        name: mask & ~before[name] if name in before and before[name].shape == mask.shape else mask
        for name, mask in after.items()
    }
    return {name: mask for name, mask in fresh.items() if mask.any()}


def still_stands(found: Found, exhibits: Sequence[Exhibit]) -> bool:
    return _left_if_consistent(found.theory, exhibits, sys.maxsize) is not None
