"""What is known of one edit to a subject."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mutant:
    """`after` is the new text of the statement, and `line` its place in the subject's file.

    If the edit changes a variable as it is read, `variable` names it, and `made_at` is the line
    that made it; an argument has none. `build` gives a torch function, or a `.cu` file's text.
    """

    kind: str
    after: str
    line: int
    build: Callable[[], Any]
    variable: str = ""
    made_at: int | None = None
