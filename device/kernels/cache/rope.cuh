// RoPE, in float32, on one piece of a head.
#pragma once

#include "places.cuh"

enum class Pairing { none, neox, gptj };

template <Pairing kPairing, class TableFormat>
struct Turned {
  static constexpr Pairing pairing = kPairing;
  using Table = TableFormat;
};
using Unturned = Turned<Pairing::none, FP32>;

// `positions` are each token's row of `table`, which has rotary / 2 cosines, then as many sines.
// `is_aligned` promises that those are a whole number of pieces, and that a head lies in one warp.
struct Rope {
  const int64* positions;
  const uint8* table;
  int64 rows, rotary, is_aligned;
};

// Turns the piece from `first` on, in any head of one token. A token whose row is missing from the
// table is not turned.
template <class Input, class Turning, int kPiece>
class Rotation {
  using Table = typename Turning::Table;
  static constexpr Pairing kPairing = Turning::pairing;

 public:
  Rotation() = default;

  BITPARITY_INLINE Rotation(const Rope& rope, int64 token, int first, bool known_aligned)
      : half(int(rope.rotary) / 2), first(first), is_aligned(known_aligned || rope.is_aligned) {
    const int64 position = rope.positions[token];
    turns = first < 2 * half && uint64(position) < uint64(rope.rows);
    row = reinterpret_cast<const typename Table::Code*>(rope.table);
    row += turns ? position * rope.rotary : 0;
    if (turns && is_aligned) {
      cosines = *reinterpret_cast<const Angles*>(row + angle_of(first));
      sines = *reinterpret_cast<const Angles*>(row + half + angle_of(first));
    }
  }

  // `x` holds the values of `piece`, which was read from `head`. Every lane must call it.
  BITPARITY_INLINE void apply(float (&x)[kPiece], Piece<typename Input::Code, kPiece> piece,
                              const typename Input::Code* head, int token_bits) const {
    if (kPairing == Pairing::neox && is_aligned) {
      const int lane = threadIdx.x % 32 + (other_of(first) - first) / kPiece * (1 << token_bits);
#pragma unroll
      for (uint32& word : piece.words) word = __shfl_sync(kWholeWarp, word, lane);
    }
    if (!turns) return;
    if (is_aligned) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const int other = kPairing == Pairing::neox ? i : i ^ 1, angle = i * kAngles / kPiece;
        x[i] = turned(x[i], piece[other], cosines[angle], sines[angle],
                      is_second(kPairing == Pairing::neox ? first : i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const int at = first + i, angle = angle_of(at);
        if (at >= 2 * half) break;
        x[i] = turned(x[i], head[other_of(at)], row[angle], row[half + angle], is_second(at));
      }
    }
  }

 private:
  static constexpr int kAngles = kPairing == Pairing::neox ? kPiece : kPiece / 2;
  using Angles = Piece<typename Table::Code, kAngles>;

  BITPARITY_INLINE bool is_second(int at) const {
    return kPairing == Pairing::neox ? at >= half : at & 1;
  }
  BITPARITY_INLINE int angle_of(int at) const {
    return kPairing == Pairing::neox ? at - is_second(at) * half : at / 2;
  }
  BITPARITY_INLINE int other_of(int at) const {
    return kPairing == Pairing::neox ? angle_of(at) + !is_second(at) * half : at ^ 1;
  }

  static BITPARITY_INLINE float turned(float own, uint32 other, uint32 cosine, uint32 sine,
                                       bool is_second) {
    const float signed_sine = is_second ? decode<Table>(sine) : -decode<Table>(sine);
    return __fmaf_rn(own, decode<Table>(cosine), __fmul_rn(decode<Input>(other), signed_sine));
  }

  const typename Table::Code* row;
  Angles cosines, sines;
  int half, first;
  bool is_aligned, turns;
};
