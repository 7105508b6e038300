// CUDA's integer and SIMD intrinsics for a host C++ compiler.
#pragma once

namespace bitparity_host {

using Wide = unsigned long long;

inline Wide joined(unsigned low, unsigned high) { return Wide(high) << 32 | low; }
inline long long distance(long long a, long long b) { return a > b ? a - b : b - a; }
inline int clamped(int x, int lowest, int highest) {
  return x < lowest ? lowest : x > highest ? highest : x;
}

// c plus the products of a's lanes with the bytes of b, from its lowest on.
template <class Lane, class Byte>
inline unsigned dot(unsigned a, unsigned b, unsigned c) {
  for (unsigned i = 0; i < 4 / sizeof(Lane); ++i) {
    c += Lane(a >> 8 * sizeof(Lane) * i) * Byte(b >> 8 * i);
  }
  return c;
}

}  // namespace bitparity_host

inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; ++i) reversed = reversed << 1 | (x >> i & 1);
  return reversed;
}
inline unsigned long long __brevll(unsigned long long x) {
  return bitparity_host::joined(__brev(x >> 32), __brev(x));
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const bitparity_host::Wide bytes = bitparity_host::joined(low, high);
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return bitparity_host::joined(low, high) << (shift < 32 ? shift : 32) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return bitparity_host::joined(low, high) >> (shift < 32 ? shift : 32);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift & 31);
}

inline int __mulhi(int a, int b) { return 1ll * a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __mul24(int a, int b) { return 1ll * (int(a * 256u) >> 8) * (int(b * 256u) >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }
inline int __hadd(int a, int b) { return (0ll + a + b) >> 1; }
inline int __rhadd(int a, int b) { return (1ll + a + b) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (0ull + a + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (1ull + a + b) >> 1; }
inline unsigned __sad(int a, int b, unsigned c) { return bitparity_host::distance(a, b) + c; }
inline unsigned __usad(unsigned a, unsigned b, unsigned c) {
  return bitparity_host::distance(a, b) + c;
}

// A and B are the arguments' types: a word, or a vector of lanes.
#define BITPARITY_DOT(name, A, B, Sum, Lane, Byte, skipped)                               \
  inline Sum name(A a, B b, Sum c) {                                                      \
    using namespace bitparity_host;                                                       \
    return dot<Lane, Byte>(same_bits<unsigned>(a), same_bits<unsigned>(b) >> skipped, c); \
  }
#define BITPARITY_DOTS(sign, Bytes, Halves)                                   \
  BITPARITY_DOT(__dp4a, Bytes, Bytes, sign int, sign char, sign char, 0)      \
  BITPARITY_DOT(__dp2a_lo, Halves, Bytes, sign int, sign short, sign char, 0) \
  BITPARITY_DOT(__dp2a_hi, Halves, Bytes, sign int, sign short, sign char, 16)
BITPARITY_DOTS(signed, int, int)
BITPARITY_DOTS(unsigned, unsigned, unsigned)
#ifdef __VECTOR_TYPES_H__
BITPARITY_DOTS(signed, char4, short2)
BITPARITY_DOTS(unsigned, uchar4, ushort2)
#endif

// `result` is worked out for each pair of lanes, a and b, and wraps to the lane's width.
#define BITPARITY_LANES(name, Lane, result)                                     \
  inline unsigned name(unsigned x, unsigned y) {                                \
    constexpr int bits = 8 * sizeof(Lane), mask = (1 << bits) - 1;              \
    unsigned word = 0;                                                          \
    for (int at = 0; at < 32; at += bits) {                                     \
      const int a = static_cast<Lane>(x >> at), b = static_cast<Lane>(y >> at); \
      word |= unsigned((result) & mask) << at;                                  \
    }                                                                           \
    return word;                                                                \
  }
#define BITPARITY_SIMD(name, sign, result)     \
  BITPARITY_LANES(name##2, sign short, result) \
  BITPARITY_LANES(name##4, sign char, result)
#define BITPARITY_EITHER_SIGN(name, result) \
  BITPARITY_SIMD(name##s, signed, result)   \
  BITPARITY_SIMD(name##u, unsigned, result)

BITPARITY_SIMD(__vadd, unsigned, a + b)
BITPARITY_SIMD(__vsub, unsigned, a - b)
BITPARITY_SIMD(__vaddss, signed, bitparity_host::clamped(a + b, ~(mask >> 1), mask >> 1))
BITPARITY_SIMD(__vaddus, unsigned, bitparity_host::clamped(a + b, 0, mask))
BITPARITY_SIMD(__vsubss, signed, bitparity_host::clamped(a - b, ~(mask >> 1), mask >> 1))
BITPARITY_SIMD(__vsubus, unsigned, bitparity_host::clamped(a - b, 0, mask))
BITPARITY_SIMD(__vhaddu, unsigned, (a + b) >> 1)
// Halves round away from zero.
BITPARITY_EITHER_SIGN(__vavg, (a + b + (a + b >= 0)) >> 1)
BITPARITY_EITHER_SIGN(__vabsdiff, a > b ? a - b : b - a)
BITPARITY_EITHER_SIGN(__vmax, a > b ? a : b)
BITPARITY_EITHER_SIGN(__vmin, a < b ? a : b)

// Where a comparison holds, __vcmp fills the lane with ones, and __vset writes 1.
#define BITPARITY_COMPARISONS(name, value)               \
  BITPARITY_SIMD(name##eq, unsigned, a == b ? value : 0) \
  BITPARITY_SIMD(name##ne, unsigned, a != b ? value : 0) \
  BITPARITY_EITHER_SIGN(name##ge, a >= b ? value : 0)    \
  BITPARITY_EITHER_SIGN(name##gt, a > b ? value : 0)     \
  BITPARITY_EITHER_SIGN(name##le, a <= b ? value : 0)    \
  BITPARITY_EITHER_SIGN(name##lt, a < b ? value : 0)
BITPARITY_COMPARISONS(__vcmp, mask)
BITPARITY_COMPARISONS(__vset, 1)

#define BITPARITY_DERIVED(lanes, dot_with_ones)                                                 \
  inline unsigned __vneg##lanes(unsigned a) { return __vsub##lanes(0, a); }                     \
  inline unsigned __vnegss##lanes(unsigned a) { return __vsubss##lanes(0, a); }                 \
  inline unsigned __vabs##lanes(unsigned a) { return __vabsdiffs##lanes(a, 0); }                \
  inline unsigned __vabsss##lanes(unsigned a) { return __vmaxs##lanes(a, __vnegss##lanes(a)); } \
  inline unsigned __vsads##lanes(unsigned a, unsigned b) {                                      \
    return dot_with_ones(__vabsdiffs##lanes(a, b), 0x01010101u, 0u);                            \
  }                                                                                             \
  inline unsigned __vsadu##lanes(unsigned a, unsigned b) {                                      \
    return dot_with_ones(__vabsdiffu##lanes(a, b), 0x01010101u, 0u);                            \
  }
BITPARITY_DERIVED(2, __dp2a_lo)
BITPARITY_DERIVED(4, __dp4a)
