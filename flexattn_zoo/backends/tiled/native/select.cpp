// Each query's best keys or blocks; `Ranking` in planning/lists.py says which those are.
//
// The queries of a strip lie along the vectors, both to be scored and to find their cuts. A score is
// summed in one order wherever its query lies, so equal inputs give equal lists.
#include <algorithm>
#include <limits>
#include <vector>

// `Call` in select.py has the same fields.
struct Call {
  int64_t batch, heads, kv_heads, groups, q_len, kv_len, size, count;
  int64_t blocks, block_rows, reach_rows, masks_read_heads, threads;
  double scale;
  const int64_t* reach;
  const int32_t *start, *stop, *scored_stop;
  const real *q, *k, *taps;
  int32_t* indices;
  Hook mask, change, always;
};

namespace {

template <class T> struct alignas(64) Lanes {
  T of[ROWS];
};

constexpr uint32_t NEVER = 0, FORCED = ~0u;

// Whole numbers in the order of the scores.
inline uint32_t rank_of(real score) {
  constexpr float MOST = std::numeric_limits<float>::max();
  float value = float(score) < MOST ? float(score) + 0.0f : MOST;
  uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return value < -MOST ? NEVER : bits >> 31 ? ~bits : bits | 1u << 31;
}

struct Strip {
  const Call& c;
  int64_t group = c.heads / c.groups, lo = 0, hi = 0, first = 0;
  std::vector<Lanes<real>> queries = std::vector<Lanes<real>>(group * c.size), scores;
  std::vector<Lanes<uint32_t>> ranks;
  std::vector<uint32_t> forced;  // a bit for each query
  Block block{};
  alignas(64) Scores raw{}, changed, visible, seen, shown;

  void run(int64_t b, int64_t g, int64_t first_query) {
    int length = std::min<int64_t>(ROWS, c.q_len - first_query);
    int64_t tiles = (c.q_len + TILE - 1) / TILE;
    const int64_t* reach = c.reach + (b % c.reach_rows * tiles + first_query / TILE) * 2;
    lo = reach[0], hi = reach[1];
    block.b = b, block.first_query = first_query, block.last_query = c.q_len - 1;
    for (int64_t h = 0; h < group; h++) {
      const real* rows = c.q + ((b * c.heads + g * group + h) * c.q_len + first_query) * c.size;
      for (int i = 0; i < length; i++)
        for (int d = 0; d < c.size; d++)
          queries[h * c.size + d].of[i] = rows[i * c.size + d] * real(c.scale);
    }
    scores.resize(hi - lo), forced.assign(hi - lo, 0);
    for (int64_t key = lo; key < hi; key += KEYS) score(g * group, key);
    c.blocks ? rank_blocks(b) : rank_keys();
    write(c.indices + ((b * c.groups + g) * c.q_len + first_query) * c.count, length);
  }

  bool any(const Scores flags) const {
    Vector found = {};
    for (int j = 0; j < block.count; j++)
      for (int i = 0; i < ROWS; i += LANES) found += at(flags[j] + i);
    for (int i = 0; i < LANES; i++)
      if (found[i]) return true;
    return false;
  }

  void score(int64_t first_head, int64_t key) {
    block.count = std::min<int64_t>(KEYS, hi - key);
    for (int j = 0; j < block.count; j++) block.keys[j] = key + j;
    Lanes<real>* sums = &scores[key - lo];
    std::fill_n(sums->of, block.count * ROWS, 0), std::fill_n(seen[0], block.count * ROWS, 0);
    bool is_seen = false;
    for (int64_t h = 0; h < group; h++) {
      block.h = first_head + h;
      if (h == 0 || c.masks_read_heads) {
        c.mask(block, raw, visible), is_seen = any(visible);
        for (int n = 0; n < block.count * ROWS; n += LANES) at(seen[0] + n) += at(visible[0] + n);
        if (c.always) force(key);
      }
      if (!is_seen) continue;
      int64_t head = block.b * c.kv_heads + block.h / (c.heads / c.kv_heads), size = c.size;
      const real* keys = c.k + (head * c.kv_len + key) * size;
      product<false>([=](int j, int d) { return keys[j * size + d]; }, queries[h * size].of,
                     [&](int j) { return raw[j]; }, block.count, ROWS, size);
      if (c.change) c.change(block, raw, changed);
      const real* logits = c.change ? changed[0] : raw[0];
      for (int n = 0; n < block.count * ROWS; n += LANES)
        at(sums->of + n) += at(visible[0] + n) != 0 ? at(logits + n) : Vector{};
    }
    for (int n = 0; n < block.count * ROWS; n += LANES)
      at(sums->of + n) = at(seen[0] + n) != 0 ? at(sums->of + n) : all(-INFINITE);
  }

