// weights[k, n] = scales[g, n] * (codes[k, n] - zero_points[g, n]) in float16, with g = g_idx[k].
// One thread per weight. A row whose group does not exist reads nothing and gives NaN.
#include "../common/pieces.cuh"

__global__ void __launch_bounds__(kThreads) weights_by_group(
    const uint8* __restrict__ codes, const uint8* __restrict__ zero_points,
    const uint16* __restrict__ scales, const int* __restrict__ g_idx, uint16* __restrict__ weights,
    int64 rows, int64 columns, int64 groups) {
  const int64 index = piece_index();
  if (index >= rows * columns) return;
  const int group = g_idx[index / columns];
  float weight = quiet_nan();
  if (group >= 0 && group < groups) {
    const int64 at = group * columns + index % columns;
    // Eleven bits times eight are exact in float32, so the weight is rounded once.
    weight = __fmul_rn(decode<FP16>(scales[at]), float(int(codes[index]) - int(zero_points[at])));
  }
  weights[index] = encode<FP16, Rounding::nearest_even, false>(weight);
}
