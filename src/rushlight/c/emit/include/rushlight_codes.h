/* What integer kernels need on every target, over that target's own integer header. */
#ifndef RUSHLIGHT_CODES_H
#define RUSHLIGHT_CODES_H

/* These two take sizes that are known, and avoid the C library, which may go byte by byte. */
#if defined(RL_GNU_C) && defined(RL_ONLY_ALIGNED_WORDS)
RL_ROUTINE RL_APART void q_copy(void *destination, const void *source, idx size) {
    i8 *to = destination, *const end = to + size;
    const i8 *from = source;
    if (((uintptr_t)to | (uintptr_t)from | (uintptr_t)size) % 4) {
        RL_ROLLED for (; to != end; to++, from++) *(volatile i8 *)to = *from; /* never a call */
    } else {
        RL_ROLLED for (; to != end; to += 4, from += 4) *(volatile i32 *)to = *(const i32 *)from;
    }
}

RL_ROUTINE RL_APART void q_fill(void *start, i8 code, idx size) {
    i8 *to = start, *const end = to + size;
    if (((uintptr_t)to | (uintptr_t)size) % 4) {
        RL_ROLLED for (; to != end; to++) *(volatile i8 *)to = code;
    } else {
        RL_ROLLED for (; to != end; to += 4) *(volatile i32 *)to = (i32)((u8)code * 0x01010101u);
    }
}
#elif defined(RL_GNU_C)
typedef uint32_t RL_ALIAS __attribute__((vector_size(16), aligned(1))) q_piece;

RL_INLINE void q_copy(void *restrict destination, const void *restrict source, idx size) {
    i8 *const to = (i8 *)destination;
    const i8 *const from = (const i8 *)source;
    const idx whole = size - size % 16;
    RL_UNROLL for (idx i = 0; i < whole; i += 16) {
        *(q_piece *)(to + i) = *(const q_piece *)(from + i);
        __asm__("" ::: "memory"); /* or the loop would become a call */
    }
    copy_bytes(to + whole, from + whole, (size_t)size % 16);
}

/* It stores whole vectors, since a load of one would wait for several narrower stores. */
RL_VECTOR void q_fill(void *to, i8 code, idx size) {
    typedef uint32_t RL_ALIAS __attribute__((vector_size(LANES > 4 ? 4 * LANES : 16), aligned(1))) wide;
    const idx rest = size % (idx)sizeof(wide);
    const wide piece = (wide){0} + (uint8_t)code * 0x01010101u;
    RL_UNROLL for (idx i = 0; i < size - rest; i += (idx)sizeof(wide)) {
        *(wide *)((i8 *)to + i) = piece;
        __asm__("" ::: "memory");
    }
    __builtin_memset((i8 *)to + size - rest, code, (size_t)rest);
}
#else
#define q_copy memcpy
#define q_fill memset
#endif

/* The channels from `first` on, which are too few for q_depthwise. */
RL_ROUTINE void q_depthwise_rest(i32 *sums, const i8 *const *taps, idx count, const i8 *w, idx first,
                                 idx channels) {
    RL_ROLLED for (idx channel = first; channel < channels; channel++, w++) {
        int32_t sum = 0;
        for (idx tap = 0; tap < count; tap++) sum += taps[tap][channel] * w[tap * (channels - first)];
        sums[channel] = sum;
    }
}

#if LANES > 1
/* A `vi` holds int32 lanes, or narrower ones widened. Its operations are named as the IR's are.
 * i_from_floats takes floats that are in range, and makes zero of a NaN. */
RL_VECTOR vi i_cast(vi x) { return x; }

#ifndef RL_HAS_INTEGER_PARTS
#define RL_INTEGER_ACCESS(T)                                                  \
    RL_VECTOR vi i_load_##T(const T *p, int count) {                          \
        T part[LANES] = {0};                                                  \
        if (count == LANES) return i_read_##T(p);                             \
        copy_bytes(part, p, (size_t)count * sizeof *p);                       \
        return i_read_##T(part);                                              \
    }                                                                         \
    RL_VECTOR void i_store_##T(T *p, vi x, int count) {                       \
        T part[LANES];                                                        \
        i_write_##T(count == LANES ? p : part, x);                            \
        if (count < LANES) copy_bytes(p, part, (size_t)count * sizeof *p);    \
    }

RL_INTEGER_ACCESS(i8)
RL_INTEGER_ACCESS(i16)
RL_INTEGER_ACCESS(i32)
#endif

RL_VECTOR vi i_from_bits(vf x) {
    vi bits;
    copy_bytes(&bits, &x, sizeof bits);
    return bits;
}

RL_VECTOR int32_t i_sum(vi x) {
    i32 lanes[LANES];
    uint32_t sum = 0;
    i_write_i32(lanes, x);
    RL_UNROLL for (int i = 0; i < LANES; i++) sum += (uint32_t)lanes[i];
    return (int32_t)sum;
}

/* The entries of a table that has one for each code, from -128 on. */
#ifndef RL_HAS_LOOK_UP
RL_VECTOR vi i_look_up(const i8 *table, vi codes) {
    i32 lanes[LANES];
    i8 entries[LANES];
    i_write_i32(lanes, codes);
    RL_UNROLL for (int i = 0; i < LANES; i++) entries[i] = table[128 + (i8)lanes[i]];
    return i_read_i8(entries);
}
#endif
#endif

/* As q_depthwise_rest and q_depthwise, for int16 inputs. */
RL_ROUTINE void q_depthwise16_rest(i32 *sums, const i16 *const *taps, idx count, const i8 *w, idx first,
                                   idx channels) {
    const idx width = channels - first;
    idx channel = first;
#if LANES > 1
    RL_ROLLED for (; channel + LANES <= channels; channel += LANES, w += LANES) {
        vi sum = i_splat(0);
        for (idx tap = 0; tap < count; tap++)
            sum = i_add(sum, i_multiply(i_read_i16(taps[tap] + channel), i_read_i8(w + tap * width)));
        i_write_i32(sums + channel, sum);
    }
#endif
    RL_ROLLED for (; channel < channels; channel++, w++) {
        int32_t sum = 0;
        for (idx tap = 0; tap < count; tap++) sum += (int32_t)taps[tap][channel] * w[tap * width];
        sums[channel] = sum;
    }
}

RL_VECTOR void q_depthwise16(i32 *sums, const i16 *const *taps, idx count, const i8 *w, idx channels) {
    q_depthwise16_rest(sums, taps, count, w, 0, channels);
}

#endif
