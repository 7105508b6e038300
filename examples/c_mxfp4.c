// An MXFP4 quantiser in C, with a harness that answers the cases of `bitparity export`.
//
//   bitparity export quantize/mxfp4.floor --set dtypes=bfloat16 --out cases
//   cc -O2 -o c_mxfp4 examples/c_mxfp4.c -lm
//   ./c_mxfp4 cases/outputs cases/inputs/*
//   bitparity verify cases --name c_mxfp4
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 32 };

static uint8_t e2m1(float value) {
  static const float midpoints[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5.0f};
  const float magnitude = fabsf(value);
  uint8_t code = 0;
  while (code < 7 && magnitude > midpoints[code]) ++code;
  if (code < 7 && magnitude == midpoints[code]) code += code & 1;  // a tie goes to the even code
  return code | (signbit(value) ? 8 : 0);
}

// x holds bfloat16 bits. Two codes go into a byte, the even one low.
static void quantize(const uint16_t* x, uint8_t* codes, uint8_t* scales, size_t blocks) {
  for (size_t block = 0; block < blocks; ++block, x += BLOCK, codes += BLOCK / 2) {
    int exponent = 0;
    for (int i = 0; i < BLOCK; ++i) {
      if ((x[i] >> 7 & 0xFF) > exponent) exponent = x[i] >> 7 & 0xFF;
    }
    const int scale = exponent == 0xFF ? 0xFF : exponent > 2 ? exponent - 2 : 0;
    scales[block] = (uint8_t)scale;
    for (int i = 0; i < BLOCK; ++i) {
      const uint32_t bits = (uint32_t)x[i] << 16;
      float value;
      memcpy(&value, &bits, sizeof value);
      const uint8_t code = e2m1(ldexpf(value, 127 - scale));
      codes[i / 2] = i % 2 ? codes[i / 2] | code << 4 : code;
    }
  }
}

static void require(int holds, const char* path, const char* problem) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", path, problem);
  exit(2);
}

// A safetensors file is the length of a JSON header in 8 little-endian bytes, the header, and then
// the data. These inputs hold one tensor, so searching the header for its fields is enough.
static uint16_t* read_x(const char* path, size_t* rows, size_t* cols) {
  FILE* file = fopen(path, "rb");
  uint64_t length = 0;
  char header[1024] = {0};
  require(file && fread(&length, 8, 1, file) == 1 && length < sizeof header &&
              fread(header, 1, length, file) == length,
          path, "no safetensors file");
  const char* shape = strstr(header, "\"shape\":");
  require(strstr(header, "\"BF16\"") && shape && sscanf(shape, "\"shape\":[%zu,%zu]", rows, cols) == 2,
          path, "x is no bfloat16 matrix");
  const size_t count = *rows * *cols;
  uint16_t* x = malloc(2 * count + 1);
  require(x && fread(x, 2, count, file) == count, path, "cut short");
  fclose(file);
  return x;
}

// `data` is the codes, and then the scales.
static void write_outputs(const char* path, const uint8_t* data, size_t rows, size_t cols) {
  const size_t middle = rows * cols / 2, end = middle + rows * cols / BLOCK;
  char header[512];
  const uint64_t length = (uint64_t)snprintf(
      header, sizeof header,
      "{\"codes\":{\"dtype\":\"U8\",\"shape\":[%zu,%zu],\"data_offsets\":[0,%zu]},"
      "\"scales\":{\"dtype\":\"U8\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}}",
      rows, cols / 2, middle, rows, cols / BLOCK, middle, end);
  FILE* file = fopen(path, "wb");
  require(file && fwrite(&length, 8, 1, file) == 1 && fwrite(header, 1, length, file) == length &&
              fwrite(data, 1, end, file) == end && fclose(file) == 0,
          path, "cannot be written");
}

int main(int argc, char** argv) {
  require(argc > 2, argv[0], "give the folder for the outputs, and then the input files");
  for (int i = 2; i < argc; ++i) {
    size_t rows, cols;
    uint16_t* x = read_x(argv[i], &rows, &cols);
    uint8_t* data = malloc(rows * cols + 1);
    require(data != NULL, argv[i], "out of memory");
    quantize(x, data, data + rows * cols / 2, rows * cols / BLOCK);

    const char* slash = strrchr(argv[i], '/');
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", argv[1], slash ? slash + 1 : argv[i]);
    write_outputs(path, data, rows, cols);
    free(x);
    free(data);
  }
  return 0;
}
