"""The edits with a constant that is solved for: one that a step has, or one that is added to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.judging.solving import HUGE, TINY, Solved, spelling
from bitparity.conformance.tracing.graph import step_of
from bitparity.conformance.tracing.nodes import is_float, name_of
from bitparity.conformance.tracing.suspects.edits import Change, Changes, Edit
from bitparity.conformance.tracing.suspects.faults import flushed
from bitparity.conformance.tracing.suspects.steps import COMPARISONS, Map, Step, numbers_in

_Added = Callable[[float, Tensor], Tensor]
_CONSTANT = "{constant}"
# What a kernel may do to a value that the function does not: the text, the start, and the change.
_ADDED: dict[str, tuple[str, float, _Added]] = {
    # It goes first, since on one value a floor or a limit does what a gain does.
    "gain": ("is multiplied by {}", 1.0, lambda c, x: x * c),
    "floor": ("is never below {}", TINY, lambda c, x: torch.where(x < 0, x, x.clamp(min=c))),
    "at-most": ("is never above {}", HUGE, lambda c, x: x.clamp(max=c)),
    "at-least-minus": ("is never below minus {}", HUGE, lambda c, x: x.clamp(min=-c)),
    "limit": ("is clamped at a magnitude of {}", HUGE, lambda c, x: x.clamp(-c, c)),
    "zero-below": ("becomes zero below a magnitude of {}", TINY, flushed),
    "plus": ("has {} added to it", TINY, lambda c, x: x + c),
    "minus": ("has {} taken from it", TINY, lambda c, x: x - c),
}


@dataclass(frozen=True)
class OpenEdit:
    """An edit whose positive constant is yet to be found. At `start` it changes nothing."""

    id: str
    text: str
    start: float
    changes: Callable[[float], Changes]

    def edit(self, solved: Solved) -> Edit:
        named = self.id.replace(_CONSTANT, solved.spelt), self.text.replace(_CONSTANT, solved.words)
        return Edit(*named, self.changes(solved.value))


class _Use(NamedTuple):
    node: Node
    place: int
    number: float


def changed_constants(steps: Sequence[Step]) -> Iterator[OpenEdit]:
    """Each on its own, and then in all the places that have it, whatever its sign."""
    by_size: dict[float, list[_Use]] = {}
    for node in (step.node for step in steps if not step.nodes[1:]):
        for place, number in numbers_in(node).items():
            if is_float(node) or name_of(node) in COMPARISONS:
                by_size.setdefault(abs(number), []).append(_Use(node, place, number))
    alone = [[use] for uses in by_size.values() for use in uses]
    for uses in alone + [each for size, each in by_size.items() if each[1:] and size]:
        nodes, size = tuple(dict.fromkeys(use.node for use in uses)), abs(uses[0].number)
        sign = "-" * all(use.number < 0 for use in uses)
        step = Step(nodes, "it" if nodes[1:] else f"`{name_of(nodes[0])}`")
        text = f"{{it}} has {sign}{_CONSTANT} in place of {sign}{spelling(size)}"
        named = step.named(f"constant={sign}{_CONSTANT}", text)
        yield OpenEdit(*named, min(max(size, TINY), HUGE), partial(_with_constant, uses))
    for step in (step for step in steps if name_of(step.node) == "sigmoid"):
        text = f"{{it}} is 1 / ({_CONSTANT} + exp(-x)), with that in place of 1"
        yield OpenEdit(*step.named(f"constant={_CONSTANT}", text), 1.0, partial(_in_sigmoid, step))


def _in_sigmoid(step: Step, one: float) -> Changes:
    return step.each(lambda run, x: (one + (-x).exp()).reciprocal())


def _with_constant(uses: Sequence[_Use], size: float) -> Changes:
    def change(node: Node, run: Any, *given: Any) -> Any:
        own = {use.place: math.copysign(size, use.number) for use in uses if use.node is node}
        return run(*(own.get(place, each) for place, each in enumerate(given)))

    return {step_of(use.node): partial(change, use.node) for use in uses}


def added_constants(steps: Sequence[Step]) -> Iterator[OpenEdit]:
    """From the end, since a gain passes through every product that follows it."""
    single = [step for step in steps if not step.nodes[1:]]
    for cause, (words, start, added) in _ADDED.items():
        for step in reversed(single):
            for prefix, what, changing in step.values():
                text = f"{what} {words.format(_CONSTANT)}"
                named = step.named(f"{prefix}{cause}={_CONSTANT}", text)
                yield OpenEdit(*named, start, partial(_with_added, step, changing, added))


def _with_added(step: Step, changing: Callable[[Map], Change], added: _Added, c: float) -> Changes:
    return step.each(changing(partial(added, c)))
