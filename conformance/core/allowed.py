"""The codes that an output may have. There is no tolerance and no quota of mismatches.

Unless a rule says otherwise, any NaN stands for any other, and the sign of zero counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.codes import codes_at, is_code, is_nan, outside, values_of
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import Format

# A kind of code: from a format and codes to where they are of that kind.
Kind = Callable[[Format, Array], Array]

any_code: Kind = is_code
any_nan: Kind = is_nan


def any_zero(format: Format, codes: Array) -> Array:
    if format.kind in ("float", "integer"):
        has_two = format.kind == "float" and format.specials != "fnuz"
        return np.asarray((codes == 0) | (codes == format.sign_bit) if has_two else codes == 0)
    return np.asarray((values_of(format, codes) == 0) & is_code(format, codes))


def any_finite(format: Format, codes: Array) -> Array:
    return np.asarray(np.isfinite(values_of(format, codes)) & is_code(format, codes))


def no_code(format: Format, codes: Array) -> Array:
    return np.zeros(codes.shape, bool)


@dataclass(frozen=True, eq=False)
class Rule:
    """At `where`, codes of a kind are allowed: besides those allowed so far, or in their place."""

    where: Array
    kind: Kind
    replaces: bool
    # Whether the elements count among those with more than one allowed code.
    opens: bool


@dataclass(frozen=True, eq=False)
class Allowed:
    """For each element: the `expected` code, or any from one of `ends` to the other; then `rules`.

    `label` names a second test of the same output. Only the elements that are `judged` count.
    `unjudged` marks those whose range would also accept zero in place of an ordinary value.
    `arrange` takes the kernel's codes to the shape of `expected`, if reshaping does not.
    """

    output: str
    format: Format
    expected: Array
    ends: tuple[Array, Array] | None = None
    _: KW_ONLY
    rules: tuple[Rule, ...] = ()
    label: str = ""
    judged: Array | None = None
    unjudged: Array | None = None
    arrange: Callable[[Array], Array] | None = None
    # How it was judged, for the user.
    notes: tuple[str, ...] = ()
    # Set if a GEMM is held to an accumulation that it did not declare.
    by_found_model: bool = False
    _latest: list[Array] = field(default_factory=list, init=False, repr=False)

    @staticmethod
    def exactly(output: str, format: Format, values: Array) -> "Allowed":
        """From values in the format's own dtype."""
        return Allowed(output, format, bits_of(np.asarray(values)).view(format.code_dtype))

    @staticmethod
    def within(
        output: str,
        format: Format,
        values: Interval,
        rounding: str = "nearest_even",
        overflow: str | None = None,
    ) -> "Allowed":
        """`values` are those that a kernel may hold in float32, and then rounds to `format`."""
        expected = codes_at(values.value, format, rounding, overflow)
        if values.is_point:
            return Allowed(output, format, expected)
        low, high = (codes_at(end, format, rounding, overflow) for end in (values.low, values.high))
        return Allowed(output, format, expected, (low, high)).also(values.is_open, any_code)

    @staticmethod
    def joined(parts: Sequence["Allowed"], join: Callable[[list[Array]], Array]) -> "Allowed":
        """One for the elements of several parts. `join` makes one array of one from each.

        A part has at most one rule of each kind, and those that replace come last.
        """

        def joined_masks(masks: Sequence[Array | None]) -> Array:
            filled = (False if mask is None else mask for mask in masks)
            return join(list(map(np.broadcast_to, filled, (p.expected.shape for p in parts))))

        ends, unjudged = None, [part.unjudged for part in parts]
        if any(part.ends for part in parts):
            lows, highs = zip(*(part.ends or (part.expected,) * 2 for part in parts), strict=True)
            ends = join(list(lows)), join(list(highs))
        by_kind = {rule.kind: rule for part in parts for rule in part.rules}
        places = [{rule.kind: rule.where for rule in part.rules} for part in parts]
        return replace(
            parts[0],
            expected=join([part.expected for part in parts]),
            ends=ends,
            rules=tuple(
                replace(rule, where=joined_masks([each.get(rule.kind) for each in places]))
                for rule in sorted(by_kind.values(), key=lambda rule: rule.replaces)
            ),
            unjudged=None if all(mask is None for mask in unjudged) else joined_masks(unjudged),
            notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
            by_found_model=any(part.by_found_model for part in parts),
        )

    def map(self, select: Callable[[Array], Array]) -> "Allowed":
        """For the elements that a function selects, repeats or moves."""
        return Allowed.joined([self], lambda arrays: select(arrays[0]))

    def with_parts(self, *parts: tuple[Any, "Allowed"]) -> "Allowed":
        """With each part in the place of the elements at its index."""

        def paste(arrays: list[Array]) -> Array:
            whole = arrays[0].copy()
            for (index, _), array in zip(parts, arrays[1:], strict=True):
                whole[index] = array
            return whole

        return Allowed.joined([self, *(part for _, part in parts)], paste)

    def also(self, where: Array | bool, kind: Kind, *, opens: bool = True) -> "Allowed":
        return self._with(Rule(np.asarray(where), kind, False, opens))

    def instead(self, where: Array | bool, kind: Kind, *, opens: bool = True) -> "Allowed":
        return self._with(Rule(np.asarray(where), kind, True, opens))

    def refusing(self, where: Array) -> "Allowed":
        """For elements that a test of the whole call has ruled out."""
        return self.instead(where, no_code, opens=False)

    def _with(self, rule: Rule) -> "Allowed":
        return replace(self, rules=(*self.rules, rule)) if rule.where.any() else self

    def arranged(self, codes: Array) -> Array:
        if self._latest and self._latest[0] is codes:
            return self._latest[2]
        return self.arrange(codes) if self.arrange else codes.reshape(self.expected.shape)

    def rejects(self, codes: Array) -> Array:
        """Where the kernel's codes are not allowed. A later stage and the judge may both ask."""
        if self._latest and self._latest[0] is codes:
            return self._latest[1]
        actual = self.arranged(codes)
        wrong = outside(self.format, self.ends or (self.expected, self.expected), actual)
        for rule in self.rules:
            if rule.replaces:
                wrong = np.where(rule.where, ~rule.kind(self.format, actual), wrong)
            elif wrong.any():
                wrong = wrong & ~(rule.where & rule.kind(self.format, actual))
        wrong = np.asarray(wrong if self.judged is None else wrong & self.judged)
        self._latest[:] = codes, wrong, actual
        return self._latest[1]

    @property
    def open(self) -> int:
        """The number of elements with more than one allowed code."""
        masks = [rule.where for rule in self.rules if rule.opens]
        if self.ends and self.ends[0] is not self.ends[1]:
            masks.append(self.ends[0] != self.ends[1])
        if not masks:
            return 0
        is_open = np.zeros(self.expected.shape, bool)
        for mask in masks:
            is_open |= mask
        return int(np.count_nonzero(is_open if self.judged is None else is_open & self.judged))


class Observed(dict[str, Array]):
    """A kernel's logical codes, by output. It may lack some, and is empty if there is no kernel.

    `repeats` [rows, 1] says how often each row stood in the kernel's input, for a sum over rows.
    """

    repeats: Array | int = 1
