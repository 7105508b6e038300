// Write each token's one or two tensors to its slot of a paged cache, perhaps after RoPE.
//
//   slots      [tokens]; a token whose slot is negative, or past the cache, is skipped
//   positions  [tokens], rows of `table`; a token whose row is missing is not turned
//   table      [rows, rotary]: rotary / 2 cosines, then as many sines
//
// `second_share` / 2**32 of the blocks take the second tensor. They are spread among the others, so
// that a token's parts reach L2 together: each alone would fetch the sector that they share.
// A thread takes kPiece values of kTokens tokens, so that its head, its place in a slot and the
// reciprocal of a given scale are worked out once. A stored scale spans neighbouring lanes.
#include "places.cuh"
#include "../quantize/elements.cuh"

enum class Pairing { none, neox, gptj };

// Only in the split layout does a thread take so many tokens.
constexpr int kSplitPageSize = 16;

// `is_aligned` promises that rotary / 2 is a whole number of pieces.
struct Rope {
  const int64* positions;
  const uint8* table;
  int64 rows, rotary, is_aligned;
};

template <class Format, int kCount>
BITPARITY_INLINE void load_values(float (&values)[kCount], const typename Format::Code* at) {
  const auto piece = *reinterpret_cast<const Piece<typename Format::Code, kCount>*>(at);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = decode<Format>(piece[i]);
}

// `head` points at the head's values, of which `x` holds those from `first` on.
template <class Input, class Table, Pairing kPairing, int kPiece>
BITPARITY_INLINE void rotate(float (&x)[kPiece], const typename Input::Code* head, int first,
                             int64 position, const Rope& rope) {
  const int half = int(rope.rotary) / 2;
  if (first >= 2 * half || uint64(position) >= uint64(rope.rows)) return;
  const auto* cosines = reinterpret_cast<const typename Table::Code*>(rope.table);
  cosines += position * rope.rotary;
  const auto turned = [](float own, float other, float cosine, float sine, bool is_second) {
    return __fmaf_rn(own, cosine, __fmul_rn(is_second ? other : -other, sine));
  };
  if (!rope.is_aligned) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const int at = first + i;
      if (at >= 2 * half) break;
      const bool is_second = kPairing == Pairing::neox ? at >= half : at & 1;
      const int angle = kPairing == Pairing::neox ? at - is_second * half : at / 2;
      const int other = kPairing == Pairing::neox ? angle + !is_second * half : at ^ 1;
      x[i] = turned(x[i], decode<Input>(head[other]), decode<Table>(cosines[angle]),
                    decode<Table>(cosines[half + angle]), is_second);
    }
  } else if constexpr (kPairing == Pairing::neox) {
    const bool is_second = first >= half;
    const int angle = first - is_second * half;
    float other[kPiece], cosine[kPiece], sine[kPiece];
    load_values<Input>(other, head + angle + !is_second * half);
    load_values<Table>(cosine, cosines + angle);
    load_values<Table>(sine, cosines + half + angle);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) x[i] = turned(x[i], other[i], cosine[i], sine[i], is_second);
  } else {
    float cosine[kPiece / 2], sine[kPiece / 2];
    load_values<Table>(cosine, cosines + first / 2);
    load_values<Table>(sine, cosines + half + first / 2);
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const float even = x[i], odd = x[i + 1];
      x[i] = turned(even, odd, cosine[i / 2], sine[i / 2], false);
      x[i + 1] = turned(odd, even, cosine[i / 2], sine[i / 2], true);
    }
  }
}

// Whether the slots follow one another within a page, from a multiple of their number on.
template <int kTokens>
BITPARITY_INLINE bool is_run(const int64 (&slots)[kTokens], const Pages& pages) {
  bool follow = pages.holds(slots[0]) && (pages.page_size | slots[0]) % kTokens == 0;
#pragma unroll
  for (int turn = 1; turn < kTokens; ++turn) follow &= slots[turn] == slots[0] + turn;
  return follow;
}

