"""The comparison of two records, and its views as text and as Markdown."""

from dataclasses import dataclass

from bitparity.reference.base.counting import counted
from bitparity.reports.model.record import Record
from bitparity.reports.views import markdown, summary, text
from bitparity.reports.views.changes import (
    ADDED,
    KINDS,
    NEWLY_FAILS,
    REPLACED,
    UNTESTED,
    Change,
    changes_of_kernel,
    has_uncompared_bits,
    paired_kernels,
)

_MOST_ADDED, _MOST_IN_MARKDOWN = 10, 20


@dataclass(frozen=True)
class Diff:
    """`context` says how the runs themselves differ, and `caveats` what could not be compared.

    `regressions` are the kinds of change that count.
    """

    changes: list[Change]
    context: list[str]
    caveats: list[str]
    regressions: tuple[str, ...]

    @property
    def regressed(self) -> bool:
        return any(change.kind in self.regressions for change in self.changes)

    def by_kind(self) -> dict[str, list[str]]:
        lines: dict[str, list[str]] = {kind: [] for kind in KINDS}
        for change in self.changes:
            lines[change.kind].append("  ".join(filter(None, [change.id, change.detail])))
        return {kind: listed for kind, listed in lines.items() if listed}

    def verdict(self) -> str:
        if not self.changes:
            return "No regression: no result changed."
        counts = {kind: f"{kind.lower()} {len(own):,}" for kind, own in self.by_kind().items()}
        worse = "; ".join(counts.pop(kind) for kind in self.regressions if kind in counts)
        others = f" Other changes: {'; '.join(counts.values())}." if counts else ""
        return (f"Regressed: {worse}." if worse else "No regression.") + others

    def __str__(self) -> str:
        parts = ["\n".join([*self.context, *self.caveats])]
        for kind, lines in self.by_kind().items():
            # What is merely new can run to thousands, and asks nothing of the reader.
            is_cut = kind == ADDED and len(lines) > _MOST_ADDED
            shown = [*lines[:_MOST_ADDED], "..."] if is_cut else lines
            parts.append("\n  ".join([f"{kind} ({len(lines):,}):", *shown]))
        return text.printable("\n\n".join(filter(None, [*parts, self.verdict()])))

    def markdown(self) -> str:
        parts = [
            markdown.heading(not self.regressed, " diff"),
            f"**{self.verdict()}**",
            markdown.bullets([*self.caveats, *self.context]),
        ]
        for kind, lines in self.by_kind().items():
            parts += [f"### {kind}", markdown.bullets(lines, _MOST_IN_MARKDOWN)]
        return "\n\n".join(filter(None, parts))


def diff_records(old: Record, new: Record, allow_untested: bool = False) -> Diff:
    """Compare two records, as `bitparity diff` does. Print the result, or read its `regressed`.

    A new failure is a regression, and so is lost coverage unless `allow_untested`.
    """
    pairs = list(paired_kernels(old, new))
    named = (("old", old), ("new", new))
    caveats = [f"The {name} record is incomplete." for name, record in named if not record.complete]
    in_both = ((was[check], now[check]) for was, now in pairs for check in was if check in now)
    if unlike := sum(has_uncompared_bits(*results) for results in in_both):
        caveats.append(
            f"The bits of {counted(unlike, 'passing check')} were not compared: their inputs "
            "differ, or a record has no checksums."
        )
    return Diff(
        changes=[change for pair in pairs for change in changes_of_kernel(*pair)],
        context=_context(old, new),
        caveats=caveats,
        regressions=(NEWLY_FAILS,) if allow_untested else (NEWLY_FAILS, UNTESTED, REPLACED),
    )


def _context(old: Record, new: Record) -> list[str]:
    was, now = (summary.facts(record.environment) for record in (old, new))
    return [
        f"{name}: {was.get(name, 'none')} -> {now.get(name, 'none')}"
        for name in was | now
        if name != "started" and was.get(name) != now.get(name)
    ]
