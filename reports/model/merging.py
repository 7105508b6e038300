"""Several records as one: the parts of a run, or a run and its reruns."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import Environment, Record, Result, Scope, Shards, digest_of

_MIXED = "Parts of this run differ in their "
_RERUN = "This record has each check's latest result from several runs, whose code may differ."
_SEPARATOR = " | "

# What the parts of one run have in common. Shards also share what they were dealt from.
_Facts = dict[str, Callable[[Record], object]]
_OF_A_RERUN: _Facts = {
    "profile": lambda record: record.environment.profile,
    "seed": lambda record: record.environment.seed,
    "sanitizer": lambda record: record.environment.sanitizer if record.results else None,
}
_OF_ANY_PART: _Facts = _OF_A_RERUN | {"commit": lambda record: record.environment.commit}
_OF_A_SHARD: _Facts = {
    "number of shards": lambda record: record.shards and record.shards.count,
    "selection of checks": lambda record: record.scope and record.scope.digest,
}


def combined(first: Environment, others: Iterable[Environment]) -> Environment:
    """Where parts ran on different GPUs or versions, it lists them all and says so."""
    parts = [first, *others]
    machine = _listed([part.machine for part in parts])
    versions = _listed([part.versions for part in parts])
    caveats = [c for part in parts for c in part.caveats if not c.startswith(_MIXED)]
    if mixed := [name for name, value in (machine | versions).items() if _SEPARATOR in value]:
        caveats.append(f"{_MIXED}{', '.join(mixed)}, and each check ran in one part only.")
    return first.model_copy(
        update={
            "started": min(part.started for part in parts),
            "sanitizer": max(part.sanitizer for part in parts),
            "machine": machine,
            "versions": versions,
            "caveats": list(dict.fromkeys(caveats)),
        }
    )


def _listed(tables: Sequence[Mapping[str, str]]) -> dict[str, str]:
    values: dict[str, set[str]] = {}
    for table in tables:
        for name, value in table.items():
            values.setdefault(name, set()).update(value.split(_SEPARATOR))
    return {name: _SEPARATOR.join(sorted(seen)) for name, seen in values.items()}


def targets_of(record: Record) -> str:
    ran = (result.target for result in record.results if result.pin != "cannot-run")
    return ", ".join(dict.fromkeys(ran)) or "none"


def are_parts_of_one_run(records: Sequence[Record]) -> bool:
    """Shards are. So are runs made alike that never put one check to one contract twice."""
    if any(record.shards for record in records):
        return True
    questions = [{(r.contract_id, r.check) for r in record.results} for record in records]
    places = {(r.environment.target, r.environment.machine.get("gpu")) for r in records}
    return (
        len(places) == 1
        and all(len(set(map(fact, records))) == 1 for fact in _OF_ANY_PART.values())
        and sum(map(len, questions)) == len(set().union(*questions))
    )


def merge_records(records: Sequence[Record]) -> Record:
    """Join the parts of one run into its record, which is incomplete if a shard is missing."""
    if not records:
        raise InputError("records is empty; give at least one.")
    begun = [record for record in records if record.results or record.shards or record.complete]
    if 0 < len(begun) < len(records):
        # A run that stopped before its first result has nothing to give but that fact.
        merged = merge_records(begun)
        merged.complete = False
        return merged
    parts = [record.shards for record in records if record.shards]
    if parts and len(parts) < len(records):
        raise InputError("some records are shards and some are not; merge the shards first.")
    if difference := _difference(records, _OF_ANY_PART | (_OF_A_SHARD if parts else {})):
        raise InputError(
            f"these records are not parts of one run: {difference}. Merge each run's own."
        )
    merged = _merge_shards(records, parts) if parts else _concatenate(records)
    merged.environment = combined(merged.environment, [r.environment for r in records])
    if records[1:]:
        merged.environment.target = targets_of(merged)
    return merged


def _difference(records: Sequence[Record], facts: _Facts) -> str:
    for name, fact in facts.items():
        # A shard that stopped before its first result knows nothing that a worker tells.
        values = dict.fromkeys(value for value in map(fact, records) if value is not None)
        if len(values) > 1:
            return f"their {name} differs ({', '.join(map(repr, values))})"
    return ""


def latest_results(runs: Sequence[Record]) -> Record:
    """Each check's last result in `runs`, which are oldest first. A skip replaces no result."""
    if any(run.shards for run in runs):
        raise InputError("some records are shards; merge each run's shards first.")
    if difference := _difference(runs, _OF_A_RERUN):
        raise InputError(f"these records are not reruns of one another: {difference}.")
    results: dict[str, Result] = {}
    for result in (result for run in runs for result in run.results):
        if result.status != "skip" or result.id not in results:
            results[result.id] = result
    scopes = [run.scope for run in runs if run.scope]
    selected = max([len(results), *(scope.selected for scope in scopes)])
    existing = max([selected, *(scope.selected + scope.deselected for scope in scopes)])
    has_all = len(scopes) == len(runs) and len(results) == existing
    environment = combined(runs[-1].environment, [run.environment for run in runs])
    # Notes are tied to this time, so that they are read again after each rerun.
    environment.started = runs[-1].environment.started
    environment.caveats = list(dict.fromkeys([*environment.caveats, _RERUN]))
    return Record(
        environment=environment,
        results=list(results.values()),
        complete=all(run.complete for run in runs) or (has_all and runs[-1].complete),
        scope=Scope(selected=selected, deselected=existing - selected, digest=digest_of(results)),
    )


