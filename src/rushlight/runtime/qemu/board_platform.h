/* What harness.c needs on a bare Cortex-M board: start-up, files, memory and a clock.
 *
 * Files are the emulator's, by semihosting. All code here has a section of its own and calls no
 * library, so that whatever else is in the image belongs to the model.
 */
#define HARNESS __attribute__((section(".harness")))
#define REGISTER(address) (*(volatile uint32_t *)(address))

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x20 };

extern unsigned char free_start[], free_stop[], stack_top[]; /* from board.ld */
int main(void);

HARNESS static uintptr_t semihost(uintptr_t operation, uintptr_t a, uintptr_t b, uintptr_t c) {
    const uintptr_t block[] = {a, b, c};
    register uintptr_t result __asm__("r0") = operation;
    register const uintptr_t *argument __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(argument) : "memory");
    return result;
}

HARNESS static void finish(int code) {
    for (;;) semihost(SYS_EXIT, 0x20026, (uintptr_t)code, 0);
}

HARNESS static void on_fault(void) {
    const uint32_t causes = REGISTER(0xE000ED28); /* the upper half is for invalid instructions */
    finish(causes & 0xffff ? EXIT_ACCESS_FAULT : causes >> 24 & 1 ? EXIT_ALIGNMENT_FAULT : EXIT_FAULT);
}

/* The emulator has loaded the data and zeroed all other memory. */
HARNESS void on_reset(void) {
    REGISTER(0xE000ED88) |= 0xF << 20; /* turns on floats and vectors */
    __asm__ volatile("dsb\n isb" ::: "memory");
    int (*volatile run)(void) = main; /* never inlined, which could put a float before this */
    finish(run());
}

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[6])(void);
} vectors = {stack_top, {on_reset, on_fault, on_fault, on_fault, on_fault, on_fault}};

/* The fine counter wraps within some long calls. One that ticks at 100 Hz tells how often. */
typedef struct {
    uint32_t coarse, fine;
} instant;

HARNESS static inline instant now(void) {
    instant read;
    read.coarse = REGISTER(COUNTERS + 0x14), read.fine = REGISTER(COUNTERS + 0x18);
    return read;
}

HARNESS static inline uint64_t ticks_between(instant start, instant stop) {
    const uint64_t about = (uint64_t)(stop.coarse - start.coarse) * (MEGAHERTZ * 10000);
    return about + (uint64_t)(int32_t)(stop.fine - start.fine - (uint32_t)about);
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
