// A counting sort of pairs by expert, in three launches. Each expert's run is padded to whole
// blocks with the number of pairs. Within a run, the order is that in which the atomics land.
//
//   topk_ids    [pairs]
//   expert_map  [experts] or null   pairs are sorted by its entries, and left out at -1
//   cursors     [experts]           zeros at first; then counts; then each run's next free place
//   sorted_ids  [room]              filled with `pairs` beforehand
//   expert_ids  [room / block]      filled with -1 beforehand
#include "pairs.cuh"

__global__ void __launch_bounds__(kThreads) count_pairs(
    const int* __restrict__ topk_ids, const int* __restrict__ expert_map, int* cursors,
    int64 pairs, int64 experts) {
  const int64 pair = piece_index();
  if (pair >= pairs) return;
  const int expert = local_expert(topk_ids, expert_map, experts, pair);
  if (expert >= 0 && expert < experts) atomicAdd(&cursors[expert], 1);
}

// One block. If there are `labels`, a run's blocks get the label of its expert.
__global__ void __launch_bounds__(kThreads) lay_out_runs(
    int* cursors, const int* __restrict__ labels, int* __restrict__ expert_ids,
    int* __restrict__ padded_total, int64 experts, int64 block) {
  int first_block = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int blocks = (cursors[expert] + block - 1) / block;
    for (int i = threadIdx.x; i < blocks; i += blockDim.x) {
      expert_ids[first_block + i] = labels ? labels[expert] : expert;
    }
    __syncthreads();  // everybody has read the count
    if (threadIdx.x == 0) cursors[expert] = first_block * block;
    first_block += blocks;
  }
  if (threadIdx.x == 0) *padded_total = first_block * block;
}

__global__ void __launch_bounds__(kThreads) place_pairs(
    const int* __restrict__ topk_ids, const int* __restrict__ expert_map, int* cursors,
    int* __restrict__ sorted_ids, int64 pairs, int64 experts) {
  const int64 pair = piece_index();
  if (pair >= pairs) return;
  const int expert = local_expert(topk_ids, expert_map, experts, pair);
  if (expert >= 0 && expert < experts) sorted_ids[atomicAdd(&cursors[expert], 1)] = pair;
}
