/* Integers for 64-bit Arm with the dot-product instructions. The rest is as for any NEON core.
 *
 * Compilers disagree on the flag that enables them, so this builds without one.
 */
#ifndef RUSHLIGHT_DOTPROD_H
#define RUSHLIGHT_DOTPROD_H

#if defined(__GNUC__) && !defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#define RL_DOTS __attribute__((target("arch=armv8.2-a+dotprod")))
#else
#define RL_DOTS
#endif

RL_INLINE RL_DOTS int32x4_t q_dot(int32x4_t sums, int8x16_t a, int8x16_t b) {
#if defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
    __asm__(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
#else
    return vdotq_s32(sums, a, b);
#endif
}

#include "rushlight_neon_int8.h"

#endif
