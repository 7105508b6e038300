// What users' kernels call and CUDA's headers give only to a GPU's compiler.
// The in-tree kernels do without it, since it needs the C library's and CUDA's headers first.
#pragma once

#include <fenv.h>

#undef __noinline__
#define __noinline__
#define __builtin_assume(holds) ((void)0)
inline void __trap() { __builtin_trap(); }
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return bitparity_host::as_gpu_result(rsqrt(double(x))); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float fdividef(float a, float b) { return __fdividef(a, b); }
inline float normcdff(float x) { return erfc(-x * M_SQRT1_2) / 2; }

// The fast functions take a GPU's steps through base 2, but not its approximations of those.
// They are macros because glibc declares these names and does not export them.
namespace bitparity_host {
inline float fast_exp(float x) { return exp2f(x * float(M_LOG2E)); }
inline float fast_exp10(float x) { return exp2f(x * float(M_LN10 / M_LN2)); }
inline float fast_log(float x) { return log2f(x) * float(M_LN2); }
inline float fast_log10(float x) { return log2f(x) * float(M_LN2 / M_LN10); }
inline float fast_pow(float x, float y) { return exp2f(y * log2f(x)); }
}  // namespace bitparity_host
#define __expf bitparity_host::fast_exp
#define __exp10f bitparity_host::fast_exp10
#define __logf bitparity_host::fast_log
#define __log10f bitparity_host::fast_log10
#define __powf bitparity_host::fast_pow
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

namespace bitparity_host {

// `volatile` keeps the arithmetic between the two changes of mode.
template <class Operation>
inline float rounded(int direction, Operation operation) {
  const int before = fegetround();
  fesetround(direction);
  const volatile float result = operation();
  fesetround(before);
  return as_gpu_result(result);
}

// A double holds the product. The sum is rounded to odd, so that it rounds to 16 bits only once.
template <class T>
inline T fused(T a, T b, T c) {
  const double product = double(float(a)) * float(b), addend = float(c), sum = product + addend;
  const double part = sum - product, lost = (product - (sum - part)) + (addend - part);
  const bool needs_odd = lost != 0 && isfinite(sum) && same_bits<long long>(sum) % 2 == 0;
  return T(needs_odd ? nextafter(sum, lost * INFINITY) : sum);
}

inline int counted_in_block(bool holds) {
  static int count;
  __syncthreads();
  count = 0;
  __syncthreads();
  count += holds;
  __syncthreads();
  return count;
}

// Calls `visit` with the number and the value of each of `lanes`.
template <class T, class Visit>
inline void for_each_lane(unsigned lanes, T value, Visit visit) {
  for (int lane = 0; lane < 32; ++lane)
    if (lanes >> lane & 1) visit(lane, __shfl_sync(lanes, value, lane));
}

}  // namespace bitparity_host

#define BITPARITY_DIRECTED(name, direction, result, ...) \
  inline float name(__VA_ARGS__) { return bitparity_host::rounded(direction, [&] { return result; }); }
