/* A portable stand-in for a vendor's fully connected kernel. */
#include "int8_linear.h"

#include <math.h>

#define MAX_INPUTS 1024

static void sum_weights(const int8_t *weight, int64_t inputs, int64_t outputs, int32_t *sums) {
  for (int64_t output = 0; output < outputs; output++) {
    sums[output] = 0;
    for (int64_t input = 0; input < inputs; input++) sums[output] += *weight++;
  }
}

static int8_t quantize(float value, float scale, int32_t zero_point) {
  return (int8_t)fminf(fmaxf(nearbyintf(value / scale) + (float)zero_point, -128.0f), 127.0f);
}

int int8_linear(const float *x, const int8_t *weight, const float *bias, int32_t *sums, bool *ready,
                int64_t rows, int64_t inputs, int64_t outputs, double input_scale,
                int64_t zero_point, double weight_scale, float *y) {
  const float scale = (float)(input_scale * weight_scale);
  int8_t quantized[MAX_INPUTS];
  if (inputs > MAX_INPUTS) return 1;
  if (!*ready) {
    sum_weights(weight, inputs, outputs, sums);
    *ready = true;
  }
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t input = 0; input < inputs; input++) {
      quantized[input] = quantize(*x++, (float)input_scale, (int32_t)zero_point);
    }
    for (int64_t output = 0; output < outputs; output++) {
      int32_t total = -(int32_t)zero_point * sums[output];
      for (int64_t input = 0; input < inputs; input++) {
        total += quantized[input] * weight[output * inputs + input];
      }
      *y++ = (float)total * scale + (bias ? bias[output] : 0.0f);
    }
  }
  return 0;
}
