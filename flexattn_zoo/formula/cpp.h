// What a formula's C++ calls: torch's meaning of each operator, in forms that vectorise.
#include <stdint.h>

// glibc has vector forms of these, but declares them only under -ffast-math.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SINCE_2_22 __attribute__((simd("notinbranch")))
#if __GLIBC_PREREQ(2, 35)
#define SINCE_2_35 SINCE_2_22
#endif
#else
#define SINCE_2_22
#endif
#ifndef SINCE_2_35
#define SINCE_2_35
#endif

#define FROM_LIBM(name, vectorised)                    \
  extern "C" vectorised float name##f(float) noexcept; \
  extern "C" vectorised double name(double) noexcept;  \
  inline float name(float x) { return name##f(x); }

FROM_LIBM(exp, SINCE_2_22)
FROM_LIBM(log, SINCE_2_22)
FROM_LIBM(sin, SINCE_2_22)
FROM_LIBM(cos, SINCE_2_22)
FROM_LIBM(exp2, SINCE_2_35)
FROM_LIBM(expm1, SINCE_2_35)
FROM_LIBM(log2, SINCE_2_35)
FROM_LIBM(log1p, SINCE_2_35)
FROM_LIBM(tanh, SINCE_2_35)
FROM_LIBM(sqrt, )
FROM_LIBM(fabs, )
FROM_LIBM(floor, )
FROM_LIBM(ceil, )
FROM_LIBM(trunc, )
FROM_LIBM(nearbyint, )
extern "C" SINCE_2_22 float powf(float, float) noexcept;
extern "C" SINCE_2_22 double pow(double, double) noexcept;
inline float pow(float x, float y) { return powf(x, y); }

// A NaN on either side is the result.
template <class T> inline T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> inline T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }

// No processor divides vectors of integers. In doubles it is exact below 2^52.
template <class T> inline T trunc_divide(T a, T b) { return T(double(a) / double(b)); }
template <class T> inline T floor_divide(T a, T positive) {
  T quotient = trunc_divide(a, positive);
  return quotient * positive > a ? quotient - 1 : quotient;
}
