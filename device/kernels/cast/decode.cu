// Widen `count` codes to values, rounded to nearest even if the output is too narrow for them.
// Both arrays are 16-byte aligned. If `scale` is not null, the values are multiplied by it first.
#include "../common/pieces.cuh"

template <class Output, class Source, int kPieceBytes, int kTurns>
__global__ void __launch_bounds__(kWideningThreads) decode_codes(
    const typename Source::Code* codes, typename Output::Code* __restrict__ values,
    const float* scale, int64 count) {
  constexpr int kPiece = kPieceBytes / sizeof(typename Output::Code);
  const auto piece_of = [](int turn) { return piece_index<kTurns, kWideningThreads>(turn); };
  await_earlier_kernels([&] {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (piece_of(turn) * kPiece < count) prefetch_line(codes + piece_of(turn) * kPiece);
    }
  });
  Piece<typename Source::Code, kPiece> loaded[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    loaded[turn] = load_piece<kPiece>(codes, piece_of(turn), count);
  }
  const float multiplier = scale ? *scale : 1.0f;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto value = [&](int i) {
      return __fmul_rn(decode<Source>(loaded[turn][i]), multiplier);
    };
    store_piece(values, piece_of(turn), count,
                encode_piece<Output, Rounding::nearest_even, false, kPiece>(value));
  }
}
