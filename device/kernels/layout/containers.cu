// Move one part of a container's blocks (its codes, say, or its scales) into them, or back out.
// One thread per block. Both directions OR their bits into zeroed memory.
#include "../common/pieces.cuh"

constexpr int kSteps = 3;

// As the launcher lists a strand's fields. Unused steps have a count of 1.
struct Strand {
  int start, width, shift, first;
  struct {
    int count, apart;
  } steps[kSteps];  // the fastest first
};

// `part` is [blocks, count] items of `item_bytes`, and `buffer` is [blocks, block_bytes].
template <bool kPack>
__global__ void __launch_bounds__(kThreads) move_part(
    uint8* __restrict__ part, uint8* __restrict__ buffer, const Strand* __restrict__ strands,
    int64 strand_count, int64 blocks, int64 count, int64 item_bytes, int64 block_bytes) {
  const int64 block = piece_index();
  if (block >= blocks) return;
  uint8* const bytes = buffer + block * block_bytes;
  for (int number = 0; number < strand_count; ++number) {
    const Strand strand = strands[number];
    const auto& [inner, middle, outer] = strand.steps;
    const uint32 mask = (1u << strand.width) - 1;
    uint8* item = part + (block * count + strand.first) * item_bytes + strand.shift / 8;
    for (int i = 0; i < outer.count; ++i) {
      for (int j = 0; j < middle.count; ++j) {
        for (int k = 0; k < inner.count; ++k, item += item_bytes) {
          const uint32 at = strand.start + i * outer.apart + j * middle.apart + k * inner.apart;
          if (kPack) bytes[at / 8] |= (*item >> strand.shift % 8 & mask) << at % 8;
          else *item |= (bytes[at / 8] >> at % 8 & mask) << strand.shift % 8;
        }
      }
    }
  }
}

// The scale of each sub-block: its own integer times the float16 of its block.
__global__ void __launch_bounds__(kThreads) multiply_out(
    const uint16* __restrict__ of_block, const int8* __restrict__ of_sub_block,
    float* __restrict__ products, int64 count, int64 sub_blocks) {
  const int64 index = piece_index();
  if (index >= count) return;
  products[index] = __fmul_rn(decode<FP16>(of_block[index / sub_blocks]), of_sub_block[index]);
}
