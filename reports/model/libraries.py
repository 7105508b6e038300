"""Where each kernel of a library stands, by its record and the notes on it.

A failure counts as a defect only if the notes say that it was confirmed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from bitparity.reference.base.errors import InputError
from bitparity.reports.model.coverage import is_idle, is_inapplicable
from bitparity.reports.model.notes import Finding, Notes, Standing
from bitparity.reports.model.record import Record, Result

# These errors are the run's own, and say nothing about a kernel.
_NO_VERDICT = ("cannot-run", "nothing-compared")


@dataclass(frozen=True)
class Entry:
    """One kernel under one contract. `missing` are the checks for which it has no verdict."""

    results: list[Result]
    missing: list[str]
    standing: Standing
    note: str = ""

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def operation(self) -> str:
        """The contract without whose recipe it is, so that libraries meet in one row."""
        return self.first.contract.partition(".")[0]

    @property
    def failures(self) -> list[Result]:
        return _failures(self.results)

    @property
    def untested(self) -> list[str]:
        """The checks that apply but compared nothing, and the outputs that it does not return."""
        idle = (r.check for r in self.results if is_idle(r) and not is_inapplicable(r))
        withheld = ["some outputs"] if "outputs" in self.first.declarations else []
        return [*idle, *self.missing, *withheld]


@dataclass(frozen=True)
class Library:
    """`packages` are those whose versions are the library's own."""

    title: str
    record: Record
    entries: list[Entry]
    packages: Sequence[str] = ()
    note: str = ""

    @property
    def versions(self) -> str:
        known = self.record.environment.versions
        return ", ".join(f"{name} {known[name]}" for name in self.packages or known)

    @property
    def label(self) -> str:
        own = [self.record.environment.versions[name] for name in self.packages[:1]]
        return " ".join([self.title, *own])

    def with_standing(self, standing: Standing) -> list[Entry]:
        return [entry for entry in self.entries if entry.standing == standing]


def library_of(record: Record, title: str, required: Collection[str]) -> Library:
    """`required` are the checks that every kernel gets in a whole run."""
    by_kernel: dict[str, list[Result]] = {}
    for result in record.results:
        by_kernel.setdefault(result.kernel_id, []).append(result)
    return Library(title, record, [_entry(by_kernel[id], required) for id in sorted(by_kernel)])


def _entry(results: list[Result], required: Collection[str]) -> Entry:
    judged = {result.check for result in results if result.pin not in _NO_VERDICT}
    checks = dict.fromkeys([*required, *(result.check for result in results)])
    missing = [check for check in checks if check not in judged]
    if _failures(results):
        return Entry(results, missing, "unconfirmed")
    is_whole = not missing and any(result.elements for result in results)
    return Entry(results, missing, "pass" if is_whole else "partial")


def _failures(results: Sequence[Result]) -> list[Result]:
    return [r for r in results if (r.failed or r.status == "xfail") and r.pin not in _NO_VERDICT]


def annotated(library: Library, notes: Notes, source: str) -> Library:
    """`source` names the notes in an error."""
    entries = list(library.entries)
    for number, finding in enumerate(notes.finding, 1):
        places = [at for at, entry in enumerate(library.entries) if _fits(finding, entry)]
        found = {entries[at].first.kernel for at in places}
        if absent := [kernel for kernel in finding.kernels if kernel not in found]:
            wanted = "partial result" if finding.standing == "partial" else "failure"
            under = finding.contract and f" under {finding.contract}"
            raise InputError(
                f"{source}, finding {number}: the record has no {wanted} of {absent[0]}{under}."
            )
        for at in places:
            if entries[at].note:
                raise InputError(
                    f"{source}, finding {number}: an earlier one is about "
                    f"{entries[at].first.kernel_id} too; give each its own contract."
                )
            entries[at] = replace(entries[at], standing=finding.standing, note=finding.note)
    title = notes.title or library.title
    return Library(title, library.record, entries, notes.packages, notes.note)


def _fits(finding: Finding, entry: Entry) -> bool:
    before = "partial" if finding.standing == "partial" else "unconfirmed"
    return finding.is_about(entry.first) and entry.standing == before
