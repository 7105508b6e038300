// One thread to a block of 32 codes, which lie two to a byte.
// bitparity: contract = "dequantize/mxfp4.floor"
// bitparity: launch = "from_mxfp4<<<ceil_div(numel, 2048), 64>>>(codes, scales, values, numel / 32)"
// bitparity: code_layout = "nibbles"
__global__ void from_mxfp4(const uint8_t* codes, const uint8_t* scales, float* values, int64_t blocks) {
  const float levels[8] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f};
  const int64_t block = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;  // indexing
  if (block >= blocks) return;  // indexing
  const int biased = scales[block];  // block scale
  const float scale = biased == 255 ? NAN : ldexpf(1.0f, biased - 127);  // block scale
  for (int i = 0; i < 32; ++i) {  // indexing
    const int code = (codes[block * 16 + i / 2] >> (i % 2 * 4)) & 15;  // packing
    const float size = levels[code & 7] * scale;  // decoded
    values[block * 32 + i] = code >= 8 ? -size : size;  // decoded, indexing
  }
}
