// Move [experts, rows, columns] items into any layout, and back. Each expert is padded alone,
// and padding is written as zero. A layout of bit fields holds one byte per item when unpacked.
#include "layouts.cuh"
#include "pieces.cuh"

// One thread per item of the buffer, which is a byte for a layout of bit fields.
template <class Item, class L>
__global__ void __launch_bounds__(kThreads) pack(
    const Item* __restrict__ array, Item* __restrict__ buffer, int64 rows, int64 columns,
    int64 buffer_size) {
  const int64 index = piece_index();
  if (index >= buffer_size) return;
  const L layout(rows, columns);
  const auto element = [&](uint64 offset) {
    const uint64 expert = offset / layout.size();
    const Position at = layout.locate(offset % layout.size());
    const bool inside = at.along[0] < rows && at.along[1] < columns;
    return inside ? array[(expert * rows + at.along[0]) * columns + at.along[1]] : Item(0);
  };
  if constexpr (L::bits == 0) {
    buffer[index] = element(index);
  } else {
    // Gather the fields that touch this byte into a window of three bytes around it.
    uint32 window = 0;
    for (int64 field = 8 * index / L::bits; field * L::bits < 8 * index + 8; ++field) {
      const int start = int(field * L::bits - 8 * index) + 8;
      const uint32 code = element(field) & ((1u << L::bits) - 1);
      window |= code << (L::high_first ? 24 - L::bits - start : start);
    }
    buffer[index] = Item(window >> 8);
  }
}

// One thread per element of the array.
template <class Item, class L>
__global__ void __launch_bounds__(kThreads) unpack_buffer(
    const Item* __restrict__ buffer, Item* __restrict__ array, int64 rows, int64 columns,
    int64 count) {
  const int64 index = piece_index();
  if (index >= count) return;
  const int64 row = index / columns;
  const uint64 offset = L(rows, columns).offset(row / rows, row % rows, index % columns);
  if constexpr (L::bits == 0) {
    array[index] = buffer[offset];
  } else {
    const uint64 byte = offset * L::bits / 8;
    const int start = offset * L::bits % 8;
    const uint32 first = buffer[byte], second = start + L::bits > 8 ? buffer[byte + 1] : 0;
    const uint32 field = L::high_first ? (first << 8 | second) >> (16 - L::bits - start)
                                       : (second << 8 | first) >> start;
    array[index] = field & ((1u << L::bits) - 1);
  }
}
