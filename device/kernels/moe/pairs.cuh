// Pair p is slot p % top_k of token p / top_k.
#pragma once

#include "../common/pieces.cuh"

// The pair's expert among the local ones, or -1. An id outside the `known` ones has no expert.
BITPARITY_INLINE int local_expert(const int* topk_ids, const int* expert_map, int64 known,
                                  int64 pair) {
  const int id = topk_ids[pair];
  if (id < 0 || id >= known) return -1;
  return expert_map ? expert_map[id] : id;
}
