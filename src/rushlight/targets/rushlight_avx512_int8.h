/* Integers for AVX-512. rushlight_scalar_int8.h explains the products, and
 * rushlight_codes.h the vectors. The weights are packed as for AVX2, so one blob serves both. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

typedef __m512i vi;

#if defined(RL_GNU_C) && !defined(RL_IN_REGISTER) /* or GCC keeps each sum in two registers */
#define RL_IN_REGISTER(x) __asm__("" : "+v"(x))
#elif !defined(RL_IN_REGISTER)
#define RL_IN_REGISTER(x)
#endif

RL_VECTOR __m128i q_bytes(const i8 *p) { return _mm_loadu_si128((const __m128i *)(const void *)p); }

RL_VECTOR vi i_splat(int32_t x) { return _mm512_set1_epi32(x); }
RL_VECTOR vi i_read_i8(const i8 *p) { return _mm512_cvtepi8_epi32(q_bytes(p)); }
RL_VECTOR vi i_read_i16(const i16 *p) {
    return _mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)(const void *)p));
}
RL_VECTOR vi i_read_i32(const i32 *p) { return _mm512_loadu_si512(p); }
RL_VECTOR void i_write_i8(i8 *p, vi x) { _mm_storeu_si128((__m128i *)(void *)p, _mm512_cvtepi32_epi8(x)); }
RL_VECTOR void i_write_i16(i16 *p, vi x) { _mm256_storeu_si256((__m256i *)(void *)p, _mm512_cvtepi32_epi16(x)); }
RL_VECTOR void i_write_i32(i32 *p, vi x) { _mm512_storeu_si512(p, x); }
RL_VECTOR vi i_add(vi a, vi b) { return _mm512_add_epi32(a, b); }
RL_VECTOR vi i_subtract(vi a, vi b) { return _mm512_sub_epi32(a, b); }
RL_VECTOR vi i_multiply(vi a, vi b) { return _mm512_mullo_epi32(a, b); }
RL_VECTOR vi i_maximum(vi a, vi b) { return _mm512_max_epi32(a, b); }
RL_VECTOR vi i_minimum(vi a, vi b) { return _mm512_min_epi32(a, b); }
/* x / 2^-n, rounded half up, where n is negative. */
RL_VECTOR vi rounded_shift(vi x, vi n) {
    return _mm512_srai_epi32(i_add(_mm512_srav_epi32(x, i_subtract(i_splat(-1), n)), i_splat(1)), 1);
}
RL_VECTOR vi i_rescale_high(vi x, vi m, vi n) {
    const vi even = _mm512_srli_epi64(_mm512_mul_epi32(x, m), 32);
    const vi odd = _mm512_mul_epi32(_mm512_srli_epi64(x, 32), _mm512_srli_epi64(m, 32));
    return rounded_shift(_mm512_mask_blend_epi32(0xaaaa, even, odd), n);
}
RL_VECTOR vi i_rescale_high_twice(vi x, vi m, vi n) {
    const vi half = _mm512_set1_epi64(1 << 30);
    const vi even = _mm512_srli_epi64(_mm512_add_epi64(_mm512_mul_epi32(x, m), half), 31);
    const vi odd = _mm512_add_epi64(_mm512_mul_epi32(_mm512_srli_epi64(x, 32), _mm512_srli_epi64(m, 32)), half);
    const vi high = _mm512_mask_blend_epi32(0xaaaa, even, _mm512_add_epi64(odd, odd));
    return rounded_shift(i_add(high, _mm512_srai_epi32(high, 31)), n);
}
RL_VECTOR vi i_from_floats(vf x) { return _mm512_maskz_cvttps_epi32(v_equal(x, x), x); }
RL_VECTOR vf i_to_floats(vi x) { return _mm512_cvtepi32_ps(x); }

