// Attention over each query's list, and the scores at its keys: what keys.cpp and blocks.cpp share.
// Every tensor is contiguous, and LANES divides its last size.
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
  explicit Buffer(int64_t size) : memory(size + LANES) {}
  operator real*() {
    return (real*)((uintptr_t(memory.data()) + VECTOR_BYTES - 1) & -VECTOR_BYTES);
  }
};

// A span of queries, of heads that share their lists and their keys.
struct Task {
  int64_t b, first_head, first_query, end;
};

struct Pass {
  const Call& c;
  bool is_backward;
  double* totals = nullptr;
  real *dk = nullptr, *dv = nullptr;  // of the task's key head
  Block block{};
  alignas(64) real present[SIDE];
  alignas(64) Scores raw{}, changed{}, kept{}, d_scores{};

  int64_t row(int64_t h, int64_t q) const { return (block.b * c.heads + h) * c.q_len + q; }
  int64_t row(int j) const { return row(block.heads[j], block.queries[j]); }

  int64_t list(const Task& task, int64_t q) const {
    int64_t group = task.b * c.groups + task.first_head / (c.heads / c.groups);
    return (group * c.q_len + q) * c.count;
  }

  int64_t first_key(const Task& task) const {
    return (task.b * c.kv_heads + task.first_head / (c.heads / c.kv_heads)) * c.kv_len;
  }

  bool find_visible() {
    c.mask(block, raw, block.visible);
    Vector any = {};
    for (int j = 0; j < block.count; j++)
      for (int i = 0; i < SIDE; i += LANES) any += at(block.visible[j] + i) *= at(present + i);
    return across(any, plus);
  }

  Vector where_visible(int j, int i, Vector value, Vector otherwise = all(0)) const {
    return at(block.visible[j] + i) != 0 ? value : otherwise;
  }

  real (*logits())[SIDE] {
    if (c.change) c.change(block, raw, changed);
    if (c.keep) c.keep(block, raw, kept);
    return c.change ? changed : raw;
  }

  void start_forward(int64_t row) {
    if (!c.attends) return;
    std::fill_n(c.out + row * c.v_size, c.v_size, 0);
    c.max_logits[row] = -INFINITE, c.lse[row] = 0;  // the weights' sum, until the end
  }

  void finish_forward(int64_t row) {
    if (!c.attends) return;
    real mass = c.lse[row], &top = c.max_logits[row], factor = mass == 0 ? 0 : real(c.boost) / mass;
    for (int d = 0; d < c.v_size; d += LANES) at(c.out + row * c.v_size + d) *= factor;
    c.lse[row] = top + std::log(mass);
    if (std::isnan(mass) && top != INFINITE) top = mass;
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

  // Turns the logits into weights, and the weights' gradient in `d_scores` into the logits'.
  void through_softmax(Scores logits, Scores weights) {
    for (int j = 0; j < block.count; j++) {
      real lse = c.lse[row(j)], shift = lse == -INFINITE ? INFINITE : lse, delta = c.delta[row(j)];
      for (int i = 0; i < block.width; i += LANES) {
        Vector weight = exponential(at(logits[j] + i) - shift), d_weight = at(d_scores[j] + i);
        Vector keeps = c.keep ? at(kept[j] + i) : all(1);
        at(weights[j] + i) = where_visible(j, i, weight * keeps);
        at(d_scores[j] + i) = weight != 0 ? weight * (d_weight * keeps - delta) : Vector{};
      }
    }
  }

  void through_change() {
    if (c.gradient) c.gradient(block, raw, d_scores, totals);
    for (int j = 0; j < block.count; j++)
      for (int i = 0; i < block.width; i += LANES)
        at(d_scores[j] + i) = where_visible(j, i, at(d_scores[j] + i));
  }

  void finish_backward(int64_t row) {
    for (int d = 0; d < c.size; d += LANES) at(c.dq + row * c.size + d) *= real(c.scale);
  }
};

template <class Kind> void run(Kind& pass, int64_t b, int64_t first_head, int64_t first_query) {
  Task task{b, first_head, first_query, std::min(first_query + pass.c.span, pass.c.q_len)};
  auto for_each_row = [&](void (Pass::*step)(int64_t)) {
    for (int64_t h = first_head; h < first_head + pass.c.team; h++)
      for (int64_t q = first_query; q < task.end; q++) (pass.*step)(pass.row(h, q));
  };
  pass.block.b = b;
  for_each_row(pass.is_backward ? &Pass::start_backward : &Pass::start_forward);
  pass.visit(task);
  for_each_row(pass.is_backward ? &Pass::finish_backward : &Pass::finish_forward);
}

// A group's sums of scores belong to one thread.
template <class Kind> void run_forward(const Call& c) {
  int64_t spans = (c.q_len + c.span - 1) / c.span, heads = c.attends ? c.team : c.heads / c.groups;
#pragma omp parallel num_threads(c.threads)
  {
    Kind pass{{c, false}};
#pragma omp for schedule(dynamic)
    for (int64_t n = 0; n < c.batch * c.heads / heads * spans; n++) {
      int64_t b = n / spans * heads / c.heads, first = n / spans * heads % c.heads;
      for (int64_t h = first; h < first + heads; h += c.team) run(pass, b, h, n % spans * c.span);
    }
  }
}

// A thread owns one key head's gradients, or one of `parts` copies of them, so that nothing is
// summed in an order that depends on timing.
template <class Kind> void run_backward(const Call& c) {
  int64_t group = c.heads / c.kv_heads, lanes = c.batch * c.kv_heads;
#pragma omp parallel num_threads(c.threads)
  {
    Kind pass{{c, true, c.totals + omp_get_thread_num() * c.totals_size}};
#pragma omp for schedule(static, 1)
    for (int64_t n = 0; n < c.parts * lanes; n++) {
      int64_t part = n / lanes, b = n % lanes / c.kv_heads, first = n % c.kv_heads * group;
      std::fill_n(pass.dk = c.dk + n * c.kv_len * c.size, c.kv_len * c.size, 0);
      std::fill_n(pass.dv = c.dv + n * c.kv_len * c.v_size, c.kv_len * c.v_size, 0);
      for (int64_t q = part * c.span; q < c.q_len; q += c.parts * c.span)
        for (int64_t h = first; h < first + group; h += c.team) run(pass, b, h, q);
    }
  }
}

}  // namespace
