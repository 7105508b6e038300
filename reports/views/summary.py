"""A whole run as plain text: its verdict, what it ran on, and what it left out."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bitparity.reference.base.counting import counted
from bitparity.reports.model.record import (
    Cause,
    Environment,
    Record,
    Result,
    conforms,
    count_statuses,
    decided_share,
)
from bitparity.reports.views.text import describe, largest_sentence, printable, share_text, title

# How the note on a kernel's way begins.
WAY = "Its way"
_WAYS_SHOWN, _MOST_SHOWN = 6, 10


def verdict(results: Sequence[Result], complete: bool = True) -> str:
    if any(result.failed for result in results):
        return "Does not conform" if complete else "Does not conform, and incomplete"
    if not complete:
        return "Incomplete"
    return "Conforms" if conforms(results) else "Nothing was compared"


def tally(results: Sequence[Result]) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in count_statuses(results).items())
    return (
        f"{counts or 'no results'}; {counted(sum(r.elements for r in results), 'element')} "
        "compared."
    )


def verdict_sentence(results: Sequence[Result], complete: bool = True) -> str:
    return f"{verdict(results, complete)}: {tally(results)}"


def _compared_by_kernel(results: Sequence[Result]) -> list[list[Result]]:
    """The results of each kernel on which something was compared, the loosest kernel first."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.elements:
            groups.setdefault(result.kernel_id, []).append(result)
    return sorted(groups.values(), key=decided_share)


def _largest(results: Sequence[Result]) -> dict[str, int]:
    names = dict.fromkeys(name for result in results for name in result.largest)
    return {name: max(result.largest.get(name, 0) for result in results) for name in names}


def decided_sentence(results: Sequence[Result]) -> str:
    """How tight the acceptance was for the loosest kernel, and how large the calls were."""
    kernels = _compared_by_kernel(results)
    if not kernels:
        return ""
    share = share_text(decided_share(kernels[0]))
    if not kernels[1:]:
        sizes = largest_sentence(_largest(results))
        return f"{share} of the elements have exactly one allowed code. {sizes}".strip()
    sentence = f"{share} or more of each kernel's elements have exactly one allowed code."
    least, most = (pick(_largest(own).get("elements", 0) for own in kernels) for pick in (min, max))
    span = f"{least:,} to {most:,}" if least < most else f"{most:,}"
    return f"{sentence} Each kernel's largest call had {span} elements." if least else sentence


def by_kernel_lines(results: Sequence[Result]) -> list[str]:
    """What the verdict rests on: for each kernel, or if there are many, for the loosest."""
    kernels = _compared_by_kernel(results)
    if len(kernels) < 2:
        return [decided_sentence(results)] if kernels else []
    lines = [f"{own[0].kernel_id}: {decided_sentence(own)}" for own in kernels]
    return lines if len(lines) <= _MOST_SHOWN else [*lines[:3], decided_sentence(results)]


def facts(environment: Environment) -> dict[str, str]:
    """What ran on what."""
    named = {
        "target": environment.target,
        **environment.machine,
        "profile": environment.profile,
        "seed": str(environment.seed),
        "sanitizer": environment.sanitizer,
        "commit": environment.commit,
        "started": environment.started,
        **environment.versions,
    }
    return {name: value for name, value in named.items() if value}


def warnings(record: Record) -> list[str]:
    """What limits the meaning of the verdict."""
    lines, shards = [], record.shards
    if shards is None:
        lines += [] if record.complete else ["The run stopped before its end."]
    elif record.complete:
        lines.append(
            f"This is shard {shards.held[0]} of {shards.count} alone; `bitparity report` merges "
            f"them."
        )
    else:
        for numbers, state in ((shards.missing, "missing"), (shards.unfinished, "unfinished")):
            if numbers:
                noun, verb = ("Shards", "are") if numbers[1:] else ("Shard", "is")
                listed = ", ".join(map(str, numbers))
                lines.append(f"{noun} {listed} of {shards.count} {verb} {state}.")
    return [*lines, *record.environment.caveats]


def distinct_failures(results: Sequence[Result]) -> list[list[Result]]:
    """Failed results, grouped where one kernel fails several checks for one reason.

    The first of a group tells its story. A cause that is a part of it joins it, and so does a
    failure that has no full cause of its own.
    """
    failed = [result for result in results if result.failed]
    groups: dict[tuple[str, str], list[list[Result]]] = {
        (r.kernel_id, r.status): [] for r in failed
    }
    for result in sorted(failed, key=lambda r: (not _is_explained(r), -len(_reasons(r)))):
        own = groups[result.kernel_id, result.status]
        alike = [group for group in own if _reasons(result) <= _reasons(group[0])]
        if not alike and _cause(result) and not _is_explained(result):
            alike = [group for group in own if _is_explained(group[0]) and group[0].mismatches]
        if alike:
            alike[0].append(result)
        else:
            own.append([result])
    return [group for own in groups.values() for group in own]


