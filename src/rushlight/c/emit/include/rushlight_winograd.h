/* The transforms of Winograd's F(2x2, 3x3), which takes 16 products where a 3 by 3 window takes 36.
 *
 * Along one axis, four inputs d become (d0 - d2, d1 + d2, d2 - d1, d1 - d3). Each is multiplied by
 * a transformed weight. The products m give two results, (m0 + m1 + m2, m1 - m2 - m3). Both steps
 * run down the rows of a square, and then along them. No result depends on an input that its
 * window does not cover.
 */
#ifndef RUSHLIGHT_WINOGRAD_H
#define RUSHLIGHT_WINOGRAD_H

/* Adds `sign` times four pixels of a second row to those of a first, and transforms the sums.
 * Bits 0 to 3 of `inside` say which pixels of the first row exist, and bits 4 to 7 of the second. */
RL_VECTOR void winograd_rows(f32 *restrict to, idx apart, idx channels, const f32 *image, idx first,
                             idx second, idx stride, float sign, int inside) {
    for (idx c = 0; c < channels; c += LANES) {
        vf d[4];
        RL_UNROLL for (int i = 0; i < 4; i++) {
            d[i] = inside >> i & 1 ? v_load(image + (first + i * stride + c)) : v_splat(0.0f);
            if (inside >> (4 + i) & 1)
                d[i] = v_fma(v_load(image + (second + i * stride + c)), v_splat(sign), d[i]);
        }
        v_store(to + c, v_subtract(d[0], d[2]));
        v_store(to + apart + c, v_add(d[1], d[2]));
        v_store(to + 2 * apart + c, v_subtract(d[2], d[1]));
        v_store(to + 3 * apart + c, v_subtract(d[1], d[3]));
    }
}

/* One row of the transformed square whose first input is at (y, x), which may be in the padding.
 * Its four places are `apart` floats from one another. */
RL_VECTOR void winograd_input(f32 *restrict to, idx apart, idx channels, idx row, const f32 *image,
                              idx height, idx width, idx y_stride, idx x_stride, idx y, idx x) {
    const idx upper = y + (row == 3 ? 1 : row), lower = y + (row < 2 ? 2 : 2 * row - 3);
    const idx first = upper * y_stride + x * x_stride, second = lower * y_stride + x * x_stride;
    const float sign = row == 1 ? 1.0f : -1.0f;
    const int rows = ((size_t)upper < (size_t)height) | ((size_t)lower < (size_t)height) << 4;
    if (rows == 0x11 && x >= 0 && x + 4 <= width) {
        winograd_rows(to, apart, channels, image, first, second, x_stride, sign, 0xff);
        return;
    }
    int pixels = 0;
    RL_UNROLL for (int i = 0; i < 4; i++) pixels |= ((size_t)(x + i) < (size_t)width) << i;
    winograd_rows(to, apart, channels, image, first, second, x_stride, sign, rows * pixels);
}

RL_VECTOR void winograd_add(f32 *to, vf x, float sign) { v_store(to, v_fma(x, v_splat(sign), v_load(to))); }

/* Adds one row of products to the results of `count` squares. `products` is by place, square and
 * column, and `sums` by square, pixel and column. Both have room for `squares` and for `columns`. */
RL_VECTOR void winograd_output(f32 *restrict sums, const f32 *restrict products, idx row, idx squares,
                               idx count, idx columns, idx used) {
    const idx apart = squares * columns;
    const float sign = row == 1 ? 1.0f : -1.0f;
    for (idx square = 0; square < count; square++, sums += 4 * columns, products += columns) {
        RL_UNROLL for (idx c = 0; c < used; c += LANES) {
            const vf m1 = v_load(products + apart + c), m2 = v_load(products + 2 * apart + c);
            const vf left = v_add(v_add(v_load(products + c), m1), m2);
            const vf right = v_subtract(v_subtract(m1, m2), v_load(products + 3 * apart + c));
            if (row < 3) winograd_add(sums + c, left, 1.0f), winograd_add(sums + columns + c, right, 1.0f);
            if (row > 0)
                winograd_add(sums + 2 * columns + c, left, sign), winograd_add(sums + 3 * columns + c, right, sign);
        }
    }
}

#endif
