// How the weight-only GEMM brings its operands into shared memory.
#pragma once

#include "warp_instructions.cuh"

// 64 values of k take 128 bytes, both in a row of x and in a strip of interleaved columns.
constexpr int kTileDepth = 64, kTileBytes = 128;
constexpr int kWarpColumns = 32;

// A block's part of the operands, from its first row and its first column on.
struct Operands {
  const uint8 *x, *weight;
  const uint16 *scales, *zeros;
  int rows, columns, tiles;
  int group_shift, group_stride;  // from a tile's number to its group's, and on to its scales
};

// kTiles tiles of k in shared memory: the rows of x, the strips of weights, and then for each warp
// the scales of each tile followed by the zeros of each. A line is a row of x or a strip.
template <int kCodeBits, int kBlockRows, int kStageTiles>
struct Stage {
  static constexpr int kBits = kCodeBits, kRows = kBlockRows, kTiles = kStageTiles;
  static constexpr int kStripColumns = 16 / kBits, kWarpStrips = kWarpColumns / kStripColumns;
  static constexpr int kLineBytes = kTiles * kTileBytes;
  static constexpr int kTileScaleBytes = 2 * kWarpColumns, kZerosAt = kTiles * kTileScaleBytes;
  // A tall stage takes so long to multiply that one more in flight is enough.
  static constexpr bool kIsTall = kRows > 32;
  static constexpr int kInRing = kIsTall ? 2 : 3;

  int warps;

  // Where 16 bytes of a line's first tile lie. The XOR spreads eight lines over all the banks.
  // Padding would too, but copies into lines that are not aligned are much slower.
  static BITPARITY_INLINE int chunk_at(uint32 line, uint32 chunk) {
    return line * kLineBytes + (chunk ^ line % 8) * 16;
  }
  BITPARITY_INLINE int scales_at(int warp) const {
    return (kRows + warps * kWarpStrips) * kLineBytes + warp * 2 * kZerosAt;
  }
  BITPARITY_INLINE int bytes() const { return scales_at(warps); }
};

// Thread number `me` of the 32, 64 or 128 that fill a stage together. Eight of them share a line.
// One warp often keeps a whole block supplied, so its loops are as short as can be.
template <class S>
struct Fetcher {
  S stage;
  Operands from;
  uint32 me, threads;
  int own_strips, own_rows;
  int64 source_step;

  BITPARITY_INLINE Fetcher(S stage, Operands all, uint32 me, uint32 threads)
      : stage(stage), from(all), me(me), threads(threads) {
    const int64 line_bytes = int64(all.tiles) * kTileBytes;
    const int64 skipped = me / 8 * line_bytes + me % 8 * 16;
    from.x += skipped, from.weight += skipped;
    source_step = threads / 8 * line_bytes;
    const int shift = __ffs(threads) - 1;
    const auto share_of = [&](int lines) { return (8 * lines + threads - 1 - me) >> shift; };
    own_strips = share_of(all.columns / S::kStripColumns), own_rows = share_of(all.rows);
  }

  // Starts to copy `count` tiles, of which there may be none, as one group of copies.
  BITPARITY_INLINE void fetch(uint8* to, int first, int count) const {
    if (count > 0) {
      const int64 skipped = int64(first) * kTileBytes;
      copy_lines(to + S::kRows * S::kLineBytes, from.weight + skipped, own_strips, count);
      copy_lines(to, from.x + skipped, own_rows, count);
      copy_scales(to, first, count);
    }
    commit_copies();
  }

  BITPARITY_INLINE void copy_lines(uint8* to, const uint8* source, int lines, int count) const {
    // With 32 threads the next line is 4 further on, which changes the XOR.
    const int step = threads / 8 * S::kLineBytes, flip = threads / 8 % 8 * 16;
    int at = S::chunk_at(me / 8, me % 8);
#pragma unroll(S::kTiles == 4 ? 2 : 4)
    for (int line = 0; line < lines; ++line, at = (at + step) ^ flip, source += source_step) {
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        if (tile == 0 || tile < count) {
          copy_16_bytes_async(to + at + tile * kTileBytes, source + tile * kTileBytes);
        }
      }
    }
  }

  BITPARITY_INLINE void copy_scales(uint8* to, int first, int count) const {
    const int tile = me % S::kTiles;
    if (tile >= count) return;
    const int64 group_at = int64((first + tile) >> from.group_shift) * from.group_stride;
#pragma unroll 1
    for (uint32 at = me / S::kTiles * 8; at < from.columns; at += threads / S::kTiles * 8) {
      uint8* place = to + stage.scales_at(at / kWarpColumns) + tile * S::kTileScaleBytes +
                     at % kWarpColumns * 2;
      copy_16_bytes_async(place, from.scales + group_at + at);
      if (from.zeros) copy_16_bytes_async(place + S::kZerosAt, from.zeros + group_at + at);
    }
  }
};
