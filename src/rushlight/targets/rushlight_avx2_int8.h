/* Integers for AVX2. rushlight_scalar_int8.h explains the products, and rushlight_codes.h the
 * vectors. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

typedef __m256i vi;

RL_VECTOR vi i_splat(int32_t x) { return _mm256_set1_epi32(x); }
RL_VECTOR vi i_read_i8(const i8 *p) { return _mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
RL_VECTOR vi i_read_i16(const i16 *p) {
    return _mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)(const void *)p));
}
RL_VECTOR vi i_read_i32(const i32 *p) { return _mm256_loadu_si256((const vi *)(const void *)p); }
RL_VECTOR __m128i i_narrowed(vi x) {
    return _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}
RL_VECTOR void i_write_i8(i8 *p, vi x) { _mm_storeu_si64(p, _mm_packs_epi16(i_narrowed(x), i_narrowed(x))); }
RL_VECTOR void i_write_i16(i16 *p, vi x) { _mm_storeu_si128((__m128i *)(void *)p, i_narrowed(x)); }
RL_VECTOR void i_write_i32(i32 *p, vi x) { _mm256_storeu_si256((vi *)(void *)p, x); }
RL_VECTOR vi i_add(vi a, vi b) { return _mm256_add_epi32(a, b); }
RL_VECTOR vi i_subtract(vi a, vi b) { return _mm256_sub_epi32(a, b); }
RL_VECTOR vi i_multiply(vi a, vi b) { return _mm256_mullo_epi32(a, b); }
RL_VECTOR vi i_maximum(vi a, vi b) { return _mm256_max_epi32(a, b); }
RL_VECTOR vi i_minimum(vi a, vi b) { return _mm256_min_epi32(a, b); }
RL_VECTOR vi odd_lanes(vi x) { return _mm256_castps_si256(_mm256_movehdup_ps(_mm256_castsi256_ps(x))); }
/* x / 2^-n, rounded half up, where n is negative. */
RL_VECTOR vi rounded_shift(vi x, vi n) {
    return _mm256_srai_epi32(i_add(_mm256_srav_epi32(x, i_subtract(i_splat(-1), n)), i_splat(1)), 1);
}
RL_VECTOR vi i_rescale_high(vi x, vi m, vi n) {
    const vi even = odd_lanes(_mm256_mul_epi32(x, m)), odd = _mm256_mul_epi32(odd_lanes(x), odd_lanes(m));
    return rounded_shift(_mm256_blend_epi32(even, odd, 0xaa), n);
}
RL_VECTOR vi i_rescale_high_twice(vi x, vi m, vi n) {
    const vi half = _mm256_set1_epi64x(1 << 30);
    const vi even = _mm256_srli_epi64(_mm256_add_epi64(_mm256_mul_epi32(x, m), half), 31);
    const vi odd = _mm256_add_epi64(_mm256_mul_epi32(odd_lanes(x), odd_lanes(m)), half);
    const vi high = _mm256_blend_epi32(even, _mm256_add_epi64(odd, odd), 0xaa);
    return rounded_shift(i_add(high, _mm256_srai_epi32(high, 31)), n);
}
RL_VECTOR vi i_from_floats(vf x) { return _mm256_cvttps_epi32(m_and(x, v_equal(x, x))); }
RL_VECTOR vf i_to_floats(vi x) { return _mm256_cvtepi32_ps(x); }

RL_VECTOR vi q_words(const i8 *p) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(const void *)p));
}

/* Writes one pixel's inputs as pairs of 16-bit numbers, after those of the pixels before it. */
RL_VECTOR void q_widen_1(i32 *pairs, idx pixel, const i8 *x, idx depth) {
    i32 *const to = pairs + pixel * (depth / 2);
    const idx whole = depth - depth % 16;
    RL_UNROLL for (idx k = 0; k < whole; k += 16) i_write_i32(to + k / 2, q_words(x + k));
    if (whole < depth)
        _mm_storeu_si128((__m128i *)(void *)(to + whole / 2), _mm_cvtepi8_epi16(_mm_loadu_si64(x + whole)));
}
#define q_widen_4 q_widen_1

/* int16 inputs are such pairs already, and take the same tiles. */
RL_VECTOR void q_widen16_1(i32 *pairs, idx pixel, const i16 *x, idx depth) {
    copy_bytes(pairs + pixel * (depth / 2), x, (size_t)depth * sizeof *x);
}
#define q_widen16_4 q_widen16_1
#define q_dots16_1 q_dots_1
#define q_dots16_4 q_dots_4

RL_VECTOR void q_dots(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns, int pixels) {
    for (const i32 *end = sums + columns; sums < end; sums += 16) {
        vi low[4], high[4];
        RL_UNROLL for (int p = 0; p < pixels; p++)
            low[p] = i_read_i32(sums + p * RL_BLOCK), high[p] = i_read_i32(sums + p * RL_BLOCK + 8);
        for (const i32 *next = pairs; next < pairs + depth / 2; next += 4) {
            RL_UNROLL for (int k = 0; k < 4; k++, w += 32) {
                const vi a = q_words(w), b = q_words(w + 16);
                RL_UNROLL for (int p = 0; p < pixels; p++) {
                    const vi x = i_splat(next[p * (depth / 2) + k]);
                    low[p] = i_add(low[p], _mm256_madd_epi16(x, a));
                    high[p] = i_add(high[p], _mm256_madd_epi16(x, b));
#if defined(RL_GNU_C) /* or GCC keeps each sum in two registers */
                    __asm__ volatile("" : "+x"(low[p]), "+x"(high[p]));
#endif
                }
            }
        }
        RL_UNROLL for (int p = 0; p < pixels; p++)
            i_write_i32(sums + p * RL_BLOCK, low[p]), i_write_i32(sums + p * RL_BLOCK + 8, high[p]);
    }
}

RL_ROUTINE void q_dots_1(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns) {
    q_dots(sums, pairs, w, depth, columns, 1);
}

RL_ROUTINE void q_dots_4(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns) {
    q_dots(sums, pairs, w, depth, columns, 4);
}

RL_ROUTINE void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx channels) {
    for (idx first = 0; first < channels; first += 16) {
        vi low = i_splat(0), high = low;
        for (idx tap = 0; tap < count; tap++, w += 16) {
            const vi products = _mm256_mullo_epi16(q_words(taps[tap] + first), q_words(w));
            low = i_add(low, _mm256_cvtepi16_epi32(_mm256_castsi256_si128(products)));
            high = i_add(high, _mm256_cvtepi16_epi32(_mm256_extracti128_si256(products, 1)));
        }
        i_write_i32(sums + first, low), i_write_i32(sums + first + 8, high);
    }
}

#endif
