// Attention over each query's list, and the scores at its keys. Every tensor is contiguous, and
// LANES divides its last size.
//
// Single keys are read where they lie. Lists of blocks are turned round: all the queries that chose
// a block meet it together, so that the work is matrix products.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

// `Call` in lists.py has the same fields.
struct Call {
  int64_t batch, heads, kv_heads, groups, q_len, kv_len, size, v_size, count;
  int64_t blocks, block_rows;  // 0 for lists of single keys
  int64_t attends;             // or the result is each group's sum of scores
  int64_t team, span;          // heads with one list and one key head; queries in a task
  int64_t threads, parts, totals_size;
  double scale, boost;
  const int32_t *indices, *start, *stop;
  const real *q, *k, *v;
  real *out, *lse, *max_logits;
  uint8_t* seen;  // for each sum, whether any head added to it
  const real *grad_out, *grad_lse;
  real *delta, *dq, *dk, *dv;
  double* totals;
  Hook mask, change, gradient, keep;
};

namespace {

// Every other element of a, then of b.
template <int FIRST, int... N>
inline Vector alternate(Vector a, Vector b, std::integer_sequence<int, N...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * N + FIRST)...);
#else
  return __builtin_shuffle(a, b, Integers{(2 * N + FIRST)...});
#endif
}

template <class Join> inline Vector pairs(Vector a, Vector b, Join join) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  return join(alternate<0>(a, b, lanes), alternate<1>(a, b, lanes));
}

inline Vector plus(Vector a, Vector b) { return a + b; }

template <class Join> inline real across(Vector x, Join join) {
  for (int n = LANES; n > 1; n /= 2) x = pairs(x, x, join);
  return x[0];
}

inline int whole_vectors(int n) { return (n + LANES - 1) / LANES * LANES; }

class Buffer {
  std::vector<real> memory;

 public:
  explicit Buffer(int64_t size) : memory(SIDE * size + LANES) {}
  operator real*() {
    return (real*)((uintptr_t(memory.data()) + VECTOR_BYTES - 1) & -VECTOR_BYTES);
  }
};

// K or V of one head, at a block's keys, which may lie anywhere. A hidden one may hold NaN.
struct Scattered {
  const int64_t size;
  const real* head = nullptr;

  void load(const real* first, const Block&, bool) { head = first; }

  // scores[j][i] = rows[j] . keys[i]
  void dot(const real* rows, const Block& block, Scores scores) const {
    for (int i = 0; i < block.width; i += LANES) {
      const real* keys[LANES];
      for (int n = 0; n < LANES; n++) keys[n] = head + block.keys[i + n] * size;
      for (int j = 0; j < block.count; j++) {
        typedef real Register __attribute__((vector_size(VECTOR_BYTES)));
        Register sums[LANES] = {};
        for (int d = 0; d < size; d += LANES) {
          Vector row = at(rows + j * size + d);
#pragma GCC unroll 16
          for (int n = 0; n < LANES; n++) sums[n] += row * at(keys[n] + d);
        }
#pragma GCC unroll 4
        for (int left = LANES / 2; left; left /= 2)
#pragma GCC unroll 8
          for (int n = 0; n < left; n++) sums[n] = pairs(sums[2 * n], sums[2 * n + 1], plus);
        at(scores[j] + i) = sums[0];
      }
    }
  }

  template <int WIDTH>
  void add_to_row(real* row, int first, const real* weights, const Block& block, int j) const {
    typedef real Register __attribute__((vector_size(VECTOR_BYTES)));
    Register sums[WIDTH] = {};
    for (int i = 0; i < block.width; i++) {
      if (!block.visible[j][i]) continue;
      const real* key = head + block.keys[i] * size + first;
#pragma GCC unroll 4
      for (int w = 0; w < WIDTH; w++) sums[w] += weights[i] * at(key + w * LANES);
    }
#pragma GCC unroll 4
    for (int w = 0; w < WIDTH; w++) at(row + first + w * LANES) += sums[w];
  }

  // rows[j] += the sum over i of weights[j][i] * keys[i]
  void add_to_rows(real* const* rows, const Block& block, Scores weights) const {
    for (int j = 0; j < block.count; j++) {
      int d = 0;
      for (; d + 4 * LANES <= size; d += 4 * LANES) add_to_row<4>(rows[j], d, weights[j], block, j);
      for (; d < size; d += LANES) add_to_row<1>(rows[j], d, weights[j], block, j);
    }
  }

