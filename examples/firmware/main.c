/* Checks a keyword model, then feeds it one frame at a time and prints its scores once a second. */
#include <stdio.h>

#include "kws_selftest.h"

static kws_state state;
static kws_scratch scratch;

/* The board's counter under QEMU. A real Cortex-M4 has DWT->CYCCNT. */
static uint32_t cycles(void) { return *(volatile uint32_t *)0x40028018; }

static bool passes_selftest(void) {
    static kws_selftest_cost costs[KWS_SELFTEST_LAYERS];
    const kws_selftest_result result = kws_selftest(NULL, &state, &scratch, cycles, costs);
    if (result.status) {
        printf("self-test: call %d returned the status %d\n", result.call, (int)result.status);
    } else if (!result.passed) {
        printf("self-test: in call %d, %s[%lu] is %g and should be %g\n", result.call, result.output,
               (unsigned long)result.element, result.actual, result.expected);
    } else {
        printf("self-test: passed. The mean ticks of each layer:\n");
        for (int n = 0; n < KWS_SELFTEST_LAYERS; n++)
            printf("%8lu  %s\n", (unsigned long)(costs[n].cycles / KWS_SELFTEST_CALLS), costs[n].layer);
    }
    return result.passed;
}

/* A real device would compute these from its microphone. */
static void next_features(int frame, float *features) {
    for (int i = 0; i < KWS_FORWARD_INPUT_SIZE; i++) features[i] = (frame * (i + 3) % 17 - 8) / 4.0f;
}

int main(void) {
    float features[KWS_FORWARD_INPUT_SIZE], scores[KWS_FORWARD_OUTPUT_SIZE];

    if (!passes_selftest()) return 2;
    kws_reset(NULL, &state);
    for (int frame = 1; frame <= 150; frame++) {
        next_features(frame, features);
        if (kws_forward(NULL, &state, &scratch, features, scores) != KWS_OK) return 1;
        if (frame % 50) continue;
        printf("scores:");
        for (int word = 0; word < KWS_FORWARD_OUTPUT_SIZE; word++) printf(" %.6f", scores[word]);
        printf("\n");
    }
    return 0;
}
