/* The part of board_platform.h that is for a Cortex-M. */
#define REGISTER(address) (*(volatile uint32_t *)(address))

HARNESS static inline uintptr_t ask_emulator(uintptr_t operation, const uintptr_t *block) {
    register uintptr_t result __asm__("r0") = operation;
    register const uintptr_t *argument __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(argument) : "memory");
    return result;
}

HARNESS static void on_fault(void) {
    const uint32_t causes = REGISTER(0xE000ED28); /* the upper half is for invalid instructions */
    finish(causes & 0xffff ? EXIT_ACCESS_FAULT : causes >> 24 & 1 ? EXIT_ALIGNMENT_FAULT : EXIT_FAULT);
}

/* The emulator has loaded the data and zeroed all other memory. */
HARNESS void on_reset(void) {
#if defined(__ARM_ARCH_6M__)
    REGISTER(0xE000ED14) |= 1 << 3; /* a misaligned access faults, as it would on the real core */
#else
    REGISTER(0xE000ED88) |= 0xF << 20; /* turns on floats and vectors */
#endif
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
    /* In halves, since a product of 64 bits may take a library. */
    const uint32_t coarse = stop.coarse - start.coarse, sixteenth = MEGAHERTZ * 10000 / 16;
    const uint32_t high = (coarse >> 16) * sixteenth, low = (coarse & 0xffff) * sixteenth;
    const uint64_t about = (((uint64_t)high << 16) + low) << 4;
    return about + (uint64_t)(int32_t)(stop.fine - start.fine - (uint32_t)about);
}