  // grads[keys[i]] += the sum over j of weights[j][i] * rows[j]
  void add_to_keys(real* grads, const Block& block, Scores weights, const real* rows) const {
    auto key = [&](int i) { return grads + block.keys[i] * size; };
    product<true>([=](int i, int j) { return weights[j][i]; }, rows, key, block.width, size,
                  block.count);
  }
};

// The same for one run of keys, which many rows will meet.
struct Run : Scattered {
  Buffer columns{size};
  bool is_finite = true;

  void load(const real* first, const Block& block, bool is_multiplied) {
    head = first, first += block.keys[0] * size;
    Vector zeros = {};
    for (int n = 0; n < block.width * size; n += LANES) zeros += at(first + n) * 0;
    is_finite = across(zeros, plus) == 0;
    real* column = columns;
    for (int i = 0, stride = whole_vectors(block.width); is_multiplied && i < block.width; i++)
      for (int d = 0; d < size; d++) column[d * stride + i] = first[i * size + d];
  }

  void dot(const real* rows, const Block& block, Scores scores) {
    product<false>([=, size = size](int j, int d) { return rows[j * size + d]; }, columns,
                   [=](int j) { return scores[j]; }, block.count, whole_vectors(block.width), size);
  }

  void add_to_rows(real* const* rows, const Block& block, Scores weights) const {
    if (!is_finite) return Scattered::add_to_rows(rows, block, weights);
    product<true>([=](int j, int i) { return weights[j][i]; }, head + block.keys[0] * size,
                  [=](int j) { return rows[j]; }, block.count, size, block.width);
  }
};

// A span of queries, of heads that share their lists and their keys.
struct Task {
  int64_t b, first_head, first_query;
};

