// Write each token's one or two tensors to its slot of a paged cache, perhaps after RoPE.
//
//   slots   [tokens]; a token whose slot is negative, or past the cache, is skipped
//
// `First` and `Second` are the tensors' writers: `AlongHeads` or `AcrossTokens`.
// `second_share` / 2**32 of the blocks take the second tensor. They are spread among the others, so
// that a token's parts reach L2 together: each alone would fetch the sector that they share.
#include "across_tokens.cuh"
#include "along_heads.cuh"

// A warp that meets a rare case of division writes its share a second time. That keeps the
// branches and the registers of those cases off the common path.
template <class Writer>
BITPARITY_INLINE void write_block(const Part& part, int64 block, const Batch& batch) {
  const Share share = Writer::share(part, block * kThreads + threadIdx.x);
  await_earlier_kernels([&] {
    const int64 token = min(share.token, batch.tokens - 1);
    const auto* const head = part.head_of<typename Writer::Code>(token, share.head);
    if (share.count) prefetch_line(head + share.first);
    prefetch_line(batch.slots + token);
    if (batch.rope.positions) prefetch_line(batch.rope.positions + token);
    if (part.given_scales) prefetch_line(part.given_scales);
  });
  SharedDivision shared;
  Writer::write(part, share, batch, shared);
  if (Writer::Scaling::divides_by_shared && __any_sync(kWholeWarp, !shared.is_exact())) {
    IeeeDivision ieee;
    Writer::write(part, share, batch, ieee);
  }
}

// With a fourth resident block, the registers that hold the loads would spill.
template <class First, class Second>
__global__ void __launch_bounds__(kThreads, 3) write_cache(
    Part first, Part second, uint64 second_share, const int64* slots, int64 tokens, Pages pages,
    Rope rope) {
  const Batch batch = {slots, tokens, pages, rope};
  const uint64 block = blockIdx.x, seconds_before = block * second_share >> 32;
  if ((block + 1) * second_share >> 32 == seconds_before) {
    write_block<First>(first, block - seconds_before, batch);
  } else {
    write_block<Second>(second, seconds_before, batch);
  }
}
