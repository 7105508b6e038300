// Top-k routing, written to be read: one thread takes one token.
//
//   logits   [tokens, experts]   experts is a multiple of groups
//   bias     [experts] or null   steers the choice, and is no part of the weights
//   weights  [tokens, top_k]
//   ids      [tokens, top_k]     best first; of equal keys, the lower index
//
// A NaN key ranks as -inf, so a token always gets distinct experts.
#include "../common/pieces.cuh"

// The most that top_k and groups may be.
constexpr int kMost = 64;

// The best `room` of the candidates that were offered, best first. An earlier one wins a tie.
struct Best {
  int room, count = 0;
  float keys[kMost];
  int indices[kMost];

  BITPARITY_INLINE explicit Best(int room) : room(room) {}

  BITPARITY_INLINE void offer(float key, int index) {
    if (count == room && key <= keys[room - 1]) return;
    int at = count < room ? count++ : room - 1;
    for (; at > 0 && key > keys[at - 1]; --at) {
      keys[at] = keys[at - 1], indices[at] = indices[at - 1];
    }
    keys[at] = key, indices[at] = index;
  }
};

// A group scores the sum of its `best_in_group` highest keys.
template <class F>
__global__ void __launch_bounds__(kThreads) route(
    const typename F::Code* __restrict__ logits, const float* __restrict__ bias,
    float* __restrict__ weights, int* __restrict__ ids, int64 tokens, int64 experts, int64 top_k,
    int64 is_softmax, int64 groups, int64 top_groups, int64 best_in_group, int64 renormalize,
    float scaling_factor) {
  const int64 token = piece_index();
  if (token >= tokens) return;
  const float lowest = __uint_as_float(0xFF800000u);
  auto logit = [&](int expert) { return decode<F>(logits[token * experts + expert]); };

  float top = lowest, denominator = 0;
  if (is_softmax) {
    for (int expert = 0; expert < experts; ++expert) top = fmaxf(top, logit(expert));
    for (int expert = 0; expert < experts; ++expert) denominator += expf(logit(expert) - top);
  }
  auto score = [&](int expert) {
    return is_softmax ? expf(logit(expert) - top) / denominator : 1 / (1 + expf(-logit(expert)));
  };
  auto key = [&](int expert) { return fmaxf(score(expert) + (bias ? bias[expert] : 0), lowest); };

  const int group_size = experts / groups;
  uint64 kept_groups = ~0ull;
  if (top_groups < groups) {
    Best best_groups(top_groups);
    for (int group = 0; group < groups; ++group) {
      Best members(best_in_group);
      for (int i = 0; i < group_size; ++i) members.offer(key(group * group_size + i), i);
      float group_score = 0;
      for (int i = 0; i < members.count; ++i) group_score += members.keys[i];
      best_groups.offer(group_score, group);
    }
    kept_groups = 0;
    for (int i = 0; i < top_groups; ++i) kept_groups |= 1ull << best_groups.indices[i];
  }

  Best chosen(top_k);
  for (int expert = 0; expert < experts; ++expert) {
    if (kept_groups >> expert / group_size & 1) chosen.offer(key(expert), expert);
  }
  float sum = 0;
  for (int slot = 0; slot < top_k; ++slot) sum += score(chosen.indices[slot]);
  for (int slot = 0; slot < top_k; ++slot) {
    const float own = score(chosen.indices[slot]);
    weights[token * top_k + slot] = (renormalize && sum != 0 ? own / sum : own) * scaling_factor;
    ids[token * top_k + slot] = chosen.indices[slot];
  }
}