template <class Keys> struct Pass {
  const Call& c;
  bool is_backward;
  double* totals = nullptr;
  real *dk = nullptr, *dv = nullptr;  // of the task's key head
  Keys k{{c.size}}, v{{c.v_size}};
  Buffer queries{c.size}, d_out{c.v_size};
  Block block{};
  alignas(64) real present[SIDE];
  alignas(64) Scores raw{}, changed{}, kept{}, d_scores{};
  real* targets[SIDE];
  int64_t first_slot = 0;  // where the block's keys lie among all lists
  std::vector<int32_t> ends, readers;

  int64_t row(int j) const {
    return (block.b * c.heads + block.heads[j]) * c.q_len + block.queries[j];
  }

  void run(const Task& task) {
    int64_t end = std::min(task.first_query + c.span, c.q_len);
    auto for_each_row = [&](auto visit) {
      for (int64_t h = task.first_head; h < task.first_head + c.team; h++)
        for (int64_t q = task.first_query; q < end; q++) visit((task.b * c.heads + h) * c.q_len + q);
    };
    block.b = task.b;
    for_each_row([&](int64_t row) { is_backward ? start_backward(row) : start_forward(row); });
    if constexpr (std::is_same_v<Keys, Run>) visit_blocks(task, end);
    else visit_keys(task, end);
    for_each_row([&](int64_t row) { is_backward ? finish_backward(row) : finish_forward(row); });
  }

  int64_t list(const Task& task, int64_t q) const {
    int64_t group = task.b * c.groups + task.first_head / (c.heads / c.groups);
    return (group * c.q_len + q) * c.count;
  }

  void load_keys(const Task& task) {
    int64_t first = (task.b * c.kv_heads + task.first_head / (c.heads / c.kv_heads)) * c.kv_len;
    k.load(c.k + first * c.size, block, true);
    if (c.attends) v.load(c.v + first * c.v_size, block, is_backward);
  }

  void push(const Task& task, int64_t q) {
    for (int64_t h = task.first_head; h < task.first_head + c.team; h++) {
      block.heads[block.count] = h, block.queries[block.count] = q;
      if (++block.count == SIDE) flush();
    }
  }

  // Lists mostly rise, so one part of every list comes before the next, and finds its keys in cache.
  void visit_keys(const Task& task, int64_t end) {
    load_keys(task);
    for (int64_t first = 0; first < c.count; first += SIDE) {
      for (int64_t q = task.first_query; q < end; q++) {
        const int32_t* keys = c.indices + (first_slot = list(task, q) + first);
        int listed = std::min<int64_t>(SIDE, c.count - first), width = 0, length = c.kv_len;
        for (int i = 0; i < listed; i++) {
          bool is_key = (keys[i] >= 0) & (keys[i] < length);
          block.keys[i] = is_key ? keys[i] : 0, present[i] = is_key ? 1 : 0;
          width = std::max(width, is_key ? i + 1 : 0);
        }
        std::fill(present + listed, present + SIDE, 0);
        if ((block.width = width)) push(task, q), flush();
      }
    }
  }

  void visit_blocks(const Task& task, int64_t end) {
    auto for_each_choice = [&](auto visit) {
      for (int64_t q = task.first_query; q < end; q++)
        for (const int32_t *n = c.indices + list(task, q), *last = n + c.count; n < last; n++)
          if (*n >= 0 && *n < c.blocks) visit(q, *n);
    };
    ends.assign(c.blocks + 1, 0);
    for_each_choice([&](int64_t, int32_t n) { ends[n + 1]++; });
    for (int64_t n = 0; n < c.blocks; n++) ends[n + 1] += ends[n];
    readers.resize(ends.back());
    for_each_choice([&](int64_t q, int32_t n) { readers[ends[n]++] = q; });
    for (int64_t n = 0, first = 0; n < c.blocks; first = ends[n++]) {
      int64_t at = task.b % c.block_rows * c.blocks + n;
      for (int32_t key = c.start[at]; first < ends[n] && key < c.stop[at]; key += SIDE) {
        block.width = std::min(SIDE, c.stop[at] - key);
        for (int i = 0; i < SIDE; i++)
          present[i] = i < block.width ? 1 : 0, block.keys[i] = i < block.width ? key + i : key;
        load_keys(task);
        for (int64_t reader = first; reader < ends[n]; reader++) push(task, readers[reader]);
        flush();
      }
    }
  }

  void flush() {
    if (block.count && find_visible()) {
      copy_rows(c.q, c.size, c.scale, queries);
      k.dot(queries, block, raw);
      if (c.change) c.change(block, raw, changed);
      if (c.keep) c.keep(block, raw, kept);
      auto logits = c.change ? changed : raw;
      if (is_backward) differentiate(logits);
      else c.attends ? attend(logits) : add_up(logits);
    }
    block.count = 0;
  }

  bool find_visible() {
    c.mask(block, raw, block.visible);
    Vector any = {};
    for (int j = 0; j < block.count; j++)
      for (int i = 0; i < SIDE; i += LANES) any += at(block.visible[j] + i) *= at(present + i);
    return across(any, plus);
  }

  bool sees_a_key(int j) const {
    Vector any = {};
    for (int i = 0; i < SIDE; i += LANES) any += at(block.visible[j] + i);
    return across(any, plus);
  }

  // In backward, a padded query's NaN would pass through a weight of 0.
  void copy_rows(const real* all, int64_t size, real factor, real* into) {
    for (int j = 0; j < block.count; j++, into += size) {
      const real* from = all + row(j) * size;
      bool is_blank = is_backward && (c.attends ? c.lse[row(j)] == -INFINITE : !sees_a_key(j));
      for (int d = 0; d < size; d += LANES) at(into + d) = is_blank ? Vector{} : at(from + d) * factor;
    }
  }

  Vector where_visible(int j, int i, Vector value, Vector otherwise = all(0)) const {
    return at(block.visible[j] + i) != 0 ? value : otherwise;
  }

  void start_forward(int64_t row) {
    if (!c.attends) return;
    std::fill_n(c.out + row * c.v_size, c.v_size, 0);
    c.max_logits[row] = -INFINITE, c.lse[row] = 0;  // the weights' sum, until the end
  }

  void attend(Scores weights) {
    for (int j = 0; j < block.count; j++) {
      real &top = c.max_logits[row(j)], &mass = c.lse[row(j)], before = top;
      real* out = targets[j] = c.out + row(j) * c.v_size;
      Vector highest = all(top), total = {};
      for (int i = 0; i < block.width; i += LANES) {
        at(weights[j] + i) = where_visible(j, i, at(weights[j] + i), all(-INFINITE));
        highest = larger(at(weights[j] + i), highest);
      }
      real shift = std::max(top = across(highest, larger), std::numeric_limits<real>::lowest());
      for (int i = 0; i < block.width; i += LANES) {
        total += at(weights[j] + i) = exponential(at(weights[j] + i) - shift);
        if (c.keep) at(weights[j] + i) *= at(kept[j] + i);
      }
      if (top != before) {
        Vector fade = exponential(all(before - shift));
        for (int d = 0; d < c.v_size; d += LANES) at(out + d) *= fade;
        mass *= fade[0];
      }
      mass += across(total, plus);
    }
    v.add_to_rows(targets, block, weights);
  }

  void finish_forward(int64_t row) {
    if (!c.attends) return;
    real mass = c.lse[row], &top = c.max_logits[row], factor = mass == 0 ? 0 : real(c.boost) / mass;
    for (int d = 0; d < c.v_size; d += LANES) at(c.out + row * c.v_size + d) *= factor;
    c.lse[row] = top + std::log(mass);
    if (std::isnan(mass) && top != INFINITE) top = mass;
  }

  void add_up(Scores logits) {
    real* __restrict sums = c.out + first_slot;
    uint8_t* __restrict seen = c.seen + first_slot;
    for (int j = 0, width = block.width; j < block.count; j++) {
#pragma omp simd
      for (int i = 0; i < width; i++) {
        real logit = logits[j][i];
        sums[i] += block.visible[j][i] ? logit : 0, seen[i] |= block.visible[j][i] != 0;
      }
    }
  }

  void start_backward(int64_t row) {
    std::fill_n(c.dq + row * c.size, c.size, 0);
    if (!c.attends) return;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int d = 0; d < c.v_size; d++)
      sum += double(c.grad_out[row * c.v_size + d]) * c.out[row * c.v_size + d];
    c.delta[row] = c.lse[row] == -INFINITE ? 0 : sum - (c.grad_lse ? c.grad_lse[row] : 0);
  }

  void differentiate(Scores weights) {
    if (c.attends) {
      copy_rows(c.grad_out, c.v_size, c.boost, d_out);
      v.dot(d_out, block, d_scores);
      for (int j = 0; j < block.count; j++) {
        real lse = c.lse[row(j)], shift = lse == -INFINITE ? INFINITE : lse, delta = c.delta[row(j)];
        for (int i = 0; i < block.width; i += LANES) {
          Vector weight = exponential(at(weights[j] + i) - shift), d_weight = at(d_scores[j] + i);
          Vector keeps = c.keep ? at(kept[j] + i) : all(1);
          at(weights[j] + i) = where_visible(j, i, weight * keeps);
          at(d_scores[j] + i) = weight * (d_weight * keeps - delta);
        }
      }
      v.add_to_keys(dv, block, weights, d_out);
    } else {
      for (int j = 0; j < block.count; j++)
        std::copy_n(c.grad_out + first_slot, block.width, d_scores[j]);
    }
    if (c.gradient) c.gradient(block, raw, d_scores, totals);
    for (int j = 0; j < block.count; j++) {
      targets[j] = c.dq + row(j) * c.size;
      for (int i = 0; i < block.width; i += LANES)
        at(d_scores[j] + i) = where_visible(j, i, at(d_scores[j] + i));
    }
    k.add_to_keys(dk, block, d_scores, queries);
    k.add_to_rows(targets, block, d_scores);
  }

  void finish_backward(int64_t row) {
    for (int d = 0; d < c.size; d += LANES) at(c.dq + row * c.size + d) *= real(c.scale);
  }
};

