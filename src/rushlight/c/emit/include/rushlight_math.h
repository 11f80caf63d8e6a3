/* Transcendental functions and lane helpers, written once over any target's vector header.
 *
 * The polynomials are minimax fits. Each function keeps NaN and has its limits at infinity.
 */
#ifndef RUSHLIGHT_MATH_H
#define RUSHLIGHT_MATH_H

#define RL_KERNEL static RL_APART RL_TARGET RL_SECTION
#define RL_SMALL_KERNEL static inline RL_TARGET RL_SECTION
#define RL_ROUTINE static RL_UNUSED RL_TARGET RL_SECTION
#if defined(RL_GNU_C) && LANES >= 8 /* so that no vector of an array straddles two cache lines */
#define RL_ALIGNED __attribute__((aligned(4 * LANES)))
#else
#define RL_ALIGNED
#endif
#define RL_BLOCK 64 /* the most columns whose int32 sums are held at once */

/* Adding this rounds a float to an integer, and leaves its exponent field in the low bits. */
#define RL_ROUNDER (0x1.8p23f + 127.0f)

RL_VECTOR vf v_clamp(vf x, float low, float high) {
    return v_at_most(v_at_least(x, v_splat(low)), v_splat(high));
}

RL_VECTOR vf v_horner(vf sum, vf x, float coefficient) {
    return v_fma(sum, x, v_splat(coefficient));
}

RL_VECTOR vf m_to_floats(vm mask) { return v_select(mask, v_splat(1.0f), v_splat(0.0f)); }
RL_VECTOR vm m_from_floats(vf x) { return v_less(v_splat(0.0f), x); }

/* True in the first `count` lanes. */
RL_VECTOR vm m_below(idx count) {
#if LANES > 8
    static const float lane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#else
    static const float lane[] = {0, 1, 2, 3, 4, 5, 6, 7};
#endif
    return v_less(v_load(lane), v_splat((float)count));
}

RL_VECTOR vf v_keep(vf x, int count, float fill) { return v_select(m_below(count), x, v_splat(fill)); }

RL_VECTOR void v_clear(f32 *p, idx count) {
    const vf zeros = v_splat(0.0f);
    for (idx i = 0; i + LANES <= count; i += LANES) v_store(p + i, zeros);
    if (count % LANES) v_store_part(p + count - count % LANES, zeros, (int)(count % LANES));
}

/* `count` elements that lie `stride` apart. */
#ifndef RL_HAS_STRIDED_LOADS
RL_VECTOR vf v_load_strided(const f32 *p, idx stride, int count) {
    float lanes[LANES];
    RL_UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i < count ? p[i * stride] : 0.0f;
    return v_load(lanes);
}
#endif

/* `count` elements of a ring of `length`, from `start` on. */
RL_VECTOR vf v_load_ring(const f32 *ring, idx start, idx length, int count) {
    float lanes[LANES] = {0};
    if (start + count <= length) return v_load_part(ring + start, count);
    for (int i = 0; i < count; i++) lanes[i] = ring[wrap(start + i, length)];
    return v_load(lanes);
}

#define RL_ACROSS_LANES(name, combined)                  \
    RL_VECTOR float name(vf x) {                         \
        float lanes[LANES];                              \
        v_store(lanes, x);                               \
        float a = lanes[0];                              \
        for (int i = 1; i < LANES; i++) a = (combined);  \
        return a;                                        \
    }

RL_ACROSS_LANES(v_product, a * lanes[i])
#if LANES >= 8 /* where a test for NaN in each lane would take most of the time */
RL_ACROSS_LANES(v_largest_number, a > lanes[i] ? a : lanes[i])
RL_VECTOR float v_largest(vf x) {
    const float zero_or_nan = v_sum(v_select(v_equal(x, x), v_splat(0.0f), x));
    return zero_or_nan == 0.0f ? v_largest_number(x) : zero_or_nan;
}
#else
RL_ACROSS_LANES(v_largest, f_maximum(a, lanes[i]))
#endif
RL_ACROSS_LANES(v_smallest, f_minimum(a, lanes[i]))

