// Layouts as template parameters: index arithmetic between (row, column) and memory.
#pragma once

#include "formats.cuh"

// The part `index / kWeight % kSize` of the row (axis 0) or column (axis 1). Size 0 is unbounded.
template <int kAxis, int kWeight, int kSize>
struct Digit {};

struct Position {
  uint64 along[2];
};

// The digits are listed from the slowest in memory to the fastest.
template <int kTileRows, int kTileColumns, class... Digits>
class Layout {
 public:
  uint64 padded[2];

  BITPARITY_INLINE Layout(uint64 rows, uint64 columns)
      : padded{(rows + kTileRows - 1) / kTileRows * kTileRows,
               (columns + kTileColumns - 1) / kTileColumns * kTileColumns} {}

  // The number of elements that one expert's matrix takes up.
  BITPARITY_INLINE uint64 size() const { return padded[0] * padded[1]; }

  BITPARITY_INLINE uint64 offset(uint64 expert, uint64 row, uint64 column) const {
    const Position at{{row, column}};
    uint64 index = expert;
    ((index = index * extent(Digits{}) + value(Digits{}, at)), ...);
    return index;
  }

 private:
  template <int kAxis, int kWeight, int kSize>
  BITPARITY_INLINE uint64 extent(Digit<kAxis, kWeight, kSize>) const {
    return kSize ? kSize : padded[kAxis] / kWeight;
  }

  template <int kAxis, int kWeight, int kSize>
  static BITPARITY_INLINE uint64 value(Digit<kAxis, kWeight, kSize>, Position at) {
    if constexpr (kSize == 0) return at.along[kAxis] / kWeight;
    else return at.along[kAxis] / kWeight % kSize;
  }
};

using RowMajor = Layout<1, 1, Digit<0, 1, 0>, Digit<1, 1, 0>>;

// Division by a number known at launch. With inverse = 2**63 / divisor + 1 it is exact while
// n * divisor < 2**63, and several times cheaper than a 64-bit division.
BITPARITY_INLINE uint64 divide(uint64 n, uint64 inverse) { return __umul64hi(2 * n, inverse); }

// Where each block's scale goes, for blocks numbered in row-major order over all experts.
template <class ScaleLayout>
struct ScaleMatrix {
  uint64 rows, columns, rows_inverse, columns_inverse;

  BITPARITY_INLINE uint64 expert_of(uint64 block) const {
    return divide(divide(block, columns_inverse), rows_inverse);
  }

  template <bool kExperts>
  BITPARITY_INLINE uint64 offset_of(uint64 block) const {
    if constexpr (same<ScaleLayout, RowMajor>) return block;
    const uint64 row = divide(block, columns_inverse);
    const uint64 expert = kExperts ? expert_of(block) : 0;
    return ScaleLayout(rows, columns).offset(expert, row - expert * rows, block - row * columns);
  }

  // Zeroes the padding, with the work spread over the whole grid.
  template <class T>
  BITPARITY_INLINE void clear_padding(T* scales, uint64 experts) const {
    const ScaleLayout layout(rows, columns);
    if (layout.padded[0] == rows && layout.padded[1] == columns) return;
    const uint64 extra_columns = layout.padded[1] - columns;
    const uint64 beside = rows * extra_columns, each = layout.size() - rows * columns;
    const uint64 stride = uint64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x; i < experts * each;
         i += stride) {
      const uint64 at = i % each;
      const bool below = at >= beside;
      const uint64 width = below ? layout.padded[1] : extra_columns, n = below ? at - beside : at;
      scales[layout.offset(i / each, n / width + (below ? rows : 0),
                           n % width + (below ? 0 : columns))] = 0;
    }
  }
};