// A group's sums of scores belong to one thread.
template <class Keys> void run_forward(const Call& c) {
  int64_t spans = (c.q_len + c.span - 1) / c.span, heads = c.attends ? c.team : c.heads / c.groups;
#pragma omp parallel num_threads(c.threads)
  {
    Pass<Keys> pass{c, false};
#pragma omp for schedule(dynamic)
    for (int64_t n = 0; n < c.batch * c.heads / heads * spans; n++) {
      int64_t b = n / spans * heads / c.heads, first = n / spans * heads % c.heads;
      for (int64_t h = first; h < first + heads; h += c.team) pass.run({b, h, n % spans * c.span});
    }
  }
}

// A thread owns one key head's gradients, or one of `parts` copies of them, so that nothing is
// summed in an order that depends on timing.
template <class Keys> void run_backward(const Call& c) {
  int64_t group = c.heads / c.kv_heads, lanes = c.batch * c.kv_heads;
#pragma omp parallel num_threads(c.threads)
  {
    Pass<Keys> pass{c, true, c.totals + omp_get_thread_num() * c.totals_size};
#pragma omp for schedule(static, 1)
    for (int64_t n = 0; n < c.parts * lanes; n++) {
      int64_t part = n / lanes, b = n % lanes / c.kv_heads, first = n % c.kv_heads * group;
      std::fill_n(pass.dk = c.dk + n * c.kv_len * c.size, c.kv_len * c.size, 0);
      std::fill_n(pass.dv = c.dv + n * c.kv_len * c.v_size, c.kv_len * c.v_size, 0);
      for (int64_t q = part * c.span; q < c.q_len; q += c.parts * c.span)
        for (int64_t h = first; h < first + group; h += c.team) pass.run({b, h, q});
    }
  }
}

}  // namespace

extern "C" void forward(const Call& c) {
  c.blocks ? run_forward<Run>(c) : run_forward<Scattered>(c);
}

extern "C" void backward(const Call& c) {
  c.blocks ? run_backward<Run>(c) : run_backward<Scattered>(c);
}
