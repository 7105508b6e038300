"""Which layers a section of a policy claims."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from bitparity.conformance.policy.document import Node, quoted
from bitparity.reference.base.errors import InputError

# A later selector gives way to an earlier one, but the last two must both hold.
_SELECTORS = ("exact_layer_names", "layer_name_regex_pattern", "layer_numbers", "layer_types")
_NAMES_SHOWN = 6

Test = Callable[[str], object]


def layer_number(name: str) -> int | None:
    """The digits that do not follow "fc". Of several runs, the first that stands alone."""
    alone = [part for part in name.split(".") if part.isdecimal()]
    runs = alone or re.findall(r"(?<!fc)\d+", name)
    return int(runs[0]) if runs else None


def _exact(entry: Node) -> Test:
    return entry.text().__eq__


def _pattern(entry: Node) -> Test:
    try:
        return re.compile(entry.text()).search
    except (re.error, RecursionError, OverflowError) as error:
        raise entry.error(
            f"{quoted(entry.text())} is no regular expression ({error}); write .* for any text."
        ) from None


def _numbers(entry: Node) -> Test:
    if entry.text().lower() == "all":
        return lambda name: True
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", entry.text())
    span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
    if not span:
        raise entry.error(
            f"layer_numbers cannot hold {quoted(entry.text())}; give numbers and rising ranges, "
            "as in [0, 3-5], or all."
        )
    return lambda name: (number := layer_number(name)) is not None and number in span


def _type(entry: Node) -> Test:
    text = entry.text()
    return lambda name: text.lower() == "all" or text in name


_TESTS = dict(zip(_SELECTORS, (_exact, _pattern, _numbers, _type), strict=True))


@dataclass(frozen=True)
class Selector:
    """A layer must pass some test of each group. `ignored` gave way to another selector."""

    node: Node
    groups: list[list[tuple[Node, Test]]]
    ignored: list[Node]

    @classmethod
    def read(cls, node: Node) -> "Selector":
        given = node.mapping(_SELECTORS)
        names = [name for name in _SELECTORS if name in given]
        if not names:
            raise node.error(f"layers selects nothing; add one of {', '.join(_SELECTORS)}.")
        used = names[:1] if names[0] in _SELECTORS[:2] else names
        groups = [[(entry, _TESTS[name](entry)) for entry in given[name].items()] for name in used]
        return cls(node, groups, [given[name] for name in names if name not in used])

    def matches(self, layer: str) -> bool:
        return all(any(test(layer) for _, test in group) for group in self.groups)

    def require_a_match(self, layers: Collection[str]) -> list[str]:
        """Raises if it claims none of `layers`. Returns a warning for each entry that is idle."""
        idle = [
            f"{entry.place}: {quoted(entry.text())} in {entry.key} matches no linear layer"
            for group in self.groups
            for entry, test in group
            if not any(map(test, layers))
        ]
        fix = f"correct or remove it. The model has {_kinds_of(layers)}."
        if not any(map(self.matches, layers)):
            whole = f"{self.node.place}: no linear layer matches all that `layers` asks for"
            raise InputError(f"{(idle or [whole])[0]}; {fix}")
        return [f"{text}; {fix}" for text in idle]


def _kinds_of(layers: Collection[str]) -> str:
    kinds: dict[str, str] = {}
    for name in layers:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name), name)
    shown = list(kinds.values())[:_NAMES_SHOWN]
    more = len(layers) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
