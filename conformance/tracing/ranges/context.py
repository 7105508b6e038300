"""What a rule knows besides its operands: its node's place in the graph, and the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.tracing.nodes import example_of, held_as
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.ranges.integers import held_in
from bitparity.conformance.tracing.ranges.range import Range
from bitparity.reference.base.arrays import Shape

Rule = Callable[..., Any]


def with_declared_zeros(x: Range, options: TracedOptions) -> Range:
    """For floats that end up in an output, or in bits."""
    return x.with_either_zero() if options.zeros == "any" else x


class NoRule(Exception):
    """The message says what cannot be followed, and a way round."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A node, with what follows from the graph alone."""

    node: Node
    name: str
    dtype: torch.dtype
    shape: Shape
    # Its result and all its tensors are integers.
    is_whole: bool
    # By place: the numbers and 0-d tensors that torch may round to a 16-bit dtype first.
    narrowed: dict[int, torch.dtype]
    # Whether it rounds to 16 bits, and whether later arithmetic would tell if a kernel did not.
    rounds: bool
    may_skip_rounding: bool
    follows_a_rounding: bool
    # The products and quotients before it that a kernel may take in another order with it.
    earlier_products: int
    only_feeds_a_sum: bool
    only_feeds_an_exponent: bool
    # The nodes that no later one reads.
    last_uses: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Context:
    """The ranges are on `device`. `own` are the indices that the kernel chose at this step."""

    step: Step
    options: TracedOptions
    device: torch.device
    kernel_device: str
    own: Tensor | None

    @property
    def is_fast(self) -> bool:
        return self.options.math == "approx"

    def number(self, value: float) -> Range:
        """A constant, as a kernel holds it."""
        exact = Range.of(torch.full((), float(value), dtype=torch.float64, device=self.device))
        if self.step.is_whole:
            return exact
        if self.step.dtype == torch.float64:
            return exact.rounded_or_not()
        with np.errstate(over="ignore"):
            return exact.constant(float(np.float32(value)))

    def anything(self, example: Tensor | None = None, value: float = 0.0) -> Range:
        """In the shape and dtype of the result, or of `example`."""
        example = example_of(self.step.node) if example is None else example
        values = torch.full(example.shape, value, dtype=torch.float64, device=self.device)
        x, dtype = Range.of(values), held_as(example.dtype)
        x = x.open_where(torch.ones_like(values, dtype=torch.bool))
        return x if dtype.is_floating_point else held_in(x, dtype)
