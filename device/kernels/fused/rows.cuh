// The float32 values of one row, for a kernel that gives each row a block of whole warps.
//
// The first kHeld pieces of each thread stay in registers. Any further ones are read and computed
// again on each visit, so a row may have any width below 2**31.
#pragma once

#include "../common/runs.cuh"
#include "steps.cuh"

constexpr int kPiece = 8, kHeld = 4, kMostRowThreads = 512, kResidentRows = 2;
using Values = float[kPiece];

// `beta` and the statistics may be null. kAligned promises that `width` is a multiple of kPiece.
// kFullThreads, unless it is 0, is the block's size and promises that the row just fills its held
// pieces. That halves the instructions, by sparing every test of a bound.
template <class InputFormat, bool kAligned, int kFullThreads>
struct RowInputs {
  using Input = InputFormat;
  using Code = typename Input::Code;
  static constexpr bool aligned = kAligned;

  const Code *x, *gamma, *beta;
  float *mu, *rsigma;
  int width, rows_ahead;
  float eps;

  BITPARITY_INLINE int threads() const { return kFullThreads ? kFullThreads : blockDim.x; }
  BITPARITY_INLINE int columns() const { return kFullThreads ? threads() * kHeld * kPiece : width; }
  BITPARITY_INLINE int column_of(int turn) const {
    return (turn * threads() + threadIdx.x) * kPiece;
  }
  BITPARITY_INLINE int count_from(int column) const {
    return kFullThreads ? kPiece : count_in_row<kPiece, kAligned>(column, width);
  }
  BITPARITY_INLINE Piece<Code, kPiece> load(const Code* row, int column) const {
    return load_run<kPiece>(row + column, count_from(column), kAligned);
  }

  // This block's row of x. Few blocks fit on a processor, and each loads only as it starts, so it
  // also asks for a later block's row. That keeps memory busy during the arithmetic.
  BITPARITY_INLINE const Code* own_row(int64 length) const {
    const Code* const row = x + blockIdx.x * length;
    if (kAligned && threadIdx.x == 0 && rows_ahead && blockIdx.x + rows_ahead < gridDim.x) {
      prefetch_into_l2(row + rows_ahead * length, length * sizeof(Code));
    }
    return row;
  }

  // All threads make the same number of calls, so `each` may shuffle. Values past the end are zero.
  template <class Fetch, class Visit>
  BITPARITY_INLINE void visit(Values (&held)[kHeld], Fetch fetch, Visit each) const {
    const int stride = threads() * kPiece;
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (turn * stride < columns()) each(column_of(turn), held[turn]);
    }
#pragma unroll 1
    for (int turn = kHeld; turn * stride < columns(); ++turn) {
      Values values;
      fetch(column_of(turn), values);
      each(column_of(turn), values);
    }
  }
};

// LayerNorm by two passes, or RMSNorm.
template <class Inputs, class Rounds, bool kCentred, bool kZeroCentredGamma>
struct NormedRow {
  using Input = typename Inputs::Input;
  const Inputs in;
  const typename Input::Code* const x;
  float mu = 0.0f, rsigma;
  Values held[kHeld];

  BITPARITY_INLINE NormedRow(Inputs in) : in(in), x(in.own_row(in.columns())) {
    __shared__ float shared[2][1][32];
    Piece<typename Input::Code, kPiece> loaded[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) loaded[turn] = in.load(x, in.column_of(turn));
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) widen(loaded[turn], held[turn]);

    const auto read = [&](int column, Values& values) { widen(in.load(x, column), values); };
    const float share = 1.0f / float(in.columns());
    if constexpr (kCentred) {
      float sum[1] = {};
      in.visit(held, read, [&](int, Values& values) {
#pragma unroll
        for (int i = 0; i < kPiece; ++i) sum[0] = __fadd_rn(sum[0], values[i]);
      });
      across_block(sum, shared[0], in.threads(), Add{});
      mu = __fmul_rn(sum[0], share);
    }
    float squares[1] = {};
    in.visit(held, read, [&](int column, Values& values) {
      centre(column, values);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) squares[0] = __fmaf_rn(values[i], values[i], squares[0]);
    });
    across_block(squares, shared[1], in.threads(), Add{});
    rsigma = inverse_root(__fmaf_rn(squares[0], share, in.eps));
    if (threadIdx.x == 0 && in.mu) in.mu[blockIdx.x] = mu;
    if (threadIdx.x == 0 && in.rsigma) in.rsigma[blockIdx.x] = rsigma;
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) finish(in.column_of(turn), held[turn]);
  }

  template <class Visit>
  BITPARITY_INLINE void visit(Visit each) {
    const auto fetch = [&](int column, Values& values) {
      widen(in.load(x, column), values);
      centre(column, values);
      finish(column, values);
    };
    in.visit(held, fetch, each);
  }

 private:
  static BITPARITY_INLINE void widen(Piece<typename Input::Code, kPiece> loaded, Values& values) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = decode<Input>(loaded[i]);
  }

  BITPARITY_INLINE void centre(int column, Values& values) const {
    if constexpr (kCentred) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) values[i] = __fsub_rn(values[i], mu);
      clear_from(in.count_from(column), values);
    }
  }

  BITPARITY_INLINE void finish(int column, Values& values) const {
    if (!in.count_from(column)) return;
    const auto gamma = in.load(in.gamma, column);
    const auto beta = kCentred ? in.load(in.beta, column) : gamma;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const float gain = gain_of<kZeroCentredGamma>(decode<Input>(gamma[i]));
      const float y = Rounds::factor(__fmul_rn(rsigma, values[i]));
      values[i] = kCentred ? __fmaf_rn(gain, y, decode<Input>(beta[i])) : __fmul_rn(gain, y);
    }
    clear_from(in.count_from(column), values);
  }
};

// silu(gate) * up, from a row that holds the gates and then the ups.
template <class Inputs, class Rounds, Math kMath>
struct GatedRow {
  using Input = typename Inputs::Input;
  using Loaded = Piece<typename Input::Code, kPiece>;
  const Inputs in;
  const typename Input::Code *const gate, *const up;
  Values held[kHeld];

  BITPARITY_INLINE GatedRow(Inputs in)
      : in(in), gate(in.own_row(2 * int64(in.columns()))), up(gate + in.columns()) {
    Loaded gates[kHeld], ups[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      gates[turn] = in.load(gate, in.column_of(turn));
      ups[turn] = in.load(up, in.column_of(turn));
    }
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (turn * in.threads() * kPiece < in.columns()) multiply(gates[turn], ups[turn], held[turn]);
    }
  }

  template <class Visit>
  BITPARITY_INLINE void visit(Visit each) {
    const auto fetch = [&](int column, Values& values) {
      multiply(in.load(gate, column), in.load(up, column), values);
    };
    in.visit(held, fetch, each);
  }

 private:
  static BITPARITY_INLINE void multiply(Loaded gates, Loaded ups, Values& values) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const float factor = Rounds::factor(silu<kMath>(decode<Input>(gates[i])));
      values[i] = __fmul_rn(factor, decode<Input>(ups[i]));
    }
  }
};
