/* Attention for a group of queries that share one mask, with a query in each lane.
 *
 * Each key and value is then read once for the group, and both products are tiles in registers.
 */
#ifndef RUSHLIGHT_ATTENTION_GROUP_H
#define RUSHLIGHT_ATTENTION_GROUP_H

#include "rushlight_attention.h"

#define GROUP (2 * LANES)
#define GROUP_ROWS 6    /* of a tile */
#define GROUP_WIDEST 128 /* query or value */

/* Adds to the rows `to[r]` the sum over `n` of `scalars[rows[r] + steps[n]] * lanes[n]`. */
RL_VECTOR void group_tile(float (*to)[GROUP], const f32 *scalars, const idx *rows, const idx *steps,
                          float (*lanes)[GROUP], idx count) {
    vf sums[GROUP_ROWS][2];
    RL_UNROLL for (int r = 0; r < GROUP_ROWS; r++) sums[r][0] = sums[r][1] = v_splat(0.0f);
    for (idx n = 0; n < count; n++) {
        const vf low = v_load(lanes[n]), high = v_load(lanes[n] + LANES);
        const f32 *const at = scalars + (steps ? steps[n] : n);
        RL_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
            const vf x = v_splat(at[rows[r]]);
            sums[r][0] = v_fma(x, low, sums[r][0]), sums[r][1] = v_fma(x, high, sums[r][1]);
        }
    }
    RL_UNROLL for (int r = 0; r < GROUP_ROWS; r++) { /* added last, for a smaller rounding error */
        v_store(to[r], v_add(v_load(to[r]), sums[r][0]));
        v_store(to[r] + LANES, v_add(v_load(to[r] + LANES), sums[r][1]));
    }
}

/* One block of the running softmax, for one vector of queries: scores become weights. */
RL_VECTOR void group_softmax(float (*scores)[GROUP], int count, float (*mixed)[GROUP], idx width,
                             float *top, float *total, int lane) {
    vf higher = v_load(top + lane);
    for (int i = 0; i < count; i++) higher = v_at_least(higher, v_load(scores[i] + lane));
    const vf kept = v_exp(v_subtract(v_load(top + lane), higher));
    vf sum = v_splat(0.0f);
    for (int i = 0; i < count; i++) {
        const vf power = v_exp(v_subtract(v_load(scores[i] + lane), higher));
        v_store(scores[i] + lane, power);
        sum = v_add(sum, power);
    }
    v_store(top + lane, higher), v_store(total + lane, v_fma(v_load(total + lane), kept, sum));
    for (idx e = 0; e < width; e++)
        v_store(mixed[e] + lane, v_multiply(v_load(mixed[e] + lane), kept));
}

/* As `attend`, for `queries` rows that are `query_stride` apart. */
RL_VECTOR void attend_in_groups(f32 *out, const f32 *query, idx query_stride, idx queries,
                                const f32 *keys, idx key_stride, idx depth, const f32 *values,
                                idx value_stride, idx width, const mask_row *mask, float scale) {
    enum { BLOCK = 10 * GROUP_ROWS };
    float asked[GROUP_WIDEST][GROUP], mixed[GROUP_WIDEST + GROUP_ROWS][GROUP];
    float scores[BLOCK][GROUP], top[GROUP], total[GROUP];
    idx key_at[BLOCK], value_at[BLOCK];

    for (idx first = 0; first < queries; first += GROUP) {
        const idx size = queries - first < GROUP ? queries - first : GROUP;
        for (idx q = 0; q < GROUP; q++) {
            const f32 *const row = query + (first + (q < size ? q : 0)) * query_stride;
            for (idx d = 0; d < depth; d++) asked[d][q] = row[d] * scale;
            top[q] = -0x1.fffffep127f, total[q] = 0.0f;
        }
        for (idx e = 0; e < width + GROUP_ROWS; e++)
            for (idx q = 0; q < GROUP; q++) mixed[e][q] = 0.0f;

        for (idx slot = mask->first; slot < mask->stop;) {
            int count = 0;
            for (; slot < mask->stop && count < BLOCK; slot++) {
                const vf bias = v_splat(mask->seen ? 0.0f : mask->bias[slot * mask->stride]);
                v_store(scores[count], bias), v_store(scores[count] + LANES, bias);
                key_at[count] = slot * key_stride, value_at[count] = slot * value_stride;
                count += !mask_hides(mask, slot);
            }
            for (int i = count; i % GROUP_ROWS; i++) { /* fills the last tile */
                v_store(scores[i], v_splat(0.0f)), v_store(scores[i] + LANES, v_splat(0.0f));
                key_at[i] = key_at[0];
            }
            for (int i = 0; i < count; i += GROUP_ROWS)
                group_tile(scores + i, keys, key_at + i, NULL, asked, depth);
            for (int lane = 0; lane < GROUP; lane += LANES)
                group_softmax(scores, count, mixed, width, top, total, lane);
            for (idx e = 0; e < width; e += GROUP_ROWS) {
                idx columns[GROUP_ROWS];
                for (idx r = 0; r < GROUP_ROWS; r++) columns[r] = e + r < width ? e + r : e;
                group_tile(mixed + e, values, columns, value_at, scores, count);
            }
        }
        for (idx q = 0; q < size; q++) {
            const float share = total[q] == 0.0f ? 0.0f : 1.0f / total[q];
            for (idx e = 0; e < width; e++) out[(first + q) * width + e] = mixed[e][q] * share;
        }
    }
}

#endif
