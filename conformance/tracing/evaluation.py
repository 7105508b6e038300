"""Running a traced function on ranges, under one choice of the roundings that a kernel keeps."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.choices import on_host
from bitparity.conformance.tracing.graph import Trace, source_of
from bitparity.conformance.tracing.nodes import dtype_of, held_as, is_float, name_of, shape_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.plan import plan_of
from bitparity.conformance.tracing.ranges import moves
from bitparity.conformance.tracing.ranges.casts import HALVES, cast
from bitparity.conformance.tracing.ranges.context import Context, NoRule, Step
from bitparity.conformance.tracing.ranges.integers import Choices, combined, fits, held_in
from bitparity.conformance.tracing.ranges.range import Range, any_of
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval

_LARGEST_WHOLE = 2**53
_DIVISIONS = ("div", "fmod", "remainder")
_WAYS_ROUND = {
    "attention": "write out the scores, the softmax and the product with V",
    "_mm": "multiply each operand by its scales, and use `@`",
    "rand": "make the random numbers outside, and pass them in",
}


class Rounding(NamedTuple):
    """To 16 bits: of a node's result, or else of the number or 0-d tensor that is its `operand`."""

    node: Node
    operand: int | None = None


Kept = Mapping[Rounding, bool]
Live = Mapping[Node, Any]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`observed` holds the values of the kernel's outputs, from which what depends on them starts.

    It runs where its first input is, which for arrays is the CPU. The kernel ran on `device`.
    A rounding that a method's `kept` does not name may go either way.
    """

    trace: Trace
    inputs: Mapping[str, Array | Tensor]
    observed: Mapping[str, Array | Tensor]
    options: TracedOptions
    device: str = "cpu"
    _latest: list[Any] = field(default_factory=list, init=False, repr=False)
    _products: dict[Node, Range] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def optional_roundings(self) -> list[Rounding]:
        return [
            Rounding(step.node, place)
            for step in plan_of(self.trace)
            for place in (*step.narrowed, *([None] if step.may_skip_rounding else []))
        ]

    def outputs(self, kept: Kept) -> dict[str, Interval]:
        return {name: on_host(x) for name, x in self.output_ranges(kept).items()}

    def steps(self, kept: Kept) -> Iterator[tuple[Node, Any]]:
        """Each node's interval, before its rounding to 16 bits."""
        return ((node, on_host(x)) for node, x in self.ranges(kept))

    def mismatches(self, kept: Kept) -> int:
        """The number of observed elements that are wrong."""
        ranges = self.output_ranges(kept)
        return sum(
            int((~ranges[name].admits(own)).count_nonzero()) for name, own in self._outputs.items()
        )

    def output_ranges(self, kept: Kept) -> dict[str, Range]:
        if not self._latest or self._latest[0] != kept:
            self._latest.clear()
            wanted = set(self.trace.outputs.values())
            found = {node: x for node, x in self.ranges(kept) if node in wanted}
            named = {
                name: cast(found[node], dtype_of(node)) if is_float(node) else found[node]
                for name, node in self.trace.outputs.items()
            }
            self._latest[:] = dict(kept), named
        ranges: dict[str, Range] = self._latest[1]
        return ranges

    def ranges(self, kept: Kept) -> Iterator[tuple[Node, Any]]:
        """Each node's range. It is let go after its last use."""
        live: dict[Node, Any] = {}
        # An output is judged by its own range, and not by what the kernel has made of it.
        unseen: dict[Node, Range] = {}
        for step in plan_of(self.trace):
            node = step.node
            source = self._on_way_out.get(node)
            try:
                given = live | {source: unseen[source]} if source in unseen else live
                result = self._result(step, given, kept)
            except NoRule as error:
                raise InputError(f"{source_of(node)}\n{error}") from None
            live[node] = passed = _rounded(step, result, kept)
            # A kernel that drops a rounding goes on from a value that it does not show.
            is_shown = not step.may_skip_rounding or kept.get(Rounding(node))
            if node in self._own and is_shown:
                unseen[node], live[node] = passed, _narrowed_to(self._own[node], passed)
            yield node, result
            del result, passed
            for operand in step.last_uses:
                del live[operand]
                unseen.pop(operand, None)

    @cached_property
    def _home(self) -> torch.device:
        first = next(iter(self.inputs.values()), None)
        return first.device if isinstance(first, Tensor) else torch.device("cpu")

    def _values(self, given: Array | Tensor) -> Tensor:
        if not isinstance(given, Tensor):
            with np.errstate(invalid="ignore"):
                return torch.from_numpy(np.array(given, np.float64, order="C")).to(self._home)
        return _widened(given.detach().to(self._home))

    @cached_property
    def _outputs(self) -> dict[str, Tensor]:
        return {
            name: self._values(own).reshape(shape_of(self.trace.outputs[name]))
            for name, own in self.observed.items()
        }

    @cached_property
    def _on_way_out(self) -> dict[Node, Node]:
        """The nodes that only rearrange a result into an observed output, and what each takes."""
        found = {}
        for name in self.observed:
            node = self.trace.outputs[name]
            while (source := _rearranged_from(node)) is not None:
                found[node], node = source, source
        return found

    @cached_property
    def _own(self) -> dict[Node, Tensor]:
        """What the outputs show of the nodes that others read. NaN stands for what they do not."""
        found = {}
        for name, own in self._outputs.items():
            path = [self.trace.outputs[name]]
            while path[-1] in self._on_way_out:
                path.append(self._on_way_out[path[-1]])
            read = [
                n
                for n in path
                if _chooses(n) or {u.op for u in n.users if u not in path} - {"output"}
            ]
            for node in path[: path.index(read[-1]) + 1] if read else ():
                if node in read and node.op == "call_function":
                    found[node] = own
                if node is not read[-1]:
                    own = _put_back(node, own)
        return found

    @cached_property
    def choosing(self) -> dict[Node, Tensor]:
        """The sorts and the like whose indices the kernel shows, and those indices."""
        return {_chooses(node) or node: own for node, own in self._own.items() if _chooses(node)}

    def _result(self, step: Step, live: Live, kept: Kept) -> Any:
        node, name = step.node, step.name
        if step.dtype.is_complex:
            raise NoRule("Complex numbers have no rule; write out the real and imaginary parts.")
        if node.op == "placeholder":
            key = next(key for key, each in self.trace.inputs.items() if each is node)
            return Range.of(_checked(self._values(self.inputs[key]), step.dtype))
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.trace.module)
            return Range.of(_checked(self._values(constant), step.dtype))
        if node.target is operator.getitem:
            results, place = _ranges_of(node.args, live)
            return _typed(step, results[place]) if not is_float(node) else results[place]
        if node in self._products:
            return self._products[node]
        c = Context(step, self.options, self._home, self.device, self.choosing.get(node))
        result = _by_rule(c, live, kept)
        if name in rules.PRODUCTS and not step.follows_a_rounding:
            self._products[node] = result
        return result


