"""Results as plain text, and the sentences that the other views reuse."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from bitparity.reports.record import (
    Cause,
    Failure,
    InputSummary,
    Line,
    Result,
    conforms,
    count_statuses,
)

# Control characters but tab and newline, surrogates, direction overrides, and XML's non-characters.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """`text` with anything that a terminal or a parser would act on spelt out as an escape."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def options_text(options: dict[str, object]) -> str:
    def spelt(value: object) -> str:
        return json.dumps(value) if isinstance(value, str) else repr(value)

    return ", ".join(f"{name}={spelt(value)}" for name, value in options.items())


def title(result: Result) -> str:
    subject = ", ".join(filter(None, [result.contract, options_text(result.options)]))
    return f"{result.kernel} [{subject}] {result.check}"


def counts_sentence(result: Result) -> str:
    parts = [
        f"{output.mismatches:,} of {output.elements:,} {output.name} differ"
        if output.mismatches
        else f"all {output.elements:,} {output.name} match"
        for output in sorted(result.outputs, key=lambda output: not output.mismatches)
        if output.elements
    ]
    if not parts:
        return ""
    sentence = f"{'; '.join(parts)}."
    if result.decided_share < 1:
        share = min(result.decided_share, 0.99999)
        sentence += f" {share:.3%} have exactly one allowed code."
    return sentence[0].upper() + sentence[1:]


def cause_sentences(cause: Cause, result: Result) -> list[str]:
    opening = {"convention": "Another convention", "fault": "Likely cause", "unexplained": "Cause"}
    sentence = f"{opening[cause.kind]}: {cause.text}."
    if cause.explained:
        how_many = "all" if cause.explained == cause.examined else f"{cause.explained:,} of the"
        sampled = " examined" if cause.examined < result.mismatches else ""
        sentence += f" That explains {how_many} {cause.examined:,} mismatches{sampled}."
    sentences = [sentence]
    if cause.alternatives:
        sentences.append(f"These inputs cannot tell it from: {'; '.join(cause.alternatives)}.")
    if cause.declare:
        sentences.append(f"If this is intended, declare {options_text(cause.declare)}.")
    return sentences


def input_sentence(summary: InputSummary) -> str:
    if not summary.shape:
        return f"{summary.name} = {summary.shown[0].value if summary.shown else 0}"
    start = f"{summary.name}: {summary.dtype} {summary.shape}"
    listed = ", ".join(f"{line.label} = {line.value}" for line in summary.shown)
    if summary.nonzero > len(summary.shown):
        return f"{start}, {summary.nonzero:,} non-zero: {listed}, ..."
    return f"{start}, zero except {listed}" if listed else f"{start}, all zero"


def input_heading(failure: Failure) -> str:
    return "Smallest failing input" if failure.shrunk else "Input"


def replay_command(failure: Failure, folder: Path | None = None) -> str | None:
    if failure.saved_as is None:
        return None
    return f"bitparity replay {shlex.quote(str((folder or Path()) / failure.saved_as))}"


def _aligned(lines: Sequence[Line]) -> list[str]:
    rows = [
        (
            line.label,
            line.value,
            f"{line.format} {line.code}".strip(),
            line.bits and f"({line.bits})",
        )
        for line in lines
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    texts = []
    for row, line in zip(rows, lines, strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        texts.append("  ".join(["", *cells[: 4 if line.code else 2], line.note]).rstrip())
    return texts


def describe(result: Result, folder: Path | None = None) -> str:
    """Everything about one result. `folder` is where the run's report lies."""
    status = "FAILED" if result.status == "fail" else result.status.upper()
    parts = [f"{status} {title(result)}", counts_sentence(result), result.reason, *result.notes]
    parts = [part for part in parts if part]
    if failure := result.failure:
        parts += ["", f"{input_heading(failure)} (from {failure.case}):"]
        parts += [f"  {input_sentence(summary)}" for summary in failure.inputs]
        if failure.output:
            parts += [f"At {failure.output}{failure.index or ''}:", *_aligned(failure.lines)]
        if failure.cause:
            parts += ["", *cause_sentences(failure.cause, result)]
        parts.append("")
        if command := replay_command(failure, folder):
            parts.append(f"Replay: {command}")
        parts.append(f"Ran on: {result.target}")
    if result.failed:
        parts.append(f"Pin: {result.pin}")
    return printable("\n".join(parts))


def verdict_sentence(results: Sequence[Result], complete: bool = True) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in count_statuses(results).items())
    elements = sum(result.elements for result in results)
    if any(result.failed for result in results):
        verdict = "Does not conform" if complete else "Does not conform, and incomplete"
    elif not complete:
        verdict = "Incomplete"
    else:
        verdict = "Conforms" if conforms(results) else "Nothing was compared"
    return f"{verdict}: {counts or 'no results'}; {elements:,} elements compared."


def distinct_failures(results: Sequence[Result]) -> list[list[Result]]:
    """Failed results, grouped where one kernel fails several checks for one reason."""
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        if result.failed:
            cause = result.failure and result.failure.cause
            why = cause.id if cause else result.reason
            groups.setdefault((result.id.rpartition(":")[0], result.status, why), []).append(result)
    return list(groups.values())


def untested(results: Sequence[Result]) -> list[str]:
    """One line for each reason that a check was skipped."""
    reasons: dict[tuple[str, str], int] = {}
    for result in results:
        if result.status == "skip":
            key = result.check, result.reason
            reasons[key] = reasons.get(key, 0) + 1
    return [f"{check} ({count}): {reason}" for (check, reason), count in reasons.items()]


def summarize(
    results: Sequence[Result], folder: Path | None = None, complete: bool = True, most: int = 10
) -> str:
    """The failures, at most `most` of them in full, then what was not tested, then the verdict."""
    groups = distinct_failures(results)
    parts = []
    for first, *others in groups[:most]:
        also = f"\nAlso fails: {', '.join(other.check for other in others)}" if others else ""
        parts.append(describe(first, folder) + also)
    if len(groups) > most:
        parts.append(f"... and {len(groups) - most} more failures.")
    remarks = [
        f"{result.status.upper()} {title(result)}: {result.reason}"
        for result in results
        if result.status in ("xpass", "unsupported")
    ]
    if len(remarks) > most:
        remarks[most:] = [f"... and {len(remarks) - most} more."]
    remarks += [f"Not tested: {line}" for line in untested(results)]
    parts.append("\n".join([*remarks, verdict_sentence(results, complete)]))
    return printable("\n\n".join(parts))
