/* Attention for many queries, in tiles. A group of queries lies in the lanes of a few vectors, so
 * both products are tiles in registers.
 *
 * Slots go in blocks with a running softmax, so no matrix of scores is ever whole. Several groups
 * take each block in turn, while its keys and values are in the cache.
 */
#ifndef RUSHLIGHT_ATTENTION_GROUP_H
#define RUSHLIGHT_ATTENTION_GROUP_H

#include "rushlight_attention.h"

#define GROUP_VECTORS (LANES < 16 ? 2 : 4) /* the most: a call may ask for fewer `vectors` */
#define GROUP (GROUP_VECTORS * LANES)
#define GROUP_ROWS 6                 /* of a tile */
#define GROUP_SLOTS (11 * GROUP_ROWS) /* of a block */
#define GROUP_QUERIES 64             /* the most in one call */

#if defined(RL_GNU_C) /* or GCC works each row's address out again on every step */
#define RL_OPAQUE(pointer) __asm__("" : "+r"(pointer))
#else
#define RL_OPAQUE(pointer) (void)0
#endif

typedef f32 group_row[GROUP]; /* a number for each query */

typedef struct {
    mask_row mask;              /* of its first query, but with the slots that any query can see */
    idx plain_first, plain_stop; /* all its queries see these slots, and with no bias */
    idx size;
    group_row *asked, *mixed, top, total;
} query_group;

/* The mask of the query that is `offset` elements further on. */
RL_INLINE mask_row mask_moved(const mask_row *mask, idx offset, idx slots) {
    return mask_of(mask->seen ? mask->seen + offset : NULL, mask->seen ? NULL : mask->bias + offset,
                   mask->stride, slots);
}

RL_INLINE float mask_bias(const mask_row *mask, idx at) {
    return mask->seen ? (mask->seen[at] ? 0.0f : -RL_INFINITY) : mask->bias[at];
}

/* The first slot from `slot` on that is hidden or has a bias. */
RL_INLINE idx mask_plain_until(const mask_row *mask, idx slot) {
    const idx run = mask->seen ? 8 : 2;
    if (!mask->stride) return mask_bias(mask, 0) == 0.0f ? mask->stop : slot;
    for (uint64_t word; mask->stride == 1 && slot + run <= mask->stop; slot += run) {
        copy_bytes(&word, mask->seen ? mask->seen + slot : (const u8 *)(mask->bias + slot), 8);
        if (word != (mask->seen ? 0x0101010101010101u : 0)) break;
    }
    while (slot < mask->stop && mask_bias(mask, slot * mask->stride) == 0.0f) slot++;
    return slot;
}

RL_INLINE void group_find_slots(query_group *group, idx mask_stride, idx slots) {
    group->plain_first = 0, group->plain_stop = slots;
    for (idx q = 0; q < (mask_stride ? group->size : 1); q++) {
        mask_row row = q ? mask_moved(&group->mask, q * mask_stride, slots) : group->mask;
        while (row.first < row.stop && mask_hides(&row, row.first)) row.first++;
        group->plain_first = idx_maximum(group->plain_first, row.first);
        group->plain_stop = idx_minimum(group->plain_stop, mask_plain_until(&row, row.first));
        group->mask.first = idx_minimum(group->mask.first, row.first);
        group->mask.stop = idx_maximum(group->mask.stop, row.stop);
    }
}

RL_VECTOR void group_fill(f32 *row, float x, int vectors) {
    RL_UNROLL for (int v = 0; v < vectors; v++) v_store(row + v * LANES, v_splat(x));
}

/* Sets each query's bias for a slot. False if none of them sees it. */
RL_VECTOR int group_bias(f32 *to, const query_group *group, idx mask_stride, idx slot, int vectors) {
    const int plain = slot >= group->plain_first && slot < group->plain_stop;
    const idx at = slot * group->mask.stride;
    int seen = 0;
    if (plain || !mask_stride) {
        const float bias = plain ? 0.0f : mask_bias(&group->mask, at);
        group_fill(to, bias, vectors);
        return bias != -RL_INFINITY;
    }
    for (idx q = 0; q < vectors * LANES; q++) {
        to[q] = mask_bias(&group->mask, at + idx_minimum(q, group->size - 1) * mask_stride);
        seen |= to[q] != -RL_INFINITY;
    }
    return seen;
}

