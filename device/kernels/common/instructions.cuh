// Every PTX instruction that the kernels name, one wrapper each.
//
// The conversions exist only where the chip has them: callers test the BITPARITY_HAS_* macros.
// In a pair conversion the first argument lands in the low half.
#pragma once

using int8 = signed char;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

#define BITPARITY_INLINE __device__ __forceinline__

#ifdef __CUDA_ARCH__
#define BITPARITY_HAS_PTX 1
#define BITPARITY_HAS_FP8 (__CUDA_ARCH__ >= 890)
#else
#define BITPARITY_HAS_PTX 0
#define BITPARITY_HAS_FP8 0
#endif
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ >= 1000
#define BITPARITY_HAS_MX 1
#else
#define BITPARITY_HAS_MX 0
#endif

BITPARITY_INLINE bool is_nan(float x) { return x != x; }
BITPARITY_INLINE float quiet_nan() { return __uint_as_float(0x7FFFFFFFu); }

BITPARITY_INLINE float flush_subnormal(float x) {
  const uint32 bits = __float_as_uint(x);
  return __uint_as_float((bits & 0x7F800000u) ? bits : bits & 0x80000000u);
}

// Within 1 ulp on a GPU; the host target rounds correctly, which is one of the allowed results.
BITPARITY_INLINE float approximate_reciprocal(float x) {
#if BITPARITY_HAS_PTX
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return flush_subnormal(1.0f / flush_subnormal(x));
#endif
}

// As approximate as that reciprocal, but nothing is flushed.
BITPARITY_INLINE float full_range_quotient(float a, float b) {
#if BITPARITY_HAS_PTX
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  if (fabsf(b) > 0x1p126f) a *= 0.25f, b *= 0.25f;
  if (fabsf(b) < 0x1p-126f) a *= 0x1p24f, b *= 0x1p24f;
  return a * approximate_reciprocal(b);
#endif
}

// Within 2**-11. The host target errs by up to 2**-12, so that it cannot pass for tanhf.
BITPARITY_INLINE float approximate_tanh(float x) {
#if BITPARITY_HAS_PTX
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  const float close = tanhf(x);
  return fabsf(close) >= 0x1p-126f ? __uint_as_float(__float_as_uint(close) & ~0x7FFu) : close;
#endif
}

// Within 2 ulp.
BITPARITY_INLINE float inverse_root(float x) {
#if BITPARITY_HAS_PTX
  return rsqrtf(x);
#else
  return __fdiv_rn(1.0f, __fsqrt_rn(x));
#endif
}