/* exp(x) / 2^n, where n is the integer nearest to x / ln 2. */
RL_VECTOR vf v_exp_rest(vf x, vf n) {
    const vf r = v_fma(n, v_splat(-1.42860677e-6f), v_fma(n, v_splat(-0.693145752f), x));
    vf p = v_horner(v_splat(0.00138146011f), r, 0.00836871564f);
    p = v_horner(v_horner(v_horner(p, r, 0.041668389f), r, 0.166665211f), r, 0.49999994f);
    return v_horner(v_horner(p, r, 1.0f), r, 1.0f);
}

RL_MATH vf v_exp(vf x) {
    const vf rounder = v_splat(RL_ROUNDER);
    x = v_clamp(x, -104.0f, 89.0f);
    const vf n = v_subtract(v_fma(x, v_splat(1.44269504f), rounder), rounder);
    /* 2^n in two halves, since it may be out of range where the result is not. */
    const vf half = v_fma(n, v_splat(0.5f), rounder);
    const vf rest = v_add(v_subtract(n, v_subtract(half, rounder)), rounder);
    return v_multiply(v_multiply(v_exp_rest(x, n), v_into_exponent(half)), v_into_exponent(rest));
}

RL_MATH vf v_sigmoid(vf x) {
    const vf one = v_splat(1.0f), rounder = v_splat(RL_ROUNDER);
    x = v_clamp(v_negate(x), -80.0f, 89.0f);
    const vf rounded = v_fma(x, v_splat(1.44269504f), rounder);
    const vf rest = v_exp_rest(x, v_subtract(rounded, rounder));
    return v_divide(one, v_fma(rest, v_into_exponent(rounded), one));
}

RL_MATH vf v_tanh(vf x) {
    x = v_clamp(x, -10.0f, 10.0f);
    const vf s = v_multiply(x, x);
    vf p = v_horner(v_horner(v_splat(1.32428832e-8f), s, 2.05341039e-5f), s, 0.00349129084f);
    vf q = v_horner(v_horner(v_splat(7.73247223e-7f), s, 0.000327842194f), s, 0.0258609168f);
    p = v_horner(v_horner(p, s, 0.133774996f), s, 1.0f);
    q = v_horner(v_horner(q, s, 0.46710819f), s, 1.0f);
    return v_clamp(v_divide(v_multiply(p, x), q), -1.0f, 1.0f);
}

RL_MATH vf v_erf(vf x) {
    x = v_clamp(x, -4.2f, 4.2f);
    const vf s = v_multiply(x, x);
    vf p = v_horner(v_horner(v_splat(2.02948968e-6f), s, 0.000284071866f), s, 0.00378377759f);
    vf q = v_horner(v_horner(v_splat(3.78363438e-5f), s, 0.00116466323f), s, 0.0150067247f);
    p = v_horner(v_horner(v_horner(p, s, 0.0528010391f), s, 0.190990686f), s, 1.12837923f);
    q = v_horner(v_horner(v_horner(q, s, 0.114327759f), s, 0.502593994f), s, 1.0f);
    return v_clamp(v_divide(v_multiply(p, x), q), -1.0f, 1.0f);
}

RL_MATH vf v_log(vf x) {
    const vf zero = v_splat(0.0f), one = v_splat(1.0f);
    const vm tiny = v_less(x, v_splat(0x1p-126f));
    const vf normal = v_select(tiny, v_multiply(x, v_splat(0x1p24f)), x);
    /* x = m * 2^e, with m within a factor of sqrt 2 of one. */
    vf m = v_significand(normal);
    vf e = v_subtract(v_exponent_field(normal), v_select(tiny, v_splat(151.0f), v_splat(127.0f)));
    const vm large = v_less(v_splat(1.41421356f), m);
    m = v_select(large, v_multiply(m, v_splat(0.5f)), m);
    e = v_select(large, v_add(e, one), e);
    /* log m = 2 atanh r, by its series. */
    const vf r = v_divide(v_subtract(m, one), v_add(m, one)), s = v_multiply(r, r);
    vf p = v_horner(v_horner(v_splat(2.0f / 9), s, 2.0f / 7), s, 2.0f / 5);
    p = v_horner(v_horner(p, s, 2.0f / 3), s, 2.0f);
    vf y = v_fma(e, v_splat(0.693145752f), v_fma(e, v_splat(1.42860677e-6f), v_multiply(p, r)));
    y = v_select(v_less(x, v_splat(RL_INFINITY)), y, x);
    y = v_select(v_less(x, zero), v_splat(RL_NAN), y);
    return v_select(v_equal(x, zero), v_splat(-RL_INFINITY), y);
}

#endif
