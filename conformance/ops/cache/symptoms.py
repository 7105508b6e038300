"""Which page, offset or head a kernel used in place of which, as read from its outputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitparity.conformance.core.allowed import Observed
from bitparity.conformance.core.plan import thinned
from bitparity.conformance.core.suspect import OwnAxes, Probe, axes_of, own_pattern
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.cache.base import CacheContract
from bitparity.conformance.ops.cache.read import Reading
from bitparity.conformance.ops.cache.signature import kept, written
from bitparity.conformance.ops.cache.write import Write
from bitparity.reference.base.arrays import Array, Shape, bits_of, first_index
from bitparity.reference.base.counting import counted
from bitparity.reference.caches.record import Field

Cause = tuple[str, str]

# A head is known by its codes if it has so many, and nearly all of them agree.
_LEAST_WIDTH, _AGREEING = 16, 0.85
_SAMPLED_HEADS, _SAMPLED_CALLS = 24, 3
_FEW, _MANY = 1 << 11, 1 << 20


class _Move(NamedTuple):
    """A token's head met the cache at `slot` and `head`. Those `due` are its own."""

    tensor: str
    token: int
    slot: int
    head: int
    due_slot: int
    due_head: int


@axes_of.register
def _axes(contract: CacheContract, output: str) -> OwnAxes:
    last = "scale" if output.endswith("_scales") else "channel"
    return OwnAxes(("page", "offset") if output.startswith("kept") else ("token",), ("head", last))


@own_pattern.register
def _misplaced(contract: CacheContract, calls: Sequence[Probe]) -> Cause | None:
    failing = [call for call in calls if any(each.mismatches for each in call.comparisons)]
    # Small calls are searched fastest, but the smallest have too few heads to tell apart.
    failing.sort(key=lambda call: (not call.case.is_ordinary, _size(call) < _FEW, _size(call)))
    names = {each.output for call in failing for each in call.comparisons if each.mismatches}
    ordinary = [call for call in failing if call.case.is_ordinary][:_SAMPLED_CALLS]
    ordinary = [call for call in ordinary if call is ordinary[0] or _size(call) <= _MANY]
    if not ordinary:
        return None
    if isinstance(contract, Reading) and names.isdisjoint(contract.signature.views):
        return _described(
            contract, ordinary, [_read_from(contract, c) for c in ordinary], "read from"
        )
    if not isinstance(contract, Write) or not names <= set(contract.signature.views):
        return None
    if cause := _never_written(contract, failing) or _amax_of_bits(contract, failing):
        return cause
    moves = [_written_to(contract, call) for call in ordinary]
    cause = _described(contract, ordinary, moves, "written to")
    if not cause and all(name.startswith("kept") for name in names):
        return _overwritten(contract, ordinary[0])
    return cause


def _size(call: Probe) -> int:
    return int(max(each.wrong.size for each in call.comparisons))


def _before(contract: Write, call: Probe, field: Field) -> Array:
    """What each token's slot held before the call."""
    slots = call.case.inputs["slots"]
    is_token = contract.signature.is_token(slots)
    return contract.cache(call.case.inputs).at_tokens(field.name, slots, is_token)


