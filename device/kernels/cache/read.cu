// Read one tensor of the tokens at `slots` from a paged cache, as values [tokens, heads, width].
//
// A token whose slot is negative, or past the cache, reads as zeros.
#include "places.cuh"
#include "../quantize/recipes.cuh"

constexpr int kPiece = 8;

// `Stored` is the format of the field, for values that were stored as they are.
template <class Output, class Recipe, class Stored>
BITPARITY_INLINE float value_at(const Part& part, const Pages& pages, int64 slot, int head,
                                int at) {
  const uint8* codes = part.codes.of_slot(slot, pages);
  if constexpr (same<Recipe, Unquantized>) {
    const uint8* item = codes + part.codes.in_slot(head, at);
    return decode<Stored>(*reinterpret_cast<const typename Stored::Code*>(item));
  } else {
    constexpr bool kNibbles = Recipe::Element::bits == 4;
    uint8 code = codes[part.codes.in_slot(head, at >> kNibbles)];
    if (kNibbles) code = code >> 4 * (at & 1) & 15;
    uint32 scale_code = 0;
    if constexpr (!Recipe::is_static) {
      const int block = Recipe::block ? at / max(Recipe::block, 1) : 0;
      const uint8* item = part.scales.of_slot(slot, pages) + part.scales.in_slot(head, block);
      scale_code = *reinterpret_cast<const typename Recipe::Scale::Code*>(item);
    }
    return decoded_element<Recipe, Output>(code, scale_code, 0, part.given_scale(head));
  }
}

template <class Output, class Recipe, class Stored>
__global__ void __launch_bounds__(kThreads) read_cache(Part part, const int64* __restrict__ slots,
                                                       Pages pages) {
  const Share share = share_of<kPiece, 1>(part, piece_index());
  if (!share.count) return;
  const int64 slot = slots[share.token];
  const auto values = encode_piece<Output, Rounding::nearest_even, false, kPiece>([&](int i) {
    if (i >= share.count || !pages.holds(slot)) return 0.0f;
    return value_at<Output, Recipe, Stored>(part, pages, slot, share.head, share.first + i);
  });
  auto* head = part.head_of<typename Output::Code>(share.token, share.head);
  store_run(head + share.first, share.count, part.is_aligned, values);
}
