"""Complex numbers, as RoPE uses them: a list of the real and the imaginary part."""

from collections.abc import Callable
from typing import Any

import torch

from bitparity.conformance.tracing.ranges.arithmetic import add, multiply, wave
from bitparity.conformance.tracing.ranges.context import Context, NoRule
from bitparity.conformance.tracing.ranges.moves import REARRANGEMENTS, moved
from bitparity.conformance.tracing.ranges.range import Range

Parts = list[Range]


def parts_of(pairs: Range) -> Parts:
    return [pairs.map(lambda end: end[..., 0]), pairs.map(lambda end: end[..., 1])]


def _pairs_of(c: Context, x: Parts) -> Range:
    real, imaginary = x
    ends = (real.value, imaginary.value), (real.low, imaginary.low), (real.high, imaginary.high)
    return Range(*(torch.stack(pair, -1) for pair in ends))


def _product(c: Context, x: Any, y: Any) -> Parts:
    if not isinstance(x, list) or not isinstance(y, list):
        raise NoRule("A complex tensor can only be multiplied by another; use torch.view_as_real.")
    (a, b), (p, q) = x, y
    parts = add(multiply(a, p), -multiply(b, q)), add(multiply(a, q), multiply(b, p))
    if all(each.is_finite for each in (*x, *y, *parts)):
        return list(parts)
    # C recovers an infinity where the plain formula gives NaN.
    is_special = ~(parts[0].largest + parts[1].largest).isfinite()
    return [each.open_where(is_special) for each in parts]


def _polar(c: Context, size: Range, angle: Range) -> Parts:
    parts = (multiply(size, wave(each, angle, c.is_fast)) for each in (torch.cos, torch.sin))
    return [each.open_where(size.is_open | angle.is_open) for each in parts]


RULES: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda c, pairs: parts_of(pairs),
    "view_as_real": _pairs_of,
    "complex": lambda c, *parts: [x.map(lambda end: end.expand(c.step.shape)) for x in parts],
    "polar": _polar,
    "mul": _product,
    "_conj": lambda c, x: [x[0], -x[1]],
}


def of_complex(c: Context, first: Any, *others: Any) -> Any:
    name = c.step.name
    if name in RULES:
        return RULES[name](c, first, *others)
    if name == "_to_copy" and c.step.dtype.is_complex and isinstance(first, list):
        return [part.rounded_or_not() for part in first]
    if name in (*REARRANGEMENTS, "index", "index_select"):
        return [moved(c, part, *others) for part in first]
    raise NoRule(
        f"{c.step.node.target} has no rule for complex numbers; write out their two parts."
    )
