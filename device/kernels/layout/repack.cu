// Move [experts, rows, columns] bytes into a layout whose digits are powers of two, and back.
// Such a layout only permutes the bits of an element's index; `Tile`, from tiles.py, says how.
//
// A block moves one tile, in vectors of 16 bytes on both sides. Each thread holds the vectors of
// the array that make up some whole words of the buffer, and shared memory sorts those words.
// Every map of `Tile` is linear in the bits of its argument, which is turn * kThreads + thread.
#include "../common/layouts.cuh"
#include "../common/runs.cuh"

constexpr int kVectorBytes = 16;
using Vector = Piece<uint8, kVectorBytes>;

// Four bytes of `words`: those at place(first), ..., place(first + 3).
template <class Place>
BITPARITY_INLINE uint32 gather(const uint32* words, Place place, int first) {
  const int a = place(first), b = place(first + 1), c = place(first + 2), d = place(first + 3);
  const uint32 low = a % 4 | (b % 4 + 4) << 4, high = c % 4 | (d % 4 + 4) << 4;
  if (a / 4 == c / 4) return __byte_perm(words[a / 4], words[b / 4], low | high << 8);
  if (a / 4 == b / 4) return __byte_perm(words[a / 4], words[c / 4], (low | high << 8) ^ 0x440);
  return __byte_perm(__byte_perm(words[a / 4], words[b / 4], low),
                     __byte_perm(words[c / 4], words[d / 4], high), 0x5410);
}

// A word of fields is split into planes: plane p has the p-th field of each of its four bytes.
template <class Tile>
struct Fields {
  static constexpr int bits = Tile::bits, planes = 8 / bits;
  static constexpr uint32 mask = (1u << bits) - 1, ones = 0xFFFFFFFFu / mask;

  static BITPARITY_INLINE int shift(int plane) {
    return bits * (Tile::high_first ? planes - 1 - plane : plane);
  }

  // Adds to every field, with no carry into the next.
  static BITPARITY_INLINE uint32 plus(uint32 word, int amount) {
    const uint32 tops = ones << (bits - 1), added = (amount & mask) * ones;
    return ((word & ~tops) + (added & ~tops)) ^ ((word ^ added) & tops);
  }

  static BITPARITY_INLINE uint32 placed(uint32 codes, int plane) {
    return (codes & mask * 0x01010101u) << shift(plane);
  }

  static BITPARITY_INLINE uint32 codes(uint32 word, int plane) {
    const uint32 fields = word >> shift(plane) & mask * 0x01010101u;
    const uint32 signs = Tile::is_signed ? fields & 0x01010101u << (bits - 1) : 0;
    return fields + signs * ((0xFF - mask) >> (bits - 1));
  }
};

// Where this block's tile lies in the array and in the buffer.
template <class Tile>
struct Window {
  static constexpr int array_vectors = Tile::rows * Tile::columns / (kThreads * kVectorBytes);
  static constexpr int buffer_vectors = array_vectors * Tile::bits / 8;
  const typename Tile::Buffer layout;
  const int64 rows, columns;
  int64 expert, top, left;

  BITPARITY_INLINE Window(int64 rows, int64 columns, uint32 tiles_down, uint32 tiles_across)
      : layout(rows, columns), rows(rows), columns(columns) {
    const uint32 band = blockIdx.x / tiles_across;
    expert = band / tiles_down;
    top = int64(band % tiles_down) * Tile::rows;
    left = int64(blockIdx.x % tiles_across) * Tile::columns;
  }

  // Calls each(turn, offset, count, aligned) for this thread's vectors, `count` bytes of each.
  template <class Each>
  BITPARITY_INLINE void in_array(Each each) const {
    const int64 row = top + Tile::array_row(threadIdx.x);
    const int64 column = left + Tile::array_column(threadIdx.x);
    const int64 first = (expert * rows + row) * columns + column;
    const auto visit = [&](bool aligned) {
#pragma unroll
      for (int turn = 0; turn < array_vectors; ++turn) {
        const int down = Tile::array_row(turn * kThreads), on = Tile::array_column(turn * kThreads);
        const int count = aligned ? (column + on < columns ? kVectorBytes : 0)
                                  : count_before<kVectorBytes>(column + on, columns);
        if (row + down < rows && count) each(turn, first + down * columns + on, count, aligned);
      }
    };
    if (columns % kVectorBytes == 0) visit(true);
    else visit(false);
  }

