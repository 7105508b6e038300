"""Each cache layout against offsets that are worked out from its source."""

import numpy as np
import pytest

from bitparity.reference import InputError
from bitparity.reference.caches.paging import Cache
from bitparity.reference.caches.record import Geometry
from bitparity.reference.caches.table import CACHE_LAYOUTS, cache_layout

P, B = 3, 8


def zeros(name, format="bf16"):
    layout = cache_layout(name).holding(format)
    return Cache.zeros(layout, Geometry(P, B, 2 if layout.has_heads else 1, layout.head_dim or 128))


# Of item 3 in the last head of token 6 on page 2: its buffer, that one's shape, and the byte.
WORKED = [
    ("nhd", "v", "v_cache", (P, B, 2, 128), 2 * (((2 * B + 6) * 2 + 1) * 128 + 3)),
    ("hnd", "k", "k_cache", (P, 2, B, 128), 2 * (((2 * 2 + 1) * B + 6) * 128 + 3)),
    ("nhd.kv_first", "v", "kv_cache", (2, P, B, 2, 128), 2 * (((5 * B + 6) * 2 + 1) * 128 + 3)),
    ("hnd.kv_first", "v", "kv_cache", (2, P, 2, B, 128), 2 * (((5 * 2 + 1) * B + 6) * 128 + 3)),
    ("nhd.kv_in_page", "k", "kv_cache", (P, 2, B, 2, 128), 2 * (((4 * B + 6) * 2 + 1) * 128 + 3)),
    ("hnd.kv_in_page", "k", "kv_cache", (P, 2, 2, B, 128), 2 * (((4 * 2 + 1) * B + 6) * 128 + 3)),
    ("split", "k", "k_cache", (P, 2, 16, B, 8), 2 * ((5 * 16 * B + 6) * 8 + 3)),
    ("split", "v", "v_cache", (P, 2, 128, B), 2 * ((5 * 128 + 3) * B + 6)),
    ("mla", "k_rope", "kv_cache", (P, B, 192), 2 * (22 * 192 + 128 + 3)),
    ("mla.apart", "k_rope", "k_rope_cache", (P, B, 64), 2 * (22 * 64 + 3)),
    ("mla.656", "latent_scales", "kv_cache", (P, B, 656), 22 * 656 + 512 + 4 * 3),
    ("mla.656", "k_rope", "kv_cache", (P, B, 656), 22 * 656 + 528 + 2 * 3),
    ("mla.584", "k_rope", "kv_cache", (P, B, 584), 2 * B * 584 + 6 * 576 + 448 + 2 * 3),
    ("mla.584", "latent_scales", "kv_cache", (P, B, 584), 2 * B * 584 + B * 576 + 6 * 8 + 3),
    ("indexer", "k", "k_cache", (P, B, 132), 2 * B * 132 + 6 * 128 + 3),
    ("nvfp4.nhd", "k_scales", "kv_cache", (P, 2, B, 2, 72), 4 * 1152 + 1024 + 13 * 8 + 3),
    ("nvfp4.hnd", "v", "kv_cache", (P, 2, 2, B, 72), 5 * 1152 + (B + 6) * 64 + 1),
    # With Q = 2, (t, s) = (6, 3) goes to (4 * (t // 4) + s // Q, 4 * (s % Q) + t % 4) = (5, 6).
    ("nvfp4.hnd.swizzled", "v_scales", "kv_cache", (P, 2, 2, B, 72), 5 * 1152 + 1024 + 13 * 8 + 6),
]


@pytest.mark.parametrize(("name", "field", "buffer", "shape", "byte"), WORKED)
def test_an_item_lies_where_its_source_puts_it(name, field, buffer, shape, byte):
    cache, slot = zeros(name), np.array([2 * B + 6])
    codes = cache.read(field, slot)
    codes[0, -1, 3] = 1
    cache.write(field, codes, slot)
    assert cache.buffers[buffer].shape == shape
    assert np.flatnonzero(cache.buffers[buffer].view(np.uint8)).tolist() == [byte]


def test_every_layout_has_a_worked_offset():
    assert {name for name, *_ in WORKED} == set(CACHE_LAYOUTS)


@pytest.mark.parametrize("format", ["bf16", "e4m3fn"])
@pytest.mark.parametrize("name", CACHE_LAYOUTS)
def test_the_fields_fill_the_buffers_without_overlap(name, format):
    cache, generator, written = zeros(name, format), np.random.default_rng(0), {}
    for field in cache.layout.fields:
        like = cache.read(field.name)
        top = (1 << field.format.bits) - 1
        written[field.name] = generator.integers(0, top, like.shape, like.dtype)
        cache.write(field.name, written[field.name])
    assert all(np.array_equal(cache.read(field), codes) for field, codes in written.items())
    bits = sum(codes.size * cache.layout.field(f).format.bits for f, codes in written.items())
    unused = P * B if name == "mla.584" else 0
    assert sum(each.nbytes for each in cache.buffers.values()) == bits // 8 + unused


def test_buffers_that_do_not_belong_together_are_refused():
    layout = cache_layout("split").holding("e4m3fn")
    with pytest.raises(InputError, match=r"v_cache has shape \[3, 2, 8, 32\], not \[3, 2, 32, 8\]"):
        layout.geometry_of({"k_cache": (3, 2, 2, 8, 16), "v_cache": (3, 2, 8, 32)})
    with pytest.raises(InputError, match="head_dim is 24, but split needs a multiple of 16"):
        Cache.zeros(layout, Geometry(3, 8, 2, 24))
