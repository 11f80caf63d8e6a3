/* Products with weights in groups, for AVX2. rushlight_scalar_groups.h explains them. */
#ifndef RUSHLIGHT_GROUPS_H
#define RUSHLIGHT_GROUPS_H

#if defined(RL_GNU_C) /* or GCC reorders the sums, and runs out of registers */
#define RL_KEEP(a, b) __asm__("" : "+x"(a), "+x"(b))
#else
#define RL_KEEP(a, b)
#endif

/* The words of eight columns that hold the codes of inputs `4 * quad` to `4 * quad + 3`. */
RL_VECTOR __m256i g_words(const u8 *w, int bits, int quad, int half) {
    return _mm256_loadu_si256((const __m256i *)(const void *)(w + 64 * (quad * bits / 8) + 32 * half));
}

/* Asks for the weights of a later block, since a single pixel waits for nothing but memory. */
RL_VECTOR void g_prefetch(const u8 *w, int pixels, int size) {
    if (pixels == 1) {
        RL_UNROLL for (int i = 0; i < size; i += 64)
            _mm_prefetch((const char *)((uintptr_t)w + 2048 + (uintptr_t)i), _MM_HINT_T0);
    }
}

RL_VECTOR void g_add_floats(f32 *sums, int pixels, idx block, int depth, const u8 *w, int bits,
                            const f32 *scales, const f32 *offsets, const f32 *const *x) {
    const int copies = pixels == 1 ? 2 : 1; /* which take inputs in turn, to hide latency */
    const __m256i mask = _mm256_set1_epi32((1 << bits) - 1);
    __m256 dots[4][2];
    g_prefetch(w, pixels, 2 * depth * bits);
    RL_UNROLL for (int p = 0; p < pixels * copies; p++) dots[p][0] = dots[p][1] = _mm256_setzero_ps();
    RL_ROLLED for (int first = 0; first < depth; first += 8, w += 16 * bits) {
        RL_UNROLL for (int k = 0; k < 8; k++) {
            __m256 steps[2];
            RL_UNROLL for (int h = 0; h < 2; h++) {
                const __m256i moved = _mm256_srli_epi32(g_words(w, bits, k / 4, h), 8 * (k % 4) + k / 4 * bits % 8);
                steps[h] = _mm256_sub_ps(_mm256_cvtepi32_ps(_mm256_and_si256(moved, mask)), _mm256_loadu_ps(offsets + 8 * h));
            }
            RL_UNROLL for (int p = 0; p < pixels; p++) {
                const __m256 input = _mm256_set1_ps(x[p][block * depth + first + k]);
                __m256 *dot = dots[p + k % copies];
                RL_UNROLL for (int h = 0; h < 2; h++) dot[h] = _mm256_fmadd_ps(input, steps[h], dot[h]);
                RL_KEEP(dot[0], dot[1]);
            }
        }
    }
    RL_UNROLL for (int p = 0; p < pixels; p++) {
        RL_UNROLL for (int h = 0; h < 2; h++) {
            f32 *sum = sums + 16 * p + 8 * h;
            const __m256 dot = copies == 1 ? dots[p][h] : _mm256_add_ps(dots[0][h], dots[1][h]);
            _mm256_storeu_ps(sum, _mm256_fmadd_ps(dot, _mm256_loadu_ps(scales + 8 * h), _mm256_loadu_ps(sum)));
        }
    }
}

/* The products with four bits of each code: all of a 4-bit one, or the `upper` or lower half of an
 * 8-bit one. Sixteen such products fit 16 bits, so they are widened only once a block. */
RL_VECTOR void g_nibble_dots(__m256i dots[4][2], int pixels, idx block, int depth, const u8 *w,
                             int bits, int upper, const i8 *const *x) {
    const __m256i mask = _mm256_set1_epi8(15);
    RL_UNROLL for (int quad = 0; quad < depth / 4; quad++) {
        __m256i codes[2];
        RL_UNROLL for (int h = 0; h < 2; h++) {
            const __m256i words = g_words(w, bits, quad, h);
            const int high = bits == 4 ? quad % 2 : upper;
            codes[h] = _mm256_and_si256(high ? _mm256_srli_epi16(words, 4) : words, mask);
        }
        RL_UNROLL for (int p = 0; p < pixels; p++) {
            int32_t four;
            copy_bytes(&four, x[p] + block * depth + 4 * quad, sizeof four);
            RL_UNROLL for (int h = 0; h < 2; h++) {
                const __m256i pairs = _mm256_maddubs_epi16(codes[h], _mm256_set1_epi32(four));
                dots[p][h] = quad ? _mm256_add_epi16(dots[p][h], pairs) : pairs;
            }
            RL_KEEP(dots[p][0], dots[p][1]);
        }
    }
    RL_UNROLL for (int p = 0; p < pixels; p++) {
        RL_UNROLL for (int h = 0; h < 2; h++)
            dots[p][h] = _mm256_madd_epi16(dots[p][h], _mm256_set1_epi16(upper ? 16 : 1));
    }
}

RL_VECTOR void g_add_codes(f32 *sums, int pixels, idx block, int depth, const u8 *w, int bits,
                           const f32 *scales, const f32 *offsets, const i8 *const *x,
                           const f32 *const *steps, const f32 *const *totals) {
    __m256i lower[4][2], upper[4][2];
    g_prefetch(w, pixels, 2 * depth * bits);
    g_nibble_dots(lower, pixels, block, depth, w, bits, 0, x);
    if (bits == 8) g_nibble_dots(upper, pixels, block, depth, w, bits, 1, x);
    RL_UNROLL for (int p = 0; p < pixels; p++) {
        const __m256 step = _mm256_set1_ps(steps[p][block]), total = _mm256_set1_ps(totals[p][block]);
        RL_UNROLL for (int h = 0; h < 2; h++) {
            f32 *sum = sums + 16 * p + 8 * h;
            const __m256i dot = bits == 8 ? _mm256_add_epi32(lower[p][h], upper[p][h]) : lower[p][h];
            const __m256 exact = _mm256_fnmadd_ps(_mm256_loadu_ps(offsets + 8 * h), total, _mm256_cvtepi32_ps(dot));
            const __m256 scale = _mm256_mul_ps(_mm256_loadu_ps(scales + 8 * h), step);
            _mm256_storeu_ps(sum, _mm256_add_ps(_mm256_loadu_ps(sum), _mm256_mul_ps(exact, scale)));
        }
    }
}

#endif