def _never_written(contract: Write, failing: Sequence[Probe]) -> Cause | None:
    """If every wrong code is still the stale one."""
    fields = {written(field): field for field in contract.layout.fields}
    stale: list[tuple[Probe, Comparison]] = []
    for call in failing:
        for each in (each for each in call.comparisons if each.mismatches):
            if each.output not in fields:
                return None
            if (each.actual != _before(contract, call, fields[each.output]))[each.wrong].any():
                return None
            stale.append((call, each))
    call, first = stale[0]
    token, head, _ = first_index(first.wrong)
    slot = int(call.case.inputs["slots"][token])
    place = contract.place_text(contract.signature.geometry(call.case.inputs), slot, head)
    what = " and ".join(dict.fromkeys(fields[each.output].name for _, each in stale))
    for axis, noun in ((1, "heads"), (2, "channels"), (0, "tokens")):
        others = tuple({0, 1, 2} - {axis})
        start = min(int(each.wrong.any(axis=others).argmax()) for _, each in stale)
        beyond = first.wrong[first.expected.any(axis=(1, 2))] if axis else first.wrong
        if start and beyond[(slice(None),) * axis + (slice(start, None),)].mean() > 0.6:
            return "never-written", f"the {noun} from {start} on are never written, in {what}"
    for vector in (4, 8, 16, 32, 64):
        if not any(
            each.wrong[..., : each.wrong.shape[2] // vector * vector].any() for _, each in stale
        ):
            return (
                "never-written",
                f"a head's last partial {vector} channels are never written, in {what}",
            )
    return "never-written", f"some of {what} is never written, such as token {token} at {place}"


def _amax_of_bits(contract: Write, failing: Sequence[Probe]) -> Cause | None:
    """If every wrong code is the scale that the values' bit patterns would get as integers."""
    scales = {written(field): field.name for field in contract.layout.fields if field.of}
    for call in failing:
        wrong, inputs = [each for each in call.comparisons if each.mismatches], call.case.inputs
        if not all(each.output in scales for each in wrong):
            return None
        bits = {f.name: bits_of(inputs[f.name]).astype(np.float32) for f in contract.layout.values}
        codes = contract.right_codes(inputs | bits)
        if any((each.actual != codes[scales[each.output]])[each.wrong].any() for each in wrong):
            return None
    text = "amax is taken over the values' bit patterns, read as integers"
    return "amax-of-bit-patterns", f"{text}, so that the scales are far too large"


def _overwritten(contract: Write, call: Probe) -> Cause:
    first = next(each for each in call.comparisons if each.mismatches)
    page, offset, head, _ = first_index(first.wrong)
    geometry = contract.signature.geometry(call.case.inputs)
    place = contract.place_text(geometry, page * geometry.page_size + offset, head)
    verb = "changes" if first.actual[first.wrong].any() else "zeroes"
    return "other-slots-changed", f"it {verb} slots that no token has, such as {place}"


def _wrong_heads(call: Probe, output: str) -> Iterator[tuple[Shape, Array]]:
    """Some of them: the index of each, and the codes that the kernel gave there."""
    for each in call.comparisons:
        if each.output == output and each.wrong.shape[-1] >= _LEAST_WIDTH:
            for index in thinned(np.argwhere(each.wrong.any(axis=-1)), _SAMPLED_HEADS).tolist():
                yield tuple(index), each.actual[tuple(index)]


def _alike(heads: Array, codes: Array) -> list[tuple[int, int]]:
    """The row and the head of those that have these codes."""
    found = np.argwhere((heads == codes).mean(axis=-1) >= _AGREEING)
    return [(row, head) for row, head in found.tolist()]


def _written_to(contract: Write, call: Probe) -> list[_Move] | None:
    """None if a wrong head holds neither its stale codes nor those of any token."""
    inputs, moves = call.case.inputs, []
    slots, page_size = inputs["slots"], contract.signature.geometry(inputs).page_size
    # With the codes that padding would have.
    right = contract.right_codes(inputs | {"slots": np.ones_like(slots)})
    for field in contract.layout.values:
        before = _before(contract, call, field)
        found = [
            (page * page_size + offset, head, codes)
            for (page, offset, head), codes in _wrong_heads(call, kept(field))
        ]
        found += [
            (int(slots[token]), head, codes)
            for (token, head), codes in _wrong_heads(call, written(field))
            if not np.array_equal(codes, before[token, head])
        ]
        for slot, head, codes in found:
            alike = _alike(right[field.name], codes)
            sources = [(token, own) for token, own in alike if (slots[token], own) != (slot, head)]
            if not sources:
                return None
            if len(sources) == 1:
                ((token, due_head),) = sources
                moves.append(_Move(field.name, token, slot, head, int(slots[token]), due_head))
    return moves


def _read_from(contract: Reading, call: Probe) -> list[_Move] | None:
    """None if a wrong head holds the values of no other in the cache."""
    inputs, moves = {**call.case.inputs, **call.outputs}, []
    everything = inputs | {"slots": np.arange(contract.cache(inputs).slots)}
    for whole in contract.allowed_values(everything, Observed()):
        for (token, due_head), codes in _wrong_heads(call, whole.output):
            due_slot, sources = int(inputs["slots"][token]), _alike(whole.expected, codes)
            if not sources or (due_slot, due_head) in sources:
                return None
            if len(sources) == 1:
                ((slot, head),), tensor = sources, whole.output.removesuffix("_out")
                moves.append(_Move(tensor, token, slot, head, due_slot, due_head))
    return moves


def _described(
    contract: CacheContract, calls: Sequence[Probe], found: Sequence[list[_Move] | None], verb: str
) -> Cause | None:
    if None in found or not any(found):
        return None
    examples, parts = [], set()
    for call, moves in zip(calls, found, strict=True):
        geometry = contract.signature.geometry(call.case.inputs)
        for move in moves or ():
            used = (*divmod(move.slot, geometry.page_size), move.head)
            due = (*divmod(move.due_slot, geometry.page_size), move.due_head)
            differing = {
                n for n, a, b in zip(("page", "offset", "head"), used, due, strict=True) if a != b
            }
            is_token = contract.signature.is_token(np.asarray(move.due_slot))
            parts |= differing if is_token else {"padding"}
            examples.append((not is_token, geometry, move))
    is_padding, geometry, move = min(examples, key=lambda each: each[0])
    used_text = contract.place_text(geometry, move.slot, move.head)
    cache = f"in {counted(geometry.pages, 'page')} of {geometry.page_size}"
    subject = f"{cache}, {move.tensor} of token {move.token}"
    if is_padding:
        text = f"{subject}, whose slot is {move.due_slot}, is {verb} {used_text}"
        return "padding-written", f"it does not skip padding: {text}"
    parts.discard("padding")
    kind = parts.pop() if len(parts) == 1 else "place" if "head" in parts else "slot"
    due_text = contract.place_text(geometry, move.due_slot, move.due_head)
    return (
        f"wrong-{kind}",
        f"it uses the wrong {kind}: {subject} is {verb} {used_text}, in place of {due_text}",
    )
