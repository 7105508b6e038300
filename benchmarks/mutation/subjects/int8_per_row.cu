// One block to a row, with its amax reduced in shared memory.
// bitparity: contract = "quantize/int8_row"
// bitparity: launch = "int8_per_row<T><<<rows, 8>>>(x, codes, scales, cols)"
// bitparity: amax_min = 1e-6
template <class T>
__global__ void int8_per_row(const T* x, int8_t* codes, float* scales, int cols) {
  __shared__ float partial[8];
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x;
  float amax = 1e-6f;  // amax
  for (int col = lane; col < cols; col += 8) {  // amax
    amax = fmaxf(amax, fabsf(float(x[row * cols + col])));  // amax
  }
  partial[lane] = amax;  // amax
  for (int half = 4; half > 0; half /= 2) {  // amax
    __syncthreads();
    if (lane < half) partial[lane] = fmaxf(partial[lane], partial[lane + half]);  // amax
  }
  __syncthreads();
  const float scale = partial[0] / 127.0f;  // scale
  if (lane == 0) scales[row] = scale;  // scale, indexing
  for (int col = lane; col < cols; col += 8) {  // indexing
    const float scaled = float(x[row * cols + col]) / scale;  // scaled
    codes[row * cols + col] = int8_t(fminf(fmaxf(rintf(scaled), -128.0f), 127.0f));  // cast, indexing
  }
}
