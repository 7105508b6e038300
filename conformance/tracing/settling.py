"""Which of a function's 16-bit roundings a kernel keeps, and whether its ranges can judge it."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import torch
from torch.fx import Node

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.evaluation import Evaluation, Kept, Rounding
from bitparity.conformance.tracing.graph import source_of
from bitparity.conformance.tracing.nodes import ancestors, is_float, name_of
from bitparity.conformance.tracing.ranges.range import Range, ones_where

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
        return sum(each.mismatches({**fixed, **chosen}) for each in evaluations)

    best = _best_choice([each for each in roundings if each not in fixed], mismatches)
    if only_shown and best:
        least = mismatches(best)
        best = {r: kept for r, kept in best.items() if mismatches(best | {r: not kept}) > least}
    return fixed | best


def too_wide(evaluation: Evaluation, kept: Kept) -> str | None:
    """The message for the first of the kernel's outputs that its range cannot judge."""
    wide = (each for each in evaluation.deciding_ranges(kept) if _is_wide(each[2]))
    if (found := next(wide, None)) is None:
        return None
    if evaluation.options.zeros == "any":
        # The codes of the two zeros lie far apart, but that is no width.
        signed = evaluation.options.model_copy(update={"zeros": "signed"})
        return too_wide(replace(evaluation, options=signed), kept)
    name, last, _ = found
    feeding = ancestors(last)
    steps = (step for step in evaluation.ranges(kept) if step[0] in feeding)
    first = next((n for n, x in steps if "empty" not in name_of(n) and _is_wide(x)), last)
    return (
        f"{name} cannot be judged: its range is too wide. It grew at\n{source_of(first)}\n"
        f"{_advice(first)}"
    )


def _advice(node: Node) -> str:
    if any(name_of(each) == "attention_weights" for each in ancestors(node)):
        return (
            "The roundings of many small attention weights add up. Make the queries larger, so "
            "that fewer keys matter, or use the contract `attention/paged`."
        )
    if name_of(node) in rules.PRODUCTS:
        return (
            "Declare the kernel's `accumulation` and `promote_every`, or use small integers, whose "
            "sums are exact. A `gemm/` contract finds the accumulation itself."
        )
    is_rounding = name_of(node) in ("round", "floor", "ceil", "trunc")
    if is_rounding or not all(map(is_float, (node, *node.all_input_nodes))):
        return (
            "Near ties decide too much there. Use values of which fewer are ties, or return what "
            "the step chooses, and the rest follows it."
        )
    return "Avoid a difference of nearly equal values there, or declare the `chain` of a long sum."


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


def _is_wide(x: object) -> bool:
    """Elements that the function leaves undefined do not count, unless there are no others."""
    if not isinstance(x, Range) or x.is_point or not x.value.numel():
        return False
    is_defined = not x.value.sum().isnan()
    if is_defined and ones_where(torch.ne, x.low, x.high).mean() <= _WIDE_TENSOR:
        return False
    finite = x.value.nan_to_num(0, 0, 0)
    typical = (finite.square().sum() / x.value.isfinite().count_nonzero().clamp(min=1)).sqrt()
    is_undefined = x.value.isnan() & ~x.low.isnan()
    wide = ((x.high - x.low > _WIDE_RANGE * typical) & ~is_undefined).count_nonzero()
    defined = (~is_undefined).count_nonzero()
    return bool(wide > _WIDE_TENSOR * defined or not defined)
