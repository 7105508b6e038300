// A thread's share of an array, moved in accesses of up to 16 bytes.
#pragma once

#include "encode.cuh"

constexpr int kThreads = 256;
// Kernels that write more than they read are a little faster in smaller blocks.
constexpr int kWideningThreads = 128;
constexpr uint32 kWholeWarp = 0xFFFFFFFFu;

// kCount consecutive items of type T, held in 32-bit words so that they stay in registers.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Piece {
  static_assert(sizeof(T) * kCount % 4 == 0, "a piece is made of whole words");
  uint32 words[sizeof(T) * kCount / 4];

  BITPARITY_INLINE T operator[](int i) const {
    if constexpr (sizeof(T) == 8) return words[2 * i] | uint64(words[2 * i + 1]) << 32;
    else return T(words[i * sizeof(T) / 4] >> 8 * (i * sizeof(T) % 4));
  }

  // Fills a zeroed piece. `Item` is T, or a pair of them.
  template <class Item>
  BITPARITY_INLINE void put(int i, Item item) {
    words[i * sizeof(Item) / 4] |= uint32(item) << 8 * (i * sizeof(Item) % 4);
    if constexpr (sizeof(Item) == 8) words[2 * i + 1] = uint32(item >> 32);
  }
};

// Piece number `piece` of an array of `count` items. Items past its end read as zero.
template <int kCount, class T>
BITPARITY_INLINE Piece<T, kCount> load_piece(const T* array, int64 piece, int64 count) {
  const int64 left = count - piece * kCount;
  if (left >= kCount) return reinterpret_cast<const Piece<T, kCount>*>(array)[piece];
  Piece<T, kCount> tail = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < left) tail.put(i, array[piece * kCount + i]);
  }
  return tail;
}

template <int kCount, class T>
BITPARITY_INLINE void store_piece(T* array, int64 piece, int64 count, Piece<T, kCount> items) {
  const int64 left = count - piece * kCount;
  if (left >= kCount) {
    reinterpret_cast<Piece<T, kCount>*>(array)[piece] = items;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < left) array[piece * kCount + i] = items[i];
  }
}

// The codes of value(0), value(1), ..., value(kCount - 1).
template <class F, Rounding kRounding, bool kSaturate, int kCount, class Value>
BITPARITY_INLINE Piece<typename F::Code, kCount> encode_piece(Value value) {
  Piece<typename F::Code, kCount> codes = {};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    codes.put(i, encode_pair<F, kRounding, kSaturate>(value(2 * i), value(2 * i + 1)));
  }
  return codes;
}

// The `turn`-th of kTurns pieces that this thread handles. A warp's pieces are adjacent.
template <int kTurns = 1, int kBlock = kThreads>
BITPARITY_INLINE int64 piece_index(int turn = 0) {
  return (int64(blockIdx.x) * kTurns + turn) * kBlock + threadIdx.x;
}

// The same, where the launcher chooses the block's size and the number of turns.
BITPARITY_INLINE int64 piece_index(int turn, int turns) {
  return int64(blockIdx.x) * (turns * blockDim.x) + (turn * blockDim.x + threadIdx.x);
}

// The largest of the threads' magnitudes, which order as their bits do, with NaN on top.
// All threads of a block of whole warps must call it, and only once.
BITPARITY_INLINE float amax_of_block(float magnitude) {
  __shared__ int warp_maxima[32];
  const int lane = threadIdx.x % 32, bits = largest_in_warp(__float_as_int(magnitude));
  if (lane == 0) warp_maxima[threadIdx.x / 32] = bits;
  __syncthreads();
  return __int_as_float(largest_in_warp(lane < blockDim.x / 32 ? warp_maxima[lane] : bits));
}

// Merges that into *amax.
BITPARITY_INLINE void merge_amax(float* amax, float magnitude) {
  const float largest = amax_of_block(magnitude);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<int*>(amax), __float_as_int(largest));
}
