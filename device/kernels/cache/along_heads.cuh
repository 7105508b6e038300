// The writer whose threads take runs of a head's values, which suits most layouts.
#pragma once

#include "../quantize/elements.cuh"
#include "places.cuh"
#include "rope.cuh"

struct Batch {
  const int64* slots;
  int64 tokens;
  Pages pages;
  Rope rope;
};

// Gives the codes, and sets `scale_code`. A static recipe has no use for that or for `amax`.
template <class Input, class Recipe, int kCount, class Division>
BITPARITY_INLINE auto quantize(const float (&x)[kCount], float given_scale, float amax,
                               typename Recipe::Scale::Code& scale_code, Division& divide) {
  Variables v = starting_variables<Recipe, Input>(given_scale);
  v.amax = amax;
  scale_code = choose_scale<Recipe>(v);
  v.factor = Recipe::factor(v);
  float scaled[kCount];
  scale_elements<Recipe>(scaled, [&](int i) { return with_x(v, x[i]); }, divide);
  const auto codes = encode_elements<Recipe, Recipe::Element::bits == 4>(scaled, NoDither{});
  return is_poisoned<Recipe>(amax) ? decltype(codes){} : codes;
}

// A thread takes the same kPiece values of kHeads heads of kTokens tokens. It starts all its loads
// first, and finds a token's slot and angles once for all of its heads.
template <class Input, class Recipe, class Turning, int kPiece, int kHeads, int kTokens>
class AlongHeads {
 public:
  using Code = typename Input::Code;
  using Scaling = Recipe;

  static BITPARITY_INLINE Share share(const Part& part, int64 thread) {
    return share_of<kPiece, kTokens>(part, thread);
  }

  // Where a scale or RoPE spans lanes, all of a warp must call it.
  template <class Division>
  static BITPARITY_INLINE void write(const Part& part, const Share& share, const Batch& batch,
                                     Division& divide) {
    const int token_bits = part.token_bits;
    const uint32 head_step = part.head_step, values_step = head_step * uint32(part.width);
    // To spare a test, a lane past the head's end reads its last piece again.
    const int first = kWhole ? min(share.first, int(part.width) - kPiece) : share.first;

    const Code* heads[kTokens];
    Loaded loaded[kTokens][kHeads];
    int64 slots[kTokens];
    Rotation<Input, Turning, kPiece> rotations[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      // Past the last token, a thread reads that one again and stores nothing.
      const int64 own = share.token + (t << token_bits), token = min(own, batch.tokens - 1);
      heads[t] = part.head_of<const Code>(token, share.head);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const Code* const at = heads[t] + first + h * values_step;
        loaded[t][h] = load_run<kPiece>(at, count_of(share), kWhole || part.is_aligned);
      }
      slots[t] = own == token && share.count ? batch.slots[token] : -1;
      if constexpr (kTurns) rotations[t] = {batch.rope, token, share.first, kWhole};
    }
    float given_scales[kHeads];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      // Only a static recipe may have one for each head.
      given_scales[h] = part.given_scale(Recipe::is_static ? share.head + h * head_step : 0);
    }

#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const bool stores = batch.pages.holds(slots[t]);
      const int64 slot = stores ? slots[t] : 0;
      uint8* codes_at = part.codes.of_slot(slot, batch.pages);
      uint8* scale_at = part.scales.of_slot(slot, batch.pages);
      codes_at += part.codes.in_slot(share.head, item_of(first));
      scale_at += part.scales.in_slot(share.head, block_of(first));
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        float x[kPiece];
#pragma unroll
        for (int i = 0; i < kPiece; ++i) x[i] = decode<Input>(loaded[t][h][i]);
        if constexpr (kTurns) {
          rotations[t].apply(x, loaded[t][h], heads[t] + h * values_step, token_bits);
        }
        const auto codes = codes_of(x, loaded[t][h], given_scales[h], part, share,
                                    stores ? scale_at : nullptr, divide);
        if (stores) store(codes_at, codes, part.codes, share);
        codes_at += head_step * part.codes.head;
        scale_at += head_step * part.scales.head;
      }
    }
  }

 private:
  using Loaded = Piece<Code, kPiece>;
  static constexpr bool kTurns = Turning::pairing != Pairing::none;
  // The launcher gives a thread several pieces only where all are whole, aligned and dense.
  static constexpr bool kWhole = kHeads * kTokens > 1;

  static BITPARITY_INLINE int count_of(const Share& share) { return kWhole ? kPiece : share.count; }

  static BITPARITY_INLINE uint32 item_of(uint32 value) {
    if constexpr (same<Recipe, Unquantized>) return value;
    else return Recipe::Element::bits == 4 ? value / 2 : value;
  }

  static BITPARITY_INLINE uint32 block_of(uint32 value) {
    return Recipe::block ? value / max(Recipe::block, 1) : 0;
  }

  // It also stores any scale, unless `scale_at` is null.
  template <class Division>
  static BITPARITY_INLINE auto codes_of(const float (&x)[kPiece], Loaded loaded, float given_scale,
                                        const Part& part, const Share& share, uint8* scale_at,
                                        Division& divide) {
    if constexpr (!same<Recipe, Unquantized>) {
      const int lanes = Recipe::block ? Recipe::block / kPiece : int(part.lanes);
      const float amax = Recipe::is_static ? 0 : amax_of(x, share, lanes, part.token_bits);
      typename Recipe::Scale::Code scale_code;
      const auto codes = quantize<Input, Recipe>(x, given_scale, amax, scale_code, divide);
      if (!Recipe::is_static && scale_at && !(uint32(share.first) / kPiece & (lanes - 1))) {
        *reinterpret_cast<decltype(scale_code)*>(scale_at) = scale_code;
      }
      return codes;
    } else if constexpr (kTurns) {
      const auto value = [&](int i) { return x[i]; };
      return encode_piece<Input, Rounding::nearest_even, false, kPiece>(value);
    } else {
      return loaded;
    }
  }

  // Over the `lanes` that share a scale.
  static BITPARITY_INLINE float amax_of(const float (&x)[kPiece], const Share& share, int lanes,
                                        int token_bits) {
    float amax = empty_amax<Recipe>();
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      // The zeros past a head's end show only beside a head that is all NaN.
      const bool counts = Recipe::nonfinite != Nonfinite::skip_unless_all || i < count_of(share);
      if (counts) amax = widen_amax<Recipe>(amax, x[i]);
    }
    if (!Recipe::block && !share.count) amax = empty_amax<Recipe>();
    for (int distance = 1; distance < lanes; distance *= 2) {
      amax = widen_amax<Recipe>(amax, __shfl_xor_sync(kWholeWarp, amax, distance << token_bits));
    }
    return amax;
  }

  template <class Item, int kCount>
  static BITPARITY_INLINE void store(uint8* at, Piece<Item, kCount> items, const Place& place,
                                     const Share& share) {
    if (kWhole || place.is_dense) {
      *reinterpret_cast<Piece<Item, kCount>*>(at) = items;
      return;
    }
    const uint32 first = item_of(share.first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64 further = place.in_slot(0, first + i) - place.in_slot(0, first);
      if (i < item_of(share.count)) *reinterpret_cast<Item*>(at + further) = items[i];
    }
  }
};
