/* Attention for one query. It never reads a hidden slot, so its time follows the filled length.
 *
 * Slots go in blocks with a running softmax, so it needs no memory that grows with the cache.
 */
#ifndef RUSHLIGHT_ATTENTION_H
#define RUSHLIGHT_ATTENTION_H

#define ATTENTION_BLOCK 64
#define ATTENTION_VECTORS 8

/* One row of a mask: bools or floats, `stride` apart. Only `first` up to `stop` can be seen. */
typedef struct {
    const b8 *seen;
    const f32 *bias;
    idx stride, first, stop;
} mask_row;

RL_INLINE int mask_hides(const mask_row *mask, idx slot) {
    return mask->seen ? !mask->seen[slot * mask->stride]
                      : mask->bias[slot * mask->stride] == -RL_INFINITY;
}

/* Whether the mask's 32 bytes from `slot` on are all hidden slots. */
RL_INLINE int mask_hides_run(const mask_row *mask, idx slot) {
    const uint64_t hidden = mask->seen ? 0 : 0xff800000ff800000u;
    uint64_t a, b, c, d;
    const u8 *bytes = mask->seen ? mask->seen + slot : (const u8 *)(mask->bias + slot);
    copy_bytes(&a, bytes, 8), copy_bytes(&b, bytes + 8, 8);
    copy_bytes(&c, bytes + 16, 8), copy_bytes(&d, bytes + 24, 8);
    return !((a ^ hidden) | (b ^ hidden) | (c ^ hidden) | (d ^ hidden));
}

RL_INLINE mask_row mask_of(const b8 *seen, const f32 *bias, idx stride, idx slots) {
    mask_row mask = {seen, bias, stride, 0, slots};
    const idx run = seen ? 32 : 8;
    if (stride == 1 && slots >= run) {
        while (mask.stop >= run && mask_hides_run(&mask, mask.stop - run)) mask.stop -= run;
        while (mask.first + run <= mask.stop && mask_hides_run(&mask, mask.first)) mask.first += run;
    }
    while (mask.stop > mask.first && mask_hides(&mask, mask.stop - 1)) mask.stop--;
    return mask;
}

RL_VECTOR vf v_load_up_to(const f32 *p, idx count) {
    return count >= LANES ? v_load(p) : v_load_part(p, (int)count);
}

/* Up to `count` elements of keys or values, from `at` on. They are floats, or else int8 `codes`. */
RL_VECTOR vf attention_load(const void *rows, int codes, idx at, idx count) {
    i8 part[LANES] = {0};
    if (!codes) return v_load_up_to((const f32 *)rows + at, count);
    if (count >= LANES) return v_load_i8((const i8 *)rows + at);
    copy_bytes(part, (const i8 *)rows + at, (size_t)count);
    return v_load_i8(part);
}

/* Scores for LANES slots. */
RL_VECTOR vf attention_scores(const f32 *query, const void *keys, int codes, idx key_stride, idx depth,
                              const int32_t *slots) {
    vf sums[LANES];
    RL_UNROLL for (int i = 0; i < LANES; i++) sums[i] = v_splat(0.0f);
    for (idx d = 0; d + LANES <= depth; d += LANES) {
        const vf q = v_load(query + d);
        RL_UNROLL for (int i = 0; i < LANES; i++)
            sums[i] = v_fma(q, attention_load(keys, codes, slots[i] * key_stride + d, LANES), sums[i]);
    }
    if (depth % LANES) {
        const int rest = (int)(depth % LANES);
        const vf q = v_load_part(query + depth - rest, rest);
        RL_UNROLL for (int i = 0; i < LANES; i++)
            sums[i] = v_fma(q, attention_load(keys, codes, slots[i] * key_stride + depth - rest, rest), sums[i]);
    }
    return v_sums(sums);
}

/* out = out * kept + the weighted values, for at most ATTENTION_VECTORS vectors from `first` on.
 * The block is summed on its own, so that rounding errors do not grow with the slots before it. */
RL_VECTOR void attention_mix(f32 *out, float kept, const void *values, int codes, idx value_stride,
                             idx first, idx width, const int32_t *slots, const float *weights, int count) {
    vf sums[ATTENTION_VECTORS];
    out += first;
    RL_UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) sums[v] = v_splat(0.0f);
    for (int i = 0; i < count; i++) {
        const idx row = slots[i] * value_stride + first;
        const vf weight = v_splat(weights[i]);
        RL_UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
            if (v * LANES < width)
                sums[v] = v_fma(weight, attention_load(values, codes, row + v * LANES, width - v * LANES), sums[v]);
    }
    RL_UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
        const idx left = width - v * LANES;
        if (left <= 0) continue;
        const vf mixed = v_fma(v_load_up_to(out + v * LANES, left), v_splat(kept), sums[v]);
        if (left >= LANES)
            v_store(out + v * LANES, mixed);
        else
            v_store_part(out + v * LANES, mixed, (int)left);
    }
}

/* A query that sees nothing gives `empty`, which is zero or NaN. */
RL_VECTOR void attend(f32 *out, const f32 *query, const void *keys, idx key_stride, idx depth,
                      const void *values, idx value_stride, idx width, const mask_row *mask,
                      float scale, float empty, int key_codes, int value_codes, float zero_point) {
    const idx chunk = ATTENTION_VECTORS * LANES, whole = width - width % chunk;
    int32_t slots[ATTENTION_BLOCK + LANES];
    float scores[ATTENTION_BLOCK + LANES];
    float top = -0x1.fffffep127f, total = 0.0f;
    for (idx e = 0; e < width; e++) out[e] = 0.0f;

    for (idx slot = mask->first; slot < mask->stop;) {
        const idx stop = slot + ATTENTION_BLOCK < mask->stop ? slot + ATTENTION_BLOCK : mask->stop;
        int count = 0;
        for (; slot < stop; slot++) {
            slots[count] = (int32_t)slot;
            count += !mask_hides(mask, slot);
        }
        if (!count) continue;
        for (int i = 0; i < LANES; i++) slots[count + i] = slots[0]; /* fills the last vector */

        vf tops = v_splat(top), sums = v_splat(0.0f);
        for (int i = 0; i < count; i += LANES) {
            vf score = v_multiply(attention_scores(query, keys, key_codes, key_stride, depth, slots + i),
                                  v_splat(scale));
            if (!mask->seen) {
                for (int j = i; j < i + LANES; j++) scores[j] = mask->bias[slots[j] * mask->stride];
                score = v_add(score, v_load(scores + i));
            }
            v_store(scores + i, score);
            tops = v_maximum(tops, score);
        }
        const float higher = v_largest(tops), kept = v_first(v_exp(v_splat(top - higher)));
        for (int i = 0; i < count; i += LANES) {
            const vf power = v_exp(v_subtract(v_load(scores + i), v_splat(higher)));
            v_store(scores + i, power);
            sums = v_add(sums, v_keep(power, count - i, 0.0f));
        }
        top = higher, total = total * kept + v_sum(sums);

        for (idx e = 0; e < whole; e += chunk)
            attention_mix(out, kept, values, value_codes, value_stride, e, chunk, slots, scores, count);
        if (whole < width)
            attention_mix(out, kept, values, value_codes, value_stride, whole, width - whole, slots,
                          scores, count);
    }
    const float share = total == 0.0f ? empty : 1.0f / total;
    for (idx e = 0; e < width; e++) out[e] = out[e] * share - (total == 0.0f ? 0.0f : zero_point);
}

#endif
