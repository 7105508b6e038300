// Quantise rows in blocks that share a scale: the MX family, NVFP4 and their kin.
//
//   x              [experts, rows, columns]   16-byte aligned; columns is a multiple of the block
//   codes          the same shape, a byte each; or two to a byte, even column low, if kNibbles
//   scales         [experts, rows, columns / block] in ScaleLayout, padding zeroed
//   zero_points    laid out like the scales, if the recipe has them
//   tensor_scales  [experts], if the recipe has them
//   refused        set to 1 if the recipe refuses some value of x
//
// A thread takes kPiece elements at a time; a longer block spans neighbouring lanes.
// Build without fast math: flushing subnormals changes the smallest blocks.
#include "elements.cuh"
#include "layouts.cuh"
#include "recipes.cuh"

template <class Input, class Recipe, class ScaleLayout, bool kNibbles, bool kExperts, int kPiece,
          int kTurns>
__global__ void __launch_bounds__(kThreads) quantize(
    const typename Input::Code* __restrict__ x, const float* __restrict__ tensor_scales,
    uint8* __restrict__ codes, typename Recipe::Scale::Code* __restrict__ scales,
    typename Recipe::ZeroPoint::Code* __restrict__ zero_points, int* __restrict__ refused,
    uint64 experts, uint64 rows, uint64 blocks_per_row, uint64 rows_inverse,
    uint64 blocks_per_row_inverse) {
  constexpr int kLanes = Recipe::block / kPiece;
  static_assert(kLanes * kPiece == Recipe::block && 32 % kLanes == 0, "a block sits in one warp");
  using Loaded = Piece<typename Input::Code, kPiece>;
  const ScaleMatrix<ScaleLayout> matrix{rows, blocks_per_row, rows_inverse, blocks_per_row_inverse};
  const uint64 pieces = experts * rows * blocks_per_row * kLanes;

  // Threads past the end redo the last piece, so that every lane reaches the shuffles.
  const auto piece_of = [&](int turn) { return min(uint64(piece_index<kTurns>(turn)), pieces - 1); };
  Loaded loaded[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    loaded[turn] = reinterpret_cast<const Loaded*>(x)[piece_of(turn)];
  }

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const uint64 piece = piece_of(turn), block = piece / kLanes;
    const uint64 expert = kExperts ? matrix.expert_of(block) : 0;
    Variables v =
        starting_variables<Recipe, Input>(Recipe::has_tensor_scale ? tensor_scales[expert] : 1);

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

    const float block_amax = v.amax;
    const auto scale_code = choose_scale<Recipe>(v);
    const auto zero_point_code = choose_zero_point<Recipe>(v);
    v.factor = Recipe::factor(v);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = scaled_element<Recipe>(v, values[i]);
    auto encoded = encode_elements<Recipe, kNibbles>(values);
    if (Recipe::nonfinite == Nonfinite::poison && !is_finite_magnitude(block_amax)) encoded = {};

    if (piece_index<kTurns>(turn) < pieces) {
      reinterpret_cast<decltype(encoded)*>(codes)[piece] = encoded;
      if (piece % kLanes == 0) {
        const uint64 offset = matrix.template offset_of<kExperts>(block);
        scales[offset] = scale_code;
        if (Recipe::has_zero_point) zero_points[offset] = zero_point_code;
      }
      if (is_refused(Recipe::nonfinite, Recipe::amax_limit, block_amax)) *refused = 1;
    }
  }
  matrix.clear_padding(scales, experts);
  if (Recipe::has_zero_point) matrix.clear_padding(zero_points, experts);
}
