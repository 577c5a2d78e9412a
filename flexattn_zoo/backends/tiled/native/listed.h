// What the list kernels and a variant's formulas share. A block's keys lie along the vectors, and
// each of its rows is one head of one query.
#include <stdint.h>

constexpr int SIDE = 64;
constexpr int ROWS = SIDE, KEYS = SIDE;  // as the formulas call their inner and outer loops

using Scores = real[SIDE][SIDE];

struct Block {
  int64_t b;
  int count, width;  // of its rows, and of its keys
  int32_t heads[SIDE], queries[SIDE], keys[SIDE];
  alignas(64) Scores visible;  // 0 or 1
};
