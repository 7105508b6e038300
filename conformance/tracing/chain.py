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

from bitparity.conformance.judging.display import place_on_grid, range_line
from bitparity.conformance.tracing.evaluation import Evaluation, Kept
from bitparity.conformance.tracing.graph import source_of
from bitparity.conformance.tracing.nodes import dtype_of, example_of, is_float, name_of, shape_of
from bitparity.conformance.tracing.ranges.moves import REARRANGEMENTS
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import Format, get_format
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
        is_shown = node.op != "get_attr" and name_of(node) not in REARRANGEMENTS
        if node in places and is_shown and isinstance(x, Interval):
            grid = next(
                filter(None, (_grid_of(each) for each in node.users if each in places)), None
            )
            label, shows_place = names.get(node) or _label(node), node in names or places[node][1:]
            if grid and node not in names:
                lines.pop(label, None)
                label = f"{label}, unrounded"
            lines[label] = [
                _line(
                    f"{label}{list(place) if shows_place and place else ''}", node, x, place, grid
                )
                for place in sorted(places[node])
            ]
    return [line for each in lines.values() for line in each]


def _grid_of(node: Node) -> Format | None:
    """The format, if the node is a cast to a float of at most 8 bits."""
    if name_of(node) == "encode":
        return get_format(node.args[1])
    is_narrow = name_of(node) == "_to_copy" and is_float(node) and dtype_of(node).itemsize == 1
    return get_format(dtype_of(node)) if is_narrow else None


def _label(node: Node) -> str:
    """The line, and the variable that it sets."""
    where, _, text = source_of(node).partition(": ")
    assigned = re.match(r"(\w+) [-+*/]?= ", text)
    return f"{where} {assigned[1]}" if assigned else where


def _line(label: str, node: Node, x: Interval, place: Shape, grid: Format | None) -> Line:
    """`grid` is the format to which the value is about to be rounded."""
    element = x.map(partial(_element, shape_of(node), place))
    if grid and grid.kind == "float":
        line = range_line(label, element, ())
        notes = place_on_grid(element.value, grid), line.note
        return line.model_copy(update={"note": "; ".join(filter(None, notes))})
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
    if name in ("copy", "_to_copy", "encode", "decode") or keeps_places or is_pointwise:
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
