/* Reads a call's inputs, and exits with zero if every way of running it gives the same bytes: with
 * no hook, with the tasks backwards, and from two threads that share a pool. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"

static const size_t sizes[] = {SIZES};
enum { COUNT = sizeof sizes / sizeof *sizes };
static void *inputs[COUNT], *expected[3 + COUNT];

static void call(rl_context *context, void **frame) {
    frame[0] = context, frame[1] = malloc(sizeof(rl_state)), frame[2] = malloc(sizeof(rl_scratch));
    for (int n = 0; n < COUNT; n++) frame[3 + n] = memcpy(malloc(sizes[n] + 1), inputs[n], sizes[n]);
    if (rl_reset_frame(frame) || rl_call_frame(0, frame)) exit(1);
}

static void *compare(void *context) {
    for (int round = 0; round < 3; round++) {
        void *frame[3 + COUNT];
        call(context, frame);
        for (int n = 0; n < COUNT; n++)
            if (memcmp(frame[3 + n], expected[3 + n], sizes[n])) exit(2);
        for (int n = 1; n < 3 + COUNT; n++) free(frame[n]);
    }
    return NULL;
}

static void backwards(void *calls, int count, void (*task)(void *, int), void *job) {
    ++*(int *)calls;
    while (count--) task(job, count);
}

int main(void) {
    int calls = 0;
    rl_context context = {.pool = &calls, .parallel_for = backwards};
    for (int n = 0; n < COUNT; n++)
        if (fread(inputs[n] = calloc(sizes[n] + 1, 1), 1, sizes[n], stdin) > sizes[n]) return 3;
    call(NULL, expected);
    compare(&context);
    for (int threads = 1; threads <= 4; threads++) {
        pthread_t other;
        if (rl_start_threads(&context, threads)) return 4;
        if (pthread_create(&other, NULL, compare, &context)) return 5;
        compare(&context);
        pthread_join(other, NULL);
        rl_stop_threads(&context);
    }
    compare(&context);
    return !calls;
}
