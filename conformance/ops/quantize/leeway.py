"""What a contract for a recipe that is nobody's has learnt of its kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bitparity.conformance.core.contract import Answered
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.quantize.block_samples import Call
from bitparity.conformance.ops.quantize.way_wording import way_note
from bitparity.conformance.ops.quantize.ways import exact_fit, fit
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import PUBLIC_FIELDS, recipe


@dataclass(frozen=True)
class Leeway:
    """`open` has the ways among which each call may still choose, if there are several.

    `unsound` is a probe that no way fits even alone, and then all the probes. The ties among
    the probes come in `ties_dtype`.
    """

    family: Recipe
    open: Recipe | None
    ties_dtype: str = "float32"
    note: str = ""
    unsound: tuple[Answered, Sequence[Answered]] | None = field(default=None, compare=False)

    def settled(self, calls: Mapping[Call, Answered], decisive: bool) -> tuple[Recipe, "Leeway"]:
        found = fit(self.family, list(calls), decisive=decisive)
        way, learnt = found.way, replace(self, note=way_note(found, decisive), unsound=None)
        if found.is_exact:
            return way, replace(learnt, open=way if way.ways and way.ways.count > 1 else None)
        for call, answered in calls.items():
            if any(each.mismatches for each in self.compare(way, call)):
                return way, replace(learnt, open=None, unsound=(answered, list(calls.values())))
        return way, replace(learnt, open=None)

    def reopened(self, options: Mapping[str, Any]) -> "Leeway":
        """As if nothing had been learnt, and these options declared."""
        fields = {name: value for name, value in options.items() if name in PUBLIC_FIELDS}
        family = recipe(self.family, **fields)
        return replace(self, family=family, open=family)

    def compare(self, way: Recipe, call: Call) -> list[Comparison]:
        comparisons = call.compare(way)
        is_wrong = any(each.mismatches for each in comparisons)
        if is_wrong and self.open and (other := exact_fit(self.open, call)):
            comparisons = call.compare(other)
        notes = (self.note,) if self.note else ()
        return [replace(each, notes=notes) for each in comparisons]
