// The float32 values of one row, which one block computes, or several.
#pragma once

#include "../common/runs.cuh"
#include "steps.cuh"

// One block of whole warps takes the row. The first `held` pieces of each thread stay in registers.
// Any further ones are read and computed again on each visit, so the width may be up to 2**30.
// kFullThreads, unless it is 0, is the block's size and promises that the row just fills its held
// pieces. That halves the instructions, by sparing every test of a bound.
template <int kFullThreads>
struct WholeRow {
  static constexpr int piece = 8, held = 4, most_threads = 512, resident_blocks = 2;
  static constexpr int full_threads = kFullThreads;
  static constexpr bool is_split = false;
  const int part_bits;  // always 0

  BITPARITY_INLINE uint32 row_of(uint32 block) const { return block; }
  BITPARITY_INLINE int threads() const { return kFullThreads ? kFullThreads : blockDim.x; }
  BITPARITY_INLINE int thread() const { return threadIdx.x; }
};

// 2**part_bits consecutive blocks share the row, and hold all of it between them. They need fewer
// registers, and a single row keeps several processors busy, but nothing can be summed along it.
template <int kPiece, int kHeld, int kResident>
struct SplitRow {
  static constexpr int piece = kPiece, held = kHeld, most_threads = 256;
  static constexpr int resident_blocks = kResident, full_threads = 0;
  static constexpr bool is_split = true;
  const int part_bits;

  BITPARITY_INLINE uint32 row_of(uint32 block) const { return block >> part_bits; }
  BITPARITY_INLINE int threads() const { return blockDim.x << part_bits; }
  BITPARITY_INLINE int thread() const {
    return (blockIdx.x & (1 << part_bits) - 1) * blockDim.x + threadIdx.x;
  }
};

// Where a block's row lies. With kExperts, each has `rows` rows, of which `counts` are in use.
template <bool kExperts>
struct RowPlace {
  uint32 expert, row;
  // This row and those after it that are in use. The row is masked unless there are some.
  int remaining;

  BITPARITY_INLINE RowPlace(uint32 number, int64 rows, const int* counts)
      : expert(kExperts ? number / uint32(rows) : 0),
        row(number - expert * uint32(rows)),
        remaining((kExperts ? min(counts[expert], int(rows)) : int(rows)) - int(row)) {}

  BITPARITY_INLINE bool is_masked() const { return kExperts && remaining <= 0; }
};

// Any pointer but `x` may be null. kAligned promises that `width` is a multiple of the piece.
template <class InputFormat, bool kAligned, class Share>
struct RowInputs : Share {
  using Input = InputFormat;
  using Code = typename Input::Code;
  static constexpr int kPiece = Share::piece, kHeld = Share::held;
  static constexpr bool aligned = kAligned, is_full = Share::full_threads != 0;
  using Values = float[kPiece];

  const Code *x, *residual, *gamma, *beta;
  Code* new_residual;
  float *mu, *rsigma;
  int width, rows_ahead;
  float eps;
  int rows_remaining;

  // Of the block's row, among those of all experts.
  BITPARITY_INLINE uint32 number() const { return Share::row_of(blockIdx.x); }
  BITPARITY_INLINE int stride() const { return Share::threads() * kPiece; }
  BITPARITY_INLINE int columns() const { return is_full ? kHeld * stride() : width; }
  BITPARITY_INLINE int column_of(int turn) const {
    return turn * stride() + Share::thread() * kPiece;
  }
  BITPARITY_INLINE bool has_turn(int turn) const { return turn * stride() < columns(); }
  BITPARITY_INLINE int count_from(int column) const {
    return is_full ? kPiece : count_in_row<kPiece, kAligned>(column, width);
  }
  BITPARITY_INLINE Piece<Code, kPiece> load(const Code* row, int column) const {
    return load_run<kPiece>(row + column, count_from(column), kAligned);
  }

