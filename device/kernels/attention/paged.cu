// Attention over a paged cache, with an online softmax. It is written to be read, not to be fast.
//
//   q        [tokens, heads, key width]   the queries of all sequences, one after another
//   partial  [tokens, heads, splits, value width + 2]
//   out      [tokens, heads, value width]
//   lse      [tokens, heads]
//
// `attend` gives one warp a token, up to kHeads query heads of one KV head, and one split of the
// keys. It walks them 32 at a time: each lane scores one key, and then sums some channels of the
// values. `merge` weighs the splits against each other, adds the sink, divides and rounds.
//
// Scores are in powers of two. Nothing past a sequence's last key is read, since it may be NaN, and
// a page outside the cache gives NaN. Build without fast math.
#include "../cache/places.cuh"

constexpr int kLanes = 32, kHeads = 8;
constexpr int kWidestKey = 576, kWidestValue = 512;
constexpr float kLog2E = 1.44269504f;

BITPARITY_INLINE float minus_infinity() { return __uint_as_float(0xFF800000u); }

// Float32 scales that are all alike if `stride` is 0. Without any, they are 1.
struct HeadScales {
  const float* scales;
  int64 stride;

  BITPARITY_INLINE float of(int kv_head) const { return scales ? scales[kv_head * stride] : 1.0f; }
};

// Keys or values. The cache may hold a float32 scale for each `block` of a token's codes.
struct Field {
  int64 width, block;
  Place codes, scales;

  // Calls `use(channel, value)` for the channels `first`, `first + step` and so on of one head.
  template <class F, class Use>
  BITPARITY_INLINE void read(int64 slot, const Pages& pages, int kv_head, int first, int step,
                             Use use) const {
    if (!pages.holds(slot)) {
      for (int channel = first; channel < width; channel += step) use(channel, quiet_nan());
      return;
    }
    const uint8* own = codes.of_slot(slot, pages);
    const uint8* own_scales = block ? scales.of_slot(slot, pages) : nullptr;
    for (int channel = first; channel < width; channel += step) {
      const uint8* code = own + codes.in_slot(kv_head, channel);
      float value = decode<F>(*reinterpret_cast<const typename F::Code*>(code));
      if (block) {
        const uint8* scale = own_scales + scales.in_slot(kv_head, channel / int(block));
        value *= *reinterpret_cast<const float*>(scale);
      }
      use(channel, value);
    }
  }
};

// A sequence's pages begin at `page_starts[sequence]` in `pages`, and end before the next one's.
struct Batch {
  const int* query_starts;
  const int* kv_lengths;
  const int* page_starts;
  const int* pages;
  int64 sequences, is_causal, window;

