// One block to a row, whose first half is the gate.
// bitparity: contract = "fused/silu_mul_plain"
// bitparity: launch = "swiglu<T><<<rows, 16>>>(x, y, cols)"
template <class T>
__global__ void swiglu(const T* x, T* y, int cols) {
  const int64_t row = blockIdx.x;
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {  // indexing
    const float gate = float(x[row * 2 * cols + col]);  // load
    const float up = float(x[row * 2 * cols + cols + col]);  // load
    const float silu = gate / (1.0f + expf(-gate));  // activation
    y[row * cols + col] = T(silu * up);  // activation, indexing
  }
}
