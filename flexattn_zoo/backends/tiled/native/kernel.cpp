// FlashAttention's two passes over the planned tiles.
//
// A block's scores are laid out [key][query], so a softmax never sums across a vector, and keys are
// read where they lie. Every tensor is contiguous.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

constexpr int STRIPS = TILE / ROWS;

// `Call` in calls.py has the same fields.
struct Call {
  int64_t batch, heads, kv_heads, q_len, kv_len, size, v_size, padded_size, padded_v_size;
  int64_t mask_batch, mask_heads, threads, parts, totals_size;
  double scale, boost;
  const int64_t *first_run, *runs;  // a run is (start, stop, its first tile in `bits` or -1)
  const uint32_t (*bits)[STRIPS][TILE];
  const real *q, *k, *v;
  real *out, *lse, *max_logits;
  const real *grad_out, *grad_lse;
  real *dq, *dk, *dv;
  double* totals;  // each thread's gradients of the learned tables
  Hook change, gradient, keep;
};

namespace {

// One tile of queries, of one head.
struct Row {
  const Call& c;
  int64_t b, h, tile;

  int length() const { return std::min<int64_t>(TILE, c.q_len - tile * TILE); }
  int64_t first() const { return (b * c.heads + h) * c.q_len + tile * TILE; }
  int64_t first_key() const { return (b * c.kv_heads + h / (c.heads / c.kv_heads)) * c.kv_len; }

  // Calls visit(strip, block) with the keys that some query of the strip sees.
  template <class Visit> void for_each_block(Visit visit) const {
    int64_t lane = b % c.mask_batch * c.mask_heads + h % c.mask_heads;
    int64_t row = lane * ((c.q_len + TILE - 1) / TILE) + tile;
    Block block{b, h, 0, c.q_len - 1};
    for (int64_t n = c.first_run[row]; n < c.first_run[row + 1]; n++) {
      int64_t start = c.runs[3 * n], stop = c.runs[3 * n + 1], partial = c.runs[3 * n + 2];
      for (int64_t key = start * TILE; key < std::min(stop * TILE, c.kv_len); key += KEYS) {
        for (int strip = 0; strip * ROWS < length(); strip++) {
          uint32_t queries = ~0u >> std::max((strip + 1) * ROWS - length(), 0), everywhere = ~0u;
          block.first_query = tile * TILE + strip * ROWS, block.count = 0;
          for (int64_t k = key; k < std::min(key + KEYS, c.kv_len); k++) {
            uint32_t seen = queries;
            if (partial >= 0) seen &= c.bits[partial + k / TILE - start][strip][k % TILE];
            if (!seen) continue;
            block.keys[block.count] = k, block.visible[block.count++] = seen;
            everywhere &= seen;
          }
          block.is_full = everywhere == ~0u;
          if (block.count) visit(strip, block);
        }
      }
    }
  }
};

// A tile's vectors, as [strip][element][query].
class Columns {
  int size;
  std::vector<real> memory;