#define BITPARITY_DIRECTION(suffix, direction)                                                   \
  BITPARITY_DIRECTED(__fadd_##suffix, direction, a + b, volatile float a, float b)               \
  BITPARITY_DIRECTED(__fsub_##suffix, direction, a - b, volatile float a, float b)               \
  BITPARITY_DIRECTED(__fmul_##suffix, direction, a * b, volatile float a, float b)               \
  BITPARITY_DIRECTED(__fdiv_##suffix, direction, a / b, volatile float a, float b)               \
  BITPARITY_DIRECTED(__frcp_##suffix, direction, 1 / a, volatile float a)                        \
  BITPARITY_DIRECTED(__fsqrt_##suffix, direction, sqrtf(a), volatile float a)                    \
  BITPARITY_DIRECTED(__fmaf_##suffix, direction, fmaf(a, b, c), volatile float a, float b, float c) \
  BITPARITY_DIRECTED(__int2float_##suffix, direction, float(n), volatile int n)                  \
  BITPARITY_DIRECTED(__uint2float_##suffix, direction, float(n), volatile unsigned n)
BITPARITY_DIRECTION(ru, FE_UPWARD)
BITPARITY_DIRECTION(rd, FE_DOWNWARD)
BITPARITY_DIRECTION(rz, FE_TOWARDZERO)
inline float __int2float_rn(int n) { return n; }
inline float __uint2float_rn(unsigned n) { return n; }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline unsigned __float2uint_rn(float x) { return __float2uint_rz(rintf(x)); }
inline unsigned __float2uint_ru(float x) { return __float2uint_rz(ceilf(x)); }
inline unsigned __float2uint_rd(float x) { return __float2uint_rz(floorf(x)); }

// For float16 and bfloat16, alone and in pairs.
template <class T>
inline T __hfma(T a, T b, T c) { return bitparity_host::fused(a, b, c); }
template <class T>
inline T __hfma2(T a, T b, T c) { return T(__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)); }
#define BITPARITY_OF_HALVES(name, function)             \
  template <class T>                                    \
  inline T h##name(T x) { return T(function(float(x))); } \
  template <class T>                                    \
  inline T h2##name(T pair) { return T(h##name(pair.x), h##name(pair.y)); }
BITPARITY_OF_HALVES(exp, expf)
BITPARITY_OF_HALVES(exp2, exp2f)
BITPARITY_OF_HALVES(log, logf)
BITPARITY_OF_HALVES(log2, log2f)
BITPARITY_OF_HALVES(sin, sinf)
BITPARITY_OF_HALVES(cos, cosf)
BITPARITY_OF_HALVES(tanh, tanhf)
BITPARITY_OF_HALVES(sqrt, sqrtf)
BITPARITY_OF_HALVES(rsqrt, rsqrtf)
BITPARITY_OF_HALVES(rcp, __frcp_rn)
BITPARITY_OF_HALVES(rint, rintf)
BITPARITY_OF_HALVES(floor, floorf)
BITPARITY_OF_HALVES(ceil, ceilf)
BITPARITY_OF_HALVES(trunc, truncf)

// A hint for the caches changes no value.
#define BITPARITY_LOAD(name) \
  template <class T>         \
  inline T name(const T* address) { return *address; }
#define BITPARITY_STORE(name)  \
  template <class T, class U>  \
  inline void name(T* address, U value) { *address = value; }
BITPARITY_LOAD(__ldca)
BITPARITY_LOAD(__ldcg)
BITPARITY_LOAD(__ldcs)
BITPARITY_LOAD(__ldcv)
BITPARITY_LOAD(__ldlu)
BITPARITY_STORE(__stcg)
BITPARITY_STORE(__stcs)
BITPARITY_STORE(__stwb)
BITPARITY_STORE(__stwt)

BITPARITY_ATOMIC(atomicSub, old - value)
BITPARITY_ATOMIC(atomicXor, old ^ value)
BITPARITY_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
BITPARITY_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T, class U, class V>
inline T atomicCAS(T* address, U expected, V value) {
  return bitparity_host::atomically(address, [=](T old) { return old == T(expected) ? T(value) : old; });
}

inline int __syncthreads_count(int holds) { return bitparity_host::counted_in_block(holds); }
inline int __syncthreads_or(int holds) { return __syncthreads_count(holds) != 0; }
inline int __syncthreads_and(int holds) { return __syncthreads_count(!holds) == 0; }

#define BITPARITY_REDUCTION(name, joined)                                    \
  template <class T>                                                         \
  inline T __reduce_##name##_sync(unsigned lanes, T value) {                 \
    T result{};                                                              \
    bitparity_host::for_each_lane(lanes, value, [&](int lane, T other) {     \
      result = lane == __builtin_ctz(lanes) ? other : T(joined);             \
    });                                                                      \
    return result;                                                           \
  }
BITPARITY_REDUCTION(add, unsigned(result) + unsigned(other))
BITPARITY_REDUCTION(min, min(result, other))
BITPARITY_REDUCTION(max, max(result, other))
BITPARITY_REDUCTION(and, result & other)
BITPARITY_REDUCTION(or, result | other)
BITPARITY_REDUCTION(xor, result ^ other)

template <class T>
inline unsigned __match_any_sync(unsigned lanes, T value) {
  unsigned same = 0;
  bitparity_host::for_each_lane(lanes, value, [&](int lane, T other) {
    same |= unsigned(__builtin_memcmp(&other, &value, sizeof(T)) == 0) << lane;
  });
  return same;
}
