// FP8 cast with amax: codes = saturate(v * scale), amax = max(amax, |v|), scale_inv = 1 / scale,
// where v is Step::of(x).
//
//   x, codes   [count], 16-byte aligned
//   amax       holds the running value. It is taken before scaling and ignores NaN.
//
// Launch at least one block, so that an empty input still gets its scale_inv.
#include "../common/pieces.cuh"
#include "steps.cuh"

template <class Input, class Target, class Step, class Rounds, int kPiece, int kTurns>
__global__ void __launch_bounds__(kThreads) scaled_cast(
    const typename Input::Code* __restrict__ x, const float* __restrict__ scale,
    uint8* __restrict__ codes, float* __restrict__ amax, float* __restrict__ scale_inv,
    int64 count) {
  Piece<typename Input::Code, kPiece> loaded[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    loaded[turn] = load_piece<kPiece>(x, piece_index<kTurns>(turn), count);
  }
  const float multiplier = *scale;
  float largest = 0.0f;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto scaled = [&](int i) {
      const float result = Step::of(decode<Input>(loaded[turn][i]));
      const float value = Rounds::for_amax(result);
      largest = fmaxf(largest, fabsf(value));
      return __fmul_rn(Rounds::result(result), multiplier);
    };
    store_piece(codes, piece_index<kTurns>(turn), count,
                encode_piece<Target, Rounding::nearest_even, true, kPiece>(scaled));
  }
  merge_amax(amax, largest);
  if (piece_index() == 0) *scale_inv = __fdiv_rn(1.0f, multiplier);
}
