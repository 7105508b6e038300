// A tensor's statistics in one pass over it, with the same bits on every call.
//
//   x        [count], 16-byte aligned
//   scale    for a Target other than NoCast: the losses of saturate(x * scale) are counted too
//   tallies  [blocks of gather], which finish merges in one block
//
// A thread sums each batch of its values in float32, and its batches in float64. Deviations are
// taken from the batch's mean and then from x[0], so a large mean cancels before it is squared.
#include "../common/extremes.cuh"

struct NoCast {};

BITPARITY_INLINE float infinity() { return __uint_as_float(0x7F800000u); }

struct Tally {
  double total, magnitudes, offsets, squared_offsets, squared_error;  // offsets are from x[0]
  int64 zero_codes, flushed, overflowed;
  float lowest, highest, smallest;  // `highest` keeps a NaN, and `smallest` passes over zeros
};

BITPARITY_INLINE Tally empty_tally() {
  return {0, 0, 0, 0, 0, 0, 0, 0, infinity(), -infinity(), infinity()};
}

BITPARITY_INLINE Tally merged(const Tally& a, const Tally& b) {
  return {a.total + b.total,
          a.magnitudes + b.magnitudes,
          a.offsets + b.offsets,
          a.squared_offsets + b.squared_offsets,
          a.squared_error + b.squared_error,
          a.zero_codes + b.zero_codes,
          a.flushed + b.flushed,
          a.overflowed + b.overflowed,
          fminf(a.lowest, b.lowest),
          max_keeping_nan(a.highest, b.highest),
          fminf(a.smallest, b.smallest)};
}

// All threads of the block must call it. Only thread 0 gets the whole.
BITPARITY_INLINE Tally merged_over_block(Tally own) {
  __shared__ Tally offered[kThreads];
  for (int half = kThreads / 2; half; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) offered[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < half) own = merged(own, offered[threadIdx.x + half]);
  }
  return own;
}

template <class Target>
struct RoundTrip {
  float scale, scale_inv;

  BITPARITY_INLINE uint32 codes(float low, float high) const {
    return encode_pair<Target, Rounding::nearest_even, true>(__fmul_rn(low, scale),
                                                             __fmul_rn(high, scale));
  }

  // What the round trip adds to x, whose code is one of `pair`.
  BITPARITY_INLINE float error(float x, uint32 pair, int which) const {
#if BITPARITY_HAS_FP8
    const uint32 halves = same<Target, E4M3> ? cvt_from_e4m3x2(pair) : cvt_from_e5m2x2(pair);
    return __fmaf_rn(cvt_from_fp16(halves >> 16 * which), scale_inv, -x);
#else
    return __fmaf_rn(decode<Target>(pair >> 8 * which), scale_inv, -x);
#endif
  }

  BITPARITY_INLINE float limit() const { return __fmul_rn(largest_value<Target>(), scale_inv); }
};

template <class Target>
constexpr bool casts = !same<Target, NoCast>;

// Any one value, in float64.
template <class Target>
BITPARITY_INLINE void add_value(Tally& tally, float x, double pivot, RoundTrip<Target> trip) {
  const double offset = x - pivot;
  Tally one = {x, fabsf(x), offset, offset * offset, 0, 0, 0, 0, x, x,
               x == 0 ? infinity() : fabsf(x)};
  if constexpr (casts<Target>) {
    const uint32 pair = trip.codes(x, 0) & 0xFF;
    const double error = trip.error(x, pair, 0);
    one.squared_error = error * error;
    one.zero_codes = pair == 0;
    one.flushed = !(pair & 0x7F) && x != 0;
    one.overflowed = fabsf(x) > trip.limit();
  }
  tally = merged(tally, one);
}

// Of a batch. `least` is its least magnitude, and `smallest` the least one above zero.
struct Range {
  float lowest, highest, least, smallest;
};

// Most batches hold nothing to count, which their range shows.
template <class Target, int kCount>
BITPARITY_INLINE void add_losses(Tally& tally, const float (&x)[kCount], Range range,
                                 RoundTrip<Target> trip) {
  const auto flushes = [&](float value) { return !(trip.codes(value, 0) & 0x7F); };
  float squared_error = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float error = trip.error(x[i], trip.codes(x[i & ~1], x[i | 1]), i & 1);
    squared_error = __fmaf_rn(error, error, squared_error);
  }
  tally.squared_error += squared_error;
  if (flushes(range.least)) {
    int zero_codes = kCount;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint32 codes = trip.codes(x[i], x[i + 1]) | trip.codes(x[i + 2], x[i + 3]) << 16;
      // 127 more than a code's magnitude reaches the sign's place unless that is zero.
      zero_codes -= __popc(((codes & 0x7F7F7F7Fu) + 0x7F7F7F7Fu | codes) & 0x80808080u);
    }
    tally.zero_codes += zero_codes;
    if (flushes(range.smallest)) {
      int flushed = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        flushed += !(trip.codes(x[i & ~1], x[i | 1]) & 0x7F << 8 * (i & 1)) && x[i] != 0;
      }
      tally.flushed += flushed;
    }
  }
  if (fmaxf(-range.lowest, range.highest) > trip.limit()) {
    int overflowed = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) overflowed += fabsf(x[i]) > trip.limit();
    tally.overflowed += overflowed;
  }
}

