// Move byte-sized codes into plain streams of kBits-bit fields, low bits first, and back.
// This is for the widths that straddle bytes, which repack.cu cannot take. The array is
// [groups, kGroup] along rows, or [groups / columns, kGroup, columns] down columns.
#include "../common/pieces.cuh"

constexpr int kGroup = 32;  // so many fields fill kBits words

template <int kBits, int kOffset, bool kSigned>
struct Stream {
  static constexpr int bits = kBits;
  static constexpr uint32 mask = (1u << kBits) - 1, sign = kSigned << (kBits - 1);

  // `words` start as zero.
  static BITPARITY_INLINE void put(uint32 (&words)[kBits], int i, uint32 code) {
    const uint32 field = (code + kOffset) & mask;
    const int word = i * kBits / 32, start = i * kBits % 32;
    words[word] += field << start;
    if (start + kBits > 32) words[word + 1] += field >> (32 - start);
  }

  static BITPARITY_INLINE uint8 get(const uint32 (&words)[kBits], int i) {
    const int word = i * kBits / 32, start = i * kBits % 32;
    uint32 field = words[word] >> start;
    if (start + kBits > 32) field |= words[word + 1] << (32 - start);
    return (((field - kOffset) & mask) ^ sign) - sign;
  }
};

// A thread takes one group, and its words pass through shared memory to be moved side by side.
template <class S, bool kPack>
__global__ void __launch_bounds__(kThreads) along_rows(
    Piece<uint8, kGroup>* __restrict__ array, uint32* __restrict__ buffer, int64 groups) {
  __shared__ uint32 staged[kThreads * S::bits];
  uint32* const own = staged + threadIdx.x * S::bits;
  uint32 words[S::bits] = {};
  Piece<uint8, kGroup> codes = {};
  if constexpr (kPack) {
    if (piece_index() < groups) codes = array[piece_index()];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) S::put(words, i, codes[i]);
#pragma unroll
    for (int w = 0; w < S::bits; ++w) own[w] = words[w];
    __syncthreads();
  }
#pragma unroll
  for (int turn = 0; turn < S::bits; ++turn) {
    const int64 index = piece_index<S::bits>(turn), end = groups * S::bits;
    uint32& word = staged[turn * kThreads + threadIdx.x];
    if (!kPack) word = buffer[min(index, end - 1)];
    else if (index < end) buffer[index] = word;
  }
  if constexpr (!kPack) {
    __syncthreads();
#pragma unroll
    for (int w = 0; w < S::bits; ++w) words[w] = own[w];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) codes.put(i, S::get(words, i));
    if (piece_index() < groups) array[piece_index()] = codes;
  }
}

// A thread takes the groups of four adjacent columns. `fours` is a quarter of the columns.
template <class S, bool kPack>
__global__ void __launch_bounds__(kThreads) down_columns(
    Piece<uint8, 4>* __restrict__ array, Piece<uint32, 4>* __restrict__ buffer, int64 groups,
    int64 fours) {
  if (4 * piece_index() >= groups) return;
  const int64 band = piece_index() / fours, along = piece_index() % fours;
  array += band * kGroup * fours + along;
  buffer += band * S::bits * fours + along;
  uint32 words[4][S::bits] = {};
  if constexpr (kPack) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const auto codes = array[i * fours];
#pragma unroll
      for (int c = 0; c < 4; ++c) S::put(words[c], i, codes[c]);
    }
#pragma unroll
    for (int w = 0; w < S::bits; ++w) {
      buffer[w * fours] = {{words[0][w], words[1][w], words[2][w], words[3][w]}};
    }
  } else {
#pragma unroll
    for (int w = 0; w < S::bits; ++w) {
      const auto loaded = buffer[w * fours];
#pragma unroll
      for (int c = 0; c < 4; ++c) words[c][w] = loaded[c];
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      Piece<uint8, 4> codes = {};
#pragma unroll
      for (int c = 0; c < 4; ++c) codes.put(c, S::get(words[c], i));
      array[i * fours] = codes;
    }
  }
}