#define RL_HAS_INTEGER_PARTS
RL_VECTOR vm first_lanes(int count) { return (vm)((1u << count) - 1); }
RL_VECTOR vi i_load_i8(const i8 *p, int count) {
    return count == LANES ? i_read_i8(p) : _mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), p));
}
RL_VECTOR vi i_load_i16(const i16 *p, int count) {
    return count == LANES ? i_read_i16(p) : _mm512_cvtepi16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), p));
}
RL_VECTOR vi i_load_i32(const i32 *p, int count) {
    return count == LANES ? i_read_i32(p) : _mm512_maskz_loadu_epi32(first_lanes(count), p);
}
RL_VECTOR void i_store_i8(i8 *p, vi x, int count) {
    if (count == LANES)
        i_write_i8(p, x);
    else
        _mm_mask_storeu_epi8(p, first_lanes(count), _mm512_cvtepi32_epi8(x));
}
RL_VECTOR void i_store_i16(i16 *p, vi x, int count) {
    if (count == LANES)
        i_write_i16(p, x);
    else
        _mm256_mask_storeu_epi16(p, first_lanes(count), _mm512_cvtepi32_epi16(x));
}
RL_VECTOR void i_store_i32(i32 *p, vi x, int count) {
    if (count == LANES)
        i_write_i32(p, x);
    else
        _mm512_mask_storeu_epi32(p, first_lanes(count), x);
}

/* A tile of up to 16 vectors, `pixels` by `panels`, from inputs that are pairs of 16-bit numbers. */
RL_VECTOR void q_pair_tile(i32 *sums, const i32 *pairs, const i8 *w, idx depth, int pixels, int panels) {
    vi dots[16], steps[4];
    RL_UNROLL for (int i = 0; i < pixels * panels; i++)
        dots[i] = i_read_i32(sums + i / panels * RL_BLOCK + i % panels * 16);
    RL_ROLLED for (idx k = 0; k < depth / 2; k++, w += 32) {
        RL_UNROLL for (int n = 0; n < panels; n++)
            steps[n] = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(const void *)(w + n * 16 * depth)));
        RL_UNROLL for (int i = 0; i < pixels * panels; i++) {
            const vi x = i_splat(pairs[i / panels * (depth / 2) + k]);
            dots[i] = i_add(dots[i], _mm512_madd_epi16(x, steps[i % panels]));
            RL_IN_REGISTER(dots[i]);
        }
    }
    RL_UNROLL for (int i = 0; i < pixels * panels; i++)
        i_write_i32(sums + i / panels * RL_BLOCK + i % panels * 16, dots[i]);
}

#ifdef RL_VNNI
/* VNNI multiplies unsigned bytes by signed ones. So this writes one pixel's inputs plus 128, after
 * those of the pixels before it, and the products take 128 times the weights away again. */
RL_VECTOR void q_widen_1(i32 *quads, idx pixel, const i8 *x, idx depth) {
    const __m128i top = _mm_set1_epi8(-128);
    i8 *const to = (i8 *)quads + pixel * depth;
    idx k = 0;
    for (; k + 64 <= depth; k += 64)
        _mm512_storeu_si512(to + k, _mm512_xor_si512(_mm512_loadu_si512(x + k), _mm512_set1_epi8(-128)));
    for (; k + 16 <= depth; k += 16)
        _mm_storeu_si128((__m128i *)(void *)(to + k), _mm_xor_si128(q_bytes(x + k), top));
    if (k < depth) _mm_storeu_si64(to + k, _mm_xor_si128(_mm_loadu_si64(x + k), top));
}

