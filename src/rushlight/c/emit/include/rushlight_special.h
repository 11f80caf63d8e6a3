/* The rarer functions of <math.h>. They come from the C library wherever there is one.
 *
 * A bare-metal Clang may have only exp, log, sin, sqrt and their like. The rest are then derived
 * from those in double precision, which is slow and leaves a float's worth of accuracy.
 */
#ifndef RUSHLIGHT_SPECIAL_H
#define RUSHLIGHT_SPECIAL_H

#if defined(RL_GNU_C) && defined(__has_include)
#if !__has_include(<math.h>)
#define RL_SPECIAL(name) (float)d_##name
#endif
#endif

#ifndef RL_SPECIAL
#define RL_SPECIAL(name) RL_LIBM(name##f)
#else

#define D_PI 3.14159265358979323846
#define d_abs __builtin_fabs
#define d_exp __builtin_exp
#define d_log __builtin_log
#define d_sqrt __builtin_sqrt

static inline double d_expm1(double x) { return d_abs(x) < 1e-5 ? x * (1 + x / 2) : d_exp(x) - 1; }
static inline double d_log1p(double x) { return d_abs(x) < 1e-5 ? x * (1 - x / 2) : d_log(1 + x); }
static inline double d_sinh(double x) { return (d_expm1(x) - d_expm1(-x)) / 2; }
static inline double d_cosh(double x) { return (d_exp(x) + d_exp(-x)) / 2; }
static inline double d_atanh(double x) { return (d_log1p(x) - d_log1p(-x)) / 2; }
static inline double d_acosh(double x) { return x < 1 ? RL_NAN : d_log(x + d_sqrt(x * x - 1)); }
static inline double d_asinh(double x) {
    return d_abs(x) < 1e-5 ? x : __builtin_copysign(d_log(d_abs(x) + d_sqrt(x * x + 1)), x);
}

static inline double d_hypot(double x, double y) {
    return __builtin_isinf(x) || __builtin_isinf(y) ? RL_INFINITY : d_sqrt(x * x + y * y);
}

/* Halves the angle three times, after which the series is short. */
static inline double d_atan(double x) {
    if (d_abs(x) > 1e18) return __builtin_copysign(D_PI / 2, x);
    for (int i = 0; i < 3; i++) x /= 1 + d_sqrt(1 + x * x);
    double sum = 0;
    for (int n = 13; n > 0; n -= 2) sum = 1.0 / n - x * x * sum;
    return 8 * x * sum;
}

static inline double d_atan2(double y, double x) {
    const double angle = d_atan(d_abs(y) == d_abs(x) ? y != 0 : d_abs(y / x));
    return __builtin_copysign(__builtin_signbit(x) ? D_PI - angle : angle, y);
}

static inline double d_asin(double x) { return d_atan2(x, d_sqrt(1 - x * x)); }
static inline double d_acos(double x) { return d_atan2(d_sqrt(1 - x * x), x); }

static inline double d_pow(double x, double y) {
    if (y == 0 || x == 1 || (x == -1 && __builtin_isinf(y))) return 1;
    if (x < 0 && !__builtin_isinf(x) && y != __builtin_floor(y)) return RL_NAN;
    const double size = d_exp(y * d_log(d_abs(x)));
    return d_abs(__builtin_fmod(y, 2)) == 1 ? __builtin_copysign(size, x) : size;
}

/* By the series of erf near zero, and by a continued fraction beyond. */
static inline double d_erfc(double x) {
    const double a = d_abs(x), bell = d_exp(-a * a) / d_sqrt(D_PI);
    double rest = a;
    for (int n = 40; n > 0; n--) rest = a + (a < 2 ? rest * a * a / (n + 0.5) : n * 0.5 / rest);
    const double tail = a < 2 ? 1 - 2 * bell * rest : bell / rest;
    return x < 0 ? 2 - tail : tail;
}

/* By Stirling's series from ten on, and by reflection below zero. */
static inline double d_lgamma(double x) {
    if (x == __builtin_floor(x) && (x <= 2 || __builtin_isinf(x))) return x == 1 || x == 2 ? 0 : RL_INFINITY;
    double z = x < 0 ? 1 - x : x, product = 1;
    for (; z < 10; z++) product *= z;
    const double s = 1 / (z * z), series = (1 / 12.0 - s * (1 / 360.0 - s / 1260)) / z;
    const double y = (z - 0.5) * d_log(z) - z + series + d_log(d_sqrt(2 * D_PI) / product);
    return x < 0 ? d_log(D_PI / __builtin_sin(D_PI * (x - __builtin_floor(x)))) - y : y;
}

static inline float d_nextafter(float x, float y) {
    if (x != x || y != y || x == y) return x != x ? x : y;
    if (x == 0) return __builtin_copysignf(0x1p-149f, y);
    return f_from_bits((x < y) == (x > 0) ? f_bits(x) + 1 : f_bits(x) - 1);
}

#endif
#endif
