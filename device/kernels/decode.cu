// Widen `count` codes to values, rounded to nearest even if the output is too narrow for them.
// Both arrays are 16-byte aligned.
#include "pieces.cuh"

template <class Output, class Source, int kPiece>
__global__ void __launch_bounds__(kThreads) decode_codes(
    const typename Source::Code* __restrict__ codes, typename Output::Code* __restrict__ values,
    int64 count) {
  const int64 piece = piece_index();
  if (piece * kPiece >= count) return;
  const auto loaded = load_piece<kPiece>(codes, piece, count);
  const auto value = [&](int i) { return decode<Source>(loaded[i]); };
  store_piece(values, piece, count,
              encode_piece<Output, Rounding::nearest_even, false, kPiece>(value));
}
