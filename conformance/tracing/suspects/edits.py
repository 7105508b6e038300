"""An edit of a traced graph: some of its nodes, each computed in another way."""

import operator
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from bitparity.conformance.tracing.decompositions import decompositions
from bitparity.conformance.tracing.graph import Step, Trace, source_of, step_of
from bitparity.conformance.tracing.nodes import dtype_of, name_of, shape_of

HALVES = (torch.float16, torch.bfloat16)

# From a node's operator and its arguments to its result. All 16-bit values come as float32, and the
# result is rounded to the node's dtype afterwards. An input's operator is the identity.
Change = Callable[..., Any]
Changes = Mapping[Step, Change]


@dataclass(frozen=True)
class Taking:
    """A change that is also given the value of an earlier step, `source`.

    That stands for the operand at `place`, or else for the result.
    """

    source: Step
    place: int | None

    def __call__(self, run: Callable[..., Any], *given: Any) -> Any:
        *own, value = given
        if self.place is None:
            return value
        return run(*own[: self.place], value, *own[self.place + 1 :])


def further_operands(change: Change | None, nodes: Iterable[Node]) -> list[Node]:
    if not isinstance(change, Taking):
        return []
    return [node for node in nodes if step_of(node) == change.source][:1]


def is_tensor(node: Node) -> bool:
    """False for a node with several results."""
    return isinstance(node.meta["val"], torch.Tensor)


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def _same(x: Any) -> Any:
    return x


def operator_of(node: Node) -> Callable[..., Any]:
    """The node's operator on the CPU, with float32 in place of the 16-bit types."""
    target: Any = node.target
    if node.op != "call_function":
        return _same
    if name_of(node) == "view_dtype":
        source = dtype_of(node.all_input_nodes[0])
        return lambda x, dtype: widened(x.to(source).contiguous().view(dtype))
    # Neither the traced tensors' strides nor their memory is this run's.
    if name_of(node) in ("view", "_unsafe_view"):
        return torch.reshape
    if target.__name__.startswith(f"{name_of(node)}_."):
        target = getattr(torch.ops.aten, name_of(node))
    named = {key: "cpu" if key == "device" else each for key, each in node.kwargs.items()}
    if named.get("dtype") in HALVES:
        named["dtype"] = torch.float32
    return lambda *given: target(*given, **named)


@dataclass(frozen=True, eq=False)
class Edit:
    """It fits the function's graph in any shape."""

    id: str
    text: str
    changes: Changes

    def applied_to(self, trace: Trace) -> Trace:
        graph = deepcopy(trace.module.graph)
        nodes = {node.name: node for node in graph.nodes}
        results = dict(nodes)
        for name, node in nodes.items():
            if change := self.changes.get(step_of(node)):
                results[name] = _spliced(node, change)
        return Trace(
            GraphModule(trace.module, graph),
            {name: nodes[node.name] for name, node in trace.inputs.items()},
            {name: results[node.name] for name, node in trace.outputs.items()},
            takes_gradient=trace.takes_gradient,
        )


def _spliced(node: Node, change: Change) -> Node:
    """Traces the change, and gives the node's users its result."""
    graph, stays = node.graph, node.op != "call_function" or node.target is operator.getitem
    further, users = further_operands(change, graph.nodes), list(node.users)
    operands = list(dict.fromkeys([*([node] if stays else node.all_input_nodes), *further]))

    def changed(*tensors: torch.Tensor) -> Any:
        given = dict(zip(operands, map(widened, tensors), strict=True))
        arguments: Any = map_arg((node,) if stays else (*node.args, *further), given.__getitem__)
        result = change(_same if stays else operator_of(node), *arguments)
        if not is_tensor(node):
            return result[0]
        result = result if result.shape == shape_of(node) else result.expand(shape_of(node))
        # An input has had its rounding, and what the kernel makes of it need not have another.
        return result if stays and dtype_of(node) in HALVES else result.to(dtype_of(node))

    blanks = (torch.zeros(shape_of(each), dtype=dtype_of(each)) for each in operands)
    part = make_fx(changed, decompositions())(*blanks).graph
    part.eliminate_dead_code()
    copies = dict(zip(part.find_nodes(op="placeholder"), operands, strict=True))
    first = next(each for each in graph.nodes if each.op != "placeholder")
    with graph.inserting_before(first if node.op == "placeholder" else node.next):
        result = graph.graph_copy(part, copies)
    assert isinstance(result, Node)
    result = result if is_tensor(node) else result.all_input_nodes[0]
    for own, copy in copies.items():
        if copy not in operands:
            line, *within = step_of(node)
            copy.meta.update(stack_trace=source_of(node), step=(line, f"{own.name}.{within}", 0))
    for user in users:
        user.replace_input_with(node, result)
    if not stays:
        graph.erase_node(node)
    return result
