/* What harness.c needs, for a Linux program. It has no clock that would mean anything. */
#include <stdio.h>
#include <stdlib.h>

#define HARNESS
#define finish exit

typedef int instant;
static instant now(void) { return 0; }
static uint64_t ticks_between(instant start, instant stop) { return (uint64_t)(stop - start); }

static FILE *request_file, *response_file;

static void open_files(void) {
    request_file = fopen("request", "rb"), response_file = fopen("response", "wb");
    if (!request_file || !response_file) exit(EXIT_FILES);
}

static void receive(void *to, size_t size) {
    if (fread(to, 1, size, request_file) != size) exit(EXIT_FILES);
}

static void send(const void *from, size_t size) {
    if (fwrite(from, 1, size, response_file) != size || fflush(response_file)) exit(EXIT_FILES);
}

/* Zeroed and aligned memory, which is never given back. */
static void *reserve(size_t size) {
    void *const room = calloc(size + 1, 1);
    if (!room) exit(EXIT_MEMORY);
    return room;
}
