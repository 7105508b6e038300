// A row's values, quantised in blocks along the row, as one block if Recipe::block is 0, or under
// a static scale. The outputs are those of quantize.cu, but masked rows are not written.
#include "../quantize/elements.cuh"
#include "../common/layouts.cuh"
#include "rows.cuh"

template <class Row, class Rounds, bool kExperts, class Recipe, class ScaleLayout, bool kNibbles>
__global__ void __launch_bounds__(Row::Inputs::most_threads, Row::Inputs::resident_blocks)
row_quantize(
    const typename Row::Input::Code* x, const typename Row::Input::Code* residual,
    const typename Row::Input::Code* gamma, const typename Row::Input::Code* beta,
    typename Row::Input::Code* __restrict__ new_residual, const int* counts,
    int64 rows, int64 columns, int64 part_bits, int64 rows_ahead, float eps,
    const float* tensor_scale, uint8* __restrict__ codes,
    typename Recipe::Scale::Code* __restrict__ scales, int* __restrict__ refused) {
  using Values = typename Row::Values;
  constexpr int kPiece = Row::kPiece;
  constexpr int kLanes = Recipe::block / kPiece, kPerByte = kNibbles ? 2 : 1;
  static_assert(kLanes * kPiece == Recipe::block && kLanes <= 32, "a block sits in one warp");
  const uint64 blocks_per_row = kLanes ? uint32(columns) / max(Recipe::block, 1) : 1;
  const ScaleLayout layout(rows, blocks_per_row);
  const auto widen = [](float a, float b) { return widen_amax<Recipe>(a, b); };
  const auto clear_padding = [&] {
    if (Recipe::is_static) return;
    const uint64 experts = kExperts ? (gridDim.x >> part_bits) / uint32(rows) : 1;
    ScaleMatrix<ScaleLayout>{uint64(rows), blocks_per_row}.clear_padding(scales, experts);
  };
  typename Row::Inputs in{{int(part_bits)}, x, residual, gamma, beta, new_residual, nullptr,
                          nullptr, int(columns), int(rows_ahead), eps};
  in.template await_row<Row>(!kExperts);
  const RowPlace<kExperts> place(in.number(), rows, counts);
  if (place.is_masked()) return clear_padding();
  const Variables start = starting_variables<Recipe, typename Rounds::Result>(
      Recipe::has_tensor_scale ? tensor_scale[place.expert] : 1);

  in.rows_remaining = place.remaining;
  Row row(in);
  const auto amax_of = [&](const Values& values, float amax) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) amax = widen(amax, Rounds::result(values[i]));
    return amax;
  };
  const auto scale_for = [&](float amax, bool stores, uint32 block) {
    Variables v = start;
    v.amax = amax;
    const auto code = choose_scale<Recipe>(v);
    v.factor = Recipe::factor(v);
    if (stores) scales[layout.offset(place.expert, place.row, block)] = code;
    if (stores && is_refused(Recipe::nonfinite, Recipe::amax_limit, amax)) *refused = 1;
    return v;
  };
  const auto store = [&](int column, const Values& values, const Variables& v, float amax) {
    auto encoded = quantize_piece<Recipe, kNibbles, kPiece>(
        [&](int i) { return with_x(v, Rounds::result(values[i])); });
    if (is_poisoned<Recipe>(amax)) encoded = {};
    store_run(codes + (in.number() * columns + column) / kPerByte,
              row.in.count_from(column) / kPerByte, row.in.aligned, encoded);
  };

  if constexpr (Recipe::is_static) {
    const Variables v = scale_for(0.0f, false, 0);
    row.visit([&](int column, Values& values) { store(column, values, v, 0.0f); });
  } else if constexpr (kLanes > 0) {
    row.visit([&](int column, Values& values) {
      float amax = amax_of(values, empty_amax<Recipe>());
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) {
        amax = widen(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
      }
      const bool stores = threadIdx.x % kLanes == 0 && row.in.count_from(column);
      store(column, values, scale_for(amax, stores, uint32(column) / Recipe::block), amax);
    });
  } else {
    static_assert(kLanes > 0 || Recipe::nonfinite != Nonfinite::skip_unless_all, "zeros pad a row");
    static_assert(kLanes > 0 || !Row::Inputs::is_split, "one block finds the row's amax");
    float amax = 0.0f;
    row.visit([&](int, Values& values) { amax = amax_of(values, amax); });
    amax = amax_of_block(amax);
    const Variables v = scale_for(amax, threadIdx.x == 0, 0);
    row.visit([&](int column, Values& values) { store(column, values, v, amax); });
  }
  clear_padding();
}
