// Which rows belong to an expert.
#pragma once

#include "../common/instructions.cuh"

// Some rows of a matrix in which the experts follow one another.
struct Span {
  int64 first, count;
};

// An expert has `most` rows, of which `counts` may say how many it uses, unless `ends` says where
// its rows end. Either may be null.
BITPARITY_INLINE Span span_of(int64 expert, int64 most, const int* counts, const int* ends) {
  const auto within = [&](int64 row) { return min(max(row, int64(0)), most); };
  if (!ends) return {expert * most, counts ? within(counts[expert]) : most};
  const int64 first = expert ? within(ends[expert - 1]) : 0;
  return {first, max(within(ends[expert]) - first, int64(0))};
}