// Only a hint, from Hopper on. The address and the size are multiples of 16.
BITPARITY_INLINE void prefetch_into_l2(const void* address, uint32 bytes) {
#if BITPARITY_HAS_PTX && __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// For a kernel that is launched with `starts_early`: waits until the stream's earlier work is done
// and visible, and lets the next such kernel start and wait in turn. Every thread calls it before
// its first access. No input may be `__restrict__`, or the compiler may load it ahead of the wait.
BITPARITY_INLINE void await_earlier_kernels() {
#if BITPARITY_HAS_PTX && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

BITPARITY_INLINE void prefetch_line(const void* address) {
#if BITPARITY_HAS_PTX
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The same wait. The blocks that may have to sit it out first call `prefetch`, to ask for the lines
// that they will load. That is safe, since L2 also sees whatever is written to them later.
template <class Prefetch>
BITPARITY_INLINE void await_earlier_kernels(Prefetch prefetch) {
  constexpr uint32 kFirstBlocks = 1024;
  if (blockIdx.x < kFirstBlocks) prefetch();
  await_earlier_kernels();
}

// All 32 lanes must call it.
BITPARITY_INLINE int largest_in_warp(int x) {
#if BITPARITY_HAS_PTX && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, x);
#else
  for (int distance = 16; distance; distance /= 2) x = max(x, __shfl_xor_sync(~0u, x, distance));
  return x;
#endif
}

BITPARITY_INLINE float max_keeping_nan(float a, float b) {
#if BITPARITY_HAS_PTX && __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return is_nan(a) || is_nan(b) ? quiet_nan() : fmaxf(a, b);
#endif
}

#define BITPARITY_NARROW_PAIR(name, instruction, result_type, constraint)            \
  BITPARITY_INLINE uint32 name(float low, float high) {                              \
    result_type pair;                                                                \
    asm(instruction " %0, %2, %1;" : "=" constraint(pair) : "f"(low), "f"(high));    \
    return pair;                                                                     \
  }

#define BITPARITY_WIDEN_PAIR(name, instruction)                                      \
  BITPARITY_INLINE uint32 name(uint32 pair) {                                        \
    uint32 halves;                                                                   \
    asm(instruction " %0, %1;" : "=r"(halves) : "h"(uint16(pair)));                  \
    return halves;                                                                   \
  }

#define BITPARITY_OF_TWO_PAIRS(name, instruction)                                    \
  BITPARITY_INLINE uint32 name(uint32 a, uint32 b) {                                 \
    uint32 pair;                                                                     \
    asm(instruction " %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));                   \
    return pair;                                                                     \
  }

#if BITPARITY_HAS_PTX
BITPARITY_INLINE uint32 cvt_to_int8x2(int low, int high) {
  uint32 pair;
  asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, 0;" : "=r"(pair) : "r"(low), "r"(high));
  return pair;
}

BITPARITY_INLINE float cvt_from_fp16(uint32 half) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(uint16(half)));
  return result;
}
#endif

#if BITPARITY_HAS_PTX && __CUDA_ARCH__ >= 800
#define BITPARITY_HAS_16_BIT_PAIRS 1
BITPARITY_NARROW_PAIR(cvt_to_fp16x2, "cvt.rn.f16x2.f32", uint32, "r")
BITPARITY_NARROW_PAIR(cvt_to_bf16x2, "cvt.rn.bf16x2.f32", uint32, "r")
BITPARITY_OF_TWO_PAIRS(min_fp16x2, "min.f16x2")
BITPARITY_OF_TWO_PAIRS(min_bf16x2, "min.bf16x2")
BITPARITY_OF_TWO_PAIRS(max_fp16x2, "max.f16x2")
BITPARITY_OF_TWO_PAIRS(max_bf16x2, "max.bf16x2")
BITPARITY_OF_TWO_PAIRS(max_nan_fp16x2, "max.NaN.f16x2")
BITPARITY_OF_TWO_PAIRS(max_nan_bf16x2, "max.NaN.bf16x2")
#else
#define BITPARITY_HAS_16_BIT_PAIRS 0
#endif

#if BITPARITY_HAS_FP8
BITPARITY_NARROW_PAIR(cvt_to_e4m3x2, "cvt.rn.satfinite.e4m3x2.f32", uint16, "h")
BITPARITY_NARROW_PAIR(cvt_to_e5m2x2, "cvt.rn.satfinite.e5m2x2.f32", uint16, "h")
BITPARITY_WIDEN_PAIR(cvt_from_e4m3x2, "cvt.rn.f16x2.e4m3x2")
BITPARITY_WIDEN_PAIR(cvt_from_e5m2x2, "cvt.rn.f16x2.e5m2x2")
#endif

#if BITPARITY_HAS_MX
BITPARITY_NARROW_PAIR(cvt_to_e2m3x2, "cvt.rn.satfinite.e2m3x2.f32", uint16, "h")
BITPARITY_NARROW_PAIR(cvt_to_e3m2x2, "cvt.rn.satfinite.e3m2x2.f32", uint16, "h")
BITPARITY_NARROW_PAIR(cvt_up_to_e8m0x2, "cvt.rp.satfinite.ue8m0x2.f32", uint16, "h")
BITPARITY_NARROW_PAIR(cvt_down_to_e8m0x2, "cvt.rz.satfinite.ue8m0x2.f32", uint16, "h")
BITPARITY_WIDEN_PAIR(cvt_from_e2m3x2, "cvt.rn.f16x2.e2m3x2")
BITPARITY_WIDEN_PAIR(cvt_from_e3m2x2, "cvt.rn.f16x2.e3m2x2")

// An E2M1 pair is one byte, and inline PTX has no constraint for byte registers.
BITPARITY_INLINE uint32 cvt_to_e2m1x2(float low, float high) {
  uint32 pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

BITPARITY_INLINE uint32 cvt_from_e2m1x2(uint32 pair) {
  uint32 halves;
  asm("{ .reg .b8 pair; cvt.u8.u32 pair, %1; cvt.rn.f16x2.e2m1x2 %0, pair; }"
      : "=r"(halves)
      : "r"(pair));
  return halves;
}
#endif
