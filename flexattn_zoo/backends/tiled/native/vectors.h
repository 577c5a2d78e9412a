// Small matrix products and exp, on the widest vectors that the processor has.

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, TALLEST = 8;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, TALLEST = 6;
#else
constexpr int VECTOR_BYTES = 16, TALLEST = 4;
#endif
constexpr int LANES = VECTOR_BYTES / sizeof(real);
constexpr bool IS_FLOAT = sizeof(real) == 4;
constexpr real INFINITE = __builtin_inf();

typedef real Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
using Integers = decltype(Vector{} < Vector{});

inline Vector& at(real* first) { return *(Vector*)first; }
inline Vector at(const real* first) { return *(const Vector*)first; }
inline Vector all(real value) { return value - Vector{}; }

inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }

// For x below 80. Weights too small to matter become 0, since subnormal numbers are very slow.
inline Vector exponential(Vector x) {
  constexpr int FRACTION = IS_FLOAT ? 23 : 52, BIAS = IS_FLOAT ? 127 : 1023;
  constexpr real LN_2 = 0.693147180559945309, LOG2_E = 1.442695040888963407;
  // Adding this rounds to a whole number, and leaves it as an exponent in the low bits.
  constexpr real ROUNDER = real(3ll << (FRACTION - 1)) + BIAS;
  Vector shifted = x * LOG2_E + ROUNDER, rest = x - (shifted - ROUNDER) * LN_2;
  constexpr int DEGREE = IS_FLOAT ? 7 : 13;
  constexpr auto taylor = [] {
    struct { double terms[DEGREE + 1]; } found{{1}};
    for (int n = 1; n <= DEGREE; n++) found.terms[n] = found.terms[n - 1] / n;
    return found;
  }();
  Vector sum = all(taylor.terms[DEGREE]);
#pragma GCC unroll 16
  for (int n = DEGREE - 1; n >= 0; n--) sum = sum * rest + real(taylor.terms[n]);
  return x < -BIAS / 2 * LN_2 ? Vector{} : sum * Vector(Integers(shifted) << FRACTION);
}

// HEIGHT rows by WIDTH vectors of a product, summed in registers, which inlining would crowd.
template <bool ADDS, int HEIGHT, int WIDTH, class A, class C>
[[gnu::noinline]] void corner(A a, const real* b, int stride, C c, int row, int column, int depth) {
  typedef real Register __attribute__((vector_size(VECTOR_BYTES)));
  Register sums[HEIGHT][WIDTH] = {};
  for (int n = 0; n < depth; n++) {
#pragma GCC unroll 8
    for (int m = 0; m < HEIGHT; m++) {
      real factor = a(row + m, n);
#pragma GCC unroll 2
      for (int w = 0; w < WIDTH; w++)
        sums[m][w] += factor * at(b + n * stride + column + w * LANES);
    }
  }
#pragma GCC unroll 8
  for (int m = 0; m < HEIGHT; m++) {
    real* first = c(row + m) + column;
#pragma GCC unroll 2
    for (int w = 0; w < WIDTH; w++)
      at(first + w * LANES) = ADDS ? at(first + w * LANES) + sums[m][w] : sums[m][w];
  }
}

template <bool ADDS, int HEIGHT, class A, class C>
inline void band(A a, const real* b, C c, int& row, int rows, int columns, int depth) {
  for (; row + HEIGHT <= rows; row += HEIGHT) {
    int column = 0;
    for (; column + 2 * LANES <= columns; column += 2 * LANES)
      corner<ADDS, HEIGHT, 2>(a, b, columns, c, row, column, depth);
    if (column < columns) corner<ADDS, HEIGHT, 1>(a, b, columns, c, row, column, depth);
  }
}

// The rows c(m) get the sum over n of a(m, n) * b[n]. LANES divides `columns`.
template <bool ADDS, class A, class C>
inline void product(A a, const real* b, C c, int rows, int columns, int depth) {
  int row = 0;
  band<ADDS, TALLEST>(a, b, c, row, rows, columns, depth);
  band<ADDS, 4>(a, b, c, row, rows, columns, depth);
  band<ADDS, 1>(a, b, c, row, rows, columns, depth);
}
