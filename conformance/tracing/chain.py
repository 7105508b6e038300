"""Following one element of an output back through a graph, for a failure's message."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from bitparity.conformance.tracing.nodes import example_of, name_of, shape_of
from bitparity.reference.base.arrays import Shape

_MOVES = (
    *("view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "alias", "flip"),
    *("slice", "select", "cat", "repeat", "slice_scatter", "select_scatter"),
)


def aligned_with(output: Node, index: Shape) -> dict[Node, Shape]:
    """The one element of each earlier step that an output's element comes from, if there is one."""
    found, pending = {output: index}, [output]
    while pending:
        node = pending.pop()
        for operand, place in _sources(node, found[node]):
            if operand not in found:
                found[operand] = place
                pending.append(operand)
    return found


def _sources(node: Node, index: Shape) -> Iterator[tuple[Node, Shape]]:
    target: Any = node.target
    if node.op != "call_function" or not hasattr(target, "tags"):
        return
    name, operands = name_of(node), node.all_input_nodes
    if name in ("copy", "_to_copy") or torch.Tag.pointwise in target.tags:
        for operand in operands[name == "copy" :]:
            shape = shape_of(operand)
            yield (
                operand,
                tuple(
                    min(i, n - 1)
                    for i, n in zip(index[len(index) - len(shape) :], shape, strict=True)
                ),
            )
    elif name in _MOVES and example_of(node).dtype == example_of(operands[0]).dtype:
        # The move itself tells, when it is run on the elements' numbers.
        sizes = [example_of(each).numel() for each in operands]
        starts = np.cumsum([0, *sizes])
        numbered = {
            each: torch.arange(start, start + size).view(shape_of(each))
            for each, start, size in zip(operands, starts.tolist(), sizes, strict=False)
        }
        given, keywords = map_arg((node.args, node.kwargs), numbered.__getitem__)
        number = int(target(*given, **keywords)[index])
        which = int(np.searchsorted(starts, number, "right")) - 1
        place = np.unravel_index(number - starts[which], shape_of(operands[which]))
        yield operands[which], tuple(map(int, place))
