// Quantise rows in blocks that share a scale: the MX family, NVFP4 and their kin.
//
//   x              [experts, rows, columns]   16-byte aligned; columns is a multiple of the block
//   codes          the same shape, a byte each; or two to a byte, even column low, if kNibbles
//   scales         [experts, rows, columns / block] in ScaleLayout, padding zeroed
//   zero_points    laid out like the scales, if the recipe has them
//   tensor_scales  [experts], if the recipe has them
//   refused        set to 1 if the recipe refuses some value of x
//   random_bits    like x, with `random_width` bits in each, for stochastic rounding
//
// A thread takes kPiece elements in each of its `turns`, which are kTurns at most. A longer block,
// or a tile with a piece in each of its rows, spans neighbouring lanes. `rows` counts those of the
// scales.
// Build without fast math: flushing subnormals changes the smallest blocks.
#include "elements.cuh"
#include "../common/layouts.cuh"

// The block's first value of magnitude `amax`, or NaN if it has none.
template <int kLanes, int kPiece>
BITPARITY_INLINE float peak_of(const float (&values)[kPiece], float amax) {
  float peak = quiet_nan();
#pragma unroll
  for (int i = kPiece - 1; i >= 0; --i) peak = fabsf(values[i]) == amax ? values[i] : peak;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float other = __shfl_xor_sync(kWholeWarp, peak, distance);
    if (is_nan(peak) || (threadIdx.x & distance && !is_nan(other))) peak = other;
  }
  return peak;
}

template <class Input, class Recipe, class ScaleLayout, bool kNibbles, bool kExperts, int kPiece,
          int kTurns>
__global__ void __launch_bounds__(kThreads) quantize(
    const typename Input::Code* x, const float* tensor_scales,
    uint8* __restrict__ codes, typename Recipe::Scale::Code* __restrict__ scales,
    typename Recipe::ZeroPoint::Code* __restrict__ zero_points, int* __restrict__ refused,
    uint64 experts, uint64 rows, uint64 blocks_per_row, uint64 rows_inverse,
    uint64 blocks_per_row_inverse, const Piece<uint32, kPiece>* random_bits,
    int64 random_width, int64 turns) {
  constexpr int kLanes = Recipe::block_rows * Recipe::block / kPiece;
  static_assert(Recipe::block % kPiece == 0 && 32 % kLanes == 0, "a block sits in one warp");
  static_assert(Recipe::block_rows == 1 || Recipe::block == kPiece, "a tile is one piece wide");
  using Loaded = Piece<typename Input::Code, kPiece>;
  const ScaleMatrix<ScaleLayout> matrix{rows, blocks_per_row, rows_inverse, blocks_per_row_inverse};
  const uint64 pieces = experts * rows * blocks_per_row * kLanes;

  // Threads past the end redo the last piece, so that every lane reaches the shuffles.
  const auto piece_of = [&](int turn) {
    return min(uint64(piece_index(turn, turns)), pieces - 1);
  };
  // Pieces are numbered block by block, which for tiles is not their order in memory.
  const auto place_of = [&](uint64 piece) {
    if constexpr (Recipe::block_rows == 1) return piece;
    const uint64 block = piece / kLanes, band = divide(block, blocks_per_row_inverse);
    return block + (band * (kLanes - 1) + piece % kLanes) * blocks_per_row;
  };
  const auto* const first = reinterpret_cast<const Loaded*>(x) + place_of(piece_of(0));
  await_earlier_kernels([&] { prefetch_line(first); });
  Loaded loaded[kTurns];
  loaded[0] = *first;
#pragma unroll
  for (int turn = 1; turn < kTurns; ++turn) {
    if (turn >= int(turns)) break;
    loaded[turn] = reinterpret_cast<const Loaded*>(x)[place_of(piece_of(turn))];
  }
  // Before any store, so that turns of one expert share what follows from its scale.
  float tensor_wide[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const uint64 expert = kExperts ? matrix.expert_of(piece_of(turn) / kLanes) : 0;
    tensor_wide[turn] = Recipe::has_tensor_scale ? tensor_scales[expert] : 1;
  }
  matrix.clear_padding(scales, experts);
  if (Recipe::has_zero_point) matrix.clear_padding(zero_points, experts);

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn && turn >= int(turns)) break;
    const uint64 piece = piece_of(turn), block = piece / kLanes;
    Variables v = starting_variables<Recipe, Input>(tensor_wide[turn]);

    Piece<uint32, kPiece> random = {};
    if (Recipe::rounding == Rounding::stochastic) random = random_bits[place_of(piece)];

    float values[kPiece];
    v.amax = empty_amax<Recipe>();
    v.lowest = v.highest = quiet_nan();
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      values[i] = decode<Input>(loaded[turn][i]);
      v.amax = widen_amax<Recipe>(v.amax, values[i]);
      v.lowest = fminf(v.lowest, values[i]);
      v.highest = fmaxf(v.highest, values[i]);
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      v.amax = widen_amax<Recipe>(v.amax, __shfl_xor_sync(kWholeWarp, v.amax, distance));
      if constexpr (Recipe::uses_extremes) {
        v.lowest = fminf(v.lowest, __shfl_xor_sync(kWholeWarp, v.lowest, distance));
        v.highest = fmaxf(v.highest, __shfl_xor_sync(kWholeWarp, v.highest, distance));
      }
    }
    if (is_nan(v.amax)) v.lowest = v.highest = quiet_nan();
    if constexpr (Recipe::uses_peak) v.peak = peak_of<kLanes>(values, v.amax);

    const float block_amax = v.amax;
    const auto scale_code = choose_scale<Recipe>(v);
    const auto zero_point_code = choose_zero_point<Recipe>(v);
    v.factor = Recipe::factor(v);
    auto encoded = quantize_piece<Recipe, kNibbles, kPiece>(
        [&](int i) { return with_x(v, values[i]); },
        [&](int i) { return random[i] << (32 - int(random_width)); });
    if (is_poisoned<Recipe>(block_amax)) encoded = {};

    if (piece_index(turn, turns) < pieces) {
      reinterpret_cast<decltype(encoded)*>(codes)[place_of(piece)] = encoded;
      if (piece % kLanes == 0) {
        const uint64 offset = matrix.template offset_of<kExperts>(block);
        scales[offset] = scale_code;
        if (Recipe::has_zero_point) zero_points[offset] = zero_point_code;
      }
      if (is_refused(Recipe::nonfinite, Recipe::amax_limit, block_amax)) *refused = 1;
    }
  }
}