 public:
  explicit Columns(int size) : size(size), memory(TILE * size + LANES) {}
  real* strip(int n) {
    return (real*)((uintptr_t(memory.data()) + VECTOR_BYTES - 1) & -VECTOR_BYTES) + n * size * ROWS;
  }
  void clear() { std::fill(memory.begin(), memory.end(), 0); }
  void load(const real* rows, int length, real factor) {
    if (length < TILE) clear();
    for (int i = 0; i < length; i++) {
      real* column = strip(i / ROWS) + i % ROWS;
      for (int d = 0; d < size; d++) column[d * ROWS] = rows[i * size + d] * factor;
    }
  }
  void store(int i, real* row, real factor) {
    const real* column = strip(i / ROWS) + i % ROWS;
    for (int d = 0; d < size; d++) row[d] = column[d * ROWS] * factor;
  }
  // The same memory as [strip][query][element], where the elements past `used` stay 0.
  void load_as_rows(const real* rows, int length, int used, real factor) {
    if (length < TILE) clear();
    real* first = strip(0);
    for (int i = 0; i < length; i++)
      for (int d = 0; d < used; d++) first[i * size + d] = rows[i * used + d] * factor;
  }
  void clear_row(int i) { std::fill_n(strip(0) + i * size, size, 0); }
};

// scores[j][i] = keys[j] . columns[i]
void dot_keys(const real* keys, int size, const Block& block, const real* columns, Scores scores) {
  product<false>([=, &block](int j, int d) { return (keys + block.keys[j] * size)[d]; }, columns,
                 [=](int j) { return scores[j]; }, block.count, ROWS, size);
}

// columns[i] += the sum over j of weights[j][i] * keys[j]
void add_to_queries(const real* keys, int size, const Block& block, Scores weights, real* columns) {
  product<true>([=, &block](int d, int j) { return (keys + block.keys[j] * size)[d]; }, weights[0],
                [=](int d) { return columns + d * ROWS; }, size, ROWS, block.count);
}

// keys[j] += the sum over i of weights[j][i] * rows[i]
void add_to_keys(real* keys, int size, const Block& block, Scores weights, const real* rows) {
  auto key = [=, &block](int j) { return keys + block.keys[j] * size; };
  product<true>([=](int j, int i) { return weights[j][i]; }, rows, key, block.count, size, ROWS);
}

void hide(const Block& block, Scores scores, real value) {
  if (block.is_full) return;
  for (int j = 0; j < block.count; j++) {
    uint32_t visible = block.visible[j];
#pragma omp simd
    for (int i = 0; i < ROWS; i++) scores[j][i] = visible >> i & 1 ? scores[j][i] : value;
  }
}

// What both passes do to a block: scaled scores, then changed ones, and dropout's factors.
struct Scoring {
  alignas(64) Scores raw, changed, kept;

  auto run(const Row& row, const Block& block, const real* queries) {
    const Call& c = row.c;
    dot_keys(c.k + row.first_key() * c.size, c.size, block, queries, raw);
    if (c.change) c.change(block, raw, changed);
    if (c.keep) c.keep(block, raw, kept);
    return c.change ? changed : raw;
  }
};

struct Forward {
  const Call& c;
  Columns queries{int(c.size)}, sums{int(c.v_size)};
  alignas(64) real row_max[TILE], mass[TILE];
  Scoring scoring;

  void run(const Row& row) {
    queries.load(c.q + row.first() * c.size, row.length(), c.scale);
    sums.clear();
    std::fill_n(row_max, TILE, -INFINITE), std::fill_n(mass, TILE, 0);
    row.for_each_block([&](int strip, const Block& block) { add(row, strip, block); });
    for (int i = 0; i < row.length(); i++) {
      int64_t query = row.first() + i;
      sums.store(i, c.out + query * c.v_size, mass[i] == 0 ? 0 : real(c.boost) / mass[i]);
      c.lse[query] = row_max[i] + std::log(mass[i]);
      c.max_logits[query] = std::isnan(mass[i]) && row_max[i] != INFINITE ? mass[i] : row_max[i];
    }
  }

  void add(const Row& row, int strip, const Block& block) {
    auto weights = scoring.run(row, block, queries.strip(strip));
    hide(block, weights, -INFINITE);
    real* summed = sums.strip(strip);
    for (int i = 0; i < ROWS; i += LANES) {
      Vector &top = at(row_max + strip * ROWS + i), before = top, highest = top, total = {};
      for (int j = 0; j < block.count; j++) highest = larger(at(weights[j] + i), highest);
      Vector shift = larger(top = highest, all(std::numeric_limits<real>::lowest()));
      for (int j = 0; j < block.count; j++)
        total += at(weights[j] + i) = exponential(at(weights[j] + i) - shift);
      Vector fade = exponential(before - shift), &whole = at(mass + strip * ROWS + i);
      whole = whole * fade + total;
      for (int d = 0; d < c.v_size; d++) at(summed + d * ROWS + i) *= fade;
      if (c.keep)
        for (int j = 0; j < block.count; j++) at(weights[j] + i) *= at(scoring.kept[j] + i);
    }
    add_to_queries(c.v + row.first_key() * c.v_size, c.v_size, block, weights, summed);
  }
};

struct Backward {
  const Call& c;
  double* totals;
  Columns queries{int(c.size)}, d_queries{int(c.size)}, d_out{int(c.v_size)};
  Columns query_rows{int(c.padded_size)}, d_out_rows{int(c.padded_v_size)};
  alignas(64) real shift[TILE], delta[TILE];
  alignas(64) Scores d_scores;
  Scoring scoring;