// False, with nothing added, if float32 could not hold the squares.
template <class Input, class Target, int kCount>
BITPARITY_INLINE bool add_batch(Tally& tally, const float (&x)[kCount], float lowest, float highest,
                                double pivot, RoundTrip<Target> trip) {
  float least = fabsf(x[0]), total = x[0], magnitudes = least;
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    least = fminf(least, fabsf(x[i]));
    total += x[i];
    magnitudes += fabsf(x[i]);
  }
  if (!(magnitudes < 0x1p50f && (magnitudes > 0x1p-30f || magnitudes == 0))) return false;

  // Close 16-bit values add up exactly. For float32, `residue` is what their mean is off by.
  const float centre = total * (1.0f / kCount);
  float deviations = 0, residue = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    deviations = __fmaf_rn(x[i] - centre, x[i] - centre, deviations);
    if constexpr (same<Input, FP32>) residue += x[i] - centre;
  }
  const double offset = centre - pivot;
  tally.total += total;
  tally.magnitudes += magnitudes;
  tally.offsets += kCount * offset + residue;
  tally.squared_offsets += deviations + offset * (kCount * offset + 2 * residue);
  tally.lowest = fminf(tally.lowest, lowest);
  tally.highest = max_keeping_nan(tally.highest, highest);
  float smallest = least;
  if (least == 0) {
    // Doubling drops the sign, and the -1 wraps a zero to the top.
    uint32 key = 2 * __float_as_uint(infinity()) - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) key = min(key, 2 * __float_as_uint(x[i]) - 1);
    smallest = __uint_as_float((key + 1) / 2);
  }
  tally.smallest = fminf(tally.smallest, smallest);
  if constexpr (casts<Target>) add_losses(tally, x, {lowest, highest, least, smallest}, trip);
  return true;
}

// Masking takes an upper bfloat16 in one instruction, where `decode` would shift it down and up.
template <class Input, class Loaded>
BITPARITY_INLINE float widened(const Loaded& piece, int i) {
  if (same<Input, BF16> && i % 2) return __uint_as_float(piece.words[i / 2] & 0xFFFF0000u);
  return decode<Input>(piece[i]);
}

// A tile is kTurns loads of 16 bytes by each thread. kResident blocks fit on a multiprocessor.
template <class Input, class Target, int kTurns, int kResident>
__global__ void __launch_bounds__(kThreads, kResident) gather(
    const typename Input::Code* __restrict__ x, const float* __restrict__ scale,
    Tally* __restrict__ tallies, int64 count) {
  constexpr int kPiece = 16 / sizeof(*x), kBatch = kTurns * kPiece, kTile = kThreads * kBatch;
  using Loaded = Piece<typename Input::Code, kPiece>;
  const double pivot = count ? decode<Input>(x[0]) : 0;
  RoundTrip<Target> trip = {};
  if constexpr (casts<Target>) trip = {*scale, __fdiv_rn(1.0f, *scale)};
  Tally tally = empty_tally();

  const int64 tiles = count / kTile;
  Loaded next[kTurns];
  const auto load = [&](int64 tile) {
    if (tile >= tiles) return;
    const Loaded* own = reinterpret_cast<const Loaded*>(x + tile * kTile) + threadIdx.x;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) next[turn] = own[turn * kThreads];
  };
  load(blockIdx.x);
  for (int64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = widened<Input>(next[i / kPiece], i % kPiece);
    const float lowest = extreme_value<Input, Extreme::lowest>(next);
    const float highest = extreme_value<Input, Extreme::highest>(next);
    load(tile + gridDim.x);
    if (add_batch<Input>(tally, batch, lowest, highest, pivot, trip)) continue;
#pragma unroll 1
    for (int i = 0; i < kBatch; ++i) {
      const int place = (i / kPiece * kThreads + threadIdx.x) * kPiece + i % kPiece;
      add_value(tally, decode<Input>(x[tile * kTile + place]), pivot, trip);
    }
  }
#pragma unroll 1
  for (int64 i = tiles * kTile + piece_index(); i < count; i += gridDim.x * kThreads) {
    add_value(tally, decode<Input>(x[i]), pivot, trip);
  }
  tally = merged_over_block(tally);
  if (threadIdx.x == 0) tallies[blockIdx.x] = tally;
}

// `moments` and `statistics` are in the order of MOMENTS and STATISTICS in statistics.py.
__global__ void __launch_bounds__(kThreads) finish(
    const Tally* __restrict__ tallies, double* __restrict__ moments, float* __restrict__ statistics,
    int64 blocks, int64 count) {
  Tally all = empty_tally();
  for (int block = threadIdx.x; block < blocks; block += kThreads) {
    all = merged(all, tallies[block]);
  }
  all = merged_over_block(all);
  if (threadIdx.x != 0) return;

  const double n = count, lowest = is_nan(all.highest) ? all.highest : all.lowest;
  const double amax = count ? max_keeping_nan(fabsf(all.lowest), fabsf(all.highest)) : 0;
  const double about_mean = count ? all.squared_offsets - all.offsets * all.offsets / n : 0;
  const double deviations = about_mean < 0 ? 0 : about_mean;
  const double squares =
      amax == 0 || amax == infinity() ? amax : deviations + all.total * all.total / n;
  const double kept[] = {lowest, all.highest, all.smallest, all.total, all.magnitudes, squares,
                         deviations, double(all.zero_codes), double(all.flushed),
                         double(all.overflowed), all.squared_error};
  const double results[] = {lowest, all.highest, all.total / n,
                            count > 1 ? sqrt(deviations / (n - 1)) : quiet_nan(),
                            all.magnitudes, sqrt(squares), amax,
                            amax == 0 ? 0 : log2(amax / all.smallest),
                            100 * all.zero_codes / n, 100 * all.flushed / n,
                            100 * all.overflowed / n, all.squared_error / n};
  for (const double moment : kept) *moments++ = moment;
  for (const double result : results) *statistics++ = result;
}
