// Quantise with one scale for each cell: a row, a tile of Recipe::block_rows rows, or an expert.
//
//   x, codes       [experts, rows, columns], whole cells; columns is a multiple of kPiece
//   scales         one for each cell, row-major; null for a static recipe
//   zero_points    the same, if the recipe has them
//   amaxes         [experts] from tensor_scale.cu, if a cell is an expert and its amax matters
//
// A thread keeps `turns` pieces in registers, and kHeld at most. A block then holds a whole cell,
// unless kInParts.
#include "elements.cuh"
#include "../common/runs.cuh"

constexpr int kPiece = 8, kMostCellThreads = 1024;

// Magnitudes order as their bits do, so 16-bit ones are compared in pairs, without widening them.
template <class Input, class Recipe, int kHeld>
BITPARITY_INLINE float amax_of(const Piece<typename Input::Code, kPiece> (&held)[kHeld]) {
  if constexpr (Input::bits == 16) {
    uint32 pair = 0;
#pragma unroll
    for (int i = 0; i < kHeld * 4; ++i) {
      pair = __vmaxu2(pair, held[i / 4].words[i % 4] & 0x7FFF7FFF);
    }
    const float largest = decode<Input>(max(pair >> 16, pair & 0xFFFF));
    if (!is_nan(largest)) return largest;
  }
  float amax = 0.0f;
#pragma unroll
  for (int i = 0; i < kHeld * kPiece; ++i) {
    amax = widen_amax<Recipe>(amax, decode<Input>(held[i / kPiece][i % kPiece]));
  }
  return amax;
}

// Sets v.lowest and v.highest of the cell, after v.amax. `holds(turn)` is false of the filling.
template <class Input, int kHeld, class Holds>
BITPARITY_INLINE void find_extremes(const Piece<typename Input::Code, kPiece> (&held)[kHeld],
                                    Holds holds, Variables& v) {
  __shared__ float shared[2][32];
  float farthest[2] = {quiet_nan(), quiet_nan()};  // down, and up
#pragma unroll
  for (int i = 0; i < kHeld * kPiece; ++i) {
    if (!holds(i / kPiece)) break;
    const float value = decode<Input>(held[i / kPiece][i % kPiece]);
    farthest[0] = fmaxf(farthest[0], -value);
    farthest[1] = fmaxf(farthest[1], value);
  }
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  across_block(farthest, shared, blockDim.x, larger, quiet_nan());
  v.lowest = is_nan(v.amax) ? v.amax : -farthest[0];
  v.highest = is_nan(v.amax) ? v.amax : farthest[1];
}

template <class Input, class Recipe, bool kInParts, int kHeld>
__global__ void __launch_bounds__(kMostCellThreads) quantize_cells(
    const Piece<typename Input::Code, kPiece>* x, const float* amaxes,
    const float* tensor_scales, Piece<uint8, kPiece>* __restrict__ codes,
    typename Recipe::Scale::Code* __restrict__ scales, int* __restrict__ refused,
    int64 cells_in_expert, int64 cells_across, int64 pieces_in_cell, int64 parts_in_cell,
    int64 turns, typename Recipe::ZeroPoint::Code* __restrict__ zero_points) {
  static_assert(Recipe::nonfinite != Nonfinite::skip_unless_all, "zeros fill up the block");
  static_assert(!(kInParts && Recipe::uses_extremes), "parts share only their amax");
  // Parts go backwards, to start on what finding the amax left in the cache.
  const uint32 number = kInParts ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const uint32 cell = kInParts ? number / uint32(parts_in_cell) : number;
  const uint32 part = kInParts ? number % uint32(parts_in_cell) : 0;
  const uint32 expert = kInParts ? cell : cell / uint32(cells_in_expert);
  const int in_part = int(turns) * blockDim.x;
  const int64 before = int64(part) * in_part;
  const int count = min(pieces_in_cell - before, int64(in_part));

  int64 first = cell * pieces_in_cell + before + threadIdx.x, step = blockDim.x;
  if constexpr (Recipe::block_rows > 1) {
    constexpr int kAcross = Recipe::block / kPiece;
    const uint32 band = cell / uint32(cells_across), along = cell % uint32(cells_across);
    const int64 row = int64(band) * Recipe::block_rows + threadIdx.x / kAcross;
    first = (row * cells_across + along) * kAcross + threadIdx.x % kAcross;
    step *= cells_across;
  }
  const auto holds = [&](int turn) { return int(turn * blockDim.x + threadIdx.x) < count; };

  await_earlier_kernels([&] {
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (holds(turn)) prefetch_line(x + first + turn * step);
    }
  });
  Piece<typename Input::Code, kPiece> held[kHeld] = {};
#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    if (holds(turn)) held[turn] = x[first + turn * step];
  }

  Variables v = starting_variables<Recipe, Input>(
      Recipe::has_tensor_scale ? tensor_scales[expert] : 1);
  if constexpr (kInParts) v.amax = amaxes ? amaxes[cell] : 0.0f;
  else v.amax = amax_of_block(amax_of<Input, Recipe>(held));
  const float amax = v.amax;
  if constexpr (Recipe::uses_extremes) find_extremes<Input>(held, holds, v);
  const auto scale_code = choose_scale<Recipe>(v);
  const auto zero_point_code = choose_zero_point<Recipe>(v);
  v.factor = Recipe::factor(v);
  if (threadIdx.x == 0 && part == 0) {
    if (scales) scales[cell] = scale_code;
    if (Recipe::has_zero_point) zero_points[cell] = zero_point_code;
    if (is_refused(Recipe::nonfinite, Recipe::amax_limit, amax)) *refused = 1;
  }

#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    if (!holds(turn)) return;
    auto encoded = quantize_piece<Recipe, false, kPiece>(
        [&](int i) { return with_x(v, decode<Input>(held[turn][i])); });
    if (is_poisoned<Recipe>(amax)) encoded = {};
    codes[first + turn * step] = encoded;
  }
}
