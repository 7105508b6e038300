"""The edits that bring in what a step does not have: another value, function or width.

There are many, and they fit more easily than a change to what is there, so they are tried last.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.tracing.graph import source_of, step_of
from bitparity.conformance.tracing.nodes import dtype_of, is_float, name_of, shape_of
from bitparity.conformance.tracing.suspects.edits import HALVES, Edit, Taking, is_tensor
from bitparity.conformance.tracing.suspects.steps import (
    ARITHMETIC,
    Map,
    Step,
    after,
    computes,
    is_wide,
    narrows,
)

_FUNCTIONS: dict[str, tuple[str, Map]] = {
    "magnitude": ("loses its sign", torch.abs),
    "negated": ("is negated", torch.neg),
    "rectified": ("is never below 0", torch.relu),
    "inverted": ("is inverted", torch.reciprocal),
}
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16)


def added_edits(steps: Sequence[Step]) -> Iterator[Edit]:
    single = [step for step in steps if not step.nodes[1:]]
    for kind in (_lines_in_16_bits, _wrapped, _other_values, _functions):
        yield from kind(single)


def _lines_in_16_bits(steps: Sequence[Step]) -> Iterator[Edit]:
    def in_16_bits(dtype: torch.dtype, run: Any, *given: Any) -> Tensor:
        rounded = (x.to(dtype).float() if isinstance(x, Tensor) else x for x in given)
        result: Tensor = run(*rounded).to(dtype).float()
        return result

    by_line: dict[str, list[Node]] = {}
    for node in (step.node for step in steps if computes(step.node)):
        if name_of(node) != "getitem":
            by_line.setdefault(source_of(node), []).append(node)
    for line in (Step(tuple(nodes), "the line") for nodes in by_line.values()):
        for dtype in HALVES:
            text = f"it computes in {dtype_name(dtype)}"
            yield line.edit(f"in-{dtype_name(dtype)}", text, partial(in_16_bits, dtype))


def _wrapped(steps: Sequence[Step]) -> Iterator[Edit]:
    def wrapped(dtype: torch.dtype, x: Tensor) -> Tensor:
        return x.to(dtype).to(x.dtype)

    for step in (each for each in steps if each.is_input or name_of(each.node) in ARITHMETIC):
        for dtype in () if is_float(step.node) else _NARROW_INTEGERS:
            if dtype.itemsize < dtype_of(step.node).itemsize:
                text = f"{{it}} wraps around in {dtype_name(dtype)}"
                yield step.edit(f"in-{dtype_name(dtype)}", text, after(partial(wrapped, dtype)))


def _names(steps: Sequence[Step]) -> dict[Node, str]:
    """For the values that a kernel would hold."""
    names, last_of_line = {}, {source_of(step.node): step.node for step in steps}
    for step in (each for each in steps if is_wide(each.node)):
        node, assigned = step.node, re.search(r": (\w+) = ", source_of(step.node))
        first = next(iter(node.all_input_nodes), None)
        if step.is_input:
            names[node] = step.label
        elif assigned and last_of_line[source_of(node)] is node:
            names[node] = f"`{assigned[1]}`"
        elif name_of(node) == "_to_copy" and first in names and not narrows(node):
            names[node] = names[first]
        elif any(name_of(user) == "_to_copy" and narrows(user) for user in node.users):
            names[node] = f"the unrounded result of {step.label}"
        elif computes(node):
            names[node] = f"the result of {step.label}"
    return names


def _other_values(steps: Sequence[Step]) -> Iterator[Edit]:
    """An earlier value of the same shape stands for an operand, or for the output."""
    names, earlier = _names(steps), list[Node]()
    for step in steps:
        node, edit = step.node, partial(_taking, step, names)
        if not step.is_input and is_tensor(node) and name_of(node) != "getitem":
            for place, own in enumerate(node.args):
                if isinstance(own, Node) and is_wide(own):
                    yield from edit(earlier, own, place)
            if step is steps[-1] and is_wide(node):
                yield from edit(earlier, node, None)
        earlier += [node] if node in names and dtype_of(node) == torch.float32 else []


def _taking(
    step: Step, names: dict[Node, str], earlier: list[Node], own: Node, place: int | None
) -> Iterator[Edit]:
    for other in earlier:
        if shape_of(other) == shape_of(own) and names[other] != names.get(own):
            instead = names.get(own) or ("its result" if place is None else f"operand {place + 1}")
            text = (
                f"it {'stores' if place is None else 'takes'} {names[other]} in place of {instead}"
            )
            cause = "takes-" + re.sub(r"\W+", "-", names[other]).strip("-")
            cause += "" if place is None else f"-for-operand-{place + 1}"
            yield step.edit(cause, text, Taking(step_of(other), place))


def _functions(steps: Sequence[Step]) -> Iterator[Edit]:
    for cause, (words, function) in _FUNCTIONS.items():
        for step in reversed(steps):
            for prefix, what, changing in step.values():
                yield step.edit(f"{prefix}{cause}", f"{what} {words}", changing(function))
