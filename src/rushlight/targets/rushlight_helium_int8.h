/* Integers for Helium. rushlight_scalar_int8.h explains the products, and rushlight_codes.h the
 * vectors. */
#ifndef RUSHLIGHT_INT8_H
#define RUSHLIGHT_INT8_H

typedef int32x4_t vi;

RL_VECTOR vi i_splat(int32_t x) { return vdupq_n_s32(x); }
RL_VECTOR vi i_read_i8(const i8 *p) { return vldrbq_s32(p); }
RL_VECTOR vi i_read_i16(const i16 *p) { return vldrhq_s32(p); }
RL_VECTOR void i_write_i8(i8 *p, vi x) { vstrbq_s32(p, x); }
RL_VECTOR void i_write_i16(i16 *p, vi x) { vstrhq_s32(p, x); }
RL_VECTOR vi i_add(vi a, vi b) { return vaddq_s32(a, b); }
RL_VECTOR vi i_subtract(vi a, vi b) { return vsubq_s32(a, b); }
RL_VECTOR vi i_multiply(vi a, vi b) { return vmulq_s32(a, b); }
RL_VECTOR vi i_maximum(vi a, vi b) { return vmaxq_s32(a, b); }
RL_VECTOR vi i_minimum(vi a, vi b) { return vminq_s32(a, b); }
RL_VECTOR vi i_rescale_high(vi x, vi m, vi n) { return vrshlq_s32(vmulhq_s32(x, m), n); }
RL_VECTOR vi i_rescale_high_twice(vi x, vi m, vi n) {
    const vi high = vqrdmulhq_s32(x, m);
    return vrshlq_s32(vaddq_s32(high, vshrq_n_s32(high, 31)), n);
}
#if __ARM_FEATURE_MVE & 2
RL_VECTOR vi i_read_i32(const i32 *p) { return (vi)v_load((const f32 *)p); }
RL_VECTOR void i_write_i32(i32 *p, vi x) { v_store((f32 *)p, (vf)x); }
RL_VECTOR vi i_from_floats(vf x) { /* to Clang, the intrinsic is undefined for a NaN */
    vi whole;
    __asm__("vcvt.s32.f32 %q0, %q1" : "=w"(whole) : "w"(x));
    return whole;
}
RL_VECTOR vf i_to_floats(vi x) { return v_unknown(vcvtq_f32_s32(x)); } /* as f_apart */
#endif

#define RL_HAS_LOOK_UP
RL_VECTOR vi i_look_up(const i8 *table, vi codes) {
    return vldrbq_gather_offset_s32(table, vreinterpretq_u32_s32(vaddq_n_s32(codes, 128)));
}

/* Only the even registers can take these sums, and compilers copy them about. */
RL_ROUTINE RL_APART void q_dots_1(i32 *sums, const i8 *x, const i8 *w, idx depth, idx columns) {
    const i8 *at;
    __asm__ volatile("1: ldrd r4, r6, [%[sums]]\n ldrd r8, r10, [%[sums], #8]\n"
                     "   mov %[at], %[x]\n"
                     "   dls lr, %[steps]\n"
                     "2: vldrb.u8 q0, [%[at]], #16\n"
                     "   vldrb.u8 q1, [%[w]], #16\n vmlava.s8 r4, q0, q1\n"
                     "   vldrb.u8 q2, [%[w]], #16\n vmlava.s8 r6, q0, q2\n"
                     "   vldrb.u8 q1, [%[w]], #16\n vmlava.s8 r8, q0, q1\n"
                     "   vldrb.u8 q2, [%[w]], #16\n vmlava.s8 r10, q0, q2\n"
                     "   le lr, 2b\n"
                     "   strd r4, r6, [%[sums]], #8\n strd r8, r10, [%[sums]], #8\n"
                     "   subs %[columns], #4\n bgt 1b"
                     : [sums] "+r"(sums), [w] "+l"(w), [columns] "+r"(columns), [at] "=&l"(at)
                     : [x] "r"(x), [steps] "r"((size_t)depth / 16)
                     : "r4", "r6", "r8", "r10", "lr", "q0", "q1", "q2", "cc", "memory");
}

#define RL_DOT16(sum)                                           \
    "   vldrb.s16 q2, [%[w]], #8\n vmlava.s16 " sum ", q0, q2\n" \
    "   vldrb.s16 q3, [%[w]], #8\n vmlava.s16 " sum ", q1, q3\n"

RL_ROUTINE RL_APART void q_dots16_1(i32 *sums, const i16 *x, const i8 *w, idx depth, idx columns) {
    const i16 *at;
    __asm__ volatile("1: ldrd r4, r6, [%[sums]]\n ldrd r8, r10, [%[sums], #8]\n"
                     "   mov %[at], %[x]\n"
                     "   dls lr, %[steps]\n"
                     "2: vldrh.u16 q0, [%[at]], #16\n vldrh.u16 q1, [%[at]], #16\n"
                     RL_DOT16("r4") RL_DOT16("r6") RL_DOT16("r8") RL_DOT16("r10")
                     "   le lr, 2b\n"
                     "   strd r4, r6, [%[sums]], #8\n strd r8, r10, [%[sums]], #8\n"
                     "   subs %[columns], #4\n bgt 1b"
                     : [sums] "+r"(sums), [w] "+l"(w), [columns] "+r"(columns), [at] "=&l"(at)
                     : [x] "r"(x), [steps] "r"((size_t)depth / 16)
                     : "r4", "r6", "r8", "r10", "lr", "q0", "q1", "q2", "q3", "cc", "memory");
}

RL_ROUTINE RL_APART void q_depthwise(i32 *sums, const i8 *const *taps, idx count, const i8 *w,
                                     idx channels) {
    RL_ROLLED for (idx first = 0; first < channels; first += 16) {
        int32x4x2_t low = {{i_splat(0), i_splat(0)}}, high = low; /* even and odd channels */
        RL_ROLLED for (idx tap = 0; tap < count; tap++, w += 16) {
            const i8 *x = taps[tap] + first;
            const int16x8_t a = vldrbq_s16(x), b = vldrbq_s16(w);
            low.val[0] = i_add(low.val[0], vmullbq_int_s16(a, b));
            low.val[1] = i_add(low.val[1], vmulltq_int_s16(a, b));
            const int16x8_t c = vldrbq_s16(x + 8), d = vldrbq_s16(w + 8);
            high.val[0] = i_add(high.val[0], vmullbq_int_s16(c, d));
            high.val[1] = i_add(high.val[1], vmulltq_int_s16(c, d));
        }
        vst2q_s32((int32_t *)sums + first, low);
        vst2q_s32((int32_t *)sums + first + 8, high);
    }
}

#endif
