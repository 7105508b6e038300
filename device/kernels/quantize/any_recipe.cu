// Quantise and dequantise by any recipe, which is read at run time: blocks of any shape, ragged
// edges, zero points, random bits and table formats. quantize.cu is the fast path.
//
//   x, values, random_bits   [experts, rows, columns]
//   codes                    the same shape, a byte each
//   scales, zero_points      [experts, ceil(rows / cell_rows), ceil(columns / cell_columns)]
//   statistics               one for each block, zeroed
//   tensor_wide              [experts], if the recipe has such a value
//
// A thread takes up to kPart elements of one block. Quantising is two launches, so that the parts
// of a block meet only in atomic maxima, whose order cannot matter.
#include "interpreter.cuh"
#include "../common/pieces.cuh"

constexpr int kPart = 64;

#define BITPARITY_GEOMETRY \
  int64 experts, int64 rows, int64 columns, int64 cell_rows, int64 cell_columns

// This thread's elements, in row-major order within their block.
struct Part {
  int64 block, expert, first, count;
  int64 corner, width, row_stride;

  BITPARITY_INLINE Part(BITPARITY_GEOMETRY) : row_stride(columns) {
    const int64 grid_rows = (rows + cell_rows - 1) / cell_rows;
    const int64 grid_columns = (columns + cell_columns - 1) / cell_columns;
    const int64 blocks = experts * grid_rows * grid_columns;
    block = piece_index() % blocks;
    first = piece_index() / blocks * kPart;
    expert = block / (grid_rows * grid_columns);
    const int64 row = block / grid_columns % grid_rows * cell_rows;
    const int64 column = block % grid_columns * cell_columns;
    corner = (expert * rows + row) * columns + column;
    width = min(cell_columns, columns - column);
    count = min(min(cell_rows, rows - row) * width - first, int64(kPart));
  }

  // Calls visit(index in the array, place in the block).
  template <class Visit>
  BITPARITY_INLINE void for_each(Visit visit) const {
    int64 start = corner + first / width * row_stride, column = first % width;
    for (int i = 0; i < count; ++i) {
      visit(start + column, first + i);
      if (++column == width) start += row_stride, column = 0;
    }
  }
};

// Keys that are 0 until a number has been seen, and that grow toward the wanted element.
struct Statistics {
  uint64 peak;  // magnitude, then earliness, then sign
  uint32 highest, lowest, saw_nan, unused;
};

BITPARITY_INLINE uint32 rising_key(float x) {
  const uint32 bits = __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

BITPARITY_INLINE float value_of_key(uint32 key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : ~key);
}

__global__ void __launch_bounds__(kThreads) gather_statistics(
    const void* __restrict__ x, ValueType input, Statistics* statistics, BITPARITY_GEOMETRY) {
  const Part part(experts, rows, columns, cell_rows, cell_columns);
  if (part.count <= 0) return;
  Statistics own = {};
  part.for_each([&](int64 index, int64 place) {
    const float value = load_value(x, index, input);
    if (is_nan(value)) {
      own.saw_nan = 1;
      return;
    }
    const uint64 bits = __float_as_uint(value), earliness = ~uint32(min(place, 0xFFFFFFFFll));
    own.peak = max(own.peak, bits << 33 | earliness << 1 | bits >> 31);
    own.highest = max(own.highest, rising_key(value));
    own.lowest = max(own.lowest, ~rising_key(value));
  });
  Statistics& merged = statistics[part.block];
  atomicMax(&merged.peak, own.peak);
  atomicMax(&merged.highest, own.highest);
  atomicMax(&merged.lowest, own.lowest);
  if (own.saw_nan) atomicOr(&merged.saw_nan, 1u);
}

BITPARITY_INLINE void read_statistics(const Statistics& seen, Nonfinite rule, Variables& v) {
  const bool skips = rule == Nonfinite::skip || rule == Nonfinite::skip_unless_all;
  v.amax = __uint_as_float(seen.peak >> 33);
  v.peak = seen.peak & 1 ? -v.amax : v.amax;
  v.highest = value_of_key(seen.highest);
  v.lowest = value_of_key(~seen.lowest);
  if (seen.saw_nan && (!skips || !seen.highest)) {
    v.peak = v.highest = v.lowest = quiet_nan();
    if (rule != Nonfinite::skip) v.amax = quiet_nan();
  }
}

// `statistics` has one block for each expert.
__global__ void __launch_bounds__(kThreads) any_tensor_scale(
    const AnyRecipe* __restrict__ recipe, const Statistics* __restrict__ statistics,
    ValueType input, float* __restrict__ tensor_wide, int64 experts) {
  const int64 expert = piece_index();
  if (expert >= experts) return;
  Variables v = recipe->starting_variables(0, input);
  read_statistics(statistics[expert], recipe->nonfinite, v);
  v.tensor_amax = v.amax;
  tensor_wide[expert] = recipe->run(Formula::tensor_scale, v, input);
}

