"""A run as the terminal shows it: the failures, what the verdict rests on, and what to do next."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from bitparity.reference.base.counting import counted
from bitparity.reports.model import coverage
from bitparity.reports.model.record import Record, Result, decided_share
from bitparity.reports.views import summary, text

_MOST_FAILURES, _MOST_WAYS, _MOST_KERNELS = 10, 6, 4
_MOST_REMARKS = {"xpass": 10, "unsupported": 3}


def summarize(results: Sequence[Result], folder: Path | None = None) -> str:
    """For results that belong to no run. `folder` is where their report lies."""
    closing = [*_basis(results, coverage.gaps(results)), summary.verdict_sentence(results)]
    return _paragraphs(*_failures(results, folder), closing)


def render_terminal(record: Record, folder: Path) -> str:
    """What a command prints after it has written `record` into `folder`."""
    return _paragraphs(*_failures(record.results, folder), *_closing(record, folder, "--"))


def render_for_pytest(record: Record, folder: Path | None) -> str:
    """The same without the failures, which pytest has printed already."""
    return _paragraphs(*_closing(record, folder, "--parity-"))


def _paragraphs(*paragraphs: Sequence[str]) -> str:
    return text.printable("\n\n".join("\n".join(lines) for lines in paragraphs))


def _failures(results: Sequence[Result], folder: Path | None) -> list[list[str]]:
    groups = summary.distinct_failures(results)
    shown = [[text.describe(g[0], folder), *summary.also_fails(g)] for g in groups[:_MOST_FAILURES]]
    if others := groups[_MOST_FAILURES:]:
        shown.append([f"... and {counted(len(others), 'more failure')}."])
    return shown


def _closing(record: Record, folder: Path | None, flag: str) -> tuple[list[str], list[str]]:
    """`flag` is how an option begins where the run was started."""
    environment = record.environment
    ran_on = ", ".join([environment.target, *environment.machine.values()])
    ran_on += environment.sanitizer and f", under --sanitize {environment.sanitizer}"
    basis = [
        f"Ran the {environment.profile} profile with seed {environment.seed} on {ran_on}.",
        *summary.warnings(record),
        *_basis(record.results, summary.untested(record)),
        *([f"Report: {folder / 'index.html'}"] if folder else []),
    ]
    verdict = summary.verdict_sentence(record.results, record.complete)
    return basis, [verdict, f"Next: {next_step(record, folder, flag)}"]


def _basis(results: Sequence[Result], untested: Sequence[str]) -> list[str]:
    lines = [*_remarks(results), *_sharpness(results)]
    if inapplicable := coverage.inapplicable(results):
        lines.append(f"Does not apply: {inapplicable}")
    if untested:
        lines += ["Not tested:", *(f"  {line}" for line in untested)]
    return lines


def _remarks(results: Sequence[Result]) -> list[str]:
    """What the reader should know of the checks that did not fail."""
    lines = []
    for status, most in _MOST_REMARKS.items():
        own = [result for result in results if result.status == status]
        lines += [f"{status.upper()} {text.title(r)}: {r.reason}" for r in own[:most]]
        lines += [f"... and {len(own) - most:,} more that are {status}."] if own[most:] else []
    passed = (result for result in results if result.status == "pass")
    ways = dict.fromkeys(
        f"{r.kernel_id}: {note}" for r in passed for note in r.notes if note.startswith(summary.WAY)
    )
    return [*lines, *ways] if len(ways) <= _MOST_WAYS else lines


def _sharpness(results: Sequence[Result]) -> list[str]:
    """How tightly each kernel was judged, or if there are many, the loosest."""
    kernels = summary.compared_by_kernel(results)
    whole = [summary.decided_sentence(results)] if kernels else []
    if len(kernels) < 2:
        return whole
    if len(kernels) <= _MOST_KERNELS:
        whole = []
    else:
        kernels = [own for own in kernels[: _MOST_KERNELS - 1] if decided_share(own) < 1]
    return [*(f"{own[0].kernel_id}: {summary.decided_sentence(own)}" for own in kernels), *whole]


def next_step(record: Record, folder: Path | None, flag: str = "--") -> str:
    """What most limits the verdict comes first."""
    results, shards = record.results, record.shards
    if groups := summary.distinct_failures(results):
        return _after_failure(groups[0][0], folder, can_select=record.scope is not None)
    if shards and not shards.unfinished:
        return "run the other shards, and merge them all with `bitparity report`."
    if not record.complete:
        return "run it again, to its end."
    if not record.passed:
        return "select a check that can run here, since nothing was compared."
    if any(result.status == "xpass" for result in results):
        return "remove the known failures that now pass."
    if record.scope and record.scope.deselected:
        others = counted(record.scope.deselected, "check")
        return f"run the other {others} too{', without -k' if record.scope.pattern else ''}."
    if targets := {result.target for result in results if coverage.needs_gpu(result)}:
        if "host" in targets:
            return "run this on a machine with a GPU."
        return 'if the kernel is for a GPU, check it on one: declare device="cuda".'
    if record.environment.profile == "quick":
        return f"before a release, try more and larger inputs with {flag}profile standard."
    return "keep this run's report, and compare later ones with it by `bitparity diff`."


def _after_failure(result: Result, folder: Path | None, can_select: bool) -> str:
    failure = result.failure
    if command := failure and text.replay_command(failure, folder):
        retry = f"try it with: {command}"
    else:
        retry = f"try it with: -k {shlex.quote(result.id)}" if can_select else "try again."
    if failure is None:
        return f"see the {result.status} of {result.kernel} above, then {retry}"
    if failure.cause and failure.cause.declare:
        declaration = text.options_text(failure.cause.declare)
        return f"fix {result.kernel}, or declare {declaration} if you meant it. Then {retry}"
    return f"fix {result.kernel}, then {retry}"
