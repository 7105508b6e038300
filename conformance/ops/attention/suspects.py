"""Known faults of attention: in its pages, heads, masks, scales and softmax."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_nan
from bitparity.conformance.core.codes import is_nan
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.attention.batch import Batch, Request
from bitparity.conformance.ops.attention.contract import Edit, PagedAttention
from bitparity.conformance.ops.attention.options import FP8_FORMATS
from bitparity.conformance.ops.suspects import changing, other_option
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, round_up
from bitparity.reference.base.counting import counted
from bitparity.reference.caches.attention import Attention

LEAK = "unused-slots-leak"

_TILES = (32, 64, 128)
_KEY_LIMITS = tuple(1 << power for power in range(7, 18))
_TABLE_WIDTHS = (32, 64, 128, 256)
_SPLITS = (2, 3, 4, 8, 16)

# From a sequence's sizes, its page size and each row's first key and end, to those of a fault.
Spanning = Callable[[Request, int, Array, Array], tuple[Array, Array]]


@dataclass(frozen=True, kw_only=True)
class _Leaking(PagedAttention):
    """A NaN anywhere in the pages that a sequence's table names may reach its outputs."""

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        clean, is_reached = self._without_nan(inputs)
        for each in super().allowed(clean, observed):
            yield each.also(is_reached.reshape(-1, *[1] * (each.expected.ndim - 1)), any_nan)

    def allowed_in_row(self, inputs: Inputs, token: int, head: int) -> Iterator[Allowed]:
        clean, is_reached = self._without_nan(inputs)
        return (
            a.also(is_reached[token], any_nan) for a in super().allowed_in_row(clean, token, head)
        )

    def _without_nan(self, inputs: Inputs) -> tuple[Inputs, Array]:
        batch = Batch(self.options, inputs)
        cache, pages = batch.cache.copy(), batch.geometry.pages
        has_nan = np.zeros(pages, bool)
        for field in batch.layout.fields:
            codes = cache.read(field.name)
            nan = is_nan(field.format, codes)
            cache.write(field.name, np.where(nan, 0, codes))
            has_nan |= nan.reshape(pages, -1).any(axis=1)
        is_reached = has_nan.take(inputs["block_table"], mode="clip").any(axis=1)
        return inputs | cache.buffers, is_reached.repeat(np.diff(batch.starts))


def known_faults(contract: PagedAttention) -> Iterator[Suspect]:
    for find in (_of_pages, _of_cache, _of_heads, _of_masks, _of_scales, _of_softmax):
        yield from find(contract)


def _edited(contract: PagedAttention, edit: Edit) -> PagedAttention:
    return replace(contract, edits=(*contract.edits, edit))


