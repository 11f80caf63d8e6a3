/* Running sums and products with about twice a float's precision, from float operations alone.
 *
 * A total is `high + low`. `high` is the plain float result, and `low` gathers its rounding errors.
 */
#ifndef RUSHLIGHT_SCAN_H
#define RUSHLIGHT_SCAN_H

typedef struct {
    vf high, low;
} rl_scan;

RL_VECTOR rl_scan rl_scan_start(float identity) {
    const rl_scan total = {v_splat(identity), v_splat(0.0f)};
    return total;
}

/* Once anything has overflowed, `low` is not a number and `high` alone is the result. */
RL_VECTOR vf rl_scan_value(rl_scan total) {
    const vm finite = v_less(v_abs(total.low), v_splat(RL_INFINITY));
    return v_select(finite, v_add(total.high, total.low), total.high);
}

/* Moves into `high` all that it can hold, so that `low` stays too small for its errors to count. */
RL_VECTOR rl_scan rl_scan_normalise(rl_scan total) {
    const vf high = rl_scan_value(total);
    const rl_scan next = {high, v_subtract(total.low, v_subtract(high, total.high))};
    return next;
}

/* Knuth's two-sum gives the exact error of an addition. */
RL_VECTOR rl_scan rl_scan_add(rl_scan total, vf x) {
    const vf sum = v_add(total.high, x), taken = v_subtract(sum, total.high);
    const vf error = v_add(v_subtract(total.high, v_subtract(sum, taken)), v_subtract(x, taken));
    const rl_scan next = {sum, v_add(total.low, error)};
    return next;
}

/* The upper 12 bits of the significand, by Veltkamp's split. */
RL_VECTOR vf v_upper_half(vf x) {
    const vf scaled = v_multiply(x, v_splat(4097.0f));
    return v_subtract(scaled, v_subtract(scaled, x));
}

/* Dekker's product gives the exact error of a multiplication, since products of halves are exact. */
RL_VECTOR rl_scan rl_scan_multiply(rl_scan total, vf x) {
    const vf a = v_upper_half(total.high), a_rest = v_subtract(total.high, a);
    const vf b = v_upper_half(x), b_rest = v_subtract(x, b);
    const vf product = v_multiply(total.high, x);
    const vf error = v_fma(a_rest, b, v_fma(a, b_rest, v_fma(a, b, v_negate(product))));
    const rl_scan next = {product, v_fma(total.low, x, v_fma(a_rest, b_rest, error))};
    return next;
}

#endif
