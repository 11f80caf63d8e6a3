/* Products of int8 codes with Arm's DSP extension. rushlight_scalar_int8.h explains each.
 *
 * SMLAD multiplies two pairs of 16-bit numbers. SXTB16 widens bytes 0 and 2 of a word, or with a
 * rotation bytes 1 and 3, so inputs and weights both come in those pairs. The tiles need all
 * fourteen registers, which no C compiler can be made to grant, and so are whole in assembly.
 */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

#if !defined(__ARM_FEATURE_DSP) || !defined(__thumb2__)
#error "This code needs a core with the DSP extension, as in: -mcpu=cortex-m4"
#endif

#include "rushlight_assembly.h"

RL_INLINE int32_t q_word(const i8 *p) {
    int32_t word;
    copy_bytes(&word, p, sizeof word);
    return word;
}

RL_INLINE int32_t q_even(int32_t word) {
    __asm__("sxtb16 %0, %1" : "=r"(word) : "r"(word));
    return word;
}

RL_INLINE int32_t q_odd(int32_t word) {
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));
    return word;
}

/* Writes one pixel's inputs as pairs, which are interleaved with those of the other pixels. */
RL_INLINE void q_widen(i32 *pairs, const i8 *x, idx depth, int pixels) {
    RL_ROLLED for (const i8 *end = x + depth; x != end; x += 8, pairs += 4 * pixels) {
        const int32_t a = q_word(x), b = q_word(x + 4);
        pairs[0] = q_even(a), pairs[pixels] = q_odd(a);
        pairs[2 * pixels] = q_even(b), pairs[3 * pixels] = q_odd(b);
    }
}

RL_ROUTINE void q_widen_1(i32 *pairs, idx pixel, const i8 *x, idx depth) {
    q_widen(pairs + pixel, x, depth, 1);
}

RL_ROUTINE void q_widen_4(i32 *pairs, idx pixel, const i8 *x, idx depth) {
    q_widen(pairs + pixel, x, depth, 4);
}

/* The same pairs from int16 inputs, which then take the same tiles. */
RL_INLINE void q_widen16(i32 *pairs, const i16 *x, idx depth, int pixels) {
    RL_ROLLED for (const i16 *end = x + depth; x != end; x += 4, pairs += 2 * pixels) {
        const int32_t a = q_word((const i8 *)x), b = q_word((const i8 *)(x + 2));
        int32_t even, odd;
        __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(even) : "r"(a), "r"(b));
        __asm__("pkhtb %0, %1, %2, asr #16" : "=r"(odd) : "r"(b), "r"(a));
        pairs[0] = even, pairs[pixels] = odd;
    }
}

RL_ROUTINE void q_widen16_1(i32 *pairs, idx pixel, const i16 *x, idx depth) {
    q_widen16(pairs + pixel, x, depth, 1);
}

RL_ROUTINE void q_widen16_4(i32 *pairs, idx pixel, const i16 *x, idx depth) {
    q_widen16(pairs + pixel, x, depth, 4);
}
#define q_dots16_1 q_dots_1
#define q_dots16_4 q_dots_4

/* Four pixels by two columns, in r4 to r11. A word of weights holds one pair for each column. */
RL_ASSEMBLY void q_dots_4(RL_UNUSED i32 *sums, RL_UNUSED const i32 *pairs, RL_UNUSED const i8 *w,
                          RL_UNUSED idx depth, RL_UNUSED idx columns) {
    __asm__("   add r3, r1, r3, lsl #3\n"
            "   push {r0, r1, r3-r11, lr}\n" /* sums, pairs and their end; columns is at 48 */
            "1: ldrd r4, r5, [r0]\n     ldrd r6, r7, [r0, #256]\n"
            "   ldrd r8, r9, [r0, #512]\n ldrd r10, r11, [r0, #768]\n"
            "   ldr r1, [sp, #4]\n"
            "2: .rept 4\n"
            "   ldr lr, [r2], #4\n      sxtb16 r12, lr\n sxtb16 lr, lr, ror #8\n"
            "   ldrd r0, r3, [r1], #8\n"
            "   smlad r4, r0, r12, r4\n smlad r5, r0, lr, r5\n"
            "   smlad r6, r3, r12, r6\n smlad r7, r3, lr, r7\n"
            "   ldrd r0, r3, [r1], #8\n"
            "   smlad r8, r0, r12, r8\n   smlad r9, r0, lr, r9\n"
            "   smlad r10, r3, r12, r10\n smlad r11, r3, lr, r11\n"
            "   .endr\n"
            "   ldr r0, [sp, #8]\n cmp r1, r0\n bne 2b\n"
            "   ldr r0, [sp]\n"
            "   strd r10, r11, [r0, #768]\n strd r8, r9, [r0, #512]\n"
            "   strd r6, r7, [r0, #256]\n   strd r4, r5, [r0], #8\n"
            "   str r0, [sp]\n"
            "   ldr r3, [sp, #48]\n subs r3, #2\n str r3, [sp, #48]\n bgt 1b\n"
            "   pop {r0, r1, r3-r11, pc}\n");
}

#define RL_DOT(sum, word)                                   \
    "sxtb16 r0, " word "\n smlad " sum ", r0, r12, " sum "\n" \
    "sxtb16 r0, " word ", ror #8\n smlad " sum ", r0, lr, " sum "\n"

/* One pixel by four columns, in r4 to r7. A word of weights holds four steps of one column. */
RL_ASSEMBLY void q_dots_1(RL_UNUSED i32 *sums, RL_UNUSED const i32 *pairs, RL_UNUSED const i8 *w,
                          RL_UNUSED idx depth, RL_UNUSED idx columns) {
    __asm__("   add r3, r1, r3, lsl #1\n"
            "   push {r0, r1, r4-r11, lr}\n" /* sums and pairs; columns is at 44 */
            "1: ldm r0, {r4-r7}\n"
            "   ldr r1, [sp, #4]\n"
            "2: .rept 4\n"
            "   ldrd r12, lr, [r1], #8\n ldm r2!, {r8-r11}\n"
            RL_DOT("r4", "r8") RL_DOT("r5", "r9") RL_DOT("r6", "r10") RL_DOT("r7", "r11")
            "   .endr\n"
            "   cmp r1, r3\n bne 2b\n"
            "   ldr r0, [sp]\n stm r0!, {r4-r7}\n str r0, [sp]\n"
            "   ldr r4, [sp, #44]\n subs r4, #4\n str r4, [sp, #44]\n bgt 1b\n"
            "   pop {r0, r1, r4-r11, pc}\n");
}

/* Adds the products of the low halves to one sum, and of the high halves to another. */
RL_INLINE void q_halves(int32_t *low, int32_t *high, int32_t x, int32_t w) {
    __asm__("smlabb %0, %1, %2, %0" : "+r"(*low) : "r"(x), "r"(w));
    __asm__("smlatt %0, %1, %2, %0" : "+r"(*high) : "r"(x), "r"(w));
}

RL_INLINE void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx channels) {
    RL_ROLLED for (idx first = 0; first < channels; first += 4, sums += 4) {
        int32_t a = 0, b = 0, c = 0, d = 0;
        _Pragma("GCC unroll 9") for (idx tap = 0; tap < count; tap++, w += 4) {
            const int32_t x = q_word(taps[tap] + first), weights = q_word(w);
            q_halves(&a, &c, q_even(x), q_even(weights));
            q_halves(&b, &d, q_odd(x), q_odd(weights));
        }
        sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
    }
}

#endif
