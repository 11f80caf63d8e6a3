/* What AVX2 and AVX-512 share: operations on up to eight floats. */
#ifndef RUSHLIGHT_AVX_PARTS_H
#define RUSHLIGHT_AVX_PARTS_H

/* Parts go in pieces of four, two and one: masked stores are slow, and stall the next load. */
RL_VECTOR __m128 four_load(const f32 *p, int count) {
    if (count >= 4) return _mm_loadu_ps(p);
    if (count < 2) return count == 1 ? _mm_set_ss(*p) : _mm_setzero_ps();
    const __m128 pair = _mm_castsi128_ps(_mm_loadu_si64(p));
    return count == 2 ? pair : _mm_movelh_ps(pair, _mm_set_ss(p[2]));
}

RL_VECTOR void four_store(f32 *p, __m128 x, int count) {
    if (count >= 4) {
        _mm_storeu_ps(p, x);
        return;
    }
    if (count >= 2) _mm_storeu_si64(p, _mm_castps_si128(x));
    if (count & 1) p[count - 1] = _mm_cvtss_f32(count == 3 ? _mm_movehl_ps(x, x) : x);
}

RL_VECTOR __m256 eight_load(const f32 *p, int count) {
    if (count >= 8) return _mm256_loadu_ps(p);
    const __m128 high = count > 4 ? four_load(p + 4, count - 4) : _mm_setzero_ps();
    return _mm256_set_m128(high, four_load(p, count));
}

RL_VECTOR void eight_store(f32 *p, __m256 x, int count) {
    if (count >= 8) {
        _mm256_storeu_ps(p, x);
        return;
    }
    four_store(p, _mm256_castps256_ps128(x), count);
    if (count > 4) four_store(p + 4, _mm256_extractf128_ps(x, 1), count - 4);
}

RL_VECTOR float eight_sum(__m256 x) {
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

#endif