  void force(int64_t key) {
    c.always(block, raw, shown);
    if (!any(shown)) return;
    for (int j = 0; j < block.count; j++)
      for (int i = 0; i < ROWS; i++) forced[key - lo + j] |= uint32_t(shown[j][i] != 0) << i;
  }

  void add_rank(const Lanes<real>& score, uint32_t is_forced) {
    uint32_t* rank = ranks.emplace_back().of;
#pragma omp simd
    for (int i = 0; i < ROWS; i++) rank[i] = rank_of(score.of[i]) | -(is_forced >> i & 1);
  }

  void rank_keys() {
    ranks.clear(), first = lo;
    for (int64_t n = 0; n < hi - lo; n++) add_rank(scores[n], forced[n]);
  }

  void rank_blocks(int64_t b) {
    int64_t row = b % c.block_rows * c.blocks;
    const int32_t *start = c.start + row, *stop = c.stop + row, *end = c.scored_stop + row;
    ranks.clear(), first = 0;
    while (first < c.blocks && std::max(stop[first], end[first]) <= lo) first++;
    for (int64_t n = first; n < c.blocks && start[n] < hi; n++) {
      Lanes<real> whole;
      uint32_t is_forced = 0;
      std::fill_n(whole.of, ROWS, -INFINITE);
      for (int64_t key = std::max<int64_t>(start[n], lo); key < hi; key++) {
        if (key >= std::max(stop[n], end[n])) break;
        if (key < stop[n]) is_forced |= forced[key - lo];
        for (int i = 0; key < end[n] && i < ROWS; i += LANES) {
          Vector &sum = at(whole.of + i), x = at(scores[key - lo].of + i);
          Vector term = c.taps ? x * c.taps[key - start[n]] : x;
          if (c.taps) sum = x == -INFINITE ? sum : sum == -INFINITE ? term : sum + term;
          else sum = (x > sum) | (x != x) ? x : sum;
        }
      }
      add_rank(whole, is_forced);
    }
  }

  // How many ranks of each query reach its limit.
  Lanes<uint32_t> reaching(const Lanes<uint32_t>& limit) const {
    Lanes<uint32_t> found{};
    for (const auto& rank : ranks)
#pragma omp simd
      for (int i = 0; i < ROWS; i++) found.of[i] += rank.of[i] >= limit.of[i];
    return found;
  }

  // Finds each query's cut bit by bit, which takes no branch, and lists what reaches it.
  void write(int32_t* lists, int length) {
    Lanes<uint32_t> cut{}, trial, above;
    std::fill_n(trial.of, ROWS, NEVER + 1);
    Lanes<uint32_t> taken = reaching(trial);
    for (int bit = 31; bit >= 0 && *std::max_element(taken.of, taken.of + length) > c.count; bit--) {
      for (int i = 0; i < ROWS; i++) trial.of[i] = cut.of[i] | 1u << bit;
      Lanes<uint32_t> found = reaching(trial);
      for (int i = 0; i < ROWS; i++)
        if (found.of[i] >= c.count) cut.of[i] = trial.of[i], taken.of[i] = found.of[i];
    }
    for (int i = 0; i < ROWS; i++) cut.of[i] += cut.of[i] == NEVER, trial.of[i] = cut.of[i] + 1;
    above = reaching(trial);
    int64_t ties[ROWS], written[ROWS] = {};
    for (int i = 0; i < ROWS; i++) ties[i] = c.count - (cut.of[i] == FORCED ? 0 : above.of[i]);
    for (size_t n = 0; n < ranks.size(); n++) {
      uint32_t takers = 0;
#pragma omp simd reduction(| : takers)
      for (int i = 0; i < ROWS; i++) takers |= uint32_t(ranks[n].of[i] >= cut.of[i]) << i;
      for (takers &= ~0u >> (ROWS - length); takers; takers &= takers - 1) {
        int i = __builtin_ctz(takers);
        if (ranks[n].of[i] > cut.of[i] || ties[i]-- > 0) lists[i * c.count + written[i]++] = first + n;
      }
    }
    for (int i = 0; i < length; i++)
      std::fill(lists + i * c.count + written[i], lists + (i + 1) * c.count, -1);
  }
};

}  // namespace

extern "C" void choose(const Call& c) {
  int64_t strips = (c.q_len + ROWS - 1) / ROWS;
#pragma omp parallel num_threads(c.threads)
  {
    Strip strip{c};
#pragma omp for schedule(dynamic)
    for (int64_t n = 0; n < c.batch * c.groups * strips; n++)
      strip.run(n / strips / c.groups, n / strips % c.groups, n % strips * ROWS);
  }
}
