/* Types and scalar operations for the code that rushlight generates. */
#ifndef RUSHLIGHT_BASE_H
#define RUSHLIGHT_BASE_H

#include <stddef.h>
#include <stdint.h>

/* The code keeps NaN and infinity, and relies on each float operation being rounded as written. */
#if defined(__FAST_MATH__) || defined(_M_FP_FAST)
#error "-Ofast, -ffast-math and /fp:fast give wrong results here. Add -fno-fast-math after them, or use /fp:precise."
#elif defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "-ffinite-math-only gives wrong results here. Add -fno-fast-math after it."
#elif defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "-funsafe-math-optimizations, -fassociative-math and -freciprocal-math give wrong results here. Add -fno-fast-math after them."
#endif
#if defined(__clang__) && __clang_major__ >= 13 /* which has no macros for those last three */
#pragma clang fp reassociate(off)
#if __clang_major__ >= 18
#pragma clang fp reciprocal(off)
#endif
#endif

/* Wider registers are safe only if an assignment rounds them, as GCC's do under -std=c99. */
#if defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ < 0) && \
    (defined(__clang__) || !defined(__STRICT_ANSI__))
#error "-mfpmath=387 gives wrong results here. Use -msse2 -mfpmath=sse, or GCC with -std=c99."
#endif

#if (defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__) || \
    defined(__BIG_ENDIAN__) || (defined(__LITTLE_ENDIAN__) && !(__LITTLE_ENDIAN__ + 0))
#error "The weights are little-endian, so this code cannot be built with -mbig-endian."
#endif

#if defined(_MSC_VER) && !defined(__STDC_VERSION__)
#define restrict __restrict
#endif

#if defined(__GNUC__) || defined(__clang__)
#define RL_GNU_C /* whose builtins need no headers, which a bare-metal toolchain may lack */
#define RL_ALIAS __attribute__((may_alias))
#if defined(__OPTIMIZE__)
#define RL_INLINE static inline __attribute__((always_inline))
#else /* at -O0, each inlined call would take its own part of the stack */
#define RL_INLINE static inline
#endif
#define RL_APART __attribute__((noinline))
#define RL_UNROLL _Pragma("GCC unroll 8")
#define RL_ROLLED _Pragma("GCC unroll 1")
#define RL_UNUSED __attribute__((unused))
#define RL_LIBM(name) __builtin_##name
#define RL_INFINITY __builtin_inff()
#define RL_NAN __builtin_nanf("")
#define copy_bytes __builtin_memcpy
#else
#include <math.h>
#include <string.h>
#define RL_ALIAS
#define RL_INLINE static inline
#define RL_APART
#define RL_UNROLL
#define RL_ROLLED
#define RL_UNUSED
#define RL_LIBM(name) name
#define RL_INFINITY INFINITY
#define RL_NAN NAN
#define copy_bytes memcpy
#endif

/* Marks a loop that steps through words 32 apart. Clang would vectorise it for Helium into a gather
 * or scatter that advances by 512 bytes, although that instruction can hold no more than 508. */
#if defined(__clang__) && defined(__ARM_FEATURE_MVE)
#define RL_STRIDE_OF_32 _Pragma("clang loop vectorize(disable)")
#else
#define RL_STRIDE_OF_32
#endif

/* The model's source defines this if its kernels go into a linker section of the user's choice. */
#ifndef RL_SECTION
#define RL_SECTION
#endif

/* Define this to time the steps of a call: it is reached before step `number` of the manifest. */
#ifndef RL_STEP
#define RL_STEP(number)
#endif

/* Define this to end a loop early, by returning a status. It is reached on every trip of a loop.
 * `written` is 1 if the call may have changed the state by then. */
#ifndef RL_TRIP
#define RL_TRIP(written)
#endif

/* The same bytes of an arena hold tensors of different types in turn. */
typedef uint8_t RL_ALIAS b8;
typedef uint8_t RL_ALIAS u8;
typedef int8_t RL_ALIAS i8;
typedef int16_t RL_ALIAS i16;
typedef int32_t RL_ALIAS i32;
typedef int64_t RL_ALIAS i64;
typedef uint16_t RL_ALIAS f16;
typedef float RL_ALIAS f32;
typedef double RL_ALIAS f64;
typedef ptrdiff_t idx;

