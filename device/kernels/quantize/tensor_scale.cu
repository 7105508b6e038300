// The tensor-wide scale of each expert, from its amax: one kernel for each of the two steps.
#include "../common/pieces.cuh"
#include "recipes.cuh"

// x is [experts, count]. `amaxes` starts as the bits of -1 as an integer, which is a NaN and
// loses to any magnitude. Each expert has `blocks_each` thread blocks.
template <class Input, class Recipe, int kPiece, int kTurns>
__global__ void __launch_bounds__(kThreads) tensor_amax(
    const typename Input::Code* __restrict__ x, float* __restrict__ amaxes, int64 count,
    int64 blocks_each) {
  const int64 expert = blockIdx.x / blocks_each;
  const int64 first = (blockIdx.x % blocks_each * kTurns * kThreads + threadIdx.x) * kPiece;
  const auto* const own = x + expert * count;
  float amax = empty_amax<Recipe>();
  if (count % kPiece == 0) {
    // Threads past the end redo the last piece, so that no load waits for a test.
#pragma unroll 8
    for (int turn = 0; turn < kTurns; ++turn) {
      const int64 index = min(first + turn * kThreads * kPiece, count - kPiece);
      const auto piece = *reinterpret_cast<const Piece<typename Input::Code, kPiece>*>(own + index);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) amax = widen_amax<Recipe>(amax, decode<Input>(piece[i]));
    }
  } else {
#pragma unroll 8
    for (int n = 0; n < kTurns * kPiece; ++n) {
      const int64 index = first - threadIdx.x * (kPiece - 1) + n * kThreads;
      if (index < count) amax = widen_amax<Recipe>(amax, decode<Input>(own[index]));
    }
  }
  const bool saw_nothing = Recipe::nonfinite == Nonfinite::skip_unless_all && is_nan(amax);
  merge_amax(amaxes + expert, saw_nothing ? __int_as_float(-1) : amax);
}

// Replaces each amax by the scale.
template <class Recipe>
__global__ void __launch_bounds__(kThreads) tensor_scale(
    float* values, int64 experts, int64 count) {
  const int64 expert = piece_index();
  if (expert >= experts) return;
  values[expert] = Recipe::tensor_scale(starting_variables<Recipe>(count ? values[expert] : 0));
}
