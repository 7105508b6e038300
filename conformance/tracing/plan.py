"""What follows from a traced graph alone, worked out once for all its evaluations."""

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.graph import Trace
from bitparity.conformance.tracing.nodes import dtype_of, is_float, name_of, shape_of
from bitparity.conformance.tracing.ranges import moves
from bitparity.conformance.tracing.ranges.casts import HALVES
from bitparity.conformance.tracing.ranges.context import Step

_FACTORS = ("mul", "div", "reciprocal")
_SIGNS_AND_LIMITS = ("abs", "clamp", "maximum", "minimum")
_PLANS: WeakKeyDictionary[Trace, list[Step]] = WeakKeyDictionary()


def plan_of(trace: Trace) -> list[Step]:
    if trace not in _PLANS:
        _PLANS[trace] = _planned(trace)
    return _PLANS[trace]


def _planned(trace: Trace) -> list[Step]:
    nodes = [node for node in trace.module.graph.nodes if node.op != "output"]
    last_uses = defaultdict(list)
    for operand, last in {each: node for node in nodes for each in node.all_input_nodes}.items():
        last_uses[last].append(operand)
    # The nodes whose result meets arithmetic, and not only moves on its way to an output.
    computed_with: set[Node] = set()
    for node in reversed(nodes):
        if node in computed_with or not _only_moves(node):
            computed_with.update(node.all_input_nodes)
    steps: dict[Node, Step] = {}
    products: dict[Node, int] = {}
    for node in nodes:
        name, operands = name_of(node), node.all_input_nodes
        earlier = sum(products[each] for each in operands)
        is_widening = name == "_to_copy" and dtype_of(node).itemsize > 1
        keeps_factors = is_float(node) and (is_widening or name in (*moves.REARRANGEMENTS, "neg"))
        products[node] = earlier + 1 if name in _FACTORS else earlier * keeps_factors
        before = [steps[each] for each in operands]
        steps[node] = Step(
            node=node,
            name=name,
            dtype=dtype_of(node),
            shape=shape_of(node),
            is_whole=not any(map(is_float, (node, *operands))),
            narrowed=_narrowed_operands(node),
            rounds=(rounds := _rounds_to_half(node)),
            may_skip_rounding=rounds and node in computed_with,
            follows_a_rounding=any(
                each.follows_a_rounding or each.may_skip_rounding or each.narrowed
                for each in before
            ),
            earlier_products=min(earlier, len(nodes)),
            only_feeds_a_sum=[name_of(user) in ("add", "sub") for user in node.users] == [True],
            only_feeds_an_exponent=name in _FACTORS and _only_feeds_an_exponent(node),
            last_uses=tuple(last_uses[node]),
        )
    return list(steps.values())


def _only_moves(node: Node) -> bool:
    if name_of(node) not in (*rules.MOVES, "getitem", "copy", "_to_copy") or moves.adds(node):
        return False
    return all(dtype_of(each) == dtype_of(node) for each in node.all_input_nodes if is_float(each))


def _only_feeds_an_exponent(node: Node) -> bool:
    def takes_exponent(user: Node) -> bool:
        name = name_of(user)
        if name in ("log2", "frexp", "view_dtype") or (name == "encode" and "e8m0" in user.args):
            return True
        if name == "_to_copy" and "e8m0" in str(dtype_of(user)):
            return True
        is_widening = name == "_to_copy" and dtype_of(user) == torch.float32
        passes_on = is_widening or name in (*moves.REARRANGEMENTS, *_SIGNS_AND_LIMITS, "where")
        return passes_on and _only_feeds_an_exponent(user)

    # A comparison with zero, as a guard, does not depend on the last bits.
    users = [each for each in node.users if name_of(each) not in ("eq", "ne", "gt", "le")]
    return bool(users) and all(map(takes_exponent, users))


def _rounds_to_half(node: Node) -> bool:
    result = node.meta["val"] if node.op == "call_function" else None
    if not isinstance(result, torch.Tensor) or result.dtype not in HALVES:
        return False
    source = node.all_input_nodes[0] if name_of(node) == "getitem" else node
    name = name_of(source)
    if name == "view_dtype" or "empty" in name:
        return False
    has_number = any(isinstance(each, float) for each in node.args)
    operands = node.all_input_nodes
    dtypes = {dtype_of(each) for each in operands if is_float(each) or name in ("copy", "_to_copy")}
    is_selection = name in rules.SELECTIONS and not moves.adds(source)
    return not is_selection or has_number or dtypes != {result.dtype}


def _narrowed_operands(node: Node) -> dict[int, torch.dtype]:
    """Beside 16-bit tensors, only some of torch's kernels round a number or a 0-d tensor."""
    floats = [each for each in node.all_input_nodes if is_float(each)]
    dtypes = {dtype_of(each) for each in floats if shape_of(each)} or set(map(dtype_of, floats))
    if name_of(node) not in rules.ELEMENTWISE or len(dtypes) != 1 or not dtypes <= set(HALVES):
        return {}
    (dtype,) = dtypes

    def is_wider(operand: Any) -> bool:
        if isinstance(operand, Node):
            return dtype_of(operand) != dtype and dtype_of(operand).itemsize > 1
        is_number = isinstance(operand, int | float)
        return is_number and torch.tensor(operand, device="cpu").to(dtype).item() != operand

    return {place: dtype for place, operand in enumerate(node.args) if is_wider(operand)}
