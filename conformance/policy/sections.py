"""A policy file's sections: the layers that each claims, and one rule per GEMM and tensor."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bitparity.conformance.policy.document import Node, advice, quoted, read_document
from bitparity.conformance.policy.quantizing import quant_formats
from bitparity.conformance.policy.statistics import Statistic, loss_statistic, value_statistic
from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError

GEMMS = ("fprop", "dgrad", "wgrad")
INPUTS = ("activation", "weight", "gradient")
TENSORS = (*INPUTS, "output", "wgrad", "dgrad")

Action = Literal["disable", "scale", "fake", "log", "log_losses"]

_NAMESPACE = "transformer_engine"
# Outside the namespace it is another feature, which TransformerEngine's calls never see.
_GENERIC = "LogTensorStats"
_WINDOW = ("freq", "start_step", "end_step", "start_end_list")

_NAMES_SHOWN = 6

Test = Callable[[str], object]


@dataclass(frozen=True)
class _Feature:
    """It needs to be told its GEMMs if `by_gemm`, and which of `tensors` if it has any."""

    action: Action
    by_gemm: bool = False
    tensors: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


FEATURES = {
    "DisableFP8GEMM": _Feature("disable", by_gemm=True),
    "DisableFP8Layer": _Feature("disable"),
    "DisableQuantizationGEMM": _Feature("disable", by_gemm=True),
    "DisableQuantizationLayer": _Feature("disable"),
    "PerTensorScaling": _Feature("scale", by_gemm=True, tensors=TENSORS),
    "FakeQuant": _Feature("fake", by_gemm=True, tensors=TENSORS, required=("quant_format",)),
    # TransformerEngine takes `gemms` on these two, and does not look at it.
    "LogTensorStats": _Feature("log", False, TENSORS, ("stats",), (*_WINDOW, "gemms")),
    "LogFp8TensorStats": _Feature("log_losses", False, INPUTS, ("stats",), (*_WINDOW, "gemms")),
}


@dataclass(frozen=True)
class Schedule:
    """Active at the multiples of `freq` within any of the inclusive `windows`."""

    windows: tuple[tuple[int, float], ...] = ((0, math.inf),)
    freq: int = 1

    def first_from(self, iteration: int) -> int | None:
        firsts = (
            (ceil_div(max(start, iteration), self.freq) * self.freq, end)
            for start, end in self.windows
        )
        return min((first for first, end in firsts if first <= end), default=None)

    def is_active(self, iteration: int) -> bool:
        return self.first_from(iteration) == iteration


@dataclass(frozen=True)
class Rule:
    """`gemm` and `tensor` are None where the feature does not tell them apart."""

    action: Action
    node: Node
    gemm: str | None
    tensor: str | None
    quant_format: str = ""
    statistics: tuple[Statistic, ...] = ()
    schedule: Schedule = field(default_factory=Schedule)


@dataclass(frozen=True)
class Section:
    """It claims a layer that passes some test of each of `selectors`."""

    node: Node
    selectors: list[dict[Node, Test]]
    rules: list[Rule]
    warnings: list[str]

    def claims(self, layer: str) -> bool:
        return all(any(test(layer) for test in tests.values()) for tests in self.selectors)

    def warnings_for(self, layers: Collection[str]) -> list[str]:
        """About what has no effect on a model with these layers. Raises if it claims none."""
        idle = [
            f"{entry.place}: {quoted(entry.text())} in {entry.key} matches no linear layer"
            for tests in self.selectors
            for entry, test in tests.items()
            if not any(map(test, layers))
        ]
        fix = f"correct or remove it. The model has {_kinds_of(layers)}."
        if not any(map(self.claims, layers)):
            place = self.node.mapping()["layers"].place
            whole = f"{place}: no linear layer matches all that `layers` asks for"
            raise InputError(f"{(idle or [whole])[0]}; {fix}")
        return [*self.warnings, *(f"{text}; {fix}" for text in idle)]


def read_sections(path: Path) -> list[Section]:
    root = read_document(path)
    entries = root.entries()
    for key in ("enabled", "layers", _NAMESPACE):
        if key in entries and "layers" in entries:
            raise entries[key].error(
                f"`{key}` belongs to a section; put a line such as `my_section:` above, and indent."
            )
    sections = [_section(node) for node in entries.values() if _is_enabled(node)]
    if not sections:
        raise root.error("no section is enabled; give one `enabled: true`, or use no policy.")
    return sections


def _is_enabled(node: Node) -> bool:
    if isinstance(node.value, dict) and "enabled" not in node.value:
        for key, entry in node.value.items():
            if advice(key, ["enabled"]).startswith("Did"):
                raise entry.error(f"{node.key} takes no key {quoted(key)}. Did you mean 'enabled'?")
    return node.mapping(required="enabled")["enabled"].flag()


def _section(node: Node) -> Section:
    for key, entry in node.mapping().items():
        if key in FEATURES and key != _GENERIC:
            raise entry.error(f"{key} belongs under `{_NAMESPACE}:`; indent it there.")
    given = node.mapping(("enabled", "layers", _NAMESPACE, _GENERIC), required="layers")
    selectors, warnings = _selectors(given["layers"])
    rules: list[Rule] = []
    for name, feature in given[_NAMESPACE].entries(FEATURES).items() if _NAMESPACE in given else ():
        rules += _rules(FEATURES[name], feature) if _is_enabled(feature) else ()
    _refuse_two_modifications(rules)
    if _GENERIC in given and _is_enabled(given[_GENERIC]):
        warnings.append(
            f"{given[_GENERIC].place}: {_GENERIC} sees no tensor here; to log them, indent it "
            f"under `{_NAMESPACE}:`."
        )
    return Section(node, selectors, rules, warnings)


def _rules(feature: _Feature, node: Node) -> Iterator[Rule]:
    options = (*feature.required, *feature.optional)
    with_tensors = (*options, *(("tensors", "tensors_struct") if feature.tensors else ()))
    by_gemm = ("gemms", "gemms_struct") if feature.by_gemm else ()
    outer = node.mapping(("enabled", *by_gemm, *with_tensors))
    if "gemms_struct" in outer:
        _refuse_beside(outer, "gemms_struct", ("tensors", "tensors_struct"))
    for gemm, middle, entry in _chosen(node, "gemm", GEMMS if by_gemm else (), with_tensors):
        for tensor, inner, last in _chosen(entry, "tensor", feature.tensors, options):
            given = outer | middle | inner
            for key in feature.required:
                if key not in given:
                    raise last.error(f"{node.key} has no `{key}` for {tensor}; add it.")
            yield _rule(feature.action, node, gemm, tensor, given)


def _chosen(
    node: Node, noun: str, known: Collection[str], inner_keys: Collection[str]
) -> list[tuple[str | None, dict[str, Node], Node]]:
    """Each GEMM or tensor that `node` names, with its own options and the node that holds them."""
    given, plain, struct = node.mapping(), f"{noun}s", f"{noun}s_struct"
    if not known:
        return [(None, {}, node)]
    chosen: dict[str, tuple[dict[str, Node], Node]] = {}
    if struct in given:
        _refuse_beside(given, struct, [plain])
        for entry in given[struct].items():
            own = entry.mapping((noun, *inner_keys), required=noun)
            if (name := own[noun].choice(known)) in chosen:
                raise entry.error(
                    f"{struct} already has {name} at {chosen[name][1].place}, and only that entry "
                    "would count; join the two."
                )
            chosen[name] = own, entry
    elif plain in given:
        chosen = {entry.choice(known): ({}, node) for entry in given[plain].items()}
    else:
        raise node.error(f"{node.key} names no {plain}; add `{plain}: [{', '.join(known)}]` here.")
    return [(name, *rest) for name, rest in chosen.items()]


def _refuse_beside(given: dict[str, Node], struct: str, dropped: Collection[str]) -> None:
    for key in filter(given.__contains__, dropped):
        raise given[key].error(
            f"`{key}` would be dropped, since `{struct}` ({given[struct].place}) decides alone; "
            "move it into the entries there."
        )


def _rule(
    action: Action, node: Node, gemm: str | None, tensor: str | None, given: dict[str, Node]
) -> Rule:
    if action == "fake":
        return Rule(action, node, gemm, tensor, given["quant_format"].choice(quant_formats()))
    if "stats" not in given:
        return Rule(action, node, gemm, tensor)
    statistics = tuple(
        value_statistic(entry, str(tensor)) if action == "log" else loss_statistic(entry)
        for entry in given["stats"].items()
    )
    return Rule(action, node, gemm, tensor, statistics=statistics, schedule=_schedule(given))


def _schedule(given: dict[str, Node]) -> Schedule:
    freq = given["freq"].whole(1) if "freq" in given else 1
    pairs = given["start_end_list"].items() if "start_end_list" in given else []
    if not pairs:
        return Schedule((_window(given.get("start_step"), given.get("end_step")),), freq)
    ends = [pair.items() for pair in pairs]
    if len(pairs) == 2 and all(isinstance(pair.value, str) for pair in pairs):
        ends = [pairs]
    if any(len(pair) != 2 for pair in ends):
        raise pairs[0].error("start_end_list holds pairs; write it as [[0, 20], [80, 100]].")
    return Schedule(tuple(_window(*pair) for pair in ends), freq)


def _window(start: Node | None, end: Node | None) -> tuple[int, float]:
    first = start.whole(0) if start else 0
    return first, math.inf if end is None or end.value == "-1" else end.whole(first)


def _refuse_two_modifications(rules: list[Rule]) -> None:
    claimed: dict[tuple[str | None, str | None], Rule] = {}
    for rule in (each for each in rules if each.action in ("scale", "fake")):
        if (first := claimed.setdefault((rule.gemm, rule.tensor), rule)) is not rule:
            raise rule.node.error(
                f"{rule.node.key} and {first.node.key} ({first.node.place}) both modify the "
                f"{rule.tensor} of {rule.gemm}; leave it to one of them."
            )


def layer_number(name: str) -> int | None:
    """The digits that do not follow "fc". Of several runs, the first that stands alone."""
    alone = [part for part in name.split(".") if part.isdecimal()]
    runs = alone or re.findall(r"(?<!fc)\d+", name)
    return int(runs[0]) if runs else None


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


# A later selector gives way to an earlier one, but the last two must both hold.
_SELECTORS: dict[str, Callable[[Node], Test]] = {
    "exact_layer_names": lambda entry: entry.text().__eq__,
    "layer_name_regex_pattern": _pattern,
    "layer_numbers": _numbers,
    "layer_types": _type,
}


def _selectors(node: Node) -> tuple[list[dict[Node, Test]], list[str]]:
    """The tests of each selector that counts, and a warning for each of the others."""
    given = node.mapping(_SELECTORS)
    names = [name for name in _SELECTORS if name in given]
    if not names:
        raise node.error(f"layers selects nothing; add one of {', '.join(_SELECTORS)}.")
    used = names if names[0] == "layer_numbers" else names[:1]
    tests = [{entry: _SELECTORS[name](entry) for entry in given[name].items()} for name in used]
    reason = f"is ignored, since {used[0]} comes first."
    return tests, [f"{given[name].place}: {name} {reason}" for name in names[len(used) :]]


def _kinds_of(layers: Collection[str]) -> str:
    kinds: dict[str, str] = {}
    for name in layers:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name), name)
    shown = list(kinds.values())[:_NAMES_SHOWN]
    more = len(layers) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