// Rounds a per-block value to its format, stores it if asked to, and returns its code.
BITPARITY_INLINE uint32 keep(const DerivedFormat& format, float value, Rounding rounding,
                             void* array, const Part& part) {
  const uint32 code = format.code_of(value, rounding, format.bits <= 8);
  if (array && part.first == 0) format.store(array, part.block, code);
  return code;
}

__global__ void __launch_bounds__(kThreads) any_quantize(
    const AnyRecipe* __restrict__ recipe, const void* __restrict__ x, ValueType input,
    const Statistics* __restrict__ statistics, const float* __restrict__ tensor_wide,
    const uint32* __restrict__ random_bits, int64 random_width, uint8* __restrict__ codes,
    void* __restrict__ scales, void* __restrict__ zero_points, int* refused, BITPARITY_GEOMETRY) {
  const Part part(experts, rows, columns, cell_rows, cell_columns);
  if (part.count <= 0) return;
  const DerivedFormat element(recipe->element), scale(recipe->scale);
  Variables v = recipe->starting_variables(tensor_wide ? tensor_wide[part.expert] : 1, input);
  read_statistics(statistics[part.block], recipe->nonfinite, v);
  const bool finite = is_finite_magnitude(v.amax);
  const bool poisoned = recipe->nonfinite == Nonfinite::poison && !finite;
  if (is_refused(recipe->nonfinite, recipe->amax_limit, v.amax)) atomicOr(refused, 1);

  v.amax = recipe->run(Formula::amax, v, input);
  v.raw_scale = recipe->scale_rule == ScaleRule::formula
                    ? recipe->run(Formula::raw_scale, v, input)
                    : mx_scale(recipe->scale_rule, element.mantissa, v);
  if (recipe->scale_min > 0) v.raw_scale = max_keeping_nan(v.raw_scale, recipe->scale_min);
  if (poisoned) v.raw_scale = quiet_nan();
  const uint32 scale_code = keep(scale, v.raw_scale, recipe->scale_rounding, scales, part);
  v.scale = scale.value_of(scale_code);
  v.scale_code = scale_code;
  if (zero_points) {
    const DerivedFormat format(recipe->zero_point);
    const float raw = recipe->run(Formula::zero_point, v, input);
    v.zero_point = format.value_of(keep(format, raw, Rounding::nearest_even, zero_points, part));
  }
  v.factor = recipe->run(Formula::factor, v, input);

  part.for_each([&](int64 index, int64) {
    v.x = load_value(x, index, input);
    float scaled = recipe->run(Formula::scaled, v, input);
    if (recipe->exact) scaled = without_underflow(scaled, v.x, recipe->rounding);
    const uint32 dither = random_bits ? random_bits[index] << (32 - random_width) : 0;
    const uint32 code = element.code_of(scaled, recipe->rounding, recipe->saturate, dither);
    codes[index] = poisoned || (!recipe->negative_zero && code == element.sign_bit) ? 0 : code;
  });
}

__global__ void __launch_bounds__(kThreads) any_dequantize(
    const AnyRecipe* __restrict__ recipe, const uint8* __restrict__ codes,
    const void* __restrict__ scales, const void* __restrict__ zero_points,
    const float* __restrict__ tensor_wide, void* __restrict__ values, ValueType output,
    BITPARITY_GEOMETRY) {
  const Part part(experts, rows, columns, cell_rows, cell_columns);
  if (part.count <= 0) return;
  const DerivedFormat element(recipe->element), scale(recipe->scale);
  Variables v = recipe->starting_variables(tensor_wide ? tensor_wide[part.expert] : 1, output);
  if (scales) {
    const uint32 scale_code = scale.load(scales, part.block);
    v.scale = scale.value_of(scale_code);
    v.scale_code = scale_code;
  }
  if (zero_points) {
    const DerivedFormat format(recipe->zero_point);
    v.zero_point = format.value_of(format.load(zero_points, part.block));
  }
  part.for_each([&](int64 index, int64) {
    v.element = element.value_of(codes[index]);
    store_value(values, index, output, recipe->run(Formula::decoded, v, output));
  });
}

// Each run of 16 times diag(signs) H / 4, summed in double precision, as bfloat16.
__global__ void __launch_bounds__(kThreads) hadamard(
    const void* __restrict__ x, ValueType input, uint16* __restrict__ result, int64 signs,
    int64 runs) {
  const int64 run = piece_index();
  if (run >= runs) return;
  double sums[16] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const double quarter = 0.25 * load_value(x, 16 * run + i, input);
#pragma unroll
    for (int j = 0; j < 16; ++j) sums[j] += (__popc(i & j) ^ signs >> i) & 1 ? -quarter : quarter;
  }
#pragma unroll
  for (int j = 0; j < 16; ++j) store_value(result, 16 * run + j, ValueType::bf16, float(sums[j]));
}
