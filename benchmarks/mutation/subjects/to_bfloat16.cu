// Rounds to nearest even on the bits, in a grid-stride loop.
// bitparity: contract = "cast/bf16"
// bitparity: launch = "to_bfloat16<<<4, 64>>>(x, codes, numel)"
// bitparity: dtypes = ["float32"]
__global__ void to_bfloat16(const float* x, uint16_t* codes, int64_t count) {
  const int64_t first = blockIdx.x * blockDim.x + threadIdx.x;  // indexing
  for (int64_t i = first; i < count; i += gridDim.x * blockDim.x) {  // indexing
    const float value = x[i];  // load
    const uint32_t bits = __float_as_uint(value);
    const uint32_t odd = (bits >> 16) & 1;  // cast
    codes[i] = (bits + 0x7FFF + odd) >> 16;  // cast, indexing
  }
}
