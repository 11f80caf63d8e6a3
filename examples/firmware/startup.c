/* The vector table, and all that must happen before main. Output goes out by semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

extern char data_start[], data_stop[], data_in_flash[], bss_start[], bss_stop[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void on_reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* turns the FPU on */
    __asm__ volatile("dsb\n isb" ::: "memory");
    memcpy(data_start, data_in_flash, (size_t)(data_stop - data_start));
    memset(bss_start, 0, (size_t)(bss_stop - bss_start));
    initialise_monitor_handles();
    const int status = main();
    fflush(stdout);
    _exit(status);
}

static void on_fault(void) { _exit(99); }

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[6])(void);
} vectors = {stack_top, {on_reset, on_fault, on_fault, on_fault, on_fault, on_fault}};
