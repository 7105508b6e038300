"""Whether the cause of a mutant's first failing check points at the edited step.

The edited step is the edited line. Where the edit changes a variable as it is read, it is also the
line that made that variable. A cause points at it if

- it cites that line of the function, or quotes the line of the contract that does the same step;
- it says that an argument is misread, and the step reads that argument; or
- it cites no line, and its id is one of those that `steps.py` lists for the step.

Any other mechanism is at another step. A pattern names no mechanism, so it only describes, unless
it says what became of the very output that the step makes.
"""

import inspect
import linecache
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.run import run_check
from bitparity.reports.model.record import Cause, Result
from mutation.mutant import Mutant
from mutation.steps import MISREADINGS, PATTERNS, RELATIONS, SORTING_PATTERNS, STEPS, Step
from mutation.subjects.table import Subject


def first_failure(kernel: Kernel) -> Result | None:
    results = (run_check(kernel, name, Settings()).result for name in checks_for(kernel.contract))
    return next((result for result in results if result.failed), None)


def score(result: Result | None, subject: Subject, mutant: Mutant) -> str:
    if result is None:
        return "missed"
    cause = result.failure and result.failure.cause
    if cause and any("error of bitparity's" in each for each in cause.details):
        return "bitparity failed"
    if not cause or cause.kind == "unexplained":
        return "unexplained"
    return Target(subject, mutant).score(cause)


class Target:
    """The edited step."""

    def __init__(self, subject: Subject, mutant: Mutant) -> None:
        kernel = subject.kernel
        file = str(kernel) if isinstance(kernel, Path) else inspect.getfile(kernel)
        self.lines = {mutant.line, mutant.made_at or mutant.line}
        self.patterns = SORTING_PATTERNS if subject.contract == "moe/align" else PATTERNS
        self.steps: list[Step] = []
        words: set[str] = set()
        for line in self.lines:
            code, *comment = re.split("  # |  // ", linecache.getline(file, line).rstrip())
            # A line without a comment only widens or reshapes an argument.
            self.steps += [STEPS[name] for name in (comment or ["load"])[0].split(", ")]
            words.update(re.findall(r"\w+", code))
        is_argument = mutant.variable and not mutant.made_at
        self.arguments = {mutant.variable} if is_argument else words & _parameters(kernel)

    def score(self, cause: Cause) -> str:
        # What follows "=" or ":" is a value or a formula, and not the step.
        ids = [re.sub("=.*|(?<=:).*", "", part) for part in re.split(r"\+(?=[a-zA-Z])", cause.id)]
        mechanisms = [each for each in ids if not re.fullmatch(self.patterns, each)]
        cited = self._is_cited_in(cause.text)
        if (
            cited
            or (cited is None and any(map(self._is_named_by, ids)))
            or any(map(self._misread, ids))
        ):
            return "at the step"
        if not mechanisms:
            # A place or a kind of value may come with what the output is there.
            is_relation = any(each in RELATIONS for each in ids)
            told = cause.text if is_relation else cause.text.partition("; there ")[2]
            return "at the step" if self._is_output_of(told) else "described"
        is_rival = any(map(self._is_rival, cause.alternatives))
        return "among its rivals" if is_rival else "elsewhere"

    def _is_cited_in(self, text: str) -> bool | None:
        """None if the text cites no line."""
        if lines := re.findall(r"\.py:(\d+)", text):
            return not self.lines.isdisjoint(map(int, lines))
        if made := re.findall(r"`(\w+)(?:, \w+)* = ", text):
            return any(name in step.variables.split() for name in made for step in self.steps)
        return None

    def _is_rival(self, text: str) -> bool:
        """A rival has no id."""
        misread = re.match(r"it reads (\w+) at", text)
        return bool(self._is_cited_in(text) or (misread and misread[1] in self.arguments))

    def _is_named_by(self, id: str) -> bool:
        return any(step.causes and re.search(step.causes, id) for step in self.steps)

    def _misread(self, id: str) -> bool:
        found = re.match(rf"(\w+?)(:|-({MISREADINGS}))", id)
        return bool(found and found[1] in self.arguments)

    def _is_output_of(self, text: str) -> bool:
        outputs = re.findall(r"(\w+) (?:is|are|repeat) ", text)
        return any(name in step.outputs.split() for name in outputs for step in self.steps)


def _parameters(kernel: Callable[..., Any] | Path) -> set[str]:
    if isinstance(kernel, Path):
        return set(re.findall(r"const \w+\* (\w+)", kernel.read_text()))
    return set(inspect.signature(kernel).parameters)
