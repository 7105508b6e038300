// The PTX of sm_90a: barriers in shared memory, the tensor memory accelerator and wgmma.
// None of it has a twin on the host target. Shared memory goes by its 32-bit address.
#pragma once

#include "warp_instructions.cuh"

// What cuTensorMapEncodeTiled writes.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

#define BITPARITY_ORDERED(instruction, ...) asm volatile(instruction : : __VA_ARGS__ : "memory")

BITPARITY_INLINE void init_barrier(uint32 barrier, uint32 arrivals) {
  BITPARITY_ORDERED("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(barrier), "r"(arrivals));
}

BITPARITY_INLINE void publish_barriers() {
  BITPARITY_ORDERED("fence.mbarrier_init.release.cluster;");
}

BITPARITY_INLINE void arrive_expecting(uint32 barrier, uint32 bytes) {
  BITPARITY_ORDERED("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
                    "r"(barrier), "r"(bytes));
}

// Arrives at the barrier that has this address in block number `rank` of the cluster.
BITPARITY_INLINE void arrive_in_block(uint32 barrier, uint32 rank) {
  BITPARITY_ORDERED("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
                    "mbarrier.arrive.shared::cluster.b64 _, [remote]; }", "r"(barrier), "r"(rank));
}

// Returns once the phase of this parity is over. A new barrier counts parity 1 as over.
BITPARITY_INLINE void wait_for_phase(uint32 barrier, uint32 parity) {
  BITPARITY_ORDERED("{ .reg .pred over; again: "
                    "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; "
                    "@!over bra again; }", "r"(barrier), "r"(parity));
}

BITPARITY_INLINE void sync_cluster() {
  BITPARITY_ORDERED("barrier.cluster.arrive; barrier.cluster.wait;");
}

// Lets the accelerator and wgmma see this thread's ordinary stores to shared memory.
BITPARITY_INLINE void publish_shared_stores() {
  BITPARITY_ORDERED("fence.proxy.async.shared::cta;");
}

// Whatever lies outside the tensor loads as zero, and is not stored.
BITPARITY_INLINE void load_box(uint32 to, const TensorMap& map, int row, int column,
                               uint32 barrier) {
  BITPARITY_ORDERED("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                    "[%0], [%1, {%2, %3}], [%4];",
                    "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier));
}

// The same, into each block whose rank is a bit of `blocks`, and counted at each one's barrier.
BITPARITY_INLINE void load_box_for(uint16 blocks, uint32 to, const TensorMap& map, int row,
                                   int column, uint32 barrier) {
  BITPARITY_ORDERED("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;",
                    "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks));
}

BITPARITY_INLINE void store_box(const TensorMap& map, int row, int column, uint32 from) {
  BITPARITY_ORDERED("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; "
                    "cp.async.bulk.commit_group;", "l"(&map), "r"(column), "r"(row), "r"(from));
}

template <int kStoresLeft>
BITPARITY_INLINE void wait_until_boxes_are_read() {
  BITPARITY_ORDERED("cp.async.bulk.wait_group.read %0;", "n"(kStoresLeft));
}

template <int kRegisters>
BITPARITY_INLINE void give_up_registers() {
  BITPARITY_ORDERED("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(kRegisters));
}

template <int kRegisters>
BITPARITY_INLINE void take_registers() {
  BITPARITY_ORDERED("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(kRegisters));
}

// An operand of wgmma: rows of 128 bytes, whose 16-byte chunk number i lies at i ^ (row % 8).
// `address` is that of a row on a 1024-byte boundary, plus the bytes of k to skip.
BITPARITY_INLINE uint64 swizzled_operand(uint32 address) {
  constexpr uint64 kSwizzleOf128 = 1ull << 62, kEightRowsApart = uint64(1024 / 16) << 32;
  return kSwizzleOf128 | kEightRowsApart | (address & 0x3FFFF) / 16;
}

// Keeps the compiler from moving a use of the sums across a wgmma that is still in flight.
template <int kCount>
BITPARITY_INLINE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i]) : : "memory");
}

BITPARITY_INLINE void begin_wgmmas() { BITPARITY_ORDERED("wgmma.fence.sync.aligned;"); }
BITPARITY_INLINE void commit_wgmmas() { BITPARITY_ORDERED("wgmma.commit_group.sync.aligned;"); }

template <int kGroupsLeft>
BITPARITY_INLINE void wait_for_wgmmas() {
  BITPARITY_ORDERED("wgmma.wait_group.sync.aligned %0;", "n"(kGroupsLeft));
}

#define BITPARITY_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BITPARITY_SUMS_16(i) \
  BITPARITY_SUMS_4(i), BITPARITY_SUMS_4(i + 4), BITPARITY_SUMS_4(i + 8), BITPARITY_SUMS_4(i + 12)
#define BITPARITY_WGMMA(depth_and_types, transposes)                                              \
  asm volatile(                                                                                   \
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0; wgmma.mma_async.sync.aligned.m64n128"         \
      depth_and_types " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "  \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "          \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "          \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "         \
      "%64, %65, adds, 1, 1" transposes "; }"                                                     \
      : BITPARITY_SUMS_16(0), BITPARITY_SUMS_16(16), BITPARITY_SUMS_16(32), BITPARITY_SUMS_16(48) \
      : "l"(a), "l"(b), "r"(int(adds)))

// d = a b, or d += a b, for 64 rows of a, 128 rows of b and 32 bytes of k. In warp w of the four,
// lane 4g + t has the columns 8j + 2t and the next: d[4j] and d[4j + 1] of row 16w + g, and
// d[4j + 2] and d[4j + 3] eight rows down.
template <class A, class B>
BITPARITY_INLINE void wgmma(float (&d)[64], uint64 a, uint64 b, bool adds) {
  if constexpr (same<A, FP16>) BITPARITY_WGMMA("k16.f32.f16.f16", ", 0, 0");
  else if constexpr (same<A, BF16>) BITPARITY_WGMMA("k16.f32.bf16.bf16", ", 0, 0");
  else if constexpr (same<A, FP32>) BITPARITY_WGMMA("k8.f32.tf32.tf32", "");
  else if constexpr (same<A, E4M3> && same<B, E4M3>) BITPARITY_WGMMA("k32.f32.e4m3.e4m3", "");
  else if constexpr (same<A, E4M3>) BITPARITY_WGMMA("k32.f32.e4m3.e5m2", "");
  else if constexpr (same<B, E4M3>) BITPARITY_WGMMA("k32.f32.e5m2.e4m3", "");
  else BITPARITY_WGMMA("k32.f32.e5m2.e5m2", "");
}
