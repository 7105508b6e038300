"""Reading from wrong outputs which expert or token stands in place of which."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitparity.conformance.core.codes import is_nan, rank_of, values_of
from bitparity.conformance.core.plan import Inputs, thinned
from bitparity.conformance.core.suspect import OwnAxes, Probe, axes_of, own_pattern
from bitparity.conformance.ops.moe.align import MISSING, Align
from bitparity.conformance.ops.moe.assignments import experts_in
from bitparity.conformance.ops.moe.base import Moe
from bitparity.conformance.ops.moe.combine import Combine, counts
from bitparity.conformance.ops.moe.layer import Layer
from bitparity.conformance.ops.moe.route import Route
from bitparity.reference.base.arrays import Array, first_index
from bitparity.reference.base.counting import counted
from bitparity.reference.bounds.intervals import Interval

Pattern = tuple[str, str]

# Beyond this, float32's exp overflows or leaves the normal range.
_EXP_LIMIT = 80
_TOKENS_OF_A_CALL, _MOST_CALLS = 6, 6
# A fit may leave this share of a token's error, and a term that explains less is none.
_NOISE = 1 / 8
# From the most telling to the least.
_CAUSES = ("wrong-token", "wrong-expert", "missing-expert", "extra-expert", "wrong-routing-weight")
_AXES = {
    **dict.fromkeys(("topk_ids", "topk_weights"), OwnAxes(("token",), ("slot",))),
    "sorted_ids": OwnAxes((), ("place",)),
    "expert_ids": OwnAxes((), ("block",)),
    "padded_total": OwnAxes((), ("total",)),
    "out": OwnAxes(("token",), ("channel",)),
}


@axes_of.register
def _axes(contract: Moe, output: str) -> OwnAxes:
    return _AXES[output]


def _failing(calls: Sequence[Probe]) -> list[tuple[Inputs, dict[str, Any]]]:
    """Each wrong call's inputs and its wrong outputs, smallest first."""
    wrong = [(c.case, {e.output: e for e in c.comparisons if e.mismatches}) for c in calls]
    wrong.sort(key=lambda each: (not each[0].is_ordinary, each[0].main.size))
    return [(case.inputs, outputs) for case, outputs in wrong if outputs]


@own_pattern.register
def _in_routing(contract: Route, calls: Sequence[Probe]) -> Pattern | None:
    failing = _failing(calls)
    wrong_tokens = [
        inputs
        | {"logits": inputs["logits"][np.any([e.wrong.any(axis=1) for e in outputs.values()], 0)]}
        for inputs, outputs in failing
    ]
    routings = list(map(contract.routing, wrong_tokens))
    tops = (np.abs(Interval.of(each.logits).value.max(axis=1)) for each in routings)
    is_softmax, (inputs, outputs) = contract.options.scoring == "softmax", failing[0]
    if all(each.is_undefined.all() for each in routings):
        return (
            "nan-routing",
            f"only tokens with NaN or inf go wrong: {_choice(contract, *failing[0])}",
        )
    if is_softmax and not any((top <= _EXP_LIMIT).any() for top in tops):
        return (
            "exp-overflow",
            "only tokens with large logits go wrong: exp needs their maximum subtracted",
        )
    if all(
        each.keys() == {"topk_weights"} and _is_reordered(each["topk_weights"])
        for _, each in failing
    ):
        return "weights-misordered", "the weights are right, but not in the order of topk_ids"
    if any(each.keys() != {"topk_ids"} for _, each in failing):
        return None
    missed = min(each["topk_ids"].expected[each["topk_ids"].wrong].min() for _, each in failing)
    given = max(call.outputs["topk_ids"].max(initial=0) for call in calls)
    never = f"it overlooks only experts from {missed} on: " if missed > given >= 0 else ""
    return "wrong-expert", never + _choice(contract, inputs, outputs)


def _is_reordered(weights: Any) -> bool:
    """Whether the wrong tokens' weights, which do not fit as they are, fit once they are sorted."""
    tokens = weights.wrong.any(axis=1)
    ranks = [rank_of(weights.format, codes[tokens]) for codes in (*weights.ends, weights.actual)]

    def fit(low: Array, high: Array, actual: Array) -> Array:
        return np.asarray(((low <= actual) & (actual <= high)).all(axis=1))

    return bool((fit(*map(np.sort, ranks)) & ~fit(*ranks)).all())


