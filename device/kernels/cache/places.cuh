// Where a paged cache keeps the items of one field. cache_arguments.py fills these in.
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
    const uint32 offset = uint32(slot - number * pages.page_size), high = offset >> group_bits;
    return base + number * page + high * group + (offset - (high << group_bits)) * token;
  }

  BITPARITY_INLINE int64 in_slot(uint32 head_index, uint32 item_index) const {
    const uint32 high = item_index >> vector_bits;
    return head_index * head + high * vector + (item_index - (high << vector_bits)) * item;
  }
};

// One of a token's tensors, [tokens, heads, width], and its two fields in the cache.
//
// Its threads are numbered by these digits, the fastest first: one of 2**token_bits tokens, one of
// a head's `lanes`, one of `head_step` heads, and the further tokens. The last lanes of a head may
// have nothing to move.
struct Part {
  uint8* values;
  int64 token_stride, width, is_aligned;
  int64 token_bits, lanes, head_step, threads;
  uint64 lanes_inverse, head_step_inverse;
  const float* given_scales;
  int64 given_scale_stride;
  Place codes, scales;

  template <class Code>
  BITPARITY_INLINE Code* head_of(int64 token, int head) const {
    return reinterpret_cast<Code*>(values) + token * token_stride + head * int(width);
  }

  BITPARITY_INLINE float given_scale(int head) const {
    return given_scales ? given_scales[head * int(given_scale_stride)] : 1.0f;
  }
};

// A thread's first token and head, and the run of values that it takes of each of its heads.
struct Share {
  int64 token;
  int head, first, count;
};

template <int kPiece, int kTokens>
BITPARITY_INLINE Share share_of(const Part& part, int64 thread) {
  const int64 run = thread >> part.token_bits, row = divide(run, part.lanes_inverse);
  const int64 batch = divide(row, part.head_step_inverse);
  const int first = int(run - row * part.lanes) * kPiece;
  const int count = thread < part.threads ? count_before<kPiece>(first, int(part.width)) : 0;
  const int64 token = thread + (batch * kTokens - run) * (1 << part.token_bits);
  return {token, int(row - batch * part.head_step), first, count};
}

// In place of a recipe, for values that are stored as they are.
struct Unquantized {
  static constexpr int block = 0;
  static constexpr bool is_static = true, divides_by_shared = false;
};
