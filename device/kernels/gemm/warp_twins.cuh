// The host target's twins of warp_instructions.cuh. `mma_sync` adds as Hopper's does.
#pragma once

#include "../common/formats.cuh"

namespace twin {

constexpr int kMostThreads = 1024, kMostCopiesInFlight = 1024;

inline int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

inline double two_to(int exponent) { return __longlong_as_double(int64(exponent + 1023) << 52); }
inline int exponent_of(double x) { return int(__double_as_longlong(x) >> 52 & 0x7FF) - 1023; }

// Every lane's `mine`, which stays valid until this lane's next call. The two tables alternate, so
// that a lane that runs ahead does not overwrite what the others have yet to read.
template <class Item>
inline const Item* gather(const Item& mine) {
  static Item tables[2][kMostThreads];
  static uint8 turns[kMostThreads];
  const int me = thread_in_block();
  Item* table = tables[turns[me] ^= 1];
  table[me] = mine;
  __syncwarp();
  return table + me / 32 * 32;
}

struct CopiesInFlight {
  struct {
    void* to;
    const void* from;
    uint64 group;
  } ring[kMostCopiesInFlight];
  uint64 started, finished, groups;
};
static CopiesInFlight copies[kMostThreads];

// A term of a sum, with the exponent by which the hardware lines it up.
struct Term {
  double value;
  int exponent;
};

inline Term term_of(double value, int lowest_exponent) {
  constexpr int kNeverLargest = -4096;
  return {value, value == 0 ? kNeverLargest : max(exponent_of(value), lowest_exponent)};
}

// Terms keep 25 bits below the largest exponent, and their sum is chopped to a float32.
inline float add_as_hopper(const Term* terms, int count) {
  constexpr int kBitsKept = 25, kLeastExponent = -133;
  int top = kLeastExponent;
  double plain = 0;
  for (int i = 0; i < count; ++i) top = max(top, terms[i].exponent), plain += terms[i].value;
  if (plain - plain != 0) return bitparity_host::as_gpu_result(float(plain));

  const double per_unit = two_to(kBitsKept - top);
  int64 units = 0;
  for (int i = 0; i < count; ++i) units += int64(terms[i].value * per_unit);
  const double sum = double(units) * two_to(top - kBitsKept);
  if (exponent_of(sum) > 127) return float(sum);
  const double last_bit = two_to(max(exponent_of(sum), -126) - 23);
  return float(double(int64(sum / last_bit)) * last_bit);
}

template <class T>
inline uint32 multiply_add(uint16 a, uint16 b, uint16 c) {
  const double product = double(decode<T>(a)) * decode<T>(b), addend = decode<T>(c);
  const double sum = product + addend;
  if (sum != sum) return T::nan;
  const uint32 sign = __builtin_signbit(sum) ? T::sign_bit : 0;
  const int exponent = max(exponent_of(sum), T::lowest_exponent);
  if (exponent > T::highest_exponent) return sign | (T::largest + 1);

  const double steps = __builtin_fabs(sum) * two_to(T::mantissa - exponent);
  const uint32 whole = uint32(steps);
  // What the sum lost can only matter on a tie.
  const double lost = __builtin_fabs(product) > __builtin_fabs(addend) ? addend - (sum - product)
                                                                       : product - (sum - addend);
  const bool tie_goes_up = lost == 0 ? whole & 1 : (lost < 0) == (sum < 0);
  const bool up = steps - whole == 0.5 ? tie_goes_up : steps - whole > 0.5;
  return sign | ((uint32(exponent - T::lowest_exponent) << T::mantissa) + whole + up);
}

}  // namespace twin

inline uint8* dynamic_shared() { return static_cast<uint8*>(bitparity_host::grid->dynamic_shared); }

inline void meet_block() { __syncthreads(); }

// The destination is spoilt at once and filled as late as the PTX allows, so that a missing wait
// or barrier shows every time.
inline void copy_16_bytes_async(void* shared, const void* global) {
  auto& own = twin::copies[twin::thread_in_block()];
  if (own.started - own.finished == twin::kMostCopiesInFlight) __builtin_trap();
  if ((uint64(shared) | uint64(global)) % 16) __builtin_trap();
  __builtin_memset(shared, 0xFF, 16);
  own.ring[own.started++ % twin::kMostCopiesInFlight] = {shared, global, own.groups};
}

inline void commit_copies() { ++twin::copies[twin::thread_in_block()].groups; }

template <int kGroupsLeft>
inline void wait_for_copies() {
  auto& own = twin::copies[twin::thread_in_block()];
  for (; own.finished < own.started; ++own.finished) {
    const auto& copy = own.ring[own.finished % twin::kMostCopiesInFlight];
    if (copy.group + kGroupsLeft >= own.groups) break;
    __builtin_memcpy(copy.to, copy.from, 16);
  }
}

inline void load_matrices(uint32* words, const void* row) {
  // Reading the row before the lanes meet keeps out what a lane that runs ahead does next.
  struct Row {
    uint32 words[4];
  };
  if (uint64(row) % 16) __builtin_trap();
  const Row* rows = twin::gather(*static_cast<const Row*>(row));
  const int lane = bitparity_host::lane();
  for (int i = 0; i < 4; ++i) words[i] = rows[8 * i + lane / 4].words[lane % 4];
}

inline uint32 and_then_xor(uint32 word, uint32 kept, uint32 flipped) {
  return (word & kept) ^ flipped;
}

inline uint32 repeat_half(uint32 pair, int half) { return uint16(pair >> 16 * half) * 0x10001u; }

template <class T>
inline uint32 multiply_add_pair(uint32 a, uint32 b, uint32 c) {
  return twin::multiply_add<T>(a, b, c) | twin::multiply_add<T>(a >> 16, b >> 16, c >> 16) << 16;
}

template <class T>
inline void mma_sync(float* c, const uint32* a, const uint32* b) {
  static_assert(T::bits == 16, "the twin takes float16 and bfloat16");
  struct Fragments {
    twin::Term a[4][2], b[2][2];
  } mine;
  const auto item = [](uint32 pair, int half) {
    return twin::term_of(decode<T>(uint16(pair >> 16 * half)), T::lowest_exponent);
  };
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < 4; ++i) mine.a[i][half] = item(a[i], half);
    for (int i = 0; i < 2; ++i) mine.b[i][half] = item(b[i], half);
  }
  const Fragments* lanes = twin::gather(mine);
  const int lane = bitparity_host::lane();
  for (int i = 0; i < 4; ++i) {
    const Fragments* row = lanes + lane / 4 * 4;
    const Fragments* column = lanes + (lane % 4 * 2 + i % 2) * 4;
    twin::Term terms[17];
    for (int k = 0; k < 16; ++k) {
      const twin::Term left = row[k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2];
      const twin::Term right = column[k % 8 / 2].b[k / 8][k % 2];
      terms[k] = {left.value * right.value, left.exponent + right.exponent};
    }
    terms[16] = twin::term_of(c[i], -126);
    c[i] = twin::add_as_hopper(terms, 17);
  }
}
