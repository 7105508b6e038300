"""One result as plain text, and the sentences that the other views reuse."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from bitparity.reports.model.record import Cause, Failure, InputSummary, Line, OutputCount, Result

# Control characters but tab and newline, surrogates, direction overrides, and XML's non-characters.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_PLURAL_OUTPUTS = ("codes", "scales", "values", "weights", "refusals")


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


def share_text(share: float) -> str:
    """Only the whole reads as 100%."""
    return "100%" if share == 1 else f"{min(share, 0.99999):.3%}"


def elements_of(output: str) -> str:
    """What to call an output's elements: "codes", or "elements of amax"."""
    if output in _PLURAL_OUTPUTS:
        return output
    return f"elements of the {output}" if " of " in output else f"elements of {output}"


def _count_clause(output: OutputCount) -> str:
    if output.elements == 1:
        return f"the one element of {output.name} {'differs' if output.mismatches else 'matches'}"
    whole = f"{output.elements:,} {elements_of(output.name)}"
    if not output.mismatches:
        return f"all {whole} match"
    return f"{output.mismatches:,} of {whole} {'differs' if output.mismatches == 1 else 'differ'}"


def counts_sentence(result: Result, always_share: bool = False) -> str:
    wrong_first = sorted(result.outputs, key=lambda output: not output.mismatches)
    parts = [_count_clause(output) for output in wrong_first if output.elements]
    if not parts:
        return ""
    sentence = f"{'; '.join(parts)}."
    if always_share or result.decided_share < 1:
        sentence += f" {share_text(result.decided_share)} have exactly one allowed code."
    return sentence[0].upper() + sentence[1:]


def largest_sentence(largest: dict[str, int]) -> str:
    sizes = ", ".join(f"{name} {size:,}" for name, size in largest.items())
    return sizes and f"Largest sizes tried: {sizes}."


def cause_sentences(cause: Cause, result: Result) -> list[str]:
    opening = {"convention": "Another convention", "fault": "Likely cause", "unexplained": "Cause"}
    sentence = f"{opening[cause.kind]}: {cause.text}."
    if cause.explained:
        how_many = "all" if cause.explained == cause.examined else f"{cause.explained:,} of the"
        which = (
            f"{how_many} {cause.examined:,} mismatches" if cause.examined > 1 else "the mismatch"
        )
        sampled = " examined" if cause.examined < result.mismatches else ""
        sentence += f" That explains {which}{sampled}."
    sentences = [sentence, *cause.details]
    if cause.alternatives:
        sentences.append(f"These inputs cannot tell it from: {'; '.join(cause.alternatives)}.")
    if cause.declare:
        still = cause.remaining and f" This check then still has {cause.remaining}."
        sentences.append(f"If this is intended, declare {options_text(cause.declare)}.{still}")
    return sentences


def input_sentence(summary: InputSummary) -> str:
    if not summary.shape:
        return f"{summary.name} = {summary.shown[0].value if summary.shown else 0}"
    start = f"{summary.name}: {summary.dtype} {summary.shape}"
    if summary.packed_from:
        start += f", packed from {summary.packed_from}"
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


def place_text(result: Result) -> str:
    return f"{result.target} ({result.worker})" if result.worker else result.target


def about(result: Result, with_worker: bool = False) -> str:
    """Where the kernel ran, and what it declares."""
    declared = result.declarations and f" It declares {options_text(result.declarations)}."
    return f"Ran on {place_text(result) if with_worker else result.target}.{declared or ''}"


def brief(result: Result) -> str:
    """All there is to say about a pass or a skip."""
    worker = result.worker and f"Worker: {result.worker}."
    left_out = (f"Not tested: {each}." for each in result.left_out)
    parts = [counts_sentence(result, always_share=True), result.reason, *result.notes]
    parts += [largest_sentence(result.largest), *left_out, worker]
    return " ".join(filter(None, parts))


def why_sentence(result: Result) -> str:
    """What went wrong, in one line."""
    cause = result.failure and result.failure.cause
    if cause and cause.kind != "unexplained":
        return f"{cause.text[:1].upper()}{cause.text[1:]}."
    if cause or not result.reason:
        return f"Unexplained. {counts_sentence(result)}"
    return shortened(result.reason.strip().partition("\n")[0], 240)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def first_few(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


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
        parts.append(f"Ran on: {place_text(result)}")
    if result.failed:
        parts.append(f"Pin: {result.pin}")
    return printable("\n".join(parts))
