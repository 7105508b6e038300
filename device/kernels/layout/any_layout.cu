// Move [experts, rows, columns] items into a layout that is described at run time, and back.
// One build serves every layout; repack.cu and streams.cu are faster, but built for each.
//
// The buffer is a series of lines, its last dimension. Each thread takes a run of kRun elements
// of one line, which for bit fields is a whole number of words, so no two threads share a byte.
#include "../common/pieces.cuh"

constexpr int kRun = 32;
constexpr int kMostDigits = 16;

// The table that the launcher makes from a layout's fields.
struct Description {
  int64 bits;  // 0 for whole items
  int64 high_first, word_bytes, transposed, is_signed, offset;
  int64 digit_count;
  struct {
    int64 axis, weight, size;  // a size of 0 runs as far as the padded matrix
  } digits[kMostDigits];       // the fastest in memory first
};

// Counts through the elements in memory order, and keeps track of their row and column.
class Odometer {
 public:
  BITPARITY_INLINE Odometer(const Description& layout, const int64 (&padded)[2], int64 position)
      : layout(layout) {
    for (int i = 0; i < layout.digit_count; ++i) {
      const auto& digit = layout.digits[i];
      sizes[i] = digit.size ? digit.size : padded[digit.axis] / digit.weight;
      values[i] = position % sizes[i];
      position /= sizes[i];
      along[digit.axis] += values[i] * digit.weight;
    }
    expert = position;
  }

  BITPARITY_INLINE void advance() {
    for (int i = 0; i < layout.digit_count; ++i) {
      const auto& digit = layout.digits[i];
      along[digit.axis] += digit.weight;
      if (++values[i] < sizes[i]) return;
      along[digit.axis] -= sizes[i] * digit.weight;
      values[i] = 0;
    }
  }

  // The element's index in the unpacked array, or -1 for padding.
  BITPARITY_INLINE int64 index(int64 rows, int64 columns) const {
    const bool inside = along[0] < rows && along[1] < columns;
    return inside ? (expert * rows + along[0]) * columns + along[1] : -1;
  }

 private:
  const Description& layout;
  int64 expert, along[2] = {0, 0};
  int64 sizes[kMostDigits], values[kMostDigits];
};

// The bytes of one run of bit fields, which in a transposed buffer jump from word to word.
class RunBytes {
 public:
  BITPARITY_INLINE RunBytes(const Description& layout, uint8* buffer, int64 line, int64 first,
                            int64 lines_each, int64 line_length)
      : word_bytes(layout.word_bytes) {
    const int64 word_bits = 8 * word_bytes;
    const int64 words = (line_length * layout.bits + word_bits - 1) / word_bits;
    const int64 word = first * layout.bits / word_bits;
    const int64 start = layout.transposed
                            ? (line / lines_each * words + word) * lines_each + line % lines_each
                            : line * words + word;
    at = buffer + start * word_bytes;
    gap = layout.transposed ? (lines_each - 1) * word_bytes : 0;
  }

  BITPARITY_INLINE uint8& next() {
    if (taken == word_bytes) at += gap, taken = 0;
    ++taken;
    return *at++;
  }

  BITPARITY_INLINE bool at_end_of_word() const { return taken == word_bytes; }

 private:
  uint8* at;
  int64 gap;
  int word_bytes, taken = 0;
};

template <bool kPack>
__global__ void __launch_bounds__(kThreads) move_runs(
    uint8* __restrict__ array, uint8* __restrict__ buffer, const Description* __restrict__ table,
    int64 item_bytes, int64 experts, int64 rows, int64 columns, int64 padded_rows,
    int64 padded_columns, int64 line_length) {
  const Description& layout = *table;
  const int64 runs_each = (line_length + kRun - 1) / kRun;
  const int64 lines_each = padded_rows * padded_columns / line_length;
  const int64 line = piece_index() / runs_each, first = piece_index() % runs_each * kRun;
  if (line >= experts * lines_each) return;
  const int count = line_length - first < kRun ? line_length - first : kRun;
  const int64 padded[2] = {padded_rows, padded_columns};
  Odometer element(layout, padded, line * line_length + first);

  if (layout.bits == 0) {
    uint8* stored = buffer + (line * line_length + first) * item_bytes;
    for (int i = 0; i < count; ++i, element.advance()) {
      const int64 index = element.index(rows, columns);
      for (int byte = 0; byte < item_bytes; ++byte, ++stored) {
        if (kPack) *stored = index < 0 ? 0 : array[index * item_bytes + byte];
        else if (index >= 0) array[index * item_bytes + byte] = *stored;
      }
    }
    return;
  }

  RunBytes bytes(layout, buffer, line, first, lines_each, line_length);
  const int bits = layout.bits, offset = layout.offset;
  const uint32 mask = (1u << bits) - 1, sign = layout.is_signed ? 1u << (bits - 1) : 0;
  const bool high_first = layout.high_first;
  // `held` bits wait in the low end of `queue`; the oldest are the highest if high_first.
  uint32 queue = 0;
  int held = 0;
  const auto put = [&](uint32 value, int width) {
    queue = high_first ? queue << width | value : queue | value << held;
    held += width;
  };
  const auto take = [&](int width) {
    held -= width;
    const uint32 value = (high_first ? queue >> held : queue) & ((1u << width) - 1);
    if (!high_first) queue >>= width;
    return value;
  };
  for (int i = 0; i < count; ++i, element.advance()) {
    const int64 index = element.index(rows, columns);
    if (kPack) {
      put(index < 0 ? 0 : (array[index] + offset) & mask, bits);
      if (held >= 8) bytes.next() = take(8);
    } else {
      if (held < bits) put(bytes.next(), 8);
      const uint32 code = (take(bits) - offset) & mask;
      if (index >= 0) array[index] = (code ^ sign) - sign;
    }
  }
  while (kPack && (held || !bytes.at_end_of_word())) {
    put(0, 8 - held);
    bytes.next() = take(8);
  }
}
