/* The passes of a fast Fourier transform of `length` complex numbers, by decimation in time.
 *
 * The first pass reads the input, and leaves short transforms in the output, in the order that the
 * later passes need. Each of those joins `radix` neighbouring transforms into one, in place. So
 * there is no other memory. `sign` is that of the exponent: -1 forwards, and 1 for the inverse.
 *
 * A real signal goes through as half as many complex numbers, each made of two samples.
 * All arguments but the pointers are constants, and c/kernels/fft.py makes the tables.
 */
#ifndef RUSHLIGHT_FFT_H
#define RUSHLIGHT_FFT_H

#include "rushlight_complex.h"

#define FFT_LARGEST_RADIX 8

/* A butterfly transforms a few vectors, lane by lane. This one takes four that lie `step` apart. */
RL_VECTOR void fft_butterfly_4(vc *z, int step, int sign) {
    const vc even = c_add(z[0], z[2 * step]), even_rest = c_subtract(z[0], z[2 * step]);
    const vc odd = c_add(z[step], z[3 * step]), odd_rest = c_subtract(z[step], z[3 * step]);
    z[0] = c_add(even, odd), z[2 * step] = c_subtract(even, odd);
    z[step] = c_add_turned(even_rest, odd_rest, sign);
    z[3 * step] = c_add_turned(even_rest, odd_rest, -sign);
}

RL_VECTOR void fft_butterfly_8(vc *z, int sign) {
    const float half_root = 0.707106781f;
    fft_butterfly_4(z, 2, sign), fft_butterfly_4(z + 1, 2, sign);
    const vc even[] = {z[0], z[2], z[4], z[6]};
    const vc odd[] = {z[1], c_add_turned(z[3], z[3], sign), z[5], c_add_turned(z[7], z[7], -sign)};
    z[0] = c_add(even[0], odd[0]), z[4] = c_subtract(even[0], odd[0]);
    z[1] = c_add_scaled(even[1], odd[1], half_root), z[5] = c_add_scaled(even[1], odd[1], -half_root);
    z[2] = c_add_turned(even[2], odd[2], sign), z[6] = c_add_turned(even[2], odd[2], -sign);
    z[3] = c_add_scaled(even[3], odd[3], -half_root), z[7] = c_add_scaled(even[3], odd[3], half_root);
}

/* For a radix of 3, 5 or 7. Terms from opposite ends share a cosine, and a sine but for its sign. */
RL_VECTOR void fft_butterfly_odd(vc *z, int radix, int sign) {
    static const float cosines[][4] = {
        {1, -0.5f}, {1, 0.309016994f, -0.809016994f}, {1, 0.623489802f, -0.222520934f, -0.900968868f}};
    static const float sines[][4] = {
        {0, 0.866025404f}, {0, 0.951056516f, 0.587785252f}, {0, 0.781831482f, 0.974927912f, 0.433883739f}};
    const int half = radix / 2;
    const vc first = z[0];
    vc sums[FFT_LARGEST_RADIX / 2], differences[FFT_LARGEST_RADIX / 2];
    RL_UNROLL for (int j = 1; j <= half; j++) {
        sums[j] = c_add(z[j], z[radix - j]), differences[j] = c_subtract(z[j], z[radix - j]);
        z[0] = c_add(z[0], sums[j]);
    }
    RL_UNROLL for (int k = 1; k <= half; k++) {
        vc along = c_add_scaled(first, sums[1], cosines[half - 1][k]);
        vc across = c_scale(differences[1], sines[half - 1][k]);
        RL_UNROLL for (int j = 2; j <= half; j++) {
            const int turn = j * k % radix, near = turn <= half ? turn : radix - turn;
            const float sine = sines[half - 1][near];
            along = c_add_scaled(along, sums[j], cosines[half - 1][near]);
            across = c_add_scaled(across, differences[j], turn == near ? sine : -sine);
        }
        z[k] = c_add_turned(along, across, sign), z[radix - k] = c_add_turned(along, across, -sign);
    }
}

RL_VECTOR void fft_butterfly(vc *z, int radix, int sign) {
    if (radix == 2) {
        const vc sum = c_add(z[0], z[1]);
        z[1] = c_subtract(z[0], z[1]), z[0] = sum;
    }
    if (radix == 4) fft_butterfly_4(z, 1, sign);
    if (radix == 8) fft_butterfly_8(z, sign);
    if (radix % 2) fft_butterfly_odd(z, radix, sign);
}

