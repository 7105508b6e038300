// A piece of a block's values to a recipe's element codes, a byte each or two to a byte.
#pragma once

#include "division.cuh"
#include "../common/pieces.cuh"
#include "recipes.cuh"

BITPARITY_INLINE Variables with_x(Variables block, float x) {
  block.x = x;
  return block;
}

template <class Recipe, int kPiece, class Element, class Division>
BITPARITY_INLINE void scale_elements(float (&scaled)[kPiece], Element element, Division& divide) {
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const Variables v = element(i);
    scaled[i] = Recipe::scaled(v, divide);
    if (Recipe::exact) scaled[i] = without_underflow(scaled[i], v.x, Recipe::rounding);
  }
}

template <class Recipe, bool kNibbles, int kPiece, class Dither>
BITPARITY_INLINE auto encode_elements(float (&scaled)[kPiece], Dither dither) {
  using Element = typename Recipe::Element;
  Piece<uint8, kNibbles ? kPiece / 2 : kPiece> codes = {};
  if constexpr (kNibbles && same<Element, E2M1>) {
    if constexpr (Recipe::rounding != Rounding::nearest_even) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        scaled[i] = prerounded<E2M1, Recipe::rounding>(scaled[i], dither(i));
      }
    }
#pragma unroll
    for (int i = 0; i < kPiece / 8; ++i) {
      const uint32 word = encode_e2m1_nibbles(scaled + 8 * i);
      // Seven more than a magnitude reaches the sign's place unless the magnitude is zero.
      const uint32 nonzero = (word & 0x77777777u) + 0x77777777u;
      codes.put(i, Recipe::negative_zero ? word : word & (nonzero | 0x77777777u));
    }
  } else {
    const auto pair_of = [&](int low, int high) {
      uint16 pair = encode_pair<Element, Recipe::rounding, Recipe::saturate>(
          scaled[low], scaled[high], dither(low), dither(high));
      if (!Recipe::negative_zero) {
        if ((pair & 0xFF) == Element::sign_bit) pair &= 0xFF00;
        if (pair >> 8 == Element::sign_bit) pair &= 0x00FF;
      }
      return pair;
    };
    if constexpr (kNibbles) {
      const auto every_other = [&](int first) {
        return pair_of(first, first + 2) | uint32(pair_of(first + 4, first + 6)) << 16;
      };
#pragma unroll
      for (int i = 0; i < kPiece; i += 8) {
        codes.put(i / 8, (every_other(i) & 0x0F0F0F0Fu) | (every_other(i + 1) << 4 & 0xF0F0F0F0u));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; i += 2) codes.put(i / 2, pair_of(i, i + 1));
    }
  }
  return codes;
}

struct NoDither {
  BITPARITY_INLINE uint32 operator()(int) const { return 0; }
};

// `element(i)` gives the `Variables` of the piece's i-th element.
template <class Recipe, bool kNibbles, int kPiece, class Element, class Dither = NoDither>
BITPARITY_INLINE auto quantize_piece(Element element, Dither dither = {}) {
  float scaled[kPiece];
  SharedDivision<Recipe::tiny_quotient_is_zero> shared;
  scale_elements<Recipe>(scaled, element, shared);
  if (Recipe::divides_by_shared && !shared.is_exact()) {
    IeeeDivision ieee;
    scale_elements<Recipe>(scaled, element, ieee);
  }
  return encode_elements<Recipe, kNibbles>(scaled, dither);
}