  BITPARITY_INLINE int sequence_of(int token) const {
    int low = 0, high = int(sequences) - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (token < query_starts[middle + 1]) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  BITPARITY_INLINE int64 slot_of(int sequence, int key, int page_size) const {
    const int place = page_starts[sequence] + key / page_size;
    if (place >= page_starts[sequence + 1] || pages[place] < 0) return -1;
    return int64(pages[place]) * page_size + key % page_size;
  }
};

// MLA's keys continue in `rope`, which is otherwise empty. Weights are rounded to `Weight`.
template <class Query, class Cached, class Rope, class Weight>
__global__ void __launch_bounds__(kLanes) attend(
    const typename Query::Code* __restrict__ q, float* __restrict__ partial, Batch batch,
    Pages pages, Field keys, Field rope, Field values, HeadScales q_scales, HeadScales k_scales,
    const float* __restrict__ softmax_scale, float softcap, int64 kv_heads, int64 group) {
  // A weight of 1 becomes 128, which every FP8 format has, so that the small ones are kept.
  constexpr float kGain = Weight::bits == 8 ? 128.0f : 1.0f;
  __shared__ float queries[kHeads][kWidestKey], sums[kHeads][kWidestValue];
  __shared__ float scores[kHeads][kLanes], weights[kHeads][kLanes];
  __shared__ float maximum[kHeads], total[kHeads], shrink[kHeads];
  __shared__ int64 slots[kLanes];

  const int lane = threadIdx.x, token = blockIdx.x, split = blockIdx.z, splits = gridDim.z;
  const int kv_head = blockIdx.y % kv_heads, first_in_group = blockIdx.y / kv_heads * kHeads;
  const int heads = min(kHeads, int(group) - first_in_group);
  const int64 first_row = (token * kv_heads + kv_head) * group + first_in_group;
  const int key_width = int(keys.width + rope.width), value_width = int(values.width);

  // A sequence's last query has its last key as its own.
  const int sequence = batch.sequence_of(token);
  const int later_queries = batch.query_starts[sequence + 1] - 1 - token;
  const int end = max(batch.kv_lengths[sequence] - (batch.is_causal ? later_queries : 0), 0);
  const int first = batch.window ? max(end - int(batch.window), 0) : 0;
  const int each_split = (end - first + splits - 1) / splits;
  const int split_first = first + split * each_split, split_end = min(split_first + each_split, end);

  for (int head = 0; head < heads; ++head) {
    for (int channel = lane; channel < key_width; channel += kLanes) {
      queries[head][channel] = decode<Query>(q[(first_row + head) * key_width + channel]);
    }
    for (int channel = lane; channel < value_width; channel += kLanes) sums[head][channel] = 0.0f;
  }
  if (lane < heads) maximum[lane] = minus_infinity(), total[lane] = 0.0f;
  const float scale = *softmax_scale * q_scales.of(kv_head) * k_scales.of(kv_head);
  __syncthreads();

  for (int tile = split_first; tile < split_end; tile += kLanes) {
    const int count = min(kLanes, split_end - tile);

    if (lane < count) {
      const int64 slot = slots[lane] = batch.slot_of(sequence, tile + lane, int(pages.page_size));
      float products[kHeads] = {};
      const auto multiply = [&](int channel, float key) {
        for (int head = 0; head < heads; ++head) products[head] += queries[head][channel] * key;
      };
      keys.read<Cached>(slot, pages, kv_head, 0, 1, multiply);
      rope.read<Rope>(slot, pages, kv_head, 0, 1,
                      [&](int channel, float key) { multiply(int(keys.width) + channel, key); });
      for (int head = 0; head < heads; ++head) {
        const float score = products[head] * scale;
        scores[head][lane] = (softcap ? softcap * tanhf(score / softcap) : score) * kLog2E;
      }
    }
    __syncthreads();

    // If the maximum rises, all that was summed under the old one shrinks.
    if (const int head = lane; head < heads) {
      float highest = maximum[head], added = 0.0f;
      for (int key = 0; key < count; ++key) highest = fmaxf(highest, scores[head][key]);
      for (int key = 0; key < count; ++key) {
        const float weight = exp2f(scores[head][key] - highest);
        weights[head][key] =
            decode<Weight>(encode<Weight, Rounding::nearest_even, false>(weight * kGain)) / kGain;
        added += weight;
      }
      shrink[head] = exp2f(maximum[head] - highest);
      total[head] = total[head] * shrink[head] + added;
      maximum[head] = highest;
    }
    __syncthreads();

    for (int head = 0; head < heads; ++head) {
      for (int channel = lane; channel < value_width; channel += kLanes) {
        sums[head][channel] *= shrink[head];
      }
    }
    for (int key = 0; key < count; ++key) {
      values.read<Cached>(slots[key], pages, kv_head, lane, kLanes, [&](int channel, float value) {
        for (int head = 0; head < heads; ++head) sums[head][channel] += weights[head][key] * value;
      });
    }
    __syncthreads();
  }

  for (int head = 0; head < heads; ++head) {
    float* own = partial + ((first_row + head) * splits + split) * (value_width + 2);
    for (int channel = lane; channel < value_width; channel += kLanes) {
      own[channel] = sums[head][channel];
    }
    if (lane == 0) own[value_width] = maximum[head], own[value_width + 1] = total[head];
  }
}

// One warp for each token and head. `lse_unit` is ln 2 for a natural logarithm.
template <class Output>
__global__ void __launch_bounds__(kLanes) merge(
    const float* __restrict__ partial, typename Output::Code* __restrict__ out,
    float* __restrict__ lse, const float* __restrict__ sinks, HeadScales v_scales, int64 heads,
    int64 group, int64 splits, int64 width, int64 sink_in_lse, float lse_unit, float empty_lse) {
  const int64 row = blockIdx.x, stride = width + 2;
  const int head = int(row % heads);
  const float* own = partial + row * splits * stride;

  float maximum = minus_infinity(), total = 0.0f;
  for (int split = 0; split < splits; ++split) {
    maximum = fmaxf(maximum, own[split * stride + width]);
  }
  // A split without keys has a maximum of -inf, and so has a row without any.
  const auto weight_of = [&](float score, float highest) {
    return score == minus_infinity() ? 0.0f : exp2f(score - highest);
  };
  for (int split = 0; split < splits; ++split) {
    const float* ends = own + split * stride + width;
    total += ends[1] * weight_of(ends[0], maximum);
  }
  const float sink = sinks ? sinks[head] * kLog2E : minus_infinity();
  const float highest = fmaxf(maximum, sink);
  const float with_sink = total * weight_of(maximum, highest) + weight_of(sink, highest);

  for (int channel = threadIdx.x; channel < width; channel += kLanes) {
    float sum = 0.0f;
    for (int split = 0; split < splits; ++split) {
      sum += own[split * stride + channel] * weight_of(own[split * stride + width], highest);
    }
    const float mean = with_sink == 0.0f ? 0.0f : sum / with_sink;
    out[row * width + channel] =
        encode<Output, Rounding::nearest_even, false>(mean * v_scales.of(head / int(group)));
  }
  if (lse && threadIdx.x == 0) {
    const float logarithm = sink_in_lse ? highest + log2f(with_sink) : maximum + log2f(total);
    lse[row] = logarithm == minus_infinity() ? empty_lse : logarithm * lse_unit;
  }
}
