"""Suspects for a cache's writer and reader: another layout, scale, format or rotation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.ops.cache.base import CacheContract, quantizer_for
from bitparity.conformance.ops.cache.options import ANY, ROPE_ROUNDINGS
from bitparity.conformance.ops.cache.read import Reading
from bitparity.conformance.ops.cache.write import Write
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.suspects import (
    formula_suspects,
    quantize_suspects,
    with_ways_read_again,
)
from bitparity.conformance.ops.quantize.ways import WayState
from bitparity.conformance.ops.suspects import changing, convention, other_option, same_size
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array
from bitparity.reference.caches.record import CacheLayout
from bitparity.reference.caches.schemes import (
    CACHE_RECIPES,
    DIVISIONS,
    PAIRINGS,
    stored_as,
    suits_a_cache,
)
from bitparity.reference.caches.table import CACHE_LAYOUTS
from bitparity.reference.recipes.formulas import SIXTEEN_BITS
from bitparity.reference.recipes.table import RECIPES

# A quantiser's suspects about its own arguments, which are not a cache's.
_NOT_OURS = ("input", "tensor scale", "recipe", "code_layout", "scale_layout", "padding")

# E4M3's, that of E4M3 fnuz, and the one that vLLM keeps to there.
_OTHER_LIMITS = (448, 240, 224)


@suspects_for.register
def _suspects(contract: CacheContract) -> Iterator[Suspect]:
    found = [_layout_suspects(contract), _given_scale_suspects(contract)]
    if isinstance(contract, Reading):
        found.append(_reading_suspects(contract))
    if not isinstance(contract, Write):
        return chain(*found)
    found += [_rope_suspects(contract), _writing_suspects(contract)]
    return _read_again(contract, chain(*found))


@measured_suspects.register
def _in_formulas(contract: Write, clues: Clues) -> Iterator[Suspect]:
    if not contract.scheme.recipe:
        return iter(())
    suspects = formula_suspects(contract.quantizer, clues, partial(_within, contract))
    return _read_again(contract, suspects)


def _read_again(contract: Write, suspects: Iterator[Suspect]) -> Iterator[Suspect]:
    def holding(each: Write, state: WayState) -> Write:
        return replace(each, quantizer=replace(each.quantizer, way_state=state))

    return with_ways_read_again(contract, suspects, contract.quantizer.way_state, holding)


def _within(contract: Write, suspect: Suspect) -> Suspect:
    return replace(suspect, contract=replace(contract, quantizer=cast(Quantize, suspect.contract)))


def _other_layouts(contract: CacheContract) -> Iterator[CacheLayout]:
    """Those that the same buffers could be taken for."""
    own = contract.scheme.layout
    names = [buffer.name for buffer in CACHE_LAYOUTS[own.name].buffers]
    for other in CACHE_LAYOUTS.values():
        is_alike = other.fields == CACHE_LAYOUTS[own.name].fields and other.name != own.name
        if is_alike and [buffer.name for buffer in other.buffers] == names:
            yield replace(
                other, fields=own.fields, buffers=other.buffers + own.buffers[len(names) :]
            )


def _layout_suspects(contract: CacheContract) -> Iterator[Suspect]:
    for other in _other_layouts(contract):
        text = f"it takes the cache to be laid out as {other.name}: {other.summary}"
        yield convention("layout", other.name, text, replace(contract, layout=other))


def _given_scale_suspects(contract: CacheContract) -> Iterator[Suspect]:
    names = contract.scheme.given_scales

    def each_scale(change: Callable[[Array], Array]) -> Callable[[Inputs], Inputs]:
        return lambda inputs: inputs | {name: np.asarray(change(inputs[name])) for name in names}

    def taking(*sources: str) -> Callable[[Inputs], Inputs]:
        return lambda inputs: inputs | {n: inputs[s] for n, s in zip(names, sources, strict=True)}

    listed = " and ".join(names)
    faults = {
        "tensor-scale-inverted": (
            f"it takes the reciprocal of {listed}",
            each_scale(np.reciprocal),
        ),
        "tensor-scale-ignored": (f"it ignores {listed}", each_scale(np.ones_like)),
    }
    if len(names) == 2:
        faults["k-scale-for-v"] = "it uses k_scale for v too", taking(names[0], names[0])
        faults["v-scale-for-k"] = "it uses v_scale for k too", taking(names[1], names[1])
        faults["scales-swapped"] = "it uses k_scale for v, and v_scale for k", taking(*names[::-1])
    if contract.scheme.per_head:
        first = each_scale(lambda scales: np.broadcast_to(scales[:1], scales.shape))
        faults["first-head-scale"] = "it uses the first head's scale for every head", first
    for cause, (text, prepare) in faults.items() if names else ():
        yield Suspect(cause, "tensor scale", text, contract, prepare)


def _writing_suspects(contract: Write) -> Iterator[Suspect]:
    options, recipe = contract.options, contract.quantizer.recipe
    if len(contract.layout.values) == 2 and contract.layout.has_heads:
        text = "it writes k where v belongs, and v where k belongs"
        yield Suspect(
            "k-and-v-swapped", "input", text, contract, lambda i: i | {"k": i["v"], "v": i["k"]}
        )
    if not contract.scheme.recipe:
        return
    if recipe.element_type.bits == 4:
        text = "the even element of each pair is in the high nibble"
        yield Suspect("nibbles-swapped", "input", text, contract, _pairs_swapped)
    if recipe.static:
        divisions = {ANY: "it does not divide by the scale as declared, which moves near-ties"}
        divisions["rounded"] = "it divides in the input's dtype, and so rounds twice"
        for name, text in divisions.items():
            divided = contract.quantizer.with_fields(scaled=DIVISIONS.get(name, DIVISIONS["exact"]))
            changed = replace(contract.with_options(division=name), quantizer=divided)
            if name != options.division:
                yield replace(convention("division", name, text, changed), aspect="scaled")
        for limit in (each for each in _OTHER_LIMITS if each < recipe.element_type.max_value):
            text = f"it clamps at {limit}, which is another FP8 format's limit"
            clamped = contract.quantizer.with_fields(limit=limit)
            yield _within(contract, Suspect(f"clamped-at-{limit}", "limit", text, clamped))
    for suspect in quantize_suspects(contract.quantizer):
        if suspect.aspect not in _NOT_OURS and suspect.declare.keys() <= options.values().keys():
            yield _within(contract, suspect)
    for other in (CACHE_RECIPES | RECIPES).values() if not recipe.static else ():
        is_alike = stored_as(other) == stored_as(recipe) and suits_a_cache(other)
        if is_alike and other.name != recipe.name and not other.ways:
            changed = replace(contract, quantizer=quantizer_for(other))
            yield convention("recipe", other.name, f"it follows {other.title}", changed)


def _pairs_swapped(inputs: Inputs) -> Inputs:
    return inputs | {n: inputs[n][..., np.arange(inputs[n].shape[-1]) ^ 1] for n in ("k", "v")}


def _rope_suspects(contract: Write) -> Iterator[Suspect]:
    if not (rope := contract.options.rope):
        return
    (other,) = PAIRINGS.keys() - {rope}
    yield other_option(contract, "rope", other, f"RoPE pairs the elements {PAIRINGS[other]}")
    for rounding, text in ROPE_ROUNDINGS.items():
        if contract.options.rope_rounding not in (ANY, rounding):
            yield other_option(contract, "rope_rounding", rounding, text)

    def in_table(change: Callable[..., Any]) -> Callable[[Inputs], Inputs]:
        return changing("cos_sin", lambda table: np.hstack(change(*np.hsplit(table, 2))))

    def through(dtype: str) -> Callable[[Inputs], Inputs]:
        return changing("cos_sin", lambda t: t.astype(FLOAT_DTYPES[dtype]).astype(t.dtype))

    def at(choose: Callable[[Inputs], Array]) -> Callable[[Inputs], Inputs]:
        return lambda inputs: inputs | {"positions": choose(inputs) % len(inputs["cos_sin"])}

    tables = {
        "rope-backwards": ("RoPE turns the other way", in_table(lambda c, s: (c, -s))),
        "rope-left-out": (
            "it does not apply RoPE",
            in_table(lambda c, s: (c * 0 + 1, np.abs(s) * 0)),
        ),
        "cos-and-sin-swapped": ("it takes the sines to come first", in_table(lambda c, s: (s, c))),
        "table-interleaved": (
            "it takes the table's cosines and sines to alternate",
            changing("cos_sin", lambda table: np.hstack([table[:, 0::2], table[:, 1::2]])),
        ),
        **{
            f"table-in-{dtype}": (f"the cosines and sines are rounded to {dtype}", through(dtype))
            for dtype in SIXTEEN_BITS.values()
        },
    }
    places = {
        "next-position": ("the position after its own", at(lambda i: i["positions"] + 1)),
        "previous-position": ("the position before its own", at(lambda i: i["positions"] - 1)),
        "index-as-position": ("its place in the batch", at(lambda i: np.arange(len(i["slots"])))),
        "slot-as-position": ("its slot", at(lambda i: i["slots"])),
    }
    for cause, (text, prepare) in tables.items():
        yield Suspect(cause, "table", text, contract, prepare)
    for cause, (text, prepare) in places.items():
        yield Suspect(cause, "positions", f"RoPE turns each token by {text}", contract, prepare)


def _reading_suspects(contract: Reading) -> Iterator[Suspect]:
    def fault(cause: str, text: str, **changes: Any) -> Suspect:
        return Suspect(cause, next(iter(changes)), text, replace(contract, **changes))

    for other in _other_layouts(contract) if isinstance(contract, Write) else ():
        text = f"the reader alone takes the cache to be laid out as {other.name}"
        yield fault(f"read-as-{other.name}", text, layout_as_read=other)
    text = f"the result is truncated to {contract.options.out_dtype}, not rounded"
    yield fault("result-truncated", text, narrowing="toward_zero")
    if not (recipe := contract.scheme.recipe):
        return
    for format in (each for each in same_size(recipe.element_type) if each.signed):
        text = f"it reads the cache's {recipe.element_type.name} codes as {format.name}"
        yield fault(f"read-as-{format.name}", text, element_as_read=format)
    scales = {
        "scale-truncated": ("truncates each scale to a power of two", "pow2_down(scale)"),
        **{
            f"scale-in-{dtype}": (f"rounds each scale to {dtype}", f"{function}(scale)")
            for function, dtype in SIXTEEN_BITS.items()
        },
    }
    if isinstance(contract, Write) or not recipe.static:
        scales["scale-divides"] = "divides by the scale", "1 / scale"
        scales["scale-left-out"] = "leaves the scale out", "scale * 0 + 1"
    for cause, (text, formula) in scales.items():
        yield fault(cause, f"the reader {text}", scale_as_read=formula)