/* A panel holds two steps of each column together. This joins two such rows into four steps. */
RL_VECTOR vi q_four_steps(const i8 *w) {
    static const int16_t order[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                    8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return _mm512_permutexvar_epi16(_mm512_loadu_si512(order), _mm512_loadu_si512(w));
}

/* The same tile from those inputs. It fetches the next tile's weights meanwhile. */
RL_VECTOR void q_tile(i32 *sums, const i32 *quads, const i8 *w, idx depth, int pixels, int panels) {
    vi dots[16], excess[4], steps[4];
    RL_UNROLL for (int n = 0; n < panels; n++) excess[n] = i_splat(0);
    RL_UNROLL for (int i = 0; i < pixels * panels; i++)
        dots[i] = i_read_i32(sums + i / panels * RL_BLOCK + i % panels * 16);
    RL_ROLLED for (idx k = 0; k < depth / 4; k++, w += 64) {
        RL_UNROLL for (int n = 0; n < panels; n++) {
            steps[n] = q_four_steps(w + n * 16 * depth);
            _mm_prefetch((const char *)((uintptr_t)w + (uintptr_t)((n + panels) * 16 * depth)), _MM_HINT_T0);
            excess[n] = _mm512_dpbusd_epi32(excess[n], _mm512_set1_epi8(-128), steps[n]);
            RL_IN_REGISTER(excess[n]);
        }
        RL_UNROLL for (int i = 0; i < pixels * panels; i++) {
            const vi x = i_splat(quads[i / panels * (depth / 4) + k]);
            dots[i] = _mm512_dpbusd_epi32(dots[i], x, steps[i % panels]);
            RL_IN_REGISTER(dots[i]);
        }
    }
    RL_UNROLL for (int i = 0; i < pixels * panels; i++)
        i_write_i32(sums + i / panels * RL_BLOCK + i % panels * 16, i_subtract(dots[i], excess[i % panels]));
}
#else
/* Writes one pixel's inputs as pairs of 16-bit numbers, after those of the pixels before it. */
RL_VECTOR void q_widen_1(i32 *pairs, idx pixel, const i8 *x, idx depth) {
    for (idx k = 0; k < depth; k += 8) {
        __m128i *to = (__m128i *)(void *)(pairs + (pixel * depth + k) / 2);
        _mm_storeu_si128(to, _mm_cvtepi8_epi16(_mm_loadu_si64(x + k)));
    }
}

#define q_tile q_pair_tile
#endif
#define q_widen_4 q_widen_1
#define q_widen_8 q_widen_1

RL_VECTOR void q_dots(i32 *sums, const i32 *quads, const i8 *w, idx depth, idx columns, int pixels,
                      int panels) {
    for (; columns >= 16 * panels; columns -= 16 * panels, sums += 16 * panels, w += 16 * panels * depth)
        q_tile(sums, quads, w, depth, pixels, panels);
    for (; columns > 0; columns -= 16, sums += 16, w += 16 * depth) q_tile(sums, quads, w, depth, pixels, 1);
}

RL_ROUTINE void q_dots_1(i32 *sums, const i32 *quads, const i8 *w, idx depth, idx columns) {
    q_dots(sums, quads, w, depth, columns, 1, 4);
}

RL_ROUTINE void q_dots_4(i32 *sums, const i32 *quads, const i8 *w, idx depth, idx columns) {
    q_dots(sums, quads, w, depth, columns, 4, 2);
}

RL_ROUTINE void q_dots_8(i32 *sums, const i32 *quads, const i8 *w, idx depth, idx columns) {
    q_dots(sums, quads, w, depth, columns, 8, 2);
}

/* int16 inputs are pairs already. */
RL_VECTOR void q_widen16_1(i32 *pairs, idx pixel, const i16 *x, idx depth) {
    copy_bytes(pairs + pixel * (depth / 2), x, (size_t)depth * sizeof *x);
}
#define q_widen16_4 q_widen16_1
#define q_widen16_8 q_widen16_1

#define RL_DOTS16(pixels)                                                                               \
    RL_ROUTINE void q_dots16_##pixels(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns) { \
        for (idx column = 0; column < columns; column += 16)                                            \
            q_pair_tile(sums + column, pairs, w + column * depth, depth, pixels, 1);                    \
    }
RL_DOTS16(1)
RL_DOTS16(4)
RL_DOTS16(8)

RL_ROUTINE void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx channels) {
    for (idx first = 0; first < channels; first += 16) {
        vi sum = i_splat(0);
        for (idx tap = 0; tap < count; tap++, w += 16) {
            const __m256i x = _mm256_cvtepi8_epi16(q_bytes(taps[tap] + first));
            sum = i_add(sum, _mm512_cvtepi16_epi32(_mm256_mullo_epi16(x, _mm256_cvtepi8_epi16(q_bytes(w)))));
        }
        i_write_i32(sums + first, sum);
    }
}

#endif
