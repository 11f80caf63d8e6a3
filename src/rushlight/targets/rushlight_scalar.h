/* Vectors of width one, in portable C99. Every target's header has these same operations. */
#ifndef RUSHLIGHT_VECTOR_H
#define RUSHLIGHT_VECTOR_H

#include "rushlight_base.h"

#define LANES 1
#define RL_VECTOR RL_INLINE
#define RL_MATH static inline RL_SECTION
#define RL_TARGET

typedef float vf; /* floats */
typedef int vm;   /* a mask: one truth value a lane */

/* `count` is the number of lanes in use, from the first. The others load as zero. */
RL_VECTOR vf v_splat(float x) { return x; }
RL_VECTOR float v_first(vf x) { return x; }
RL_VECTOR vf v_load(const f32 *p) { return *p; }
RL_VECTOR vf v_load_part(const f32 *p, int count) { return count ? *p : 0.0f; }
RL_VECTOR void v_store(f32 *p, vf x) { *p = x; }
RL_VECTOR void v_store_part(f32 *p, vf x, int count) {
    if (count) *p = x;
}
RL_VECTOR vf v_load_i8(const i8 *p) { return *p; }
RL_VECTOR vf v_load_f16(const f16 *p) { return f_from_half(*p); }

RL_VECTOR vf v_add(vf a, vf b) { return a + b; }
RL_VECTOR vf v_subtract(vf a, vf b) { return a - b; }
RL_VECTOR vf v_multiply(vf a, vf b) { return a * b; }
RL_VECTOR vf v_divide(vf a, vf b) { return a / b; }
RL_VECTOR vf v_negate(vf x) { return -x; }
RL_VECTOR vf v_abs(vf x) { return RL_LIBM(fabsf)(x); }
RL_VECTOR vf v_sqrt(vf x) { return RL_LIBM(sqrtf)(x); }
RL_VECTOR vf v_floor(vf x) { return RL_LIBM(floorf)(x); }
RL_VECTOR vf v_ceil(vf x) { return RL_LIBM(ceilf)(x); }
RL_VECTOR vf v_trunc(vf x) { return RL_LIBM(truncf)(x); }
RL_VECTOR vf v_rint(vf x) { return f_rint(x); }

/* a * b + c, fused where that is the faster way. */
#if defined(RL_GNU_C) && (defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA))
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return __builtin_fmaf(a, b, c); }
#else
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return a * b + c; }
#endif

/* All four keep a NaN, but a bound must not be one. */
RL_VECTOR vf v_maximum(vf a, vf b) { return f_maximum(a, b); }
RL_VECTOR vf v_minimum(vf a, vf b) { return f_minimum(a, b); }
RL_VECTOR vf v_at_least(vf x, vf bound) { return x < bound ? bound : x; }
RL_VECTOR vf v_at_most(vf x, vf bound) { return x > bound ? bound : x; }

RL_VECTOR vm v_equal(vf a, vf b) { return a == b; }
RL_VECTOR vm v_less(vf a, vf b) { return a < b; }
RL_VECTOR vm v_less_equal(vf a, vf b) { return a <= b; }
RL_VECTOR vf v_select(vm mask, vf a, vf b) { return mask ? a : b; }
RL_VECTOR vm m_not(vm a) { return !a; }
RL_VECTOR vm m_and(vm a, vm b) { return a & b; }
RL_VECTOR vm m_or(vm a, vm b) { return a | b; }
RL_VECTOR vm m_xor(vm a, vm b) { return a ^ b; }

/* The sum of the lanes, and the sums of LANES vectors as one. */
RL_VECTOR float v_sum(vf x) { return x; }
RL_VECTOR vf v_sums(const vf *x) { return *x; }

/* Lane `i` takes the lane `(i & keep) ^ flip`. */
RL_VECTOR vf v_permute(vf x, int keep, int flip) { return (void)keep, (void)flip, x; }

/* The bits of each lane moved by 23 places, which is the width of a float's fraction. */
RL_VECTOR vf v_into_exponent(vf x) { return f_from_bits(f_bits(x) << 23); }
RL_VECTOR vf v_exponent_field(vf x) { return (float)(f_bits(x) >> 23); }
/* The same fraction, between one and two. */
RL_VECTOR vf v_significand(vf x) { return f_from_bits((f_bits(x) & 0x7fffff) | 0x3f800000); }

#endif
