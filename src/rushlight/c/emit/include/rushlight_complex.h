/* Vectors of complex numbers, each a real part and then an imaginary one, on any target.
 *
 * A `vc` holds PAIRS of them, and `count` says how many are in use. c_add_turned gives
 * a + sign * i * b, and c_reverse puts a whole vector in the opposite order.
 */
#ifndef RUSHLIGHT_COMPLEX_H
#define RUSHLIGHT_COMPLEX_H

#if LANES == 1
#define PAIRS 1
typedef struct {
    float real, imag;
} vc;

RL_VECTOR vc c_splat(float real, float imag) { return (vc){real, imag}; }
RL_VECTOR vc c_load(const f32 *p, int count) { return (void)count, c_splat(p[0], p[1]); }
RL_VECTOR void c_store(f32 *p, vc z, int count) { (void)count, p[0] = z.real, p[1] = z.imag; }
RL_VECTOR vc c_with_first(vc z, float real, float imag) { return (void)z, c_splat(real, imag); }
RL_VECTOR vc c_reverse(vc z) { return z; }
RL_VECTOR vc c_conjugate(vc z) { return c_splat(z.real, -z.imag); }
RL_VECTOR vc c_add(vc a, vc b) { return c_splat(a.real + b.real, a.imag + b.imag); }
RL_VECTOR vc c_subtract(vc a, vc b) { return c_splat(a.real - b.real, a.imag - b.imag); }
RL_VECTOR vc c_scale(vc z, float x) { return c_splat(z.real * x, z.imag * x); }
RL_VECTOR vc c_add_scaled(vc sum, vc z, float x) {
    return c_splat(v_fma(z.real, x, sum.real), v_fma(z.imag, x, sum.imag));
}
RL_VECTOR vc c_add_turned(vc a, vc b, int sign) {
    return sign > 0 ? c_splat(a.real - b.imag, a.imag + b.real) : c_splat(a.real + b.imag, a.imag - b.real);
}
RL_VECTOR vc c_multiply(vc a, vc b) {
    return c_splat(v_fma(-a.imag, b.imag, a.real * b.real), v_fma(a.imag, b.real, a.real * b.imag));
}
#else
#define PAIRS (LANES / 2)
typedef vf vc;

RL_VECTOR vc c_splat(float real, float imag) {
    float lanes[LANES];
    RL_UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i % 2 ? imag : real;
    return v_load(lanes);
}
RL_VECTOR vc c_load(const f32 *p, int count) {
    return count == PAIRS ? v_load(p) : v_load_part(p, 2 * count);
}
RL_VECTOR void c_store(f32 *p, vc z, int count) {
    if (count == PAIRS) v_store(p, z);
    else v_store_part(p, z, 2 * count);
}
RL_VECTOR vc c_with_first(vc z, float real, float imag) { return v_select(m_below(2), c_splat(real, imag), z); }
RL_VECTOR vc c_reverse(vc z) { return v_permute(z, -1, LANES - 2); }
RL_VECTOR vc c_conjugate(vc z) { return v_multiply(z, c_splat(1.0f, -1.0f)); }
RL_VECTOR vc c_add(vc a, vc b) { return v_add(a, b); }
RL_VECTOR vc c_subtract(vc a, vc b) { return v_subtract(a, b); }
RL_VECTOR vc c_scale(vc z, float x) { return v_multiply(z, v_splat(x)); }
RL_VECTOR vc c_add_scaled(vc sum, vc z, float x) { return v_fma(z, v_splat(x), sum); }

#ifndef RL_HAS_COMPLEX_PRODUCTS
RL_VECTOR vc c_add_turned(vc a, vc b, int sign) {
    return v_fma(v_permute(b, -1, 1), c_splat((float)-sign, (float)sign), a);
}
RL_VECTOR vc c_multiply(vc a, vc b) {
    return c_add_turned(v_multiply(a, v_permute(b, ~1, 0)), v_multiply(a, v_permute(b, ~1, 1)), 1);
}
#endif
#endif

/* From `p` downwards: a whole vector, or else one number. */
RL_VECTOR vc c_load_backwards(const f32 *p, int count) {
    return count == PAIRS ? c_reverse(c_load(p + 2 - 2 * PAIRS, PAIRS)) : c_load(p, 1);
}
RL_VECTOR void c_store_backwards(f32 *p, vc z, int count) {
    if (count == PAIRS) c_store(p + 2 - 2 * PAIRS, c_reverse(z), PAIRS);
    else c_store(p, z, 1);
}

#endif
