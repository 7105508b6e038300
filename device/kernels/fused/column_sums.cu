// Adds up the rows of float32 partial sums [rows, columns] in a fixed order, and rounds once.
// A block takes 32 columns.
#include "../common/pieces.cuh"

template <class Output>
__global__ void __launch_bounds__(kThreads) column_sums(
    const float* partial, typename Output::Code* sums, int64 rows, int64 columns) {
  await_earlier_kernels();
  constexpr int kWarps = kThreads / 32;
  __shared__ float of_warp[kWarps][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64 column = int64(blockIdx.x) * 32 + lane;
  float sum = 0.0f;
  if (column < columns) {
#pragma unroll 8
    for (int64 row = warp; row < rows; row += kWarps) {
      sum = __fadd_rn(sum, partial[row * columns + column]);
    }
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp || column >= columns) return;
#pragma unroll
  for (int other = 1; other < kWarps; ++other) sum = __fadd_rn(sum, of_warp[other][lane]);
  sums[column] = encode<Output, Rounding::nearest_even, false>(sum);
}
