// One warp to a block of 32.
// bitparity: contract = "quantize/mxfp8_e4m3.floor"
// bitparity: launch = "mxfp8<T><<<ceil_div(numel, 256), 256>>>(x, codes, scales, numel)"
#include <cuda_fp8.h>

template <class T>
__global__ void mxfp8(const T* x, uint8_t* codes, uint8_t* scales, int64_t count) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;  // indexing
  if (index >= count) return;  // indexing
  const float value = float(x[index]);  // load
  int amax = __float_as_int(value) & 0x7FFFFFFF;  // amax
  for (int distance = 16; distance > 0; distance /= 2) {  // amax
    amax = max(amax, __shfl_xor_sync(~0u, amax, distance));  // amax
  }
  const int scale = max((amax >> 23) - 8, 0);  // scale
  const float factor = __int_as_float((254 - scale) << 23);  // scaled
  const float scaled = value * factor;  // scaled
  codes[index] = __nv_cvt_float_to_fp8(scaled, __NV_SATFINITE, __NV_E4M3);  // cast, indexing
  if (index % 32 == 0) scales[index / 32] = scale;  // scale, indexing
}
