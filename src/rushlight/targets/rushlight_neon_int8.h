/* Integers for 64-bit Arm. rushlight_scalar_int8.h explains the products, and rushlight_codes.h
 * the vectors. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

typedef int32x4_t vi;

RL_VECTOR vi i_splat(int32_t x) { return vdupq_n_s32(x); }
RL_VECTOR vi i_read_i8(const i8 *p) { return widen_bytes(p); }
RL_VECTOR vi i_read_i16(const i16 *p) { return vmovl_s16(vld1_s16(p)); }
RL_VECTOR vi i_read_i32(const i32 *p) { return vld1q_s32(p); }
RL_VECTOR void i_write_i8(i8 *p, vi x) {
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    copy_bytes(p, &bytes, 4);
}
RL_VECTOR void i_write_i16(i16 *p, vi x) { vst1_s16(p, vmovn_s32(x)); }
RL_VECTOR void i_write_i32(i32 *p, vi x) { vst1q_s32(p, x); }
RL_VECTOR vi i_add(vi a, vi b) { return (vi)vaddq_u32((uint32x4_t)a, (uint32x4_t)b); }
RL_VECTOR vi i_subtract(vi a, vi b) { return (vi)vsubq_u32((uint32x4_t)a, (uint32x4_t)b); }
RL_VECTOR vi i_multiply(vi a, vi b) { return (vi)vmulq_u32((uint32x4_t)a, (uint32x4_t)b); }
RL_VECTOR vi i_maximum(vi a, vi b) { return vmaxq_s32(a, b); }
RL_VECTOR vi i_minimum(vi a, vi b) { return vminq_s32(a, b); }
RL_VECTOR vi i_rescale_high(vi x, vi m, vi n) {
    return vrshlq_s32(vshrq_n_s32(vqdmulhq_s32(x, m), 1), n);
}
RL_VECTOR vi i_rescale_high_twice(vi x, vi m, vi n) {
    const vi high = vqrdmulhq_s32(x, m);
    return vrshlq_s32(vsraq_n_s32(high, high, 31), n);
}
RL_VECTOR vi i_from_floats(vf x) { return vcvtq_s32_f32(x); }
RL_VECTOR vf i_to_floats(vi x) { return vcvtq_f32_s32(x); }

#ifndef RL_DOTS
#define RL_DOTS
/* Adds the sixteen products to the lanes, each to any one. */
RL_VECTOR vi q_dot(vi sums, int8x16_t a, int8x16_t b) {
    return vpadalq_s16(vpadalq_s16(sums, vmull_s8(vget_low_s8(a), vget_low_s8(b))), vmull_high_s8(a, b));
}
#endif

/* Copies one pixel's inputs after those of the pixels before it. They stay bytes. */
RL_VECTOR void q_widen_4(i32 *rows, idx pixel, const i8 *x, idx depth) {
    for (idx k = 0; k < depth; k += 16) vst1q_s8((int8_t *)rows + pixel * depth + k, vld1q_s8(x + k));
}

RL_VECTOR RL_DOTS void q_dots(i32 *sums, const i8 *x, const i8 *w, idx depth, idx columns, int pixels) {
    for (idx column = 0; column < columns; column += 4) {
        vi s[4][4];
        RL_UNROLL for (int p = 0; p < pixels; p++) s[p][0] = s[p][1] = s[p][2] = s[p][3] = vdupq_n_s32(0);
        for (idx k = 0; k < depth; k += 16, w += 64) {
            RL_UNROLL for (int p = 0; p < pixels; p++) {
                const int8x16_t a = vld1q_s8(x + p * depth + k);
                RL_UNROLL for (int i = 0; i < 4; i++) s[p][i] = q_dot(s[p][i], a, vld1q_s8(w + 16 * i));
            }
        }
        RL_UNROLL for (int p = 0; p < pixels; p++) {
            const vi totals = vpaddq_s32(vpaddq_s32(s[p][0], s[p][1]), vpaddq_s32(s[p][2], s[p][3]));
            i32 *const to = sums + p * RL_BLOCK + column;
            i_write_i32(to, i_add(i_read_i32(to), totals));
        }
    }
}

RL_ROUTINE RL_DOTS void q_dots_1(i32 *sums, const i8 *x, const i8 *w, idx depth, idx columns) {
    q_dots(sums, x, w, depth, columns, 1);
}

RL_ROUTINE RL_DOTS void q_dots_4(i32 *sums, const i32 *rows, const i8 *w, idx depth, idx columns) {
    q_dots(sums, (const i8 *)rows, w, depth, columns, 4);
}

RL_VECTOR void q_widen16_4(i32 *rows, idx pixel, const i16 *x, idx depth) {
    for (idx k = 0; k < depth; k += 8) vst1q_s16((int16_t *)rows + pixel * depth + k, vld1q_s16(x + k));
}

RL_ROUTINE void q_dots16_1(i32 *sums, const i16 *x, const i8 *w, idx depth, idx columns) {
    for (idx column = 0; column < columns; column += 4) {
        vi s[4] = {i_splat(0), i_splat(0), i_splat(0), i_splat(0)};
        for (idx k = 0; k < depth; k += 16, w += 64) {
            RL_UNROLL for (int i = 0; i < 8; i++) {
                const int16x8_t a = vld1q_s16(x + k + i % 2 * 8), b = vmovl_s8(vld1_s8(w + 8 * i));
                s[i / 2] = vmlal_high_s16(vmlal_s16(s[i / 2], vget_low_s16(a), vget_low_s16(b)), a, b);
            }
        }
        const vi totals = vpaddq_s32(vpaddq_s32(s[0], s[1]), vpaddq_s32(s[2], s[3]));
        i_write_i32(sums + column, i_add(i_read_i32(sums + column), totals));
    }
}

RL_ROUTINE void q_dots16_4(i32 *sums, const i32 *rows, const i8 *w, idx depth, idx columns) {
    for (idx p = 0; p < 4; p++) q_dots16_1(sums + p * RL_BLOCK, (const i16 *)rows + p * depth, w, depth, columns);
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
