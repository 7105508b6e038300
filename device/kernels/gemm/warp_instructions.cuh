// The PTX of a warp-level GEMM, from sm_80 on. The host target gets a twin of each wrapper.
//
// In `mma_sync`, lane 4g + t holds these, as pairs of 16-bit items (other widths fill the same
// 32 bytes of k):
//   a[0], a[1]   rows g and g + 8, k = 2t and 2t + 1       a[2], a[3]   the same rows, 8 further
//   b[0], b[1]   column g, at the k of a[0] and of a[2]
//   c[0], c[1]   row g, columns 2t and 2t + 1              c[2], c[3]   row g + 8
#pragma once

#include "../common/formats.cuh"

#if !BITPARITY_HAS_PTX
#include "warp_twins.cuh"
#else

BITPARITY_INLINE uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

BITPARITY_INLINE uint8* dynamic_shared() {
  extern __shared__ __align__(128) uint8 bytes[];
  return bytes;
}

// As __syncthreads(), but each warp may call it from a place of its own.
BITPARITY_INLINE void meet_block() { asm volatile("barrier.sync 0;" : : : "memory"); }

BITPARITY_INLINE void copy_16_bytes_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               : : "r"(shared_address(shared)), "l"(global) : "memory");
}

BITPARITY_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int kGroupsLeft>
BITPARITY_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kGroupsLeft) : "memory");
}

// Lane 8i + g names a row of 16 bytes, and lane 4g + t receives its word t as words[i].
BITPARITY_INLINE void load_matrices(uint32* words, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row)) : "memory");
}

// One instruction, where the compiler would spend two on two constants.
BITPARITY_INLINE uint32 and_then_xor(uint32 word, uint32 kept, uint32 flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(kept), "r"(flipped));
  return word;
}

// Half number `half` of a pair, in both halves. Spelt so, it folds into its reader.
BITPARITY_INLINE uint32 repeat_half(uint32 pair, int half) {
  uint16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// a * b + c in each half, rounded once to T.
template <class T>
BITPARITY_INLINE uint32 multiply_add_pair(uint32 a, uint32 b, uint32 c) {
  if constexpr (same<T, FP16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#define BITPARITY_MMA_SYNC(shape, type)                                                     \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "              \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c += a b. FP32 operands are read as TF32, and FP8 ones need sm_89.
template <class T>
BITPARITY_INLINE void mma_sync(float* c, const uint32* a, const uint32* b) {
  if constexpr (same<T, FP16>) BITPARITY_MMA_SYNC("m16n8k16", "f16");
  else if constexpr (same<T, BF16>) BITPARITY_MMA_SYNC("m16n8k16", "bf16");
  else if constexpr (same<T, FP32>) BITPARITY_MMA_SYNC("m16n8k8", "tf32");
  else if constexpr (same<T, E4M3>) BITPARITY_MMA_SYNC("m16n8k32", "e4m3");
  else BITPARITY_MMA_SYNC("m16n8k32", "e5m2");
}
#endif
