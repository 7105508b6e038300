"""What changed between two records: verdicts, causes, bits, and what each check covered."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bitparity.reference.base.counting import counted
from bitparity.reports.model.record import Record, Result
from bitparity.reports.views import markdown, summary, text

NEWLY_FAILS, UNTESTED = "Newly fails", "No longer tested"
_ANOTHER_CAUSE, _NOW_KNOWN, _FIXED = "Fails for another cause", "Now a known failure", "Fixed"
_BITS, _STILL_FAILS, _ADDED = "Other bits, still accepted", "Still fails", "Newly tested"
_KINDS = (NEWLY_FAILS, UNTESTED, _ANOTHER_CAUSE, _NOW_KNOWN, _FIXED, _BITS, _STILL_FAILS, _ADDED)

_MOST_IN_MARKDOWN = 20
# The declarations that narrow each check.
_NARROWING = {
    "shapes": ("multiple_of", "max_shape", "shapes"),
    "sizes": ("multiple_of", "max_shape"),
    "strides": ("contiguous", "alignment"),
    "repeat": ("deterministic", "batch_invariant"),
}
_SHAPES_SHOWN = 3
# Open elements can come and go with the kernel's own scales, but far fewer than this share.
_LOOSER = 0.01


@dataclass(frozen=True)
class Change:
    kind: str
    id: str
    detail: str = ""


@dataclass(frozen=True)
class Diff:
    """`context` says how the runs themselves differ. `regressions` are the kinds that count."""

    changes: list[Change]
    context: list[str]
    regressions: tuple[str, ...]

    @property
    def regressed(self) -> bool:
        return any(change.kind in self.regressions for change in self.changes)

    def by_kind(self) -> dict[str, list[str]]:
        lines: dict[str, list[str]] = {kind: [] for kind in _KINDS}
        for change in self.changes:
            lines[change.kind].append("  ".join(filter(None, [change.id, change.detail])))
        return {kind: listed for kind, listed in lines.items() if listed}

    def verdict(self) -> str:
        counts = ", ".join(f"{kind.lower()} {len(n):,}" for kind, n in self.by_kind().items())
        opening = "Regressed" if self.regressed else "No regression"
        return f"{opening}: {counts or 'no result changed'}."

    def __str__(self) -> str:
        parts = ["\n".join(self.context)]
        for kind, lines in self.by_kind().items():
            # What is merely new can run to thousands, and asks nothing of the reader.
            shown = [*lines[:10], "..."] if kind == _ADDED and lines[10:] else lines
            parts.append("\n  ".join([f"{kind} ({len(lines):,}):", *shown]))
        return text.printable("\n\n".join(filter(None, [*parts, self.verdict()])))

    def markdown(self) -> str:
        parts = [
            markdown.heading(not self.regressed, " diff"),
            f"**{self.verdict()}**",
            markdown.bullets(self.context),
        ]
        for kind, lines in self.by_kind().items():
            parts += [f"### {kind}", markdown.bullets(lines, _MOST_IN_MARKDOWN)]
        return "\n\n".join(filter(None, parts))


def diff_records(old: Record, new: Record, allow_untested: bool = False) -> Diff:
    """Compare two records, as `bitparity diff` does. Print the result, or read its `regressed`.

    A new failure is a regression, and so is lost coverage unless `allow_untested`.
    """
    before, after = ({result.id: result for result in record.results} for record in (old, new))
    changes = [
        Change(kind, id, detail)
        for id in before | after
        for kind, detail in _changes(before.get(id), after.get(id))
    ]
    regressions = (NEWLY_FAILS,) if allow_untested else (NEWLY_FAILS, UNTESTED)
    return Diff(changes, _context(old, new, before, after), regressions)


def _changes(old: Result | None, new: Result | None) -> Iterator[tuple[str, str]]:
    if new is None or new.status == "skip":
        if old and _is_tested(old):
            yield UNTESTED, f"skip: {new.reason}" if new else "it is not in the new record"
    elif new.failed:
        why = f"{new.status}: {text.why_sentence(new)}"
        if not (old and old.failed):
            yield NEWLY_FAILS, why if old else f"{why} The old record lacks this check."
        else:
            yield _STILL_FAILS if _cause(old) == _cause(new) else _ANOTHER_CAUSE, why
    elif new.status == "xfail":
        if old is None or old.status != "xfail":
            yield _NOW_KNOWN, text.shortened(new.reason.partition("\n")[0], 240)
        elif lost := _lost_coverage(old, new):
            yield UNTESTED, "; ".join(lost)
    elif old is None or not _is_tested(old):
        if _is_tested(new):
            yield _ADDED, ""
    elif new.status == "unsupported" and (old.status != "unsupported" or not _is_tested(new)):
        yield UNTESTED, text.why_sentence(new)
    else:
        yield from _changes_in_what_passes(old, new)


def _changes_in_what_passes(old: Result, new: Result) -> Iterator[tuple[str, str]]:
    if lost := _lost_coverage(old, new):
        yield UNTESTED, "; ".join(lost)
    elif old.failed or old.status == "xfail":
        yield _FIXED, f"was: {text.why_sentence(old)}"
    elif old.status == "unsupported" != new.status:
        yield _ADDED, "it no longer refuses any input"
    elif (before := summary.ways_of(old)) and (after := summary.ways_of(new)) and before != after:
        yield _BITS, f"{after} Before: {before}"
    elif outputs := changed_outputs(old, new):
        unsteady = new.declarations.get("deterministic") is False
        yield _BITS, ", ".join(outputs) + ("; it declares deterministic=False" if unsteady else "")


def _is_tested(result: Result) -> bool:
    return result.status != "skip" and (result.status != "unsupported" or result.elements > 0)


def _cause(result: Result) -> tuple[str, str | None]:
    cause = result.failure and result.failure.cause
    return result.status, cause.id if cause else result.pin


def changed_outputs(first: Result, second: Result) -> list[str]:
    """Of two accepted results, the outputs that differ although the inputs did not."""
    if not (_both_accepted(first, second) and _had_equal_inputs(first, second)):
        return []
    digests = {output.name: output.digest for output in first.outputs}
    return [o.name for o in second.outputs if digests.get(o.name, o.digest) != o.digest]


def _both_accepted(first: Result, second: Result) -> bool:
    return {first.status, second.status} <= {"pass", "xpass"}


def _context(
    old: Record, new: Record, before: dict[str, Result], after: dict[str, Result]
) -> list[str]:
    was, now = (summary.facts(record.environment) for record in (old, new))
    lines = [
        f"{name}: {was.get(name, 'none')} -> {now.get(name, 'none')}"
        for name in was | now
        if name != "started" and was.get(name) != now.get(name)
    ]
    named = (("old", old), ("new", new))
    lines += [f"The {name} record is incomplete." for name, record in named if not record.complete]
    pairs = ((before[id], after[id]) for id in before if id in after)
    unlike = sum(_both_accepted(*pair) and not _had_equal_inputs(*pair) for pair in pairs)
    if unlike:
        lines.append(
            f"The bits of {counted(unlike, 'passing check')} were not compared: their inputs "
            "differ, or a record has no checksums."
        )
    return lines


def _had_equal_inputs(first: Result, second: Result) -> bool:
    return bool(first.inputs_digest) and first.inputs_digest == second.inputs_digest


def _lost_coverage(old: Result, new: Result) -> list[str]:
    """What a check covered and no longer does. Both results compared something."""
    return [*_by_declaration(old, new)] or [*_by_outcome(old, new)]


def _by_declaration(old: Result, new: Result) -> Iterator[str]:
    was, now = old.declarations, new.declarations
    compared = {output.name for output in new.outputs}
    withheld = [output.name for output in old.outputs if output.name not in compared]
    if withheld and _listed(was.get("outputs")) != _listed(now.get("outputs")):
        yield f"it no longer returns {', '.join(withheld)}"
    before, after = _listed(was.get("dtypes")), _listed(now.get("dtypes"))
    if after and before - after:
        yield f"it no longer takes {', '.join(sorted(before - after))}"
    elif after and not before and new.cases < old.cases:
        yield "it no longer takes some dtypes"
    for name in _NARROWING.get(new.check, ()):
        if _is_narrower(name, was.get(name), now.get(name), new.cases < old.cases):
            declared = text.options_text({name: now[name]}) if name in now else f"no {name}"
            yield f"it now declares {declared}"


def _is_narrower(name: str, was: Any, now: Any, has_fewer_calls: bool) -> bool:
    match name:
        case "multiple_of" if now:
            return any(old % new for old, new in zip(was or [1] * len(now), now, strict=False))
        case "max_shape" if now:
            return not was or any(new < old for old, new in zip(was, now, strict=False))
        case "shapes":
            return bool({*map(tuple, was or ())} - {*map(tuple, now or ())})
        case "contiguous":
            return bool(now and not was)
        case "alignment":
            return bool((now or 1) > (was or 1))
        case "deterministic":
            return now is False and was is not False
        case "batch_invariant":
            # Its default depends on the contract.
            return was != now and not now and has_fewer_calls
    return False


def _by_outcome(old: Result, new: Result) -> Iterator[str]:
    # Records of the first release hold neither shapes nor what was left out.
    if old.largest and new.largest:
        yield from (f"it leaves out {each}" for each in new.left_out if each not in old.left_out)
        if dropped := [shape for shape in old.shapes if shape not in new.shapes]:
            yield f"it was not judged in shapes {text.first_few(dropped, _SHAPES_SHOWN)}"
            return
    if old.status == new.status == "unsupported" and new.cases < old.cases:
        yield (
            f"it refuses more inputs, and answers {counted(new.cases, 'call')} in place of "
            f"{old.cases:,}"
        )
    if _had_equal_inputs(old, new) and new.decided_share < old.decided_share - _LOOSER:
        before, after = text.share_text(old.decided_share), text.share_text(new.decided_share)
        yield f"{after} of its elements have one allowed code, down from {before}"


def _listed(value: object) -> set[str]:
    return set(map(str, value)) if isinstance(value, list | tuple) else set()
