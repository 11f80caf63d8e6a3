/* Products of int8 codes in Thumb-1, for a Cortex-M0+. rushlight_scalar_int8.h explains each.
 *
 * Most instructions reach only eight registers, and a signed byte loads only from the sum of two of
 * them. So the loops share their offsets between pointers, and keep their sums in r8 to r11, which
 * an addition can reach. C compilers do neither.
 */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

#if !defined(__thumb__)
#error "This code needs a Cortex-M, as in: -mcpu=cortex-m0plus -mthumb"
#endif

#include "rushlight_assembly.h"

#define RL_ONLY_ALIGNED_WORDS

/* After this the fifth argument is at 36 on the stack. */
#define RL_ENTER                                          \
    ".syntax unified\n push {r4-r7, lr}\n"                \
    "mov r4, r8\n mov r5, r9\n mov r6, r10\n mov r7, r11\n" \
    "push {r4-r7}\n"
#define RL_LEAVE                                          \
    "pop {r4-r7}\n"                                       \
    "mov r8, r4\n mov r9, r5\n mov r10, r6\n mov r11, r7\n" \
    "pop {r4-r7, pc}\n"
#define RL_SET_SUMS(a, b, c, d) "mov r8, " a "\n mov r9, " b "\n mov r10, " c "\n mov r11, " d "\n"
#define RL_PRODUCT(sum, weight, input) "ldrsb r7, " weight "\n muls r7, " input ", r7\n add " sum ", r7\n"

/* Each column's weights lie in one piece. r1 to r5 point to the ends of the inputs and of four
 * columns, and r0 counts up to zero. `load` puts an input into r6, and `rewind` undoes its steps. */
#define RL_DOTS(load, rewind)                                                                       \
    RL_ENTER                                                                                        \
    "   ldr r4, [sp, #36]\n lsls r4, r4, #2\n adds r4, r4, r0\n str r4, [sp, #36]\n"                \
    "   mov r12, r0\n mov lr, r3\n adds r1, r1, r3\n movs r5, r2\n"                                 \
    "1: ldm r0!, {r2, r3, r4, r6}\n" RL_SET_SUMS("r2", "r3", "r4", "r6")                            \
    "   mov r0, lr\n adds r2, r5, r0\n adds r3, r2, r0\n adds r4, r3, r0\n adds r5, r4, r0\n"       \
    "   rsbs r0, r0, #0\n"                                                                          \
    "2: .rept 4\n" load                                                                             \
    RL_PRODUCT("r8", "[r2, r0]", "r6") RL_PRODUCT("r9", "[r3, r0]", "r6")                           \
    RL_PRODUCT("r10", "[r4, r0]", "r6") RL_PRODUCT("r11", "[r5, r0]", "r6")                         \
    "   adds r0, #1\n"                                                                              \
    "   .endr\n"                                                                                    \
    "   bne 2b\n" rewind                                                                            \
    "   mov r2, r8\n mov r3, r9\n mov r4, r10\n mov r6, r11\n"                                      \
    "   mov r0, r12\n stm r0!, {r2, r3, r4, r6}\n mov r12, r0\n"                                    \
    "   ldr r2, [sp, #36]\n cmp r0, r2\n bne 1b\n" RL_LEAVE

RL_ASSEMBLY void q_dots_1(RL_UNUSED i32 *sums, RL_UNUSED const i8 *x, RL_UNUSED const i8 *w,
                          RL_UNUSED idx depth, RL_UNUSED idx columns) {
    __asm__(RL_DOTS("ldrsb r6, [r1, r0]\n", ""));
}

/* An input takes two bytes, so its pointer takes a step too. */
RL_ASSEMBLY void q_dots16_1(RL_UNUSED i32 *sums, RL_UNUSED const i16 *x, RL_UNUSED const i8 *w,
                            RL_UNUSED idx depth, RL_UNUSED idx columns) {
    __asm__(RL_DOTS("ldrsh r6, [r1, r0]\n adds r1, #1\n", "mov r0, lr\n subs r1, r1, r0\n"));
}

#define RL_TAP(sum, channel) "ldrsb r6, [r2, " channel "]\n" RL_PRODUCT(sum, "[r3, " channel "]", "r6")

/* Four channels at a time. r4 and r5 number the first two, and r3 lags behind the weights by r4. */
RL_ASSEMBLY void q_depthwise(RL_UNUSED i32 *sums, RL_UNUSED const i8 *const *taps, RL_UNUSED idx count,
                             RL_UNUSED const i8 *w, RL_UNUSED idx channels) {
    __asm__(RL_ENTER
            "   lsls r2, r2, #2\n adds r2, r2, r1\n mov lr, r2\n mov r12, r1\n movs r4, #0\n"
            "1: movs r2, #0\n" RL_SET_SUMS("r2", "r2", "r2", "r2")
            "   mov r1, r12\n adds r5, r4, #1\n"
            "2: ldm r1!, {r2}\n" RL_TAP("r8", "r4") RL_TAP("r9", "r5")
            "   adds r2, #2\n adds r3, #2\n" RL_TAP("r10", "r4") RL_TAP("r11", "r5")
            "   adds r3, #2\n cmp r1, lr\n bne 2b\n"
            "   mov r1, r8\n mov r2, r9\n mov r5, r10\n mov r6, r11\n stm r0!, {r1, r2, r5, r6}\n"
            "   adds r4, #4\n subs r3, #4\n"
            "   ldr r2, [sp, #36]\n cmp r4, r2\n bne 1b\n" RL_LEAVE);
}

#endif