def _choice(contract: Route, inputs: Inputs, outputs: dict[str, Any]) -> str:
    ids = outputs["topk_ids"]
    token, slot = first_index(ids.wrong)
    expert, count = ids.actual[token, slot], inputs["logits"].shape[1]
    if not 0 <= expert < count:
        return f"token {token} is given expert {expert}, but there are {count}"
    if np.count_nonzero(ids.actual[token] == expert) > 1:
        return f"token {token} is given expert {expert} more than once"
    routing = contract.routing(contract.signature.cropped(inputs, 0, slice(token, token + 1)))
    order, wanted = routing.experts.best(count)[0].tolist(), ids.expected[token, slot]
    return (
        f"token {token} is given expert {expert}, its number {order.index(expert) + 1} of {count}, "
        f"in place of expert {wanted}, its number {order.index(wanted) + 1}"
    )


@own_pattern.register
def _in_a_sort(contract: Align, calls: Sequence[Probe]) -> Pattern | None:
    failing = _failing(calls)
    inputs, outputs = failing[0]
    names, ids = {name for _, each in failing for name in each}, inputs["topk_ids"]
    if len(names) > 1:
        return None
    ((name, wrong),) = outputs.items()
    (at,) = first_index(wrong.wrong)
    actual, wanted = wrong.actual[at], wrong.expected[at]
    if name == "padded_total":
        return (
            "wrong-total",
            f"the runs are right, but padded_total is {actual} in place of {wanted}",
        )
    if all((each[name].actual[each[name].wrong] == MISSING).all() for _, each in failing):
        return "list-too-short", f"{name} ends before the last run does"
    if name == "expert_ids":
        return "wrong-expert", f"block {at} is given to expert {actual} in place of expert {wanted}"
    if all((e[name].expected[e[name].wrong] == i["topk_ids"].size).all() for i, e in failing):
        return (
            "wrong-padding",
            f"runs are padded with {actual} in place of tokens * top_k, {wanted}",
        )

    def pair(number: int) -> str:
        if not 0 <= number < ids.size:
            return "padding" if number == ids.size else f"{number}, which is no pair,"
        token, slot = divmod(number, ids.shape[1])
        return f"token {token}, slot {slot} (expert {ids[token, slot]})"

    return "wrong-token", f"a run holds {pair(int(actual))} in place of {pair(int(wanted))}"


class _Terms(NamedTuple):
    """What an output may be made of: `rows` of `tokens` at `experts`, with their `weights`."""

    tokens: Array
    experts: Array
    rows: Array
    weights: Array


@own_pattern.register
def _in_a_layer(contract: Layer, calls: Sequence[Probe]) -> Pattern | None:
    if _divides_by_zero(contract, calls):
        return "zero-amax", "a token with a block of zeros gets NaN, as when dividing by its amax"
    if contract.options.weight_on not in ("output", "intermediate"):
        return None

    def candidates(inputs: Inputs, token: int) -> Iterator[_Terms]:
        local, most = experts_in(inputs), inputs["x"].shape[1] // 2
        names = np.arange(len(inputs["w2"]))
        if "expert_map" in inputs:
            names = (inputs["expert_map"] == names[:, None]).argmax(axis=1)
        wanted = np.zeros((len(local), len(names) + 1))
        np.add.at(wanted[token], local[token], inputs["topk_weights"][token])
        wanted, own = wanted[:, :-1], np.arange(len(local))[:, None] == token
        # Its own experts, then every expert, then the other tokens too.
        for tried in (wanted != 0, own & (names >= 0), np.ones(wanted.shape, bool)):
            if np.count_nonzero(tried) <= most:
                tokens, experts = np.nonzero(tried)
                ones = Interval.of(np.ones((len(tokens), 1)))
                rows = contract.experts(inputs).steps(inputs["x"][tokens], experts, ones).rows
                yield _Terms(tokens, names[experts], rows.value, wanted[tried])

    return _in_sums(calls, candidates, "expert {}")


