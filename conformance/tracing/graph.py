"""Tracing a torch function to a graph of ATen operators that know their source lines."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch.fx import GraphModule, Interpreter, Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from bitparity.conformance.tracing.decompositions import decompositions
from bitparity.conformance.tracing.lines import current_line, raised_at
from bitparity.conformance.tracing.nodes import ancestors, example_of, is_float, name_of
from bitparity.conformance.tracing.substitutes import SUBSTITUTES
from bitparity.reference.base.errors import InputError

# A source line, an operator, and how often it has come before on that line.
Step = tuple[str, str, int]

# A float that has only been through these is an input's own value, and may be read.
_MOVES = (
    *("view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "alias", "clone"),
    *("slice", "select", "index", "lift_fresh_copy", "_to_copy"),
)
# These have no error either, so an `assert` or a guard may rest on them.
_TESTS = (
    *("abs", "neg", "amax", "amin", "max", "min", "any", "isnan", "isinf"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
)
_GRADIENTS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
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
    takes_gradient: bool = False


def trace(arguments: Mapping[str, Any], call: Callable[..., Any]) -> Trace:
    """`call` takes `arguments` by name, and returns a tensor or a dict of them."""
    names = [name for name, each in arguments.items() if isinstance(each, torch.Tensor)]
    # What it returns, each with the name of the argument that it is, if it is one.
    returned: dict[str, str | None] = {}
    watcher = _Watcher()

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(names, tensors, strict=True))
        # A warning would be about a size of our choosing.
        with watcher, warnings.catch_warnings(action="ignore"):
            results = call({**arguments, **given})
        results = results if isinstance(results, dict) else {"output": results}
        for name, result in results.items():
            returned[name] = next((key for key in given if given[key] is result), None)
        return list(results.values())

    try:
        module = _without_mutation(flat, [arguments[name] for name in names])
    except InputError:
        raise
    except Exception as error:
        raise InputError(raised_at("The function", error)) from error
    inputs = dict(zip(names, module.graph.find_nodes(op="placeholder"), strict=True))
    deciding = _deciding(module)
    _skip_undone_views(module)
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
    read = tuple(name for name in names if inputs[name] in deciding)
    return Trace(module, inputs, outputs | changed, read, watcher.saw_gradient)


def _without_mutation(function: Callable[..., Any], tensors: list[torch.Tensor]) -> GraphModule:
    """In two passes, since `functionalize` can run neither autograd nor an `autograd.Function`."""

    def graph_of(each: Callable[..., Any]) -> GraphModule:
        tracer = make_fx(each, decompositions(), _error_on_data_dependent_ops=False)
        return tracer(*(tensor.detach().clone() for tensor in tensors))

    with (
        fx_traceback.preserve_node_meta(),
        torch.inference_mode(False),
        # So a reference under `torch.compile` runs as plain Python.
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
    ):
        module = graph_of(function)
        schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
        if not any(schema.is_mutable for schema in schemas if schema):
            return module
        with torch.no_grad():
            return graph_of(torch.func.functionalize(Interpreter(module).run))


def _skip_undone_views(module: GraphModule) -> None:
    """Nothing needs the bits of a cast that is viewed straight back, so it may be left out."""
    for back in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.dtype):
        cast = back.all_input_nodes[0]
        while name_of(cast) in ("view_dtype", "alias"):
            cast = cast.all_input_nodes[0]
        if name_of(cast) == "_to_copy" and example_of(cast).dtype == example_of(back).dtype:
            back.replace_all_uses_with(cast)


def step_of(node: Node) -> Step:
    """What names a node in the traces of all shapes. One that an edit has added has its name."""
    step: Step = node.meta.get("step", (source_of(node), node.name, 0))
    return step


def source_of(node: Node) -> str:
    """As "file.py:12: the line's text"."""
    return str(node.meta.get("stack_trace", "the function's end"))


class _Watcher(TorchFunctionMode):
    """Gives each node its source line, and puts the substitutes in."""

    saw_gradient = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.set_stack_trace([current_line()])
        self.saw_gradient |= func in _GRADIENTS
        return SUBSTITUTES.get(func, func)(*args, **kwargs or {})


def _deciding(module: GraphModule) -> set[Node]:
    """The nodes from which Python took a value or a shape. A value must be free of any error."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        tags = getattr(node.target, "tags", ())
        if torch.Tag.data_dependent_output in tags:
            sources = ancestors(*node.all_input_nodes)
            exact = _MOVES if any(map(is_float, node.all_input_nodes)) else (*_MOVES, *_TESTS)
            computed = (n for n in sources if n.op == "call_function" and name_of(n) not in exact)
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
