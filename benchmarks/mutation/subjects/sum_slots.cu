// One block to a token.
// bitparity: contract = "moe/combine"
// bitparity: launch = "sum_slots<T><<<tokens, 16>>>(rows, topk_weights, out, top_k, hidden)"
template <class T>
__global__ void sum_slots(const T* rows, const float* topk_weights, T* out, int top_k, int hidden) {
  const int64_t token = blockIdx.x;
  for (int col = threadIdx.x; col < hidden; col += blockDim.x) {  // indexing
    float sum = 0.0f;  // combining
    for (int slot = 0; slot < top_k; ++slot) {  // combining
      const int64_t pair = token * top_k + slot;  // combining
      const float weight = topk_weights[pair];  // combining
      const float term = weight * float(rows[pair * hidden + col]);  // combining
      sum += term;  // combining
    }
    out[token * hidden + col] = T(sum);  // combining, indexing
  }
}