@own_pattern.register
def _in_a_sum(contract: Combine, calls: Sequence[Probe]) -> Pattern | None:
    def candidates(inputs: Inputs, token: int) -> Iterator[_Terms]:
        rows, is_counted = inputs["rows"], counts(inputs)
        own = np.arange(len(rows))[:, None] == token
        wanted = own * inputs.get("topk_weights", 1.0) * is_counted
        for tried in (own & is_counted, is_counted):
            if np.count_nonzero(tried) <= rows.shape[2] // 2:
                tokens, slots = np.nonzero(tried)
                yield _Terms(tokens, slots, Interval.of(rows[tried]).value, wanted[tried])

    return _in_sums(calls, candidates, "slot {}")


def _divides_by_zero(contract: Layer, calls: Sequence[Probe]) -> bool:
    """Whether every wrong output is NaN, in a token that has an amax of zero."""
    if contract.scaling is None or (block := contract.scaling.block) is None:
        return False
    for inputs, outputs in _failing(calls):
        x, out = inputs["x"], outputs["out"]
        has_zeros = (x.reshape(len(x), -1, block or x.shape[1]) == 0).all(axis=2).any(axis=1)
        if not (is_nan(out.format, out.actual) & has_zeros.reshape(-1, 1))[out.wrong].all():
            return False
    return True


def _in_sums(
    calls: Sequence[Probe], candidates: Callable[[Inputs, int], Iterator[_Terms]], source: str
) -> Pattern | None:
    """Each wrong token that is examined must be a sum of whole rows, under some weights."""
    ordinary = [call for call in calls if call.case.is_ordinary]
    found = []
    for inputs, outputs in (_failing(ordinary) or _failing(calls))[-_MOST_CALLS:]:
        out = outputs["out"]
        for token in thinned(np.flatnonzero(out.wrong.any(axis=1)), _TOKENS_OF_A_CALL).tolist():
            actual, expected = (values_of(out.format, c[token]) for c in (out.actual, out.expected))
            if not np.isfinite([actual, expected]).all():
                return None
            fits = (_fitted(token, t, actual, expected, source) for t in candidates(inputs, token))
            found.append(next(filter(None, fits), None))
    patterns = [each for each in found if each]
    if 2 * len(patterns) <= len(found):
        return None
    cause, text = min(patterns, key=lambda each: _CAUSES.index(each[0]))
    examined = f"{len(patterns)} of {counted(len(found), 'wrong token')} examined"
    return cause, f"{text} (such a sum of whole rows fits {examined})"


def _fitted(
    token: int, terms: _Terms, actual: Array, expected: Array, source: str
) -> Pattern | None:
    if not np.isfinite(terms.rows).all():
        return None
    # An output that is merely small lacks no row.
    distances = np.linalg.norm([actual.astype(np.float64) - expected, actual], axis=1)
    noise = _NOISE * distances[distances > 0].min(initial=distances[0])
    error = actual - terms.weights @ terms.rows
    changes = np.linalg.lstsq(terms.rows.T, error, rcond=None)[0]
    sizes = np.linalg.norm(terms.rows, axis=1)
    changes[np.abs(changes) * sizes <= noise] = 0
    if np.linalg.norm(error - changes @ terms.rows) > 2 * noise or not changes.any():
        return None
    weights = terms.weights + changes
    is_lost = (changes != 0) & (np.abs(weights) < _NOISE * np.abs(terms.weights))
    is_new = (changes != 0) & (terms.weights == 0)

    def name(where: Array) -> str:
        at = int(np.argmax(where))
        whose = "" if terms.tokens[at] == token else f" for token {terms.tokens[at]}"
        return f"the row of {source.format(terms.experts[at])}{whose}"

    instead = f" in place of {name(is_lost)}" if is_lost.any() else ""
    if (is_others := is_new & (terms.tokens != token)).any():
        return "wrong-token", f"token {token} gets {name(is_others)}{instead}"
    if is_new.any():
        cause = "wrong-expert" if instead else "extra-expert"
        return cause, f"token {token} gets {name(is_new)}{instead or ', which is not its own'}"
    if is_lost.sum() == np.count_nonzero(changes):
        return "missing-expert", f"token {token} lacks {name(is_lost)}"
    at = int(np.argmax((changes != 0) & ~is_lost))
    text = f"by {weights[at]:.3g} in place of {terms.weights[at]:.3g}"
    return "wrong-routing-weight", f"token {token} weighs {name((changes != 0) & ~is_lost)} {text}"
