// A piece of scaled values to a recipe's element codes, a byte each or two to a byte.
#pragma once

#include "pieces.cuh"

template <class Recipe, bool kNibbles, int kPiece>
BITPARITY_INLINE auto encode_elements(const float (&scaled)[kPiece]) {
  using Element = typename Recipe::Element;
  Piece<uint8, kNibbles ? kPiece / 2 : kPiece> codes = {};
  if constexpr (kNibbles && same<Element, E2M1> && Recipe::rounding == Rounding::nearest_even &&
                Recipe::negative_zero) {
#pragma unroll
    for (int i = 0; i < kPiece / 8; ++i) codes.put(i, encode_e2m1_nibbles(scaled + 8 * i));
  } else {
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) {
      uint16 pair = encode_pair<Element, Recipe::rounding, Recipe::saturate>(scaled[2 * i],
                                                                             scaled[2 * i + 1]);
      if (!Recipe::negative_zero) {
        if ((pair & 0xFF) == Element::sign_bit) pair &= 0xFF00;
        if (pair >> 8 == Element::sign_bit) pair &= 0x00FF;
      }
      if constexpr (kNibbles) codes.put(i, uint8((pair & 0x0F) | (pair >> 4 & 0xF0)));
      else codes.put(i, pair);
    }
  }
  return codes;
}
