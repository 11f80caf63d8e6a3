#ifndef INT8_LINEAR_H
#define INT8_LINEAR_H

#include <stdbool.h>
#include <stdint.h>

/* The arguments of example::int8_linear in the order of its schema, and then its result.
 * `bias` may be NULL. Returns 0 on success. */
int int8_linear(const float *x, const int8_t *weight, const float *bias, int32_t *sums, bool *ready,
                int64_t rows, int64_t inputs, int64_t outputs, double input_scale,
                int64_t zero_point, double weight_scale, float *y);

#endif
