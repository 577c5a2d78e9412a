// Single keys are read where they lie, so the time goes into fetching them. Each product therefore
// sweeps one matrix on its own, a stretch at a time that the cache can hold, and leaves a number
// for each listed key of the task's queries.
namespace {

constexpr int64_t STRETCH_BYTES = 128 << 10;
constexpr int AHEAD = 4;  // visits, which are fetched early
constexpr int HELD = 8;   // vectors of a row in registers

// Entries of one list whose keys lie in about one stretch. LANES divides both ends.
struct Visit {
  int32_t query, first, end;
};

struct ByKey : Pass {
  typedef real Register __attribute__((vector_size(VECTOR_BYTES)));

  // No power of two, or all lists would meet in a few sets of the cache.
  const int64_t stride = (c.count + SIDE - 1) / SIDE * SIDE + 16;
  std::vector<int32_t> keys = std::vector<int32_t>(c.span * stride), widths;
  Buffer weights{c.span * c.team * stride}, others{is_backward || c.keep ? c.span * c.team * stride : 0};
  std::vector<std::vector<Visit>> stretches;
  std::vector<Visit> visits;
  Task task;
  int64_t stretch;  // in keys

  void visit(const Task& given) {
    task = given, find_visits();
    const real *k = c.k + first_key(task) * c.size, *v = c.v + first_key(task) * c.v_size;
    dot(c.q, k, c.size, c.scale, weights);
    if (is_backward && c.attends) dot(c.grad_out, v, c.v_size, c.boost, others);
    for (int64_t n = 0; n < task.end - task.first_query; n++) {
      for (int first = 0; first < widths[n]; first += SIDE)
        for (int h = 0; h < c.team; h += SIDE) apply_formulas(n, first, h);
      for (int h = 0; c.attends && !is_backward && h < c.team; h++) softmax(n, h);
    }
    if (!is_backward) return c.attends ? add<true>(c.out, v, c.v_size, 1, weights) : void();
    if (c.attends) add<false>(c.grad_out, dv, c.v_size, c.boost, weights);
    add<false>(c.q, dk, c.size, c.scale, others);
    add<true>(c.dq, k, c.size, 1, others);
  }

  bool is_key(int32_t key) const { return uint32_t(key) < uint32_t(c.kv_len); }
  int64_t entry(int64_t n, int64_t h, int i) const { return (n * c.team + h) * stride + i; }
  int64_t row_of(int64_t n, int64_t h) const { return row(task.first_head + h, task.first_query + n); }

  void find_visits() {
    int64_t row_bytes = std::max(c.size, c.v_size) * sizeof(real);
    int shift = 63 - __builtin_clzll(STRETCH_BYTES / row_bytes | 1);
    stretch = 1 << shift;
    stretches.resize((c.kv_len >> shift) + 1), widths.clear(), visits.clear();
    for (int32_t n = 0; n < task.end - task.first_query; n++) {
      const int32_t* listed = c.indices + list(task, task.first_query + n);
      int32_t *own = &keys[n * stride], width = c.count;
      while (width && !is_key(listed[width - 1])) width--;
      for (int i = 0; i < width; i++) own[i] = is_key(listed[i]) ? listed[i] : 0;
      std::fill(own + width, own + stride, 0);
      widths.push_back(width);
      for (int32_t first = 0, end; first < width; first = end) {
        int32_t nth = own[first] >> shift, last = std::min(width, first + SIDE);
        for (end = first + LANES; end < last && own[end] >> shift <= nth;) end += LANES;
        stretches[nth].push_back({n, first, end});
      }
    }
    for (auto& some : stretches) visits.insert(visits.end(), some.begin(), some.end()), some.clear();
  }

  template <class Row, class Step>
  void sweep(Row* rows, const real* head, int64_t size, real* numbers, Step step) {
    constexpr int LINE = 64 / sizeof(real);
    int64_t fetched = 0;
    for (size_t at = 0; at < visits.size(); at++) {
      const Visit &now = visits[at], &next = visits[std::min(at + AHEAD, visits.size() - 1)];
      int64_t key = keys[now.query * stride + now.first];
      int64_t end = std::min(key + 2 * stretch, c.kv_len);
      fetched = std::max(fetched, key * size);
      for (int n = 0; n < 8 && fetched < end * size; n++, fetched += LINE)
        __builtin_prefetch(head + fetched, 0, 2);
      for (int d = 0; d < size; d += LINE) __builtin_prefetch(rows + row_of(next.query, 0) * size + d);
      for (int i = next.first; i < next.end + 15; i += 16) {
        __builtin_prefetch(&keys[next.query * stride + i]);
        __builtin_prefetch(numbers + entry(next.query, 0, i));
      }
      for (int64_t h = 0; h < c.team; h++)
        step(rows + row_of(now.query, h) * size, &keys[now.query * stride + now.first],
             numbers + entry(now.query, h, now.first), now.end - now.first);
    }
  }

  // Each number becomes its row times its key.
  void dot(const real* rows, const real* head, int64_t size, real factor, real* numbers) {
    sweep(rows, head, size, numbers, [=](const real* row, const int32_t* listed, real* into, int count) {
      for (int i = 0; i < count; i += LANES) {
        const real* key[LANES];
        for (int n = 0; n < LANES; n++) key[n] = head + listed[i + n] * size;
        Register sums[LANES] = {};
        for (int d = 0; d < size; d += LANES) {
          Vector part = at(row + d);
#pragma GCC unroll 16
          for (int n = 0; n < LANES; n++) sums[n] += part * at(key[n] + d);
        }
#pragma GCC unroll 4
        for (int left = LANES / 2; left; left /= 2)
#pragma GCC unroll 8
          for (int n = 0; n < left; n++) sums[n] = pairs(sums[2 * n], sums[2 * n + 1], plus);
        at(into + i) = sums[0] * factor;
      }
    });
  }