/* For `count` rows: to[r] = to[r] * kept + the sum over n of scalars[rows[r] + steps[n]] * lanes[n].
 * With `rows`, a null `kept` stands for zero and any other for one. Null offsets count up from zero.
 * The sum is added last, for a smaller rounding error. Meanwhile
 * it asks for one cache line of each row that the next product reads. */
RL_VECTOR void group_tile(group_row *to, const f32 *kept, int count, const f32 *scalars,
                          const idx *rows, const idx *steps, group_row *lanes, idx length,
                          int vectors, const f32 *next, idx next_offset, idx next_stride) {
    vf sums[GROUP_ROWS][GROUP_VECTORS], held[GROUP_VECTORS];
    const f32 *from[GROUP_ROWS];
    RL_UNROLL for (int r = 0; r < count; r++) {
        from[r] = scalars + (rows ? rows[r] : r);
        if (rows) RL_OPAQUE(from[r]);
        RL_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(0.0f);
    }
    _Pragma("GCC unroll 2") for (idx n = 0; n < length; n++) {
        prefetch(next, 4 * (next_offset + n * next_stride));
        RL_UNROLL for (int v = 0; v < vectors; v++) held[v] = v_load(lanes[n] + v * LANES);
        const idx step = rows ? n : steps[n];
        RL_UNROLL for (int r = 0; r < count; r++) {
            const vf x = v_splat(from[r][step]);
            RL_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_fma(x, held[v], sums[r][v]);
        }
    }
    RL_UNROLL for (int r = 0; r < count; r++) {
        RL_UNROLL for (int v = 0; v < vectors; v++) {
            f32 *const at = to[r] + v * LANES;
            const vf sum = sums[r][v];
            v_store(at, !rows ? v_fma(v_load(at), v_load(kept + v * LANES), sum) : kept ? v_add(v_load(at), sum) : sum);
        }
    }
}

/* exp(x) for an x that is not positive. It is zero below about 2^-126. */
RL_VECTOR vf v_exp_of_negative(vf x) {
    x = v_at_least(x, v_splat(-88.0f));
    const vf rounded = v_fma(x, v_splat(1.44269504f), v_splat(RL_ROUNDER));
    const vf rest = v_fma(x, v_splat(1.44269504f), v_subtract(v_splat(RL_ROUNDER), rounded));
    vf power = v_horner(v_horner(v_splat(0.00132647355f), rest, 0.00967151765f), rest, 0.0555073395f); /* 2^rest */
    power = v_horner(v_horner(v_horner(power, rest, 0.240222424f), rest, 0.693147004f), rest, 1.0f);
    return v_multiply(power, v_into_exponent(rounded));
}

/* One block of the running softmax: scores become weights, and earlier sums shrink by `kept`. */
RL_VECTOR void group_softmax(query_group *group, group_row *scores, int count, f32 *kept, int vectors) {
    vf tops[GROUP_VECTORS], sums[GROUP_VECTORS];
    RL_UNROLL for (int v = 0; v < vectors; v++) tops[v] = v_load(group->top + v * LANES), sums[v] = v_splat(0.0f);
    for (int i = 0; i < count; i++) {
        RL_UNROLL for (int v = 0; v < vectors; v++) tops[v] = v_at_least(tops[v], v_load(scores[i] + v * LANES));
    }
    for (int i = 0; i < count; i++) {
        RL_UNROLL for (int v = 0; v < vectors; v++) {
            const vf power = v_exp_of_negative(v_subtract(v_load(scores[i] + v * LANES), tops[v]));
            v_store(scores[i] + v * LANES, power);
            sums[v] = v_add(sums[v], power);
        }
    }
    RL_UNROLL for (int v = 0; v < vectors; v++) {
        f32 *const top = group->top + v * LANES, *const total = group->total + v * LANES;
        const vf shrink = v_exp_of_negative(v_subtract(v_load(top), tops[v]));
        v_store(top, tops[v]), v_store(kept + v * LANES, shrink);
        v_store(total, v_fma(v_load(total), shrink, sums[v]));
    }
}

/* As `attend`, for up to GROUP_QUERIES queries. Their rows are `query_stride` apart, and those of
 * their masks `mask_stride`. `room` has depth + width floats for each query of whole groups. */
