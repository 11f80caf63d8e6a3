/* Integers for 64-bit Arm. rushlight_scalar_int8.h explains the products, and rushlight_codes.h
 * the vectors. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

typedef int32x4_t vi;

RL_VECTOR vi i_splat(int32_t x) { return vdupq_n_s32(x); }
RL_VECTOR vi i_read_i8(const i8 *p) { return widen_bytes(p); }
RL_VECTOR vi i_read_i32(const i32 *p) { return vld1q_s32(p); }
RL_VECTOR void i_write_i8(i8 *p, vi x) {
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    copy_bytes(p, &bytes, 4);
}
RL_VECTOR void i_write_i32(i32 *p, vi x) { vst1q_s32(p, x); }
RL_VECTOR vi i_add(vi a, vi b) { return (vi)vaddq_u32((uint32x4_t)a, (uint32x4_t)b); }
RL_VECTOR vi i_subtract(vi a, vi b) { return (vi)vsubq_u32((uint32x4_t)a, (uint32x4_t)b); }
RL_VECTOR vi i_multiply(vi a, vi b) { return (vi)vmulq_u32((uint32x4_t)a, (uint32x4_t)b); }
RL_VECTOR vi i_maximum(vi a, vi b) { return vmaxq_s32(a, b); }
RL_VECTOR vi i_minimum(vi a, vi b) { return vminq_s32(a, b); }
RL_VECTOR vi i_rescale_high(vi x, vi m, vi n) {
    return vrshlq_s32(vshrq_n_s32(vqdmulhq_s32(x, m), 1), n);
}
RL_VECTOR vi i_from_floats(vf x) { return vcvtq_s32_f32(x); }
RL_VECTOR vf i_to_floats(vi x) { return vcvtq_f32_s32(x); }

RL_ROUTINE void q_dots_1(i32 *sums, const i8 *x, const i8 *w, idx depth, idx columns) {
    for (idx column = 0; column < columns; column += 4) {
        vi s[4] = {i_splat(0), i_splat(0), i_splat(0), i_splat(0)};
        for (idx k = 0; k < depth; k += 16) {
            const int8x16_t a = vld1q_s8(x + k);
            RL_UNROLL for (int i = 0; i < 4; i++, w += 16) {
                const int8x16_t b = vld1q_s8(w);
                s[i] = vpadalq_s16(s[i], vmull_s8(vget_low_s8(a), vget_low_s8(b)));
                s[i] = vpadalq_s16(s[i], vmull_high_s8(a, b));
            }
        }
        const vi totals = vpaddq_s32(vpaddq_s32(s[0], s[1]), vpaddq_s32(s[2], s[3]));
        i_write_i32(sums + column, i_add(i_read_i32(sums + column), totals));
    }
}

RL_ROUTINE void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx channels) {
    for (idx first = 0; first < channels; first += 8) {
        vi low = i_splat(0), high = low;
        for (idx tap = 0; tap < count; tap++, w += 8) {
            const int16x8_t products = vmull_s8(vld1_s8(taps[tap] + first), vld1_s8(w));
            low = vaddw_s16(low, vget_low_s16(products)), high = vaddw_high_s16(high, products);
        }
        i_write_i32(sums + first, low), i_write_i32(sums + first + 4, high);
    }
}

#endif
