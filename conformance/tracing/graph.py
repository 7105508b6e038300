"""Tracing a torch function to a graph of ATen operators that know their source lines."""

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from bitparity.conformance.tracing.decompositions import decompositions
from bitparity.reference.base.errors import InputError, first_line

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


@dataclass(frozen=True, eq=False)
class Trace:
    """`outputs` are what the function returns, and then the arguments that it changes."""

    module: GraphModule
    inputs: dict[str, Node]
    outputs: dict[str, Node]


def trace(arguments: Mapping[str, Any], call: Callable[..., Any]) -> Trace:
    """`call` runs the function on `arguments`, given by name. Only the tensors are traced."""
    names = [name for name, each in arguments.items() if isinstance(each, torch.Tensor)]
    # What it returns, each with the name of the argument that it is, if it is one.
    returned: dict[str, str | None] = {}

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(names, tensors, strict=True))
        with _MarkLines(), torch.no_grad():
            results = _by_name(call({**arguments, **given}))
        for name, result in results.items():
            returned[name] = next((key for key in given if given[key] is result), None)
        return list(results.values())

    tracer = make_fx(torch.func.functionalize(flat), decompositions())
    try:
        with fx_traceback.preserve_node_meta():
            module = tracer(*(arguments[name].detach().clone() for name in names))
    except InputError:
        raise
    except Exception as error:
        raise _untraceable(error) from error
    module.graph.eliminate_dead_code()
    inputs = dict(zip(names, module.graph.find_nodes(op="placeholder"), strict=True))
    writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = {each.args[0]: each for each in writes}
    changed = {name: written[node] for name, node in inputs.items() if node in written}
    results: Any = module.graph.output_node().args[0]
    # An argument that is changed and also returned is one output.
    outputs = {
        name: node
        for name, node in zip(returned, results, strict=True)
        if returned[name] not in changed
    }
    return Trace(module, inputs, outputs | changed)


def source_of(node: Node) -> str:
    """As "file.py:12: the line's text"."""
    return str(node.meta.get("stack_trace", "the function's end"))


def _by_name(returned: Any) -> dict[str, torch.Tensor]:
    if isinstance(returned, tuple | list):
        returned = {f"output{number}": each for number, each in enumerate(returned)}
    elif not isinstance(returned, Mapping):
        returned = {} if returned is None else {"output": returned}
    for name, each in returned.items():
        if not isinstance(each, torch.Tensor):
            raise InputError(
                f"the function's {name} is {type(each).__name__}; return only tensors."
            )
    return {str(name): each for name, each in returned.items()}


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return f"{Path(file).name}:{line}: {linecache.getline(file, line).strip()}"
    return "the function"


class _MarkLines(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.set_stack_trace([_users_line(traceback.walk_stack(inspect.currentframe()))])
        return func(*args, **kwargs or {})


def _untraceable(error: Exception) -> InputError:
    line = _users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    if "_local_scalar_dense" in str(error) or "unallocated storage" in str(error):
        return InputError(
            f"{line}\nThis reads a tensor's value into Python, where its range cannot follow. Keep "
            f"it a tensor, and choose with torch.where in place of `if`, and index with it in "
            f"place of a loop."
        )
    return InputError(f"{line}\nThe function raises {type(error).__name__}: {first_line(error)}")
