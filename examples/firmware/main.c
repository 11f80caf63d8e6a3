/* Feeds a keyword model one frame at a time, and prints its scores once a second. */
#include <stdio.h>

#include "kws.h"

static kws_state state;
static kws_scratch scratch;

/* A real device would compute these from its microphone. */
static void next_features(int frame, float *features) {
    for (int i = 0; i < KWS_FORWARD_INPUT_SIZE; i++) features[i] = (frame * (i + 3) % 17 - 8) / 4.0f;
}

int main(void) {
    float features[KWS_FORWARD_INPUT_SIZE], scores[KWS_FORWARD_OUTPUT_SIZE];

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
