"""The options of the cache contracts."""

from collections.abc import Collection
from typing import Annotated, Any

from bitparity.conformance.core.options import DTypeName, Options, choice, read_by
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.caches.schemes import (
    CACHE_FORMATS,
    DIVISIONS,
    PAIRINGS,
    SCALES,
    Scheme,
    cache_recipe,
    cache_scheme,
)
from bitparity.reference.caches.table import CACHE_LAYOUTS
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, get_format

ANY = "any"
PADDING_SLOTS = {
    "negative": "A token whose slot is negative is padding.",
    "minus_one": "A token whose slot is -1 is padding, and no other slot is negative.",
    "slot_0": "A token whose slot is 0 is padding, and that slot may hold anything.",
    "none": "No token is padding.",
}
ROPE_ROUNDINGS = {
    "none": "the turned keys stay in float32",
    "result": "the turned keys are rounded to the input's dtype",
    "products": "RoPE's products and sums are each rounded to the input's dtype",
}
_CAST_FIELDS = ("rounding", "overflow", "nan_becomes", "negative_zero")
_SCALE_FIELDS = ("scale_rule", "amax_min", "scale_min", "nonfinite")
RECIPE_FIELDS = (*_CAST_FIELDS, *_SCALE_FIELDS)


def _rotary_dim(name: str, value: object) -> int | None:
    number = None if value is None else whole_number(name, value, 2)
    if number and number % 2:
        raise InputError(f"{name} is {number}; give an even number.")
    return number


def _plain(name: str, value: Any) -> Any:
    """The recipe checks it."""
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{name} is {value!r}; give text or a number.")
    return value


def _or_none(known: Collection[str]) -> Any:
    return read_by(lambda name, value: value if value is None else one_of(name, value, known))


_Format = read_by(lambda name, value: one_of(name, get_format(value).name, CACHE_FORMATS))
# None leaves it as the recipe has it.
_RecipeField = Annotated[Any, read_by(_plain)]


class CacheOptions(Options):
    layout: Annotated[str, choice(CACHE_LAYOUTS)] = "nhd"
    format: Annotated[str, _Format] = "e4m3fn"
    scales: Annotated[str, choice(SCALES)] = "tensor"
    recipe: Annotated[str | None, read_by(lambda _, name: name and cache_recipe(name).name)] = None
    padding_slots: Annotated[str, choice(PADDING_SLOTS)] = "negative"

    division: Annotated[str, choice((ANY, *DIVISIONS))] = ANY
    rounding: Annotated[str | None, _or_none(DETERMINISTIC_ROUNDINGS)] = None
    overflow: _RecipeField = None
    nan_becomes: _RecipeField = None
    negative_zero: _RecipeField = None
    scale_rule: _RecipeField = None
    amax_min: _RecipeField = None
    scale_min: _RecipeField = None
    nonfinite: _RecipeField = None

    rope: Annotated[str | None, _or_none(PAIRINGS)] = None
    # None turns the whole head.
    rotary_dim: Annotated[int | None, read_by(_rotary_dim)] = None
    table_dtype: Annotated[str, choice(("float32", "input"))] = "float32"
    rope_rounding: Annotated[str, choice((ANY, *ROPE_ROUNDINGS))] = ANY

    out_dtype: DTypeName = "bfloat16"

    def inapplicable(self) -> Collection[str]:
        is_settled = self.recipe or CACHE_LAYOUTS[self.layout].fixes_formats
        names = ["format", "scales"] if is_settled else []
        if is_settled or self.scales == "token":
            names.append("division")
        else:
            names += _SCALE_FIELDS
        if not is_settled and get_format(self.format).bits > 8:
            names += ["scales", "division", *RECIPE_FIELDS]
        if self.subject == "read":
            names += ["division", "rope", *RECIPE_FIELDS]
        if self.subject == "read" or not self.rope:
            names += ["rotary_dim", "table_dtype", "rope_rounding"]
        return [*names, *(["out_dtype"] if self.subject == "write" else [])]

    def scheme_keywords(self) -> dict[str, Any]:
        """For `cache_scheme`, and so for the in-tree launchers."""
        names = ("layout", "format", "scales", "recipe", "division", *RECIPE_FIELDS)
        return {name: value for name, value in self.changed().items() if name in names}

    def scheme(self) -> Scheme:
        return cache_scheme(**self.scheme_keywords())