  // This block's row of a matrix. Few whole rows fit on a processor, and each is loaded only as its
  // block starts, so it also asks for a later one. That keeps memory busy during the arithmetic.
  BITPARITY_INLINE const Code* own_row(const Code* matrix, int64 length) const {
    const Code* const row = matrix + number() * length;
    const bool asks = kAligned && !Share::is_split && threadIdx.x == 0;
    if (asks && rows_ahead && rows_ahead < rows_remaining) {
      prefetch_into_l2(row + rows_ahead * length, length * sizeof(Code));
    }
    return row;
  }

  // Waits for the earlier kernels, and meanwhile asks for what the held pieces will need.
  template <class Row>
  BITPARITY_INLINE void await_row(bool is_in_use) const {
    await_earlier_kernels([&] {
#pragma unroll
      for (int turn = 0; turn < kHeld; ++turn) {
        const int column = column_of(turn);
        if (!is_in_use || !count_from(column)) continue;
        Row::prefetch(*this, number() * int64(columns()) + column);
      }
    });
  }

  // All threads make the same number of calls, so `each` may shuffle. Values past the end are zero.
  template <class Fetch, class Visit>
  BITPARITY_INLINE void visit(Values (&held)[kHeld], Fetch fetch, Visit each) const {
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (has_turn(turn)) each(column_of(turn), held[turn]);
    }
#pragma unroll 1
    for (int turn = kHeld; !Share::is_split && has_turn(turn); ++turn) {
      Values values;
      fetch(column_of(turn), values);
      each(column_of(turn), values);
    }
  }
};

// Whether the norm reads x + residual before or after that is rounded to x's type.
enum class Residual { none, before_rounding, after_rounding };

// LayerNorm by two passes, or RMSNorm. The new residual has a buffer of its own, since pieces that
// are not held are added again on each visit.
template <class Given, class Rounds, bool kCentred, bool kZeroCentredGamma, Residual kResidual>
struct NormedRow {
  using Inputs = Given;
  static constexpr int kPiece = Inputs::piece, kHeld = Inputs::held;
  static_assert(!Inputs::is_split, "a norm sums along its row");
  using Input = typename Inputs::Input;
  using Values = typename Inputs::Values;
  static constexpr bool kAdds = kResidual != Residual::none;
  const Inputs in;
  const typename Input::Code *const x, *const residual;
  float mu = 0.0f, rsigma;
  Values held[kHeld];

  // `at` counts the values of all rows.
  static BITPARITY_INLINE void prefetch(const Inputs& in, int64 at) {
    prefetch_line(in.x + at);
    if (kAdds) prefetch_line(in.residual + at);
    if (in.number() == 0) prefetch_line(in.gamma + at);
  }

  BITPARITY_INLINE NormedRow(Inputs in)
      : in(in),
        x(in.own_row(in.x, in.columns())),
        residual(kAdds ? in.own_row(in.residual, in.columns()) : nullptr) {
    __shared__ float shared[2][1][32];
    Terms loaded[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) loaded[turn] = load(in.column_of(turn));
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      add<true>(loaded[turn], in.column_of(turn), held[turn]);
    }
    // Where there are registers for it, gamma comes while the row is being summed.
    constexpr bool kEarly = Input::bits == 16;
    Weights gammas[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld * kEarly; ++turn) {
      gammas[turn] = in.load(in.gamma, in.column_of(turn));
    }

