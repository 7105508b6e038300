"""What a policy answers to the calls of TransformerEngine's debug API, under their names."""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self

import torch

from bitparity.conformance.policy import sections
from bitparity.conformance.policy.document import PolicyWarning
from bitparity.conformance.policy.quantizing import CURRENT, QuantizedTensor, Quantizer, as_matrix
from bitparity.conformance.policy.sections import GEMMS, INPUTS, TENSORS, Action, Rule, Section
from bitparity.conformance.policy.statistics import (
    Group,
    HeldGroup,
    Key,
    Ledger,
    Statistic,
    losses_of,
    moments_of,
    widest_block,
    zeros_of,
)
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.statistics import Moments

# Whether something is enabled, and the next iteration at which to ask again, or None for never.
Answer = tuple[bool, int | None]
# What a Quantizer returns, or bare FP8 codes.
Quantized = QuantizedTensor | torch.Tensor

_CURRENT_SCALING = {"e4m3fn": "fp8_tensor.te", "e5m2": "fp8_e5m2_tensor.te"}


class DebugApi:
    """The part of `Policy` that knows layers only by their names."""

    def __init__(self, *, group: Group = None) -> None:
        self.iteration = 0
        self._group = None if group is None else HeldGroup("group", group)
        self._sections: list[Section] = []
        self._rules: dict[str, list[Rule]] = {}
        self._quantizers: dict[tuple[str | Recipe, str, str], Quantizer] = {}
        self._ledger = Ledger()
        # TransformerEngine shows a quantised tensor to both of its calls, and it counts once.
        self._inspected: weakref.WeakValueDictionary[tuple[str, str], Quantized]
        self._inspected = weakref.WeakValueDictionary()

    @classmethod
    def load(cls, path: str | Path | None, *, group: Group = None) -> Self:
        """Read a policy from a YAML file. An empty path gives one that asks for nothing."""
        policy = cls(group=group)
        policy._sections = sections.read_sections(Path(path).expanduser()) if path else []
        return policy

    @property
    def logs(self) -> bool:
        """Whether it asks for any statistic."""
        return any(rule.statistics for section in self._sections for rule in section.rules)

    def step(self) -> None:
        """End an iteration. Delayed scaling takes its next scales."""
        self.iteration += 1
        for quantizer in self._quantizers.values():
            quantizer.step()

    def log_stats(self, group: Group = None) -> dict[Key, float]:
        """Return the statistics of everything that was fed since the last call.

        Each key is `(layer, tensor, statistic, last iteration)`.

        With a group, every rank must call it, and every rank gets the whole.
        """
        held = self._group if group is None else HeldGroup("group", group)
        return self._ledger.take(None if held is None else held.get())

    def fp8_gemm_enabled(self, layer_name: str, gemm: str, iteration: int | None = None) -> Answer:
        """Return whether this GEMM runs in FP8, and None, since that never changes."""
        return not self._matching(layer_name, ("disable", "fake"), gemm), None

    def modify_tensor_enabled(
        self, layer_name: str, gemm: str, tensor_name: str, iteration: int | None = None
    ) -> Answer:
        """Return whether `modify_tensor` applies, and the iteration at which to ask again."""
        if self._matching(layer_name, ("scale", "fake"), gemm, tensor_name):
            return True, self._now(iteration) + 1
        return False, None

    def modify_tensor(
        self,
        layer_name: str,
        gemm: str,
        tensor_name: str,
        tensor: torch.Tensor,
        default_quantizer: Quantizer | Recipe | str | None = None,
        iteration: int | None = None,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor | QuantizedTensor | None:
        """Quantise a GEMM's tensor as the policy says.

        FakeQuant gives a tensor, and PerTensorScaling a QuantizedTensor in the FP8 format of
        `default_quantizer`. With `out`, the values go there instead.
        """
        rules = self._matching(layer_name, ("scale", "fake"), gemm, tensor_name)
        if not rules:
            raise NotImplementedError(
                f"no feature modifies the {tensor_name} of {layer_name}'s {gemm}; ask "
                "modify_tensor_enabled first."
            )
        quantized = self._modifier(rules[0], layer_name, default_quantizer)(tensor)
        if out is not None:
            out.detach().copy_(quantized.dequantize(out.dtype))
            return None
        return quantized if rules[0].action == "scale" else quantized.dequantize(dtype)

    def inspect_tensor_enabled(
        self, layer_name: str, tensor_name: str, iteration: int | None = None
    ) -> Answer:
        """Return whether `inspect_tensor` is due, and the iteration at which to ask again."""
        rules = self._matching(layer_name, ("log", "log_losses"), None, tensor_name)
        return self._scheduled(rules, iteration)

    def inspect_tensor_postquantize_enabled(
        self, layer_name: str, gemm: str, tensor_name: str, iteration: int | None = None
    ) -> Answer:
        """As `inspect_tensor_enabled`, for `inspect_tensor_postquantize`."""
        rules = self._matching(layer_name, ("log_losses",), gemm, tensor_name)
        return self._scheduled(rules, iteration)

    def inspect_tensor(
        self,
        layer_name: str,
        tensor_name: str,
        tensor: torch.Tensor | None,
        iteration: int | None = None,
        tp_group: Group = None,
        *,
        rowwise_quantized_tensor: Quantized | None = None,
        columnwise_quantized_tensor: Quantized | None = None,
        quantizer: Quantizer | None = None,
        tp_size: int = 1,
    ) -> None:
        """Feed a tensor to LogTensorStats, and its rowwise quantised copy to LogFp8TensorStats.

        Here `underflows%` leaves out the input's zeros. A weight that exists only quantised has no
        `tensor`. A weight's parts merge across `tp_group`.
        """
        now, quantized = self._now(iteration), rowwise_quantized_tensor
        if tensor is None and isinstance(quantized, QuantizedTensor):
            tensor = quantized.dequantize()
        values = as_matrix(tensor)

        @cache
        def measured(blocks: tuple[tuple[int, int], ...]) -> Moments:
            return widest_block(values, blocks) if blocks else moments_of(values)

        if not values.numel():
            return
        due = self._due(layer_name, "log", tensor_name, now)
        self._ledger.feed(layer_name, tensor_name, due, lambda s: measured(s.blocks), now, tp_group)
        losses = [
            replace(each, reading="nonzero_underflows%") if each.reading == "underflows%" else each
            for each in self._due(layer_name, "log_losses", tensor_name, now)
        ]
        if not losses or (quantized is None and quantizer is None):
            return
        if quantized is not None and _is_quantized(quantized):
            measure = self._loss_measure(layer_name, tensor_name, quantized, values)
            self._ledger.feed(layer_name, tensor_name, losses, measure, now, tp_group)
            self._inspected[layer_name, tensor_name] = quantized
        else:
            warnings.warn(
                f"LogFp8TensorStats skips the {tensor_name} of {layer_name}, since "
                "rowwise_quantized_tensor is neither what a Quantizer returns nor FP8 codes.",
                PolicyWarning,
                stacklevel=2,
            )

    def inspect_tensor_postquantize(
        self,
        layer_name: str,
        tensor_name: str,
        tensor: Quantized,
        iteration: int | None = None,
        tp_group: Group = None,
        rowwise: bool = True,
        gemm: str | None = None,
        tp_size: int = 1,
    ) -> None:
        """Feed a tensor's rowwise copy to LogFp8TensorStats, unless `inspect_tensor` just has."""
        now = self._now(iteration)
        losses = self._due(layer_name, "log_losses", tensor_name, now)
        elements = (tensor.original if isinstance(tensor, QuantizedTensor) else tensor).numel()
        key = layer_name, tensor_name
        if rowwise and elements and self._inspected.pop(key, None) is not tensor:
            self._ledger.feed(*key, losses, self._loss_measure(*key, tensor, None), now, tp_group)

    def _loss_measure(
        self, layer: str, name: str, tensor: Quantized, original: torch.Tensor | None
    ) -> Callable[[Statistic], Moments]:
        @cache
        def losses(whole: QuantizedTensor, recipe: str | None, columnwise: bool) -> Moments:
            if recipe is None and not columnwise:
                return losses_of(whole)
            other = self.quantizer(recipe, layer, name) if recipe else whole.quantizer
            return losses_of(other(whole.original, 0 if columnwise else 1))

        def measure(statistic: Statistic) -> Moments:
            if isinstance(tensor, QuantizedTensor):
                return losses(tensor, statistic.recipe, statistic.columnwise)
            if statistic.name == "underflows%" and _is_quantized(tensor):
                return zeros_of(tensor, original)
            raise InputError(
                f"tensor is plain {tensor.dtype}, which does not tell {statistic.name}; pass what "
                "a Quantizer returns."
            )

        return measure

    def quantizer(self, recipe: str | Recipe, layer_name: str, tensor_name: str) -> Quantizer:
        """The one that keeps this recipe's state for this tensor."""
        key = recipe, layer_name, tensor_name
        if key not in self._quantizers:
            self._quantizers[key] = Quantizer(recipe, tensor_name, seed=layer_name)
        return self._quantizers[key]

    def route(
        self, layer_name: str, gemm: str, tensor_name: str, recipe: str | Recipe | None
    ) -> Quantizer | None:
        """What quantises a tensor of a GEMM: a feature, else `recipe` if FP8 is on, else none."""
        default = self.quantizer(recipe, layer_name, tensor_name) if recipe else None
        if rules := self._matching(layer_name, ("scale", "fake"), gemm, tensor_name):
            return self._modifier(rules[0], layer_name, default)
        is_on = tensor_name in INPUTS and self.fp8_gemm_enabled(layer_name, gemm)[0]
        return default if is_on else None

    def require_layers(self, layers: Collection[str]) -> None:
        """Raises unless each section claims some of these, and no two claim the same."""
        texts = [text for section in self._sections for text in section.warnings_for(layers)]
        for layer in layers:
            self._rules_of(layer)
        for text in texts:
            # Past `applied` and its context manager.
            warnings.warn(text, PolicyWarning, stacklevel=4)

    def _modifier(
        self, rule: Rule, layer: str, default: Quantizer | Recipe | str | None
    ) -> Quantizer:
        name = rule.quant_format or CURRENT
        if rule.action == "scale" and default is not None:
            format = _element_of(default, str(rule.tensor))
            if format not in _CURRENT_SCALING:
                raise rule.node.error(
                    f"PerTensorScaling takes its format from the recipe, whose elements are "
                    f"{format}; use an E4M3 or E5M2 recipe, or FakeQuant."
                )
            name = _CURRENT_SCALING[format]
        return self.quantizer(name, layer, str(rule.tensor))

    def _rules_of(self, layer: str) -> list[Rule]:
        if layer not in self._rules:
            claims = [section for section in self._sections if section.claims(layer)]
            if len(claims) > 1:
                first, second = claims[0].node, claims[1].node
                raise second.error(
                    f"sections {second.key!r} and {first.key!r} ({first.place}) both claim "
                    f"{layer}; narrow the `layers` of one, or join their features in one section."
                )
            self._rules[layer] = claims[0].rules if claims else []
        return self._rules[layer]

    def _matching(
        self, layer: str, actions: tuple[Action, ...], gemm: str | None, tensor: str | None = None
    ) -> list[Rule]:
        if gemm is not None:
            one_of("gemm", gemm, GEMMS)
        if tensor is not None:
            one_of("tensor_name", tensor, TENSORS)
        return [
            rule
            for rule in self._rules_of(layer)
            if rule.action in actions
            and rule.gemm in (None, gemm)
            and tensor in (None, rule.tensor)
        ]

    def _scheduled(self, rules: Iterable[Rule], iteration: int | None) -> Answer:
        now, schedules = self._now(iteration), [rule.schedule for rule in rules]
        later = (each.first_from(now + 1) for each in schedules)
        return (
            any(each.is_active(now) for each in schedules),
            min((first for first in later if first is not None), default=None),
        )

    def _due(self, layer: str, action: Action, tensor: str, now: int) -> list[Statistic]:
        rules = self._matching(layer, (action,), None, tensor)
        active = (rule for rule in rules if rule.schedule.is_active(now))
        return list(dict.fromkeys(each for rule in active for each in rule.statistics))

    def _now(self, iteration: int | None) -> int:
        return self.iteration if iteration is None else whole_number("iteration", iteration, 0)


def _is_quantized(tensor: object) -> bool:
    is_codes = isinstance(tensor, torch.Tensor) and tensor.element_size() == 1
    return is_codes or isinstance(tensor, QuantizedTensor)


def _element_of(quantizer: object, tensor_name: str) -> str:
    """Of a Quantizer, a recipe or its name, or a format's name or dtype."""
    if isinstance(quantizer, Recipe):
        return quantizer.element
    if not isinstance(quantizer, Quantizer):
        try:
            return get_format(quantizer).name
        except InputError:
            quantizer = Quantizer(str(quantizer), tensor_name)
    return quantizer.recipe.element
