// FP8 cast with amax: codes = saturate(v * scale), amax = max(amax, |v|), scale_inv = 1 / scale,
// where v is Step::of(x).
//
//   x, codes   [count], 16-byte aligned
//   amax       holds the running value. It is taken before scaling and ignores NaN.
//
// A thread takes `turns` pieces, and kTurns at most.
// Launch at least one block, so that an empty input still gets its scale_inv.
#include "../common/pieces.cuh"
#include "steps.cuh"

template <class Input, class Target, class Step, class Rounds, int kPiece, int kTurns>
__global__ void __launch_bounds__(kThreads) scaled_cast(
    const typename Input::Code* x, const float* scale,
    uint8* __restrict__ codes, float* __restrict__ amax, float* __restrict__ scale_inv,
    int64 count, int64 turns) {
  await_earlier_kernels([&] {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int64 first = piece_index(turn, turns) * kPiece;
      if (turn < int(turns) && first < count) prefetch_line(x + first);
    }
  });
  Piece<typename Input::Code, kPiece> loaded[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn && turn >= int(turns)) break;
    loaded[turn] = load_piece<kPiece>(x, piece_index(turn, turns), count);
  }
  const float multiplier = *scale;
  float largest = 0.0f;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn && turn >= int(turns)) break;
    const auto scaled = [&](int i) {
      const float result = Step::of(decode<Input>(loaded[turn][i]));
      const float value = Rounds::for_amax(result);
      largest = fmaxf(largest, fabsf(value));
      return __fmul_rn(Rounds::result(result), multiplier);
    };
    store_piece(codes, piece_index(turn, turns), count,
                encode_piece<Target, Rounding::nearest_even, true, kPiece>(scaled));
  }
  if (piece_index() == 0) *scale_inv = __frcp_rn(multiplier);
  merge_amax(amax, largest);
}
