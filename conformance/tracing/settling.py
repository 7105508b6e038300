"""Which of a function's 16-bit roundings a kernel keeps, and whether its ranges can judge it."""

import heapq
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
from torch.fx import Node

from bitparity.conformance.core.codes import codes_at
from bitparity.conformance.tracing.evaluation import Evaluation, Kept, Rounding, name_of
from bitparity.conformance.tracing.graph import source_of
from bitparity.conformance.tracing.outputs import allowed_by
from bitparity.reference.bounds.intervals import Interval

# A range is wide from this share of its tensor's typical size; a tensor, from this share of those.
_WIDE_RANGE, _WIDE_TENSOR = 1 / 4, 1 / 16
_TRIES_FOR_EACH_ROUNDING = 8


def kept_roundings(evaluations: Sequence[Evaluation], only_shown: bool = False) -> Kept:
    """The choice under which the fewest outputs are wrong, for calls that share one trace.

    Under `only_shown`, a rounding is left undecided if the other choice fits as well.
    """
    roundings = evaluations[0].optional_roundings
    demands_all = evaluations[0].options.roundings == "all"
    fixed = {each: True for each in roundings if demands_all and each.operand is None}

    def mismatches(chosen: Kept) -> int:
        return sum(_mismatches(each, {**fixed, **chosen}) for each in evaluations)

    best = _best_choice([each for each in roundings if each not in fixed], mismatches)
    if only_shown and best:
        least = mismatches(best)
        best = {r: kept for r, kept in best.items() if mismatches(best | {r: not kept}) > least}
    return fixed | best


def _mismatches(evaluation: Evaluation, kept: Kept) -> int:
    wrong = 0
    for each in allowed_by(evaluation, kept):
        if (own := evaluation.observed.get(each.output)) is not None:
            codes = (
                own
                if each.format.kind == "integer"
                else codes_at(own, each.format, overflow="nonfinite")
            )
            wrong += int(each.rejects(codes).sum())
    return wrong


def too_wide(evaluation: Evaluation, kept: Kept) -> str | None:
    """The message for the first of the kernel's outputs that its range cannot judge."""
    for name, x in evaluation.outputs(kept).items():
        if name in evaluation.observed and _is_wide(x):
            output = evaluation.trace.outputs[name]
            feeding = ancestors(output, lambda node: True)
            steps = (step for step in evaluation.steps(kept) if step[0] in feeding)
            wide = (n for n, y in steps if "empty" not in name_of(n) and _is_wide(y))
            return (
                f"{name} cannot be judged: its range is too wide. It grew at\n"
                f"{source_of(next(wide, output))}\n"
                f"Avoid a difference of nearly equal values there, or declare the `chain` of "
                f"a long sum."
            )
    return None


def _best_choice(
    roundings: Sequence[Rounding], mismatches: Callable[[Kept], int]
) -> dict[Rounding, bool]:
    """Decides one rounding after another, always going on from the fewest mismatches.

    An undecided rounding allows both results, so deciding it can only add mismatches.
    """
    for is_kept in (True, False):
        if not roundings or not mismatches(dict.fromkeys(roundings, is_kept)):
            return dict.fromkeys(roundings, is_kept)
    # Ties go to the choice that is further on, and then to the earlier one.
    queue: list[tuple[int, int, int, dict[Rounding, bool]]] = [(0, 0, 0, {})]
    order = count(1)
    while len(chosen := heapq.heappop(queue)[-1]) < len(roundings):
        if next(order) > 3 * _TRIES_FOR_EACH_ROUNDING * len(roundings):
            queue.clear()
        for is_kept in (True, False):
            further = chosen | {roundings[len(chosen)]: is_kept}
            heapq.heappush(queue, (mismatches(further), -len(further), next(order), further))
    return chosen


def ancestors(node: Node, is_followed: Callable[[Node], bool]) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        if is_followed(each := pending.pop()):
            pending += set(each.all_input_nodes) - found
            found |= set(each.all_input_nodes)
    return found


def _is_wide(x: object) -> bool:
    if not isinstance(x, Interval) or not x.value.size:
        return False
    with np.errstate(all="ignore"):
        finite = x.value[np.isfinite(x.value)]
        typical = np.sqrt(np.square(finite).sum() / max(finite.size, 1))
        return bool(np.mean(x.high - x.low > _WIDE_RANGE * typical) > _WIDE_TENSOR)