  void run(const Row& row, real* dk, real* dv) {
    const real *q = c.q + row.first() * c.size, *grad = c.grad_out + row.first() * c.v_size;
    queries.load(q, row.length(), c.scale);
    query_rows.load_as_rows(q, row.length(), c.size, c.scale);
    d_out.load(grad, row.length(), c.boost);
    d_out_rows.load_as_rows(grad, row.length(), c.v_size, c.boost);
    d_queries.clear();
    std::fill_n(shift, TILE, INFINITE), std::fill_n(delta, TILE, 0);
    for (int i = 0; i < row.length(); i++) {
      int64_t query = row.first() + i;
      if (c.lse[query] == -INFINITE) {  // padding may hold NaN, which a weight of 0 would pass on
        query_rows.clear_row(i), d_out_rows.clear_row(i);
        continue;
      }
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int d = 0; d < c.v_size; d++)
        sum += double(grad[i * c.v_size + d]) * c.out[query * c.v_size + d];
      shift[i] = c.lse[query], delta[i] = sum - (c.grad_lse ? c.grad_lse[query] : 0);
    }
    row.for_each_block([&](int strip, const Block& block) { add(row, strip, block, dk, dv); });
    for (int i = 0; i < row.length(); i++)
      d_queries.store(i, c.dq + (row.first() + i) * c.size, c.scale);
  }

  void add(const Row& row, int strip, const Block& block, real* dk, real* dv) {
    auto weights = scoring.run(row, block, queries.strip(strip));
    dot_keys(c.v + row.first_key() * c.v_size, c.v_size, block, d_out.strip(strip), d_scores);
    bool drops = bool(c.keep);
    for (int i = 0; i < ROWS; i += LANES) {
      Vector lse = at(shift + strip * ROWS + i), pull = at(delta + strip * ROWS + i);
      for (int j = 0; j < block.count; j++) {
        Vector weight = exponential(at(weights[j] + i) - lse), d_weight = at(d_scores[j] + i);
        Vector kept = drops ? at(scoring.kept[j] + i) : all(1);
        at(weights[j] + i) = weight * kept, at(d_scores[j] + i) = weight * (d_weight * kept - pull);
      }
    }
    if (c.gradient) c.gradient(block, scoring.raw, d_scores, totals);
    hide(block, weights, 0), hide(block, d_scores, 0);
    add_to_keys(dv, c.padded_v_size, block, weights, d_out_rows.strip(strip));
    add_to_keys(dk, c.padded_size, block, d_scores, query_rows.strip(strip));
    add_to_queries(c.k + row.first_key() * c.size, c.size, block, d_scores, d_queries.strip(strip));
  }
};

}  // namespace

extern "C" void forward(const Call& c) {
  int64_t tiles = (c.q_len + TILE - 1) / TILE;
#pragma omp parallel num_threads(c.threads)
  {
    Forward pass{c};
#pragma omp for schedule(dynamic)
    for (int64_t n = 0; n < c.batch * c.heads * tiles; n++)
      pass.run({c, n / tiles / c.heads, n / tiles % c.heads, n % tiles});
  }
}

// A task owns one key head's gradients, or one of `parts` copies of them, so that nothing is summed
// in an order that depends on timing.
extern "C" void backward(const Call& c) {
  int64_t group = c.heads / c.kv_heads, lanes = c.batch * c.kv_heads;
#pragma omp parallel num_threads(c.threads)
  {
    Backward pass{c, c.totals + omp_get_thread_num() * c.totals_size};
    auto task = [&](int64_t n) {
      int64_t part = n / lanes, b = n % lanes / c.kv_heads, first_head = n % c.kv_heads * group;
      real* dk = c.dk + n * c.kv_len * c.padded_size;
      real* dv = c.dv + n * c.kv_len * c.padded_v_size;
      std::fill_n(dk, c.kv_len * c.padded_size, 0), std::fill_n(dv, c.kv_len * c.padded_v_size, 0);
      for (int64_t tile = part; tile * TILE < c.q_len; tile += c.parts)
        for (int64_t h = first_head; h < first_head + group; h++) pass.run({c, b, h, tile}, dk, dv);
    };
    if (c.totals_size) {
#pragma omp for schedule(static, 1)
      for (int64_t n = 0; n < c.parts * lanes; n++) task(n);
    } else {
#pragma omp for schedule(dynamic)
      for (int64_t n = 0; n < c.parts * lanes; n++) task(n);
    }
  }
}
