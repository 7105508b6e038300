// Where a paged cache keeps the items of one field. caches.py fills these in.
#pragma once

#include "../common/layouts.cuh"
#include "../common/runs.cuh"

struct Pages {
  int64 slots, page_size;
  uint64 page_size_inverse;

  BITPARITY_INLINE bool holds(int64 slot) const { return uint64(slot) < uint64(slots); }
};

// Strides are in bytes. Tokens lie in groups of 2**group_bits, and items in vectors of
// 2**vector_bits. `is_dense` promises that a thread's items are adjacent and aligned.
struct Place {
  uint8* base;
  int64 page, group, token, head, vector, item;
  int64 group_bits, vector_bits, is_dense;

  BITPARITY_INLINE uint8* of_slot(int64 slot, const Pages& pages) const {
    const int64 number = divide(slot, pages.page_size_inverse);
    const int offset = int(slot - number * pages.page_size), high = offset >> group_bits;
    return base + number * page + high * group + (offset - (high << group_bits)) * token;
  }

  BITPARITY_INLINE int64 in_slot(int head_index, int item_index) const {
    const int high = item_index >> vector_bits;
    return head_index * head + high * vector + (item_index - (high << vector_bits)) * item;
  }
};

// One of a token's tensors, [tokens, heads, width], and its two fields in the cache.
// A head takes `lanes` threads, of which the last may have nothing to move.
struct Part {
  uint8* values;
  int64 token_stride, heads, width, is_aligned;
  int64 lanes, threads;
  uint64 lanes_inverse, heads_inverse;
  const float* given_scales;
  int64 given_scale_stride;
  Place codes, scales;
};

// The thread's share of a part: a run of one head, in each of some consecutive tokens.
struct Share {
  int64 token;
  int head, first, count;
};

template <int kPiece, int kTokens>
BITPARITY_INLINE Share share_of(const Part& part, int64 thread) {
  const int64 row = divide(thread, part.lanes_inverse), batch = divide(row, part.heads_inverse);
  const int first = int(thread - row * part.lanes) * kPiece;
  const int count = thread < part.threads ? count_before<kPiece>(first, int(part.width)) : 0;
  return {batch * kTokens, int(row - batch * part.heads), first, count};
}

// In place of a recipe, for values that are stored as they are.
struct Unquantized {};
