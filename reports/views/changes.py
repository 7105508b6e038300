"""What changed from one record to another: verdicts, causes, bits, and what each check covered.

`bitparity diff` lists these changes, and the page of several records marks them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bitparity.reference.base.counting import counted
from bitparity.reports.model.coverage import is_idle
from bitparity.reports.model.record import STATUSES, Record, Result
from bitparity.reports.views import summary, text

# Worst first.
KINDS = (
    NEWLY_FAILS := "Newly fails",
    UNTESTED := "No longer tested",
    REPLACED := "Replaced by another kernel",
    ANOTHER_CAUSE := "Fails for another cause",
    NOW_KNOWN := "Now a known failure",
    FIXED := "Fixed",
    BITS := "Other bits, still accepted",
    STILL_FAILS := "Still fails",
    ADDED := "Newly tested",
)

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
    """`old` and `new` are the results that were compared. A record may lack its own."""

    kind: str
    id: str
    detail: str
    old: Result | None
    new: Result | None

    @property
    def result(self) -> Result:
        return next(filter(None, (self.new, self.old)))

    @property
    def is_difference(self) -> bool:
        """The check came out otherwise."""
        return self.kind not in (STILL_FAILS, REPLACED)


Checks = dict[str, Result]


def paired_kernels(old: Record, new: Record) -> Iterator[tuple[Checks, Checks]]:
    """Each kernel's results in both records. One that is gone is paired with a new one of its
    contract, if there is any: it was renamed, or the records are of two libraries."""
    before, after = _by_kernel(old), _by_kernel(new)
    newcomers: dict[str, list[str]] = {}
    for id, checks in after.items():
        if id not in before:
            newcomers.setdefault(_any(checks).contract_id, []).append(id)
    for id, checks in before.items():
        others = newcomers.get(_any(checks).contract_id)
        yield checks, after.pop(others.pop(0) if others and id not in after else id, {})
    yield from (({}, checks) for checks in after.values())


def _by_kernel(record: Record) -> dict[str, Checks]:
    kernels: dict[str, Checks] = {}
    for result in record.results:
        checks = kernels.setdefault(result.kernel_id, {})
        # Two files may each have a kernel of one name. The worse result counts.
        namesake = checks.get(result.check, result)
        checks[result.check] = min(namesake, result, key=lambda r: STATUSES.index(r.status))
    return kernels


def _any(checks: Checks) -> Result:
    return next(iter(checks.values()))


def changes_of_kernel(before: Checks, after: Checks) -> Iterator[Change]:
    tested = next(filter(_is_tested, before.values()), None)
    if tested and after and (successor := _any(after)).kernel_id != tested.kernel_id:
        detail = f"{successor.kernel} is compared in its place"
        yield Change(REPLACED, tested.kernel_id, detail, tested, successor)
    for check in before | after:
        old, new = before.get(check), after.get(check)
        for kind, detail in _changes(old, new):
            yield Change(kind, (new or before[check]).id, detail, old, new)


def _changes(old: Result | None, new: Result | None) -> Iterator[tuple[str, str]]:
    if new is None or new.status == "skip":
        if old and _is_tested(old):
            yield UNTESTED, f"skip: {new.reason}" if new else "it is not in the new record"
    elif new.failed or new.status == "xfail":
        yield from _changes_in_what_fails(old, new)
    elif old is None or not _is_tested(old):
        if _is_tested(new):
            yield ADDED, ""
    elif new.status == "unsupported" and (old.status != "unsupported" or not _is_tested(new)):
        yield UNTESTED, text.why_sentence(new)
    else:
        yield from _changes_in_what_passes(old, new)


def _changes_in_what_fails(old: Result | None, new: Result) -> Iterator[tuple[str, str]]:
    why = f"{new.status}: {text.why_sentence(new)}"
    if new.failed and not (old and old.failed):
        yield NEWLY_FAILS, why if old else f"{why} The old record lacks this check."
    elif old is None or (new.status == "xfail" != old.status):
        yield NOW_KNOWN, text.shortened(new.reason.partition("\n")[0], 240)
    elif not new.failed and (lost := _lost_coverage(old, new)):
        yield UNTESTED, "; ".join(lost)
    elif not _fail_alike(old, new):
        before = f"{old.status}: {text.why_sentence(old)}"
        yield ANOTHER_CAUSE, f"{why} Before, {f'pinned {old.pin}' if before == why else before}"
    elif new.failed:
        yield STILL_FAILS, why


def _changes_in_what_passes(old: Result, new: Result) -> Iterator[tuple[str, str]]:
    if lost := _lost_coverage(old, new):
        yield UNTESTED, "; ".join(lost)
    elif old.failed or old.status == "xfail":
        yield FIXED, f"was: {text.why_sentence(old)}"
    elif old.status == "unsupported" != new.status:
        yield ADDED, "it no longer refuses any input"
    elif (before := summary.ways_of(old)) and (after := summary.ways_of(new)) and before != after:
        yield BITS, f"{after} Before: {before}"
    elif outputs := _changed_outputs(old, new):
        unsteady = new.declarations.get("deterministic") is False
        yield BITS, ", ".join(outputs) + ("; it declares deterministic=False" if unsteady else "")


def _is_tested(result: Result) -> bool:
    return not is_idle(result)


def _fail_alike(old: Result, new: Result) -> bool:
    """A pin also tells two unexplained failures apart, but only on equal inputs."""
    return _cause(old) == _cause(new) and (old.pin == new.pin or not _had_equal_inputs(old, new))


def _cause(result: Result) -> tuple[str, str | None]:
    cause = result.failure and result.failure.cause
    return result.status, cause.id if cause else result.pin


def _changed_outputs(old: Result, new: Result) -> list[str]:
    """Of two accepted results, the outputs that differ although the inputs did not."""
    if not (_both_accepted(old, new) and _had_equal_inputs(old, new)):
        return []
    digests = {output.name: output.digest for output in old.outputs}
    return [o.name for o in new.outputs if digests.get(o.name, o.digest) != o.digest]


def has_uncompared_bits(old: Result, new: Result) -> bool:
    return _both_accepted(old, new) and not _had_equal_inputs(old, new)


def _both_accepted(old: Result, new: Result) -> bool:
    return {old.status, new.status} <= {"pass", "xpass"}


def _had_equal_inputs(old: Result, new: Result) -> bool:
    return bool(old.inputs_digest) and old.inputs_digest == new.inputs_digest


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
