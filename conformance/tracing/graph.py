"""Tracing a torch function to a graph of ATen operators that know their source lines."""

import inspect
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from bitparity.conformance.tracing.decompositions import SUBSTITUTES, decompositions
from bitparity.conformance.tracing.lines import line_of, raised_at, users_line
from bitparity.conformance.tracing.nodes import ancestors, is_float, name_of
from bitparity.reference.base.errors import InputError

# A source line, an operator, and how often it has come before on that line.
Step = tuple[str, str, int]

_EXACT = (
    *("view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "alias", "clone"),
    *("slice", "select", "index", "lift_fresh_copy", "_to_copy"),
)
_READS_A_RESULT = (
    "This reads a computed value into Python, where its range cannot follow. Keep it a tensor, and "
    "choose with torch.where in place of `if`, and index with it in place of a loop."
)


@dataclass(frozen=True, eq=False)
class Trace:
    """`outputs` are what the function returns, and then the arguments that it changes.

    It holds only for the traced values of the inputs that are `read` into Python, or into a shape.
    """

    module: GraphModule
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    read: tuple[str, ...] = ()


def trace(arguments: Mapping[str, Any], call: Callable[..., Any]) -> Trace:
    """`call` takes `arguments` by name, and returns a tensor or a dict of them."""
    names = [name for name, each in arguments.items() if isinstance(each, torch.Tensor)]
    # What it returns, each with the name of the argument that it is, if it is one.
    returned: dict[str, str | None] = {}

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(names, tensors, strict=True))
        # A warning would be about a size of our choosing.
        with _MarkLines(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results = call({**arguments, **given})
        results = results if isinstance(results, dict) else {"output": results}
        for name, result in results.items():
            returned[name] = next((key for key in given if given[key] is result), None)
        return list(results.values())

    tracer = make_fx(
        torch.func.functionalize(flat), decompositions(), _error_on_data_dependent_ops=False
    )
    try:
        with fx_traceback.preserve_node_meta(), torch.inference_mode(False):
            module = tracer(*(arguments[name].detach().clone() for name in names))
    except InputError:
        raise
    except Exception as error:
        raise _untraceable(error) from error
    inputs = dict(zip(names, module.graph.find_nodes(op="placeholder"), strict=True))
    deciding = _deciding(module)
    module.graph.eliminate_dead_code()
    writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = {each.args[0]: each for each in writes}
    for each in writes:
        # Torch adds these after the function's end.
        each.meta["stack_trace"] = source_of(each.all_input_nodes[-1])
    changed = {name: written[node] for name, node in inputs.items() if node in written}
    results: Any = module.graph.output_node().args[0]
    # An argument that is changed and also returned is one output.
    outputs = {
        name: node
        for name, node in zip(returned, results, strict=True)
        if returned[name] not in changed
    }
    seen: Counter[tuple[str, str]] = Counter()
    for node in module.graph.nodes:
        kind = source_of(node), str(node.target)
        node.meta["step"] = *kind, seen[kind]
        seen[kind] += 1
    return Trace(
        module, inputs, outputs | changed, tuple(name for name in names if inputs[name] in deciding)
    )


def step_of(node: Node) -> Step:
    """What names a node in the traces of all shapes. One that an edit has added has its name."""
    step: Step = node.meta.get("step", (source_of(node), node.name, 0))
    return step


def source_of(node: Node) -> str:
    """As "file.py:12: the line's text"."""
    return str(node.meta.get("stack_trace", "the function's end"))


class _MarkLines(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.set_stack_trace([users_line(traceback.walk_stack(inspect.currentframe()))])
        return SUBSTITUTES.get(func, func)(*args, **kwargs or {})


def _deciding(module: GraphModule) -> set[Node]:
    """The nodes from which Python took a value or a shape. A value must be free of any error."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        tags = getattr(node.target, "tags", ())
        if torch.Tag.data_dependent_output in tags:
            sources = ancestors(*node.all_input_nodes) - found
            computed = (n for n in sources if n.op == "call_function" and name_of(n) not in _EXACT)
            if any(is_float(each) for n in computed for each in (n, *n.all_input_nodes)):
                raise InputError(f"{source_of(node)}\n{_READS_A_RESULT}")
            found |= sources
    for node in module.graph.nodes:
        if name_of(node) == "index":
            masks = (n for n in node.all_input_nodes[1:] if n.meta["val"].dtype == torch.bool)
            found |= ancestors(*masks)
        elif torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
            found |= ancestors(node)
    return found


def _untraceable(error: Exception) -> InputError:
    if "unallocated storage" in str(error):
        return InputError(f"{line_of(error)}\n{_READS_A_RESULT}")
    return InputError(raised_at("The function", error))
