// Single instructions, for `bitparity probe`.
//
// Block (i, j) of a matrix probe finds d[i, j] = c[i, j] + a[i] . b[j] with one instruction, in
// that instruction's first row and column. Rows of a and b are 32 bytes, and all else is zero.
#include "warp_instructions.cuh"

constexpr int kRowWords = 8;

BITPARITY_INLINE int own_output() { return blockIdx.x * gridDim.y + blockIdx.y; }

template <class T>
__global__ void probe_mma_sync(const uint32* a, const uint32* b, const float* c, float* d) {
  uint32 left[4] = {}, right[2] = {};
  float sums[4] = {threadIdx.x ? 0 : c[own_output()]};
  for (int half = 0; half < 2 && threadIdx.x < 4; ++half) {
    left[2 * half] = a[blockIdx.x * kRowWords + 4 * half + threadIdx.x];
    right[half] = b[blockIdx.y * kRowWords + 4 * half + threadIdx.x];
  }
  __syncwarp();
  mma_sync<T>(sums, left, right);
  if (threadIdx.x == 0) d[own_output()] = sums[0];
}

#if BITPARITY_HAS_PTX
#include "hopper_instructions.cuh"

template <class T>
__global__ void probe_wgmma(const uint32* a, const uint32* b, const float* c, float* d) {
  constexpr int kLeftWords = 64 * 32, kWords = kLeftWords + 128 * 32;
  __shared__ uint32 space[kWords + 256];
  uint32* operands = space + -shared_address(space) % 1024 / 4;
  for (int i = threadIdx.x; i < kWords; i += blockDim.x) operands[i] = 0;
  if (threadIdx.x < kRowWords) {
    operands[threadIdx.x] = a[blockIdx.x * kRowWords + threadIdx.x];
    operands[kLeftWords + threadIdx.x] = b[blockIdx.y * kRowWords + threadIdx.x];
  }
  float sums[64] = {threadIdx.x ? 0 : c[own_output()]};
  publish_shared_stores();
  __syncthreads();
  pin(sums);
  begin_wgmmas();
  wgmma<T, T>(sums, swizzled_operand(shared_address(operands)),
              swizzled_operand(shared_address(operands + kLeftWords)), true);
  commit_wgmmas();
  wait_for_wgmmas<0>();
  pin(sums);
  if (threadIdx.x == 0) d[own_output()] = sums[0];
}

#define BITPARITY_APPROXIMATION(name, instruction)         \
  BITPARITY_INLINE uint32 name(float x, float) {           \
    asm(instruction " %0, %0;" : "+f"(x));                 \
    return __float_as_uint(x);                             \
  }
BITPARITY_APPROXIMATION(probed_rcp, "rcp.approx.ftz.f32")
BITPARITY_APPROXIMATION(probed_sqrt, "sqrt.approx.ftz.f32")
BITPARITY_APPROXIMATION(probed_rsqrt, "rsqrt.approx.ftz.f32")
BITPARITY_APPROXIMATION(probed_ex2, "ex2.approx.ftz.f32")
BITPARITY_APPROXIMATION(probed_lg2, "lg2.approx.ftz.f32")
BITPARITY_APPROXIMATION(probed_tanh, "tanh.approx.f32")

// A conversion's second operand is zero, whose code is zero, so y holds the first one's code.
template <uint32 (*kInstruction)(float, float)>
__global__ void probe_scalar(const float* x, uint32* y, int64 count) {
  const int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = kInstruction(x[i], 0.0f);
}
#endif
