"""Recipes by name."""

from dataclasses import replace
from typing import Any

from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries import (
    bitsandbytes,
    compressed_tensors,
    deepgemm,
    families,
    flashinfer,
    gguf,
    modelopt,
    ocp_mx,
    sglang,
    tensorrt_llm,
    torchao,
    transformer_engine,
    triton,
    vllm,
    weight_grids,
)
from bitparity.reference.recipes.record import Recipe

PUBLIC_FIELDS = (
    "rounding",
    "overflow",
    "axis",
    "block",
    "ragged",
    "scale_rule",
    "amax_min",
    "amax_max",
    "scale_min",
    "nonfinite",
    "nan_becomes",
    "negative_zero",
)

# In a family, which copies no library, the kernel chooses these unless they are given.
OPEN_FIELDS = ("scale_rule", "amax_min", "scale_min", "nonfinite", "nan_becomes")

_TABLES = (
    families,
    ocp_mx,
    torchao,
    transformer_engine,
    tensorrt_llm,
    modelopt,
    vllm,
    sglang,
    flashinfer,
    deepgemm,
    triton,
    compressed_tensors,
    gguf,
    weight_grids,
    bitsandbytes,
)
RECIPES: dict[str, Recipe] = {entry.name: entry for table in _TABLES for entry in table.ENTRIES}


def recipe(name: str | Recipe, **changes: Any) -> Recipe:
    """Look up a recipe by its name. `changes` give a variant with other values in those fields."""
    base = name if isinstance(name, Recipe) else RECIPES[one_of("recipe", name, RECIPES)]
    for field in changes:
        one_of("recipe field", field, PUBLIC_FIELDS)
    if isinstance(changes.get("block"), list):
        changes["block"] = tuple(changes["block"])
    if base.ways and (fixed := changes.keys() & OPEN_FIELDS):
        changes["ways"] = replace(base.ways, fixed=base.ways.fixed | fixed)
    if all(getattr(base, field) == value for field, value in changes.items()):
        return base
    return replace(base, **changes, evidence=Evidence.DECLARED)


def register_recipe(entry: Recipe) -> Recipe:
    """Register a recipe under its name, which also creates its contracts."""
    if RECIPES.setdefault(entry.name, entry) != entry:
        raise InputError(f"another recipe is already named {entry.name!r}; choose a new name.")
    return entry