  // Calls each(turn, index) for this thread's vectors. The launcher sees that none is cut short.
  template <class Each>
  BITPARITY_INLINE void in_buffer(Each each) const {
    constexpr int kElements = 8 * kVectorBytes / Tile::bits;
    const uint64 row = top + Tile::buffer_row(threadIdx.x);
    const uint64 column = left + Tile::buffer_column(threadIdx.x);
    const uint64 first = layout.offset(expert, row, column) / kElements;
#pragma unroll
    for (int turn = 0; turn < buffer_vectors; ++turn) {
      const int down = Tile::buffer_row(turn * kThreads), on = Tile::buffer_column(turn * kThreads);
      if (row + down < layout.padded[0] && column + on < layout.padded[1]) {
        each(turn, first + layout.offset(0, down, on) / kElements);
      }
    }
  }

  // Where shared memory keeps this thread's n-th word, as each side counts them.
  static BITPARITY_INLINE uint32 array_slot(int n) {
    return Tile::array_slot(threadIdx.x) ^ Tile::array_slot(n * kThreads);
  }
  static BITPARITY_INLINE uint32 buffer_slot(int n) {
    return Tile::buffer_slot(threadIdx.x) ^ Tile::buffer_slot(n * kThreads);
  }
};

template <class Tile>
__global__ void __launch_bounds__(kThreads) pack_tiles(
    const uint8* __restrict__ array, Vector* __restrict__ buffer, int64 rows, int64 columns,
    int64 tiles_down, int64 tiles_across) {
  using F = Fields<Tile>;
  using W = Window<Tile>;
  constexpr int kWords = 4 * W::buffer_vectors;
  __shared__ uint32 sorted[kWords * kThreads];
  const W window(rows, columns, tiles_down, tiles_across);

  uint32 held[4 * W::array_vectors] = {};
  window.in_array([&](int turn, int64 offset, int count, bool aligned) {
    const Vector vector = load_run<kVectorBytes>(array + offset, count, aligned);
#pragma unroll
    for (int i = 0; i < 4; ++i) held[4 * turn + i] = vector.words[i];
  });
#pragma unroll
  for (int n = 0; n < kWords; ++n) {
    uint32 word = 0;
#pragma unroll
    for (int plane = 0; plane < F::planes; ++plane) {
      const auto place = [](int byte) { return Tile::place_in_array(byte); };
      word |= F::placed(gather(held, place, 4 * (n * F::planes + plane)), plane);
    }
    sorted[W::array_slot(n)] = F::plus(word, Tile::offset);
  }
  __syncthreads();
  window.in_buffer([&](int turn, uint64 index) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.words[i] = sorted[W::buffer_slot(4 * turn + i)];
    buffer[index] = vector;
  });
}

template <class Tile>
__global__ void __launch_bounds__(kThreads) unpack_tiles(
    uint8* __restrict__ array, const Vector* __restrict__ buffer, int64 rows, int64 columns,
    int64 tiles_down, int64 tiles_across) {
  using F = Fields<Tile>;
  using W = Window<Tile>;
  constexpr int kWords = 4 * W::buffer_vectors;
  __shared__ uint32 sorted[kWords * kThreads];
  const W window(rows, columns, tiles_down, tiles_across);

  Vector loaded[W::buffer_vectors] = {};
  window.in_buffer([&](int turn, uint64 index) { loaded[turn] = buffer[index]; });
#pragma unroll
  for (int n = 0; n < kWords; ++n) sorted[W::buffer_slot(n)] = loaded[n / 4].words[n % 4];
  __syncthreads();

  uint32 planes[kWords * F::planes];
#pragma unroll
  for (int n = 0; n < kWords; ++n) {
    const uint32 word = F::plus(sorted[W::array_slot(n)], -Tile::offset);
#pragma unroll
    for (int plane = 0; plane < F::planes; ++plane) {
      planes[n * F::planes + plane] = F::codes(word, plane);
    }
  }
  window.in_array([&](int turn, int64 offset, int count, bool aligned) {
    const auto place = [](int byte) { return Tile::place_in_planes(byte); };
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.words[i] = gather(planes, place, 4 * (4 * turn + i));
    store_run(array + offset, count, aligned, vector);
  });
}