    const auto read = [&](int column, Values& values) { add<true>(load(column), column, values); };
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
    if (threadIdx.x == 0 && in.mu) in.mu[in.number()] = mu;
    if (threadIdx.x == 0 && in.rsigma) in.rsigma[in.number()] = rsigma;
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      const int column = in.column_of(turn);
      finish(column, kEarly ? gammas[turn] : in.load(in.gamma, column), held[turn]);
    }
  }

  template <class Visit>
  BITPARITY_INLINE void visit(Visit each) {
    const auto fetch = [&](int column, Values& values) {
      add<false>(load(column), column, values);
      centre(column, values);
      finish(column, in.load(in.gamma, column), values);
    };
    in.visit(held, fetch, each);
  }

 private:
  using Weights = Piece<typename Input::Code, kPiece>;
  struct Terms {
    Piece<typename Input::Code, kPiece> x, residual;
  };

  BITPARITY_INLINE Terms load(int column) const {
    if constexpr (kAdds) return {in.load(x, column), in.load(residual, column)};
    else return {in.load(x, column), {}};
  }

  template <bool kStores>
  BITPARITY_INLINE void add(const Terms& terms, int column, Values& values) const {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = decode<Input>(terms.x[i]);
    if constexpr (kAdds) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        values[i] = __fadd_rn(values[i], decode<Input>(terms.residual[i]));
      }
      const auto sums = encode_piece<Input, Rounding::nearest_even, false, kPiece>(
          [&](int i) { return values[i]; });
      if (kStores) {
        store_run(in.new_residual + in.number() * int64(in.columns()) + column,
                  in.count_from(column), in.aligned, sums);
      }
      if constexpr (kResidual == Residual::after_rounding) {
#pragma unroll
        for (int i = 0; i < kPiece; ++i) values[i] = decode<Input>(sums[i]);
      }
    }
  }

  BITPARITY_INLINE void centre(int column, Values& values) const {
    if constexpr (kCentred) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) values[i] = __fsub_rn(values[i], mu);
      clear_from(in.count_from(column), values);
    }
  }

  BITPARITY_INLINE void finish(int column, const Weights& gamma, Values& values) const {
    if (!in.count_from(column)) return;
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

enum class GateOrder { gate_first, up_first, interleaved };

// A `Swiglu` of a row that holds the gates and the ups.
template <class Given, class Rounds, class Gate, GateOrder kOrder>
struct GatedRow {
  using Inputs = Given;
  static constexpr int kPiece = Inputs::piece, kHeld = Inputs::held;
  using Input = typename Inputs::Input;
  using Values = typename Inputs::Values;
  const Inputs in;
  const typename Input::Code* const x;
  Values held[kHeld];

  // Not this thread's own gates and ups, but between them the threads ask for all.
  static BITPARITY_INLINE void prefetch(const Inputs& in, int64 at) {
    prefetch_line(in.x + 2 * at);
    if (kPiece > 8) prefetch_line(in.x + 2 * at + kPiece);
  }

  BITPARITY_INLINE GatedRow(Inputs in) : in(in), x(in.own_row(in.x, 2 * int64(in.columns()))) {
    Pairs loaded[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) loaded[turn] = load(in.column_of(turn));
    // The branches also keep the compiler from putting off each load until its first use.
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (in.has_turn(turn)) multiply(loaded[turn], held[turn]);
    }
  }

  template <class Visit>
  BITPARITY_INLINE void visit(Visit each) {
    in.visit(held, [&](int column, Values& values) { multiply(load(column), values); }, each);
  }

 private:
  // The gates and ups of one piece, in the order of memory.
  struct Pairs {
    Piece<typename Input::Code, kPiece> first, second;

    BITPARITY_INLINE float operator[](int i) const {
      return decode<Input>(i < kPiece ? first[i] : second[i - kPiece]);
    }
  };

  BITPARITY_INLINE Pairs load(int column) const {
    if constexpr (kOrder == GateOrder::interleaved) {
      const auto* const at = x + 2 * int64(column);
      const int count = 2 * in.count_from(column);
      return {load_run<kPiece>(at, min(count, kPiece), in.aligned),
              load_run<kPiece>(at + kPiece, max(count - kPiece, 0), in.aligned)};
    } else {
      return {in.load(x, column), in.load(x + in.columns(), column)};
    }
  }

  static BITPARITY_INLINE void multiply(const Pairs& pairs, Values& values) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const int first = kOrder == GateOrder::interleaved ? 2 * i : i;
      const int second = kOrder == GateOrder::interleaved ? first + 1 : first + kPiece;
      const float gate = pairs[kOrder == GateOrder::up_first ? second : first];
      const float up = pairs[kOrder == GateOrder::up_first ? first : second];
      values[i] = __fmul_rn(Rounds::factor(Gate::factor(gate)), Gate::multiplier(up));
    }
  }
};
