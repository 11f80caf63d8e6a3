/* The part of board_platform.h that is for a 32-bit RISC-V core. */
#define WITH_CSR(text) ".option push\n .option arch, +zicsr\n" text "\n .option pop"

/* The emulator knows a request by these three instructions, uncompressed and in one page. */
HARNESS static inline uintptr_t ask_emulator(uintptr_t operation, const uintptr_t *block) {
    register uintptr_t result __asm__("a0") = operation;
    register const uintptr_t *argument __asm__("a1") = block;
    __asm__ volatile(".balign 16\n .option push\n .option norvc\n"
                     "slli zero, zero, 31\n ebreak\n srai zero, zero, 7\n .option pop"
                     : "+r"(result)
                     : "r"(argument)
                     : "memory");
    return result;
}

HARNESS __attribute__((aligned(4))) static void on_fault(void) {
    uint32_t cause;
    __asm__ volatile(WITH_CSR("csrr %0, mcause") : "=r"(cause));
    if (cause == 1 || cause == 5 || cause == 7) finish(EXIT_ACCESS_FAULT);
    finish(cause == 0 || cause == 4 || cause == 6 ? EXIT_ALIGNMENT_FAULT : EXIT_FAULT);
}

/* The emulator has loaded the data and zeroed all other memory. */
HARNESS __attribute__((used)) void start(void) {
    __asm__ volatile(WITH_CSR("csrw mtvec, %0") : : "r"(on_fault));
    finish(main());
}

__attribute__((section(".vectors"), naked)) void on_reset(void) {
    __asm__("la sp, stack_top\n tail start");
}

/* QEMU's cycle counter tells the board's time in nanoseconds. */
typedef uint64_t instant;

HARNESS static inline instant now(void) {
    uint32_t high, low, again;
    do {
        __asm__ volatile(WITH_CSR("csrr %0, mcycleh\n csrr %1, mcycle\n csrr %2, mcycleh")
                         : "=r"(high), "=r"(low), "=r"(again)
                         :
                         : "memory");
    } while (high != again);
    return (uint64_t)high << 32 | low;
}

HARNESS static inline uint64_t ticks_between(instant start, instant stop) { return stop - start; }
