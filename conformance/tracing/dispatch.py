"""Finding a node's rule, and giving it its operands."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.nodes import dtype_of, is_float
from bitparity.conformance.tracing.ranges import moves
from bitparity.conformance.tracing.ranges.arithmetic import or_flushed
from bitparity.conformance.tracing.ranges.casts import HALVES, cast
from bitparity.conformance.tracing.ranges.complex_numbers import of_complex
from bitparity.conformance.tracing.ranges.context import Context, NoRule, Step
from bitparity.conformance.tracing.ranges.integers import Choices, combined, fits, held_in
from bitparity.conformance.tracing.ranges.range import Range, any_of

_LARGEST_WHOLE = 2**53
_DIVISIONS = ("div", "fmod", "remainder")
_WAYS_ROUND = {
    "attention": "call `scaled_dot_product_attention`, or use an `attention/` contract",
    "_mm": "multiply each operand by its scales, and use `@`",
    "rand": "make the random numbers outside, and pass them in",
}


Live = Mapping[Node, Any]


def result_of(c: Context, live: Live, keeps: Callable[[int], bool | None]) -> Any:
    """`keeps` says whether the kernel rounds the operand at a place to 16 bits."""
    step, node, name = c.step, c.step.node, c.step.name
    tags = getattr(node.target, "tags", ())
    if any(dtype_of(each).is_complex for each in (node, *node.all_input_nodes)):
        return of_complex(c, *_ranges_of(node.args, live))
    if node.target is operator.getitem:
        results, place = _ranges_of(node.args, live)
        return results[place] if is_float(node) else _typed(step, results[place])
    if name in rules.MOVES:
        y = moves.moved(c, *_ranges_of(node.args, live))
        return _typed(step, y) if moves.adds(node) else y
    if step.is_whole and (torch.Tag.pointwise in tags or name in rules.WIDE_INTEGERS):
        return _typed(step, _of_integers(c, live))
    if name in rules.ELEMENTWISE:
        operands = list(_as_ranges(c, node.args, live))
        for place, dtype in step.narrowed.items():
            operands[place] = if_kept(operands[place], dtype, keeps(place))
        flushes = c.is_fast and name in rules.FLUSHING
        operands = list(map(or_flushed, operands)) if flushes else operands
        y = rules.ELEMENTWISE[name](c, *operands, **_as_ranges(c, node.kwargs, live))
        y = or_flushed(y) if flushes else y
        unbounded = [
            live[each].is_open for each in node.all_input_nodes if not live[each].is_finite
        ]
        return _typed(step, y.open_where(reduce(torch.logical_or, unbounded)) if unbounded else y)
    if name in rules.OTHERS:
        given, more = _ranges_of((node.args, node.kwargs), live)
        return _typed(step, rules.OTHERS[name](c, *given, **more))
    is_random = torch.Tag.nondeterministic_seeded in tags
    if name in rules.OF_CERTAIN_OPERANDS or (step.is_whole and not is_random):
        return _typed(step, _of_certain_operands(c, live))
    ways = (way for part, way in _WAYS_ROUND.items() if part in name)
    way_round = next(ways, "write it with simpler operators, or pass its result in")
    raise NoRule(f"{node.target} has no rule; {way_round}.")


def _typed(step: Step, y: Any) -> Any:
    """Integers within their type, and 8-bit floats on their grid."""
    if not isinstance(y, Range) or step.dtype in (*HALVES, torch.float32, torch.float64):
        return y
    if step.dtype.is_floating_point:
        return y if step.name == "view_dtype" else cast(y, step.dtype)
    y = held_in(y, step.dtype)
    if y.is_point or torch.equal(y.low, y.high):
        return Range.of(y.low + 0.0)
    if isinstance(y, Choices):
        return y
    return Range(y.value + 0.0, y.low.ceil().add_(0.0), y.high.floor().add_(0.0))


def if_kept(x: Range, dtype: torch.dtype, is_kept: bool | None) -> Range:
    return x if is_kept is False else cast(x, dtype) if is_kept else x.hull(cast(x, dtype))


def _ranges_of(arguments: Any, live: Live) -> Any:
    return map_arg(arguments, live.__getitem__)


def _as_ranges(c: Context, arguments: Any, live: Live) -> Any:
    """Numbers too. Beside floats, a wide integer is rounded to float32 first."""

    def as_range(each: Any) -> Any:
        if not isinstance(each, Node):
            return c.number(each) if isinstance(each, int | float) else each
        is_wide = not (c.step.is_whole or is_float(each)) and dtype_of(each).itemsize >= 4
        return live[each].rounded_or_not() if is_wide else live[each]

    return map_aggregate(arguments, as_range)


def checked(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in (torch.int64, torch.uint64) and any_of(values.abs() >= _LARGEST_WHOLE):
        raise NoRule("Integers from 2**53 on cannot be followed; split them into halves.")
    return values


def _by_torch(c: Context, *operands: Tensor) -> Any:
    """The node's own operator, on operands that are held in float64."""
    node = c.step.node
    nodes, target = node.all_input_nodes, node.target
    typed = {n: x.to(dtype_of(n)) for n, x in zip(nodes, operands, strict=True)}
    given, more = _ranges_of((node.args, node.kwargs), typed)
    if c.step.name in _DIVISIONS and isinstance(given[1], Tensor):
        # One of the choices may be a zero that never occurs.
        given = given[0], given[1].masked_fill(given[1] == 0, 1)
    assert callable(target)
    results = target(*given, **{**more, "device": c.device} if "device" in more else more)
    if isinstance(results, Tensor):
        return checked(results.to(c.step.dtype).double(), c.step.dtype)
    return [checked(each.double(), each.dtype) for each in results]


def _of_integers(c: Context, live: Live) -> Range:
    """Elementwise: on the ranges if that loses nothing, and otherwise for each choice."""
    node, rule = c.step.node, rules.WIDE_INTEGERS.get(c.step.name)
    operands = [live[each] for each in node.all_input_nodes]

    def on_ranges(*ranges: Range) -> Range:
        assert rule
        given, more = _as_ranges(
            c, (node.args, node.kwargs), dict(zip(node.all_input_nodes, ranges, strict=True))
        )
        y: Range = rule(c, *given, **more)
        return y

    is_plain = not any(isinstance(x, Choices) for x in operands)
    if c.step.name in rules.GAPLESS and is_plain and not all(x.is_point for x in operands):
        y = on_ranges(*operands)
        if fits(y, c.step.dtype):
            return y
    return combined(lambda *x: _by_torch(c, *x), operands, c.step.dtype, rule and on_ranges)


def _selected(values: Tensor) -> Range:
    """The two zeros are equal, so either may be selected for one."""
    return Range.of(values).with_either_zero()


def _of_certain_operands(c: Context, live: Live) -> Any:
    node = c.step.node
    operands = [live[each] for each in node.all_input_nodes]
    if not any(any_of(x.low < x.high) for x in operands):
        results = _by_torch(c, *(x.low for x in operands))
        return list(map(_selected, results)) if isinstance(results, list) else _selected(results)
    examples = node.meta["val"]
    return c.anything() if isinstance(examples, Tensor) else list(map(c.anything, examples))
