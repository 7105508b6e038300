// CUDA's keywords, indices and common intrinsics for a host C++ compiler.
// It includes no library header, which keeps each build to a fraction of a second.
#pragma once

#include "grid.h"

// CUDA's own headers, if they came first, give these meanings that a host compiler ignores.
#undef __global__
#undef __device__
#undef __host__
#undef __constant__
#undef __forceinline__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

namespace bitparity_host {

static Grid* grid;

template <class To, class From>
inline To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// A GPU gives one NaN for every operation; a CPU keeps payloads and may set the sign.
inline float as_gpu_result(float x) { return x == x ? x : same_bits<float>(0x7FFFFFFFu); }

inline unsigned lane() {
  const Index thread = grid->thread, size = grid->block_size;
  return ((thread.z * size.y + thread.y) * size.x + thread.x) % 32;
}

// `source` counts within the lane's group of `width`; outside it, a lane reads itself.
template <class T>
inline T shuffle(unsigned lanes, T value, int source, int width) {
  const unsigned from = source >= 0 && source < width ? lane() / width * width + source : lane();
  return same_bits<T>(grid->exchange(lanes, same_bits<unsigned long long>(value), from).value);
}

template <class T, class Update>
inline T atomically(T* address, Update update) {
  const T old = *address;
  *address = update(old);
  return old;
}

template <class... Parameters>
inline void call(void (*kernel)(Parameters...), void** arguments) {
  // Unlike a call's arguments, those of a braced list are evaluated in order.
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}

}  // namespace bitparity_host

#define BITPARITY_ENTRY(symbol, ...)                                       \
  extern "C" __attribute__((used, visibility("default"))) void symbol(     \
      bitparity_host::Grid* grid, void** arguments) {                      \
    bitparity_host::grid = grid;                                           \
    bitparity_host::call(__VA_ARGS__, arguments);                          \
  }

#define threadIdx (bitparity_host::grid->thread)
#define blockIdx (bitparity_host::grid->block)
#define blockDim (bitparity_host::grid->block_size)
#define gridDim (bitparity_host::grid->grid_size)
constexpr int warpSize = 32;

inline void __syncthreads() { bitparity_host::grid->barrier(); }
inline void __threadfence() {}
inline unsigned __ballot_sync(unsigned lanes, int holds) {
  return bitparity_host::grid->exchange(lanes, holds != 0, 0).ballot;
}
inline void __syncwarp(unsigned lanes = ~0u) { __ballot_sync(lanes, 0); }
inline int __any_sync(unsigned lanes, int holds) { return __ballot_sync(lanes, holds) != 0; }
inline int __all_sync(unsigned lanes, int holds) { return __ballot_sync(lanes, !holds) == 0; }

#define BITPARITY_SHUFFLE(name, source)                                \
  template <class T>                                                   \
  inline T name(unsigned lanes, T value, int operand, int width = 32) { \
    [[maybe_unused]] const int own = bitparity_host::lane() % width;   \
    return bitparity_host::shuffle(lanes, value, source, width);       \
  }
BITPARITY_SHUFFLE(__shfl_sync, operand & (width - 1))
BITPARITY_SHUFFLE(__shfl_xor_sync, own ^ operand)
BITPARITY_SHUFFLE(__shfl_down_sync, own + operand)
BITPARITY_SHUFFLE(__shfl_up_sync, own - operand)

#define BITPARITY_ATOMIC(name, result)                                            \
  template <class T, class U>                                                     \
  inline T name(T* address, U operand) {                                          \
    const T value = operand;                                                      \
    return bitparity_host::atomically(address, [=](T old) -> T { return result; }); \
  }
BITPARITY_ATOMIC(atomicAdd, old + value)
BITPARITY_ATOMIC(atomicMax, old > value ? old : value)
BITPARITY_ATOMIC(atomicMin, old < value ? old : value)
BITPARITY_ATOMIC(atomicOr, old | value)
BITPARITY_ATOMIC(atomicAnd, old & value)
BITPARITY_ATOMIC(atomicExch, value)

// The C library's own declarations, so that including <math.h> as well does no harm.
extern "C" {
float fabsf(float) noexcept;
float floorf(float) noexcept;
float ceilf(float) noexcept;
float rintf(float) noexcept;
float roundf(float) noexcept;
float truncf(float) noexcept;
float sqrtf(float) noexcept;
float tanhf(float) noexcept;
float erff(float) noexcept;
float expf(float) noexcept;
float exp2f(float) noexcept;
float log2f(float) noexcept;
float fminf(float, float) noexcept;
float fmaxf(float, float) noexcept;
float copysignf(float, float) noexcept;
float ldexpf(float, int) noexcept;
float fmaf(float, float, float) noexcept;
double log2(double) noexcept;
double sqrt(double) noexcept;
}

namespace bitparity_host {
// The C library lets a signalling NaN through; a GPU drops every NaN, and orders -0 below +0.
inline float smaller(float a, float b) {
  return as_gpu_result(b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b);
}
inline float larger(float a, float b) {
  return as_gpu_result(b != b || a > b || (a == b && !__builtin_signbit(a)) ? a : b);
}
}  // namespace bitparity_host
#define fminf bitparity_host::smaller
#define fmaxf bitparity_host::larger

template <class A, class B>
inline auto min(A a, B b) -> decltype(a + b) { return b < a ? b : a; }
template <class A, class B>
inline auto max(A a, B b) -> decltype(a + b) { return b > a ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline float __fadd_rn(float a, float b) { return bitparity_host::as_gpu_result(a + b); }
inline float __fsub_rn(float a, float b) { return bitparity_host::as_gpu_result(a - b); }
inline float __fmul_rn(float a, float b) { return bitparity_host::as_gpu_result(a * b); }
inline float __fdiv_rn(float a, float b) { return bitparity_host::as_gpu_result(a / b); }
inline float __fsqrt_rn(float a) { return bitparity_host::as_gpu_result(sqrtf(a)); }
inline float __frcp_rn(float a) { return __fdiv_rn(1.0f, a); }
inline float __fmaf_rn(float a, float b, float c) {
  return bitparity_host::as_gpu_result(fmaf(a, b, c));
}
inline float __fdividef(float a, float b) { return __fdiv_rn(a, b); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.0f), 1.0f); }
inline int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : x <= -0x1p31f ? -0x7FFFFFFF - 1 : int(x);
}
inline unsigned __float2uint_rz(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(x) : 0; }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

inline unsigned __float_as_uint(float x) { return bitparity_host::same_bits<unsigned>(x); }
inline int __float_as_int(float x) { return bitparity_host::same_bits<int>(x); }
inline float __uint_as_float(unsigned x) { return bitparity_host::same_bits<float>(x); }
inline float __int_as_float(int x) { return bitparity_host::same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return bitparity_host::same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return bitparity_host::same_bits<double>(x); }

template <class T>
inline T __ldg(const T* address) { return *address; }

// Last, since it uses same_bits.
#include "integer_intrinsics.h"

// Defined for a user's file, and not for the in-tree kernels.
#ifdef BITPARITY
#include "device_library.h"
#endif