def _cause(result: Result) -> Cause | None:
    return result.failure.cause if result.failure else None


def _reasons(result: Result) -> set[str]:
    return set(cause.id.split("+")) if (cause := _cause(result)) else {result.reason}


def _is_explained(result: Result) -> bool:
    cause = _cause(result)
    return cause is not None and cause.kind != "unexplained" and cause.explained == cause.examined


def also_fails(group: Sequence[Result]) -> list[str]:
    """The other checks of a group, apart by whether its story is all of theirs."""
    first, *others = group
    rest = [each for each in others if _is_explained(first) and not _is_explained(each)]
    lines = {
        "Also fails": [each for each in others if each not in rest],
        "Also fails, with mismatches that this does not explain": rest,
        "After that declaration it still fails": [
            each for each in others if (cause := _cause(each)) and cause.remaining
        ],
    }
    return [f"{how}: {', '.join(r.check for r in own)}" for how, own in lines.items() if own]


def skipped(results: Sequence[Result]) -> list[str]:
    """One line for each reason that a check, or a part of one, was skipped."""
    checks: dict[str, Counter[str]] = {}
    for result in results:
        for reason in [result.reason] if result.status == "skip" else result.left_out:
            checks.setdefault(reason, Counter())[result.check] += 1
    return [f"{_counted(counts)}: {reason}" for reason, counts in checks.items()]


def _counted(checks: Counter[str]) -> str:
    return ", ".join(f"{check} ({count:,})" for check, count in checks.items())


def not_run(record: Record) -> list[str]:
    """The checks that have no result at all."""
    lines, scope = [], record.scope
    if scope and scope.selected > len(record.results):
        where = "in other shards" if record.shards and record.complete else "with no result"
        lines.append(f"{counted(scope.selected - len(record.results), 'selected check')} {where}")
    if scope and scope.deselected:
        by = f" by -k {scope.pattern}" if scope.pattern else ""
        lines.append(f"{counted(scope.deselected, 'check was', 'checks were')} left out{by}")
    return lines


def ways_of(result: Result) -> str:
    """What a kernel is held to, where its contract allows several ways."""
    return " ".join(note for note in result.notes if note.startswith(WAY))


def ways(results: Sequence[Result]) -> list[str]:
    """How each kernel evaluates a family of recipes. Many are left to the report."""
    passed = (result for result in results if result.status == "pass")
    lines = (f"{r.kernel_id}: {note}" for r in passed for note in r.notes if note.startswith(WAY))
    found = list(dict.fromkeys(lines))
    return found if len(found) <= _WAYS_SHOWN else []


def untested(record: Record) -> list[str]:
    """Everything that the verdict does not cover."""
    results = record.results
    refused = Counter(result.check for result in results if result.status == "unsupported")
    withheld = {r.kernel_id for r in results if "outputs" in r.declarations}
    return [
        *not_run(record),
        *skipped(results),
        *([f"{_counted(refused)}: the kernel refuses some inputs"] if refused else []),
        *(
            [f"outputs that {counted(len(withheld), 'kernel does', 'kernels do')} not return"]
            if withheld
            else []
        ),
    ]


def summarize(results: Sequence[Result], folder: Path | None = None, complete: bool = True) -> str:
    """The failures, the first few in full, then what was not tested, then the verdict."""
    groups = distinct_failures(results)
    parts = ["\n".join([describe(g[0], folder), *also_fails(g)]) for g in groups[:_MOST_SHOWN]]
    if len(groups) > _MOST_SHOWN:
        parts.append(f"... and {counted(len(groups) - _MOST_SHOWN, 'more failure')}.")
    remarks = [
        f"{result.status.upper()} {title(result)}: {result.reason}"
        for result in results
        if result.status in ("xpass", "unsupported")
    ]
    remarks += ways(results)
    if len(remarks) > _MOST_SHOWN:
        remarks[_MOST_SHOWN:] = [f"... and {len(remarks) - _MOST_SHOWN} more."]
    remarks += [f"Not tested: {line}" for line in skipped(results)]
    remarks += by_kernel_lines(results)
    parts.append("\n".join([*remarks, verdict_sentence(results, complete)]))
    return printable("\n\n".join(parts))


def render_terminal(record: Record, folder: Path) -> str:
    """What a command prints after it has written `record` into `folder`."""
    environment = record.environment
    ran_on = ", ".join([environment.target, *environment.machine.values()])
    ran_on += environment.sanitizer and f", under --sanitize {environment.sanitizer}"
    *body, last = summarize(record.results, folder, record.complete).split("\n")
    lines = [
        *body,
        *(f"Not tested: {line}" for line in not_run(record)),
        f"Ran the {environment.profile} profile with seed {environment.seed} on {ran_on}.",
        *warnings(record),
        last,
        f"Report: {folder / 'index.html'}",
    ]
    return printable("\n".join(lines))
