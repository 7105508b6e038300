// Decode block-scaled rows with the recipe's own decoder, then round once to the output type.
// The arrays are those of quantize.cu; `tensor_wide` is the one value per expert that the
// decoder takes, if any.
#include "layouts.cuh"
#include "pieces.cuh"
#include "recipes.cuh"

template <class Output, class Recipe, class ScaleLayout, bool kNibbles, bool kExperts, int kPiece>
__global__ void __launch_bounds__(kThreads) dequantize(
    const uint8* __restrict__ codes, const typename Recipe::Scale::Code* __restrict__ scales,
    const float* __restrict__ tensor_wide, typename Output::Code* __restrict__ values,
    uint64 experts, uint64 rows, uint64 blocks_per_row, uint64 rows_inverse,
    uint64 blocks_per_row_inverse) {
  constexpr int kLanes = Recipe::block / kPiece;
  static_assert(kLanes * kPiece == Recipe::block, "a piece has one scale");
  const uint64 piece = piece_index(), block = piece / kLanes;
  if (block >= experts * rows * blocks_per_row) return;

  const ScaleMatrix<ScaleLayout> matrix{rows, blocks_per_row, rows_inverse, blocks_per_row_inverse};
  const auto loaded = reinterpret_cast<const Piece<uint8, kNibbles ? kPiece / 2 : kPiece>*>(codes)[piece];
  const auto scale_code = scales[matrix.template offset_of<kExperts>(block)];
  const uint64 expert = kExperts ? matrix.expert_of(block) : 0;
  Variables v = starting_variables<Recipe>(Recipe::has_tensor_scale ? tensor_wide[expert] : 1);
  v.scale = decode<typename Recipe::Scale>(scale_code);
  v.scale_code = scale_code;

  const auto value = [&](int i) {
    const uint8 code = kNibbles ? loaded[i / 2] >> 4 * (i % 2) & 15 : loaded[i];
    v.element = decode<typename Recipe::Element>(code);
    return Recipe::decoded(v);
  };
  const auto decoded = encode_piece<Output, Rounding::nearest_even, false, kPiece>(value);
  reinterpret_cast<Piece<typename Output::Code, kPiece>*>(values)[piece] = decoded;
}
