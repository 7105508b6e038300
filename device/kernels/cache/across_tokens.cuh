// The writer for a page that holds its values transposed, as [heads, width, page_size].
//
// There each of a token's items would be a store of its own. So a thread takes kItems values of a
// window of tokens, under a given scale or none. The launcher promises that a page is a whole
// number of windows, a head of pieces, and a token of warps.
#pragma once

#include "along_heads.cuh"

template <class Input, class Recipe, int kItems>
class AcrossTokens {
 public:
  using Code = typename Input::Code;
  using Scaling = Recipe;

  static BITPARITY_INLINE Share share(const Part& part, int64 thread) {
    return share_of<kItems, kWindow>(part, thread);
  }

  template <class Division>
  static BITPARITY_INLINE void write(const Part& part, const Share& share, const Batch& batch,
                                     Division& divide) {
    if (!share.count) return;
    const int64 start = moved_back(share.token, batch);
    const int64 end = moved_back(share.token + kWindow, batch);
    const int lane = threadIdx.x % kWindow, width = part.width;
    const int first = share.head * width + share.first - lane * kItems;
    // The values wait for the slots, so a half warp asks for those of a later window now.
    if (const int64 later = share.token + kTokensAhead + lane; later < batch.tokens) {
      prefetch_line(part.head_of<Code>(later, 0) + first);
      if (threadIdx.x == 0) prefetch_line(batch.slots + later);
    }
    if (end - start == kWindow && write_run(part, share, start, batch, divide)) return;

    // At a request's ends, each lane of a half warp takes a token, and all of that half's values.
#pragma unroll 1
    for (int64 token = start + lane; token < end; token += kWindow) {
#pragma unroll 1
      for (int column = first; column < first + kWindow * kItems; column += kPiece) {
        ByPieces::write(part, {token, column / width, column % width, kPiece}, batch, divide);
      }
    }
  }

 private:
  static constexpr int kWindow = 16, kPiece = 8, kTokensAhead = 512;
  using ByPieces = AlongHeads<Input, Recipe, Unturned, kPiece, 1, 1>;
  using Loaded = Piece<Code, kItems>;
  using Vector = Piece<uint8, 16>;

  // A request may start anywhere in a batch. So each edge between windows moves back to where its
  // slot would be a multiple of kWindow, and within a request a window is then a run of slots.
  static BITPARITY_INLINE int64 moved_back(int64 token, const Batch& batch) {
    if (token >= batch.tokens) return batch.tokens;
    return token ? token - (batch.slots[token] & (kWindow - 1)) : 0;
  }

  // Whether the window's slots are such a run, and so were written. The loads do not wait for that.
  template <class Division>
  static BITPARITY_INLINE bool write_run(const Part& part, const Share& share, int64 token,
                                         const Batch& batch, Division& divide) {
    const auto* values = part.head_of<const Code>(token, share.head) + share.first;
    Loaded loaded[kWindow];
#pragma unroll
    for (int t = 0; t < kWindow; ++t, values += part.token_stride) {
      loaded[t] = *reinterpret_cast<const Loaded*>(values);
    }
    const float given_scale = part.given_scale(share.head);
    const uint32 lane = threadIdx.x % 32;
    const int64 slot = batch.slots[token] & -kWindow;
    const bool follows = batch.slots[token + lane % kWindow] == slot + lane % kWindow;
    const bool is_run = __all_sync(kWholeWarp, follows) && batch.pages.holds(slot);

    // The codes pass through shared memory, so that neighbouring lanes store neighbouring vectors.
    // One vector of padding for each lane keeps them in different banks.
    using Codes = decltype(codes_of(loaded, 0, given_scale, divide));
    constexpr int kOfItem = sizeof(Codes) / sizeof(Vector), kOfLane = kItems * kOfItem;
    Vector* const stage = stage_of_warp<32 * (kOfLane + 1)>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const Codes codes = codes_of(loaded, i, given_scale, divide);
      Vector* const to = stage + lane * (kOfLane + 1) + i * kOfItem;
#pragma unroll
      for (int w = 0; w < sizeof(Codes) / 4; ++w) to[w / 4].words[w % 4] = codes.words[w];
    }
    __syncwarp();
    const uint32 column = share.head * uint32(part.width) + share.first - lane * kItems;
    uint8* at = part.codes.of_slot(is_run ? slot : 0, batch.pages);
    at += (column + lane / kOfItem) * part.codes.vector + lane % kOfItem * sizeof(Vector);
#pragma unroll
    for (int i = 0; i < kOfLane; ++i, at += 32 / kOfItem * part.codes.vector) {
      const uint32 vector = 32 * i + lane;
      if (is_run) *reinterpret_cast<Vector*>(at) = stage[vector + vector / kOfLane];
    }
    return is_run;
  }

  template <int kVectors>
  static BITPARITY_INLINE Vector* stage_of_warp() {
    __shared__ Vector stages[kThreads / 32][kVectors];
    return stages[threadIdx.x / 32];
  }

  // Of one item in every token.
  template <class Division>
  static BITPARITY_INLINE auto codes_of(const Loaded (&loaded)[kWindow], int item,
                                        float given_scale, Division& divide) {
    if constexpr (same<Recipe, Unquantized>) {
      Piece<Code, kWindow> codes = {};
#pragma unroll
      for (int t = 0; t < kWindow; ++t) codes.put(t, loaded[t][item]);
      return codes;
    } else {
      float x[kWindow];
#pragma unroll
      for (int t = 0; t < kWindow; ++t) x[t] = decode<Input>(loaded[t][item]);
      typename Recipe::Scale::Code unused;
      return quantize<Input, Recipe>(x, given_scale, 0, unused, divide);
    }
  }
};