def _concatenate(records: Sequence[Record]) -> Record:
    ids = (id for record in records for id in dict.fromkeys(r.id for r in record.results))
    if twice := _repeated(ids):
        raise InputError(
            f"{twice[0]} is in more than one record, so they cannot be merged; show them as "
            f"columns."
        )
    return Record(
        environment=records[0].environment,
        results=[result for record in records for result in record.results],
        complete=all(record.complete for record in records),
        scope=_joint_scope(records) if records[1:] else records[0].scope,
    )


def _joint_scope(records: Sequence[Record]) -> Scope | None:
    """What one part left out and another ran is no longer left out, if both chose from one set."""
    if not any(record.scope for record in records):
        return None
    scopes = [
        record.scope
        or Scope(selected=len(record.results), digest=digest_of(r.id for r in record.results))
        for record in records
    ]
    chosen_from: dict[str, int] = {}
    for scope in scopes:
        chosen_from |= scope.chosen_from or {scope.digest: scope.selected + scope.deselected}
    selected = sum(scope.selected for scope in scopes)
    return Scope(
        selected=selected,
        deselected=max(sum(chosen_from.values()) - selected, 0),
        pattern=" or ".join(dict.fromkeys(scope.pattern for scope in scopes if scope.pattern)),
        digest=digest_of(sorted(scope.digest for scope in scopes)),
        chosen_from=chosen_from,
    )


def _merge_shards(records: Sequence[Record], parts: Sequence[Shards]) -> Record:
    held = sorted(number for part in parts for number in part.held)
    if twice := _repeated(held):
        raise InputError(
            f"shard {twice[0]} of {parts[0].count} is given twice; merge each run's own shards."
        )
    places = [place for part in parts for place in part.places]
    results = [result for record in records for result in record.results]
    placed = sorted(zip(places, results, strict=True), key=lambda pair: pair[0])
    shards = Shards(
        count=parts[0].count,
        held=held,
        unfinished=sorted(number for part in parts for number in part.unfinished),
        places=sorted(places),
    )
    scopes = [record.scope for record in records if record.scope]
    has_all = not (shards.missing or shards.unfinished)
    return Record(
        environment=records[0].environment,
        results=[result for _, result in placed],
        complete=has_all,
        scope=max(scopes, key=lambda scope: scope.deselected, default=None),
        shards=None if has_all else shards,
    )


def _repeated(items: Iterable[object]) -> list[object]:
    return [item for item, count in Counter(items).items() if count > 1]