def _by_rule(c: Context, live: Live, kept: Kept) -> Any:
    step, node, name = c.step, c.step.node, c.step.name
    tags = getattr(node.target, "tags", ())
    if name in rules.MOVES:
        y = moves.moved(c, *_ranges_of(node.args, live))
        return _typed(step, y) if moves.adds(node) else y
    if step.is_whole and (torch.Tag.pointwise in tags or name in rules.WIDE_INTEGERS):
        return _typed(step, _of_integers(c, live))
    if name in rules.ELEMENTWISE:
        operands = list(_as_ranges(c, node.args, live))
        for place, dtype in step.narrowed.items():
            operands[place] = _if_kept(operands[place], dtype, kept.get(Rounding(node, place)))
        y = rules.ELEMENTWISE[name](c, *operands, **_as_ranges(c, node.kwargs, live))
        unbounded = [
            live[each].is_open for each in node.all_input_nodes if not live[each].is_finite
        ]
        return _typed(step, y.open_where(reduce(torch.logical_or, unbounded)) if unbounded else y)
    if name in rules.OTHERS:
        given, more = _ranges_of((node.args, node.kwargs), live)
        return _typed(step, rules.OTHERS[name](c, *given, **more))
    if step.is_whole and torch.Tag.nondeterministic_seeded not in tags:
        return _of_certain_integers(c, live)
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


def _rounded(step: Step, y: Any, kept: Kept) -> Any:
    if not step.rounds:
        return y
    return _if_kept(
        y, step.dtype, kept.get(Rounding(step.node)) if step.may_skip_rounding else True
    )


def _if_kept(x: Range, dtype: torch.dtype, is_kept: bool | None) -> Range:
    return x if is_kept is False else cast(x, dtype) if is_kept else x.hull(cast(x, dtype))


def _narrowed_to(own: Tensor, x: Range) -> Range:
    """The kernel's own values, wherever they are right."""
    is_right = (x.low <= own) & (own <= x.high)
    if not x.is_finite:
        is_right &= ~x.is_open
    return Range.of(own).where(is_right, x) if any_of(~is_right) else Range.of(own)


def _rearranged_from(node: Node) -> Node | None:
    name = name_of(node)
    if name not in (*moves.REARRANGEMENTS, "copy", "_to_copy"):
        return None
    source: Any = node.args[name == "copy"]
    keeps_values = dtype_of(source) == dtype_of(node) or not any(
        is_float(each) or dtype_of(each) == torch.bool for each in (source, node)
    )
    return (
        source if keeps_values and (name != "copy" or shape_of(source) == shape_of(node)) else None
    )


def _put_back(node: Node, own: Tensor) -> Tensor:
    """From a rearranged result to its operand."""
    if name_of(node) not in moves.REARRANGEMENTS:
        return own
    shape = shape_of(node.all_input_nodes[0])
    places = torch.arange(math.prod(shape), device=own.device).view(shape)
    return own.new_full(shape, math.nan).put_(moves.move(node, places, *node.args[1:]), own)


def _chooses(node: Node) -> Node | None:
    """The sort, or the like, whose indices a node holds."""
    if name_of(node) in ("argmax", "argmin"):
        return node
    if node.target is operator.getitem and node.args[1] == 1:
        (source,) = node.all_input_nodes
        return source if name_of(source) in rules.RANKINGS else None
    return None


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


def _widened(tensor: Tensor) -> Tensor:
    return tensor.view(held_as(tensor.dtype)).double()


def _checked(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in (torch.int64, torch.uint64) and any_of(values.abs() >= _LARGEST_WHOLE):
        raise NoRule("Integers from 2**53 on cannot be followed; split them into halves.")
    return values


def _by_torch(c: Context, *operands: Tensor) -> Any:
    """The node's own operator, on integers that are held in float64."""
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
        return _checked(results.to(c.step.dtype).double(), c.step.dtype)
    return [_checked(each.double(), each.dtype) for each in results]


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


def _of_certain_integers(c: Context, live: Live) -> Any:
    """Any other operator on integers is exact, or else may give anything."""
    node = c.step.node
    operands = [live[each] for each in node.all_input_nodes]
    if all(x.is_point for x in operands):
        results = _by_torch(c, *(x.low for x in operands))
        return list(map(Range.of, results)) if isinstance(results, list) else Range.of(results)
    examples = node.meta["val"]
    return c.anything() if isinstance(examples, Tensor) else list(map(c.anything, examples))
