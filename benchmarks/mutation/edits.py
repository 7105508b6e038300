"""Small mechanical changes to a source file, in an order that a seed decides."""

import hashlib
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

_PAIRS = [(" < ", " <= "), (" > ", " >= "), (" == ", " != "), (" + ", " - "), (" << ", " >> ")]
_PAIRS += [(" && ", " || "), (" and ", " or "), ("min(", "max("), ("minimum(", "maximum(")]
_SWAPS = dict(_PAIRS) | {right: left for left, right in _PAIRS}
_RULES: dict[str, Callable[[str], str]] = {
    # An operator or a whole name, for its opposite.
    "|".join(r"\b" * old[0].isalpha() + re.escape(old) for old in _SWAPS): _SWAPS.__getitem__,
    # An integer, off by one.
    r"(?<![\w.])-?(0x[0-9A-F]+|[1-9][0-9]*|0)(?=u?l*(?![\w.]))": lambda n: str(int(n, 0) + 1),
    # A term, factor or mask, dropped.
    r" [-+*&] [\w.]+(?![\w.(\[<:])": lambda term: "",
}
_PYTHON_PROSE = r'"""[\s\S]*?"""|"(\\.|[^"\\\n])*"|\'(\\.|[^\'\\\n])*\'|#.*'
_CUDA_PROSE = r"//.*|#.*|static_assert\([^;]*;|__launch_bounds__\([^)]*\)"


@dataclass(frozen=True)
class Edit:
    path: Path
    number: int
    before: str
    after: str

    def applied_to(self, text: str) -> str:
        lines = text.split("\n")
        lines[self.number - 1] = self.after
        return "\n".join(lines)


def edits_of(path: Path, seed: int) -> list[Edit]:
    """Ordered by a hash of each edit, so that work elsewhere in the file seldom moves the first."""

    def lot(edit: Edit) -> bytes:
        return hashlib.sha256(f"{seed} {path.name} {edit.before} {edit.after}".encode()).digest()

    return sorted(_every_edit(path), key=lot)


def _every_edit(path: Path) -> Iterator[Edit]:
    text, is_python = path.read_text(), path.suffix == ".py"
    prose = _PYTHON_PROSE if is_python else _CUDA_PROSE
    code = re.sub(prose, lambda found: re.sub(".", "@", found[0]), text).split("\n")
    lines = text.split("\n")
    is_conditional = not is_python and ("#if" in text or '#include "' in text)
    for number in _compiled_on_the_host(path) if is_conditional else range(1, len(lines) + 1):
        line = lines[number - 1]
        for pattern, change in _RULES.items():
            for found in re.finditer(pattern, code[number - 1]):
                changed = line[: found.start()] + change(found[0]) + line[found.end() :]
                yield Edit(path, number, line, changed)


def _compiled_on_the_host(path: Path) -> Iterator[int]:
    """The numbers of the lines that the preprocessor keeps."""
    kept = subprocess.check_output(["c++", "-E", "-w", "-x", "c++", path], text=True)
    file, number = "", 0
    for line in kept.split("\n"):
        if marker := re.match(r'# (\d+) "(.*)"', line):
            file, number = marker[2], int(marker[1])
            continue
        if file == str(path) and line.strip():
            yield number
        number += 1
