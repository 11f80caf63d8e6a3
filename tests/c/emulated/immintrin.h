/* Stands in for the compiler's header, so that code for AVX-512 runs on any x86 core with AVX2.
 *
 * SIMDe emulates most intrinsics. Those that its release 0.7 lacks follow, lane by lane or as two
 * real instructions of AVX2. Any other one fails to compile.
 */
#ifndef EMULATED_IMMINTRIN_H
#define EMULATED_IMMINTRIN_H
#pragma GCC system_header

/* The build defines these, so that a model chooses its kernels for AVX-512. */
#ifdef __AVX512VNNI__
#define EMULATES_VNNI
#endif
#undef __AVX512F__
#undef __AVX512BW__
#undef __AVX512DQ__
#undef __AVX512VL__
#undef __AVX512VNNI__
#include_next <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define __AVX512F__ 1
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#define __AVX512VL__ 1
#ifdef EMULATES_VNNI
#define __AVX512VNNI__ 1
#endif
#define RL_IN_REGISTER(x)

typedef union {
    simde__m512 floats;
    simde__m512i integers;
    __m256 half_floats[2];
    __m256i half_integers[2];
    __m128 quarter_floats[4];
    __m128i quarter_integers[4];
    int32_t words[16];
    int16_t halves[32];
    int8_t bytes[64];
} emulated;

#define FLOATS(x) ((emulated){.floats = (x)})
#define INTEGERS(x) ((emulated){.integers = (x)})
#define IN_HALVES(result, kind, name, parameters, half)          \
    static inline result emulated_##name parameters {            \
        emulated r;                                              \
        for (int h = 0; h < 2; h++) r.half_##kind[h] = (half);   \
        return r.kind;                                           \
    }
#define HALF_OF(x) INTEGERS(x).half_integers[h]
#define QUARTER_OF(x) (h ? _mm256_extracti128_si256(x, 1) : _mm256_castsi256_si128(x))

IN_HALVES(simde__m512, floats, cvtph_ps, (__m256i x), _mm256_cvtph_ps(QUARTER_OF(x)))
IN_HALVES(simde__m512, floats, cvtepi32_ps, (simde__m512i x), _mm256_cvtepi32_ps(HALF_OF(x)))
IN_HALVES(simde__m512i, integers, cvtepi16_epi32, (__m256i x), _mm256_cvtepi16_epi32(QUARTER_OF(x)))
IN_HALVES(simde__m512i, integers, cvtepi8_epi32, (__m128i x), _mm256_cvtepi8_epi32(h ? _mm_srli_si128(x, 8) : x))
IN_HALVES(simde__m512i, integers, cvttps_epi32, (simde__m512 x), _mm256_cvttps_epi32(FLOATS(x).half_floats[h]))
IN_HALVES(simde__m512i, integers, madd_epi16, (simde__m512i a, simde__m512i b), _mm256_madd_epi16(HALF_OF(a), HALF_OF(b)))
IN_HALVES(simde__m512i, integers, srai_epi32, (simde__m512i x, int n), _mm256_srai_epi32(HALF_OF(x), n))
IN_HALVES(simde__m512i, integers, srav_epi32, (simde__m512i x, simde__m512i n), _mm256_srav_epi32(HALF_OF(x), HALF_OF(n)))

static inline __m128i emulated_cvtepi32_epi8(simde__m512i x) {
    emulated r;
    for (int i = 0; i < 16; i++) r.bytes[i] = (int8_t)INTEGERS(x).words[i];
    return r.quarter_integers[0];
}

static inline __m256i emulated_cvtepi32_epi16(simde__m512i x) {
    emulated r;
    for (int i = 0; i < 16; i++) r.halves[i] = (int16_t)INTEGERS(x).words[i];
    return r.half_integers[0];
}

static inline simde__m512 emulated_shuffle_f32x4(simde__m512 a, simde__m512 b, int choices) {
    emulated r;
    for (int i = 0; i < 4; i++) r.quarter_floats[i] = FLOATS(i < 2 ? a : b).quarter_floats[choices >> 2 * i & 3];
    return r.floats;
}

/* Copies those of sixteen elements that the mask chooses, and touches no others. */
static inline void *masked_copy(void *to, const void *from, unsigned mask, size_t size) {
    for (size_t i = 0; i < 16; i++)
        if (mask >> i & 1) __builtin_memcpy((char *)to + i * size, (const char *)from + i * size, size);
    return to;
}
#define MASKED_LOAD(mask, p, size) ((emulated *)masked_copy(&(emulated){.words = {0}}, p, mask, size))

#undef _mm512_cvtph_ps
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepi16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_epi16
#undef _mm512_madd_epi16
#undef _mm512_srai_epi32
#undef _mm512_srav_epi32
#undef _mm512_shuffle_f32x4
#undef _mm512_extractf32x8_ps
#undef _mm512_maskz_cvttps_epi32
#undef _mm512_maskz_loadu_epi32
#undef _mm512_mask_storeu_epi32
#undef _mm256_maskz_loadu_epi16
#undef _mm256_mask_storeu_epi16
#undef _mm_maskz_loadu_epi8
#undef _mm_mask_storeu_epi8
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
#define _mm512_cvtepi16_epi32 emulated_cvtepi16_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepi32_epi8 emulated_cvtepi32_epi8
#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16
#define _mm512_madd_epi16 emulated_madd_epi16
#define _mm512_srai_epi32 emulated_srai_epi32
#define _mm512_srav_epi32 emulated_srav_epi32
#define _mm512_shuffle_f32x4 emulated_shuffle_f32x4
#define _mm512_extractf32x8_ps(x, h) (FLOATS(x).half_floats[h])
#define _mm512_maskz_cvttps_epi32(mask, x) simde_mm512_maskz_mov_epi32(mask, emulated_cvttps_epi32(x))
#define _mm512_maskz_loadu_epi32(mask, p) (MASKED_LOAD(mask, p, 4)->integers)
#define _mm512_mask_storeu_epi32(p, mask, x) masked_copy(p, &INTEGERS(x), mask, 4)
#define _mm256_maskz_loadu_epi16(mask, p) (MASKED_LOAD(mask, p, 2)->half_integers[0])
#define _mm256_mask_storeu_epi16(p, mask, x) masked_copy(p, (__m256i[]){x}, mask, 2)
#define _mm_maskz_loadu_epi8(mask, p) (MASKED_LOAD(mask, p, 1)->quarter_integers[0])
#define _mm_mask_storeu_epi8(p, mask, x) masked_copy(p, (__m128i[]){x}, mask, 1)

#endif
