/* Vectors of eight floats, for x86-64 with AVX2 and FMA. rushlight_scalar.h explains each. */
#ifndef RUSHLIGHT_VECTOR_H
#define RUSHLIGHT_VECTOR_H

#include "rushlight_base.h" /* first, since its pragmas must cover the intrinsics */

#include <immintrin.h>

#define LANES 8
#if defined(RL_GNU_C) && !(defined(__AVX2__) && defined(__FMA__) && defined(__F16C__))
#define RL_TARGET __attribute__((target("avx2,fma,f16c"))) /* so that it builds without flags */
#else
#define RL_TARGET
#endif
#define RL_VECTOR RL_INLINE RL_TARGET
#define RL_MATH RL_VECTOR

#include "rushlight_avx_parts.h"

typedef __m256 vf;
typedef __m256 vm;

RL_VECTOR vf v_splat(float x) { return _mm256_set1_ps(x); }
RL_VECTOR float v_first(vf x) { return _mm256_cvtss_f32(x); }
RL_VECTOR vf v_load(const f32 *p) { return _mm256_loadu_ps(p); }
RL_VECTOR void v_store(f32 *p, vf x) { _mm256_storeu_ps(p, x); }

RL_VECTOR vf v_load_part(const f32 *p, int count) { return eight_load(p, count); }
RL_VECTOR void v_store_part(f32 *p, vf x, int count) { eight_store(p, x, count); }

RL_VECTOR vf v_load_i8(const i8 *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}
RL_VECTOR vf v_load_f16(const f16 *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(const void *)p));
}

RL_VECTOR vf v_add(vf a, vf b) { return _mm256_add_ps(a, b); }
RL_VECTOR vf v_subtract(vf a, vf b) { return _mm256_sub_ps(a, b); }
RL_VECTOR vf v_multiply(vf a, vf b) { return _mm256_mul_ps(a, b); }
RL_VECTOR vf v_divide(vf a, vf b) { return _mm256_div_ps(a, b); }
RL_VECTOR vf v_negate(vf x) { return _mm256_xor_ps(x, v_splat(-0.0f)); }
RL_VECTOR vf v_abs(vf x) { return _mm256_andnot_ps(v_splat(-0.0f), x); }
RL_VECTOR vf v_sqrt(vf x) { return _mm256_sqrt_ps(x); }
RL_VECTOR vf v_floor(vf x) { return _mm256_floor_ps(x); }
RL_VECTOR vf v_ceil(vf x) { return _mm256_ceil_ps(x); }
RL_VECTOR vf v_trunc(vf x) { return _mm256_round_ps(x, _MM_FROUND_TO_ZERO); }
RL_VECTOR vf v_rint(vf x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }

RL_VECTOR vm v_equal(vf a, vf b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
RL_VECTOR vm v_less(vf a, vf b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
RL_VECTOR vm v_less_equal(vf a, vf b) { return _mm256_cmp_ps(a, b, _CMP_LE_OQ); }
RL_VECTOR vf v_select(vm mask, vf a, vf b) { return _mm256_blendv_ps(b, a, mask); }
RL_VECTOR vm m_not(vm a) { return _mm256_xor_ps(a, _mm256_castsi256_ps(_mm256_set1_epi32(-1))); }
RL_VECTOR vm m_and(vm a, vm b) { return _mm256_and_ps(a, b); }
RL_VECTOR vm m_or(vm a, vm b) { return _mm256_or_ps(a, b); }
RL_VECTOR vm m_xor(vm a, vm b) { return _mm256_xor_ps(a, b); }

/* The instructions give their second operand if either is a NaN. */
RL_VECTOR vf v_at_least(vf x, vf bound) { return _mm256_max_ps(bound, x); }
RL_VECTOR vf v_at_most(vf x, vf bound) { return _mm256_min_ps(bound, x); }
RL_VECTOR vf v_maximum(vf a, vf b) { return v_select(v_equal(b, b), v_at_least(a, b), b); }
RL_VECTOR vf v_minimum(vf a, vf b) { return v_select(v_equal(b, b), v_at_most(a, b), b); }

RL_VECTOR float v_sum(vf x) { return eight_sum(x); }

RL_VECTOR vf v_sums(const vf *x) {
    const vf low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    const vf high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
    return v_add(_mm256_permute2f128_ps(low, high, 0x21), _mm256_blend_ps(low, high, 0xf0));
}

RL_VECTOR vf v_permute(vf x, int keep, int flip) {
    const __m256i kept = _mm256_and_si256(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(keep));
    return _mm256_permutevar8x32_ps(x, _mm256_xor_si256(kept, _mm256_set1_epi32(flip)));
}

RL_VECTOR vf v_into_exponent(vf x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}
RL_VECTOR vf v_exponent_field(vf x) {
    return _mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_castps_si256(x), 23));
}
RL_VECTOR vf v_significand(vf x) {
    return _mm256_or_ps(_mm256_and_ps(x, v_splat(f_from_bits(0x7fffff))), v_splat(1.0f));
}

#endif
