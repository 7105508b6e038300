"""A watcher that keeps each tensor's statistics, exponents, and losses under several recipes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from bitparity.conformance.policy.layers import Policy
from bitparity.conformance.policy.quantizing import Quantizer
from bitparity.conformance.policy.sections import INPUTS
from bitparity.conformance.policy.statistics import losses_of, moments_of
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes.statistics import Moments
from bitparity.reports.model.inspection import (
    LayerSummary,
    Outcome,
    Span,
    TensorSummary,
    worst_first,
)

_FIELDS, _BIAS = 256, 127  # of float32's exponent
_AT_ONCE = 1 << 22


@dataclass
class _Tally:
    quantizers: list[Quantizer]
    losses: list[Moments | None]
    values: Moments = field(default_factory=Moments)
    fields: torch.Tensor = field(default_factory=lambda: torch.zeros(_FIELDS, dtype=torch.int64))


class Survey:
    """Its memory does not grow with the steps. A weight is taken once, since nothing trains it."""

    def __init__(self, policy: Policy, recipes: Sequence[str]) -> None:
        self._policy, self._recipes = policy, recipes
        self._tallies: dict[str, dict[str, _Tally]] = {}

    def __call__(self, layer: str, tensor_name: str, matrix: torch.Tensor, iteration: int) -> None:
        tallies = self._tallies.setdefault(layer, {})
        if tensor_name not in tallies:
            quantizers = [self._policy.quantizer(r, layer, tensor_name) for r in self._recipes]
            tallies[tensor_name] = _Tally(quantizers, [Moments()] * len(quantizers))
        elif tensor_name == "weight":
            return
        tally, matrix = tallies[tensor_name], matrix.contiguous()
        tally.values += moments_of(matrix)
        for part in torch.split(matrix.view(-1), _AT_ONCE):
            fields = part[part != 0].float().view(torch.int32) >> 23 & _FIELDS - 1
            tally.fields += torch.bincount(fields, minlength=_FIELDS).cpu()
        tally.losses = [
            _with_losses(earlier, quantizer, matrix)
            for earlier, quantizer in zip(tally.losses, tally.quantizers, strict=True)
        ]

    def layers(self) -> list[LayerSummary]:
        """The worst first."""
        layers = []
        for name, tallies in self._tallies.items():
            tensors = [_summary(tensor, tallies[tensor]) for tensor in INPUTS if tensor in tallies]
            layers.append(LayerSummary(name=name, tensors=tensors))
        return worst_first(layers)


def _with_losses(earlier: Moments | None, quantizer: Quantizer, x: torch.Tensor) -> Moments | None:
    try:
        return earlier and earlier + losses_of(quantizer(x, 1))
    except InputError:
        if quantizer.recipe.nonfinite == "refuse" or quantizer.recipe.amax_limit:
            return None
        raise


def _summary(name: str, tally: _Tally) -> TensorSummary:
    values, counts = tally.values, tally.fields.tolist()

    def outcome(losses: Moments) -> Outcome:
        share = losses.squared_error / values.squares if values.squares else 0
        return Outcome(error=100 * math.sqrt(share), statistics=losses.of_losses())

    return TensorSummary(
        tensor=name,
        elements=int(values.count),
        zeros=int(values.count) - sum(counts),
        statistics=values.of_values(),
        exponents={place - _BIAS: count for place, count in enumerate(counts[:-1]) if count},
        span=_span(tally.quantizers[0].recipe.element_type),
        outcomes=[outcome(losses) if losses else None for losses in tally.losses],
    )


def _span(format: Format) -> Span:
    low, high = format.code_range
    levels = np.abs(decode(np.arange(low, high + 1), format))
    least = float(levels[levels > 0].min())
    normal = 2.0**format.emin if format.kind == "float" else least
    return Span(
        format=format.name,
        least=math.log2(least / 2 / format.max_value),
        normal=math.log2(normal / format.max_value),
    )
