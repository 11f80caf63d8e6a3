/* The operations of rushlight_helium.h for a core whose Helium has only integers.
 *
 * They go lane by lane, on the FPU if there is one. A model without floats uses none of them.
 */
#ifndef RUSHLIGHT_HELIUM_WITHOUT_FLOATS_H
#define RUSHLIGHT_HELIUM_WITHOUT_FLOATS_H

/* A structure, since Clang 22 may crash on a vector of floats that the core lacks. */
typedef struct {
    float at[LANES];
} vf;
typedef int32x4_t vm;

#define RL_BY_LANES(type, lanes, declaration, lane)          \
    static inline type declaration {                         \
        type result = {0};                                   \
        for (int i = 0; i < LANES; i++) lanes[i] = (lane);   \
        return result;                                       \
    }
#define RL_FLOATS(declaration, lane) RL_BY_LANES(vf, result.at, declaration, lane)
#define RL_INTEGERS(declaration, lane) RL_BY_LANES(int32x4_t, result, declaration, lane)

RL_FLOATS(v_splat(float x), x)
RL_FLOATS(v_load(const f32 *p), p[i])
RL_FLOATS(v_load_part(const f32 *p, int count), i < count ? p[i] : 0.0f)
RL_FLOATS(v_load_i8(const i8 *p), p[i])
RL_FLOATS(v_load_f16(const f16 *p), f_from_half(p[i]))
RL_VECTOR float v_first(vf x) { return x.at[0]; }
RL_VECTOR void v_store_part(f32 *p, vf x, int count) {
    RL_UNROLL for (int i = 0; i < LANES; i++) if (i < count) p[i] = x.at[i];
}
RL_VECTOR void v_store(f32 *p, vf x) { v_store_part(p, x, LANES); }

RL_FLOATS(v_add(vf a, vf b), a.at[i] + b.at[i])
RL_FLOATS(v_subtract(vf a, vf b), a.at[i] - b.at[i])
RL_FLOATS(v_multiply(vf a, vf b), a.at[i] * b.at[i])
RL_FLOATS(v_divide(vf a, vf b), a.at[i] / b.at[i])
RL_FLOATS(v_negate(vf x), -x.at[i])
RL_FLOATS(v_abs(vf x), RL_LIBM(fabsf)(x.at[i]))
RL_FLOATS(v_sqrt(vf x), RL_LIBM(sqrtf)(x.at[i]))
RL_FLOATS(v_floor(vf x), RL_LIBM(floorf)(x.at[i]))
RL_FLOATS(v_ceil(vf x), RL_LIBM(ceilf)(x.at[i]))
RL_FLOATS(v_trunc(vf x), RL_LIBM(truncf)(x.at[i]))
RL_FLOATS(v_rint(vf x), f_rint(x.at[i]))
RL_FLOATS(v_fma(vf a, vf b, vf c), a.at[i] * b.at[i] + c.at[i])

RL_FLOATS(v_maximum(vf a, vf b), f_maximum(a.at[i], b.at[i]))
RL_FLOATS(v_minimum(vf a, vf b), f_minimum(a.at[i], b.at[i]))
RL_FLOATS(v_at_least(vf x, vf bound), f_less(x.at[i], bound.at[i]) ? bound.at[i] : x.at[i])
RL_FLOATS(v_at_most(vf x, vf bound), f_less(bound.at[i], x.at[i]) ? bound.at[i] : x.at[i])

RL_INTEGERS(v_equal(vf a, vf b), -f_equal(a.at[i], b.at[i]))
RL_INTEGERS(v_less(vf a, vf b), -f_less(a.at[i], b.at[i]))
RL_INTEGERS(v_less_equal(vf a, vf b), -f_less_equal(a.at[i], b.at[i]))
RL_FLOATS(v_select(vm mask, vf a, vf b), mask[i] ? a.at[i] : b.at[i])

RL_VECTOR float v_sum(vf x) { return (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); }
RL_FLOATS(v_sums(const vf *x), v_sum(x[i]))

RL_FLOATS(v_permute(vf x, int keep, int flip), x.at[(i & keep) ^ flip])

RL_FLOATS(v_into_exponent(vf x), f_from_bits(f_bits(x.at[i]) << 23))
RL_FLOATS(v_exponent_field(vf x), (float)(f_bits(x.at[i]) >> 23))
RL_FLOATS(v_significand(vf x), f_from_bits((f_bits(x.at[i]) & 0x7fffff) | 0x3f800000))

RL_VECTOR int32x4_t i_read_i32(const i32 *p) {
    int32x4_t x;
    copy_bytes(&x, __builtin_assume_aligned(p, 4), sizeof x);
    return x;
}
RL_VECTOR void i_write_i32(i32 *p, int32x4_t x) { copy_bytes(__builtin_assume_aligned(p, 4), &x, sizeof x); }
RL_INTEGERS(i_from_floats(vf x), f_to_small(x.at[i]))
RL_FLOATS(i_to_floats(int32x4_t x), (float)x[i])

#endif
