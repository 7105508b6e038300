// An MXFP8 quantiser with one warp to a block of 32. It runs on a GPU, or on the host target.
//
//   bitparity check examples/cuda_mxfp8.cu
#include <cuda_fp8.h>

#include <cstdint>

// bitparity: contract = "quantize/mxfp8_e4m3.floor"
// bitparity: launch = "quantize<T><<<ceil_div(numel, 256), 256>>>(x, codes, scales, numel)"
template <class T>
__global__ void quantize(const T* x, uint8_t* codes, uint8_t* scales, int64_t count) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const float value = float(x[index]);

  // Taken on the bits, the maximum keeps NaN, which fmaxf would drop.
  int amax = __float_as_int(value) & 0x7FFFFFFF;
  for (int distance = 16; distance > 0; distance /= 2) {
    amax = max(amax, __shfl_xor_sync(0xFFFFFFFFu, amax, distance));
  }
  const int scale = max((amax >> 23) - 8, 0);
  const float factor = __int_as_float((254 - scale) << 23);

  codes[index] = __nv_cvt_float_to_fp8(value * factor, __NV_SATFINITE, __NV_E4M3);
  if (index % 32 == 0) scales[index / 32] = amax >= 0x7F800000 ? 255 : scale;
}
