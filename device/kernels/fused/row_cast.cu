// A row's values, scaled and saturated to FP8, or only rounded to a wider type.
//
//   out               [experts, rows, columns]; masked rows are not written.
//                     Launch the blocks of one row even if there is none.
//   scale, scale_inv  used only with FP8
//   amax              holds the running value, if kAmax. It ignores NaN.
#include "rows.cuh"

template <class Row, class Rounds, bool kExperts, class Target, bool kAmax>
__global__ void __launch_bounds__(Row::Inputs::most_threads, Row::Inputs::resident_blocks)
row_cast(
    const typename Row::Input::Code* x, const typename Row::Input::Code* residual,
    const typename Row::Input::Code* gamma, const typename Row::Input::Code* beta,
    typename Row::Input::Code* __restrict__ new_residual, const int* counts,
    int64 rows, int64 columns, int64 part_bits, int64 rows_ahead, float eps,
    float* __restrict__ mu, float* __restrict__ rsigma, const float* scale,
    typename Target::Code* __restrict__ out, float* amax, float* __restrict__ scale_inv) {
  constexpr bool kScales = Target::bits == 8;
  static_assert(kScales || same<Target, typename Rounds::Result>);
  typename Row::Inputs in{{int(part_bits)}, x, residual, gamma, beta, new_residual, mu, rsigma,
                          int(columns), int(rows_ahead), eps};
  in.template await_row<Row>(rows && !kExperts);
  const float multiplier = kScales ? *scale : 1.0f;
  // Last of all, since it would hold up the row's loads until the scale has come.
  const auto store_inverse = [&] {
    if (kScales && blockIdx.x == 0 && threadIdx.x == 0) *scale_inv = __frcp_rn(multiplier);
  };
  if (rows == 0) return store_inverse();
  const RowPlace<kExperts> place(in.number(), rows, counts);
  if (place.is_masked()) return store_inverse();

  in.rows_remaining = place.remaining;
  Row row(in);
  out += in.number() * columns;
  float largest = 0.0f;
  row.visit([&](int column, typename Row::Values& values) {
    const auto value = [&](int i) {
      largest = fmaxf(largest, fabsf(Rounds::for_amax(values[i])));
      // Without a scale, encoding is itself the result's rounding.
      return kScales ? __fmul_rn(Rounds::result(values[i]), multiplier) : values[i];
    };
    store_run(out + column, row.in.count_from(column), row.in.aligned,
              encode_piece<Target, Rounding::nearest_even, kScales, Row::kPiece>(value));
  });
  if (kAmax) merge_amax(amax, largest);
  store_inverse();
}
