"""Operators that only move elements. The operator itself moves each end, and each choice."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from bitparity.conformance.tracing.nodes import dtype_of, example_of, is_float, name_of
from bitparity.conformance.tracing.ranges.context import Context, NoRule
from bitparity.conformance.tracing.ranges.integers import Choices, choices_of, held_in
from bitparity.conformance.tracing.ranges.range import Range, any_of
from bitparity.conformance.tracing.ranges.sums import accumulated

# These take one tensor, and nothing but its elements ends up in the result.
REARRANGEMENTS = {
    *("view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "alias", "clone"),
    *("lift_fresh_copy", "slice", "select", "repeat", "flip", "diagonal", "unfold"),
}
# By name, the place of the indices among the arguments.
_READS = {"index": 1, "embedding": 1, "index_select": 2, "gather": 2}
_WRITES = {"index_put": 1, "masked_scatter": 1, "scatter": 2, "scatter_add": 2, "scatter_reduce": 2}
MOVES = {
    *REARRANGEMENTS,
    *_READS,
    *_WRITES,
    *("split_with_sizes", "cat", "constant_pad_nd", "slice_scatter", "select_scatter"),
    "as_strided",
}


def adds(node: Node) -> bool:
    """Whether a write at indices adds to what is there."""
    target, aten = node.target, torch.ops.aten
    if target in (aten.index_put.default, aten.index_put_.default):
        return bool(any(node.args[3:]) or node.kwargs.get("accumulate"))
    return "scatter_add" in str(target) or ("scatter_reduce" in str(target) and "sum" in node.args)


def move(node: Node, *given: Any) -> Any:
    """The ends are laid out row by row, whatever strides the traced tensors had."""
    target: Any = node.target
    aten = torch.ops.aten
    if target in (aten.view.default, aten._unsafe_view.default):
        return torch.reshape(*given)
    if name_of(node) == "as_strided":
        x, size, strides, *offset = given
        base = example_of(node.all_input_nodes[0])
        stored = x.new_empty_strided(base.shape, base.stride())
        if any(offset) or stored.untyped_storage().nbytes() != x.numel() * x.itemsize:
            raise NoRule("Strides into a slice have no rule; use `view` and indexing.")
        return stored.copy_(x).as_strided(size, strides)
    return target(*given, **node.kwargs)


def moved(c: Context, *given: Any) -> Any:
    node, name = c.step.node, c.step.name
    # A number is what a padding or a scatter writes.
    given = tuple(c.number(x).low.item() if isinstance(x, float) else x for x in given)
    place = _READS.get(name) or _WRITES.get(name)
    if place is None:
        return _of_ends(c, given)
    if "reduce" in node.kwargs or (name == "scatter_reduce" and given[4] in ("prod", "mean")):
        raise NoRule("Only sums, maxima and minima can be taken at indices; use scatter_add.")
    nodes, indices = _in(node.args[place], Node), _in(given[place], Range)

    def with_indices(chosen: Sequence[Tensor], source: Any = given[0]) -> list[Any]:
        typed = iter(each.to(dtype_of(n)) for each, n in zip(chosen, nodes, strict=True))
        filled = map_aggregate(given[place], lambda x: x if x is None else next(typed))
        return [source, *given[1:place], filled, *given[place + 1 :]]

    if all(x.is_point for x in indices):
        arguments = with_indices([x.low for x in indices])
        return _added(c, arguments) if adds(node) else _of_ends(c, arguments)
    if name in _READS and torch.bool not in map(dtype_of, nodes):
        y = _read_near_ties(c, given, indices, with_indices)
    else:
        y = _written_near_ties(c, given, indices, with_indices)
    return y if is_float(node) else held_in(y, c.step.dtype)


def _in(arguments: Any, kind: type) -> list[Any]:
    return [each for each in tree_leaves(arguments) if isinstance(each, kind)]


def _of_ends(c: Context, given: Sequence[Any]) -> Any:
    def results_for(part: Callable[[Range], Tensor]) -> list[Tensor]:
        ends = map_aggregate(tuple(given), lambda x: part(x) if isinstance(x, Range) else x)
        results = move(c.step.node, *ends)
        return [results] if isinstance(results, Tensor) else list(results)

    operands: list[Range] = _in(list(given), Range)
    if all(x.is_point for x in operands):
        results = list(map(Range.of, results_for(attrgetter("low"))))
    else:
        ends = [results_for(attrgetter(name)) for name in ("value", "low", "high")]
        results = list(map(Range, *ends))
    if c.step.name == "scatter_reduce":
        results = [_with_unknown_extremes(c, given, results[0])]
    elif c.step.is_whole and any(isinstance(x, Choices) for x in operands):
        lists = {x: choices_of(x) for x in operands}

        def choice(number: int, x: Range) -> Tensor:
            return lists[x][min(number, len(lists[x]) - 1)]

        numbers = range(max(map(len, lists.values())))
        each = zip(*(results_for(partial(choice, number)) for number in numbers), strict=True)
        orders = all(x.is_point or getattr(x, "whole_orders", False) for x in operands)
        results = [
            Choices(y.value, y.low, y.high, torch.stack(listed), orders)
            for y, listed in zip(results, each, strict=True)
        ]
    return results if c.step.name == "split_with_sizes" else results[0]


def _with_unknown_extremes(c: Context, given: Sequence[Any], y: Range) -> Range:
    """A maximum at indices has either zero, and may be anything if one of its operands may."""
    start, dim, index, source = given[:4]
    is_open = start.is_open.double().scatter_add(dim, index, source.is_open.double()) > 0
    return (y if c.step.is_whole else y.with_either_zero()).open_where(is_open)


def _added(c: Context, given: Sequence[Any]) -> Range:
    (at,) = (n for n, each in enumerate(given) if n and isinstance(each, Range))

    def place(start: Tensor, terms: Tensor) -> Tensor:
        sums: Tensor = move(c.step.node, start, *given[1:at], terms, *given[at + 1 :])
        return sums

    return accumulated(place, given[0], given[at], c.step.dtype)


Arguments = Callable[..., list[Any]]


def _read_near_ties(
    c: Context, given: Sequence[Any], indices: Sequence[Range], arguments: Arguments
) -> Range:
    """Any of the elements that an index may name, or anything if its choices are not listed."""
    source, name = given[0], c.step.name
    if name == "index":
        axes = [axis for axis, each in enumerate(given[1]) if each is not None]
    else:
        axes = [0 if name == "embedding" else given[1]]
    sizes = [(source.shape or (1,))[axis] for axis in axes]

    def within(chosen: Sequence[Tensor]) -> list[Tensor]:
        least = -(name == "index")
        return [x.nan_to_num().clamp(least * n, n - 1) for x, n in zip(chosen, sizes, strict=True)]

    lists = list(map(choices_of, indices))
    is_alone = sum(not x.is_point for x in indices) == 1
    numbers = range(max(map(len, lists)) if is_alone else 0)
    tried = [
        [x.known_value for x in indices],
        *([each[n % len(each)] for each in lists] for n in numbers),
    ]
    y = _one_of([_of_ends(c, arguments(within(chosen))) for chosen in tried], c, indices)
    unlisted = [
        each[0].isnan() if is_alone else x.low != x.high
        for each, x in zip(lists, indices, strict=True)
    ]
    if not any(map(any_of, unlisted)):
        return y
    # Where indices of 0 and of 1 read different places, one of those indices is not listed.
    numbered = torch.arange(source.low.numel(), device=c.device).view(source.shape)
    first, second = (
        move(c.step.node, *arguments(within([each * n for each in unlisted]), numbered))
        for n in (0.0, 1.0)
    )
    return y.open_where(first != second)


def _written_near_ties(
    c: Context, given: Sequence[Any], indices: Sequence[Range], arguments: Arguments
) -> Range:
    """Followed for the orders of a sort and for a mask; otherwise a row, or all, is unknown."""
    node, name = c.step.node, c.step.name
    (index, *others) = (x for x in indices if not x.is_point)
    is_mask = name == "index_put" and dtype_of(_in(node.args[1], Node)[0]) == torch.bool
    is_followed = getattr(index, "whole_orders", False) or (
        is_mask and len(indices) == 1 and given[2].value.numel() == 1
    )
    if others or adds(node) or name not in ("scatter", "index_put"):
        return c.anything()
    each = choices_of(index)
    is_unknown = each[0].isnan() if is_followed else index.low != index.high
    if any_of(is_unknown):
        is_unknown = is_unknown.any(given[1], keepdim=True) if name == "scatter" else is_unknown
        fits = name == "scatter" and all(
            mine == whole or axis == given[1] % len(c.step.shape)
            for axis, (mine, whole) in enumerate(zip(index.shape, c.step.shape, strict=True))
        )
        if not fits:
            return c.anything()
    value = index.known_value
    tried = [value, *(each.where(~is_unknown, value) if is_followed else ())]
    results = [
        _of_ends(c, arguments([chosen if x is index else x.low for x in indices]))
        for chosen in tried
    ]
    return _one_of(results, c, ()).open_where(is_unknown)


def _one_of(results: Sequence[Range], c: Context, indices: Sequence[Range]) -> Range:
    """The first of `results` is the one without error."""
    either = reduce(Range.hull, results)
    if not c.step.is_whole or len(results) == 1 or not all(x.is_point for x in results):
        return either
    orders = any(getattr(x, "whole_orders", False) for x in indices)
    return Choices.among(torch.stack([x.low for x in results[1:]]), either, orders)
