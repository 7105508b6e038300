"""Moving codes into the buffers of a cache, and out of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bitparity.reference.base.arrays import Array
from bitparity.reference.caches.record import CacheLayout, Field, Geometry, Place


class Cache:
    """The buffers of one cache, by name. They are not copied unless they are strided.

    A slot is `page * page_size + offset`. Codes are [slots, heads, width], one to an element.
    """

    def __init__(self, layout: CacheLayout, buffers: Mapping[str, Array]) -> None:
        self.layout = layout
        self.buffers = {b.name: np.ascontiguousarray(buffers[b.name]) for b in layout.buffers}
        self.geometry = layout.geometry_of({name: b.shape for name, b in self.buffers.items()})

    @staticmethod
    def zeros(layout: CacheLayout, geometry: Geometry) -> "Cache":
        """Each buffer comes in its format's dtype, such as float8_e4m3fn."""
        layout.require(geometry)
        shapes = layout.shapes(geometry)
        buffers = {
            b.name: np.zeros(shapes[b.name], layout.format_of(b).dtype) for b in layout.buffers
        }
        return Cache(layout, buffers)

    @property
    def slots(self) -> int:
        return self.geometry.pages * self.geometry.page_size

    def copy(self) -> "Cache":
        return Cache(self.layout, {name: each.copy() for name, each in self.buffers.items()})

    def read(self, name: str, slots: Array | None = None) -> Array:
        """The codes of a field at some slots, or at all."""
        field, place = self.layout.field(name), self.layout.places(self.geometry)[name]
        view = self._view(field, place)
        items = view if slots is None else view[self._digits(place, slots)]
        count = self.slots if slots is None else len(slots)
        items = items.reshape(count, self.geometry.heads, field.items(self.geometry.head_dim))
        if field.format.bits == 4:
            pairs = np.stack([items & 15, items >> 4], axis=-1)
            return pairs.reshape(*items.shape[:-1], 2 * items.shape[-1])
        return items.view(field.format.code_dtype)

    def at_tokens(self, name: str, slots: Array, is_token: Array) -> Array:
        """As `read`, with zeros for the padding."""
        found = self.read(name, slots[is_token])
        codes = np.zeros((len(slots), *found.shape[1:]), found.dtype)
        codes[is_token] = found
        return codes

    def write(self, name: str, codes: Array, slots: Array | None = None) -> None:
        field, place = self.layout.field(name), self.layout.places(self.geometry)[name]
        view = self._view(field, place)
        items = codes.view(view.dtype)
        if field.format.bits == 4:
            items = items[..., 0::2] | items[..., 1::2] << 4
        if slots is None:
            view[...] = items.reshape(view.shape)
        else:
            view[self._digits(place, slots)] = items.reshape(len(slots), *view.shape[3:])

    def _view(self, field: Field, place: Place) -> Array:
        dtype, memory = np.dtype(f"u{field.item_bytes}"), self.buffers[place.buffer]
        if not memory.size:
            return np.zeros(place.sizes, dtype)
        return np.ndarray(place.sizes, dtype, memory.view(np.uint8), place.offset, place.strides)

    def _digits(self, place: Place, slots: Array) -> tuple[Any, ...]:
        page, offset = np.divmod(slots, max(self.geometry.page_size, 1))
        return (page, *np.divmod(offset, place.sizes[2]))
