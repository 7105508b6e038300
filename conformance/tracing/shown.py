"""What a kernel's outputs show of the steps that lead to them."""

import math
import operator
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.graph import Trace
from bitparity.conformance.tracing.nodes import dtype_of, is_float, name_of, shape_of
from bitparity.conformance.tracing.ranges import moves
from bitparity.conformance.tracing.ranges.range import Range, any_of

# These put an operand into their result whole.
_ASSEMBLING = (
    *("cat", "index_put", "scatter", "slice_scatter", "select_scatter", "constant_pad_nd", "copy"),
    *("view", "_unsafe_view", "permute", "squeeze", "unsqueeze", "alias", "clone", "_to_copy"),
)
_JOINING = _ASSEMBLING[:6]


class Shown:
    """For the values of some outputs, by name."""

    def __init__(self, trace: Trace, outputs: Mapping[str, Tensor]) -> None:
        # The nodes that only rearrange a result into an output, and the node that each takes.
        self.ways_out: dict[Node, Node] = {}
        # The kernel's values of the nodes that others read, with NaN for those it does not show.
        self.own: dict[Node, Tensor] = {}
        # The same for the indices of each sort, or the like.
        self.indices: dict[Node, Tensor] = {}
        # The nodes whose ranges decide how sharply an output is judged, and that output.
        self.deciding: dict[Node, str] = {}
        for name, own in outputs.items():
            path = way_out(trace.outputs[name])
            self.ways_out |= dict(pairwise(path))
            self._follow(path, own)
            ranking = _ranking_of(path[-1])
            parts = ranking.all_input_nodes if ranking else _parts_of(path[0])
            self.deciding |= dict.fromkeys(parts, name)

    def _follow(self, path: list[Node], own: Tensor) -> None:
        read = [
            node
            for node in path
            if _ranking_of(node)
            or any(each.op != "output" for each in node.users if each not in path)
        ]
        for node in path[: path.index(read[-1]) + 1] if read else ():
            if ranking := _ranking_of(node):
                self.indices[ranking] = own
            elif node in read and node.op == "call_function":
                self.own[node] = own
            if node is not read[-1]:
                own = _put_back(node, own)


def way_out(output: Node) -> list[Node]:
    """From an output back to the node that computes it, through those that only rearrange."""
    path = [output]
    while (source := _rearranged_from(path[-1])) is not None:
        path.append(source)
    return path


def _parts_of(output: Node) -> list[Node]:
    """What is joined into an output. A few rows that are written to a cache count on their own."""
    parts, pending, seen = [], [(output, False)], set()
    while pending:
        node, is_joined = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if _is_assembled(node):
            is_joined |= name_of(node) in _JOINING
            pending += [(each, is_joined) for each in _pieces_of(node)]
        elif is_joined and "empty" not in name_of(node):
            parts.append(node)
    return parts


def _is_assembled(node: Node) -> bool:
    """A slice is, if it is cut from a buffer that is being filled."""
    if name_of(node) not in ("slice", "select"):
        return name_of(node) in _ASSEMBLING
    whole = node.all_input_nodes[0]
    while name_of(whole) in moves.REARRANGEMENTS:
        whole = whole.all_input_nodes[0]
    return name_of(whole) in _JOINING or "empty" in name_of(whole)


def _pieces_of(node: Node) -> list[Node]:
    """The operands whose elements end up in the result. Indices do not."""
    name = name_of(node)
    if name in ("index_put", "scatter"):
        pieces = node.args[0], node.args[2 if name == "index_put" else 3]
        return [each for each in pieces if isinstance(each, Node)]
    return node.all_input_nodes[name == "copy" :]


def narrowed_to(own: Tensor, x: Range) -> Range:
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


def _ranking_of(node: Node) -> Node | None:
    """The sort, or the like, whose indices a node holds."""
    if name_of(node) in ("argmax", "argmin"):
        return node
    if node.target is operator.getitem and node.args[1] == 1:
        (source,) = node.all_input_nodes
        return source if name_of(source) in rules.RANKINGS else None
    return None