#define STATE(offset) ((void *)(state->bytes + (offset)))
#define SCRATCH(offset) ((void *)(scratch->bytes + (offset)))
#define WEIGHTS(offset) ((const void *)(weights + (offset)))
#define FAILED(site, status) (*(i32 *)SCRATCH(0) = (site), (status))

RL_INLINE idx wrap(idx i, idx length) { return i >= length ? i - length : i; }

/* Asks for the memory `bytes` further on, which need not exist, in the second level of cache. */
RL_INLINE void prefetch(const void *p, idx bytes) {
#if defined(RL_GNU_C)
    __builtin_prefetch((const void *)((uintptr_t)p + (uintptr_t)bytes), 0, 2);
#else
    (void)p, (void)bytes;
#endif
}

RL_INLINE uint32_t f_bits(float x) {
    uint32_t bits;
    copy_bytes(&bits, &x, sizeof bits);
    return bits;
}

RL_INLINE float f_from_bits(uint32_t bits) {
    float x;
    copy_bytes(&x, &bits, sizeof x);
    return x;
}

/* A finite float16. */
RL_INLINE float f_from_half(uint32_t bits) {
    return f_from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

/* Hides a value from Clang 22 on Helium. It may join a conversion and a product by a power of two
 * into one instruction with the wrong power, and it vectorises comparisons wrongly for a NaN. */
RL_INLINE float f_apart(float x) {
#if defined(__clang__) && defined(__ARM_FEATURE_MVE) && defined(__ARM_FP)
    __asm__("" : "+t"(x));
#endif
    return x;
}

RL_INLINE int f_equal(float a, float b) { return f_apart(a) == f_apart(b); }
RL_INLINE int f_less(float a, float b) { return f_apart(a) < f_apart(b); }
RL_INLINE int f_less_equal(float a, float b) { return f_apart(a) <= f_apart(b); }

/* Unlike fmaxf and fminf, these keep a NaN. */
RL_INLINE float f_maximum(float a, float b) { return f_less(b, a) || !f_equal(a, a) ? a : b; }
RL_INLINE float f_minimum(float a, float b) { return f_less(a, b) || !f_equal(a, a) ? a : b; }

/* To the nearest whole number, and a tie to the even one. Small cores have no such instruction. */
RL_INLINE float f_rint(float x) {
    const float size = RL_LIBM(fabsf)(x), moved = size + 0x1p23f;
    return size < 0x1p23f ? RL_LIBM(copysignf)(moved - 0x1p23f, x) : x;
}

/* C leaves the conversion of NaN and of large values undefined. */
RL_INLINE int64_t f_to_integer(float x) {
    if (x > -0x1p31f && x < 0x1p31f) return (int32_t)f_apart(x);
    return x > -0x1p63f && x < 0x1p63f ? (int64_t)x : INT64_MIN;
}

/* Doubles hold only the Python floats that a model counts with. */
RL_INLINE int64_t d_to_integer(double x) {
    return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;
}

RL_INLINE double d_rounded(double x) {
    volatile double stored = x;
    return stored;
}

/* The same, for an x that is known to be small or NaN. */
RL_INLINE int32_t f_to_small(float x) { return x == x ? (int32_t)f_apart(x) : 0; }

/* x / 2^n, rounded half up. */
RL_INLINE int32_t shift_round(int32_t x, int32_t n) {
    return (x >> n) + (int32_t)((uint32_t)x << 1 >> n & 1);
}

/* All 64 bits of a product. Thumb-1 multiplies only to 32, so there it is made from halves. */
RL_INLINE int64_t wide_product(int32_t a, int32_t b) {
#if defined(__thumb__) && !defined(__thumb2__)
    const int32_t a_low = a & 0xffff, a_high = a >> 16, b_low = b & 0xffff, b_high = b >> 16;
    const int32_t first = a_high * b_low + (int32_t)((uint32_t)a_low * (uint32_t)b_low >> 16);
    const int32_t second = a_low * b_high + (first & 0xffff);
    const int32_t high = a_high * b_high + (first >> 16) + (second >> 16);
    return (int64_t)((uint64_t)(uint32_t)high << 32 | (uint32_t)a * (uint32_t)b);
#else
    return (int64_t)a * b;
#endif
}

/* x * multiplier / 2^shift, rounded half up. */
RL_INLINE int32_t rescale(int32_t x, int32_t multiplier, int32_t shift) {
    return (int32_t)(((wide_product(x, multiplier) >> (shift - 1)) + 1) >> 1);
}

/* The same for a shift of 32 - n, where n is negative, plus a zero point. That is added before the
 * last shift, or Clang would move it past a clamp, which could then not be one SSAT. */
RL_INLINE int32_t rescale_high_plus(int32_t x, int32_t multiplier, int32_t n, int32_t zero_point) {
    return (((int32_t)(wide_product(x, multiplier) >> 32) >> ~n) + (2 * zero_point + 1)) >> 1;
}

RL_INLINE int32_t rescale_high(int32_t x, int32_t multiplier, int32_t n) {
    return rescale_high_plus(x, multiplier, n, 0);
}

/* The same three as TensorFlow Lite rounds: after 31 bits of the shift, and again, half away from
 * zero, after the other -n. Twice the multiplier is 2^32 plus an int32, which makes one SMMLAR. */
RL_INLINE int32_t rescale_high_twice_plus(int32_t x, int32_t multiplier, int32_t n, int32_t zero_point) {
    const int64_t rest = wide_product(x, (int32_t)((uint32_t)multiplier << 1));
    const int32_t high = (int32_t)((((uint64_t)(uint32_t)x << 32 | 0x80000000u) + (uint64_t)rest) >> 32);
    return (((high + (high >> 31)) >> ~n) + (2 * zero_point + 1)) >> 1;
}

RL_INLINE int32_t rescale_high_twice(int32_t x, int32_t multiplier, int32_t n) {
    return rescale_high_twice_plus(x, multiplier, n, 0);
}

RL_INLINE int32_t rescale_twice(int32_t x, int32_t multiplier, int32_t shift) {
    return shift > 31 ? rescale_high_twice(x, multiplier, 31 - shift) : rescale(x, multiplier, shift);
}

/* Integer operations that are defined for every operand. They wrap around, as PyTorch's do. */
#define RL_INTEGER_OPERATIONS(T, U)                                                            \
    RL_INLINE T T##_quotient(T a, T b) { return b == -1 ? (T)(0 - (U)a) : b ? a / b : 0; }     \
    RL_INLINE T T##_fmod(T a, T b) { return b == -1 || b == 0 ? 0 : a % b; }                   \
    RL_INLINE T T##_abs(T a) { return a < 0 ? (T)(0 - (U)a) : a; }                             \
    RL_INLINE T T##_maximum(T a, T b) { return a > b ? a : b; }                                \
    RL_INLINE T T##_minimum(T a, T b) { return a < b ? a : b; }                                \
    RL_INLINE int T##_equal(T a, T b) { return a == b; }                                       \
    RL_INLINE int T##_less(T a, T b) { return a < b; }                                         \
    RL_INLINE int T##_less_equal(T a, T b) { return a <= b; }                                  \
    RL_INLINE T T##_shift_left(T a, T n) { return (U)n < 8 * sizeof a ? (T)((U)a << n) : 0; }  \
    RL_INLINE T T##_shift_right(T a, T n) { return (U)n < 8 * sizeof a ? a >> n : -(a < 0); }

RL_INTEGER_OPERATIONS(i32, uint32_t) /* also for the narrower types */
RL_INTEGER_OPERATIONS(i64, uint64_t)
RL_INTEGER_OPERATIONS(idx, size_t)

/* The nearest whole number, plus a zero point, and clamped. A NaN gives zero. */
RL_INLINE int32_t f_quantize(float x, int32_t zero_point, int32_t low, int32_t high) {
#if defined(RL_GNU_C) && defined(__thumb2__) && defined(__ARM_FP) && defined(__ARM_FEATURE_DSP)
    float whole; /* both instructions saturate */
    int32_t code;
    __asm__("vcvtr.s32.f32 %0, %1" : "=t"(whole) : "t"(x));
    __asm__("qadd %0, %1, %2" : "=r"(code) : "r"(f_bits(whole)), "r"(zero_point));
    return f_equal(x, x) ? i32_minimum(i32_maximum(code, low), high) : 0;
#else
    float code = f_rint(x) + (float)zero_point;
    code = code < (float)low ? (float)low : code;
    return f_to_small(code > (float)high ? (float)high : code);
#endif
}

#endif
