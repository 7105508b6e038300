"""The statistics that a policy can name."""

import re
from dataclasses import dataclass

from bitparity.conformance.policy.document import Node, advice, quoted, spelt
from bitparity.conformance.policy.quantizing import TE_RECIPES
from bitparity.reference.recipes.statistics import LOSS_STATISTICS, VALUE_STATISTICS, Moments
from bitparity.reference.recipes.table import RECIPES

SCALE_STATISTICS = {"scale_inv_min": "min", "scale_inv_max": "max"}
_BLOCKWISE = "max_blockwise_dynamic_range"
_OF_LOSSES = [*LOSS_STATISTICS, *SCALE_STATISTICS]
_LOSS_NAME = re.compile(rf"(?:(.+?)_)??({'|'.join(_OF_LOSSES)})(_columnwise)?")


@dataclass(frozen=True)
class Statistic:
    """It is logged as `name`, and is the `reading` of some moments.

    Those are of the tensor, of its losses under `recipe`, or of the ranges of its `blocks`.
    """

    name: str
    reading: str
    recipe: str | None = None
    columnwise: bool = False
    blocks: tuple[tuple[int, int], ...] = ()

    def value(self, moments: Moments) -> float:
        if self.reading in LOSS_STATISTICS:
            return moments.of_losses()[self.reading]
        return moments.of_values()[SCALE_STATISTICS.get(self.reading, self.reading)]


def value_statistic(entry: Node, tensor_name: str) -> Statistic:
    if isinstance(entry.value, str) and spelt(entry.value, _OF_LOSSES):
        raise entry.error(f"{entry.value} belongs to LogFp8TensorStats; move it there.")
    options: dict[str, Node] = {}
    if isinstance(entry.value, dict):
        if given := entry.mapping([_BLOCKWISE]):
            options = given[_BLOCKWISE].mapping(("block_size", "dims"))
    elif (name := entry.choice([*VALUE_STATISTICS, _BLOCKWISE])) != _BLOCKWISE:
        return Statistic(name, name)
    size = options["block_size"].whole(1) if "block_size" in options else 32
    dims = options["dims"].choice(("1", "2")) if "dims" in options else "1"
    both_ways = tensor_name in ("activation", "weight")
    blocks = ((size, size),) if dims == "2" else ((1, size), (size, 1))[: 1 + both_ways]
    name = f"{_BLOCKWISE}_block_size_{size}_dims_{dims}{'_max_over_orientations' * both_ways}"
    return Statistic(name, "max", blocks=blocks)


def loss_statistic(entry: Node) -> Statistic:
    """`[RECIPE_]STATISTIC[_columnwise]`."""
    text = entry.text().strip().lower()
    if text in VALUE_STATISTICS:
        raise entry.error(f"{text} belongs to LogTensorStats; move it there.")
    found = _LOSS_NAME.fullmatch(text)
    if found is None:
        raise entry.error(f"stats cannot be {quoted(text)}. {advice(text, _OF_LOSSES)}")
    recipes = [*TE_RECIPES, *RECIPES]
    if found[1] and not spelt(found[1], recipes):
        raise entry.error(f"{quoted(found[1])} is no recipe. {advice(found[1], recipes)}")
    return Statistic(text, found[2], found[1] and spelt(found[1], recipes), bool(found[3]))