/* From a real signal's spectrum `x`, some bins of the spectrum of its samples in pairs. */
RL_VECTOR vc fft_paired_bins(const f32 *x, const f32 *factors, idx k, idx length, int count) {
    const vc a = c_load(x + 2 * k, count), b = c_conjugate(c_load_backwards(x + 2 * (length - k), count));
    return c_add(c_add(a, b), c_multiply(c_subtract(a, b), c_load(factors + 2 * k, count)));
}

RL_VECTOR void fft_first_butterflies(f32 *out, const f32 *x, const f32 *factors, const i32 *places,
                                     idx first, int count, idx length, int radix, int sign) {
    vc z[FFT_LARGEST_RADIX];
    RL_UNROLL for (int j = 0; j < radix; j++) {
        const idx k = first + j * (length / radix);
        z[j] = factors ? fft_paired_bins(x, factors, k, length, count) : c_load(x + 2 * k, count);
    }
    /* The bins at both ends count as real. */
    if (factors && !first) z[0] = c_with_first(z[0], x[0] + x[2 * length], x[0] - x[2 * length]);
    fft_butterfly(z, radix, sign);
    f32 *to[PAIRS], lanes[2 * PAIRS];
    RL_UNROLL for (int i = 0; i < count; i++) to[i] = out + places[first + i];
    RL_UNROLL for (int j = 0; j < radix; j++) {
        c_store(PAIRS > 1 ? lanes : to[0] + 2 * j, z[j], PAIRS);
        RL_UNROLL for (int i = 0; i < count * (PAIRS > 1); i++) copy_bytes(to[i] + 2 * j, lanes + 2 * i, 8);
    }
}

/* With `factors`, the input is the `length + 1` bins of a real signal. */
RL_VECTOR void fft_first_pass(f32 *out, const f32 *x, const f32 *factors, const i32 *places, idx length,
                              int radix, int sign) {
    const idx all = length / radix, whole = all - all % PAIRS;
    RL_ROLLED for (idx i = 0; i < whole; i += PAIRS)
        fft_first_butterflies(out, x, factors, places, i, PAIRS, length, radix, sign);
    RL_ROLLED for (idx i = whole; i < all; i++)
        fft_first_butterflies(out, x, factors, places, i, 1, length, radix, sign);
}

RL_VECTOR void fft_butterflies(f32 *p, const f32 *twiddles, int count, idx span, int radix, int sign) {
    vc z[FFT_LARGEST_RADIX];
    z[0] = c_load(p, count);
    RL_UNROLL for (int j = 1; j < radix; j++)
        z[j] = c_multiply(c_load(p + 2 * j * span, count), c_load(twiddles + 2 * (j - 1) * span, count));
    fft_butterfly(z, radix, sign);
    RL_UNROLL for (int j = 0; j < radix; j++) c_store(p + 2 * j * span, z[j], count);
}

/* Joins transforms of `span` numbers. */
RL_VECTOR void fft_pass(f32 *out, const f32 *twiddles, idx length, idx span, int radix, int sign) {
    const idx whole = span - span % PAIRS;
    RL_ROLLED for (f32 *p = out; p != out + 2 * length; p += 2 * radix * span) {
        RL_ROLLED for (idx k = 0; k < whole; k += PAIRS)
            fft_butterflies(p + 2 * k, twiddles + 2 * k, PAIRS, span, radix, sign);
        if (whole < span) fft_butterflies(p + 2 * whole, twiddles + 2 * whole, (int)(span % PAIRS), span, radix, sign);
    }
}

RL_VECTOR void fft_real_bins(f32 *low, f32 *high, const f32 *factors, int count) {
    const vc a = c_load(low, count), b = c_conjugate(c_load_backwards(high, count));
    const vc part = c_multiply(c_subtract(a, b), c_load(factors, count));
    c_store(low, c_add(b, part), count);
    c_store_backwards(high, c_conjugate(c_subtract(a, part)), count);
}

/* Turns the spectrum of a real signal's samples in pairs into its own `length + 1` bins. */
RL_VECTOR void fft_real_spectrum(f32 *out, const f32 *factors, idx length) {
    const idx all = length / 2, whole = all - all % PAIRS;
    const float even = out[0], odd = out[1];
    out[0] = even + odd, out[2 * length] = even - odd;
    out[1] = out[2 * length + 1] = 0.0f;
    RL_ROLLED for (idx k = 1; k <= whole; k += PAIRS)
        fft_real_bins(out + 2 * k, out + 2 * (length - k), factors + 2 * k, PAIRS);
    RL_ROLLED for (idx k = whole + 1; k <= all; k++)
        fft_real_bins(out + 2 * k, out + 2 * (length - k), factors + 2 * k, 1);
}

#endif
