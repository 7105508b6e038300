// Quantise with one scale for each cell: a row, a tile of Recipe::block_rows rows, or an expert.
//
//   x, codes       [experts, rows, columns], whole cells; columns is a multiple of kPiece
//   scales         one for each cell, row-major; null for a static recipe
//   amaxes         [experts] from tensor_scale.cu, if a cell is an expert and its amax matters
//
// A block keeps kHeld pieces a thread in registers. That is a whole cell, unless kInParts.
#include "elements.cuh"
#include "recipes.cuh"
#include "runs.cuh"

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

template <class Input, class Recipe, bool kInParts, int kHeld>
__global__ void __launch_bounds__(kMostCellThreads) quantize_cells(
    const Piece<typename Input::Code, kPiece>* __restrict__ x, const float* __restrict__ amaxes,
    const float* __restrict__ tensor_scales, Piece<uint8, kPiece>* __restrict__ codes,
    typename Recipe::Scale::Code* __restrict__ scales, int* __restrict__ refused,
    int64 cells_in_expert, int64 cells_across, int64 pieces_in_cell, int64 parts_in_cell) {
  static_assert(Recipe::nonfinite != Nonfinite::skip_unless_all, "zeros fill up the block");
  // Parts go backwards, to start on what finding the amax left in the cache.
  const uint32 number = kInParts ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const uint32 cell = kInParts ? number / uint32(parts_in_cell) : number;
  const uint32 part = kInParts ? number % uint32(parts_in_cell) : 0;
  const int64 before = int64(part) * kHeld * blockDim.x;
  const int count = min(pieces_in_cell - before, int64(kHeld * blockDim.x));

  int64 first = cell * pieces_in_cell + before + threadIdx.x, step = blockDim.x;
  if constexpr (Recipe::block_rows > 1) {
    constexpr int kAcross = Recipe::block / kPiece;
    const uint32 band = cell / uint32(cells_across), along = cell % uint32(cells_across);
    const int64 row = int64(band) * Recipe::block_rows + threadIdx.x / kAcross;
    first = (row * cells_across + along) * kAcross + threadIdx.x % kAcross;
    step *= cells_across;
  }
  const auto holds = [&](int turn) { return int(turn * blockDim.x + threadIdx.x) < count; };

  Piece<typename Input::Code, kPiece> held[kHeld] = {};
#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    if (holds(turn)) held[turn] = x[first + turn * step];
  }

  float amax[1] = {};
  if constexpr (kInParts) {
    if (amaxes) amax[0] = amaxes[cell];
  } else {
    __shared__ float shared[1][32];
    amax[0] = amax_of<Input, Recipe>(held);
    const auto widen = [](float a, float b) { return widen_amax<Recipe>(a, b); };
    across_block(amax, shared, blockDim.x, widen);
  }
  Variables v = starting_variables<Recipe, Input>(
      Recipe::has_tensor_scale ? tensor_scales[cell / uint32(cells_in_expert)] : 1);
  v.amax = amax[0];
  const auto scale_code = choose_scale<Recipe>(v);
  v.factor = Recipe::factor(v);
  if (threadIdx.x == 0 && part == 0) {
    if (scales) scales[cell] = scale_code;
    if (is_refused(Recipe::nonfinite, Recipe::amax_limit, amax[0])) *refused = 1;
  }

#pragma unroll
  for (int turn = 0; turn < kHeld; ++turn) {
    if (!holds(turn)) return;
    float scaled[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      scaled[i] = scaled_element<Recipe>(v, decode<Input>(held[turn][i]));
    }
    auto encoded = encode_elements<Recipe, false>(scaled);
    if (Recipe::nonfinite == Nonfinite::poison && !is_finite_magnitude(amax[0])) encoded = {};
    codes[first + turn * step] = encoded;
  }
}
