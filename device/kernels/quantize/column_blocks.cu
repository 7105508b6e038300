// Quantise and dequantise with blocks that run down the columns. All arrays are row-major.
//
//   x, values, codes      [rows, 8 * pieces_across]; two codes to a byte if kNibbles
//   scales, zero_points   [rows / block, 8 * pieces_across]
//   amaxes                like the scales, if Recipe::block is 0: a block is then a whole column
//                         of `block_rows`, and no tile holds parts of two
#include "elements.cuh"
#include "../common/extremes.cuh"

constexpr int kPiece = 8, kHeldRows = 8, kDecodedRows = 4;
constexpr int kTileColumns = 128, kAcross = kTileColumns / kPiece, kBands = kThreads / kAcross;

// A thread block takes kTurns rows for each band. `amaxes` starts as zeros.
template <class Input, class Recipe, int kTurns>
__global__ void __launch_bounds__(kThreads) column_amax(
    const Piece<typename Input::Code, kPiece>* x, int* __restrict__ amaxes,
    int64 block_rows, int64 pieces_across, int64 tiles_across, int64 tiles_down) {
  static_assert(Recipe::nonfinite != Nonfinite::skip_unless_all, "zero is the empty amax");
  __shared__ Piece<uint32, kPiece> shared[kBands][kAcross];
  const uint32 down = blockIdx.x / uint32(tiles_across), expert = down / uint32(tiles_down);
  const int64 top = int64(down % uint32(tiles_down)) * kBands * kTurns;
  const int64 left = int64(blockIdx.x % uint32(tiles_across)) * kAcross;
  const int band = threadIdx.x / kAcross, along = threadIdx.x % kAcross;

  // Threads past an edge redo the last piece, so that no load waits for a test.
  x += expert * block_rows * pieces_across + min(left + along, pieces_across - 1);
  await_earlier_kernels();
  float amax[kPiece] = {};
#pragma unroll 8
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto piece = x[min(top + turn * kBands + band, block_rows - 1) * pieces_across];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) amax[i] = widen_amax<Recipe>(amax[i], decode<Input>(piece[i]));
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) shared[band][along].words[i] = __float_as_uint(amax[i]);
  __syncthreads();

  const int column = threadIdx.x;
  if (column >= kTileColumns || left + column / kPiece >= pieces_across) return;
  uint32 bits = 0;  // Magnitudes order as their bits do, with NaN on top.
#pragma unroll
  for (int n = 0; n < kBands; ++n) {
    bits = max(bits, shared[n][column / kPiece].words[column % kPiece]);
  }
  atomicMax(amaxes + (expert * pieces_across + left) * kPiece + column, int(bits));
}

// Left to choose (0), the compiler spends so many registers on dividing that only two tiles fit.
template <class Input, class Recipe>
constexpr int resident_tiles = Recipe::divides_by_shared && Input::bits == 16 ? 3 : 0;

// A thread holds one piece of each row of a band. The bands of a block meet in shared memory.
// The recipe's `scaled` may use no value of the block but its scale, factor and zero point.
template <class Input, class Recipe, bool kNibbles>
__global__ void __launch_bounds__(kThreads, resident_tiles<Input, Recipe>) quantize_columns(
    const Piece<typename Input::Code, kPiece>* x,
    Piece<uint8, kNibbles ? kPiece / 2 : kPiece>* __restrict__ codes,
    typename Recipe::Scale::Code* __restrict__ scales,
    typename Recipe::ZeroPoint::Code* __restrict__ zero_points, int64 rows, int64 pieces_across,
    int64 tiles_across, const float* amaxes, int64 block_rows) {
  constexpr bool kWhole = Recipe::block == 0;
  static_assert(!(kWhole && Recipe::uses_extremes), "tiles share only their amax");
  constexpr int kBandsInBlock = kWhole ? kBands : Recipe::block / kHeldRows;
  constexpr Extreme kHighest = skips_nan<Recipe> ? Extreme::highest : Extreme::highest_or_nan;
  // Each band's lowest and highest; then each block's scale, factor and zero point.
  __shared__ Piece<uint32, kPiece> shared[3][kBands][kAcross];
  const auto at = [&](int which, int band, int column) -> uint32& {
    return shared[which][band][column / kPiece].words[column % kPiece];
  };
  // Whole columns go backwards, to start on what finding their amax left in the cache.
  const uint32 tile = kWhole ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int64 top = int64(tile / uint32(tiles_across)) * kBands * kHeldRows;
  const int64 left = int64(tile % uint32(tiles_across)) * kAcross;
  const int band = threadIdx.x / kAcross, along = threadIdx.x % kAcross;
  const bool inside = top + band * kHeldRows < rows && left + along < pieces_across;
  const int64 first = (top + band * kHeldRows) * pieces_across + left + along;

  await_earlier_kernels([&] {
#pragma unroll
    for (int row = 0; row < kHeldRows; ++row) {
      if (inside) prefetch_line(x + first + row * pieces_across);
    }
  });
  Piece<typename Input::Code, kPiece> held[kHeldRows];
#pragma unroll
  for (int row = 0; row < kHeldRows; ++row) held[row] = x[inside ? first + row * pieces_across : 0];
  if constexpr (!kWhole) {
    const auto lowest = extreme_piece<Input, Extreme::lowest>(held);
    const auto highest = extreme_piece<Input, kHighest>(held);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      shared[0][band][along].words[i] = __float_as_uint(decode<Input>(lowest[i]));
      shared[1][band][along].words[i] = __float_as_uint(decode<Input>(highest[i]));
    }
    __syncthreads();
  }

  const Variables start = starting_variables<Recipe, Input>(1);
