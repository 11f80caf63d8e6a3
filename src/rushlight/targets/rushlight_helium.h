/* Vectors of four floats, for Helium. rushlight_scalar.h explains each operation.
 *
 * Helium's arithmetic takes a subnormal float for zero. Intrinsics are named with their suffixes,
 * since GCC 12 mistranslates some of the polymorphic ones.
 */
#ifndef RUSHLIGHT_VECTOR_H
#define RUSHLIGHT_VECTOR_H

#if !defined(__ARM_FEATURE_MVE)
#error "This code needs Helium, as in: -mcpu=cortex-m55 -mfloat-abi=hard"
#endif

#include "rushlight_base.h" /* first, since its pragmas must cover the intrinsics */

#include <arm_mve.h>

#define LANES 4
#define RL_VECTOR RL_INLINE
#define RL_MATH static inline RL_SECTION
#define RL_TARGET

#if !(__ARM_FEATURE_MVE & 2)
#include "rushlight_helium_without_floats.h"
#else
typedef float32x4_t vf;
typedef mve_pred16_t vm;

/* The mask of the first `count` lanes. */
RL_VECTOR vm m_first(int count) { return vctp32q(count > 0 ? (uint32_t)count : 0); }

RL_VECTOR vf v_splat(float x) { return vdupq_n_f32(x); }
RL_VECTOR float v_first(vf x) { return x[0]; }
RL_VECTOR vf v_load(const f32 *p) {
    vf x;
    copy_bytes(&x, __builtin_assume_aligned(p, 4), sizeof x);
    return x;
}
RL_VECTOR void v_store(f32 *p, vf x) { copy_bytes(__builtin_assume_aligned(p, 4), &x, sizeof x); }
RL_VECTOR vf v_load_part(const f32 *p, int count) { return vldrwq_z_f32(p, m_first(count)); }
RL_VECTOR void v_store_part(f32 *p, vf x, int count) {
    RL_UNROLL for (int i = 0; i < LANES; i++) if (i < count) p[i] = x[i];
}
RL_VECTOR vf v_load_i8(const i8 *p) { return vcvtq_f32_s32(vldrbq_s32(p)); }
RL_VECTOR vf v_load_f16(const f16 *p) {
#if defined(__clang__)
    return vcvtbq_f32_f16((float16x8_t)vldrhq_u32(p));
#else /* GNU's assembler 2.40 gives that instruction the wrong registers */
    const vf widened = {f_from_half(p[0]), f_from_half(p[1]), f_from_half(p[2]), f_from_half(p[3])};
    return widened;
#endif
}

RL_VECTOR vf v_add(vf a, vf b) { return vaddq_f32(a, b); }
RL_VECTOR vf v_subtract(vf a, vf b) { return vsubq_f32(a, b); }
RL_VECTOR vf v_multiply(vf a, vf b) { return vmulq_f32(a, b); }
RL_VECTOR vf v_negate(vf x) { return vnegq_f32(x); }
RL_VECTOR vf v_abs(vf x) { return vabsq_f32(x); }
RL_VECTOR vf v_floor(vf x) { return vrndmq_f32(x); }
RL_VECTOR vf v_ceil(vf x) { return vrndpq_f32(x); }
RL_VECTOR vf v_trunc(vf x) { return vrndq_f32(x); }
RL_VECTOR vf v_rint(vf x) { return vrndnq_f32(x); }
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }

/* These two have no vector instruction. */
RL_VECTOR vf v_divide(vf a, vf b) {
    RL_UNROLL for (int i = 0; i < LANES; i++) a[i] /= b[i];
    return a;
}
RL_VECTOR vf v_sqrt(vf x) {
    RL_UNROLL for (int i = 0; i < LANES; i++) x[i] = RL_LIBM(sqrtf)(x[i]);
    return x;
}

/* Helium's own "less" is true of a NaN, and its "greater" is not. Clang swaps one for the other
 * when it can make a scalar of an operand, and builds `x == x` from both. So it is kept from
 * knowing one operand. */
RL_VECTOR vf v_unknown(vf x) {
    __asm__("" : "+w"(x));
    return x;
}
RL_VECTOR vm v_equal(vf a, vf b) { return vcmpeqq_f32(v_unknown(b), a); }
RL_VECTOR vm v_less(vf a, vf b) { return vcmpgtq_f32(v_unknown(b), a); }
RL_VECTOR vm v_less_equal(vf a, vf b) { return vcmpgeq_f32(v_unknown(b), a); }
RL_VECTOR vf v_select(vm mask, vf a, vf b) { return vpselq_f32(a, b, mask); }

RL_VECTOR vf v_at_least(vf x, vf bound) { return v_select(v_less(x, bound), bound, x); }
RL_VECTOR vf v_at_most(vf x, vf bound) { return v_select(v_less(bound, x), bound, x); }
RL_VECTOR vf v_maximum(vf a, vf b) { return v_select(v_equal(b, b), v_at_least(a, b), b); }
RL_VECTOR vf v_minimum(vf a, vf b) { return v_select(v_equal(b, b), v_at_most(a, b), b); }

RL_VECTOR float v_sum(vf x) { return (x[0] + x[1]) + (x[2] + x[3]); }
RL_VECTOR vf v_sums(const vf *x) {
    const vf sums = {v_sum(x[0]), v_sum(x[1]), v_sum(x[2]), v_sum(x[3])};
    return sums;
}

RL_VECTOR vf v_permute(vf x, int keep, int flip) {
    const vf moved = {x[flip], x[(1 & keep) ^ flip], x[(2 & keep) ^ flip], x[(3 & keep) ^ flip]};
    return moved;
}

#define RL_HAS_COMPLEX_PRODUCTS /* rushlight_complex.h explains them */
RL_VECTOR vf c_multiply(vf a, vf b) { return vcmlaq_rot90_f32(vcmulq_f32(a, b), a, b); }
RL_VECTOR vf c_add_turned(vf a, vf b, int sign) {
    return sign > 0 ? vcaddq_rot90_f32(a, b) : vcaddq_rot270_f32(a, b);
}

#if defined(__clang__) /* the other compilers take the portable form */
#define RL_HAS_STRIDED_LOADS
RL_VECTOR vf v_load_strided(const f32 *p, idx stride, int count) {
    const uint32_t step = (uint32_t)stride;
    const uint32x4_t places = {0, step, 2 * step, 3 * step};
    if (count >= LANES) return vldrwq_gather_shifted_offset_f32(p, places);
    return vldrwq_gather_shifted_offset_z_f32(p, places, m_first(count));
}
#endif

RL_VECTOR vf v_into_exponent(vf x) { return (vf)vshlq_n_u32((uint32x4_t)x, 23); }
RL_VECTOR vf v_exponent_field(vf x) { return vcvtq_f32_u32(vshrq_n_u32((uint32x4_t)x, 23)); }
RL_VECTOR vf v_significand(vf x) { return (vf)(((uint32x4_t)x & 0x7fffff) | 0x3f800000); }
#endif

RL_VECTOR vm m_not(vm a) { return (vm)~a; }
RL_VECTOR vm m_and(vm a, vm b) { return a & b; }
RL_VECTOR vm m_or(vm a, vm b) { return a | b; }
RL_VECTOR vm m_xor(vm a, vm b) { return a ^ b; }

#endif
