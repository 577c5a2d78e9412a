// Lists of blocks are turned round: all the queries that chose a block meet it together, so that the
// work is matrix products.
namespace {

// K or V of one head, at one run of keys. A hidden one may hold NaN.
struct Run {
  const int64_t size;
  const real* keys = nullptr;
  Buffer columns{SIDE * size};
  bool is_finite = true;

  void load(const real* head, const Block& block, bool is_multiplied) {
    keys = head + block.keys[0] * size;
    Vector zeros = {};
    for (int n = 0; n < block.width * size; n += LANES) zeros += at(keys + n) * 0;
    is_finite = across(zeros, plus) == 0;
    real* column = columns;
    for (int i = 0, stride = whole_vectors(block.width); is_multiplied && i < block.width; i++)
      for (int d = 0; d < size; d++) column[d * stride + i] = keys[i * size + d];
  }

  // scores[j][i] = rows[j] . keys[i]
  void dot(const real* rows, const Block& block, Scores scores) {
    product<false>([=, size = size](int j, int d) { return rows[j * size + d]; }, columns,
                   [=](int j) { return scores[j]; }, block.count, whole_vectors(block.width), size);
  }

  // rows[j] += the sum over i of weights[j][i] * keys[i]
  void add_to_rows(real* const* rows, const Block& block, Scores weights) const {
    if (is_finite)
      return product<true>([=](int j, int i) { return weights[j][i]; }, keys,
                           [=](int j) { return rows[j]; }, block.count, size, block.width);
    for (int j = 0; j < block.count; j++)
      for (int i = 0; i < block.width; i++)
        for (int d = 0; block.visible[j][i] && d < size; d += LANES)
          at(rows[j] + d) += weights[j][i] * at(keys + i * size + d);
  }

  // grads[keys[i]] += the sum over j of weights[j][i] * rows[j]
  void add_to_keys(real* grads, const Block& block, Scores weights, const real* rows) const {
    auto key = [&](int i) { return grads + block.keys[i] * size; };
    product<true>([=](int i, int j) { return weights[j][i]; }, rows, key, block.width, size,
                  block.count);
  }
};

struct ByBlock : Pass {
  Run k{c.size}, v{c.v_size};
  Buffer queries{SIDE * c.size}, d_out{SIDE * c.v_size};
  real* targets[SIDE];
  std::vector<int32_t> ends, readers;

  void visit(const Task& task) {
    auto for_each_choice = [&](auto visit) {
      for (int64_t q = task.first_query; q < task.end; q++)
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
        k.load(c.k + first_key(task) * c.size, block, true);
        v.load(c.v + first_key(task) * c.v_size, block, is_backward);
        for (int64_t reader = first; reader < ends[n]; reader++) push(task, readers[reader]);
        flush();
      }
    }
  }

  void push(const Task& task, int64_t q) {
    for (int64_t h = task.first_head; h < task.first_head + c.team; h++) {
      block.heads[block.count] = h, block.queries[block.count] = q;
      if (++block.count == SIDE) flush();
    }
  }

  void flush() {
    if (block.count && find_visible()) {
      copy_rows(c.q, c.size, c.scale, queries);
      k.dot(queries, block, raw);
      is_backward ? differentiate(logits()) : attend(logits());
    }
    block.count = 0;
  }

  // In backward, a padded query's NaN would pass through a weight of 0.
  void copy_rows(const real* all, int64_t size, real factor, real* into) {
    for (int j = 0; j < block.count; j++, into += size) {
      const real* from = all + row(j) * size;
      bool is_blank = is_backward && c.lse[row(j)] == -INFINITE;
      for (int d = 0; d < size; d += LANES) at(into + d) = is_blank ? Vector{} : at(from + d) * factor;
    }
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

  void differentiate(Scores weights) {
    copy_rows(c.grad_out, c.v_size, c.boost, d_out);
    v.dot(d_out, block, d_scores);
    through_softmax(weights, weights);
    v.add_to_keys(dv, block, weights, d_out);
    through_change();
    for (int j = 0; j < block.count; j++) targets[j] = c.dq + row(j) * c.size;
    k.add_to_keys(dk, block, d_scores, queries);
    k.add_to_rows(targets, block, d_scores);
  }
};

}  // namespace

extern "C" void forward(const Call& c) { run_forward<ByBlock>(c); }
extern "C" void backward(const Call& c) { run_backward<ByBlock>(c); }