// Where a page holds its values transposed, neighbouring slots take one store for each item.
template <class Item, int kCount, int kTokens>
BITPARITY_INLINE bool store_across_tokens(const Place& place, const Pages& pages,
                                          const int64 (&slots)[kTokens], int head, int first,
                                          int count, const Piece<Item, kCount> (&items)[kTokens]) {
  if constexpr (sizeof(Item) * kTokens < 4) {
    return false;
  } else {
    using Across = Piece<Item, kTokens>;
    if (place.group != sizeof(Item) || place.group_bits || !is_run(slots, pages)) return false;
    uint8* slot = place.of_slot(slots[0], pages);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Across across = {};
#pragma unroll
      for (int turn = 0; turn < kTokens; ++turn) across.put(turn, items[turn][i]);
      if (i < count) *reinterpret_cast<Across*>(slot + place.in_slot(head, first + i)) = across;
    }
    return true;
  }
}

// `first` and `count` are in items.
template <class Item, int kCount, int kTokens>
BITPARITY_INLINE void store_items(const Place& place, const Pages& pages,
                                  const int64 (&slots)[kTokens], int head, int first, int count,
                                  const Piece<Item, kCount> (&items)[kTokens]) {
  if (!count) return;
  if (place.is_dense) {
    const int64 within = place.in_slot(head, first);
#pragma unroll
    for (int turn = 0; turn < kTokens; ++turn) {
      if (!pages.holds(slots[turn])) continue;
      uint8* at = place.of_slot(slots[turn], pages) + within;
      *reinterpret_cast<Piece<Item, kCount>*>(at) = items[turn];
    }
  } else if (!store_across_tokens(place, pages, slots, head, first, count, items)) {
#pragma unroll
    for (int turn = 0; turn < kTokens; ++turn) {
      if (!pages.holds(slots[turn])) continue;
      uint8* slot = place.of_slot(slots[turn], pages);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        auto* at = reinterpret_cast<Item*>(slot + place.in_slot(head, first + i));
        if (i < count) *at = items[turn][i];
      }
    }
  }
}

// In a split page, the threads' 16-byte stores would each go to a line of their own. But a warp
// that has a whole page's tokens has one stretch of it, and can put that together in shared memory.
template <int kCount, int kTokens>
BITPARITY_INLINE void store_whole_page(const Place& place, const Pages& pages,
                                       const int64 (&slots)[kTokens], const Share& share,
                                       const Piece<uint8, kCount> (&codes)[kTokens]) {
  using Vector = Piece<uint8, 16>;
  constexpr int kVectors = kCount * kTokens / sizeof(Vector);
  __shared__ Vector stretches[kThreads / 32][32 * kVectors];
  Vector* stretch = stretches[threadIdx.x / 32];
  const int64 start = __shfl_sync(kWholeWarp, int(place.in_slot(share.head, share.first)), 0);
  Place staged = place;
  staged.base = reinterpret_cast<uint8*>(stretch) - start, staged.page = 0;
  store_items(staged, pages, slots, share.head, share.first, share.count, codes);
  __syncwarp();
  Vector* page = reinterpret_cast<Vector*>(place.of_slot(slots[0], pages) + start);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    page[32 * i + threadIdx.x % 32] = stretch[32 * i + threadIdx.x % 32];
  }
}

// Gives the codes, and stores any scale. Every lane must call it, since that is found across lanes.
template <class Input, class Recipe, int kPiece>
BITPARITY_INLINE auto quantize(const float (&x)[kPiece], float given_scale, const Part& part,
                               const Share& share, int64 slot, const Pages& pages) {
  constexpr bool kNibbles = Recipe::Element::bits == 4;
  Variables v = starting_variables<Recipe, Input>(given_scale);
  const int lanes = Recipe::block ? Recipe::block / kPiece : int(part.lanes);
  if constexpr (!Recipe::is_static) {
    v.amax = empty_amax<Recipe>();
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      // The zeros past a head's end show only beside a head that is all NaN.
      const bool counts = Recipe::nonfinite != Nonfinite::skip_unless_all || i < share.count;
      if (counts) v.amax = widen_amax<Recipe>(v.amax, x[i]);
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
      v.amax = widen_amax<Recipe>(v.amax, __shfl_xor_sync(kWholeWarp, v.amax, distance));
    }
  }
  const bool is_lost = is_poisoned<Recipe>(v.amax);
  const auto scale_code = choose_scale<Recipe>(v);
  v.factor = Recipe::factor(v);
  auto codes = quantize_piece<Recipe, kNibbles, kPiece>([&](int i) { return with_x(v, x[i]); });
  if (is_lost) codes = {};
  if (!Recipe::is_static && !(threadIdx.x & (lanes - 1)) && share.count && pages.holds(slot)) {
    const int block = Recipe::block ? share.first / max(Recipe::block, 1) : 0;
    uint8* at = part.scales.of_slot(slot, pages) + part.scales.in_slot(share.head, block);
    *reinterpret_cast<typename Recipe::Scale::Code*>(at) = scale_code;
  }
  return codes;
}

