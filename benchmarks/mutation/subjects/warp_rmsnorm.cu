// One warp to a row.
// bitparity: contract = "fused/rmsnorm_plain"
// bitparity: launch = "warp_rmsnorm<T><<<rows, 32>>>(x, gamma, y, rsigma, cols)"
template <class T>
__global__ void warp_rmsnorm(const T* x, const T* gamma, T* y, float* rsigma, int cols) {
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x;
  float squares = 0.0f;  // variance
  for (int col = lane; col < cols; col += 32) {  // variance
    const float term = float(x[row * cols + col]);  // variance
    squares += term * term;  // variance
  }
  for (int distance = 16; distance > 0; distance /= 2) {  // variance
    squares += __shfl_xor_sync(~0u, squares, distance);  // variance
  }
  const float inverse = 1.0f / sqrtf(squares / cols + 1e-5f);  // variance
  if (lane == 0) rsigma[row] = inverse;  // variance, indexing
  for (int col = lane; col < cols; col += 32) {  // indexing
    const float normed = float(x[row * cols + col]) * inverse;  // product
    y[row * cols + col] = T(normed * float(gamma[col]));  // product, indexing
  }
}
