/* Integers for WebAssembly. rushlight_scalar_int8.h explains the products, and rushlight_codes.h
 * the vectors. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

typedef v128_t vi;

RL_VECTOR vi i_splat(int32_t x) { return wasm_i32x4_splat(x); }
RL_VECTOR vi i_read_i8(const i8 *p) { return widen_bytes(p); }
RL_VECTOR vi i_read_i16(const i16 *p) { return wasm_i32x4_load16x4(p); }
RL_VECTOR vi i_read_i32(const i32 *p) { return wasm_v128_load(p); }
RL_VECTOR void i_write_i8(i8 *p, vi x) {
    const v128_t halves = wasm_i16x8_narrow_i32x4(x, x);
    wasm_v128_store32_lane(p, wasm_i8x16_narrow_i16x8(halves, halves), 0);
}
RL_VECTOR void i_write_i16(i16 *p, vi x) { wasm_v128_store64_lane(p, wasm_i16x8_narrow_i32x4(x, x), 0); }
RL_VECTOR void i_write_i32(i32 *p, vi x) { wasm_v128_store(p, x); }
RL_VECTOR vi i_add(vi a, vi b) { return wasm_i32x4_add(a, b); }
RL_VECTOR vi i_subtract(vi a, vi b) { return wasm_i32x4_sub(a, b); }
RL_VECTOR vi i_multiply(vi a, vi b) { return wasm_i32x4_mul(a, b); }
RL_VECTOR vi i_maximum(vi a, vi b) { return wasm_i32x4_max(a, b); }
RL_VECTOR vi i_minimum(vi a, vi b) { return wasm_i32x4_min(a, b); }
RL_VECTOR vi i_from_floats(vf x) { return wasm_i32x4_trunc_sat_f32x4(x); }
RL_VECTOR vf i_to_floats(vi x) { return wasm_f32x4_convert_i32x4(x); }

/* The upper halves of (a * b + addend) * 2^doublings, computed in 64 bits. */
RL_VECTOR vi high_halves(vi a, vi b, int64_t addend, uint32_t doublings) {
    const v128_t low = wasm_i64x2_add(wasm_i64x2_extmul_low_i32x4(a, b), wasm_i64x2_splat(addend));
    const v128_t high = wasm_i64x2_add(wasm_i64x2_extmul_high_i32x4(a, b), wasm_i64x2_splat(addend));
    return wasm_i32x4_shuffle(wasm_i64x2_shl(low, doublings), wasm_i64x2_shl(high, doublings), 1, 3, 5, 7);
}

/* x / 2^-n, rounded half up, where n is negative. A shift takes one count for all lanes, so this
 * multiplies by -2^(32 + n), which an int32 can hold and a float's exponent provides. */
RL_VECTOR vi rounded_shift(vi x, vi n) {
    const vf power = wasm_i32x4_shl(i_add(n, i_splat(127 + 32)), 23);
    const vi factor = i_from_floats(v_negate(power));
    return wasm_i32x4_neg(high_halves(x, factor, INT32_MAX, 0));
}
RL_VECTOR vi i_rescale_high(vi x, vi m, vi n) { return rounded_shift(high_halves(x, m, 0, 0), n); }
RL_VECTOR vi i_rescale_high_twice(vi x, vi m, vi n) {
    const vi high = high_halves(x, m, 1 << 30, 1);
    return rounded_shift(i_add(high, wasm_i32x4_shr(high, 31)), n);
}

/* Writes one pixel's inputs as pairs of 16-bit numbers, after those of the pixels before it. */
RL_VECTOR void q_widen_1(i32 *pairs, idx pixel, const i8 *x, idx depth) {
    for (idx k = 0; k < depth; k += 8) i_write_i32(pairs + (pixel * depth + k) / 2, wasm_i16x8_load8x8(x + k));
}
#define q_widen_4 q_widen_1

/* int16 inputs are such pairs already, and take the same tiles. */
RL_VECTOR void q_widen16_1(i32 *pairs, idx pixel, const i16 *x, idx depth) {
    for (idx k = 0; k < depth; k += 8) i_write_i32(pairs + (pixel * depth + k) / 2, wasm_v128_load(x + k));
}
#define q_widen16_4 q_widen16_1
#define q_dots16_1 q_dots_1
#define q_dots16_4 q_dots_4

RL_VECTOR void q_dots(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns, int pixels) {
    for (const i32 *end = sums + columns; sums < end; sums += 8) {
        vi low[4], high[4];
        RL_UNROLL for (int p = 0; p < pixels; p++)
            low[p] = i_read_i32(sums + p * RL_BLOCK), high[p] = i_read_i32(sums + p * RL_BLOCK + 4);
        /* Unrolled, the engine would make all the loads first, and run out of registers. */
        RL_ROLLED for (idx k = 0; k < depth / 2; k++, w += 16) {
            const vi a = wasm_i16x8_load8x8(w), b = wasm_i16x8_load8x8(w + 8);
            RL_UNROLL for (int p = 0; p < pixels; p++) {
                const vi x = wasm_v128_load32_splat(pairs + p * (depth / 2) + k);
                low[p] = i_add(low[p], wasm_i32x4_dot_i16x8(x, a));
                high[p] = i_add(high[p], wasm_i32x4_dot_i16x8(x, b));
            }
        }
        RL_UNROLL for (int p = 0; p < pixels; p++)
            i_write_i32(sums + p * RL_BLOCK, low[p]), i_write_i32(sums + p * RL_BLOCK + 4, high[p]);
    }
}

RL_ROUTINE void q_dots_1(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns) {
    q_dots(sums, pairs, w, depth, columns, 1);
}

RL_ROUTINE void q_dots_4(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns) {
    q_dots(sums, pairs, w, depth, columns, 4);
}

RL_ROUTINE void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx channels) {
    for (idx first = 0; first < channels; first += 8) {
        vi low = i_splat(0), high = low;
        for (idx tap = 0; tap < count; tap++, w += 8) {
            const v128_t products = wasm_i16x8_mul(wasm_i16x8_load8x8(taps[tap] + first), wasm_i16x8_load8x8(w));
            low = i_add(low, wasm_i32x4_extend_low_i16x8(products));
            high = i_add(high, wasm_i32x4_extend_high_i16x8(products));
        }
        i_write_i32(sums + first, low), i_write_i32(sums + first + 4, high);
    }
}

#endif