#pragma unroll 1
  for (int task = threadIdx.x; task < kBands / kBandsInBlock * kTileColumns; task += kThreads) {
    const int own = task / kTileColumns * kBandsInBlock, column = task % kTileColumns;
    const int64 row = top + own * kHeldRows;
    if (row >= rows || left + column / kPiece >= pieces_across) continue;
    const int64 height = kWhole ? block_rows : Recipe::block;
    const int64 index = (row / height * pieces_across + left) * kPiece + column;
    Variables v = start;
    if constexpr (kWhole) {
      v.amax = amaxes[index];
    } else {
      v.lowest = __uint_as_float(at(0, own, column));
      v.highest = __uint_as_float(at(1, own, column));
#pragma unroll
      for (int n = 1; n < kBandsInBlock; ++n) {
        v.lowest = fminf(v.lowest, __uint_as_float(at(0, own + n, column)));
        v.highest = extreme<kHighest>(v.highest, __uint_as_float(at(1, own + n, column)));
      }
      v.amax = widen_amax<Recipe>(widen_amax<Recipe>(empty_amax<Recipe>(), v.lowest), v.highest);
      if (is_nan(v.amax)) v.lowest = quiet_nan();
    }
    const auto scale_code = choose_scale<Recipe>(v);
    const auto zero_point_code = choose_zero_point<Recipe>(v);
    if (!kWhole || row % height == 0) {
      scales[index] = scale_code;
      if (Recipe::has_zero_point) zero_points[index] = zero_point_code;
    }
    at(0, own, column) = __float_as_uint(v.scale);
    at(1, own, column) = __float_as_uint(Recipe::factor(v));
    at(2, own, column) = __float_as_uint(v.zero_point);
  }
  __syncthreads();

  if (!inside) return;
  const int own = band - band % kBandsInBlock;
  const auto scale = shared[0][own][along], factor = shared[1][own][along];
  const auto zero_point = shared[2][own][along];
#pragma unroll
  for (int row = 0; row < kHeldRows; ++row) {
    codes[first + row * pieces_across] = quantize_piece<Recipe, kNibbles, kPiece>([&](int i) {
      Variables v = with_x(start, decode<Input>(held[row][i]));
      v.scale = __uint_as_float(scale[i]);
      v.factor = __uint_as_float(factor[i]);
      v.zero_point = __uint_as_float(zero_point[i]);
      return v;
    });
  }
}

// A thread takes one piece of kDecodedRows rows, which lie in one block of `block_rows`.
template <class Output, class Recipe, bool kNibbles>
__global__ void __launch_bounds__(kThreads) dequantize_columns(
    const Piece<uint8, kNibbles ? kPiece / 2 : kPiece>* __restrict__ codes,
    const Piece<typename Recipe::Scale::Code, kPiece>* __restrict__ scales,
    const Piece<typename Recipe::ZeroPoint::Code, kPiece>* __restrict__ zero_points,
    Piece<typename Output::Code, kPiece>* __restrict__ values, int64 block_rows,
    int64 pieces_across, int64 blocks_across) {
  const uint32 band = blockIdx.x / uint32(blocks_across);
  const int64 along = int64(blockIdx.x % uint32(blocks_across)) * kThreads + threadIdx.x;
  if (along >= pieces_across) return;
  const int64 first = int64(band) * kDecodedRows * pieces_across + along;
  const int64 block = band / uint32(block_rows / kDecodedRows) * pieces_across + along;

  Piece<uint8, kNibbles ? kPiece / 2 : kPiece> loaded[kDecodedRows];
#pragma unroll
  for (int row = 0; row < kDecodedRows; ++row) loaded[row] = codes[first + row * pieces_across];
  const auto scale_codes = scales[block];
  Piece<typename Recipe::ZeroPoint::Code, kPiece> zero_point_codes = {};
  if (Recipe::has_zero_point) zero_point_codes = zero_points[block];

#pragma unroll
  for (int row = 0; row < kDecodedRows; ++row) {
    const auto value = [&](int i) {
      const uint8 code = kNibbles ? loaded[row].words[0] >> 4 * i & 15 : loaded[row][i];
      return decoded_element<Recipe, Output>(code, scale_codes[i], zero_point_codes[i], 1);
    };
    values[first + row * pieces_across] =
        encode_piece<Output, Rounding::nearest_even, false, kPiece>(value);
  }
}
