/* Measures what this core can do at best. Built after a target's vector header. */
#define CHAINS 12

RL_TARGET float rl_multiply_add(size_t rounds, float seed) {
    vf sums[CHAINS], total = v_splat(0.0f);
    const vf factor = v_splat(seed);
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] = v_splat((float)i);
    for (size_t round = 0; round < rounds; round++)
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++)
            sums[i] = v_fma(sums[i], factor, factor);
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) total = v_add(total, sums[i]);
    return v_sum(total);
}

RL_TARGET float rl_read(const f32 *data, size_t count, size_t rounds) {
    vf sums[8], total = v_splat(0.0f);
    RL_UNROLL for (int i = 0; i < 8; i++) sums[i] = v_splat(0.0f);
    for (size_t round = 0; round < rounds; round++)
        for (size_t at = 0; at + 8 * LANES <= count; at += 8 * LANES)
            RL_UNROLL for (int i = 0; i < 8; i++)
                sums[i] = v_add(sums[i], v_load(data + at + i * LANES));
    RL_UNROLL for (int i = 0; i < 8; i++) total = v_add(total, sums[i]);
    return v_sum(total);
}
