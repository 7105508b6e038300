"""The steps of a graph at which a kernel may go wrong, and how the user is told of one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.tracing.graph import source_of, step_of
from bitparity.conformance.tracing.nodes import dtype_of, name_of, shape_of
from bitparity.conformance.tracing.suspects.edits import HALVES, Change, Changes, Edit, is_tensor

Map = Callable[[Tensor], Tensor]

ARITHMETIC = ("add", "sub", "mul", "div")
COMPARISONS = ("lt", "le", "gt", "ge")
FUNCTIONS = (
    *("reciprocal", "pow", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p"),
    *("tanh", "erf", "sigmoid", "sin", "cos"),
)
SUMS = ("sum", "mean", "var", "var_mean", "cumsum", "mm", "bmm", "addmm")
EXTREMES = ("amax", "amin", "max", "min")
CHOICES = ("clamp", "maximum", "minimum", "where", "abs", "neg", "relu")
BITS = (
    "bitwise_and",
    "bitwise_or",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "lshift",
    "rshift",
)
CUTS = ("slice", "split_with_sizes")
READ_AT = ", where it is read at "
_LOOKUPS = ("index", "gather")
_CASTS = ("_to_copy", "copy")
_WITH_NUMBERS = (*ARITHMETIC, *COMPARISONS, *BITS, "clamp", "scalar_tensor", "full", "full_like")


def maker_of(node: Node) -> str:
    """The name of its operator, also where it is one of several results."""
    return name_of(node.all_input_nodes[0] if name_of(node) == "getitem" else node)


def is_wide(node: Node) -> bool:
    """Whether it is a float that torch can compute with."""
    return is_tensor(node) and dtype_of(node) in (*HALVES, torch.float32)


def computes(node: Node) -> bool:
    return is_wide(node) and maker_of(node) in (*ARITHMETIC, *FUNCTIONS, *SUMS)


def narrows(node: Node) -> bool:
    """Whether it rounds a float to a coarser type."""
    if name_of(node) not in _CASTS:
        return computes(node) and dtype_of(node) in HALVES
    source = node.all_input_nodes[-1]
    return is_wide(source) and dtype_of(node) not in (dtype_of(source), torch.float32, torch.bool)


def numbers_in(node: Node) -> dict[int, Any]:
    """The Python numbers that take part in its arithmetic, by their places."""
    arguments = node.args if name_of(node) in _WITH_NUMBERS else ()
    return {place: each for place, each in enumerate(arguments) if type(each) in (int, float)}


def after(change: Map) -> Change:
    return lambda run, *given: change(run(*given))


def before(place: int, change: Callable[[Any], Any]) -> Change:
    return lambda run, *given: run(*given[:place], change(given[place]), *given[place + 1 :])


@dataclass(frozen=True)
class Step:
    """One node, or several that a kernel would write as one. `label` is how the user knows it.

    The nodes are `alike` if they have one operator, with numbers in the same places.
    """

    nodes: tuple[Node, ...]
    label: str
    are_alike: bool = True

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def is_input(self) -> bool:
        return self.node.op != "call_function"

    def edit(self, cause: str, text: str, change: Change) -> Edit:
        return Edit(*self.named(cause, text), self.each(change))

    def each(self, change: Change) -> Changes:
        return {step_of(node): change for node in self.nodes}

    def named(self, cause: str, text: str) -> tuple[str, str]:
        """An id, which does not move with the lines, and the text with the label for {it}."""
        lines = dict.fromkeys(map(source_of, () if self.is_input else self.nodes))
        at = "".join(f", at {_quoted(line)}" for line in lines)
        if self.is_input and len(readers := set(map(source_of, self.node.users))) == 1:
            at = READ_AT + _quoted(*readers) if len(self.nodes) == 1 else ""
        name = (
            self.label.replace(" ", "-").replace(",", "")
            if self.is_input
            else self.node.name + "*" * (len(self.nodes) > 1)
        )
        return f"{name}:{cause}", text.replace("{it}", self.label) + at

    def values(self) -> Iterator[tuple[str, str, Callable[[Map], Change]]]:
        """Its result, and those of its operands that also go elsewhere and may be right there.

        Each comes with a prefix for an id, words for a text, and the way to change it.
        """
        node = self.node
        is_own = is_wide(node) and (computes(node) or maker_of(node) in (*CHOICES, *EXTREMES))
        if is_own or (is_wide(node) and (self.is_input or maker_of(node) in (*CUTS, *_LOOKUPS))):
            yield "", "the result of {it}" if "`" in self.label else "{it}", after
        reads = is_own or narrows(node) or name_of(node) in COMPARISONS
        for place, operand in enumerate(node.args if reads else ()):
            is_shared = isinstance(operand, Node) and is_wide(operand) and len(operand.users) > 1
            if is_shared and (name_of(node), place) != ("copy", 0):
                what = f"operand {place + 1} of {{it}}"
                yield f"operand-{place + 1}-", what, partial(before, place)


def _quoted(line: str) -> str:
    return f"{line.replace(': ', ' `', 1)}`"


def steps_of(nodes: Sequence[Node], inputs: Mapping[str, Node]) -> list[Step]:
    """Each node, the like operators of a line together, and an output's last roundings together."""
    names = {node: name for name, node in inputs.items()}
    steps, by_form = [], dict[tuple[object, ...], list[Node]]()
    for node in nodes:
        steps.append(Step((node,), names.get(node) or _label(node)))
        if name_of(node) in (*ARITHMETIC, *COMPARISONS, *FUNCTIONS):
            form = name_of(node), source_of(node), *(isinstance(x, Node) for x in node.args)
            by_form.setdefault(form, []).append(node)
    steps += [Step(tuple(each), f"each {_label(each[0])}") for each in by_form.values() if each[1:]]
    wide = [node for node in nodes if node in names and dtype_of(node) == torch.float32]
    by_shape = (tuple(each for each in wide if shape_of(each) == shape_of(n)) for n in wide)
    for alike in dict.fromkeys([*by_shape, tuple(wide)]):
        if len(alike) > 1:
            steps.append(Step(alike, f"each of {', '.join(map(names.__getitem__, alike))}", False))
    last, pending = set(), [nodes[-1]]
    while pending:
        if narrows(node := pending.pop()):
            last.add(node)
        elif is_wide(node) and not computes(node):
            pending += node.all_input_nodes
    if len(last) > 1:
        steps.append(Step(tuple(n for n in nodes if n in last), "each last step", are_alike=False))
    return steps


def _label(node: Node) -> str:
    if node.op == "get_attr":
        return "a constant tensor"
    if maker_of(node) == "var_mean" and is_tensor(node):
        return "the mean" if node.args[1] else "the variance"
    if maker_of(node) in CUTS and is_tensor(node):
        return "the slice" if name_of(node) == "slice" else f"part {node.args[1]} of the split"
    return "the cast" if name_of(node) in _CASTS else f"`{maker_of(node)}`"