  // Adds each key times its number to the row, or the row times that to the key. Hidden pairs have
  // 0 and are left out, since their keys and rows may hold NaN.
  template <bool TO_ROWS, class Row, class Key>
  void add(Row* rows, Key* head, int64_t size, real factor, real* numbers) {
    sweep(rows, head, size, numbers, [=](Row* row, const int32_t* listed, real* given, int count) {
      Key* key[SIDE];
      real by[SIDE];
      int n = 0;
      for (int i = 0; i < count; i++) key[n] = head + listed[i] * size, by[n] = given[i], n += given[i] != 0;
      auto part = [&](auto vectors, int first) {
        Register held[vectors] = {};
#pragma GCC unroll 8
        for (int w = 0; w < vectors; w++)
          if (!TO_ROWS) held[w] = at(row + first + w * LANES) * factor;
        for (int i = 0; i < n; i++) {
          Key* own = key[i] + first;
          real weight = by[i];
#pragma GCC unroll 8
          for (int w = 0; w < vectors; w++)
            if constexpr (TO_ROWS) held[w] += weight * at(own + w * LANES);
            else at(own + w * LANES) += weight * held[w];
        }
#pragma GCC unroll 8
        for (int w = 0; w < vectors; w++)
          if constexpr (TO_ROWS) at(row + first + w * LANES) += held[w];
      };
      int d = 0;
      for (; d + HELD * LANES <= size; d += HELD * LANES) part(std::integral_constant<int, HELD>(), d);
      for (; d + 4 * LANES <= size; d += 4 * LANES) part(std::integral_constant<int, 4>(), d);
      for (; d < size; d += LANES) part(std::integral_constant<int, 1>(), d);
    });
  }

  void apply_formulas(int64_t n, int first, int first_head) {
    int64_t q = task.first_query + n, slot = list(task, q) + first;
    block.width = std::min(SIDE, widths[n] - first);
    block.count = std::min<int64_t>(SIDE, c.team - first_head);
    std::copy_n(&keys[n * stride + first], SIDE, block.keys);
    for (int i = 0; i < block.width; i++) present[i] = is_key(c.indices[slot + i]) ? 1 : 0;
    std::fill(present + block.width, present + SIDE, 0);
    auto each_vector = [&](auto step) {
      for (int j = 0; j < block.count; j++)
        for (int i = 0; i < SIDE; i += LANES) step(j, i, entry(n, first_head + j, first + i));
    };
    for (int j = 0; j < block.count; j++)
      block.heads[j] = task.first_head + first_head + j, block.queries[j] = q;
    real *weight = weights, *other = others;
    each_vector([&](int j, int i, int64_t e) { at(raw[j] + i) = at(weight + e); });
    find_visible();
    if (!is_backward) {
      auto scores = logits();
      if (!c.attends) return add_up(scores, slot);
      return each_vector([&](int j, int i, int64_t e) {
        at(weight + e) = where_visible(j, i, at(scores[j] + i), all(-INFINITE));
        if (c.keep) at(other + e) = at(kept[j] + i);
      });
    }
    if (c.attends) {
      each_vector([&](int j, int i, int64_t e) { at(d_scores[j] + i) = at(other + e); });
      through_softmax(logits(), changed);
      each_vector([&](int j, int i, int64_t e) { at(weight + e) = at(changed[j] + i); });
    } else {
      for (int j = 0; j < block.count; j++) std::copy_n(c.grad_out + slot, block.width, d_scores[j]);
    }
    through_change();
    each_vector([&](int j, int i, int64_t e) { at(other + e) = at(d_scores[j] + i); });
  }

  void softmax(int64_t n, int h) {
    real *weight = weights + entry(n, h, 0), *keeps = others + (c.keep ? entry(n, h, 0) : 0);
    Vector highest = all(-INFINITE), total = {};
    for (int i = 0; i < widths[n]; i += LANES) highest = larger(at(weight + i), highest);
    real top = across(highest, larger), shift = std::max(top, std::numeric_limits<real>::lowest());
    for (int i = 0; i < widths[n]; i += LANES) {
      total += at(weight + i) = exponential(at(weight + i) - shift);
      if (c.keep) at(weight + i) *= at(keeps + i);
    }
    c.max_logits[row_of(n, h)] = top, c.lse[row_of(n, h)] = across(total, plus);
  }

  void add_up(Scores logits, int64_t slot) {
    real* __restrict sums = c.out + slot;
    uint8_t* __restrict seen = c.seen + slot;
    for (int j = 0, width = block.width; j < block.count; j++) {
#pragma omp simd
      for (int i = 0; i < width; i++) {
        real logit = logits[j][i];
        sums[i] += block.visible[j][i] ? logit : 0, seen[i] |= block.visible[j][i] != 0;
      }
    }
  }
};

}  // namespace

extern "C" void forward(const Call& c) { run_forward<ByKey>(c); }
extern "C" void backward(const Call& c) { run_backward<ByKey>(c); }
