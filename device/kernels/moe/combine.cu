// Each token's sum of its rows, in float32 and in the order of the slots. A thread has one output.
//
//   rows        [row_count, hidden]
//   places      [tokens, top_k] or null   the row of each pair, if that is not the pair's number
//   weights     [tokens, top_k] or null
//   topk_ids    [tokens, top_k] or null   a pair without a local expert is not read
//   expert_map  [known] or null
//   out         [tokens, hidden]
#include "pairs.cuh"

template <class F>
__global__ void __launch_bounds__(kThreads) combine(
    const typename F::Code* __restrict__ rows, const int* __restrict__ places,
    const float* __restrict__ weights, const int* __restrict__ topk_ids,
    const int* __restrict__ expert_map, typename F::Code* __restrict__ out, int64 tokens,
    int64 top_k, int64 hidden, int64 row_count, int64 known) {
  const int64 at = piece_index(), token = at / hidden, column = at % hidden;
  if (token >= tokens) return;
  float sum = 0;
  for (int64 pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
    if (topk_ids && local_expert(topk_ids, expert_map, known, pair) < 0) continue;
    const int64 row = places ? places[pair] : pair;
    if (row < 0 || row >= row_count) continue;
    sum = __fmaf_rn(decode<F>(rows[row * hidden + column]), weights ? weights[pair] : 1.0f, sum);
  }
  out[at] = encode<F, Rounding::nearest_even, false>(sum);
}
