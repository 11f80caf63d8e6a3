/* Vectors of four floats, for WebAssembly. rushlight_scalar.h explains each operation.
 *
 * It uses none of the "relaxed" instructions, so every engine and processor gives the same bits.
 */
#ifndef RUSHLIGHT_VECTOR_H
#define RUSHLIGHT_VECTOR_H

#include "rushlight_base.h" /* first, since its pragmas must cover the intrinsics */

#include <wasm_simd128.h>

#define LANES 4
#define RL_VECTOR RL_INLINE
#define RL_MATH RL_INLINE
#define RL_TARGET

typedef v128_t vf;
typedef v128_t vm;

RL_VECTOR vf v_splat(float x) { return wasm_f32x4_splat(x); }
RL_VECTOR float v_first(vf x) { return wasm_f32x4_extract_lane(x, 0); }
RL_VECTOR vf v_load(const f32 *p) { return wasm_v128_load(p); }
RL_VECTOR void v_store(f32 *p, vf x) { wasm_v128_store(p, x); }

RL_VECTOR vf v_load_part(const f32 *p, int count) {
    if (count >= 4) return v_load(p);
    if (count == 3) return wasm_v128_load32_lane(p + 2, wasm_v128_load64_zero(p), 2);
    if (count == 2) return wasm_v128_load64_zero(p);
    return count == 1 ? wasm_v128_load32_zero(p) : v_splat(0.0f);
}

RL_VECTOR void v_store_part(f32 *p, vf x, int count) {
    if (count > 0) p[0] = wasm_f32x4_extract_lane(x, 0);
    if (count > 1) p[1] = wasm_f32x4_extract_lane(x, 1);
    if (count > 2) p[2] = wasm_f32x4_extract_lane(x, 2);
    if (count > 3) p[3] = wasm_f32x4_extract_lane(x, 3);
}

RL_VECTOR v128_t widen_bytes(const i8 *p) {
    return wasm_i32x4_extend_low_i16x8(wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(p)));
}
RL_VECTOR vf v_load_i8(const i8 *p) { return wasm_f32x4_convert_i32x4(widen_bytes(p)); }

/* As f_from_half does it. The load repeats the sign, and the mask keeps only its highest copy. */
RL_VECTOR vf v_load_f16(const f16 *p) {
    const v128_t moved = wasm_i32x4_shl(wasm_i32x4_load16x4(p), 13);
    return wasm_f32x4_mul(wasm_v128_and(moved, wasm_u32x4_splat(0x8fffe000)), v_splat(0x1p112f));
}

RL_VECTOR vf v_add(vf a, vf b) { return wasm_f32x4_add(a, b); }
RL_VECTOR vf v_subtract(vf a, vf b) { return wasm_f32x4_sub(a, b); }
RL_VECTOR vf v_multiply(vf a, vf b) { return wasm_f32x4_mul(a, b); }
RL_VECTOR vf v_divide(vf a, vf b) { return wasm_f32x4_div(a, b); }
RL_VECTOR vf v_negate(vf x) { return wasm_f32x4_neg(x); }
RL_VECTOR vf v_abs(vf x) { return wasm_f32x4_abs(x); }
RL_VECTOR vf v_sqrt(vf x) { return wasm_f32x4_sqrt(x); }
RL_VECTOR vf v_floor(vf x) { return wasm_f32x4_floor(x); }
RL_VECTOR vf v_ceil(vf x) { return wasm_f32x4_ceil(x); }
RL_VECTOR vf v_trunc(vf x) { return wasm_f32x4_trunc(x); }
RL_VECTOR vf v_rint(vf x) { return wasm_f32x4_nearest(x); }
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return v_add(v_multiply(a, b), c); }

/* `pmax` and `pmin` give their first operand if either is a NaN, and cost less than `max` and `min`. */
RL_VECTOR vf v_maximum(vf a, vf b) { return wasm_f32x4_max(a, b); }
RL_VECTOR vf v_minimum(vf a, vf b) { return wasm_f32x4_min(a, b); }
RL_VECTOR vf v_at_least(vf x, vf bound) { return wasm_f32x4_pmax(x, bound); }
RL_VECTOR vf v_at_most(vf x, vf bound) { return wasm_f32x4_pmin(x, bound); }

RL_VECTOR vm v_equal(vf a, vf b) { return wasm_f32x4_eq(a, b); }
RL_VECTOR vm v_less(vf a, vf b) { return wasm_f32x4_lt(a, b); }
RL_VECTOR vm v_less_equal(vf a, vf b) { return wasm_f32x4_le(a, b); }
RL_VECTOR vf v_select(vm mask, vf a, vf b) { return wasm_v128_bitselect(a, b, mask); }
RL_VECTOR vm m_not(vm a) { return wasm_v128_not(a); }
RL_VECTOR vm m_and(vm a, vm b) { return wasm_v128_and(a, b); }
RL_VECTOR vm m_or(vm a, vm b) { return wasm_v128_or(a, b); }
RL_VECTOR vm m_xor(vm a, vm b) { return wasm_v128_xor(a, b); }

/* The sums of neighbouring lanes: two from `a`, and then two from `b`. */
RL_VECTOR vf add_pairs(vf a, vf b) {
    return v_add(wasm_i32x4_shuffle(a, b, 0, 2, 4, 6), wasm_i32x4_shuffle(a, b, 1, 3, 5, 7));
}
RL_VECTOR float v_sum(vf x) { return v_first(add_pairs(add_pairs(x, x), x)); }
RL_VECTOR vf v_sums(const vf *x) { return add_pairs(add_pairs(x[0], x[1]), add_pairs(x[2], x[3])); }

RL_VECTOR vf v_permute(vf x, int keep, int flip) {
    const v128_t bytes = wasm_u8x16_const(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const v128_t kept = wasm_v128_and(bytes, wasm_u8x16_splat((uint8_t)(4 * keep + 3)));
    return wasm_i8x16_swizzle(x, wasm_v128_xor(kept, wasm_u8x16_splat((uint8_t)(4 * flip))));
}

RL_VECTOR vf v_into_exponent(vf x) { return wasm_i32x4_shl(x, 23); }
RL_VECTOR vf v_exponent_field(vf x) { return wasm_f32x4_convert_i32x4(wasm_u32x4_shr(x, 23)); }
RL_VECTOR vf v_significand(vf x) { return v_select(wasm_i32x4_splat(0x7fffff), x, v_splat(1.0f)); }

#endif
