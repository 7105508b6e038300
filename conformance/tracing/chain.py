"""For a failure's message: the values that lead to one element of an output, by source line."""

import operator
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from bitparity.conformance.judging.display import range_line
from bitparity.conformance.tracing.evaluation import Evaluation, Kept
from bitparity.conformance.tracing.graph import source_of
from bitparity.conformance.tracing.nodes import example_of, is_float, name_of, shape_of
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds.intervals import Interval
from bitparity.reports.model.record import Line

# Each with the place of its indices among its arguments.
_INDEXED = {
    "index": 1,
    "index_put": 1,
    "embedding": 1,
    "index_select": 2,
    "gather": 2,
    "scatter": 2,
}
_MOVES = (
    *("view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "alias", "flip", "cat"),
    *("slice", "select", "repeat", "slice_scatter", "select_scatter", *_INDEXED),
)
# Two halves of a rotation, or two nibbles of a byte.
_MOST_ELEMENTS = 2


def chain_to(evaluation: Evaluation, kept: Kept, output: str, index: Shape) -> list[Line]:
    """Each input's elements, and each line's last values. A reduction ends the chain."""
    graph = evaluation.trace
    used = {each for node in graph.module.graph.nodes for each in _index_nodes(node)}
    indices = {n: x.value for n, x in evaluation.steps(kept) if n in used} if used else {}
    places = _places_behind(graph.outputs[output], index, indices)
    names = {node: name for name, node in graph.inputs.items()}
    lines: dict[str, list[Line]] = {}
    for node, x in evaluation.steps(kept):
        if node in places and node.op != "get_attr" and isinstance(x, Interval):
            label, shows_place = names.get(node) or _label(node), node in names or places[node][1:]
            lines[label] = [
                _line(f"{label}{list(place) if shows_place and place else ''}", node, x, place)
                for place in sorted(places[node])
            ]
    return [line for each in lines.values() for line in each]


def _label(node: Node) -> str:
    """The line, and the variable that it sets."""
    where, _, text = source_of(node).partition(": ")
    assigned = re.match(r"(\w+) [-+*/]?= ", text)
    return f"{where} {assigned[1]}" if assigned else where


def _line(label: str, node: Node, x: Interval, place: Shape) -> Line:
    element = x.map(partial(_element, shape_of(node), place))
    if is_float(node) or not np.isfinite([element.low, element.high]).all():
        return range_line(label, element, ())
    value, low, high = (int(end) for end in (element.value, element.low, element.high))
    return Line(label=label, value=str(value), note=f"may be {low} to {high}" * (low != high))


def _element(shape: Shape, place: Shape, array: Any) -> Any:
    return np.broadcast_to(array, shape)[place]


def _index_nodes(node: Node) -> list[Node]:
    found: list[Node] = []
    if (at := _INDEXED.get(name_of(node))) is not None:
        map_arg(node.args[at], found.append)
    return found


def _places_behind(
    output: Node, index: Shape, indices: Mapping[Node, Array]
) -> dict[Node, list[Shape]]:
    found, pending = {output: [index]}, [(output, index)]
    while pending:
        for operand, place in _sources(*pending.pop(0), indices):
            own = found.setdefault(operand, [])
            if place not in own and len(own) < _MOST_ELEMENTS:
                own.append(place)
                pending.append((operand, place))
    return found


def _sources(
    node: Node, index: Shape, indices: Mapping[Node, Array]
) -> Iterator[tuple[Node, Shape]]:
    """The elements of a node's operands from which one of its own comes."""
    target: Any = node.target
    name, operands = name_of(node), node.all_input_nodes
    keeps_places = name == "view_dtype" and shape_of(node) == shape_of(operands[0])
    is_pointwise = torch.Tag.pointwise in getattr(target, "tags", ())
    if name in ("copy", "_to_copy") or keeps_places or is_pointwise:
        for operand in operands[name == "copy" :]:
            shape = shape_of(operand)
            trailing = zip(index[len(index) - len(shape) :], shape, strict=True)
            yield operand, tuple(min(at, length - 1) for at, length in trailing)
    elif target is operator.getitem and name_of(operands[0]) == "split_with_sizes":
        given: Any = (*operands[0].args, 0)[:3], node.args[1]
        (whole, lengths, axis), part = given
        place = list(index)
        place[axis] += sum(lengths[:part])
        yield whole, tuple(place)
    elif name in _MOVES and not (name == "index_put" and any(node.args[3:])):
        yield from _moved_from(node, index, indices)


def _moved_from(
    node: Node, index: Shape, indices: Mapping[Node, Array]
) -> Iterator[tuple[Node, Shape]]:
    """The move itself tells, when it is run on its operands' elements, numbered from 2**32."""
    own = {n: torch.tensor(indices[n]).to(example_of(n).dtype) for n in _index_nodes(node)}
    moved = [each for each in node.all_input_nodes if each not in own]
    for number, each in enumerate(moved, 1):
        own[each] = torch.arange(example_of(each).numel()).view(shape_of(each)) + (number << 32)
    target: Any = node.target
    given, keywords = map_arg((node.args, node.kwargs), own.__getitem__)
    number, flat = divmod(int(target(*given, **keywords)[index]), 1 << 32)
    # Otherwise a constant was scattered there.
    if 1 <= number <= len(moved):
        place = np.unravel_index(flat, shape_of(moved[number - 1]))
        yield moved[number - 1], tuple(map(int, place))
