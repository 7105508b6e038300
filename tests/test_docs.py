import re
import runpy
from pathlib import Path

import pytest

from bitparity.conformance.engine.known import load_known_failures

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/check-your-kernel.md",
        "docs/reference.md",
        "docs/policies.md",
        "docs/gemms.md",
        "docs/fused.md",
        "docs/attention.md",
        "docs/caches.md",
        "docs/functions.md",
        "docs/moe.md",
        "docs/rules.md",
        "docs/diagnosis.md",
    ],
)
@pytest.mark.usefixtures("own_tables")
def test_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    monkeypatch.chdir(tmp_path)
    runpy.run_path("example.py", run_name="__main__")


def test_the_wrappers_that_cannot_run_here_make_valid_claims():
    code = blocks("docs/libraries.md", "python")
    names = {}
    exec("\n".join(code), names)
    assert sum(hasattr(value, "__bitparity_kernels__") for value in names.values()) == 3


def test_the_known_failures_example_loads(tmp_path):
    (tmp_path / "known.toml").write_text(blocks("docs/running.md", "toml")[0])
    assert [entry.pin for entry in load_known_failures(tmp_path / "known.toml")] == [
        ["lowest-scale-halves"]
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
