/* Vectors of sixteen floats, for x86-64 with AVX-512. rushlight_scalar.h explains each operation. */
#ifndef RUSHLIGHT_VECTOR_H
#define RUSHLIGHT_VECTOR_H

#include "rushlight_base.h" /* first, since its pragmas must cover the intrinsics */

#include <immintrin.h>

#define LANES 16
#if defined(__AVX512VNNI__) || !defined(__AVX512BW__) /* unless the flags ask for AVX-512 without it */
#define RL_VNNI
#define RL_WITH_VNNI ",avx512vnni"
#else
#define RL_WITH_VNNI
#endif
#if defined(RL_GNU_C) && !(defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__) && \
                           defined(__FMA__) && defined(__F16C__))
#define RL_TARGET /* so that it builds without flags */ \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c" RL_WITH_VNNI)))
#else
#define RL_TARGET
#endif
#define RL_VECTOR RL_INLINE RL_TARGET
#define RL_MATH RL_VECTOR
#if defined(RL_GNU_C) /* loops over the lanes must still unroll whole */
#undef RL_UNROLL
#define RL_UNROLL _Pragma("GCC unroll 16")
#endif

#include "rushlight_avx_parts.h"

typedef __m512 vf;
typedef __mmask16 vm;

RL_VECTOR __m256 low_half(vf x) { return _mm512_castps512_ps256(x); }
RL_VECTOR __m256 high_half(vf x) { return _mm512_extractf32x8_ps(x, 1); }

RL_VECTOR vf v_splat(float x) { return _mm512_set1_ps(x); }
RL_VECTOR float v_first(vf x) { return _mm256_cvtss_f32(low_half(x)); }
RL_VECTOR vf v_load(const f32 *p) { return _mm512_loadu_ps(p); }
RL_VECTOR void v_store(f32 *p, vf x) { _mm512_storeu_ps(p, x); }

RL_VECTOR vf v_load_part(const f32 *p, int count) {
    if (count >= 16) return v_load(p);
    const vf low = _mm512_insertf32x8(_mm512_setzero_ps(), eight_load(p, count), 0);
    return count > 8 ? _mm512_insertf32x8(low, eight_load(p + 8, count - 8), 1) : low;
}

RL_VECTOR void v_store_part(f32 *p, vf x, int count) {
    eight_store(p, low_half(x), count);
    if (count > 8) eight_store(p + 8, high_half(x), count - 8);
}

RL_VECTOR vf v_load_i8(const i8 *p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(const void *)p)));
}
RL_VECTOR vf v_load_f16(const f16 *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(const void *)p));
}

RL_VECTOR vf v_add(vf a, vf b) { return _mm512_add_ps(a, b); }
RL_VECTOR vf v_subtract(vf a, vf b) { return _mm512_sub_ps(a, b); }
RL_VECTOR vf v_multiply(vf a, vf b) { return _mm512_mul_ps(a, b); }
RL_VECTOR vf v_divide(vf a, vf b) { return _mm512_div_ps(a, b); }
RL_VECTOR vf v_negate(vf x) { return _mm512_xor_ps(x, v_splat(-0.0f)); }
RL_VECTOR vf v_abs(vf x) { return _mm512_andnot_ps(v_splat(-0.0f), x); }
RL_VECTOR vf v_sqrt(vf x) { return _mm512_sqrt_ps(x); }
RL_VECTOR vf v_floor(vf x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
RL_VECTOR vf v_ceil(vf x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_POS_INF); }
RL_VECTOR vf v_trunc(vf x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_ZERO); }
RL_VECTOR vf v_rint(vf x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
RL_VECTOR vf v_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }

RL_VECTOR vm v_equal(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
RL_VECTOR vm v_less(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
RL_VECTOR vm v_less_equal(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
RL_VECTOR vf v_select(vm mask, vf a, vf b) { return _mm512_mask_blend_ps(mask, b, a); }
RL_VECTOR vm m_not(vm a) { return (vm)~a; }
RL_VECTOR vm m_and(vm a, vm b) { return (vm)(a & b); }
RL_VECTOR vm m_or(vm a, vm b) { return (vm)(a | b); }
RL_VECTOR vm m_xor(vm a, vm b) { return (vm)(a ^ b); }

/* The instructions give their second operand if either is a NaN. */
RL_VECTOR vf v_at_least(vf x, vf bound) { return _mm512_max_ps(bound, x); }
RL_VECTOR vf v_at_most(vf x, vf bound) { return _mm512_min_ps(bound, x); }
RL_VECTOR vf v_maximum(vf a, vf b) { return v_select(v_equal(b, b), v_at_least(a, b), b); }
RL_VECTOR vf v_minimum(vf a, vf b) { return v_select(v_equal(b, b), v_at_most(a, b), b); }

RL_VECTOR float v_sum(vf x) { return eight_sum(_mm256_add_ps(low_half(x), high_half(x))); }

/* In each quarter, the sums of that quarter of four vectors. */
RL_VECTOR vf quarter_sums(const vf *x) {
    const vf a = v_add(_mm512_unpacklo_ps(x[0], x[1]), _mm512_unpackhi_ps(x[0], x[1]));
    const vf b = v_add(_mm512_unpacklo_ps(x[2], x[3]), _mm512_unpackhi_ps(x[2], x[3]));
    return v_add(_mm512_shuffle_ps(a, b, 0x44), _mm512_shuffle_ps(a, b, 0xee));
}

/* The sums of neighbouring quarters: two of a, and then two of b. */
RL_VECTOR vf join_quarters(vf a, vf b) {
    return v_add(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xdd));
}

RL_VECTOR vf v_sums(const vf *x) {
    return join_quarters(join_quarters(quarter_sums(x), quarter_sums(x + 4)),
                         join_quarters(quarter_sums(x + 8), quarter_sums(x + 12)));
}

RL_VECTOR vf v_permute(vf x, int keep, int flip) {
    const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const __m512i kept = _mm512_and_si512(lanes, _mm512_set1_epi32(keep));
    return _mm512_permutexvar_ps(_mm512_xor_si512(kept, _mm512_set1_epi32(flip)), x);
}

RL_VECTOR vf v_into_exponent(vf x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}
RL_VECTOR vf v_exponent_field(vf x) {
    return _mm512_cvtepi32_ps(_mm512_srli_epi32(_mm512_castps_si512(x), 23));
}
RL_VECTOR vf v_significand(vf x) {
    return _mm512_or_ps(_mm512_and_ps(x, v_splat(f_from_bits(0x7fffff))), v_splat(1.0f));
}

#endif
