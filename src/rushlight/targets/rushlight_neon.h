/* Vectors of four floats, for 64-bit Arm. rushlight_scalar.h explains each operation. */
#ifndef RUSHLIGHT_VECTOR_H
#define RUSHLIGHT_VECTOR_H

#include "rushlight_base.h" /* first, since its pragmas must cover the intrinsics */

#include <arm_neon.h>

#define LANES 4
#define RL_VECTOR RL_INLINE
#define RL_MATH RL_INLINE
#define RL_TARGET

typedef float32x4_t vf;
typedef uint32x4_t vm;

RL_VECTOR vf v_splat(float x) { return vdupq_n_f32(x); }
RL_VECTOR float v_first(vf x) { return vgetq_lane_f32(x, 0); }
RL_VECTOR vf v_load(const f32 *p) { return vld1q_f32(p); }
RL_VECTOR void v_store(f32 *p, vf x) { vst1q_f32(p, x); }

RL_VECTOR vf v_load_part(const f32 *p, int count) {
    vf x = v_splat(0.0f);
    if (count >= 4) return v_load(p);
    if (count > 0) x = vsetq_lane_f32(p[0], x, 0);
    if (count > 1) x = vsetq_lane_f32(p[1], x, 1);
    if (count > 2) x = vsetq_lane_f32(p[2], x, 2);
    return x;
}

RL_VECTOR void v_store_part(f32 *p, vf x, int count) {
    if (count > 0) p[0] = vgetq_lane_f32(x, 0);
    if (count > 1) p[1] = vgetq_lane_f32(x, 1);
    if (count > 2) p[2] = vgetq_lane_f32(x, 2);
    if (count > 3) p[3] = vgetq_lane_f32(x, 3);
}

RL_VECTOR int32x4_t widen_bytes(const i8 *p) {
    int32_t word;
    copy_bytes(&word, p, sizeof word);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}
RL_VECTOR vf v_load_i8(const i8 *p) { return vcvtq_f32_s32(widen_bytes(p)); }
RL_VECTOR vf v_load_f16(const f16 *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

RL_VECTOR vf v_add(vf a, vf b) { return vaddq_f32(a, b); }
RL_VECTOR vf v_subtract(vf a, vf b) { return vsubq_f32(a, b); }
RL_VECTOR vf v_multiply(vf a, vf b) { return vmulq_f32(a, b); }
RL_VECTOR vf v_divide(vf a, vf b) { return vdivq_f32(a, b); }
RL_VECTOR vf v_negate(vf x) { return vnegq_f32(x); }
RL_VECTOR vf v_abs(vf x) { return vabsq_f32(x); }
RL_VECTOR vf v_sqrt(vf x) { return vsqrtq_f32(x); }
RL_VECTOR vf v_floor(vf x) { return vrndmq_f32(x); }
RL_VECTOR vf v_ceil(vf x) { return vrndpq_f32(x); }
RL_VECTOR vf v_trunc(vf x) { return vrndq_f32(x); }
RL_VECTOR vf v_rint(vf x) { return vrndnq_f32(x); }
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }

RL_VECTOR vf v_maximum(vf a, vf b) { return vmaxq_f32(a, b); }
RL_VECTOR vf v_minimum(vf a, vf b) { return vminq_f32(a, b); }
RL_VECTOR vf v_at_least(vf x, vf bound) { return vmaxq_f32(x, bound); }
RL_VECTOR vf v_at_most(vf x, vf bound) { return vminq_f32(x, bound); }

RL_VECTOR vm v_equal(vf a, vf b) { return vceqq_f32(a, b); }
RL_VECTOR vm v_less(vf a, vf b) { return vcltq_f32(a, b); }
RL_VECTOR vm v_less_equal(vf a, vf b) { return vcleq_f32(a, b); }
RL_VECTOR vf v_select(vm mask, vf a, vf b) { return vbslq_f32(mask, a, b); }
RL_VECTOR vm m_not(vm a) { return vmvnq_u32(a); }
RL_VECTOR vm m_and(vm a, vm b) { return vandq_u32(a, b); }
RL_VECTOR vm m_or(vm a, vm b) { return vorrq_u32(a, b); }
RL_VECTOR vm m_xor(vm a, vm b) { return veorq_u32(a, b); }

RL_VECTOR float v_sum(vf x) { return vaddvq_f32(x); }
RL_VECTOR vf v_sums(const vf *x) {
    return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
}

RL_VECTOR vf v_permute(vf x, int keep, int flip) {
    static const uint8_t bytes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const uint8x16_t kept = vandq_u8(vld1q_u8(bytes), vdupq_n_u8((uint8_t)(4 * keep + 3)));
    const uint8x16_t chosen = veorq_u8(kept, vdupq_n_u8((uint8_t)(4 * flip)));
    return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(x), chosen));
}

RL_VECTOR vf v_into_exponent(vf x) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}
RL_VECTOR vf v_exponent_field(vf x) {
    return vcvtq_f32_u32(vshrq_n_u32(vreinterpretq_u32_f32(x), 23));
}
RL_VECTOR vf v_significand(vf x) { return vbslq_f32(vdupq_n_u32(0x7fffff), x, v_splat(1.0f)); }

#endif
