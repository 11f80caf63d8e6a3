/* Reads 16 kHz mono float32 samples from standard input, and prints the probability of speech
 * for each chunk. It needs no Python: only the folder that rushlight saved. */
#include <stdio.h>
#include <string.h>

#include "vad.h"

static vad_state state;
static vad_scratch scratch;

int main(void) {
    float chunk[VAD_FORWARD_CHUNK_SIZE];
    size_t count;

    vad_reset(NULL, &state);
    while ((count = fread(chunk, sizeof *chunk, VAD_FORWARD_CHUNK_SIZE, stdin)) > 0) {
        float probability;
        memset(chunk + count, 0, sizeof chunk - count * sizeof *chunk);
        const vad_status status = vad_forward(NULL, &state, &scratch, chunk, &probability);
        if (status != VAD_OK) {
            fprintf(stderr, "vad_forward failed with status %d\n", (int)status);
            return 1;
        }
        printf("%.9g\n", probability);
    }
    return 0;
}
