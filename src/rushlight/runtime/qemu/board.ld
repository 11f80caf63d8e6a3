/* One image for an emulated board. Nothing here limits its size, so that a model which is too
 * large for the board can still be measured. The stack lies apart from the rest. */
ENTRY(on_reset)
SECTIONS {
    .vectors @vectors@ : { KEEP(*(.vectors)) }
    .harness @memory@ : { *(.harness) *(.harness_text) }
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }
    .data : { *(.data .data.* .sdata .sdata.*) }
    .bss : { *(.bss .bss.* .sbss .sbss.* COMMON) }
    .harness_data : { *(.harness_data) }
    free_start = ALIGN(32);
    free_stop = @memory@ + @memory_bytes@;
    stack_top = @stack_top@;
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab* .eh_frame*) }
}
