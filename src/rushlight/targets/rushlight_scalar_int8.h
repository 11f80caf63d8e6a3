/* Products of int8 codes, in portable C99. Every target has these, and gives the same bits. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

/* Adds the products of one pixel's `depth` inputs to the sums of `columns` columns.
 *
 * Depth and columns are multiples of the tile's, and the weights lie in the order of reading.
 * A tile of several pixels has its rows of sums RL_BLOCK apart.
 */
RL_ROUTINE void q_dots_1(i32 *sums, const i8 *x, const i8 *w, idx depth, idx columns) {
    for (idx column = 0; column < columns; column += 4) {
        int32_t s[4] = {0};
        for (idx k = 0; k < depth; k += 16, w += 64)
            for (int i = 0; i < 16; i++) {
                const int16_t input = x[k + i];
                s[0] += input * w[i], s[1] += input * w[16 + i];
                s[2] += input * w[32 + i], s[3] += input * w[48 + i];
            }
        for (int i = 0; i < 4; i++) sums[column + i] += s[i];
    }
}

/* The same for int16 inputs. */
RL_ROUTINE void q_dots16_1(i32 *sums, const i16 *x, const i8 *w, idx depth, idx columns) {
    for (idx column = 0; column < columns; column += 4) {
        int32_t s[4] = {0};
        for (idx k = 0; k < depth; k += 16, w += 64)
            for (int i = 0; i < 16; i++) {
                const int32_t input = x[k + i];
                s[0] += input * w[i], s[1] += input * w[16 + i];
                s[2] += input * w[32 + i], s[3] += input * w[48 + i];
            }
        for (int i = 0; i < 4; i++) sums[column + i] += s[i];
    }
}

/* Sets each channel's sum over `count` taps. Channels come in whole groups, here of 16. */
RL_ROUTINE void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx channels) {
    for (idx first = 0; first < channels; first += 16) {
        int32_t s[16] = {0};
        for (idx tap = 0; tap < count; tap++, w += 16)
            for (int i = 0; i < 16; i++) s[i] += taps[tap][first + i] * w[i];
        copy_bytes(sums + first, s, sizeof s);
    }
}

#endif
