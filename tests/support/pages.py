"""Follows a page of the manual from top to bottom, as a reader would.

CONTRIBUTING.md says what each kind of block means.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass
class Block:
    line: int
    language: str
    file: str | None
    text: str
    fails: bool
    skipped: bool


def read_blocks(markdown, first_line=1):
    """The fenced blocks of a page, those inside `<!-- hidden` comments included."""
    comment = ""
    for token in MarkdownIt().parse(markdown):
        if token.type == "html_block" and token.content.startswith("<!-- hidden\n"):
            inside = token.content.removeprefix("<!-- hidden\n").rpartition("-->")[0]
            yield from read_blocks(inside, first_line + token.map[0] + 1)
        elif token.type == "fence":
            title = re.search(r'title="(.+?)"', token.info)
            yield Block(
                line=first_line + token.map[0],
                language=token.info.partition(" ")[0],
                file=title and title[1],
                text=token.content,
                fails=comment.startswith("<!-- fails -->"),
                skipped=bool(re.match(r"<!-- not run: [^-]", comment)),
            )
        comment = token.content if token.type == "html_block" else ""


def quotes(quoted, printed):
    """Whether `quoted` is in `printed`, whatever the white space. `...` stands for anything."""
    parts = [" ".join(part.split()) for part in quoted.split("...")]
    # A quoted 12 must not pass for a printed 312 or 125.
    pattern = r"(?<!\w)" + ".*?".join(map(re.escape, parts)) + r"(?!\w)"
    return any(parts) and re.search(pattern, " ".join(printed.split())) is not None


class Reader:
    """Has a folder, a Python module that grows by each block, and what was last printed."""

    def __init__(self, folder):
        self.folder = folder
        self.module = types.ModuleType("example")
        self.module.__file__ = str(folder / "example.py")
        self.source = ""
        self.printed = ""

    def follow(self, block):
        if block.file and block.language == "diff":
            self.edit(self.folder / block.file, block.text)
        elif block.file:
            (self.folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / block.file).write_text(block.text)
        elif block.language in ("python", "sh"):
            run = self.run_python if block.language == "python" else self.run_shell
            status, self.printed = run(block.text)
            assert status == int(block.fails), f"it ended with status {status}:\n{self.printed}"
        elif block.language == "text":
            assert quotes(block.text, self.printed), f"the real output is:\n{self.printed}"
        elif block.language or re.search(r"(?m)^(bitparity|pip|pytest|python) ", block.text):
            raise AssertionError("it needs a title, `sh` or `not run`")

    def edit(self, path, diff):
        lines = [line or " " for line in diff.splitlines()]
        old, new = ("".join(f"{s[1:]}\n" for s in lines if s[0] != other) for other in "+-")
        assert path.read_text().count(old) == 1, f"{path.name} must hold these lines once"
        path.write_text(path.read_text().replace(old, new))

    def run_python(self, text):
        # Failures quote their source lines, so the code must be in a file, and on the same lines.
        padded = "\n" * self.source.count("\n") + text
        self.source += text
        Path(self.module.__file__).write_text(self.source)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(compile(padded, self.module.__file__, "exec"), vars(self.module))
            except Exception:
                return 1, printed.getvalue() + traceback.format_exc()
        return 0, printed.getvalue()

    def run_shell(self, text):
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", text],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        return done.returncode, done.stdout


def follow(page, folder):
    """Runs the page's blocks in `folder`, and raises for the first that does not hold."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    reader = Reader(folder)
    environment = {
        "CHECKOUT": str(ROOT),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with (
        contextlib.chdir(folder),
        patch.dict(os.environ, environment),
        patch.object(sys, "path", [str(folder), *sys.path]),
    ):
        sys.modules["example"] = reader.module
        try:
            for block in read_blocks(page.read_text()):
                if not block.skipped:
                    reader.follow(block)
        except AssertionError as error:
            raise AssertionError(f"{page.name}:{block.line}: {error}") from None
        finally:
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]