template <class Input, class Recipe, class Table, Pairing kPairing, int kPiece, int kTokens>
BITPARITY_INLINE void write_part(const Part& part, int64 block, const int64* __restrict__ slots,
                                 int64 tokens, const Pages& pages, const Rope& rope) {
  using Code = typename Input::Code;
  using Loaded = Piece<Code, kPiece>;
  const Share share = share_of<kPiece, kTokens>(part, block * kThreads + threadIdx.x);
  // Past the last token, a thread reads that one again and stores nothing.
  const auto token_of = [&](int turn) { return min(share.token + turn, tokens - 1); };
  const auto head_of = [&](int turn) {
    const Code* token = reinterpret_cast<const Code*>(part.values);
    return token + token_of(turn) * part.token_stride + share.head * int(part.width);
  };

  Loaded loaded[kTokens];
  if (part.is_aligned && share.count) {
#pragma unroll
    for (int turn = 0; turn < kTokens; ++turn) {
      loaded[turn] = *reinterpret_cast<const Loaded*>(head_of(turn) + share.first);
    }
  } else {
#pragma unroll
    for (int turn = 0; turn < kTokens; ++turn) {
      loaded[turn] = load_run<kPiece>(head_of(turn) + share.first, share.count, false);
    }
  }
  int64 slot[kTokens], position[kTokens];
#pragma unroll
  for (int turn = 0; turn < kTokens; ++turn) {
    slot[turn] = share.token + turn < tokens ? slots[token_of(turn)] : -1;
    position[turn] = kPairing == Pairing::none ? 0 : rope.positions[token_of(turn)];
  }
  const float given_scale =
      part.given_scales ? part.given_scales[share.head * part.given_scale_stride] : 1.0f;

  const auto codes_of = [&](int turn) {
    float x[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) x[i] = decode<Input>(loaded[turn][i]);
    if constexpr (kPairing != Pairing::none) {
      if (share.count) {
        rotate<Input, Table, kPairing>(x, head_of(turn), share.first, position[turn], rope);
      }
    }
    if constexpr (!same<Recipe, Unquantized>) {
      return quantize<Input, Recipe>(x, given_scale, part, share, slot[turn], pages);
    } else if constexpr (kPairing != Pairing::none) {
      return encode_piece<Input, Rounding::nearest_even, false, kPiece>([&](int i) { return x[i]; });
    } else {
      return loaded[turn];
    }
  };
  decltype(codes_of(0)) codes[kTokens];
#pragma unroll
  for (int turn = 0; turn < kTokens; ++turn) codes[turn] = codes_of(turn);
  if constexpr (kTokens == kSplitPageSize && sizeof(codes[0]) == kPiece) {
    const bool warps_share_tokens =
        part.lanes * kPiece == part.width && part.heads * part.lanes % 32 == 0;
    if (pages.page_size == kTokens && warps_share_tokens && is_run(slot, pages)) {
      return store_whole_page(part.codes, pages, slot, share, codes);
    }
  }
  constexpr bool kNibbles = sizeof(codes[0]) < kPiece;
  store_items(part.codes, pages, slot, share.head, share.first >> kNibbles, share.count >> kNibbles,
              codes);
}

template <class Input, class FirstRecipe, class SecondRecipe, class Table, Pairing kFirstPairing,
          Pairing kSecondPairing, int kPiece, int kTokens>
__global__ void __launch_bounds__(kThreads) write_cache(
    Part first, Part second, uint64 second_share, const int64* __restrict__ slots, int64 tokens,
    Pages pages, Rope rope) {
  const uint64 block = blockIdx.x, seconds_before = block * second_share >> 32;
  if ((block + 1) * second_share >> 32 == seconds_before) {
    write_part<Input, FirstRecipe, Table, kFirstPairing, kPiece, kTokens>(
        first, block - seconds_before, slots, tokens, pages, rope);
  } else {
    write_part<Input, SecondRecipe, Table, kSecondPairing, kPiece, kTokens>(
        second, seconds_before, slots, tokens, pages, rope);
  }
}
