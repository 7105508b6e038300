// The tensor-wide scale of each expert, from its amax: one kernel for each of the two steps.
#include "../common/extremes.cuh"
#include "recipes.cuh"

// x is [experts, count]. `amaxes` starts as the bits of -1 as an integer, which is a NaN and
// loses to any magnitude. Each expert has `blocks_each` thread blocks, and a thread takes `turns`
// pieces, kAhead at a time.
template <class Input, class Recipe, int kPiece, int kAhead>
__global__ void __launch_bounds__(kThreads) tensor_amax(
    const typename Input::Code* x, float* __restrict__ amaxes, int64 count,
    int64 blocks_each, int64 turns) {
  const uint32 expert = blockIdx.x / uint32(blocks_each), part = blockIdx.x % uint32(blocks_each);
  const int64 first = (part * turns * kThreads + threadIdx.x) * kPiece;
  const auto* const own = x + expert * count;
  float amax = empty_amax<Recipe>();
  await_earlier_kernels();
  if (count % kPiece == 0) {
    // Threads past the end redo their last piece, so that no load waits for a test.
    const int64 last = min(first + (turns - 1) * kThreads * kPiece, count - kPiece);
#pragma unroll 1
    for (int turn = 0; turn < int(turns); turn += kAhead) {
      Piece<typename Input::Code, kPiece> loaded[kAhead];
#pragma unroll
      for (int n = 0; n < kAhead; ++n) {
        const int64 index = min(first + (turn + n) * kThreads * kPiece, last);
        loaded[n] = *reinterpret_cast<const Piece<typename Input::Code, kPiece>*>(own + index);
      }
      constexpr Extreme kHighest = skips_nan<Recipe> ? Extreme::highest : Extreme::highest_or_nan;
      amax = widen_amax<Recipe>(amax, extreme_value<Input, Extreme::lowest>(loaded));
      amax = widen_amax<Recipe>(amax, extreme_value<Input, kHighest>(loaded));
    }
  } else {
#pragma unroll 8
    for (int n = 0; n < int(turns) * kPiece; ++n) {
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
  await_earlier_kernels();
  if (expert >= experts) return;
  values[expert] = Recipe::tensor_scale(starting_variables<Recipe>(count ? values[expert] : 0));
}
