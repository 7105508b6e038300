"""The edits without a constant of their own that are tried at each step, the likelier first."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.judging.solving import spelling
from bitparity.conformance.tracing.graph import step_of
from bitparity.conformance.tracing.nodes import dtype_of, is_float, name_of, shape_of
from bitparity.conformance.tracing.suspects.edits import HALVES, Edit, is_tensor
from bitparity.conformance.tracing.suspects.steps import (
    ARITHMETIC,
    BITS,
    CHOICES,
    CUTS,
    EXTREMES,
    FUNCTIONS,
    Map,
    Step,
    after,
    before,
    computes,
    is_wide,
    narrows,
    numbers_in,
)

_REDUCTIONS = ("sum", "mean", *EXTREMES)
_TO_WHOLE = ("round", "floor", "ceil", "trunc")
# Operators that are taken for one another.
_ALIKE = (
    *(
        ("add", "sub"),
        ("mul", "div"),
        ("add", "mul"),
        ("maximum", "minimum"),
        ("amax", "amin", "mean"),
        ("sum", "mean"),
        ("bitwise_and", "bitwise_or"),
    ),
    *(("lt", "le"), ("gt", "ge"), ("lt", "gt"), ("exp", "exp2"), ("log", "log2"), ("sin", "cos")),
    *(("rshift", "lshift"), ("sigmoid", "tanh"), ("sqrt", "rsqrt", "reciprocal")),
)
# A kernel writes a sigmoid out, as 1 / (1 + exp(-x)), and so can err within it.
_NOT_SIGMOIDS: dict[str, tuple[str, Map]] = {
    "of-minus": ("1 / (1 + exp(x))", lambda x: (-x).sigmoid()),
    "by-exp2": ("1 / (1 + exp2(-x))", lambda x: (x * math.log(2)).sigmoid()),
    "one-minus": ("1 / (1 - exp(-x))", lambda x: (1 - (-x).exp()).reciprocal()),
    "without-one": ("1 / exp(-x)", torch.exp),
}
_GELU_CUBIC = 0.044715
# Just beyond the error that a division may have.
_NUDGE = 2.0**-21


def _on_magnitude(rounded: Map, x: Tensor) -> Tensor:
    size = rounded(x.abs()).abs()
    return torch.where(x > 0, size, torch.where(x < 0, -size, x))


def _half_up(x: Tensor) -> Tensor:
    return (x + 0.5).floor()


# Each rounds to a whole number.
_DIRECTIONS: dict[str, tuple[str, Map]] = {
    "nearest_even": ("to nearest", torch.round),
    "toward_zero": ("toward zero", torch.trunc),
    "down": ("down", torch.floor),
    "up": ("up", torch.ceil),
    "ties_away": ("ties away from zero", partial(_on_magnitude, _half_up)),
    "ties_toward_zero": ("ties toward zero", partial(_on_magnitude, lambda x: (x - 0.5).ceil())),
    "ties_up": ("ties upward", _half_up),
}
# Orders of a last axis that are taken for one another.
_ORDERS: dict[str, tuple[str, Map]] = {
    "halves-swapped": ("with its halves swapped", lambda x: torch.cat(x.chunk(2, -1)[::-1], -1)),
    "pairs-swapped": ("with even and odd swapped", lambda x: _zipped(x[..., 1::2], x[..., 0::2])),
    "even-then-odd": (
        "with the even elements before the odd",
        lambda x: torch.cat([x[..., 0::2], x[..., 1::2]], -1),
    ),
    "halves-interleaved": ("with its halves interleaved", lambda x: _zipped(*x.chunk(2, -1))),
    "reversed": ("in reverse", lambda x: x.flip(-1)),
}
# The start and the length of what a reduction takes of n terms, by what it leaves out.
_SHORTENED: dict[str, Callable[[int], tuple[int, int]]] = {
    "last term": lambda n: (0, n - 1),
    "first term": lambda n: (1, n - 1),
    "second half": lambda n: (0, n // 2),
    "first half": lambda n: (n // 2, n - n // 2),
    **{
        f"last partial tile of {tile}": partial(lambda size, n: (0, n - n % size), tile)
        for tile in (256, 128, 512, 1024, 64, 32, 16)
    },
    **{
        f"terms after the first {most}": partial(lambda size, n: (0, min(n, size)), most)
        for most in (1024, 2048, 4096, 8192)
    },
}


def _zipped(*parts: Tensor) -> Tensor:
    return torch.stack(parts, -1).flatten(-2)


def _rounded(dtype: torch.dtype, to_whole: Map, x: Tensor) -> Tensor:
    """By arithmetic, since the bits of a range cannot be followed."""
    if not dtype.is_floating_point:
        return to_whole(x)
    limits = torch.finfo(dtype)
    # A power of two is common, and its logarithm's error must not leave the step open.
    exponent = (x.abs().log2() - 2.0**-13).floor().clamp(math.log2(limits.tiny), 127)
    step = (exponent + math.log2(limits.eps)).exp2()
    return to_whole(x / step) * step


def _through(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.to(dtype).float()


def flushed(least: float, x: Tensor) -> Tensor:
    return x * (x.abs() >= least).float()


def _read_from(by: int | None, axis: int, x: Tensor) -> Tensor:
    """Each place gets the element `by` further on, or else the first."""
    if by is None:
        return x.narrow(axis, 0, 1).expand_as(x)
    cut, length = by % x.shape[axis], x.shape[axis]
    return torch.cat([x.narrow(axis, cut, length - cut), x.narrow(axis, 0, cut)], axis)


def listed_edits(steps: Sequence[Step]) -> Iterator[Edit]:
    kinds = (_other_directions, _dropped, _other_operators, _other_forms, _extra_roundings)
    for kind in (
        *kinds,
        _flushes,
        _short_reductions,
        _short_products,
        _off_by_one,
        _misread,
        _other_ties,
    ):
        for step in steps:
            if step.are_alike or kind is (_extra_roundings if step.is_input else _other_directions):
                yield from kind(step)


def _other_directions(step: Step) -> Iterator[Edit]:
    node = step.node
    for direction, (words, to_whole) in _DIRECTIONS.items():
        edit = partial(step.edit, f"rounding={direction}", f"{{it}} rounds {words}")
        if name_of(node) in _TO_WHOLE:
            yield edit(partial(_in_its_place, to_whole))
        elif narrows(node):
            rounded, place = partial(_rounded, dtype_of(node), to_whole), name_of(node) == "copy"
            yield edit(after(rounded) if is_wide(node) else before(place, rounded))


def _in_its_place(function: Callable[..., Any], run: object, *given: Any) -> Any:
    return function(*given)


def _dropped(step: Step) -> Iterator[Edit]:
    node, name = step.node, name_of(step.node)
    if name == "clamp" and node.args[2:] and None not in node.args:
        for place, end in ((1, "lower"), (2, "upper")):
            text = f"{{it}} lacks its {end} limit"
            yield step.edit(f"no-{end}-limit", text, before(place, lambda _: None))
    if name in (*ARITHMETIC, *FUNCTIONS, *CHOICES, *_TO_WHOLE, *BITS):
        places = [at for at, each in enumerate(node.args) if isinstance(each, Node)]
        for place in places[name == "where" :]:
            cause, text = "dropped", "{it} is left out"
            if places[1:]:
                cause, text = (
                    f"only-operand-{place + 1}",
                    f"{text}, and operand {place + 1} goes on",
                )
            yield step.edit(cause, text, lambda run, *given, at=place: given[at])


def _other_operators(step: Step) -> Iterator[Edit]:
    node, name = step.node, name_of(step.node)
    for other in (each for group in _ALIKE if name in group for each in group if each != name):
        change = partial(
            _in_its_place, getattr(torch.ops.aten, other, None) or getattr(operator, other)
        )
        yield step.edit(other, f"it has `{other}` in place of {{it}}", change)
    for place, own in numbers_in(node).items() if name in (*ARITHMETIC, "clamp") else ():
        text = f"{{it}} has {spelling(-own)} in place of {spelling(own)}"
        if own:
            yield step.edit(f"constant={spelling(-own)}", text, before(place, operator.neg))
    if name in ("sub", "div", "where"):
        text = "the operands of {it} are swapped"
        yield step.edit("swapped", text, _swapped)
    if name in ("clamp", "pow") or not is_float(node):
        numbers = {1: node.args[1]} if name == "pow" else numbers_in(node)
        for place, own in ((at, own) for at, own in numbers.items() if type(own) is int):
            for number in dict.fromkeys([own - 1, own + 1, own * 2, own // 2]):
                text = f"{{it}} has {number} in place of {own}"
                yield step.edit(
                    f"constant={number}", text, before(place, partial(_first_of, number))
                )


def _first_of(first: Any, *rest: object) -> Any:
    return first


def _swapped(run: Any, *given: Any) -> Any:
    *condition, first, second = given
    return run(*condition, first * 0 + second if isinstance(second, int | float) else second, first)


def _extra_roundings(step: Step) -> Iterator[Edit]:
    node = step.node
    for dtype in (*HALVES, torch.float8_e4m3fn):
        name, through = dtype_name(dtype), partial(_through, dtype)
        ways = {"rounded": through, "truncated": partial(_rounded, dtype, torch.trunc)}
        for verb, rounded in ways.items():
            for prefix, what, changing in step.values():
                # A rounding to the step's own type is found as another direction.
                if prefix or dtype != dtype_of(node):
                    text = f"{what} is {verb} to {name}"
                    yield step.edit(f"{prefix}{verb}-to-{name}", text, changing(rounded))
            if name_of(node) == "div" and is_wide(node) and not numbers_in(node):
                text = f"{{it}} multiplies by a reciprocal that is {verb} to {name}"
                yield step.edit(
                    f"reciprocal-{verb}-to-{name}", text, partial(_by_reciprocal, rounded)
                )


def _by_reciprocal(rounded: Map, run: object, dividend: Tensor, divisor: Tensor) -> Tensor:
    return dividend * rounded(divisor.reciprocal())


def _flushes(step: Step) -> Iterator[Edit]:
    node = step.node
    if is_float(node) and (narrows(node) or computes(node) or (step.is_input and is_wide(node))):
        flush = partial(flushed, torch.finfo(dtype_of(node)).tiny)
        text = f"{{it}} has its {dtype_name(dtype_of(node))} subnormals flushed to zero"
        place = name_of(node) == "copy"
        yield step.edit("flushed", text, after(flush) if is_wide(node) else before(place, flush))


def _short_reductions(step: Step) -> Iterator[Edit]:
    name = name_of(step.node)

    def shortened(
        axis: int, left_out: str, counts_all: bool, run: Any, x: Tensor, *more: Any
    ) -> Any:
        start, length = _SHORTENED[left_out](x.shape[axis])
        rest = x.narrow(axis, start, length) if length else x.narrow(axis, 0, 1) * 0
        result = run(rest, *more)
        return result * (rest.shape[axis] / x.shape[axis]) if counts_all else result

    axes: Any = step.node.args[1] if name in _REDUCTIONS and step.node.args[1:] else ()
    axes = axes if axes != () and shape_of(step.node.all_input_nodes[0]) else ()
    for axis in [axes] if isinstance(axes, int) else list(axes or ())[-1:]:
        for part in _left_out_of(shape_of(step.node.all_input_nodes[0])[axis]):
            cause, text = f"without-{part.replace(' ', '-')}", f"{{it}} leaves out its {part}"
            yield step.edit(cause, text, partial(shortened, axis, part, name == "mean"))
            if name == "mean":
                text += ", and divides by the number of the others"
                yield step.edit(f"{cause}-or-count", text, partial(shortened, axis, part, False))
        text = "{it} leaves out every other term"
        yield step.edit("without-odd-terms", text, before(0, partial(_even_terms, axis)))
        rank = len(shape_of(step.node.all_input_nodes[0]))
        for other in (each for each in range(rank) if each != axis % rank and step.node.args[2:]):
            change = before(1, lambda own, to=other: to if isinstance(own, int) else [to])  # type: ignore[misc]
            yield step.edit(f"along-{other}", f"{{it}} runs along axis {other}", change)


def _short_products(step: Step) -> Iterator[Edit]:
    def shortened(left_out: str, x: Tensor) -> Tensor:
        start, length = _SHORTENED[left_out](x.shape[-1])
        zeros = start, x.shape[-1] - start - length
        return torch.nn.functional.pad(x.narrow(-1, start, length), zeros)

    if name_of(step.node) in ("mm", "bmm"):
        for part in _left_out_of(shape_of(step.node.all_input_nodes[0])[-1]):
            text, change = f"{{it}} leaves out its {part} along K", partial(shortened, part)
            yield step.edit(f"without-{part.replace(' ', '-')}", text, before(0, change))


def _left_out_of(length: int) -> list[str]:
    return [part for part, kept in _SHORTENED.items() if kept(length)[1] < length]


def _even_terms(axis: int, x: Tensor) -> Tensor:
    return x.movedim(axis, 0)[::2].movedim(0, axis)


def _other_forms(step: Step) -> Iterator[Edit]:
    """Formulas that look alike, and that no edit of one operator turns into each other."""
    node, name = step.node, name_of(step.node)
    if name in ("var", "var_mean"):
        for less, count in enumerate(("n", "n - 1")):
            counting = partial(getattr(torch, name), **{**node.kwargs, "correction": less})
            text = f"{{it}} divides by {count}"
            yield step.edit(count.replace(" ", ""), text, partial(_in_its_place, counting))
    if name == "mean":
        yield step.edit("n-1", "{it} divides by n - 1", _unbiased)
    if name in ("sqrt", "rsqrt") and name_of(inner := node.all_input_nodes[0]) == "add":
        for eps in numbers_in(inner).values():
            text = f"{spelling(eps)} is added after the root, not under it"
            changes = step.each(partial(_added_outside, eps, name == "rsqrt"))
            yield Edit(*step.named("eps-outside-root", text), {step_of(inner): _first, **changes})
    if name == "sigmoid":
        for cause, (formula, function) in _NOT_SIGMOIDS.items():
            text = f"it has {formula} in place of {{it}}"
            yield step.edit(cause, text, partial(_in_its_place, function))
    if name == "erf":
        yield step.edit("tanh-gelu", "it computes GELU with tanh instead of erf", _by_tanh)
    if name == "tanh":
        cubics = [step_of(n) for n in node.graph.nodes if _GELU_CUBIC in numbers_in(n).values()]
        changes = {**dict.fromkeys(cubics, after(lambda x: x * 0)), **step.each(_by_erf)}
        if cubics:
            yield Edit(
                *step.named("erf-gelu", "it computes GELU with erf instead of tanh"), changes
            )


def _first(run: object, x: Tensor, *rest: object) -> Tensor:
    return x


def _unbiased(run: Any, x: Tensor, *more: Any) -> Any:
    count = x.numel() // max((result := run(x, *more)).numel(), 1)
    return result * (count / max(count - 1, 1))


def _added_outside(eps: float, is_inverted: bool, run: object, x: Tensor) -> Tensor:
    return (x.sqrt() + eps).reciprocal() if is_inverted else x.sqrt() + eps


def _by_tanh(run: object, x: Tensor) -> Tensor:
    return ((x + 2 * _GELU_CUBIC * x * x * x) * (2 / math.sqrt(math.pi))).tanh()


def _by_erf(run: object, x: Tensor) -> Tensor:
    return (x * (math.sqrt(math.pi) / 2)).erf()


def _off_by_one(step: Step) -> Iterator[Edit]:
    node = step.node
    if step.is_input and not is_float(node) and dtype_of(node) != torch.bool:
        for by in (1, -1):
            yield step.edit(
                f"off-by-{by}", f"{{it}} is off by {by:+d}", after(partial(torch.add, other=by))
            )


def _misread(step: Step) -> Iterator[Edit]:
    node = step.node
    shape = shape_of(node) if is_tensor(node) else ()
    what = "the result of {it}" if "`" in step.label else "{it}"
    is_cut = any(name_of(user) in CUTS for user in node.users)
    if (step.is_input or is_cut or name_of(node) == "cat") and shape and shape[-1] % 2 == 0:
        for cause, (words, reordered) in _ORDERS.items():
            yield step.edit(cause, f"it takes the last axis of {what} {words}", after(reordered))
    for prefix, words, changing in [("", what, after)] if step.is_input else step.values():
        source: Any = node.args[int(prefix.split("-")[1]) - 1] if prefix else node
        for axis in (axis for axis, length in enumerate(shape_of(source)) if length > 1):
            for which, by in {"next": 1, "previous": -1, "first": None}.items():
                text = f"it reads {words} at the {which} index along axis {axis}"
                change = changing(partial(_read_from, by, axis))
                yield step.edit(f"{prefix}{which}-along-{axis}", text, change)


def _other_ties(step: Step) -> Iterator[Edit]:
    """However the function goes on to round a scaled value, a nudge moves only its ties."""
    ways = {"away from zero": 1 + _NUDGE, "toward zero": 1 - _NUDGE}
    for way, factor in ways.items() if name_of(step.node) in ("mul", "div") else ():
        if is_wide(step.node):
            text = f"where the result of {{it}} is at a tie, it goes {way}"
            yield step.edit(
                f"ties-{way.replace(' ', '-')}", text, after(partial(torch.mul, other=factor))
            )
