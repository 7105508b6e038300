"""A recipe's named steps, and how `explain` shows them."""

import ast
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from bitparity import reference as ref
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.recipes.table import RECIPES

OPERATIONS = (ast.BinOp, ast.Call, ast.IfExp)
PLAIN = ref.Recipe(name="plain", element="e4m3fn", scale_format="fp32", block=4, scale_rule="amax")


def compound_parts(formula):
    """Those of two operations or more."""
    for part in ast.walk(ast.parse(formula)):
        operations = [node for node in ast.walk(part) if isinstance(node, OPERATIONS)]
        if operations[1:] and part is operations[0]:
            yield ast.unparse(part)


@pytest.mark.parametrize("name", RECIPES)
def test_explain_repeats_no_formula(name):
    options = {"nan_becomes": "zero"}
    if RECIPES[name].tensor_scale and not RECIPES[name].static:
        options["tensor_scale"] = "computed"
    parts = Counter()
    for line in dict(get_contract(f"quantize/{name}", options).explain())["Arithmetic"]:
        with suppress(SyntaxError):
            parts.update(compound_parts(line.partition(" = ")[2].partition(", at least")[0]))
    assert [part for part, count in parts.items() if count > 1] == []


def test_explain_defines_each_step_before_its_use():
    lines = dict(get_contract("quantize/fp8_1x128.te").explain())["Arithmetic"]
    assert [line.split()[0] for line in lines[:4]] == [
        "amax",
        "quotient",
        "multiplier",
        "raw_scale",
    ]


def test_steps_are_written_out_in_their_own_parentheses():
    recipe = replace(PLAIN, steps={"a": "amax + 1", "b": "a * 2"}, scale_rule="1 / b", factor="b")
    assert (recipe.scale_rule, recipe.factor) == ("1 / ((amax + 1) * 2)", "(amax + 1) * 2")


@pytest.mark.parametrize("rule", ["1 / multiplier", RECIPES["fp8_1x128.te"].scale_rule])
def test_either_spelling_of_the_default_rule_is_no_change(rule):
    contract = get_contract("quantize/fp8_1x128.te", {"scale_rule": rule})
    assert (contract.id, contract.recipe) == ("quantize/fp8_1x128.te", RECIPES["fp8_1x128.te"])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"a": "b", "b": "amax"}, "no earlier step"),
        ({"a": "a + 1"}, "no earlier step"),
        ({"a": 3}, "formula as text"),
        ({"a": "amx / 2"}, "Did you mean 'amax'"),
    ],
)
def test_bad_steps(steps, message):
    with pytest.raises(ref.InputError, match=message):
        replace(PLAIN, steps=steps, scale_rule="a")
