// What the kernel and a variant's formulas share. calls.py defines `real` and TILE.
#include <stdint.h>

constexpr int ROWS = 32;  // queries in a block, which are the lanes of its vectors
constexpr int KEYS = 64;  // the most keys in a block

struct Block {
  int64_t b, h, first_query, last_query;
  int count;
  bool is_full;
  int64_t keys[KEYS];
  uint32_t visible[KEYS];  // a bit for each query
};
static_assert(TILE % KEYS == 0);

using Scores = real[KEYS][ROWS];
