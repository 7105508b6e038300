"""What a check covered in one run and no longer covers in another."""

from collections.abc import Iterator
from typing import Any

from bitparity.reports.model.record import Result
from bitparity.reports.views.text import options_text, share_text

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


def had_equal_inputs(first: Result, second: Result) -> bool:
    return bool(first.inputs_digest) and first.inputs_digest == second.inputs_digest


def lost_coverage(old: Result, new: Result) -> list[str]:
    """Of two results that both compared something."""
    return [*_by_declaration(old, new)] or [*_by_conduct(old, new)]


def _by_declaration(old: Result, new: Result) -> Iterator[str]:
    was, now = old.declarations, new.declarations
    compared = {output.name for output in new.outputs}
    withheld = [output.name for output in old.outputs if output.name not in compared]
    if withheld and _listed(was.get("outputs")) != _listed(now.get("outputs")):
        yield f"it no longer returns {', '.join(withheld)}"
    before, after = _listed(was.get("dtypes")), _listed(now.get("dtypes"))
    if after and (
        dropped := sorted(before - after) if before else ["some dtypes"] * (new.cases < old.cases)
    ):
        yield f"it no longer takes {', '.join(dropped)}"
    for name in _NARROWING.get(new.check, ()):
        if _is_narrower(name, was.get(name), now.get(name), new.cases < old.cases):
            declared = options_text({name: now[name]}) if name in now else f"no {name}"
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


def _by_conduct(old: Result, new: Result) -> Iterator[str]:
    # Records of the first release hold neither shapes nor what was left out.
    if old.largest and new.largest:
        yield from (f"it leaves out {each}" for each in new.left_out if each not in old.left_out)
        if dropped := [shape for shape in old.shapes if shape not in new.shapes]:
            more = len(dropped) - _SHAPES_SHOWN
            shown = ", ".join(map(str, dropped[:_SHAPES_SHOWN])) + f" and {more} more" * (more > 0)
            yield f"it was not judged in shapes {shown}"
            return
    if old.status == new.status == "unsupported" and new.cases < old.cases:
        yield f"it refuses more inputs, and answers {new.cases:,} calls in place of {old.cases:,}"
    if had_equal_inputs(old, new) and new.decided_share < old.decided_share - _LOOSER:
        before, after = share_text(old.decided_share), share_text(new.decided_share)
        yield f"{after} of its elements have one allowed code, down from {before}"


def _listed(value: object) -> set[str]:
    return set(map(str, value)) if isinstance(value, list | tuple) else set()
