"""The generated catalogue is current."""

import subprocess
import sys
from pathlib import Path

from bitparity.conformance.cli.describing import explanation, listing
from bitparity.reference.recipes.table import RECIPES

DOCS = Path(__file__).parents[2] / "docs"


def test_the_catalogue_is_current():
    # In a fresh process, since other tests register layouts and recipes of their own.
    generated = subprocess.check_output([sys.executable, DOCS / "write_catalogue.py"], text=True)
    fix = "run: python docs/write_catalogue.py > docs/catalogue.md"
    assert (DOCS / "catalogue.md").read_text() == generated, fix


def test_each_format_of_a_recipe_is_listed_and_explained():
    listed = {line.split()[0] for line in listing("formats").splitlines()}
    assert {name for r in RECIPES.values() for name in (r.element, r.scale_format)} <= listed
    assert all(f"{name}: " in explanation(name, ()) for name in listed)
