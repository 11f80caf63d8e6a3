/* Products of int8 codes for 32-bit RISC-V. rushlight_scalar_int8.h explains each.
 *
 * A product takes two instructions and each of its operands one more, so the tiles use the many
 * registers to load as little as they can. The weights of one step lie side by side.
 */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

#define RL_ONLY_ALIGNED_WORDS

/* Settles a sum here. A compiler would otherwise load several steps ahead, and run out of registers. */
#if defined(RL_GNU_C)
#define RL_SETTLE(sum) __asm__ volatile("" : "+r"(sum) : : "memory")
#else
#define RL_SETTLE(sum) (void)0
#endif

/* Adds one input's products with four weights. */
RL_INLINE void q_add_products(int32_t *s, int32_t input, const int32_t *weights) {
    RL_UNROLL for (int i = 0; i < 4; i++) {
        s[i] += input * weights[i];
        RL_SETTLE(s[i]);
    }
}

/* The inputs of four pixels take turns. */
#define RL_WIDEN(name, T)                                                         \
    RL_ROUTINE RL_APART void name(i32 *pairs, idx pixel, const T *x, idx depth) { \
        i16 *to = (i16 *)pairs + pixel;                                           \
        RL_ROLLED for (const T *end = x + depth; x != end; x += 4, to += 16)      \
            RL_UNROLL for (int k = 0; k < 4; k++) to[4 * k] = x[k];               \
    }
RL_WIDEN(q_widen_4, i8)
RL_WIDEN(q_widen16_4, i16)

RL_ROUTINE RL_APART void q_dots_4(i32 *sums, const i32 *pairs, const i8 *w, idx depth, idx columns) {
    const i16 *const first = (const i16 *)pairs, *const end = first + 4 * depth;
    RL_ROLLED for (const i32 *last = sums + columns; sums != last; sums += 4) {
        int32_t s[4][4];
        RL_UNROLL for (int p = 0; p < 4; p++)
            RL_UNROLL for (int i = 0; i < 4; i++) s[p][i] = sums[p * RL_BLOCK + i];
        RL_ROLLED for (const i16 *x = first; x != end;)
            RL_UNROLL for (int k = 0; k < 4; k++, x += 4, w += 4) {
                const int32_t weights[] = {w[0], w[1], w[2], w[3]};
                RL_UNROLL for (int p = 0; p < 4; p++) q_add_products(s[p], x[p], weights);
            }
        RL_UNROLL for (int p = 0; p < 4; p++)
            RL_UNROLL for (int i = 0; i < 4; i++) sums[p * RL_BLOCK + i] = s[p][i];
    }
}
#define q_dots16_4 q_dots_4

#define RL_DOTS(name, T)                                                                            \
    RL_ROUTINE RL_APART void name(i32 *sums, const T *first, const i8 *w, idx depth, idx columns) { \
        const T *const end = first + depth;                                                         \
        RL_ROLLED for (const i32 *last = sums + columns; sums != last; sums += 4) {                 \
            int32_t s[] = {sums[0], sums[1], sums[2], sums[3]};                                     \
            RL_ROLLED for (const T *x = first; x != end;)                                           \
                RL_UNROLL for (int k = 0; k < 8; k++, x++, w += 4) {                                \
                    const int32_t weights[] = {w[0], w[1], w[2], w[3]};                             \
                    q_add_products(s, *x, weights);                                                 \
                }                                                                                   \
            RL_UNROLL for (int i = 0; i < 4; i++) sums[i] = s[i];                                   \
        }                                                                                           \
    }
RL_DOTS(q_dots_1, i8)
RL_DOTS(q_dots16_1, i16)

RL_ROUTINE RL_APART void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w,
                                     idx channels) {
    RL_ROLLED for (idx first = 0; first < channels; first += 8) {
        int32_t s[8] = {0};
        RL_ROLLED for (const i8 *const *tap = taps; tap != taps + count; tap++, w += 8) {
            const i8 *const x = *tap + first;
            RL_UNROLL for (int i = 0; i < 8; i++) s[i] += x[i] * w[i];
        }
        RL_UNROLL for (int i = 0; i < 8; i++) sums[first + i] = s[i];
    }
}

#endif
