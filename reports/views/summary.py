"""The sentences that every view says about a whole run."""

from collections.abc import Sequence

from bitparity.reference.base.counting import counted
from bitparity.reports.model import coverage
from bitparity.reports.model.record import (
    Cause,
    Environment,
    Record,
    Result,
    conforms,
    count_statuses,
    decided_share,
)
from bitparity.reports.views.text import largest_sentence, share_text

# How the note on a kernel's way begins.
WAY = "Its way"


def verdict(results: Sequence[Result], complete: bool = True) -> str:
    if any(result.failed for result in results):
        return "Does not conform" if complete else "Does not conform, and incomplete"
    if not complete:
        return "Incomplete"
    return "Conforms" if conforms(results) else "Nothing was compared"


def outcomes(results: Sequence[Result]) -> str:
    """Counts of the checks that apply: the failures first, and those that did not run last."""
    counts = count_statuses(r for r in results if not coverage.is_inapplicable(r))
    on_gpu = sum(map(coverage.needs_gpu, results))
    skipped = counts.pop("skip", 0) - on_gpu
    parts = [f"{count:,} {status}" for status, count in counts.items()]
    parts += [counted(on_gpu, "needs a GPU", "need a GPU")] if on_gpu else []
    parts += [f"{skipped:,} skipped"] if skipped else []
    return ", ".join(parts) or ("no check applies" if results else "no results")


def tally(results: Sequence[Result]) -> str:
    elements = sum(result.elements for result in results)
    return f"{outcomes(results)}; {counted(elements, 'element')} compared."


def verdict_sentence(results: Sequence[Result], complete: bool = True) -> str:
    return f"{verdict(results, complete)}: {tally(results)}"


def compared_by_kernel(results: Sequence[Result]) -> list[list[Result]]:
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
    kernels = compared_by_kernel(results)
    if not kernels:
        return ""
    share = share_text(decided_share(kernels[0]))
    if not kernels[1:]:
        sizes = largest_sentence(_largest(results))
        return f"{share} of the elements have exactly one allowed code. {sizes}".strip()
    share += "" if decided_share(kernels[0]) == 1 else " or more"
    sentence = f"{share} of each kernel's elements have exactly one allowed code."
    least, most = (pick(_largest(own).get("elements", 0) for own in kernels) for pick in (min, max))
    span = f"{least:,} to {most:,}" if least < most else f"{most:,}"
    return f"{sentence} Each kernel's largest call had {span} elements." if least else sentence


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


def ways_of(result: Result) -> str:
    """What a kernel is held to, where its contract allows several ways."""
    return " ".join(note for note in result.notes if note.startswith(WAY))


def untested(record: Record) -> list[str]:
    """Everything that the verdict does not cover."""
    return [*coverage.not_run(record), *coverage.gaps(record.results)]
