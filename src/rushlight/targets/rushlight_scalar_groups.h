/* Products with weights in groups, in portable C99. c/weights/grouped_panels.py has their layout.
 *
 * Each routine takes one block of `depth` inputs, which is 8, 16 or 32, from each of up to four
 * pixels, and adds to the sums of 16 columns. A column's weight is `(code - offset) * scale`, where
 * the code is unsigned and has 4 or 8 `bits`.
 */
#ifndef RUSHLIGHT_GROUPS_H
#define RUSHLIGHT_GROUPS_H

/* The code of a column for input `k`. */
RL_INLINE int32_t g_code(const u8 *w, int bits, int k, int column) {
    uint32_t word;
    copy_bytes(&word, w + 64 * (k * bits / 32) + 4 * column, sizeof word);
    return (int32_t)(word >> (8 * (k % 4) + k / 4 * bits % 8)) & ((1 << bits) - 1);
}

RL_VECTOR void g_add_floats(f32 *sums, int pixels, idx block, int depth, const u8 *w, int bits,
                            const f32 *scales, const f32 *offsets, const f32 *const *x) {
    float dots[4][16];
    for (int p = 0; p < pixels; p++)
        for (int c = 0; c < 16; c++) dots[p][c] = 0;
    for (int k = 0; k < depth; k++) {
        float steps[16];
        for (int c = 0; c < 16; c++) steps[c] = (float)g_code(w, bits, k, c) - offsets[c];
        RL_UNROLL for (int p = 0; p < pixels; p++) {
            const vf input = v_splat(x[p][block * depth + k]);
            for (int c = 0; c < 16; c += LANES)
                v_store(dots[p] + c, v_fma(input, v_load(steps + c), v_load(dots[p] + c)));
        }
    }
    for (int p = 0; p < pixels; p++)
        for (int c = 0; c < 16; c++) sums[16 * p + c] += dots[p][c] * scales[c];
}

/* The inputs are int8 codes. Each block of them has a scale in `steps` and its sum in `totals`.
 *
 * Every target rounds in the same three places, and so gives the same bits: the product of the
 * scales, its product with the exact integer, and the addition.
 */
RL_VECTOR void g_add_codes(f32 *sums, int pixels, idx block, int depth, const u8 *w, int bits,
                           const f32 *scales, const f32 *offsets, const i8 *const *x,
                           const f32 *const *steps, const f32 *const *totals) {
    int32_t dots[4][16];
    for (int p = 0; p < pixels; p++)
        for (int c = 0; c < 16; c++) dots[p][c] = 0;
    for (int k = 0; k < depth; k++) {
        int16_t codes[16];
        for (int c = 0; c < 16; c++) codes[c] = (int16_t)g_code(w, bits, k, c);
        RL_UNROLL for (int p = 0; p < pixels; p++) {
            const int16_t input = x[p][block * depth + k];
            for (int c = 0; c < 16; c++) dots[p][c] += input * codes[c];
        }
    }
    for (int p = 0; p < pixels; p++)
        for (int c = 0; c < 16; c++) {
            const float exact = (float)dots[p][c] - offsets[c] * totals[p][block];
            const float scale = scales[c] * steps[p][block];
            const float term = exact * scale;
            sums[16 * p + c] += term;
        }
}

#endif
