/* What harness.c needs on a bare board: start-up, files, memory and a clock.
 *
 * Files are the emulator's, by semihosting. All code here has a section of its own and calls no
 * library, so that whatever else is in the image belongs to the model.
 */
#define HARNESS __attribute__((section(".harness")))

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x20 };

extern unsigned char free_start[], free_stop[], stack_top[]; /* from board.ld */
int main(void);
HARNESS static void finish(int code);

#include "rushlight_core.h" /* the start-up code, the clock and ask_emulator */

HARNESS static uintptr_t semihost(uintptr_t operation, uintptr_t a, uintptr_t b, uintptr_t c) {
    const uintptr_t block[] = {a, b, c};
    return ask_emulator(operation, block);
}

HARNESS static void finish(int code) {
    for (;;) semihost(SYS_EXIT, 0x20026, (uintptr_t)code, 0);
}

__attribute__((section(".harness_data"))) static uintptr_t request_file, response_file, reserved;

HARNESS static void open_files(void) {
    __attribute__((section(".harness_text"))) static const char names[] = "request\0response";
    request_file = semihost(SYS_OPEN, (uintptr_t)names, 1 /* "rb" */, 7);
    response_file = semihost(SYS_OPEN, (uintptr_t)names + 8, 5 /* "wb" */, 8);
}

HARNESS static void receive(void *to, size_t size) {
    if (size && semihost(SYS_READ, request_file, (uintptr_t)to, size)) finish(EXIT_FILES);
}

HARNESS static void send(const void *from, size_t size) {
    if (size && semihost(SYS_WRITE, response_file, (uintptr_t)from, size)) finish(EXIT_FILES);
}

/* Zeroed and aligned memory, which is never given back. */
HARNESS static void *reserve(size_t size) {
    const uintptr_t start = (uintptr_t)free_start + reserved;
    if (start > (uintptr_t)free_stop || size > (uintptr_t)free_stop - start) finish(EXIT_MEMORY);
    reserved += (size + 15) & ~(size_t)15;
    return (void *)start;
}
