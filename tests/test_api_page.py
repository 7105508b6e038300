"""docs/api.md is written from the code, and holds every name that the manual uses."""

import importlib
import re
import runpy
import tomllib

from pages import ROOT

WRITER = runpy.run_path(str(ROOT / "docs/write_api.py"))
PUBLIC = {
    f"{module}.{name}" for module in WRITER["MODULES"] for name, _ in WRITER["public_names"](module)
}
# What the manual's examples call each module, or an object of each class.
SPELLINGS = {
    "ref": "bitparity.reference",
    "device": "bitparity.device",
    "strategies": "bitparity.conformance.strategies",
    "policy": "bitparity.conformance.policy.Policy",
    "stats": "bitparity.reference.TensorStats",
}
# intervals.md shows this one, and says that it is internal.
INTERNAL = {"bitparity.reference.bounds", "bitparity.reference.bounds.activations.gelu"}


def test_the_page_is_current():
    written = "\n\n".join(WRITER["page"]()) + "\n"
    assert (ROOT / "docs/api.md").read_text() == written, "python docs/write_api.py > docs/api.md"


def test_no_other_package_exports_names():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    exporting = {name for name in packages if hasattr(importlib.import_module(name), "__all__")}
    assert exporting <= set(WRITER["MODULES"])


def test_it_holds_every_name_that_the_manual_uses():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.py")]
    text = "\n".join(page.read_text() for page in pages if page.name != "api.md")
    used = set(re.findall(r"\bbitparity\.(?:device|reference|reports)\.\w+", text))
    for module, names in re.findall(r"^from (bitparity\S*) import ([\w, ]+)", text, re.MULTILINE):
        used |= {f"{module}.{name.split()[0]}" for name in names.split(",")}
    for short, full in SPELLINGS.items():
        members = re.findall(rf"(?<![\w./]){short}\.(?!py\b|yaml\b)(\w+(?:\.\w+)*)", text)
        used |= {f"{full}.{member}" for member in members}
    assert {"bitparity.conformance.implements", "bitparity.reference.te.current_scale"} <= used
    assert used - PUBLIC - set(WRITER["MODULES"]) == INTERNAL
