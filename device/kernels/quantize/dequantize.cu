// Decode scaled codes with the recipe's own decoder, then round once to the output type.
// The arrays are those of quantize.cu or quantize_cells.cu; `tensor_wide` is the one value per
// expert that the decoder takes, if any. A run is the adjacent elements that share a scale.
#include "../common/layouts.cuh"
#include "../common/pieces.cuh"
#include "recipes.cuh"

template <class Output, class Recipe, class ScaleLayout, bool kNibbles, bool kExperts,
          int kPieceBytes, int kTurns>
__global__ void __launch_bounds__(kWideningThreads) dequantize(
    const uint8* __restrict__ codes, const typename Recipe::Scale::Code* __restrict__ scales,
    const typename Recipe::ZeroPoint::Code* __restrict__ zero_points,
    const float* __restrict__ tensor_wide, typename Output::Code* __restrict__ values,
    uint64 count, uint64 run_inverse, uint64 rows, uint64 blocks_per_row, uint64 rows_inverse,
    uint64 blocks_per_row_inverse) {
  constexpr int kPiece = kPieceBytes / sizeof(typename Output::Code);
  const auto piece_of = [](int turn) { return piece_index<kTurns, kWideningThreads>(turn); };
  constexpr int kCodeBytes = kNibbles ? kPiece / 2 : kPiece;
  static_assert(Recipe::block % kPiece == 0, "a piece has one scale");
  const ScaleMatrix<ScaleLayout> matrix{rows, blocks_per_row, rows_inverse, blocks_per_row_inverse};
  const auto block_of = [&](uint64 piece) {
    if constexpr (Recipe::block == 0) return divide(piece * kPiece, run_inverse);
    const uint64 run = piece / max(Recipe::block / kPiece, 1);
    if constexpr (Recipe::block_rows == 1) return run;
    const uint64 row = divide(run, blocks_per_row_inverse);
    return run - (row - row / Recipe::block_rows) * blocks_per_row;
  };

  uint64 loaded[kTurns];
  typename Recipe::Scale::Code scale_codes[kTurns];
  typename Recipe::ZeroPoint::Code zero_point_codes[kTurns];
  float wide[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const uint64 piece = min(uint64(piece_of(turn)), count / kPiece - 1);
    const uint64 block = block_of(piece), offset = matrix.template offset_of<kExperts>(block);
    loaded[turn] = reinterpret_cast<const Unsigned<kCodeBytes>*>(codes)[piece];
    scale_codes[turn] = Recipe::is_static ? 0 : scales[offset];
    zero_point_codes[turn] = Recipe::has_zero_point ? zero_points[offset] : 0;
    wide[turn] = Recipe::has_tensor_scale && tensor_wide
                     ? tensor_wide[kExperts ? matrix.expert_of(block) : 0]
                     : 1;
  }

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto value = [&](int i) {
      const uint8 byte = loaded[turn] >> 8 * (kNibbles ? i / 2 : i);
      return decoded_element<Recipe, Output>(kNibbles ? byte >> 4 * (i % 2) & 15 : byte,
                                             scale_codes[turn], zero_point_codes[turn], wide[turn]);
    };
    const auto decoded = encode_piece<Output, Rounding::nearest_even, false, kPiece>(value);
    const uint64 piece = piece_of(turn);
    if (piece < count / kPiece) {
      reinterpret_cast<Piece<typename Output::Code, kPiece>*>(values)[piece] = decoded;
    }
  }
}
