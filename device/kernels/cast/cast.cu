// Round `count` values to a format, one code per element. Both arrays are 16-byte aligned.
//
// Stochastic rounding reads `random_width` bits per element from `random_bits`.
#include "../common/pieces.cuh"

template <class Input, class Target, Rounding kRounding, bool kSaturate, int kPiece, int kTurns>
__global__ void __launch_bounds__(kThreads) cast(
    const typename Input::Code* __restrict__ x, typename Target::Code* __restrict__ codes,
    const uint32* __restrict__ random_bits, int64 random_width, int64 count) {
  Piece<typename Input::Code, kPiece> loaded[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    loaded[turn] = load_piece<kPiece>(x, piece_index<kTurns>(turn), count);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64 piece = piece_index<kTurns>(turn);
    if (piece * kPiece >= count) return;
    Piece<uint32, kPiece> random = {};
    if (kRounding == Rounding::stochastic) random = load_piece<kPiece>(random_bits, piece, count);
    const auto dither = [&](int i) { return uint32(uint64(random[i]) << (32 - random_width)); };
    const auto value = [&](int i) { return decode<Input>(loaded[turn][i]); };

    Piece<typename Target::Code, kPiece> rounded = {};
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      rounded.put(i / 2, encode_pair<Target, kRounding, kSaturate>(value(i), value(i + 1),
                                                                   dither(i), dither(i + 1)));
    }
    store_piece(codes, piece, count, rounded);
  }
}
