"""What `bitparity inspect` saw of a model. `inspection.json` holds it, and the page is a view."""

import math
from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict, Field

from bitparity.reports.model.record import Record, Text

SCHEMA = 1


class _Model(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", populate_by_name=True)


class Span(_Model):
    """A format's magnitudes as log2, over its largest. Below `least` they round to zero."""

    format: str
    least: float
    normal: float


class Outcome(_Model):
    """Of one recipe on one tensor. `error` is 100 ||restored - x|| / ||x||."""

    error: float
    statistics: dict[str, float]

    @property
    def flushed(self) -> float:
        return self.statistics["nonzero_underflows%"]


class TensorSummary(_Model):
    """`exponents` counts the finite elements other than zero by floor(log2 |x|)."""

    tensor: str
    elements: int
    zeros: int
    statistics: dict[str, float]
    exponents: dict[int, int]
    span: Span
    # In the order of the recipes; None where one refuses these values.
    outcomes: list[Outcome | None]

    def severity(self, recipe: int = 0) -> float:
        """The percentages of error and of flushed elements under that recipe, added.

        Either can be large while the other is small. NaN, inf and a refusal are worst of all.
        """
        outcome = self.outcomes[recipe]
        if outcome is None or not math.isfinite(outcome.error + self.statistics["cur_amax"]):
            return math.inf
        return outcome.flushed + outcome.error


class LayerSummary(_Model):
    name: str
    tensors: list[TensorSummary]

    def worst(self, recipe: int = 0) -> TensorSummary:
        return max(self.tensors, key=lambda seen: seen.severity(recipe))


def worst_first(layers: Iterable[LayerSummary], recipe: int = 0) -> list[LayerSummary]:
    return sorted(layers, key=lambda layer: layer.worst(recipe).severity(recipe), reverse=True)


class Logged(_Model):
    """The latest value of each statistic that the policy logs for one tensor."""

    layer: str
    tensor: str
    step: int
    values: dict[str, float] = {}


class Inspection(_Model):
    """`layers` has the worst under the first recipe first.

    `losses` are of the first sequence, by how the model ran.
    """

    schema_version: int = Field(default=SCHEMA, alias="schema")
    model: Text
    facts: dict[str, Text]
    notes: list[Text]
    recipes: list[str]
    losses: dict[str, float]
    layers: list[LayerSummary]
    logged: list[Logged]
    live_check: Record | None = Field(default=None, exclude=True)