def _of_pages(contract: PagedAttention) -> Iterator[Suspect]:
    def looking_up(id: str, text: str, look_up: Callable[[Array, Array, int], Array]) -> Suspect:
        def prepare(inputs: Inputs) -> Inputs:
            table, geometry = inputs["block_table"], Batch(contract.options, inputs).geometry
            pages = look_up(table, np.arange(table.shape[1]), geometry.page_size)
            return inputs | {"block_table": np.broadcast_to(pages, table.shape) % geometry.pages}

        return Suspect(id, "pages", text, contract, prepare)

    def once_for(tile: int, table: Array, places: Array, page_size: int) -> Array:
        further = places % max(tile // page_size, 1)
        return np.asarray(table[:, places - further] + further)

    def wrapped_at(count: int, table: Array, places: Array, page_size: int) -> Array:
        return np.asarray(table[:, places % count])

    yield looking_up(
        "block-table-ignored",
        "it reads page p of the cache in place of page block_table[sequence, p]",
        lambda table, places, page_size: places,
    )
    yield looking_up(
        "pages-assumed-adjacent",
        "it looks up a sequence's first page only, and reads the cache's next pages for the rest",
        lambda table, places, page_size: table[:, :1] + places,
    )
    for tile in _TILES:
        text = (
            f"it looks up one page for each tile of {tile} keys, and reads the cache's next pages "
            "in place of the tile's others"
        )
        yield looking_up("one-page-for-a-tile", text, partial(once_for, tile))
    for count in _TABLE_WIDTHS:
        text = f"it reads a sequence's page p % {count} in place of its page p"
        yield looking_up("block-table-wraps", text, partial(wrapped_at, count))
    yield looking_up(
        "first-sequences-pages",
        "every sequence reads the pages of sequence 0 in place of its own",
        lambda table, places, page_size: table[:1],
    )


def _of_cache(contract: PagedAttention) -> Iterator[Suspect]:
    options, leaking = contract.options, _Leaking(**_fields_of(contract))
    text = (
        "a NaN in an unused slot reaches the output, as when values are loaded without a mask and "
        "multiplied by a weight of zero"
    )
    yield Suspect(LEAK, "unused", text, leaking)

    def read_as(other: PagedAttention, inputs: Inputs) -> Inputs:
        batch = Batch(options, inputs)
        layout = other.options.cache_layout(batch.activations)
        shapes = layout.shapes(batch.geometry)
        return inputs | {
            b.name: inputs[b.name].view(str(layout.format_of(b).dtype)).reshape(shapes[b.name])
            for b in layout.buffers
        }

    own = FP8_FORMATS if options.format in FP8_FORMATS and not options.is_packed else ()
    for format in (each for each in own if each != options.format):
        other, text = leaking.with_options(format=format), f"{format} in place of {options.format}"
        text = f"it reads the cache's bytes as {text}"
        yield Suspect(f"cache-read-as-{format}", "format", text, other, partial(read_as, other))
    order, dot, rest = options.layout.partition(".")
    if swapped := {"nhd": "hnd", "hnd": "nhd"}.get(order):
        turned = contract.with_options(layout=swapped + dot + rest)
        text = f"it reads each page as {swapped.upper()} in place of {order.upper()}"
        yield Suspect(f"cache-read-as-{swapped}", "layout", text, turned, partial(read_as, turned))


def _fields_of(contract: PagedAttention) -> dict[str, Any]:
    return {name: getattr(contract, name) for name in contract.__dataclass_fields__}


def _of_heads(contract: PagedAttention) -> Iterator[Suspect]:
    def reading(choose: Callable[[Array, int], Array]) -> PagedAttention:
        def edit(batch: Batch, sequence: int, attention: Attention) -> Attention:
            heads, q, sinks = np.arange(batch.heads), attention.q, attention.sinks
            chosen = choose(heads, batch.geometry.heads)

            def apart(array: Array) -> Array:
                return batch.by_kv_head(batch.by_query(array), batch.heads)

            return replace(
                attention,
                q=q.heads(heads // batch.group)._replace(numbers=apart(q.numbers)),
                k=attention.k.heads(chosen),
                v=attention.v.heads(chosen),
                first=attention.first[:: batch.group],
                end=attention.end[:: batch.group],
                sinks=None if sinks is None else apart(sinks),
            )

        return _edited(contract, edit)

    text = "head h reads KV head h % kv_heads in place of h // (heads / kv_heads)"
    yield Suspect("kv-heads-interleaved", "heads", text, reading(np.mod))
    text = "every head reads KV head 0 in place of its own"
    yield Suspect("first-kv-head", "heads", text, reading(lambda heads, kv_heads: 0 * heads))


def _of_masks(contract: PagedAttention) -> Iterator[Suspect]:
    options = contract.options

    def seeing(id: str, text: str, span: Spanning, aspect: str = "mask") -> Suspect:
        def edit(batch: Batch, sequence: int, attention: Attention) -> Attention:
            request, keys = batch.requests[sequence], attention.k.numbers.shape[1]
            first, end = span(request, batch.geometry.page_size, attention.first, attention.end)
            return replace(attention, first=first.clip(0, keys), end=end.clip(0, keys))

        return Suspect(id, aspect, text, _edited(contract, edit))

    def moved(by: Callable[[Request, int], int]) -> Spanning:
        def span(request: Request, page_size: int, first: Array, end: Array) -> tuple[Array, Array]:
            end = end + by(request, page_size)
            return end - options.window if options.window else first, end

        return span

    def up_to(limit: Callable[[int, int], int]) -> Spanning:
        return lambda request, page, first, end: (first, np.minimum(end, limit(request.keys, page)))

    if options.causal:
        text = "its causal mask is aligned top left: query i ends at key i in place of its own key"
        yield seeing(
            "mask-top-left", text, moved(lambda request, _: request.queries - request.keys)
        )
        text = f"{text}, wherever a sequence has several queries"
        yield seeing(
            "mask-top-left", text, moved(lambda r, _: (r.queries - r.keys) * (r.queries > 1))
        )
        text = "each query also sees the key after its own"
        yield seeing("sees-next-key", text, lambda r, _, first, end: (first, end + (end < r.keys)))
    text = "it takes each sequence to have one key more, and so reads the slot after its last"
    yield seeing("length-plus-one", text, moved(lambda request, page_size: 1))
    text = "each query misses its last key"
    yield seeing("misses-last-key", text, lambda request, _, first, end: (first, end - 1))
    text = "it takes every last page to be full, and so reads the unused slots in it"
    yield seeing(
        "last-page-read-whole", text, moved(lambda r, page: round_up(r.keys, page) - r.keys)
    )
    text = "it drops the keys of a last page that is not full"
    yield seeing("last-page-dropped", text, up_to(lambda keys, page: keys - keys % page))
    text = "it drops a last page that is full, as when its length is taken modulo the page size"
    yield seeing(
        "full-last-page-dropped", text, moved(lambda r, page: -page * (r.keys % page == 0))
    )
    for tile in _TILES:
        text = f"it drops the keys of a last partial tile of {tile}"
        yield seeing("last-tile-dropped", text, up_to(partial(lambda t, n, _: n - n % t, tile)))
    for limit in _KEY_LIMITS:
        text = f"it drops every key past the first {limit:,}"
        yield seeing("later-keys-dropped", text, up_to(partial(lambda n, *_: n, limit)), "length")
    if window := options.window:
        for other in filter(None, (window + 1, window - 1)):
            text = (
                f"its window holds {counted(other, 'key')} in place of {window}, the query's own "
                "included"
            )
            yield other_option(contract, "window", other, text)
        text = "it ignores the window, and sees every earlier key"
        yield Suspect("window-ignored", "window", text, contract.with_options(window=None))
    else:
        text = "it has no causal mask" if options.causal else "it has a causal mask"
        yield other_option(contract, "causal", not options.causal, text)
    text = "each query misses its first key"
    yield seeing("misses-first-key", text, lambda request, _, first, end: (first + 1, end))


def _of_scales(contract: PagedAttention) -> Iterator[Suspect]:
    options = contract.options
    names = [name for name in contract.signature.input_names if name.endswith("_scale")][:-1]

    def changed(id: str, text: str, chosen: list[str], change: Callable[[Array], Array]) -> Suspect:
        def prepare(inputs: Inputs) -> Inputs:
            return inputs | {name: np.asarray(change(inputs[name]), np.float32) for name in chosen}

        return Suspect(id, "scales", text.format(" and ".join(chosen)), contract, prepare)

    for chosen in [*([name] for name in names), *[names] * (len(names) > 1)]:
        yield changed("scale-ignored", "it ignores {}", chosen, np.ones_like)
        yield changed("scale-inverted", "it divides by {}", chosen, np.reciprocal)
        yield changed("scale-applied-twice", "it applies {} twice", chosen, np.square)
        for dtype in ("bfloat16", "float16"):
            rounded = partial(np.ndarray.astype, dtype=FLOAT_DTYPES[dtype])
            yield changed("scale-rounded", f"it rounds {{}} to {dtype}", chosen, rounded)
        if options.scales == "head":
            text = "every head uses KV head 0's {} in place of its own"
            yield changed("first-heads-scale", text, chosen, lambda scales: 0 * scales + scales[0])
    for wrong, right in (("k_scale", "v_scale"), ("v_scale", "k_scale")) * ("v_scale" in names):
        text, copied = f"it uses {wrong} in place of {right}", partial(_copied, {right: wrong})
        yield Suspect("other-scale", right, text, contract, copied)
    if "v_scale" in names:
        swapped = partial(_copied, {"k_scale": "v_scale", "v_scale": "k_scale"})
        yield Suspect("scales-swapped", "scales", "it swaps k_scale and v_scale", contract, swapped)


def _copied(sources: dict[str, str], inputs: Inputs) -> Inputs:
    return inputs | {name: inputs[source] for name, source in sources.items()}


def _of_softmax(contract: PagedAttention) -> Iterator[Suspect]:
    options = contract.options

    def by_width(inputs: Inputs) -> Inputs:
        return inputs | {"softmax_scale": np.asarray(inputs["q"].shape[2] ** -0.5)}

    text = "it uses 1 / sqrt(head_dim) in place of softmax_scale"
    yield Suspect("softmax-scale-ignored", "softmax_scale", text, contract, by_width)
    for factor, text in (
        (math.log(2), "it takes exp2 of scores that it has not multiplied by log2(e)"),
        (1 / math.log(2), "it takes exp of scores that it has multiplied by log2(e)"),
    ):
        scaled = changing("softmax_scale", partial(np.multiply, np.float64(factor)))
        yield Suspect("wrong-base", "softmax_scale", text, contract, scaled)
    if options.softcap:
        uncapped = contract.with_options(softcap=None)
        yield Suspect("softcap-ignored", "softcap", "it ignores the soft cap", uncapped)
    if options.sinks:
        ignored = changing("sinks", lambda sinks: np.full_like(sinks, -np.inf))
        yield Suspect("sinks-ignored", "sinks", "it ignores the sinks", contract, ignored)
        for count in _SPLITS:
            text = f"it adds each sink {count} times, as when every split of the keys adds it"
            raised = changing("sinks", partial(np.add, np.float64(math.log(count))))
            yield Suspect("sink-in-every-split", "sinks", text, contract, raised)
    if options.lse:
        other = "log2" if options.lse == "ln" else "ln"
        yield other_option(contract, "lse", other, f"lse is {other} of the sum, not {options.lse}")
    if options.lse and options.sinks:
        text = f"lse {'leaves out' if options.sink_in_lse else 'includes'} the sink"
        yield other_option(contract, "sink_in_lse", not options.sink_in_lse, text)
    if options.lse and options.empty_rows:
        other = str(-float(options.empty_lse))
        yield other_option(contract, "empty_lse", other, f"lse is {other} where no key is seen")
    text = "it truncates the output in place of rounding it"
    yield Suspect("output-truncated", "rounding", text, replace(contract, rounding="toward_zero"))
