"""What is known of mismatches whose cause was not found, or was only described."""

from collections.abc import Iterator, Sequence

import numpy as np

from bitparity.conformance.core.codes import rank_of
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.suspect import measured_suspects, suspects_for
from bitparity.conformance.diagnosis.leftovers import Leftover
from bitparity.conformance.diagnosis.places import spans_text
from bitparity.conformance.diagnosis.relations import Pairs, first_wrong_output
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted

_SAMPLE = 1 << 12
_MULTIPLES = [2**power for power in range(1, 11)]
# A size is blamed only if this many shapes fail, and this many pass.
_ENOUGH_SHAPES = 3
_ASPECTS_SHOWN, _LABELS_SHOWN = 6, 3


@np.errstate(all="ignore")
def observations(calls: Sequence[Leftover], could_call: bool, was_cut_short: bool) -> list[str]:
    output = first_wrong_output(calls)
    return [
        *_stage(calls, output),
        *_sizes_of_errors(calls, output),
        _whereabouts(calls, output),
        *by_size(calls),
        "The search reached its limit of work before it had tried every suspect."
        if was_cut_short
        else _ruled_out(calls[0].contract, could_call),
    ]


def _stage(calls: Sequence[Leftover], output: str) -> Iterator[str]:
    stages = list(dict.fromkeys(name for call in calls for name in call.comparisons))
    right = [name for name in stages if not any(name in call.wrong for call in calls)]
    rest = f"; there is no mismatch in {', '.join(right)}" if right else ""
    if stages[1:]:
        yield f"The first stage that goes wrong is {output}{rest}."


def _sizes_of_errors(calls: Sequence[Leftover], output: str) -> Iterator[str]:
    chosen = [call for call in calls if output in call.wrong]
    chosen = [call for call in chosen if call.is_ordinary] or chosen
    expected, actual, _ = Pairs.of(chosen, output)
    steps = np.concatenate([_steps_off(call, output) for call in chosen])
    usual, most = int(np.median(steps)), int(steps.max())
    distance = counted(usual, "code") + f" (at most {most:,})" * (most > usual)
    inward = np.mean(np.abs(actual) < np.abs(expected))
    yield f"A wrong value is typically off by {distance}, and {inward:.0%} are too near zero."
    ratios = (actual / expected)[np.isfinite(actual / expected)]
    if most > 1 and ratios.size:
        low, high = np.quantile(ratios, [0.05, 0.95])
        yield f"Nine in ten are from {low:.7g} to {high:.7g} times the right value."


def _steps_off(call: Leftover, output: str) -> Array:
    each, wrong = call.comparisons[output], call.wrong[output]
    got, due = (rank_of(each.format, c[wrong][:_SAMPLE]) for c in (each.actual, each.expected))
    return np.asarray(np.abs(got.astype(np.int64) - due))


def _whereabouts(calls: Sequence[Leftover], output: str) -> str:
    failing = [call for call in calls if output in call.wrong]
    plain = [call for call in failing if call.is_ordinary]
    if not plain and any(call.is_ordinary for call in calls):
        labels = list(dict.fromkeys(call.call.case.label for call in failing))
        more = "; and more" * (len(labels) > _LABELS_SHOWN)
        return f"Ordinary values pass. It fails on: {'; '.join(labels[:_LABELS_SHOWN])}{more}."
    call = max(plain or failing, key=lambda each: each.wrong[output].size)
    wrong, spots = call.wrong[output], call.only_in(output).spots()
    span = spots and spans_text([spots])
    count = np.count_nonzero(wrong)
    share = f"{count:,} of the {wrong.size:,} {'is' if count == 1 else 'are'} wrong"
    return f"In shape {list(wrong.shape)}, {share}{f', within {span}' if span else ''}."


def _ruled_out(contract: Contract, could_call: bool) -> str:
    aspects = list(dict.fromkeys(each.aspect.replace("_", " ") for each in suspects_for(contract)))
    listed = ", ".join(aspects[:_ASPECTS_SHOWN]) + " and more" * (len(aspects) > _ASPECTS_SHOWN)
    tried = [f"the known changes of {listed}"] if aspects else []
    if measured_suspects.dispatch(type(contract)) is not measured_suspects.dispatch(Contract):
        tried.append("constants fitted to the outputs")
    tried += ["a permutation", *["a race", "stale memory"] * could_call]
    return f"Tried without success: {'; '.join(tried)}."


def by_size(calls: Sequence[Leftover]) -> Iterator[str]:
    """A size that tells the ordinary calls which fail from those which pass."""
    signature = calls[0].contract.signature
    shapes = {signature.shape_of(c.inputs): bool(c.wrong) for c in calls if c.is_ordinary}
    for axis, dim in enumerate(reversed([*signature.dims]), 1):
        sizes = [
            [s[-axis] for s in shapes if len(s) >= axis and all(s) and shapes[s] == fails]
            for fails in (True, False)
        ]
        failing, passing = sizes
        if min(map(len, sizes)) < _ENOUGH_SHAPES:
            continue
        multiple = next((m for m in _MULTIPLES if all(size % m for size in failing)), None)
        if min(failing) > max(passing):
            yield f"Of the shapes tried, it fails just where {dim} is over {max(passing):,}."
        elif (
            multiple
            and np.mean([size % multiple == 0 for size in passing]) >= 1 / 2
            and len(set(failing)) >= _ENOUGH_SHAPES
        ):
            how = "odd" if multiple == 2 else f"no multiple of {multiple}"
            yield f"Of the shapes tried, it fails only where {dim} is {how}."
