
// A formula, built apart from the kernel so that a new variant compiles in a moment.
struct Hook {
  void (*function)(const void* const* tables, double* totals, const Block&, const Scores, Scores);
  const void* const* tables;

  explicit operator bool() const { return function; }
  void operator()(const Block& block, const Scores in, Scores out, double* totals = nullptr) const {
    function(tables, totals, block, in, out);
  }
};
