"""docs/recipes.md names everything that a recipe can hold."""

import re
from dataclasses import fields
from pathlib import Path

from bitparity.reference.caches.schemes import CACHE_RECIPES
from bitparity.reference.recipes import formulas
from bitparity.reference.recipes import record as recipe_record
from bitparity.reference.recipes.table import RECIPES

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def test_it_names_every_field_function_and_case():
    names = {
        *(field.name for field in fields(recipe_record.Recipe)),
        *formulas.FUNCTIONS,
        *formulas.CONSTANTS,
        *recipe_record.BLOCK_STATISTICS,
        *recipe_record.INPUT_CONSTANTS,
        *recipe_record.NONFINITE_RULES,
        *recipe_record.OPEN_CASES,
    }
    assert names - set(re.findall(r"`(\w+)", PAGE)) == {"name"}


def test_every_recipe_that_the_table_of_kernels_names_exists():
    page = (Path(__file__).parents[2] / "docs" / "libraries.md").read_text()
    named = set(re.findall(r"`((?:fp8|int8)_\w+\.[\w.@]+)`", page))
    assert named
    assert named <= {*RECIPES, *CACHE_RECIPES}
