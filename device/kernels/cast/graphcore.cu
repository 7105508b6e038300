// Graphcore's casts to and from float8. Both multiply by 2**log2_scale, which is in [-32, 32).
// One thread per element.
#include "../common/pieces.cuh"

// The product is taken in double precision, where it can neither overflow nor underflow.
template <class Input, class Target>
__global__ void __launch_bounds__(kThreads) to_float8(
    const typename Input::Code* __restrict__ x, const int* __restrict__ log2_scale,
    uint8* __restrict__ codes, int64 count, int64 nan_on_overflow) {
  const int64 index = piece_index();
  if (index >= count) return;
  const Unpacked scaled = unpack(double(decode<Input>(x[index])) * power_of_two(*log2_scale));
  const bool saturate = !nan_on_overflow && !scaled.infinite;
  codes[index] = encode_in_software(Target{}, Rounding::nearest_even, saturate, scaled, 0);
}

template <class Output, class Source>
__global__ void __launch_bounds__(kThreads) from_float8(
    const uint8* __restrict__ codes, const int* __restrict__ log2_scale,
    typename Output::Code* __restrict__ values, int64 count) {
  const int64 index = piece_index();
  if (index >= count) return;
  const float value = __fmul_rn(decode<Source>(codes[index]), power_of_two(*log2_scale));
  values[index] = encode<Output, Rounding::nearest_even, false>(value);
}
