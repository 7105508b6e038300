// The lowest and highest of many values, taken a word at a time: one float32, or two 16-bit floats.
#pragma once

#include "pieces.cuh"

enum class Extreme { lowest, highest, highest_or_nan };

// The first two pass over a NaN.
template <Extreme kWhich>
BITPARITY_INLINE float extreme(float a, float b) {
  if (kWhich == Extreme::lowest) return fminf(a, b);
  return kWhich == Extreme::highest ? fmaxf(a, b) : max_keeping_nan(a, b);
}

// Of the codes in the same place of two words.
template <class F, Extreme kWhich>
BITPARITY_INLINE uint32 extreme_codes(uint32 a, uint32 b) {
  if constexpr (F::bits == 32) {
    return __float_as_uint(extreme<kWhich>(__uint_as_float(a), __uint_as_float(b)));
  } else {
#if BITPARITY_HAS_16_BIT_PAIRS
    constexpr bool kHalf = same<F, FP16>;
    if (kWhich == Extreme::lowest) return kHalf ? min_fp16x2(a, b) : min_bf16x2(a, b);
    if (kWhich == Extreme::highest) return kHalf ? max_fp16x2(a, b) : max_bf16x2(a, b);
    return kHalf ? max_nan_fp16x2(a, b) : max_nan_bf16x2(a, b);
#else
    const auto choose = [](uint16 first, uint16 second) -> uint32 {
      const float x = decode<F>(first), kept = extreme<kWhich>(x, decode<F>(second));
      return __float_as_uint(kept) == __float_as_uint(x) || (is_nan(kept) && is_nan(x)) ? first
                                                                                        : second;
    };
    return choose(a, b) | choose(a >> 16, b >> 16) << 16;
#endif
  }
}

// Item by item, over an array of pieces.
template <class F, Extreme kWhich, class Loaded, int kCount>
BITPARITY_INLINE Loaded extreme_piece(const Loaded (&pieces)[kCount]) {
  Loaded found = pieces[0];
#pragma unroll
  for (int n = 1; n < kCount; ++n) {
#pragma unroll
    for (int w = 0; w < sizeof(Loaded) / 4; ++w) {
      found.words[w] = extreme_codes<F, kWhich>(found.words[w], pieces[n].words[w]);
    }
  }
  return found;
}

// Over all their items.
template <class F, Extreme kWhich, class Loaded, int kCount>
BITPARITY_INLINE float extreme_value(const Loaded (&pieces)[kCount]) {
  const Loaded found = extreme_piece<F, kWhich>(pieces);
  uint32 word = found.words[0];
#pragma unroll
  for (int w = 1; w < sizeof(Loaded) / 4; ++w) {
    word = extreme_codes<F, kWhich>(word, found.words[w]);
  }
  return extreme<kWhich>(decode<F>(word), decode<F>(word >> (32 - F::bits)));
}
