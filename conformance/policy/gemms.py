"""One linear layer under a policy: its three GEMMs, and what is shown of their tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitparity.conformance.policy.quantizing import CURRENT, TE_FORMATS, Quantizer, as_matrix
from bitparity.conformance.policy.routing import DebugApi
from bitparity.conformance.policy.sections import INPUTS, TENSORS
from bitparity.conformance.policy.watchers import Watcher
from bitparity.reference.recipes.record import Recipe

# Each GEMM's tensors, with the axis that it sums over. Activations and gradients have a row for
# each token, and a weight is [out_features, in_features].
_AXES = {
    "fprop": {"activation": 1, "weight": 1, "output": None},
    "dgrad": {"gradient": 1, "weight": 0, "dgrad": None},
    "wgrad": {"gradient": 0, "activation": 0, "wgrad": None},
}
_ROWWISE_GEMM = {"activation": "fprop", "weight": "fprop", "gradient": "dgrad"}

# The layer's own operation, on x and on the weight as [out_features, in_features].
Native = Callable[[Tensor, Tensor], Tensor]


class Layer:
    def __init__(
        self, name: str, policy: DebugApi, recipe: str | Recipe | None, watchers: Sequence[Watcher]
    ) -> None:
        self.name, self.policy, self._recipe, self._watchers = name, policy, recipe, watchers
        self._routes = {
            (gemm, tensor): quantizer
            for gemm, tensors in _AXES.items()
            for tensor in tensors
            if (quantizer := policy.route(name, gemm, tensor, recipe))
        }
        self._weight_watched_at: int | None = None

    @property
    def is_idle(self) -> bool:
        """Whether nothing will ever be changed or looked at."""
        answers = (self.policy.inspect_tensor_enabled(self.name, name, 0) for name in TENSORS)
        never = all(answer == (False, None) for answer in answers)
        return never and not self._routes and not self._watchers

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, native: Native) -> Tensor:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            seen_as = torch.get_autocast_dtype(x.device.type)
        else:
            seen_as = x.dtype
        call = _Call(self, self.policy.iteration, seen_as)
        call.show_forward("activation", x)
        call.show_forward("weight", weight)
        if not self._routes:
            return call.untouched(x, weight, native)
        operands = (each if each is None else each.to(seen_as) for each in (weight, bias))
        flat = x.to(seen_as).reshape(x.shape[:-1].numel(), x.shape[-1])
        y: Tensor = _Gemms.apply(call, flat, *operands)  # type: ignore[no-untyped-call]
        return y.view(*x.shape[:-1], len(weight))

    def operand(self, gemm: str, name: str, tensor: Tensor) -> Tensor:
        quantizer = self._routes.get((gemm, name))
        if quantizer is None or not tensor.numel():
            return tensor
        return quantizer(tensor, _axis(quantizer, gemm, name)).dequantize()

    def wants(self, name: str, iteration: int) -> bool:
        is_watched = bool(self._watchers) and name in INPUTS
        return is_watched or self.policy.inspect_tensor_enabled(self.name, name, iteration)[0]

    def show(self, name: str, matrix: Tensor, iteration: int) -> None:
        self.policy.inspect_tensor(self.name, name, matrix, iteration)
        if self.policy.inspect_tensor_postquantize_enabled(self.name, "fprop", name, iteration)[0]:
            # A tensor that stays in high precision is measured as it would have been quantised.
            quantizer = self._routes.get((_ROWWISE_GEMM[name], name)) or self.policy.quantizer(
                self._recipe or CURRENT, self.name, name
            )
            quantized = quantizer(matrix, 1)
            self.policy.inspect_tensor_postquantize(self.name, name, quantized, iteration)
        if name == "weight":
            if self._weight_watched_at == iteration:
                return
            self._weight_watched_at = iteration
        for watcher in self._watchers if name in INPUTS else ():
            watcher(self.name, name, matrix, iteration)


def _axis(quantizer: Quantizer, gemm: str, name: str) -> int | None:
    """TransformerEngine's FakeQuant decodes the rowwise copy, whichever GEMM it is for."""
    return None if quantizer.name in TE_FORMATS else _AXES[gemm][name]


@dataclass(frozen=True)
class _Call:
    """One forward pass and its backward pass. `dtype` is the one that its GEMMs compute in."""

    layer: Layer
    iteration: int
    dtype: torch.dtype

    def show(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.numel() and self.layer.wants(name, self.iteration):
            with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
                self.layer.show(name, as_matrix(tensor).to(self.dtype), self.iteration)

    def show_forward(self, name: str, tensor: Tensor) -> None:
        # Activation checkpointing repeats a forward pass inside the backward one.
        if torch._C._current_graph_task_id() == -1:
            self.show(name, tensor)

    def untouched(self, x: Tensor, weight: Tensor, native: Native) -> Tensor:
        """The layer's own operation, so that looking changes no bit."""
        y = native(self._tapped("dgrad", x), self._tapped("wgrad", weight))
        self.show_forward("output", y)
        if y.requires_grad and self.layer.wants("gradient", self.iteration):
            # An in-place activation would drop a hook on a view.
            (y if y._base is None else y._base).register_hook(  # type: ignore[no-untyped-call]
                partial(self.show, "gradient")
            )
        return y

    def _tapped(self, name: str, tensor: Tensor) -> Tensor:
        """An alias, whose gradient is this layer's share alone."""
        if not (torch.is_grad_enabled() and tensor.requires_grad):
            return tensor
        if self.layer.wants(name, self.iteration):
            tensor = tensor.view_as(tensor)
            tensor.register_hook(partial(self.show, name))  # type: ignore[no-untyped-call]
        return tensor


class _Gemms(torch.autograd.Function):
    """Each GEMM multiplies dequantised inputs in the layer's dtype. Rounding has no gradient."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.call, ctx.bias_shape = call, None if bias is None else bias.shape
        ctx.save_for_backward(x, weight)
        operand = partial(call.layer.operand, "fprop")
        y = torch.nn.functional.linear(operand("activation", x), operand("weight", weight), bias)
        call.show_forward("output", y)
        result = operand("output", y)
        # Autograd forbids in-place changes to a view that a function returns.
        return result if result is y else result.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, (x, weight) = ctx.call, ctx.saved_tensors
        call.show("gradient", gradient)
        dx = dw = None
        if ctx.needs_input_grad[1]:
            operand = partial(call.layer.operand, "dgrad")
            dx = operand("gradient", gradient) @ operand("weight", weight)
            call.show("dgrad", dx)
            dx = operand("dgrad", dx)
        if ctx.needs_input_grad[2]:
            operand = partial(call.layer.operand, "wgrad")
            dw = operand("gradient", gradient).T @ operand("activation", x)
            call.show("wgrad", dw)
            dw = operand("wgrad", dw)
        dbias = gradient.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[3] else None
        return None, dx, dw, dbias
