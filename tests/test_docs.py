"""The manual's examples run and print what it quotes, and its links and commands exist."""

import re
import subprocess
import sys

import pytest
import typer
from pages import ROOT, follow, read_blocks

from bitparity.conformance.cli.commands import app

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def pages_with_examples():
    for page in PAGES:
        if languages := {b.language for b in read_blocks(page.read_text()) if not b.skipped}:
            yield pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * ("sh" in languages))


@pytest.mark.parametrize("page", list(pages_with_examples()))
@pytest.mark.usefixtures("own_tables")
def test_the_examples_hold(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```python\n1 / 0\n```", "ZeroDivisionError"),
        ("```sh\nfalse\ntrue\n```", "status 1"),
        ("<!-- fails -->\n```sh\ntrue\n```", "status 0"),
        ("<!-- fails -->\n```sh\nexit 2\n```", "status 2"),
        ("```python\nprint(312)\n```\n```text\n12\n```", "real output"),
        ("```sh\necho a b\n```\n```text\nb ... a\n```", "real output"),
        ("```sh\necho a\n```\n```sh\necho b\n```\n```text\na\n```", "real output"),
        ("<!-- not run: -->\n```sh\nfalse\n```", "status 1"),
        ("<!-- hidden\n```sh\nfalse\n```\n-->", "page.md:2: "),
        ('```c title="a.c"\nx\n```\n```diff title="a.c"\n-y\n+z\n```', "these lines once"),
        ("```\nbitparity run\n```", "needs a title"),
    ],
)
def test_a_wrong_example_is_caught(markdown, complaint, tmp_path):
    (tmp_path / "page.md").write_text(markdown)
    with pytest.raises(AssertionError, match=complaint):
        follow(tmp_path / "page.md", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_and_their_options_exist(page):
    """This reaches the commands in running text, and those that need a GPU."""
    commands = typer.main.get_command(app).commands
    text = page.read_text()
    scripts = "".join(block.text for block in read_blocks(text) if block.language == "sh")
    used = re.findall(r"`bitparity ([a-z]+)([^`]*)`", text)
    used += re.findall(r"^bitparity (\w+)([^#&|\n]*)", scripts, re.MULTILINE)
    for name, arguments in used:
        options = {o for each in commands[name].params for o in each.opts + each.secondary_opts}
        assert set(re.findall(r" (--[\w-]+)", arguments)) <= {*options, "--help"}, name


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(([\w./-]+)\)", (ROOT / "README.md").read_text().split("## Doc")[1])
    assert {ROOT / name for name in ["README.md", *listed]} == set(PAGES)


@pytest.mark.slow
def test_the_site_has_no_broken_link_and_loads_nothing_from_other_hosts(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = list(tmp_path.rglob("*.html"))
    assert len(built) > len(PAGES)
    loaded = re.compile(r'<(?!a )\w+ [^>]*(?:src|href)="((?:https?:)?//[^"]*)')
    assert [address for page in built for address in loaded.findall(page.read_text())] == []
