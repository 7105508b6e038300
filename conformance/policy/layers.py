"""`Policy`, which finds a model's linear layers and diverts their matrix products.

Only hooks are added, and each layer's own `forward` still runs, so subclasses keep working.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bitparity.conformance.policy.document import PolicyWarning
from bitparity.conformance.policy.gemms import Layer
from bitparity.conformance.policy.quantizing import recipe_name
from bitparity.conformance.policy.routing import DebugApi
from bitparity.conformance.policy.watchers import Watcher, checked_watchers
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.record import Recipe

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_UNDER_A_POLICY: WeakSet[nn.Module] = WeakSet()


def linear_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module that multiplies by weights, with the names of its layers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; pass a torch.nn.Module.")
    found: dict[nn.Module, list[str]] = {}
    inner = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    for path, module in model.named_modules():
        name = ".".join(part for part in path.split(".") if part != "_orig_mod")  # torch.compile's
        # Hugging Face's Conv1D is known by name, so that transformers need not be installed.
        is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
        if isinstance(module, nn.MultiheadAttention):
            found[module] = [f"{name}.{each}".lstrip(".") for each in _PROJECTIONS]
        elif (isinstance(module, nn.Linear) or is_conv1d) and module not in inner:
            found[module] = [name or type(module).__name__]
    if not found:
        raise InputError(
            f"{type(model).__name__} has no Linear, Conv1D or MultiheadAttention, so a policy has "
            "nothing to apply to."
        )
    return found


class Policy(DebugApi):
    """Says what to quantise and what to log in a model, by layer, GEMM, tensor and iteration.

    `Policy()` asks for nothing. With a `torch.distributed` `group`, statistics merge across it.
    A call without an `iteration` is about `self.iteration`, which `step` advances.
    """

    @contextmanager
    def applied(
        self,
        model: nn.Module,
        *,
        recipe: str | Recipe | None = None,
        watchers: Iterable[Watcher] = (),
    ) -> Iterator[Self]:
        """Run the model's linear layers under this policy, forward and backward.

        `recipe` quantises every GEMM input that the policy leaves to it. Each of `watchers` is
        called with `(layer_name, tensor_name, matrix, iteration)` for every GEMM input.
        """
        found, watchers = linear_layers(model), checked_watchers(watchers)
        if recipe and not isinstance(recipe, Recipe):
            recipe = recipe_name(recipe)
        if any(module in _UNDER_A_POLICY for module in found):
            raise InputError("model is already under a policy; leave that `with` block first.")
        self.require_layers([name for names in found.values() for name in names])
        # Without hooks of its own, an adapter's product would be taken for its parent's.
        nested = {child for module in found for child in module.modules() if child is not module}
        is_hooked = False
        with ExitStack() as undo:
            undo.callback(_leave_down_to, len(_RUNNING.diversions))
            for module, names in found.items():
                _UNDER_A_POLICY.add(module)
                undo.callback(_UNDER_A_POLICY.discard, module)
                layers = [Layer(name, self, recipe, watchers) for name in names]
                if module in nested or not all(layer.is_idle for layer in layers):
                    hooks = _Hooks(layers)
                    undo.enter_context(module.register_forward_pre_hook(hooks.before))
                    undo.enter_context(
                        module.register_forward_hook(hooks.after, prepend=True, always_call=True)
                    )
                    is_hooked = True
            if is_hooked:
                _leave_fast_paths(model, undo)
            yield self


def _leave_fast_paths(model: nn.Module, undo: ExitStack) -> None:
    # Compiled code would skip the hooks, or trace the reference's NumPy into other arithmetic.
    if "torch._dynamo" in sys.modules:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    for encoder in model.modules():
        # Its nested tensors suit only a fused path, which hooks turn off.
        if getattr(encoder, "use_nested_tensor", False):
            undo.callback(setattr, encoder, "use_nested_tensor", True)
            encoder.use_nested_tensor = False  # type: ignore[assignment]


class _Running(threading.local):
    def __init__(self) -> None:
        self.diversions: list[_Diversion] = []


_RUNNING = _Running()


@dataclass(frozen=True, eq=False)
class _Hooks:
    layers: list[Layer]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets hooks that do nothing, since no `with` block removes them."""
        return _Hooks, ([],)

    def before(self, module: nn.Module, arguments: object) -> None:
        if self.layers:
            diversion = _Diversion(self.layers)
            _RUNNING.diversions.append(diversion.__enter__())  # type: ignore[no-untyped-call]

    def after(self, module: nn.Module, arguments: object, output: object) -> None:
        running = _RUNNING.diversions
        # If an earlier hook raised, `before` never ran.
        if not running or running[-1].layers is not self.layers:
            return
        was_missed = output is not None and not running[-1].is_done
        _leave_down_to(len(running) - 1)
        if was_missed:
            warnings.warn(
                f"{self.layers[0].name} is a {type(module).__name__} that calls neither F.linear "
                "nor a plain addmm, so the policy does not reach it.",
                PolicyWarning,
                stacklevel=1,
            )


def _leave_down_to(depth: int) -> None:
    """A KeyboardInterrupt skips every hook, and so leaves a diversion behind."""
    while len(_RUNNING.diversions) > depth:
        _RUNNING.diversions.pop().__exit__(None, None, None)  # type: ignore[no-untyped-call]


class _Diversion(TorchFunctionMode):
    """Takes over the first matrix product of one module's forward pass."""

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self.layers, self.is_done = layers, False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        diverted = _ATTENTION if len(self.layers) > 1 else _PRODUCTS
        is_product = func in diverted and kwargs.keys().isdisjoint(("alpha", "beta", "out"))
        if self.is_done or not is_product or _RUNNING.diversions[-1] is not self:
            return func(*args, **kwargs)
        self.is_done = True
        return diverted[func](*self.layers, *args, **kwargs)


def _linear(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return layer.run(input, weight, bias, lambda x, w: functional.linear(x, w, bias))


def _addmm(layer: Layer, input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    return layer.run(mat1, mat2.T, input, lambda x, w: torch.addmm(input, x, w.T))


def _attention(q: Layer, k: Layer, v: Layer, out: Layer, /, *args: Any, **kwargs: Any) -> Any:
    """torch projects inside one function, so that is given projected inputs and unit weights."""
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    given = bound.arguments
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{each}_weight"] for each in _PROJECTIONS[:3]]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = (None,) * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    inputs = zip((q, k, v), ("query", "key", "value"), weights, biases, strict=True)
    projected = {name: _linear(layer, given[name], w, b) for layer, name, w, b in inputs}
    weight, bias = given["out_proj_weight"], given["out_proj_bias"]
    unit = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    given.update(projected, use_separate_proj_weight=True, in_proj_bias=None, out_proj_bias=None)
    given.update({f"{each}_weight": unit for each in _PROJECTIONS})
    attended, attention_weights = functional.multi_head_attention_forward(**given)
    return _linear(out, attended, weight, bias), attention_weights


_Table = dict[Callable[..., Any], Callable[..., Any]]
_PRODUCTS: _Table = {functional.linear: _linear, torch.addmm: _addmm}
_ATTENTION: _Table = {functional.multi_head_attention_forward: _attention}
