// What the kernel and a variant's formulas share. calls.py defines `real`, TILE and ROWS.
#include <stdint.h>

constexpr int KEYS = 64;  // the most keys in a block

struct Block {
  int64_t b, h, first_query, last_query;
  int count;
  bool is_full;
  int64_t keys[KEYS];
  uint32_t visible[KEYS];  // a bit for each query
};
static_assert(ROWS == 32 && TILE % KEYS == 0);

using Scores = real[KEYS][ROWS];

// A formula, built apart from the kernel so that a new variant compiles in a moment.
struct Hook {
  void (*function)(const void* const* tables, double* totals, const Block&, const Scores, Scores);
  const void* const* tables;
};