RL_VECTOR void attend_in_groups(f32 *out, const f32 *query, idx query_stride, idx queries,
                                const f32 *keys, idx key_stride, idx depth, const f32 *values,
                                idx value_stride, idx width, const mask_row *mask, float scale,
                                float empty, idx mask_stride, idx slots, f32 *room, int vectors) {
    query_group groups[GROUP_QUERIES / GROUP], *const end = groups + (queries + GROUP - 1) / GROUP;
    RL_ALIGNED group_row scores[GROUP_SLOTS], kept;
    idx key_at[GROUP_SLOTS], value_at[GROUP_SLOTS], first = slots, stop = 0;

    for (query_group *group = groups; group < end; group++) {
        const idx start = (group - groups) * GROUP;
        group->size = idx_minimum(queries - start, GROUP);
        group->asked = (group_row *)room + (group - groups) * (depth + width);
        group->mixed = group->asked + depth;
        group->mask = start && mask_stride ? mask_moved(mask, start * mask_stride, slots) : *mask;
        group_find_slots(group, mask_stride, slots);
        first = idx_minimum(first, group->mask.first), stop = idx_maximum(stop, group->mask.stop);
        for (idx q = 0; q < vectors * LANES; q++) {
            const f32 *const row = query + (start + idx_minimum(q, group->size - 1)) * query_stride;
            for (idx d = 0; d < depth; d++) group->asked[d][q] = row[d] * scale;
            group->top[q] = -0x1.fffffep127f, group->total[q] = 0.0f;
        }
        for (idx e = 0; e < width; e++) group_fill(group->mixed[e], 0.0f, vectors);
    }

    for (idx block = first; block < stop; block += GROUP_SLOTS) {
        for (query_group *group = groups; group < end; group++) {
            const idx last = idx_minimum(block + GROUP_SLOTS, group->mask.stop);
            int count = 0;
            const int plain = block >= group->plain_first && last <= group->plain_stop;
            for (idx slot = idx_maximum(block, group->mask.first); slot < last; slot++) {
                key_at[count] = slot * key_stride, value_at[count] = slot * value_stride;
                count += plain || group_bias(scores[count], group, mask_stride, slot, vectors);
            }
            if (!count) continue;
            for (int i = count; i % GROUP_ROWS; i++) { /* fills the last tile */
                group_fill(scores[i], 0.0f, vectors);
                key_at[i] = key_at[0];
            }
            for (int i = 0; i < count; i += GROUP_ROWS)
                group_tile(scores + i, plain ? NULL : kept, GROUP_ROWS, keys, key_at + i, NULL, group->asked, depth,
                           vectors, values, value_at[0] + i * width / GROUP_SLOTS, value_stride);
            group_softmax(group, scores, count, kept, vectors);
            const idx whole = width - width % GROUP_ROWS, next = last * key_stride;
            for (idx e = 0; e < whole; e += GROUP_ROWS)
                group_tile(group->mixed + e, kept, GROUP_ROWS, values + e, NULL, value_at, scores, count,
                           vectors, keys, next + e * depth / width, key_stride);
            if (whole < width)
                group_tile(group->mixed + whole, kept, (int)(width - whole), values + whole, NULL,
                           value_at, scores, count, vectors, keys, next + depth - 1, key_stride);
        }
    }

    for (idx q = 0; q < queries; q++) {
        const query_group *const group = groups + q / GROUP;
        const float total = group->total[q % GROUP], share = total == 0.0f ? empty : 1.0f / total;
        f32 *const row = out + q * width;
        vf zeros = v_splat(0.0f); /* or NaN, once anything is not finite */
        for (idx e = 0; e < width; e++) row[e] = group->mixed[e][q % GROUP] * share;
        if (!mask_stride) continue;
        for (idx e = 0; e < width; e += LANES)
            zeros = v_fma(v_load_up_to(row + e, width - e), v_splat(0.0f), zeros);
        if (v_sum(zeros) != 0.0f) { /* which may come from a slot that only other queries see */
            const mask_row own = mask_moved(mask, q * mask_stride, slots);
            attend(row, query + q * query_stride, keys, key_stride, depth, values, value_stride, width,
                   &own, scale, empty, 0, 0, 0.0f);
        }
    }
}

#endif
