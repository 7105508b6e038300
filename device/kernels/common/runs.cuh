// Pieces of a row of any width. Where rows are not aligned, a piece moves item by item.
#pragma once

#include "pieces.cuh"

// How many of the kCount items from `first` on lie before `end`.
template <int kCount, class Index>
BITPARITY_INLINE int count_before(Index first, Index end) {
  return int(min(max(end - first, Index(0)), Index(kCount)));
}

// The same, where `first` and `end` are multiples of kCount if kAligned.
template <int kCount, bool kAligned>
BITPARITY_INLINE int count_in_row(int first, int end) {
  return kAligned ? (first < end ? kCount : 0) : count_before<kCount>(first, end);
}

// `aligned` promises a whole piece or none, at an aligned address. Missing items read as zero.
// The slow paths shift items through the words, since indexing would move them out of registers.
template <int kCount, class T>
BITPARITY_INLINE Piece<T, kCount> load_run(const T* at, int count, bool aligned) {
  constexpr int kWords = sizeof(T) * kCount / 4, kBits = 8 * sizeof(T);
  if (aligned && count) return *reinterpret_cast<const Piece<T, kCount>*>(at);
  Piece<T, kCount> run = {};
#pragma unroll 1
  for (int i = count - 1; i >= 0; --i) {
#pragma unroll
    for (int w = kWords - 1; w > 0; --w) {
      run.words[w] = uint32((uint64(run.words[w]) << 32 | run.words[w - 1]) >> (32 - kBits));
    }
    run.words[0] = uint32(uint64(run.words[0]) << kBits) | at[i];
  }
  return run;
}

template <int kCount, class T>
BITPARITY_INLINE void store_run(T* at, int count, bool aligned, Piece<T, kCount> run) {
  constexpr int kWords = sizeof(T) * kCount / 4, kBits = 8 * sizeof(T);
  if (aligned && count) {
    *reinterpret_cast<Piece<T, kCount>*>(at) = run;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    at[i] = T(run.words[0]);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint32 next = w + 1 < kWords ? run.words[w + 1] : 0;
      run.words[w] = uint32((uint64(next) << 32 | run.words[w]) >> kBits);
    }
  }
}

template <int kCount>
BITPARITY_INLINE void clear_from(int count, float (&values)[kCount]) {
  if (count == kCount) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = i < count ? values[i] : 0.0f;
}

struct Add {
  BITPARITY_INLINE float operator()(float a, float b) const { return __fadd_rn(a, b); }
};

template <class Merge>
BITPARITY_INLINE float across_warp(float value, Merge merge) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    value = merge(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// Merges each of `values` over the block's whole warps, and gives every thread the results.
// Merging with `neutral` must change nothing, and `shared` must not be used again before a barrier.
template <int kValues, class Merge>
BITPARITY_INLINE void across_block(float (&values)[kValues], float (&shared)[kValues][32],
                                   int threads, Merge merge, float neutral = 0.0f) {
  const int lane = threadIdx.x % 32, warps = threads / 32;
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    values[i] = across_warp(values[i], merge);
    if (lane == 0) shared[i][threadIdx.x / 32] = values[i];
  }
  if (warps == 1) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    values[i] = across_warp(lane < warps ? shared[i][lane] : neutral, merge);
  }
}
