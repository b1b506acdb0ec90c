/* <math.h>, or on bare metal what kernels may use of it. Most models link none of these. */
#ifndef IG_LIBM_H
#define IG_LIBM_H

#if __has_include(<math.h>) && __STDC_HOSTED__
#include <math.h>
#else

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define signbit __builtin_signbit

#define IG_UNARY(name) double name(double); float name##f(float);
#define IG_BINARY(name) double name(double, double); float name##f(float, float);
IG_UNARY(fabs) IG_UNARY(sqrt) IG_UNARY(cbrt) IG_UNARY(floor) IG_UNARY(ceil) IG_UNARY(trunc)
IG_UNARY(rint) IG_UNARY(round) IG_UNARY(exp) IG_UNARY(exp2) IG_UNARY(expm1) IG_UNARY(log)
IG_UNARY(log2) IG_UNARY(log10) IG_UNARY(log1p) IG_UNARY(sin) IG_UNARY(cos) IG_UNARY(tan)
IG_UNARY(asin) IG_UNARY(acos) IG_UNARY(atan) IG_UNARY(sinh) IG_UNARY(cosh) IG_UNARY(tanh)
IG_UNARY(asinh) IG_UNARY(acosh) IG_UNARY(atanh) IG_UNARY(erf) IG_UNARY(erfc)
IG_BINARY(copysign) IG_BINARY(fmod) IG_BINARY(pow) IG_BINARY(atan2) IG_BINARY(hypot)
IG_BINARY(nextafter) IG_BINARY(fmin) IG_BINARY(fmax)
double frexp(double, int *);
double ldexp(double, int);

#endif
#endif
